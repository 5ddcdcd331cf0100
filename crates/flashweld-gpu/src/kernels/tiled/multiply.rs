//! The main loop: decodes a batch of steps while the tensor cores multiply the batch before it.

use cubecl::prelude::*;
use flashweld_core::MatrixShape;

use super::{
    config::{FRAGMENT_TOKENS, STEP_COLUMNS, STRETCH_COLUMNS, STRETCH_STEPS, Tiled},
    decode::{Row, Source},
    work::Segment,
};
use crate::kernels::{
    F4, U4,
    collective::{filled, unit, vector2, vector4},
    pipe::Pipe,
    ptx::{
        self,
        warpgroup::{self, BOX_COLUMNS, Product, ROW_BYTES},
    },
};

/// A consumer's places in the pipes.
#[derive(CubeType)]
pub struct Consumer {
    pub weights: Pipe,
    pub inputs: Pipe,
    /// The oldest stage of activations that `wgmma` may still be reading.
    pub held: Pipe,
}

#[cube]
impl Consumer {
    /// The lane's sums over a segment of a matrix.
    pub fn multiply(&mut self, segment: &Segment, matrix: usize, #[comptime] config: Tiled) -> Array<F4> {
        let mut sums = filled::<F4>(F4::new(0.0f32), comptime![config.fragments()]);
        if comptime![config.target.has_wgmma()] {
            #[unroll]
            for index in 0..comptime![4 * config.fragments()] {
                warpgroup::set(
                    comptime![config.sum_registers(index % config.slabs)],
                    comptime![index / config.slabs],
                    0.0f32,
                );
            }
        }
        let mut like = 0usize;
        #[unroll]
        for index in 1..comptime![config.tiled_matrices()] {
            like = select(matrix == index, comptime![config.decoded_like(index)], like);
        }
        #[unroll]
        for index in 0..comptime![config.tiled_matrices()] {
            if comptime![config.decoded_like(index) == index] {
                if like == index {
                    let sides = comptime![[index, index + config.is_gated() as usize].map(|side| config.shape(side))];
                    for slice in segment.first..segment.end {
                        self.multiply_slice(&mut sums, slice, slice > segment.first, sides, config);
                    }
                    if comptime![config.target.has_wgmma()] {
                        warpgroup::wait(0usize);
                    }
                }
            }
        }
        if comptime![config.target.has_wgmma()] {
            self.held.release();
            #[unroll]
            for fragment in 0..comptime![config.fragments()] {
                let registers = comptime![config.sum_registers(fragment % config.slabs)];
                let mut values = F4::new(0.0f32);
                #[unroll]
                for index in 0..4usize {
                    values.insert(index, warpgroup::get(registers, comptime![fragment / config.slabs * 4 + index]));
                }
                sums[fragment] = values;
            }
        }
        sums
    }

    fn multiply_slice(
        &mut self,
        sums: &mut Array<F4>,
        slice: usize,
        follows: bool,
        #[comptime] sides: [MatrixShape; 2],
        #[comptime] config: Tiled,
    ) {
        let stretches = comptime![config.operand.slice_columns() / STRETCH_COLUMNS];
        let all_codes = comptime![sides.iter().all(|side| side.layout().is_quantized())];
        self.weights.await_full();
        let stage = self.weights.address();
        #[unroll]
        for stretch in 0..stretches {
            let mut rows = Sequence::<Row>::new();
            #[unroll]
            for row in 0..comptime![2 * config.slabs] {
                let (slab, side) = comptime![(row / 2, row % 2)];
                rows.push(Source::new(stage, slice, slab, side, comptime![sides[side]], config).load(stretch));
            }
            if comptime![all_codes && stretch == stretches - 1] {
                self.weights.release();
            }
            #[unroll]
            for batch in 0..comptime![STRETCH_STEPS / config.batch] {
                let first = comptime![batch * config.batch];
                let terms = comptime![config.operand.terms];
                let mut left = Array::<U4>::new(comptime![config.batch * config.slabs * terms]);
                #[unroll]
                for index in 0..comptime![config.batch * config.slabs] {
                    let (step, slab) = comptime![(first + index / config.slabs, index % config.slabs)];
                    let tops = rows.index(comptime![2 * slab]).weights(step);
                    let bottoms = rows.index(comptime![2 * slab + 1]).weights(step);
                    #[unroll]
                    for term in 0..terms {
                        let (top, bottom) = (tops[term], bottoms[term]);
                        left[comptime![index * terms + term]] = vector4::<u32>(
                            top.extract(0usize),
                            bottom.extract(0usize),
                            top.extract(1usize),
                            bottom.extract(1usize),
                        );
                    }
                }
                self.multiply_batch(
                    sums,
                    &left,
                    comptime![stretch * STRETCH_COLUMNS + first * STEP_COLUMNS],
                    follows,
                    config,
                );
            }
        }
        if comptime![!all_codes] {
            self.weights.release();
        }
    }

