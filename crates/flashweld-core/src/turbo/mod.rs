//! TurboQuant, as every back end computes it: a rotation that makes a row's elements look normal, a codebook for
//! normal elements, and a scale for each row.
//!
//! The *encoder* of one head's part of a page:
//! 1. [`transform`]s each row.
//! 2. For keys, subtracts the page's mean. That is the mean of the transformed rows, without the
//!    [first tokens](crate::kv::FIRST_TOKENS) if the job has a page for them, rounded by [`to_f16`].
//! 3. Gives each row its codes and its scale by [`Codebook::encode`].
//!
//! The hot functions are inlined, and written so that they vectorize with the caller's instructions.

mod codebook;
mod lloyd_max;
#[cfg(test)]
mod tests;

pub use codebook::{Anchor, Codebook};
use half::f16;

use crate::{kv::CODED_DIM_STEP, op::MAX_HEAD_DIM};

/// Bit `i % 32` of word `i / 32` flips the sign of dimension `i`.
pub const SIGNS: [u32; MAX_HEAD_DIM / 32] = {
    let (mut words, mut index, mut state) = ([0; MAX_HEAD_DIM / 32], 0, 1u64);
    while index < words.len() {
        // The high half of Knuth's linear congruential generator.
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        words[index] = (state >> 32) as u32;
        index += 1;
    }
    words
};

/// The elements that one Walsh-Hadamard transform mixes: the largest power of two that divides `dim`.
pub const fn block(dim: usize) -> usize {
    1 << dim.trailing_zeros()
}

/// Rounds a mean or a scale to the nearest finite f16. NaN stays NaN.
#[inline(always)]
pub fn to_f16(value: f32) -> f16 {
    f16::from_f32(value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const()))
}

/// Flips the [`SIGNS`] of a row, and then takes the orthonormal Walsh-Hadamard transform of each [`block`], in natural
/// (Sylvester) order. The inverse is the same two steps the other way round.
///
/// # Panics
/// Unless the row is a positive multiple of [`CODED_DIM_STEP`] long, up to [`MAX_HEAD_DIM`].
#[inline(always)]
pub fn transform(row: &mut [f32], inverse: bool) {
    assert!(row.len().is_multiple_of(CODED_DIM_STEP) && (1..=MAX_HEAD_DIM).contains(&row.len()));
    let block = block(row.len());
    let (runs, factor) = (row.as_chunks_mut().0, (block as f32).sqrt().recip());
    if !inverse {
        flip(runs, factor);
    }
    for run in &mut *runs {
        *run = butterflies::<8>(butterflies::<4>(butterflies::<2>(butterflies::<1>(*run))));
    }
    for gap in (0..(block / CODED_DIM_STEP).ilog2()).map(|stage| 1 << stage) {
        for low in (0..runs.len()).filter(|low| low & gap == 0) {
            let (x, y) = (runs[low], runs[low + gap]);
            (runs[low], runs[low + gap]) = (lanes(|lane| x[lane] + y[lane]), lanes(|lane| x[lane] - y[lane]));
        }
    }
    if inverse {
        flip(runs, factor);
    }
}

/// Consecutive elements of a row.
type Run = [f32; CODED_DIM_STEP];

/// `array::from_fn`, which is always inlined.
#[inline(always)]
fn lanes(element: impl Fn(usize) -> f32) -> Run {
    let mut run = [0.0; CODED_DIM_STEP];
    for (lane, slot) in run.iter_mut().enumerate() {
        *slot = element(lane);
    }
    run
}

/// Multiplies each element by `factor` and by its sign.
#[inline(always)]
fn flip(runs: &mut [Run], factor: f32) {
    for (index, run) in runs.iter_mut().enumerate() {
        let signs = SIGNS[index / 2] >> (index % 2 * CODED_DIM_STEP);
        *run = lanes(|lane| run[lane] * if signs & (1 << lane) == 0 { factor } else { -factor });
    }
}

#[inline(always)]
fn butterflies<const GAP: usize>(run: Run) -> Run {
    lanes(|lane| run[lane ^ GAP] + run[lane] * if lane & GAP == 0 { 1.0 } else { -1.0 })
}
