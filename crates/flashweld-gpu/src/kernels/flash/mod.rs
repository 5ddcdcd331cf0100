//! Attention for any number of queries: `softmax(scores) × V`, a tile of queries and a block of keys at a time.
//!
//! A tile's rows are consecutive queries times `pack` heads of one group. Sixteen rows are a *subtile* with its own
//! online softmax, held as matrix instructions hold their results: with `lane = 4 * g + t`, a lane has rows `g` and
//! `g + 8` at columns `2t` and `2t + 1` of every eight. All the levels of hardware use that layout, so they share
//! `tile`, `scores`, `softmax` and `output`, and differ only in how they load and multiply.
//!
//! Values too wide for a lane's registers are cut into *slices*, and few queries cut their keys into *splits*. Each
//! slice and split of a tile is one *item* of work.
//!
//! The backward pass is two or three more [passes](Pass) of the same machinery, each of which owns its outputs, so no sums
//! meet across cubes. Those for the keys and values are *transposed*: their launch swaps the two sides, so that a tile's
//! "queries" are keys and its "keys" are queries. On Hopper, long plain calls take [one pass](Pass::All) instead.

pub mod deltas;
mod dropout;
mod gradient;
mod hopper;
mod integer;
pub mod merge;
mod mma;
mod naive;
mod output;
pub mod pieces;
mod portable;
mod scores;
pub mod sizes;
mod softmax;
pub mod terms;
mod tile;

use cubecl::prelude::*;
use flashweld_core::attention::{Attention, Dtype, Keys, MaskKind, Queries};

pub use self::{
    hopper::TENSOR_MAPS,
    integer::{Integer, KeyMeans},
};
use self::{
    portable::{cooperative::Fragments, plain::Tiles},
    sizes::Tensor,
};
use super::Program;
use crate::Target;

/// The rows of a subtile.
pub const SUBTILE_ROWS: usize = 16;

/// How keys are stored, without their sizes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Storage {
    Each,
    Padded,
    Packed,
    Paged { page_tokens: usize },
}

/// The part of a descriptor that is compiled in. Lengths, head counts and windows are not, and strides only choose a level.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    pub dtype: Dtype,
    pub qk_dim: usize,
    pub v_dim: usize,
    pub packed_queries: bool,
    /// Whether the rows have lengths on the device, as padded keys do once they are transposed.
    pub padded_queries: bool,
    pub storage: Storage,
    pub positive_scale: bool,
    pub soft_cap: bool,
    pub alibi: bool,
    pub sinks: bool,
    pub mask: Option<MaskKind>,
    pub dropout: bool,
    pub log_sum_exp: bool,
    pub bias_gradient: bool,
    /// With matrix instructions, `qk_dim` then counts pairs of codes.
    pub integer: Option<Integer>,
}

impl Variant {
    pub fn of(attention: &Attention) -> Self {
        let Attention { dtype, qk_dim, v_dim, alibi, sinks, log_sum_exp, .. } = *attention;
        Self {
            dtype,
            qk_dim,
            v_dim,
            packed_queries: matches!(attention.queries, Queries::Packed(_)),
            padded_queries: false,
            storage: match attention.keys {
                Keys::Each(_) => Storage::Each,
                Keys::Padded(_) => Storage::Padded,
                Keys::Packed(_) => Storage::Packed,
                Keys::Paged { page_tokens, .. } => Storage::Paged { page_tokens },
            },
            positive_scale: attention.score_scale() >= f32::MIN_POSITIVE,
            soft_cap: attention.soft_cap.is_some(),
            alibi,
            sinks,
            mask: attention.mask.map(|mask| mask.kind),
            dropout: attention.dropout.is_some(),
            log_sum_exp,
            bias_gradient: false,
            integer: None,
        }
    }

    pub fn page_tokens(&self) -> Option<usize> {
        if let Storage::Paged { page_tokens } = self.storage { Some(page_tokens) } else { None }
    }

    pub fn has_bias(&self) -> bool {
        self.mask == Some(MaskKind::Bias)
    }

    /// What the backward pass keeps log-sum-exps multiplied by. A bias can make them so large that this would overflow.
    pub fn log_unit(&self) -> f32 {
        if self.has_bias() { 1.0 } else { std::f32::consts::LOG2_E }
    }

    /// Whether the scale, or the cap, can wait for the exponential, where it costs nothing.
    pub fn defers_scale(&self) -> bool {
        (self.positive_scale || self.soft_cap) && !self.alibi && !self.has_bias()
    }
}

/// What a kernel computes: the output, or the gradients that it is named for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pass {
    Forward,
    Queries,
    Keys,
    Values,
    KeysAndValues,
    /// The same, with each tile adding its share of the queries' gradient to [`pieces`].
    All,
}

impl Pass {
    pub fn is_transposed(self) -> bool {
        !matches!(self, Self::Forward | Self::Queries)
    }

    /// Whether it multiplies a [partner](Tensor::Partner) by the values, and so has the gradients of the scores.
    pub fn has_partner(self) -> bool {
        !matches!(self, Self::Forward | Self::Values)
    }

    /// Whether it has the values' gradient beside the keys'.
    pub fn has_second_output(self) -> bool {
        matches!(self, Self::KeysAndValues | Self::All)
    }

