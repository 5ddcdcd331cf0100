//! The heads of attention, and their limits.

use super::PAGE_TOKENS;
use crate::{Result, require, require_count};

/// The largest head dimension.
pub const MAX_HEAD_DIM: usize = 512;
/// The most heads.
pub(crate) const MAX_HEADS: usize = 1 << 12;

/// The heads of grouped-query attention. Query head `h` reads KV head `h / (query / kv)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Heads {
    /// The query heads, a multiple of `kv`.
    pub query: usize,
    /// The key and value heads.
    pub kv: usize,
    /// The elements of a head: even, and at most 512.
    pub dim: usize,
}

impl Heads {
    /// The query heads that share a KV head.
    pub const fn group(&self) -> usize {
        self.query / self.kv
    }

    /// The elements of Q, K and V for one token.
    pub const fn widths(&self) -> [usize; 3] {
        [self.query * self.dim, self.kv * self.dim, self.kv * self.dim]
    }

    /// The elements of one page of keys, or of values.
    pub const fn page_elements(&self) -> usize {
        self.kv * PAGE_TOKENS * self.dim
    }

    /// Refuses head counts and dimensions that no kernel takes.
    pub fn validate(&self, op: &'static str) -> Result<()> {
        let Self { query, kv, dim } = *self;
        require_count(op, "query heads", query, MAX_HEADS)?;
        validate_groups(op, query, kv)?;
        require!(
            op,
            (2..=MAX_HEAD_DIM).contains(&dim) && dim.is_multiple_of(2),
            "the head dimension must be even and from 2 to {MAX_HEAD_DIM}, not {dim}"
        );
        Ok(())
    }
}

pub(crate) fn validate_groups(op: &'static str, query: usize, kv: usize) -> Result<()> {
    require!(op, kv > 0 && query.is_multiple_of(kv), "{query} query heads do not divide among {kv} KV heads");
    Ok(())
}
