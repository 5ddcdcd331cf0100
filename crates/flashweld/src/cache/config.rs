//! What a cache is made for, and the shapes of its steps.

use flashweld_core::{
    kv::MAX_QUERIES,
    op::{MAX_JOBS, MAX_TOKENS},
    operand::MAX_ELEMENTS,
    require, require_count,
};

use super::OP;
use crate::{Heads, KvFormat, PAGE_TOKENS, Result, Side};

const MAX_LAYERS: usize = 1 << 12;
const MAX_SEQUENCES: usize = 1 << 16;
const MAX_CONTEXT: usize = MAX_JOBS * PAGE_TOKENS;
const MAX_PAGES: usize = 1 << 28;

/// What a [`crate::KvCache`] holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CacheConfig {
    /// The heads of every layer.
    pub heads: Heads,
    /// How keys and values are stored.
    pub format: KvFormat,
    /// For each layer, the most keys that a query sees, its own included.
    pub windows: Vec<Option<usize>>,
    /// The most sequences at once.
    pub sequences: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The most tokens that a step appends to one sequence. Up to 16 are always allowed.
    pub chunk_tokens: usize,
    /// The capacity, in pages of [`PAGE_TOKENS`] that all the sequences share. A layer with a window allocates no more
    /// than it can use.
    pub pages: usize,
}

/// The shape of a step: of the tokens that each layer writes and attends with in one call. They lie sequence after
/// sequence, with `tokens` rows for each. Rows that a step does not use are padding, whose outputs mean nothing.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CacheStep {
    /// The most sequences.
    pub sequences: usize,
    /// The most tokens of each. More than 16 make a prompt chunk, which has one sequence.
    pub tokens: usize,
    /// The most tokens that a sequence has after the step.
    pub longest: usize,
    /// Multiplies each score. `None` is `1 / sqrt(dim)`.
    pub scale: Option<f32>,
    /// Makes each score `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// Whether each head has one more score, which has no value.
    pub sinks: bool,
    /// Whether decode attention is the plain chain of [`crate::DecodeOptions::unfused`], to compare with.
    pub unfused: bool,
}

/// How a step goes through a cache.
#[derive(Clone, Copy)]
pub(super) struct Route {
    /// Whether it takes flash attention.
    pub is_flash: bool,
    /// The pages that its tokens can touch, if they go to the staging pools, and otherwise 0.
    pub staged_pages: usize,
    /// The tokens that share a row of the page tables.
    pub row_tokens: usize,
    /// The pages of such a row.
    pub width: usize,
}

impl CacheConfig {
    /// An f16 cache for one sequence of up to `context` tokens, with no windows.
    pub fn new(heads: Heads, layers: usize, context: usize) -> Self {
        // One too many is enough to be refused.
        let windows = vec![None; layers.min(MAX_LAYERS + 1)];
        let pages = context.div_ceil(PAGE_TOKENS);
        Self { heads, format: KvFormat::F16, windows, sequences: 1, context, chunk_tokens: 2048, pages }
    }

    /// What [`crate::CacheMemory::pages`] is for such a cache.
    pub fn page_bytes(&self) -> usize {
        let of_layer = |&window: &Option<usize>| {
            self.bytes_of(self.format, self.pool_pages(window)) + self.bytes_of(self.format.exact(), self.exact_pages())
        };
        self.windows.iter().map(of_layer).sum()
    }

    /// The most of [`crate::CacheMemory::scratch`], tables apart, that a chunk of `tokens` takes in such a cache.
    pub fn chunk_bytes(&self, tokens: usize) -> usize {
        let longest = self.context.div_ceil(PAGE_TOKENS).min(self.pages);
        let staged = if self.format.is_coded() { longest + tokens.div_ceil(PAGE_TOKENS) + 1 } else { 0 };
        let [queries, keys, _] = self.heads.widths().map(|width| tokens * width);
        self.bytes_of(self.format.exact(), staged) + (2 * queries).max(4 * keys) + 2 * queries
    }

