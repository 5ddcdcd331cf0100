//! The sizes and strides that a launch passes.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use crate::kernels::operands::{Setting, setting};

/// A tensor, in the order of `Attention::extents`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Tensor {
    Queries,
    Keys,
    Values,
    Output,
    LogSumExp,
}

impl Tensor {
    pub const fn role(self) -> Role {
        [Role::Input, Role::Keys, Role::Values, Role::Output, Role::LogSumExp][self as usize]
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
