//! How keys and values are cached, and the ops that read and convert their pages.
//!
//! A *pool* is a run of pages, and a page has a part for each KV head. A 16-bit part is [`PAGE_TOKENS`] rows. How a
//! TurboQuant part orders its codes, scales and mean is each back end's own matter, within [`KvCode::part_bytes`].
//!
//! A *coded* format has two kinds of pool. The query at position `p` sees page `p / 64` in the *exact* pools, where new
//! tokens are written, and earlier pages in the *coded* pools. It also sees the [`FIRST_TOKENS`] exactly: their 16-bit
//! rows start the parts of one more coded page.

use std::{fmt, str::FromStr};

use crate::{
    Error, Result,
    attention::Dtype,
    op::{Heads, MAX_HEAD_DIM, PAGE_TOKENS},
    require,
};

/// The tokens at the start of a sequence that stay exact, because attention dwells on them.
pub const FIRST_TOKENS: usize = 4;
/// A page number that stands for none.
pub const NO_PAGE: u32 = u32::MAX;
/// The most queries that a sequence has in one call of decode attention.
pub const MAX_QUERIES: usize = 16;
/// The dimension of a coded head is a multiple of this.
pub const CODED_DIM_STEP: usize = 16;

/// How one side of a cache, its keys or its values, is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum KvCode {
    /// IEEE half precision.
    F16,
    /// The upper 16 bits of an f32.
    BF16,
    /// TurboQuant of 3 bits, with Lloyd-Max levels.
    Tq3,
    /// TurboQuant of 4 bits, with Lloyd-Max levels.
    Tq4,
    /// TurboQuant of 5 bits, on a uniform grid.
    Tq5,
    /// TurboQuant of 6 bits, on a uniform grid.
    Tq6,
    /// TurboQuant of 8 bits, on a uniform grid.
    Tq8,
}

/// The keys or the values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Side {
    /// The keys, which are coded about their page's mean.
    Keys,
    /// The values.
    Values,
}

impl Side {
    /// Both, in their order.
    pub const BOTH: [Self; 2] = [Self::Keys, Self::Values];
}

impl KvCode {
    /// Every code.
    pub const ALL: [Self; 7] = [Self::F16, Self::BF16, Self::Tq3, Self::Tq4, Self::Tq5, Self::Tq6, Self::Tq8];

    /// The bits of an element.
    pub const fn bits(self) -> usize {
        match self {
            Self::F16 | Self::BF16 => 16,
            Self::Tq3 => 3,
            Self::Tq4 => 4,
            Self::Tq5 => 5,
            Self::Tq6 => 6,
            Self::Tq8 => 8,
        }
    }

    /// Whether it is TurboQuant.
    pub const fn is_coded(self) -> bool {
        self.bits() < 16
    }

    /// The code of its exact rows.
    pub const fn exact(self) -> Self {
        if self.is_coded() { Self::F16 } else { self }
    }

    /// The type of its exact rows.
    pub const fn dtype(self) -> Dtype {
        if matches!(self, Self::BF16) { Dtype::BF16 } else { Dtype::F16 }
    }

    /// The bytes of one head's part of a page. TurboQuant adds an f16 scale for each token, and keys an f16 mean.
    pub const fn part_bytes(self, side: Side, dim: usize) -> usize {
        let mean = if matches!(side, Side::Keys) { dim } else { 0 };
        PAGE_TOKENS * dim * self.bits() / 8 + if self.is_coded() { 2 * (PAGE_TOKENS + mean) } else { 0 }
    }
}

/// The codes of a cache's two sides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct KvFormat {
    /// The keys' code.
    pub keys: KvCode,
    /// The values' code.
    pub values: KvCode,
}

impl KvFormat {
    /// The default.
    pub const F16: Self = Self::both(KvCode::F16);

    /// One code for both sides.
    pub const fn both(code: KvCode) -> Self {
        Self { keys: code, values: code }
    }

    /// The code of a side.
    pub const fn code(self, side: Side) -> KvCode {
        if matches!(side, Side::Keys) { self.keys } else { self.values }
    }

    /// Whether either side is TurboQuant. Then both sides have coded pools, those of a 16-bit side holding plain rows.
    pub const fn is_coded(self) -> bool {
        self.keys.is_coded() || self.values.is_coded()
    }

    /// The format of its exact pools.
    pub const fn exact(self) -> Self {
        Self { keys: self.keys.exact(), values: self.values.exact() }
    }

