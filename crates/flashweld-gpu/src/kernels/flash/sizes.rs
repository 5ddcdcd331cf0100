//! The sizes and strides that a launch passes.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use crate::kernels::operands::{Setting, setting};

/// A tensor as a kernel sees it. The first five are in the order of `Attention::extents`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Tensor {
    Queries,
    Keys,
    Values,
    Output,
    LogSumExp,
    /// What stays in shared memory beside the queries, and is multiplied by the values: the output's gradient.
    Partner,
    /// The values' gradient, in a pass that also has the keys'.
    SecondOutput,
}

impl Tensor {
    pub const fn role(self) -> Role {
        [Role::Input, Role::Keys, Role::Values, Role::Output, Role::LogSumExp, Role::Gradient(3), Role::Gradient(2)]
            [self as usize]
    }

    /// Whether it has a tile's rows, not a block's.
    pub const fn is_resident(self) -> bool {
        !matches!(self, Self::Keys | Self::Values)
    }

    /// What a resident tensor is multiplied by.
    pub const fn streamed(self) -> Self {
        if matches!(self, Self::Queries) { Self::Keys } else { Self::Values }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Size {
    Batch,
    /// Of each sequence, or of all if they are packed.
    Queries,
    /// The same, or the room in a row of the page table.
    Keys,
    Pages,
    Heads,
    Group,
    /// The heads, and the queries, of a tile.
    Pack,
    TileQueries,
    /// The tiles of a *lane*: a block of `Pack` heads of one sequence, or of all if they are packed.
    Tiles,
    Lanes,
    /// The lanes that are worked on together, whose keys fit in L2.
    Section,
    Splits,
    Items,
    Before,
    After,
    /// 1 if the last query is at the last key, else 0.
    BottomRight,
    /// f32.
    SoftCap,
    /// Dropout's least hash that is kept, and the f32 that makes up for the others.
    DropThreshold,
    KeptFactor,
    /// The query heads that a transposed tile is seen by, one after another.
    Fold,
    /// How many tiles add to a [piece](super::pieces) in their order. The others follow in any.
    OrderedTurns,
    /// The heads and the tokens of the columns' [terms](super::terms).
    TermHeads,
    TermTokens,
    /// The tokens that share a mean, and how many means the queries have.
    CentredQueries,
    CentredKeys,
    QueryBlocks,
    MaskQueries,
    MaskKeys,
    /// Whether the mask's keys are adjacent, and its rows start at multiples of eight of them.
    MaskAligned,
}

impl Size {
    const COUNT: usize = Self::MaskAligned as usize + 1;

    pub const fn setting(self) -> Setting {
        Setting::Own(self as usize)
    }

    /// The stride of the mask's sequence, head, query or key axis.
    pub const fn mask_stride(axis: usize) -> Setting {
        Setting::Own(Self::COUNT + axis)
    }

    /// The stride of tensor `index`'s batch, token or head axis.
    pub const fn stride(index: usize, axis: usize) -> Setting {
        Setting::Own(Self::COUNT + 4 + 3 * index + axis)
    }
}

#[cube]
pub fn size(#[comptime] which: Size) -> usize {
    setting(comptime![which.setting()]) as usize
}

#[cube]
pub fn stride(#[comptime] tensor: Tensor, #[comptime] axis: usize) -> usize {
    setting(comptime![Size::stride(tensor as usize, axis)]) as usize
}

/// Where a row starts, in elements. The batch stride of a packed tensor is 0.
#[cube]
pub fn row_start(#[comptime] tensor: Tensor, batch: usize, token: usize, head: usize) -> usize {
    batch * stride(tensor, 0usize) + token * stride(tensor, 1usize) + head * stride(tensor, 2usize)
}