    /// Whether it multiplies the probabilities by the values.
    pub fn mixes_values(self) -> bool {
        !matches!(self, Self::Queries | Self::Keys)
    }
}

/// What does the loading and multiplying.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Level {
    Naive,
    /// Plain arithmetic on f32 tiles in shared memory, `chunk` dimensions of Q and K at a time.
    Portable {
        chunk: usize,
        passes: usize,
    },
    /// The cooperative matrices of Vulkan and Metal.
    Cooperative,
    Mma,
    Hopper {
        stages: usize,
        queries_in_registers: bool,
    },
}

/// An attention kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flash {
    pub variant: Variant,
    pub pass: Pass,
    pub level: Level,
    /// The groups of 32 units that compute, and the subtiles of each.
    pub warps: usize,
    pub subtiles: usize,
    /// The keys of a block.
    pub block: usize,
    /// The output dimensions of a slice, a multiple of 16.
    pub slice: usize,
    pub pipelined: bool,
    pub target: Target,
}

impl Flash {
    /// The rows of a tile.
    pub fn tile_rows(&self) -> usize {
        if self.level == Level::Naive { 1 } else { self.warps * self.subtiles * SUBTILE_ROWS }
    }

    pub fn is_one_pass(&self) -> bool {
        self.pass == Pass::All
    }

    pub fn slices(&self) -> usize {
        self.dims(Tensor::Output).div_ceil(self.slice)
    }

    /// The elements of a tensor's row.
    pub fn dims(&self, tensor: Tensor) -> usize {
        match tensor {
            Tensor::Queries | Tensor::Keys => self.variant.qk_dim,
            Tensor::Output if self.pass.has_partner() => self.variant.qk_dim,
            _ => self.variant.v_dim,
        }
    }

    /// Whether an item needs only its own slice of a tensor.
    pub fn is_sliced(&self, tensor: Tensor) -> bool {
        tensor == Tensor::Output || tensor == Tensor::Values && !self.pass.has_partner()
    }

    /// The columns that an item holds of a tensor, with padding.
    pub fn width(&self, tensor: Tensor) -> usize {
        match tensor {
            _ if self.is_sliced(tensor) => self.slice,
            Tensor::Keys if self.pass.has_partner() => self.slices() * self.slice,
            Tensor::Partner if !self.pass.has_partner() => 0,
            _ => self.dims(tensor).next_multiple_of(16),
        }
    }

    /// The steps of 16 dimensions in a dot product.
    pub fn qk_steps(&self) -> usize {
        self.variant.qk_dim.div_ceil(16)
    }

    /// A lane's rows, scores and outputs.
    pub fn lane_rows(&self) -> usize {
        2 * self.subtiles
    }

    pub fn lane_scores(&self) -> usize {
        self.subtiles * self.block / 2
    }

    pub fn lane_outputs(&self) -> usize {
        self.subtiles * self.slice / 2
    }

    /// Whether it is on NVIDIA's matrix instructions, where elements have 16 bits and rows are 16-byte aligned.
    pub fn has_matrices(&self) -> bool {
        matches!(self.level, Level::Mma | Level::Hopper { .. })
    }

    pub fn shared_bytes(&self) -> usize {
        match self.level {
            Level::Naive => 0,
            Level::Portable { chunk, .. } => portable::plain::shared_bytes(self, chunk),
            Level::Cooperative => portable::cooperative::shared_bytes(self),
            Level::Mma => mma::shared_bytes(self),
            Level::Hopper { stages, .. } => hopper::shared_bytes(self, stages),
        }
    }
}

/// The lane's row, and the column before the lane's own offset, of element `index` of subtiles `width` wide.
pub fn place(index: usize, width: usize) -> (usize, usize) {
    let (subtile, within) = (index / (width / 2), index % (width / 2));
    (2 * subtile + within % 4 / 2, within / 4 * 8 + within % 2)
}

impl Program for Flash {
    fn name(&self) -> &'static str {
        match self.level {
            Level::Naive => "naive_attention",
            Level::Portable { .. } => "portable_attention",
            Level::Cooperative => "cooperative_attention",
            Level::Mma => "mma_attention",
            Level::Hopper { .. } => hopper::NAME,
        }
    }

    fn units(&self) -> usize {
        match self.level {
            Level::Naive => self.target.row_units(),
            Level::Hopper { .. } => 32 * self.warps + super::ptx::warpgroup::WARPGROUP,
            _ => 32 * self.warps,
        }
    }

    fn tensor_maps(&self) -> usize {
        if matches!(self.level, Level::Hopper { .. }) { TENSOR_MAPS - usize::from(!self.pass.has_partner()) } else { 0 }
    }

    fn expand(&self, scope: &Scope) {
        match self.level {
            Level::Naive => naive::attend::expand(scope, *self),
            Level::Portable { passes, .. } => portable::attend::expand::<Tiles>(scope, *self, passes),
            Level::Cooperative if self.variant.dtype == Dtype::F16 => {
                portable::attend::expand::<Fragments<half::f16>>(scope, *self, 1)
            }
            Level::Cooperative => portable::attend::expand::<Fragments<half::bf16>>(scope, *self, 1),
            Level::Mma => mma::attend::expand(scope, *self),
            Level::Hopper { stages, queries_in_registers } => {
                hopper::attend::expand(scope, *self, stages, queries_in_registers)
            }
        }
    }
}
