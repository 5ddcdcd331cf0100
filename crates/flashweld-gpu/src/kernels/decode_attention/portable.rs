//! Attention's main loop for any GPU. The lanes of a part share each key: a lane holds every `lanes`-th vector of the
//! queries, of the key and of the output, and shuffles complete the dot products.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    Attend, PART_KEYS, VECTOR_HALVES, Walk, Work, leave_if_idle, load_vector,
    merge::{NO_SCORE, put_statistics},
};
use crate::kernels::{
    U4,
    collective::{Reduce, across_lanes, filled, unit, unpack_halves},
    operands::{Setting, operand, read, real_setting},
};

/// The keys between two rescalings of the output.
const BATCH: usize = 4;

impl Attend {
    /// The vectors of a key that one lane holds.
    pub fn lane_vectors(&self) -> usize {
        self.vectors().div_ceil(self.lanes)
    }

    fn lane_dims(&self) -> usize {
        self.lane_vectors() * VECTOR_HALVES
    }
}

/// The dimension that is a lane's `index`-th.
#[cube]
fn lane_dim(#[comptime] index: usize, #[comptime] config: Attend) -> usize {
    (unit() % config.lanes + comptime![index / VECTOR_HALVES * config.lanes]) * VECTOR_HALVES
        + comptime![index % VECTOR_HALVES]
}

/// A lane's vectors of a batch of rows.
#[cube]
fn load_batch(
    #[comptime] role: Role,
    start: usize,
    first: usize,
    rows: usize,
    #[comptime] config: Attend,
) -> Array<U4> {
    let vectors = comptime![config.lane_vectors()];
    let mut batch = Array::<U4>::new(comptime![BATCH * vectors]);
    #[unroll]
    for index in 0..comptime![BATCH * vectors] {
        let vector = unit() % config.lanes + comptime![index % vectors * config.lanes];
        batch[index] =
            load_vector(&operand::<U4>(role), start, first + comptime![index / vectors], rows, vector, config);
    }
    batch
}

#[cube]
fn element(batch: &Array<U4>, #[comptime] row: usize, #[comptime] dim: usize, #[comptime] config: Attend) -> f32 {
    let vector = batch[comptime![row * config.lane_vectors() + dim / VECTOR_HALVES]];
    unpack_halves(vector.extract(comptime![dim % VECTOR_HALVES / 2])).extract(comptime![dim % 2])
}

#[cube]
pub fn attend(work: &Work, walk: &mut Walk, parts: &mut [f32], split: usize, #[comptime] config: Attend) {
    let (heads, dims) = comptime![(config.cube_heads, config.lane_dims())];
    let mut queries = filled::<f32>(0.0f32, comptime![heads * dims]);
    #[unroll]
    for index in 0..comptime![heads * dims] {
        let head = work.first_head + min(comptime![index / dims], work.heads - 1);
        let dim = min(lane_dim(comptime![index % dims], config), comptime![config.heads.dim - 1]);
        queries[index] = read::<f32>(Role::Input, head * config.heads.dim + dim) * real_setting(Setting::Real);
    }
    leave_if_idle(work, walk.length, split);

    let mut outputs = filled::<f32>(0.0f32, comptime![heads * dims]);
    let mut maximums = filled::<f32>(NO_SCORE, heads);
    let mut sums = filled::<f32>(0.0f32, heads);
    while walk.continues() {
        let (start, rows) = walk.step(work, config);
        for first in range_stepped(0usize, PART_KEYS, BATCH) {
            let keys = load_batch(Role::Keys, start, first, rows, config);
            let values = load_batch(Role::Values, start, first, rows, config);
            #[unroll]
            for head in 0..heads {
                let mut scores = Array::<f32>::new(BATCH);
                let mut maximum = maximums[head];
                #[unroll]
                for row in 0..BATCH {
                    let mut score = 0.0f32;
                    #[unroll]
                    for dim in 0..dims {
                        score = fma(queries[comptime![head * dims + dim]], element(&keys, row, dim, config), score);
                    }
                    scores[row] = across_lanes::<f32>(score, 1usize, config.lanes, Reduce::Sum);
                    maximum = max(maximum, select(first + row < rows, scores[row], NO_SCORE));
                }
                let carried = (maximums[head] - maximum).exp();
                maximums[head] = maximum;
                sums[head] *= carried;
                #[unroll]
                for row in 0..BATCH {
                    scores[row] = select(first + row < rows, (scores[row] - maximum).exp(), 0.0f32);
                    sums[head] += scores[row];
                }
                #[unroll]
                for dim in 0..dims {
                    let mut output = outputs[comptime![head * dims + dim]] * carried;
                    #[unroll]
                    for row in 0..BATCH {
                        output = fma(scores[row], element(&values, row, dim, config), output);
                    }
                    outputs[comptime![head * dims + dim]] = output;
                }
            }
        }
    }

    #[unroll]
    for head in 0..heads {
        let record = unit() / config.lanes * comptime![config.records()] + comptime![head * config.record()];
        #[unroll]
        for dim in 0..dims {
            if lane_dim(dim, config) < config.heads.dim {
                parts[record + lane_dim(dim, config)] = outputs[comptime![head * dims + dim]];
            }
        }
        if unit() % config.lanes == 0 {
            put_statistics(parts, record, maximums[head], sums[head], walk.lost, config);
        }
    }
}
