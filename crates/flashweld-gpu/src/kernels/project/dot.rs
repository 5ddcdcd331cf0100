//! A unit's share of one chunk: a group of four rows, times each token.

use cubecl::prelude::*;
use flashweld_core::{
    MatrixShape,
    layout::{CHUNK_GROUPS, Layout},
};

use super::{
    config::{Project, TEAM},
    staging::Activations,
};
use crate::kernels::{
    U4,
    activations::{BLOCK_QUADS, dot_bytes},
    collective::{filled, unit},
    weights::{Fragment, QUAD_ROWS, TILE_QUADS, chunk_groups, has_halves, has_offsets},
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
    #[comptime] config: Project,
) {
    let place = unit() % TEAM;
    let groups = chunk_groups(chunk, matrix);
    if place / TILE_QUADS < groups {
        let layout = comptime![matrix.layout()];
        let fragment = Fragment::load(packed, start, groups, place, layout, config.target);
        let group = chunk * CHUNK_GROUPS + place / TILE_QUADS;
        #[unroll]
        for token in 0..config.tokens {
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
    let halves = comptime![has_halves(layout)];
    // The block's sum cannot serve a half, whose zero point or offset needs the sum of its own codes.
    let mut half_sums = filled::<i32>(0i32, 2usize);
    if halves {
        let factor = comptime![if has_offsets(layout) { 1 } else { (layout.zero_point() as u8).wrapping_neg() }];
        #[unroll]
        for quad in 0..BLOCK_QUADS {
            let half = comptime![quad / 4];
            half_sums[half] = dot_bytes(comptime![u32::from_le_bytes([factor; 4])], codes[quad], half_sums[half]);
        }
    }
    #[unroll]
    for row in 0..QUAD_ROWS {
        let weights = fragment.row(row);
        let at = comptime![token * QUAD_ROWS + row];
        let mut dots = filled::<i32>(0i32, 2usize);
        if comptime![halves && !has_offsets(layout)] {
            dots[0] = half_sums[0];
            dots[1] = half_sums[1];
        }
        #[unroll]
        for quad in 0..BLOCK_QUADS {
            let half = comptime![quad / 4 * halves as usize];
            dots[half] = dot_bytes(weights.codes(quad), codes[quad], dots[half]);
        }
        if halves {
            let mut both =
                fma(weights.scale(0usize), f32::cast_from(dots[0]), weights.scale(1usize) * f32::cast_from(dots[1]));
            #[unroll]
            for half in 0..comptime![2 * has_offsets(layout) as usize] {
                both = fma(weights.offset(half), f32::cast_from(half_sums[half]), both);
            }
            sums[at] = fma(both, scale, sums[at]);
        } else {
            if comptime![has_offsets(layout)] {
                sums[at] = fma(weights.offset(0usize), scale_and_sum.extract(1usize), sums[at]);
            } else if comptime![layout.zero_point() > 0] {
                let offset = weights.scale(0usize) * comptime![-(layout.zero_point() as f32)];
                sums[at] = fma(offset, scale_and_sum.extract(1usize), sums[at]);
            }
            sums[at] = fma(weights.scale(0usize), f32::cast_from(dots[0]) * scale, sums[at]);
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
