//! Which probabilities are dropped, by the rule of [`flashweld_core::attention::dropout`].

use cubecl::prelude::*;
use flashweld_core::{
    attention::dropout::{KEY_STEP, MIX_FACTORS},
    operand::Role,
};

use super::{
    Flash, place,
    scores::Row,
    sizes::{Size, size},
    tile::lane_column,
};
use crate::kernels::operands::{read, real_setting};

#[cube]
fn mix(word: u32) -> u32 {
    let first = (word ^ (word >> 16)) * comptime![MIX_FACTORS[0]];
    let second = (first ^ (first >> 15)) * comptime![MIX_FACTORS[1]];
    second ^ (second >> 16)
}

/// What the queries of a head share.
#[cube]
pub fn head_word(sequence: usize, head: usize) -> u32 {
    let seed = mix(mix(read::<u32>(Role::Seeds, 0usize)) ^ read::<u32>(Role::Seeds, 1usize));
    mix(mix(seed ^ sequence as u32) ^ head as u32)
}

#[cube]
pub fn keeps(row: &Row, column: usize, #[comptime] config: Flash) -> bool {
    let (query, key) = if comptime![config.pass.is_transposed()] { (column, row.query) } else { (row.query, column) };
    mix(mix(row.head_word ^ query as u32) ^ (key as u32 * KEY_STEP)) as usize >= size(Size::DropThreshold)
}

/// What the kept probabilities are multiplied by.
#[cube]
pub fn kept_factor(#[comptime] config: Flash) -> f32 {
    if config.variant.dropout { real_setting(comptime![Size::KeptFactor.setting()]) } else { 1.0f32.runtime() }
}

/// Zeros the dropped probabilities of a block.
#[cube]
pub fn drop_some(probabilities: &mut Array<f32>, rows: &Sequence<Row>, first_key: usize, #[comptime] config: Flash) {
    #[unroll]
    for index in 0..comptime![if config.variant.dropout { config.lane_scores() } else { 0 }] {
        let (row, column) = comptime![place(index, config.block)];
        let kept = keeps(rows.index(row), first_key + lane_column() + column, config);
        probabilities[index] = select(kept, probabilities[index], 0.0f32);
    }
}
