use flashweld_core::{op::Op, operand::Role};

use crate::{DecodeOptions, Device, Heads, Plan, Result, Stream, View, ViewMut, Workspace};

/// Attention of a few queries a sequence over a paged cache: `softmax(scale * q · keys) × values`.
///
/// A token at position `p` sees keys `0..=p` of its sequence. Positions and page tables are read on the device, so one
/// plan, and one captured graph, serves every length. A token at [`crate::NO_POSITION`] gets zeros. If a position is
/// past its row of a table, or a page that it needs is not in its pool, the sequence's tokens may all get NaN, and that
/// one does.
///
/// A [`crate::KvCache`] keeps the pools and the tables, and calls this.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// // One page, whose keys are all zeros and whose value at position `p` is all `p`.
/// let heads = Heads { query: 1, kv: 1, dim: 8 };
/// let values: Vec<f16> = (0..heads.page_elements()).map(|index| f16::from_f32((index / 8) as f32)).collect();
/// let (keys, values) = (Buffer::<f16>::zeros(&device, values.len())?, Buffer::from_slice(&device, &values)?);
/// let (positions, table) = (Buffer::from_slice(&device, &[3u32])?, Buffer::from_slice(&device, &[0u32])?);
/// let (query, mut output) = (Buffer::zeros(&device, 8)?, Buffer::zeros(&device, 8)?);
///
/// let plan = DecodeAttention::new(heads, 1).plan(&device)?;
/// let mut workspace = Workspace::new(&device, plan.workspace_bytes())?;
/// let exact = Pools { keys: keys.view().cast(), values: values.view().cast(), page_table: table.view() };
/// let cache = PagedKv { exact, coded: None, positions: positions.view(), sinks: None };
/// plan.run(&stream, query.view(), cache, output.view_mut(), &mut workspace)?;
///
/// // The mean of positions 0 to 3.
/// assert_eq!(stream.to_vec(output.view())?, [1.5; 8]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DecodeAttention {
    /// The queries of all the sequences.
    pub tokens: usize,
    /// The heads. Their dimension is a multiple of 8, and of 16 in a coded cache.
    pub heads: Heads,
    /// Multiplies each score. On CUDA a query times the scale must be within f16's range, unless the keys are bf16.
    pub scale: f32,
    /// The cache's format, the queries of a sequence, and what changes the scores.
    pub options: DecodeOptions,
}

/// Two pools with the same number of pages, and where each sequence's are.
#[derive(Clone, Copy)]
pub struct Pools<'a> {
    /// The pool of keys, of [`crate::KvFormat::page_bytes`] a page.
    pub keys: View<'a, u8>,
    /// The pool of values.
    pub values: View<'a, u8>,
    /// An equally long row of page numbers for each sequence.
    pub page_table: View<'a, u32>,
}

/// One layer's cache.
#[derive(Clone, Copy)]
pub struct PagedKv<'a> {
    /// 16-bit elements, indexed by page, KV head, token within the page ([`crate::PAGE_TOKENS`]) and dimension. Entry
    /// `i` of a row is the page of positions `64 * i..64 * (i + 1)`. Slots past a sequence's last position may hold
    /// anything, NaN included. In a coded format only the entries of the queries' own pages are read.
    pub exact: Pools<'a>,
    /// What [`crate::Recode`] wrote, exactly if the format is coded. Entry 0 of a row is the page of the first four
    /// tokens, and entry `i + 1` is page `i`. Only the pages before a query's own are read.
    pub coded: Option<Pools<'a>>,
    /// Each token's position in its sequence.
    pub positions: View<'a, u32>,
    /// Each head's sink, exactly if the options ask for them.
    pub sinks: Option<View<'a, f32>>,
}

impl DecodeAttention {
    /// One query a sequence over an f16 cache, with the usual scale of `1 / sqrt(dim)`.
    pub fn new(heads: Heads, tokens: usize) -> Self {
        Self { tokens, heads, scale: (heads.dim as f32).sqrt().recip(), options: DecodeOptions::PLAIN }
    }

    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        let Self { tokens, heads, scale, options } = self;
        Plan::new(device, self, &Op::Attend { tokens, heads, scale, options })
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
            .add(Role::Keys, cache.exact.keys)?
            .add(Role::Values, cache.exact.values)?
            .add(Role::PageTable, cache.exact.page_table)?
            .add_some(Role::OtherKeys, cache.coded.map(|coded| coded.keys))?
            .add_some(Role::OtherValues, cache.coded.map(|coded| coded.values))?
            .add_some(Role::CodedTable, cache.coded.map(|coded| coded.page_table))?
            .add(Role::Positions, cache.positions)?
            .add_some(Role::Sinks, cache.sinks)?
            .add(Role::Output, output.as_view())?
            .run_with(stream, workspace)
    }
}
