//! A unit's share of one chunk: a group of four rows, times each token.

use cubecl::prelude::*;
use flashweld_core::{
    MatrixShape,
    layout::{CHUNK_GROUPS, Layout, Scales},
};

use super::{config::TEAM, staging::Activations};
use crate::kernels::{
    U4,
    activations::{BLOCK_QUADS, dot_bytes},
    collective::unit,
    weights::{Fragment, QUAD_ROWS, TILE_QUADS, chunk_groups, has},
};

/// Adds to `sums`, which is indexed by token and row, from the chunk at vector `start` of `packed`.
#[cube]
pub fn accumulate(
    sums: &mut Array<f32>,
    packed: &[U4],
    start: usize,
    chunk: usize,
    activations: &Activations,
    #[comptime] matrix: MatrixShape,
    #[comptime] tokens: usize,
) {
    let place = unit() % TEAM;
    let groups = chunk_groups(chunk, matrix);
    if place / TILE_QUADS < groups {
        let layout = comptime![matrix.layout()];
        let fragment = Fragment::load(packed, start, groups, place, layout);
        let group = chunk * CHUNK_GROUPS + place / TILE_QUADS;
        #[unroll]
        for token in 0..tokens {
            if comptime![layout.is_quantized()] {
                dot_codes(sums, &fragment, activations, group, token, layout);
            } else {
                dot_floats(sums, &fragment, activations, group, token, layout);
            }
        }
    }
}

#[cube]
fn dot_codes(
    sums: &mut Array<f32>,
    fragment: &Fragment,
    activations: &Activations,
    group: usize,
    #[comptime] token: usize,
    #[comptime] layout: Layout,
) {
    let (codes, scale_and_sum) = activations.coded_block(token, group);
    let scale = scale_and_sum.extract(0usize);
    let halves = comptime![has(layout, Scales::TwoLevelHalves)];
    // The block's sum cannot remove the zero point of a half, so the dot products start from that half's share.
    let mut low_start = 0i32;
    let mut high_start = 0i32;
    if halves {
        let negated = comptime![u32::from_le_bytes([(layout.zero_point() as u8).wrapping_neg(); 4])];
        #[unroll]
        for quad in 0..comptime![BLOCK_QUADS / 2] {
            low_start = dot_bytes(negated, codes[quad], low_start);
            high_start = dot_bytes(negated, codes[quad + 4], high_start);
        }
    }
    #[unroll]
    for row in 0..QUAD_ROWS {
        let weights = fragment.row(row);
        let at = comptime![token * QUAD_ROWS + row];
        let mut low = low_start;
        #[unroll]
        for quad in 0..comptime![BLOCK_QUADS / 2] {
            low = dot_bytes(weights.codes(quad), codes[quad], low);
        }
        let mut high = if halves { high_start } else { low };
        #[unroll]
        for quad in comptime![BLOCK_QUADS / 2]..BLOCK_QUADS {
            high = dot_bytes(weights.codes(quad), codes[quad], high);
        }
        if halves {
            let both = fma(weights.low_scale, f32::cast_from(low), weights.high_scale * f32::cast_from(high));
            sums[at] = fma(both, scale, sums[at]);
        } else {
            let offset_part = fma(weights.offset, scale_and_sum.extract(1usize), sums[at]);
            sums[at] = fma(weights.low_scale, f32::cast_from(high) * scale, offset_part);
        }
    }
}

#[cube]
fn dot_floats(
    sums: &mut Array<f32>,
    fragment: &Fragment,
    activations: &Activations,
    group: usize,
    #[comptime] token: usize,
    #[comptime] layout: Layout,
) {
    let quads = comptime![layout.group_columns() / 4];
    #[unroll]
    for quad in 0..quads {
        let values = activations.float_quad(token, group * quads + quad);
        #[unroll]
        for row in 0..QUAD_ROWS {
            let weights = fragment.row(row);
            let at = comptime![token * QUAD_ROWS + row];
            #[unroll]
            for column in 0..4usize {
                sums[at] = fma(weights.weight(comptime![4 * quad + column]), values.extract(column), sums[at]);
            }
        }
    }
}
