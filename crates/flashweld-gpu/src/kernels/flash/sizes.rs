//! The sizes and strides that a launch passes, and access to the tensors through them.

use cubecl::prelude::*;
use flashweld_core::{attention::Dtype, operand::Role};
use half::f16;

use crate::kernels::operands::{Setting, operand, read, setting};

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

#[cube]
pub fn load_element(#[comptime] role: Role, index: usize, #[comptime] dtype: Dtype) -> f32 {
    if comptime![dtype == Dtype::F32] {
        read::<f32>(role, index)
    } else if comptime![dtype == Dtype::F16] {
        f32::cast_from(read::<f16>(role, index))
    } else {
        f32::reinterpret(u32::cast_from(read::<u16>(role, index)) << 16)
    }
}

#[cube]
pub fn store_element(#[comptime] role: Role, index: usize, value: f32, #[comptime] dtype: Dtype) {
    if comptime![dtype == Dtype::F32] {
        let mut buffer = operand::<f32>(role);
        buffer[index] = value;
    } else if comptime![dtype == Dtype::F16] {
        let mut buffer = operand::<f16>(role);
        buffer[index] = f16::cast_from(value);
    } else {
        // Shaders have no bf16. This rounds to the nearest even, and keeps a NaN from carrying into its sign.
        let bits = u32::reinterpret(value);
        let rounded = select(bits & 0x7FFF_FFFF > 0x7F80_0000, 0x7FC0u32, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
        let mut buffer = operand::<u16>(role);
        buffer[index] = u16::cast_from(rounded);
    }
}
