//! TurboQuant, as every back end computes it: a rotation that makes a row's elements look normal, a codebook for
//! normal elements, and a scale for each row.
//!
//! The *encoder* of one head's part of a page:
//! 1. [`transform`]s each row.
//! 2. For keys, subtracts the page's mean. That is the mean of the transformed rows, without the
//!    [first tokens](crate::kv::FIRST_TOKENS) if the job has a page for them, rounded by [`to_f16`].
//! 3. Gives each row its codes and its scale by [`Codebook::encode`].
//!
//! The functions here are the plain definitions, which kernels match up to rounding.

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

/// What [`SIGNS`] multiplies a dimension by.
pub const fn sign(index: usize) -> f32 {
    if SIGNS[index / 32] >> (index % 32) & 1 == 0 { 1.0 } else { -1.0 }
}

/// The elements that one Walsh-Hadamard transform mixes: the largest power of two that divides `dim`.
pub const fn block(dim: usize) -> usize {
    1 << dim.trailing_zeros()
}

/// Rounds a mean or a scale to the nearest finite f16. NaN stays NaN.
pub fn to_f16(value: f32) -> f16 {
    f16::from_f32(value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const()))
}

/// Flips the [`SIGNS`] of a row, and then takes the orthonormal Walsh-Hadamard transform of each [`block`], in natural
/// (Sylvester) order. The inverse is the same two steps the other way round.
///
/// # Panics
/// Unless the row is a positive multiple of [`CODED_DIM_STEP`] long, up to [`MAX_HEAD_DIM`].
pub fn transform(row: &mut [f32], inverse: bool) {
    assert!(row.len().is_multiple_of(CODED_DIM_STEP) && (1..=MAX_HEAD_DIM).contains(&row.len()));
    let block = block(row.len());
    let flip = |row: &mut [f32]| {
        row.iter_mut().enumerate().for_each(|(index, x)| *x *= sign(index) / (block as f32).sqrt());
    };
    if !inverse {
        flip(row);
    }
    for gap in (0..block.ilog2()).map(|stage| 1 << stage) {
        for (lows, highs) in row.chunks_exact_mut(2 * gap).map(|pairs| pairs.split_at_mut(gap)) {
            lows.iter_mut().zip(highs).for_each(|(x, y)| (*x, *y) = (*x + *y, *x - *y));
        }
    }
    if inverse {
        flip(row);
    }
}
