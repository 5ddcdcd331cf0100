//! Elements of any floating-point type as f32, and the kernel that converts them.

use cubecl::prelude::*;
use flashweld_core::{attention::Dtype, operand::Role};
use half::f16;

use super::{
    PLAIN_UNITS, Program,
    collective::{cube_index, unit},
    operands::{operand, read, token_count},
    ptx,
};
use crate::Target;

/// The loads that a unit has in flight.
pub const UNIT_ELEMENTS: usize = 16;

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

/// The length of an operand of a 16-bit type.
#[cube]
pub fn element_count(#[comptime] role: Role, #[comptime] dtype: Dtype) -> usize {
    if comptime![dtype == Dtype::F16] { operand::<f16>(role).len() } else { operand::<u16>(role).len() }
}

/// Rounds to the nearest even, and keeps a NaN from carrying into its sign. A shader may have no bf16, or truncate to it.
#[cube]
pub fn bf16_bits(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    select(bits & 0x7FFF_FFFF > 0x7F80_0000, 0x7FC0u32, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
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
        let mut buffer = operand::<u16>(role);
        buffer[index] = u16::cast_from(bf16_bits(value));
    }
}

/// Converts as many elements as the launch has tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Convert {
    pub from: Dtype,
    pub to: Dtype,
    pub target: Target,
}

impl Program for Convert {
    fn name(&self) -> &'static str {
        "cast"
    }

    fn expand(&self, scope: &Scope) {
        cast::expand(scope, *self);
    }
}

#[cube]
fn cast(#[comptime] config: Convert) {
    let first = cube_index(config.target) * comptime![UNIT_ELEMENTS * PLAIN_UNITS] + unit();
    let mut values = Array::<f32>::new(UNIT_ELEMENTS);
    ptx::take_turn(config.target);
    #[unroll]
    for step in 0..UNIT_ELEMENTS {
        values[step] = load_element(Role::Input, min(first + step * PLAIN_UNITS, token_count() - 1), config.from);
    }
    #[unroll]
    for step in 0..UNIT_ELEMENTS {
        if first + step * PLAIN_UNITS < token_count() {
            store_element(Role::Output, first + step * PLAIN_UNITS, values[step], config.to);
        }
    }
}
