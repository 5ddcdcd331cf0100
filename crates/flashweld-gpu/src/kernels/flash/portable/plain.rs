//! The products for any GPU, any dtype and any alignment: f32 tiles in shared memory, and plain arithmetic.
//!
//! Q and K pass through shared memory `chunk` dimensions at a time, and Q stays there if one chunk is all of it.

use cubecl::prelude::*;

use super::{
    super::{
        Flash, Level, Pass, place,
        sizes::Tensor,
        softmax::Softmax,
        tile::{Tile, lane_column, lane_row},
    },
    Products,
};
use crate::kernels::{
    F2, F4,
    activations::dot4,
    cast::load_element,
    collective::{filled, unit, vector2},
    operands::read,
    weights::signed_byte,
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
    if live && dim < comptime![config.dims(tensor)] {
        let (role, at) = (comptime![tensor.role()], start + dim);
        if comptime![config.variant.integer.is_some() && tensor != Tensor::Values] {
            value = f32::cast_from(signed_byte(read::<u32>(role, at / 4) >> (at % 4 * 8) as u32, 0usize));
        } else {
            value = load_element(role, at, config.variant.dtype);
        }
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
    let rows = comptime![if tensor.is_resident() { config.tile_rows() } else { config.block }];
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
fn stage_values(
    staged: &mut [F2],
    tile: &Tile,
    first_key: usize,
    #[comptime] tensor: Tensor,
    #[comptime] config: Flash,
) {
    let pairs = comptime![config.slice / 2];
    for index in range_stepped(unit(), comptime![config.block * pairs], comptime![32 * config.warps]) {
        let (key, dim) = (first_key + index / pairs, tile.first_dim + index % pairs * 2);
        let start = tile.key_row(tensor, key, config);
        staged[index / pairs * comptime![value_stride(&config)] + index % pairs] = vector2::<f32>(
            element(tensor, start, dim, key < tile.keys, config),
            element(tensor, start, dim + 1, key < tile.keys, config),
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

impl Flash {
    fn chunk(&self) -> usize {
        let Level::Portable { chunk, .. } = self.level else { unreachable!("only this level has chunks") };
        chunk
    }

    fn queries_stay(&self) -> bool {
        self.pass == Pass::Forward && self.chunk() >= self.variant.qk_dim
    }
}

#[derive(CubeType)]
pub struct Tiles {
    resident: Shared<[F4]>,
    streamed: Shared<[F4]>,
    values: Shared<[F2]>,
    outputs: Array<f32>,
    #[cube(comptime)]
    config: Flash,
}

#[cube]
impl Products for Tiles {
    fn open(tile: &Tile, #[comptime] config: Flash) -> Self {
        let (chunk, stride) = comptime![(config.chunk(), chunk_stride(config.chunk()))];
        let mut resident = Shared::<[F4]>::new_slice(comptime![config.tile_rows() * stride]);
        if comptime![config.queries_stay()] {
            stage_chunk(&mut resident, tile, 0usize, 0usize, Tensor::Queries, chunk, config);
        }
        Tiles {
            resident,
            streamed: Shared::<[F4]>::new_slice(comptime![config.block * stride]),
            values: Shared::<[F2]>::new_slice(comptime![config.block * value_stride(&config)]),
            outputs: filled::<f32>(0.0f32, comptime![config.lane_outputs()]),
            config,
        }
    }

    fn dots(this: &mut Self, tile: &Tile, seen: &Tile, first_key: usize, #[comptime] tensor: Tensor) -> Array<f32> {
        let (config, chunk) = comptime![(this.config, this.config.chunk())];
        let stride = comptime![chunk_stride(chunk)];
        let mut sums = filled::<f32>(0.0f32, comptime![config.lane_scores()]);
        for first_dim in range_stepped(0usize, comptime![config.dims(tensor)], chunk) {
            sync_cube();
            if comptime![!config.queries_stay()] {
                stage_chunk(&mut this.resident, tile, first_key, first_dim, tensor, chunk, config);
            }
            stage_chunk(&mut this.streamed, seen, first_key, first_dim, comptime![tensor.streamed()], chunk, config);
            sync_cube();
            for quad in 0..comptime![chunk / 4] {
                #[unroll]
                for index in 0..comptime![config.lane_scores()] {
                    let (row, column) = comptime![place(index, config.block)];
                    let right = this.streamed[(lane_column() + column) * stride + quad];
                    sums[index] = dot4(this.resident[lane_row(row, config) * stride + quad], right, sums[index]);
                }
            }
        }
        sums
    }

    fn rescale(this: &mut Self, softmax: &Softmax) {
        softmax.rescale(&mut this.outputs, comptime![this.config]);
    }

    fn mix(this: &mut Self, weights: &Array<f32>, tile: &Tile, first_key: usize, #[comptime] tensor: Tensor) {
        stage_values(&mut this.values, tile, first_key, tensor, comptime![this.config]);
        sync_cube();
        mix_values(&mut this.outputs, weights, &this.values, comptime![this.config]);
    }

    fn outputs(this: &mut Self) -> Array<f32> {
        let mut outputs = Array::<f32>::new(comptime![this.config.lane_outputs()]);
        #[unroll]
        for index in 0..comptime![this.config.lane_outputs()] {
            outputs[index] = this.outputs[index];
        }
        outputs
    }
}
