//! Attention's main loop on `mma.sync`. A part is a warp.
//!
//! Both products are transposed, so that the eight columns of a tile are heads: `Sᵀ = K × Qᵀ` is 16 keys by 8 heads, and
//! `Oᵀ = Vᵀ × Pᵀ` is a tile for each 16 dimensions. With `lane = 4 * g + t`, a lane holds the scores, statistics and
//! outputs of heads `2t` and `2t + 1`. The order of dimensions within a product is free, so lanes load whole vectors.
//! Q and P are each split into two f16 terms, which keeps the accuracy of f32 for arithmetic that is free here.

use cubecl::prelude::*;
use flashweld_core::{attention::Dtype, operand::Role};

use super::{
    Attend, VECTOR_HALVES, Walk, Work, leave_if_idle,
    merge::{NO_SCORE, put_statistics},
    rows::Rows,
};
use crate::kernels::{
    F4, U2, U4,
    collective::{Reduce, across_lanes, filled, pack_halves, unit, unpack_halves, vector2, vector4},
    operands::{Setting, read, real_setting},
    ptx,
};

/// The heads of a tile.
pub const TILE_HEADS: usize = 8;
/// Probabilities are scaled by this, so that small ones do not vanish in f16.
const PROBABILITY_SCALE: f32 = 16384.0;

#[cube]
fn mma_f16(a: U4, b: U2, c: F4) -> F4 {
    ptx::mma(a, b, c, Dtype::F16)
}

/// Two floats as a pair of f16s, and the pair of what those miss.
#[cube]
fn two_terms(low: f32, high: f32) -> U2 {
    let main = pack_halves(low, high);
    let rounded = unpack_halves(main);
    vector2::<u32>(main, pack_halves(low - rounded.extract(0usize), high - rounded.extract(1usize)))
}

/// Puts the scaled queries in shared memory, by vector of dimensions / 4, half of the vector, and lane. An element is
/// the two words of the main term, then the two of the rest.
#[cube]
fn stage_queries(work: &Work, #[comptime] config: Attend) -> Shared<[U4]> {
    let count = comptime![config.vectors().div_ceil(4) * 64];
    let mut queries = Shared::<[U4]>::new_slice(count);
    for index in range_stepped(unit(), count, comptime![config.unit_count()]) {
        let head = index % 32 / 4;
        let vector = index / 64 * 4 + index % 4;
        let mut four = F4::new(0.0f32);
        if head < work.heads && vector < comptime![config.vectors()] {
            let at = ((work.first_head + head) * comptime![config.vectors()] + vector) * 2 + index / 32 % 2;
            four = read::<F4>(Role::Input, at) * F4::new(real_setting(Setting::Real));
        }
        let first = two_terms(four.extract(0usize), four.extract(1usize));
        let second = two_terms(four.extract(2usize), four.extract(3usize));
        queries[index] = vector4::<u32>(
            first.extract(0usize),
            second.extract(0usize),
            first.extract(1usize),
            second.extract(1usize),
        );
    }
    queries
}

/// The scores of keys `g` and `g + 8`, each for two heads. `keys` holds those two rows' vectors `t`, `t + 4`, ….
#[cube]
fn score(keys: &Array<U4>, queries: &[U4], #[comptime] rounds: usize) -> F4 {
    let mut main = F4::new(0.0f32);
    let mut rest = F4::new(0.0f32);
    #[unroll]
    for index in 0..comptime![2 * rounds] {
        let upper = keys[comptime![index / 2 * 2]];
        let lower = keys[comptime![index / 2 * 2 + 1]];
        let (even, odd) = comptime![(index % 2 * 2, index % 2 * 2 + 1)];
        let tile = vector4::<u32>(upper.extract(even), lower.extract(even), upper.extract(odd), lower.extract(odd));
        let terms = queries[comptime![index * 32] + unit() % 32];
        main = mma_f16(tile, vector2::<u32>(terms.extract(0usize), terms.extract(1usize)), main);
        rest = mma_f16(tile, vector2::<u32>(terms.extract(2usize), terms.extract(3usize)), rest);
    }
    main + rest
}