    /// The bytes of one page of a side.
    pub const fn page_bytes(self, side: Side, heads: Heads) -> usize {
        heads.kv * self.code(side).part_bytes(side, heads.dim)
    }

    /// The bytes of one page of keys and one of values.
    pub const fn page_pair_bytes(self, heads: Heads) -> usize {
        self.page_bytes(Side::Keys, heads) + self.page_bytes(Side::Values, heads)
    }

    /// Refuses heads that a cache of this format cannot hold.
    pub fn validate(self, op: &'static str, heads: Heads) -> Result<()> {
        heads.validate(op)?;
        let (dim, step) = (heads.dim, if self.is_coded() { CODED_DIM_STEP } else { 8 });
        require!(op, dim.is_multiple_of(step), "the head dimension must be a multiple of {step} for {self}, not {dim}");
        Ok(())
    }
}

impl fmt::Display for KvCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.keys == self.values { self.keys.fmt(f) } else { f.pad(&format!("{},{}", self.keys, self.values)) }
    }
}

impl FromStr for KvCode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|code| code.to_string().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            let known = Self::ALL.map(|code| code.to_string()).join(", ");
            Error::Descriptor { op: "KV cache", reason: format!("`{name}` is not one of {known}") }
        })
    }
}

/// One code for both sides, or the keys' and the values' with a comma between.
impl FromStr for KvFormat {
    type Err = Error;

    fn from_str(names: &str) -> Result<Self> {
        let (keys, values) = names.split_once(',').unwrap_or((names, names));
        Ok(Self { keys: keys.parse()?, values: values.parse()? })
    }
}

/// What decode attention does beyond `softmax(scale * q · keys) × values` over an f16 cache.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DecodeOptions {
    /// The consecutive tokens that are queries of one sequence, and share its row of each page table: 1 to 16. A
    /// sequence that has fewer pads them with [`crate::op::NO_POSITION`].
    pub sequence_tokens: usize,
    /// The format of the cache.
    pub format: KvFormat,
    /// The most keys that a query sees, its own included. The tables' entries for earlier pages may hold anything.
    pub window: Option<usize>,
    /// Makes each score `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// Whether each head has one more score, which has no value.
    pub sinks: bool,
    /// The middle of the plain chain, to compare with. The caller transforms the queries if the keys are TurboQuant,
    /// and transforms the output back if the values are. On a GPU the splits are merged by a launch of their own.
    pub unfused: bool,
}

impl DecodeOptions {
    /// One query a sequence, which sees all of an f16 cache.
    pub const PLAIN: Self =
        Self { sequence_tokens: 1, format: KvFormat::F16, window: None, soft_cap: None, sinks: false, unfused: false };

    pub(crate) fn validate(&self, op: &'static str, tokens: usize, heads: Heads) -> Result<()> {
        self.format.validate(op, heads)?;
        let each = self.sequence_tokens;
        require!(op, (1..=MAX_QUERIES).contains(&each), "a sequence must have 1 to {MAX_QUERIES} queries, not {each}");
        require!(op, tokens.is_multiple_of(each), "{tokens} tokens do not make sequences of {each} each");
        require!(op, self.window != Some(0), "the window must hold at least one key");
        Ok(())
    }
}

/// Which way [`crate::op::Op::Recode`] moves pages.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Recoding {
    /// From exact pools to coded ones.
    Encode,
    /// From coded pools to exact ones.
    Decode,
    /// From exact pools to other exact pools.
    Copy,
}

impl Recoding {
    /// The formats of the source and of the target.
    pub const fn formats(self, format: KvFormat) -> [KvFormat; 2] {
        match self {
            Self::Encode => [format.exact(), format],
            Self::Decode => [format, format.exact()],
            Self::Copy => [format.exact(); 2],
        }
    }
}

/// The u32s of a job of [`crate::op::Op::Recode`]: the source page, the target page, and for a sequence's first page
/// the coded page of its [`FIRST_TOKENS`], which is otherwise [`NO_PAGE`].
pub const JOB_WORDS: usize = 3;

pub(crate) fn validate_transform(op: &'static str, dim: usize) -> Result<()> {
    require!(
        op,
        (1..=MAX_HEAD_DIM).contains(&dim) && dim.is_multiple_of(CODED_DIM_STEP),
        "a row must have a multiple of {CODED_DIM_STEP} elements, up to {MAX_HEAD_DIM}, not {dim}"
    );
    Ok(())
}
