//! The two products on a page of codes. The left operands are the unsigned levels, so each product starts from minus the
//! zero point's share. The keys' scales multiply the scores, and the values' scales the probabilities.

use cubecl::prelude::*;
use flashweld_core::{attention::Dtype, kv::Side};

use super::{super::config::Pass, query_address};
use crate::kernels::{
    F2, F4, U2, U4,
    collective::{filled, unit, unpack_halves, vector2, vector4},
    ptx,
    turbo::page::{Part, RUN_DIMS, SUBNORMAL_STEPS, left_operand},
};

/// The operands of a run.
const OPERANDS: usize = 4;
/// A pair of f16 ones.
const ONES: u32 = 0x3C00_3C00;

#[cube]
fn mma_f16(a: U4, b: U2, c: F4) -> F4 {
    ptx::mma(a, b, c, Dtype::F16)
}

/// What a product must start from, given the sums of its right operand's columns.
#[cube]
fn less_zero_point(sums: F4, #[comptime] part: Part) -> F4 {
    sums * F4::new(comptime![-part.book().zero / SUBNORMAL_STEPS])
}

#[cube]
pub fn query_place(quad: usize) -> (usize, usize) {
    (quad / 4, quad % 4)
}

/// The scales of keys `g` and `g + 8` of each operand, from the first piece of a part.
#[cube]
pub fn load_scales(piece: u32) -> U4 {
    ptx::load_shared_4(piece + UNIT_POS_X % 32 / 4 * 16)
}

/// A factor for each of a fragment's two keys, as one for each of its elements.
#[cube]
fn by_key(factors: F2) -> F4 {
    vector4::<f32>(factors.extract(0usize), factors.extract(0usize), factors.extract(1usize), factors.extract(1usize))
}

/// The address of a run, given that of its piece.
#[cube]
fn run_address(
    address: u32,
    #[comptime] piece: usize,
    #[comptime] run: usize,
    #[comptime] side: Side,
    #[comptime] pass: Pass,
) -> u32 {
    address + comptime![4 * (pass.part(side).run_start(run) - pass.piece_start(side, piece)) as u32]
}

/// A lane's words of a run, in the widest loads that their alignment allows.
#[cube]
fn load_words(run: u32, #[comptime] bits: usize) -> Array<u32> {
    let (start, width) =
        (run + UNIT_POS_X % 32 * comptime![4 * bits as u32], comptime![1usize << bits.trailing_zeros().min(2)]);
    let mut words = Array::<u32>::new(bits);
    #[unroll]
    for load in 0..comptime![bits / width] {
        let (address, first) = (start + comptime![4 * (load * width) as u32], comptime![load * width]);
        if comptime![width == 1] {
            words[first] = ptx::load_shared(address, 4usize);
        } else if comptime![width == 2] {
            let loaded = ptx::load_shared_2(address);
            words[first] = loaded.extract(0usize);
            words[comptime![first + 1]] = loaded.extract(1usize);
        } else {
            let loaded = ptx::load_shared_4(address);
            #[unroll]
            for word in 0..4usize {
                words[comptime![first + word]] = loaded.extract(word);
            }
        }
    }
    words
}

/// For each tile, what every sum of levels times queries starts from.
#[cube]
pub fn score_starts(queries: u32, #[comptime] pass: Pass) -> Array<F4> {
    let (tiles, part) = comptime![(pass.config.tiles(), pass.part(Side::Keys))];
    let mut starts = filled::<F4>(F4::new(0.0f32), tiles);
    if comptime![part.code.is_coded()] {
        #[unroll]
        for tile in 0..tiles {
            #[unroll]
            for run in 0..comptime![part.runs()] {
                let query = ptx::load_shared_2(query_address(queries, tile, run, pass.config));
                starts[tile] = mma_f16(U4::new(ONES), query, starts[tile]);
            }
            starts[tile] = less_zero_point(starts[tile], part);
        }
    }
    starts
}

/// Adds a piece of keys to `sums`, by operand and tile, and its share of the page's mean to `means`, by tile.
#[cube]
pub fn score(
    sums: &mut Array<F4>,
    means: &mut Array<F4>,
    address: u32,
    queries: u32,
    #[comptime] piece: usize,
    #[comptime] pass: Pass,
) {
    let (tiles, part) = comptime![(pass.config.tiles(), pass.part(Side::Keys))];
    #[unroll]
    for run in comptime![pass.first_run(Side::Keys, piece)]..comptime![pass.first_run(Side::Keys, piece + 1)] {
        let start = run_address(address, piece, run, Side::Keys, pass);
        let words = load_words(start, comptime![part.code.bits()]);
        let mean = ptx::load_shared_2(start + comptime![4 * part.code_words() as u32] + UNIT_POS_X % 4 * 8);
        let (low, high) = (mean.extract(0usize), mean.extract(1usize));
        let mut right = Array::<U2>::new(tiles);
        #[unroll]
        for tile in 0..tiles {
            right[tile] = ptx::load_shared_2(query_address(queries, tile, run, pass.config));
            means[tile] = mma_f16(vector4::<u32>(low, low, high, high), right[tile], means[tile]);
        }
        #[unroll]
        for operand in 0..OPERANDS {
            let left = left_operand(&words, operand, part);
            #[unroll]
            for tile in 0..tiles {
                let at = comptime![operand * tiles + tile];
                sums[at] = mma_f16(left, right[tile], sums[at]);
            }
        }
    }
}