    /// Multiplies the batch that starts at a column of the slice.
    fn multiply_batch(
        &mut self,
        sums: &mut Array<F4>,
        left: &Array<U4>,
        #[comptime] column: usize,
        follows: bool,
        #[comptime] config: Tiled,
    ) {
        let within = comptime![column % config.input_columns];
        if comptime![within == 0] {
            self.inputs.await_full();
        }
        let ends_stage = comptime![within + config.batch * STEP_COLUMNS == config.input_columns];
        if comptime![config.target.has_wgmma()] {
            start_wgmmas(left, self.inputs.address(), within, config);
            warpgroup::wait(1usize);
            if comptime![within == 0] {
                if follows || comptime![column > 0] {
                    self.held.release();
                }
            }
            if ends_stage {
                self.inputs.next();
            }
        } else {
            run_mmas(sums, left, self.inputs.address(), within, config);
            if ends_stage {
                self.inputs.release();
            }
        }
    }
}

#[cube]
fn start_wgmmas(left: &Array<U4>, stage: u32, #[comptime] first_column: usize, #[comptime] config: Tiled) {
    let right = warpgroup::swizzled_tile(stage, 16usize);
    warpgroup::fence();
    #[unroll]
    for index in 0..comptime![config.batch * config.slabs] {
        let column = comptime![first_column + index / config.slabs * STEP_COLUMNS];
        let registers = comptime![config.sum_registers(index % config.slabs)];
        #[unroll]
        for product in 0..comptime![config.products().len()] {
            let (weight, input) = comptime![config.products()[product]];
            let a = left[comptime![index * config.operand.terms + weight]];
            let b = warpgroup::advance(right, comptime![config.box_offset(column, input) + column % BOX_COLUMNS * 2]);
            warpgroup::multiply(registers, a, b, true, false, comptime![Product::Floats(config.operand.dtype)]);
        }
    }
    warpgroup::commit();
}

/// One load gives the right operands of two steps for eight tokens.
#[cube]
fn run_mmas(
    sums: &mut Array<F4>,
    left: &Array<U4>,
    stage: u32,
    #[comptime] first_column: usize,
    #[comptime] config: Tiled,
) {
    #[unroll]
    for round in 0..comptime![config.batch / 2 * config.products().len()] {
        let (pair, (weight, input)) =
            comptime![(round / config.products().len(), config.products()[round % config.products().len()])];
        let column = comptime![first_column + 2 * pair * STEP_COLUMNS];
        let vector = (comptime![column % BOX_COLUMNS / 8] + unit() % 32 / 8) ^ (unit() % 8);
        let start = stage + (comptime![config.box_offset(column, input)] + unit() % 8 * ROW_BYTES + 16 * vector) as u32;
        #[unroll]
        for tokens in 0..comptime![config.tokens / FRAGMENT_TOKENS] {
            let right = ptx::load_matrices(start + comptime![(tokens * FRAGMENT_TOKENS * ROW_BYTES) as u32], false);
            #[unroll]
            for index in 0..comptime![2 * config.slabs] {
                let (step, at) = comptime![(index / config.slabs, tokens * config.slabs + index % config.slabs)];
                let b = vector2::<u32>(right.extract(comptime![2 * step]), right.extract(comptime![2 * step + 1]));
                let a = left[comptime![(2 * pair * config.slabs + index) * config.operand.terms + weight]];
                sums[at] = ptx::mma(a, b, sums[at], config.operand.dtype);
            }
        }
    }
}