    fn bytes_of(&self, format: KvFormat, pages: usize) -> usize {
        format.page_pair_bytes(self.heads) * pages
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.format.validate(OP, self.heads)?;
        require!(OP, (1..=MAX_LAYERS).contains(&self.windows.len()), "there must be 1 to {MAX_LAYERS} layers");
        require!(OP, !self.windows.contains(&Some(0)), "a window must hold at least one key");
        require_count(OP, "sequences", self.sequences, MAX_SEQUENCES)?;
        require_count(OP, "tokens of context", self.context, MAX_CONTEXT)?;
        require_count(OP, "tokens in a chunk", self.chunk_tokens, MAX_TOKENS)?;
        require_count(OP, "pages", self.pages, MAX_PAGES)?;
        let counted = self.windows.iter().map(|&window| self.pool_pages(window)).fold(0, usize::max);
        for (format, pages) in [(self.format, counted), (self.format.exact(), self.exact_pages())] {
            let bytes = Side::BOTH.map(|side| format.page_bytes(side, self.heads).saturating_mul(pages));
            require!(
                OP,
                bytes.iter().all(|bytes| bytes / size_of::<u16>() <= MAX_ELEMENTS),
                "a layer's keys, and its values, must each take under 8 GiB, and {pages} pages of {format} do not"
            );
        }
        Ok(())
    }

    /// The exact pages that each layer of a coded cache has besides its capacity.
    pub(super) fn exact_pages(&self) -> usize {
        if self.format.is_coded() { 2 * self.sequences } else { 0 }
    }

    /// The pages that the layers with this window allocate.
    pub(super) fn pool_pages(&self, window: Option<usize>) -> usize {
        // Besides its window a sequence has a page each for a rollback, for the window's ragged ends, for a short
        // step, and for its first tokens.
        let most = |window: usize| {
            self.sequences * (window.min(self.context).div_ceil(PAGE_TOKENS) + 4)
                + self.chunk_tokens.div_ceil(PAGE_TOKENS)
        };
        window.map_or(self.pages, most).min(self.pages)
    }

    pub(super) fn route(&self, step: CacheStep) -> Result<Route> {
        let (tokens, is_chunk) = (step.tokens, step.tokens > MAX_QUERIES);
        require_count(OP, "sequences in a step", step.sequences, self.sequences)?;
        require_count(OP, "tokens in a step", tokens, self.chunk_tokens.max(MAX_QUERIES))?;
        require_count(OP, "tokens after a step", step.longest, self.context.next_multiple_of(PAGE_TOKENS))?;
        require!(
            OP,
            !is_chunk || step.sequences == 1,
            "a step of more than {MAX_QUERIES} tokens takes one sequence, not {}",
            step.sequences
        );
        // Flash attention has one type for keys and values.
        let is_flash = is_chunk && self.format.keys.dtype() == self.format.values.dtype();
        let together = (1..=MAX_QUERIES).rfind(|&queries| tokens.is_multiple_of(queries)).unwrap_or(1);
        Ok(Route {
            is_flash,
            staged_pages: if is_chunk && self.format.is_coded() { (tokens - 1).div_ceil(PAGE_TOKENS) + 1 } else { 0 },
            row_tokens: if is_flash { tokens } else { together },
            width: step.longest.div_ceil(PAGE_TOKENS),
        })
    }
}

impl CacheStep {
    /// Plain attention for `tokens` of each of `sequences`, which then have at most `longest`.
    pub const fn new(sequences: usize, tokens: usize, longest: usize) -> Self {
        Self { sequences, tokens, longest, scale: None, soft_cap: None, sinks: false, unfused: false }
    }

    /// The tokens of all the sequences, padding included.
    pub const fn rows(&self) -> usize {
        self.sequences * self.tokens
    }
}

impl Route {
    pub fn is_staged(self) -> bool {
        self.staged_pages > 0
    }

    /// The sequences of the flash call. Each staged page of queries is one, since it alone sees its own keys exactly.
    pub fn flash_batch(self) -> usize {
        self.staged_pages.max(1)
    }

    /// The coded pages that flash attention needs expanded, at most, from pools of `pool_pages`.
    pub fn expanded_pages(self, pool_pages: usize) -> usize {
        if self.is_flash && self.is_staged() { self.width.min(pool_pages) } else { 0 }
    }
}
