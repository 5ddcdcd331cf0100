//! The main loop for any GPU, any dtype and any alignment: f32 tiles in shared memory, and plain arithmetic.
//!
//! Q and K pass through shared memory `chunk` dimensions at a time, and Q stays there if one chunk is all of it. With
//! two passes this is the tiled algorithm: the first finds each row's level, so that the second never rescales.

use cubecl::prelude::*;

use super::{
    Flash,
    output::store_tile,
    place,
    scores::{adjust, fetch_mask, lane_rows},
    sizes::Tensor,
    softmax::Softmax,
    tile::{Tile, lane_column, lane_row},
};
use crate::kernels::{
    F2, F4,
    activations::dot4,
    cast::load_element,
    collective::{cube_index, filled, unit, vector2},
    ptx,
};

/// The vectors from one row of a chunk to the next. An odd number spreads the rows over the banks.
fn chunk_stride(chunk: usize) -> usize {
    (chunk / 4) | 1
}

/// The pairs from one row of values to the next.
fn value_stride(config: &Flash) -> usize {
    config.slice / 2 + 2
}

pub fn shared_bytes(config: &Flash, chunk: usize) -> usize {
    (config.tile_rows() + config.block) * chunk_stride(chunk) * 16 + config.block * value_stride(config) * 8
}

/// The element `dim` of a row that starts at `start`, or 0 if there is no such row or dimension.
#[cube]
fn element(#[comptime] tensor: Tensor, start: usize, dim: usize, live: bool, #[comptime] config: Flash) -> f32 {
    let mut value = 0.0f32;
    if live && dim < comptime![if tensor == Tensor::Values { config.variant.v_dim } else { config.variant.qk_dim }] {
        value = load_element(comptime![tensor.role()], start + dim, config.variant.dtype);
    }
    value
}

/// Stages a chunk of the tile's queries, or of the block of keys at `first_key`.
#[cube]
fn stage_chunk(
    staged: &mut [F4],
    tile: &Tile,
    first_key: usize,
    first_dim: usize,
    #[comptime] tensor: Tensor,
    #[comptime] chunk: usize,
    #[comptime] config: Flash,
) {
    let rows = comptime![if tensor == Tensor::Queries { config.tile_rows() } else { config.block }];
    for index in range_stepped(unit(), comptime![rows * chunk / 4], comptime![32 * config.warps]) {
        let (row, quad) = (index / comptime![chunk / 4], index % comptime![chunk / 4]);
        let (start, live) = tile.source_row(tensor, first_key, row, config);
        let mut four = F4::new(0.0f32);
        #[unroll]
        for offset in 0..4usize {
            four.insert(offset, element(tensor, start, first_dim + 4 * quad + offset, live, config));
        }
        staged[row * comptime![chunk_stride(chunk)] + quad] = four;
    }
}

#[cube]
fn stage_values(staged: &mut [F2], tile: &Tile, first_key: usize, #[comptime] config: Flash) {
    let pairs = comptime![config.slice / 2];
    for index in range_stepped(unit(), comptime![config.block * pairs], comptime![32 * config.warps]) {
        let (key, dim) = (first_key + index / pairs, tile.first_dim + index % pairs * 2);
        let start = tile.key_row(Tensor::Values, key, config);
        staged[index / pairs * comptime![value_stride(&config)] + index % pairs] = vector2::<f32>(
            element(Tensor::Values, start, dim, key < tile.keys, config),
            element(Tensor::Values, start, dim + 1, key < tile.keys, config),
        );
    }
}

/// `outputs += probabilities × values`. A lane gets the other columns of its rows from its three neighbours in turn.
#[cube]
fn mix_values(outputs: &mut Array<f32>, probabilities: &Array<f32>, values: &[F2], #[comptime] config: Flash) {
    for turn in 0..4u32 {
        let first = ((UNIT_POS_X % 4) ^ turn) as usize * 2;
        #[unroll]
        for own in 0..comptime![config.block / 4] {
            let at = comptime![own / 2 * 4 + own % 2];
            let upper = plane_shuffle_xor(probabilities[at], turn);
            let lower = plane_shuffle_xor(probabilities[comptime![at + 2]], turn);
            let start = (first + comptime![place(at, config.block).1]) * comptime![value_stride(&config)] + unit() % 4;
            #[unroll]
            for group in 0..comptime![config.slice / 8] {
                let pair = values[start + comptime![4 * group]];
                #[unroll]
                for index in comptime![4 * group]..comptime![4 * group + 4] {
                    let weight = if comptime![index % 4 < 2] { upper } else { lower };
                    outputs[index] = fma(weight, pair.extract(comptime![index % 2]), outputs[index]);
                }
            }
        }
    }
}

#[cube]
pub fn attend(#[comptime] config: Flash, #[comptime] chunk: usize, #[comptime] passes: usize) {
    let item = cube_index(config.target);
    ptx::take_turn(config.target);
    let tile = Tile::new(item, config);
    if tile.blocks == 0 {
        terminate!();
    }
    let (stride, resident) = comptime![(chunk_stride(chunk), chunk >= config.variant.qk_dim)];
    let mut queries = Shared::<[F4]>::new_slice(comptime![config.tile_rows() * stride]);
    let mut keys = Shared::<[F4]>::new_slice(comptime![config.block * stride]);
    let mut values = Shared::<[F2]>::new_slice(comptime![config.block * value_stride(&config)]);
    if resident {
        stage_chunk(&mut queries, &tile, 0usize, 0usize, Tensor::Queries, chunk, config);
    }

    let rows = lane_rows(&tile, config);
    let mut softmax = Softmax::new(config);
    let mut outputs = filled::<f32>(0.0f32, comptime![config.lane_outputs()]);
    for pass in 0..passes {
        softmax.sums[0] = 0.0;
        softmax.sums[1] = 0.0;
        for block in tile.first_block..tile.first_block + tile.blocks {
            let first_key = block * config.block;
            let mut scores = filled::<f32>(0.0f32, comptime![config.lane_scores()]);
            for first_dim in range_stepped(0usize, config.variant.qk_dim, chunk) {
                sync_cube();
                if comptime![!resident] {
                    stage_chunk(&mut queries, &tile, first_key, first_dim, Tensor::Queries, chunk, config);
                }
                stage_chunk(&mut keys, &tile, first_key, first_dim, Tensor::Keys, chunk, config);
                if first_dim == 0 && pass == comptime![passes - 1] {
                    stage_values(&mut values, &tile, first_key, config);
                }
                sync_cube();
                for quad in 0..comptime![chunk / 4] {
                    #[unroll]
                    for index in 0..comptime![config.lane_scores()] {
                        let (row, column) = comptime![place(index, config.block)];
                        let key = keys[(lane_column() + column) * stride + quad];
                        scores[index] = dot4(queries[lane_row(row, config) * stride + quad], key, scores[index]);
                    }
                }
            }
            adjust(&mut scores, &rows, &fetch_mask(&rows, first_key, config), first_key, config);
            softmax.step(&mut scores, config);
            if pass == comptime![passes - 1] {
                if comptime![passes == 1] {
                    softmax.rescale(&mut outputs, config);
                }
                mix_values(&mut outputs, &scores, &values, config);
            }
        }
    }
    store_tile(&tile, &rows, &softmax, &outputs, config);
}
