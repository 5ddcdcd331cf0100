//! RMSNorm and Q8_1 quantization, on their own and on the way into a projection.

use bytemuck::{Pod, Zeroable};
use flashweld_core::{
    layout::GROUP_CODES,
    operand::{Operands, Role},
};

use super::{Routine, operands::Views};
use crate::{
    pool::Pool,
    simd::{LANES, Reduction, Simd},
};

/// 32 quantized activations, with what the integer kernels need of them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Block {
    /// The codes of each half, four to a word.
    pub quads: [[i32; 4]; 2],
    pub scale: f32,
    /// `scale * Σ code` of the block and of its second half, which a weight's minimum multiplies.
    pub sums: [f32; 2],
    /// `-Σ code` of the block and of each half, which a weight's zero point multiplies.
    pub negated_total: i32,
    pub negated_halves: [i32; 2],
}

impl Block {
    #[inline(always)]
    fn new(codes: [i8; GROUP_CODES], [scale, sum]: [f32; 2], negated_halves: [i32; 2]) -> Self {
        let negated_total = negated_halves[0].wrapping_add(negated_halves[1]);
        let sums = [sum, -scale * negated_halves[1] as f32];
        Self { quads: bytemuck::cast(codes), scale, sums, negated_total, negated_halves }
    }

    /// A block from what the quantize op wrote.
    #[inline(always)]
    pub fn from_codes(codes: &[i8; GROUP_CODES], scale_and_sum: [f32; 2]) -> Self {
        let negated_sum = |half: &[i8]| -half.iter().map(|&code| i32::from(code)).sum::<i32>();
        Self::new(*codes, scale_and_sum, [negated_sum(&codes[..LANES]), negated_sum(&codes[LANES..])])
    }
}

/// Calls `emit` with the index and the quantized form of each 32 values.
///
/// One block is a long chain of reductions and divisions, so 16 share them, a lane each.
#[inline(always)]
pub(super) fn quantize<S: Simd>(simd: S, values: &[f32], mut emit: impl FnMut(usize, Block)) {
    let zero = simd.splat(0.0);
    for (batch, blocks) in values.as_chunks::<GROUP_CODES>().0.chunks(LANES).enumerate() {
        let mut magnitudes = [zero; LANES];
        for (magnitudes, block) in magnitudes.iter_mut().zip(blocks) {
            let [low, high]: [S::Floats; 2] = bytemuck::cast(*block);
            *magnitudes = simd.max(simd.max(low, high), simd.sub(zero, simd.min(low, high)));
        }
        let mut scales = simd.lanes(simd.reduce_each(Reduction::Largest, magnitudes));
        let mut inverses = [0.0; LANES];
        for lane in 0..LANES {
            let scale = scales[lane] / 127.0;
            (scales[lane], inverses[lane]) = if scale < f32::MIN_POSITIVE { (0.0, 0.0) } else { (scale, 1.0 / scale) };
        }

        let (mut codes, mut terms) = ([[[0; LANES]; 2]; LANES], [[zero; LANES]; 2]);
        for (lane, block) in blocks.iter().enumerate() {
            for (half, values) in block.as_chunks().0.iter().enumerate() {
                let scaled = simd.mul(simd.load(values), simd.splat(inverses[lane]));
                let rounded = simd.round(scaled);
                codes[lane][half] = simd.narrow(rounded);
                // A NaN would become an arbitrary code and be lost. Adding zero times it carries it into the scale.
                terms[half][lane] = simd.mul_add(scaled, zero, simd.to_floats(rounded));
            }
        }
        let (low, high) = (simd.reduce_each(Reduction::Sum, terms[0]), simd.reduce_each(Reduction::Sum, terms[1]));
        let total = simd.add(low, high);
        let scales = simd.mul_add(total, zero, simd.load(&scales));
        let (sums, scales) = (simd.lanes(simd.mul(scales, total)), simd.lanes(scales));
        let negated: [[i32; LANES]; 2] =
            bytemuck::cast([simd.round(simd.sub(zero, low)), simd.round(simd.sub(zero, high))]);
        for lane in 0..blocks.len() {
            let halves = [negated[0][lane], negated[1][lane]];
            emit(batch * LANES + lane, Block::new(bytemuck::cast(codes[lane]), [scales[lane], sums[lane]], halves));
        }
    }
}

/// `1 / sqrt(mean(x²) + epsilon)`.
#[inline(always)]
pub(super) fn inverse_rms<S: Simd>(simd: S, input: &[f32], epsilon: f32) -> f32 {
    // Summing a run at a time keeps the rounding error of a very wide row small.
    const RUN: usize = 64 * LANES;
    let mut squares = 0.0;
    for run in input.chunks(RUN) {
        let mut sums = simd.splat(0.0);
        for values in run.chunks(LANES) {
            let values = simd.load_padded(values, 0.0);
            sums = simd.mul_add(values, values, sums);
        }
        squares += f64::from(simd.sum(sums));
    }
    ((squares / input.len() as f64) as f32 + epsilon).sqrt().recip()
}

/// Writes `x * weight / sqrt(mean(x²) + epsilon)`.
#[inline(always)]
pub(super) fn normalize<S: Simd>(simd: S, input: &[f32], weights: &[f32], epsilon: f32, output: &mut [f32]) {
    let factor = inverse_rms(simd, input, epsilon);
    for ((output, value), weight) in output.iter_mut().zip(input).zip(weights) {
        *output = value * factor * weight;
    }
}

pub(super) struct Quantize<S> {
    pub simd: S,
    pub tokens: usize,
    pub width: usize,
}

impl<S: Simd> Routine for Quantize<S> {
    fn description(&self) -> String {
        "Q8_1 quantization, a token an item".into()
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { simd, tokens, width } = *self;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (input, blocks) = (views.read(Role::Input), width / GROUP_CODES);
        let (codes, scales) = (views.write::<[[i32; 4]; 2]>(Role::Codes), views.write::<[f32; 2]>(Role::CodeScales));
        pool.split(tokens, width * size_of::<f32>(), |tokens| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for first in tokens.map(|token| token * blocks) {
                        // SAFETY: only this thread has this token.
                        let (codes, scales) =
                            unsafe { (codes.part_mut(first, blocks), scales.part_mut(first, blocks)) };
                        quantize(simd, &input[first * GROUP_CODES..][..width], |index, block| {
                            (codes[index], scales[index]) = (block.quads, [block.scale, block.sums[0]]);
                        });
                    }
                },
            );
        });
    }
}

pub(super) struct RmsNorm<S> {
    pub simd: S,
    pub tokens: usize,
    pub width: usize,
    pub epsilon: f32,
    pub residual: bool,
}

impl<S: Simd> Routine for RmsNorm<S> {
    fn description(&self) -> String {
        "RMSNorm, a token an item".into()
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { simd, tokens, width, epsilon, residual } = *self;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (input, weights, output) = (views.read(Role::Input), views.read(Role::Norm), views.write(Role::Output));
        pool.split(tokens, width * size_of::<f32>(), |tokens| {
            for token in tokens {
                // SAFETY: only this thread has this token.
                let output = unsafe { output.part_mut(token * width, width) };
                let input = &input[token * width..][..width];
                simd.vectorize(
                    #[inline(always)]
                    || {
                        if !residual {
                            return normalize(simd, input, weights, epsilon, output);
                        }
                        let factor = inverse_rms(simd, input, epsilon);
                        for ((output, value), weight) in output.iter_mut().zip(input).zip(weights) {
                            *output += value * factor * weight;
                        }
                    },
                );
            }
        });
    }
}
