use flashweld_core::{op::Op, operand::Role};

use crate::{Device, Heads, Plan, Result, Stream, View, ViewMut, Workspace, f16};

/// Attention of one query a token over a paged f16 cache: `softmax(scale * q · keys) × values`.
///
/// A token at position `p` sees keys `0..=p` of its sequence. Positions and page tables are read on the device, so one
/// plan, and one captured graph, serves every length. A token at [`crate::NO_POSITION`] gets zeros. One whose position
/// is past its row of the table, or whose pages are not all in the pool, gets NaN.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DecodeAttention {
    /// The queries. They may belong to different sequences, or be consecutive tokens of one.
    pub tokens: usize,
    /// The heads. Their dimension is a multiple of 8.
    pub heads: Heads,
    /// Multiplies each score. On CUDA a query times the scale must be within f16's range, as the keys are.
    pub scale: f32,
}

/// One layer's cache. A pool holds any number of pages, and is indexed by page, KV head, token within the page
/// ([`crate::PAGE_TOKENS`]) and dimension. Slots past a token's position may hold anything, NaN included.
#[derive(Clone, Copy)]
pub struct PagedKv<'a> {
    /// The pool of keys.
    pub keys: View<'a, f16>,
    /// The pool of values, as long as that of keys.
    pub values: View<'a, f16>,
    /// An equally long row for each token. Entry `i` is the page of positions `64 * i..64 * (i + 1)`.
    pub page_table: View<'a, u32>,
    /// Each token's position in its sequence.
    pub positions: View<'a, u32>,
}

impl DecodeAttention {
    /// Attention with the usual scale of `1 / sqrt(dim)`.
    pub fn new(heads: Heads, tokens: usize) -> Self {
        Self { tokens, heads, scale: (heads.dim as f32).sqrt().recip() }
    }

    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        Plan::new(device, self, &Op::Attend { tokens: self.tokens, heads: self.heads, scale: self.scale })
    }
}

impl Plan<DecodeAttention> {
    /// Attends. `queries` and `output` are indexed by token, head and dimension.
    pub fn run(
        &self,
        stream: &Stream,
        queries: View<'_, f32>,
        cache: PagedKv<'_>,
        output: ViewMut<'_, f32>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        self.bind()
            .add(Role::Input, queries)?
            .add(Role::Keys, cache.keys)?
            .add(Role::Values, cache.values)?
            .add(Role::PageTable, cache.page_table)?
            .add(Role::Positions, cache.positions)?
            .add(Role::Output, output.as_view())?
            .run_with(stream, workspace)
    }
}
