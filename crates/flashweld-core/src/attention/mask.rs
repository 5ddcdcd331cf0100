//! Which keys a query sees.

/// Which key is a query's own, when a sequence has unequal numbers of the two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Corner {
    /// Query `i` is at key `i`, as in PyTorch's `is_causal`.
    TopLeft,
    /// The last query is at the last key, as in flash-attn, and as a cache needs.
    BottomRight,
}

/// The keys that a query sees, counted from its own. `None` is no limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Window {
    /// The keys before its own.
    pub before: Option<usize>,
    /// The keys after its own.
    pub after: Option<usize>,
}

impl Window {
    /// Every key.
    pub const FULL: Self = Self { before: None, after: None };
    /// Its own key, and all before it.
    pub const CAUSAL: Self = Self { before: None, after: Some(0) };
}

/// What the elements of a [`Mask`] are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum MaskKind {
    /// Bytes. A query sees a key only where the byte is not 0.
    Boolean,
    /// Values of the call's [`Dtype`](super::Dtype), which are added to the scores. -∞ hides a key.
    Bias,
}

/// A tensor with an element for each sequence, head, query and key. Queries and keys count from their sequence's start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mask {
    /// What the elements are.
    pub kind: MaskKind,
    /// The queries and the keys that it covers, which no sequence exceeds.
    pub covers: [usize; 2],
    /// The strides of the sequence, head, query and key axes, in elements. 0 broadcasts an axis.
    pub strides: [usize; 4],
}