/// `outputs = outputs * carried + Vᵀ × Pᵀ`. `values` holds vectors `g`, `g + 8`, … of keys `2t`, `2t + 1`, `2t + 8` and
/// `2t + 9`, and each word of a vector makes a tile, whose rows `g` and `g + 8` are that word's two dimensions.
#[cube]
fn mix_values(outputs: &mut Array<F4>, values: &Array<U4>, probabilities: F4, carried: F4, #[comptime] rounds: usize) {
    let upper = two_terms(probabilities.extract(0usize), probabilities.extract(1usize));
    let lower = two_terms(probabilities.extract(2usize), probabilities.extract(3usize));
    let main = vector2::<u32>(ptx::transpose_8x8(upper.extract(0usize)), ptx::transpose_8x8(lower.extract(0usize)));
    let rest = vector2::<u32>(ptx::transpose_8x8(upper.extract(1usize)), ptx::transpose_8x8(lower.extract(1usize)));
    #[unroll]
    for index in 0..comptime![4 * rounds] {
        let mut tile = U4::new(0u32);
        #[unroll]
        for word in 0..4usize {
            let first = values[comptime![index / 4 * 4 + word / 2 * 2]].extract(comptime![index % 4]);
            let second = values[comptime![index / 4 * 4 + word / 2 * 2 + 1]].extract(comptime![index % 4]);
            tile.insert(
                word,
                ptx::permute_bytes(first, second, comptime![if word % 2 == 0 { 0x5410u32 } else { 0x7632u32 }]),
            );
        }
        // Tensor cores truncate as they add, so the long sum is kept outside them.
        let step = mma_f16(tile, main, mma_f16(tile, rest, F4::new(0.0f32)));
        outputs[index] = fma(outputs[index], carried, step);
    }
}

#[cube]
pub fn attend(work: &Work, walk: &mut Walk, parts: &mut [f32], split: usize, #[comptime] config: Attend) {
    let (key_rounds, value_rounds) = comptime![(config.vectors().div_ceil(4), config.vectors().div_ceil(8))];
    let g = unit() % 32 / 4;
    let t = unit() % 4;
    let queries = stage_queries(work, config);
    leave_if_idle(work, walk.length, split);
    let source = Rows::new(config);
    let (first_start, first_rows) = walk.step(work, config);
    source.request(first_start, first_rows, config);
    sync_cube();

    let mut outputs = filled::<F4>(F4::new(0.0f32), comptime![4 * value_rounds]);
    let mut maximums = filled::<f32>(NO_SCORE, 2usize);
    let mut sums = filled::<f32>(0.0f32, 2usize);
    let mut start = first_start;
    let mut rows = first_rows;
    let mut steps = 0u32;
    // A step without rows is past the end, or has lost its page, which makes the result NaN whatever follows.
    while rows > 0 {
        source.arrive(steps, config);
        let mut values = Array::<U4>::new(comptime![4 * value_rounds]);
        #[unroll]
        for index in 0..comptime![4 * value_rounds] {
            let row = 2 * t + comptime![index % 2 + index % 4 / 2 * 8];
            values[index] = source.vector(Role::Values, start, row, rows, g + comptime![index / 4 * 8], config);
        }
        let mut keys = Array::<U4>::new(comptime![2 * key_rounds]);
        #[unroll]
        for index in 0..comptime![2 * key_rounds] {
            let (row, vector) = (g + comptime![index % 2 * 8], t + comptime![index / 2 * 4]);
            keys[index] = source.vector(Role::Keys, start, row, rows, vector, config);
        }
        let scores = score(&keys, &queries, key_rounds);
        let (next_start, next_rows) = walk.step(work, config);
        source.request(next_start, next_rows, config);

        let mut probabilities = F4::new(0.0f32);
        let mut carried = F4::new(0.0f32);
        #[unroll]
        for head in 0..2usize {
            let upper = select(g < rows, scores.extract(head), NO_SCORE);
            let lower = select(g + 8 < rows, scores.extract(comptime![head + 2]), NO_SCORE);
            let maximum = max(maximums[head], across_lanes::<f32>(max(upper, lower), 4usize, 32usize, Reduce::Max));
            let factor = (maximums[head] - maximum).exp();
            let upper_probability = (upper - maximum).exp() * PROBABILITY_SCALE;
            let lower_probability = (lower - maximum).exp() * PROBABILITY_SCALE;
            maximums[head] = maximum;
            sums[head] = fma(sums[head], factor, upper_probability + lower_probability);
            probabilities.insert(head, upper_probability);
            probabilities.insert(comptime![head + 2], lower_probability);
            carried.insert(head, factor);
            carried.insert(comptime![head + 2], factor);
        }
        mix_values(&mut outputs, &values, probabilities, carried, value_rounds);
        start = next_start;
        rows = next_rows;
        steps += 1;
    }

    #[unroll]
    for head in 0..2usize {
        let sum = across_lanes::<f32>(sums[head], 4usize, 32usize, Reduce::Sum);
        if 2 * t + head < config.cube_heads {
            let record = unit() / 32 * comptime![config.records()] + (2 * t + head) * comptime![config.record()];
            #[unroll]
            for index in 0..comptime![4 * value_rounds] {
                let dim = (g + comptime![index / 4 * 8]) * VECTOR_HALVES + comptime![index % 4 * 2];
                if dim < config.heads.dim {
                    parts[record + dim] = outputs[index].extract(head);
                    parts[record + dim + 1] = outputs[index].extract(comptime![head + 2]);
                }
            }
            if g == 0 {
                put_statistics(parts, record, maximums[head], sum, walk.lost, config);
            }
        }
    }
}