/// Turns the sums of a whole page into scores.
#[cube]
pub fn finish_scores(sums: &mut Array<F4>, means: &Array<F4>, scales: U4, #[comptime] pass: Pass) {
    let (tiles, unit) = comptime![(pass.config.tiles(), pass.part(Side::Keys).book().unit * SUBNORMAL_STEPS)];
    #[unroll]
    for at in 0..comptime![OPERANDS * tiles] {
        let steps = unpack_halves(scales.extract(comptime![at / tiles])) * F2::new(unit);
        sums[at] = fma(sums[at], by_key(steps), means[comptime![at % tiles]]);
    }
}

/// The probabilities of a page times its values' scales, as right operands.
#[derive(CubeType)]
pub struct Weights {
    /// By operand and tile.
    right: Array<U2>,
    starts: Array<F4>,
}

/// The largest of a page's scales. Outputs count in units of the largest so far, so that weights keep f16's precision.
#[cube]
pub fn largest_scale(scales: U4) -> f32 {
    let mut bits = 0u32;
    #[unroll]
    for word in 0..4usize {
        bits = max(bits, max(scales.extract(word) & 0xFFFF, scales.extract(word) >> 16));
    }
    unpack_halves(ptx::warp_maximum(bits)).extract(0usize)
}

#[cube]
impl Weights {
    pub fn new(probabilities: &Array<F4>, scales: U4, inverse_unit: f32, #[comptime] pass: Pass) -> Weights {
        let tiles = comptime![pass.config.tiles()];
        let mut right = Array::<U2>::new(comptime![OPERANDS * tiles]);
        let mut starts = filled::<F4>(F4::new(0.0f32), tiles);
        #[unroll]
        for at in 0..comptime![OPERANDS * tiles] {
            let (operand, tile) = comptime![(at / tiles, at % tiles)];
            let own = probabilities[at] * by_key(unpack_halves(scales.extract(operand)) * F2::new(inverse_unit));
            let upper = ptx::pack_pair(own.extract(0usize), own.extract(1usize), Dtype::F16);
            let lower = ptx::pack_pair(own.extract(2usize), own.extract(3usize), Dtype::F16);
            right[at] = vector2::<u32>(ptx::transpose_8x8(upper), ptx::transpose_8x8(lower));
            starts[tile] = mma_f16(U4::new(ONES), right[at], starts[tile]);
        }
        #[unroll]
        for tile in 0..tiles {
            starts[tile] = less_zero_point(starts[tile], comptime![pass.part(Side::Values)]);
        }
        Weights { right, starts }
    }

    /// `outputs = outputs * carried + Vᵀ × Pᵀ` for the runs of a piece. A run is a fragment of each tile's outputs.
    pub fn mix(
        &self,
        outputs: &mut Array<F4>,
        address: u32,
        carried: &Array<F4>,
        #[comptime] piece: usize,
        #[comptime] pass: Pass,
    ) {
        let (tiles, part) = comptime![(pass.config.tiles(), pass.part(Side::Values))];
        #[unroll]
        for run in comptime![pass.first_run(Side::Values, piece)]..comptime![pass.first_run(Side::Values, piece + 1)] {
            let words = load_words(run_address(address, piece, run, Side::Values, pass), comptime![part.code.bits()]);
            let mut left = Array::<U4>::new(OPERANDS);
            #[unroll]
            for operand in 0..OPERANDS {
                left[operand] = left_operand(&words, operand, part);
            }
            #[unroll]
            for tile in 0..tiles {
                let mut sum = self.starts[tile];
                #[unroll]
                for operand in 0..OPERANDS {
                    sum = mma_f16(left[operand], self.right[comptime![operand * tiles + tile]], sum);
                }
                let at = comptime![tile * part.runs() + run];
                outputs[at] = fma(outputs[at], carried[tile], sum);
            }
        }
    }
}

#[cube]
pub fn output_dim(#[comptime] fragment: usize) -> usize {
    comptime![fragment * RUN_DIMS] + unit() % 32 / 4 * 2
}
