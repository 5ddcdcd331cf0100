//! How the sequences of a batch lie beside each other.

/// How the queries, and so the outputs, of a batch are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Queries {
    /// Every sequence has this many.
    Each(usize),
    /// This many in all, end to end. `batch + 1` rising offsets on the device say where each sequence starts.
    Packed(usize),
}

/// How the keys and values of a batch are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Keys {
    /// Every sequence has this many.
    Each(usize),
    /// Every sequence has room for this many, and a length on the device. The slots past it may hold anything.
    Padded(usize),
    /// This many in all, end to end. `batch + 1` rising offsets on the device say where each sequence starts.
    Packed(usize),
    /// In pools of pages. Every sequence has a length and a row of page numbers on the device. The slots and the
    /// entries past its length may hold anything.
    Paged {
        /// The pages of a pool.
        pages: usize,
        /// The tokens of a page.
        page_tokens: usize,
        /// The entries of a row of the page table.
        table_width: usize,
    },
}
