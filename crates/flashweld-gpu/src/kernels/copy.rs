//! Copies rows of words within a device, and clears them.

use cubecl::prelude::*;
use flashweld_core::{attention::Dtype, operand::Role};

use super::{
    PLAIN_UNITS, Program,
    cast::store_element,
    collective::{cube_index, unit},
    operands::{Setting, operand, read, setting, token_count},
    ptx,
};
use crate::Target;

/// The first word of the source and of the target. The source's rows are adjacent.
pub const SOURCE_START: Setting = Setting::Own(0);
pub const TARGET_START: Setting = Setting::Own(1);
/// The words of a row, and from one row of the target to the next.
pub const WIDTH: Setting = Setting::Own(2);
pub const STRIDE: Setting = Setting::Own(3);
pub const CUBE_WORDS: usize = 16 * PLAIN_UNITS;

/// The launch's tokens are all the words.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CopyRows {
    /// Whether the words are f32s, which are added to the target.
    pub add: bool,
    pub target: Target,
}

impl Program for CopyRows {
    fn name(&self) -> &'static str {
        "copy_rows"
    }

    fn expand(&self, scope: &Scope) {
        copy_rows::expand(scope, *self);
    }
}

#[cube]
fn copy_rows(#[comptime] config: CopyRows) {
    let first = cube_index(config.target) * CUBE_WORDS;
    let mut output = operand::<u32>(Role::Output);
    for index in range_stepped(first + unit(), min(first + CUBE_WORDS, token_count()), PLAIN_UNITS) {
        let (word, width) = (read::<u32>(Role::Input, setting(SOURCE_START) as usize + index), setting(WIDTH) as usize);
        let at = setting(TARGET_START) as usize + index / width * setting(STRIDE) as usize + index % width;
        output[at] =
            if config.add { u32::reinterpret(f32::reinterpret(output[at]) + f32::reinterpret(word)) } else { word };
    }
}

/// Zeros an operand. The launch's tokens are its elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Clear {
    pub role: Role,
    pub dtype: Dtype,
    pub target: Target,
}

impl Clear {
    pub const UNIT_ELEMENTS: usize = 16;
}

impl Program for Clear {
    fn name(&self) -> &'static str {
        "clear"
    }

    fn expand(&self, scope: &Scope) {
        clear::expand(scope, *self);
    }
}

#[cube]
fn clear(#[comptime] config: Clear) {
    let first = cube_index(config.target) * comptime![Clear::UNIT_ELEMENTS * PLAIN_UNITS] + unit();
    ptx::take_turn(config.target);
    for step in 0..comptime![Clear::UNIT_ELEMENTS] {
        if first + step * PLAIN_UNITS < token_count() {
            store_element(config.role, first + step * PLAIN_UNITS, 0.0f32, config.dtype);
        }
    }
}
