//! RMSNorm and Q8_1 quantization, on their own and on the way into a projection.

use bytemuck::{Pod, Zeroable};
use flashweld_core::{
    layout::GROUP_CODES,
    operand::{Operands, Role},
};

use super::{Routine, operands::Views};
use crate::{
    pool::Pool,
    simd::{LANES, Simd},
};

/// 32 quantized activations, with what the integer kernels need of them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Block {
    /// The codes of each half, four to a word.
    pub quads: [[i32; 4]; 2],
    pub scale: f32,
    /// `scale * Σ code`, which a weight's minimum multiplies.
    pub sum: f32,
    /// `-Σ code` of each half, which a weight's zero point multiplies.
    pub negated_sums: [i32; 2],
}

impl Block {
    #[inline(always)]
    pub fn from_codes(codes: &[i8; GROUP_CODES], [scale, sum]: [f32; 2]) -> Self {
        let mut negated_sums = [0; 2];
        for (negated, half) in negated_sums.iter_mut().zip(codes.as_chunks::<LANES>().0) {
            *negated = -half.iter().map(|&code| i32::from(code)).sum::<i32>();
        }
        Self { quads: bytemuck::cast(*codes), scale, sum, negated_sums }
    }

    #[inline(always)]
    pub fn quantize<S: Simd>(simd: S, values: &[f32; GROUP_CODES]) -> Self {
        let [low, high]: [S::Floats; 2] = bytemuck::cast(*values);
        let zero = simd.splat(0.0);
        let largest = simd.largest(simd.max(simd.max(low, high), simd.sub(zero, simd.min(low, high))));
        let mut scale = largest / 127.0;
        if scale < f32::MIN_POSITIVE {
            scale = 0.0;
        }
        let inverse = simd.splat(if scale == 0.0 { 0.0 } else { 1.0 / scale });
        let (low, high) = (simd.mul(low, inverse), simd.mul(high, inverse));
        let codes = [simd.narrow(simd.round(low)), simd.narrow(simd.round(high))];
        // A NaN would become an arbitrary code and be lost. This carries it into the scale, and otherwise adds zero.
        scale += simd.sum(simd.mul(simd.add(low, high), zero));
        let mut block = Self::from_codes(&bytemuck::cast(codes), [scale, 0.0]);
        block.sum = scale * -(block.negated_sums[0] + block.negated_sums[1]) as f32;
        block
    }
}

/// Writes `x * weight / sqrt(mean(x²) + epsilon)`.
#[inline(always)]
pub(super) fn normalize<S: Simd>(simd: S, input: &[f32], weights: &[f32], epsilon: f32, output: &mut [f32]) {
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
    let factor = ((squares / input.len() as f64) as f32 + epsilon).sqrt().recip();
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
        let (input, blocks) = (views.read::<[f32; GROUP_CODES]>(Role::Input), width / GROUP_CODES);
        let (codes, scales) = (views.write::<[[i32; 4]; 2]>(Role::Codes), views.write::<[f32; 2]>(Role::CodeScales));
        pool.split(tokens, width * size_of::<f32>(), |tokens| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for first in tokens.map(|token| token * blocks) {
                        // SAFETY: only this thread has this token.
                        let (codes, scales) =
                            unsafe { (codes.part_mut(first, blocks), scales.part_mut(first, blocks)) };
                        for ((codes, scales), values) in codes.iter_mut().zip(scales).zip(&input[first..]) {
                            let block = Block::quantize(simd, values);
                            (*codes, *scales) = (block.quads, [block.scale, block.sum]);
                        }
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
}

impl<S: Simd> Routine for RmsNorm<S> {
    fn description(&self) -> String {
        "RMSNorm, a token an item".into()
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { simd, tokens, width, epsilon } = *self;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (input, weights, output) = (views.read(Role::Input), views.read(Role::Norm), views.write(Role::Output));
        pool.split(tokens, width * size_of::<f32>(), |tokens| {
            for token in tokens {
                // SAFETY: only this thread has this token.
                let output = unsafe { output.part_mut(token * width, width) };
                simd.vectorize(
                    #[inline(always)]
                    || normalize(simd, &input[token * width..][..width], weights, epsilon, output),
                );
            }
        });
    }
}
