//! From a subtile's scores, and the gradients of its probabilities, to the words of the three products that follow.

use std::ops::Range;

use bytemuck::cast;

use super::{
    super::{
        Vector,
        dropout::Dropout,
        format::{Multiplier, Single, Stored},
        product::Grid,
        scores::{finish_capped, soft_cap},
        softmax::exponentiate,
        tensors::{Row, Sequence},
    },
    MAX_BLOCK_KEYS,
    gradients::{Gradients, RowTerms},
};
use crate::simd::{LANES, Simd};

/// The part of a block that a subtile sees.
pub(super) struct Sight {
    /// It starts at a whole vector of words. What lies past its end in the same vector is never read.
    pub keys: Range<usize>,
    /// The vectors of a row that hold those.
    pub columns: Range<usize>,
    /// Whether the scores need no ALiBi, mask or window.
    pub is_plain: bool,
}

/// Turns a row's scaled dot products into its probabilities after dropout, and their gradients into those of the scaled
/// dot products. That of the bias is written on the way.
///
/// # Safety
/// No other thread has this row.
#[inline(always)]
pub(super) unsafe fn differentiate<S: Simd, T: Stored>(
    simd: S,
    operands: &Gradients<'_, T>,
    (row, terms): ((&Sequence, Row), RowTerms),
    Sight { keys, is_plain, .. }: &Sight,
    [scores, gradients]: [&mut [Vector]; 2],
    cap_slopes: &mut [Vector; MAX_BLOCK_KEYS / LANES],
) {
    let tensors = operands.tensors;
    if let Some(cap) = tensors.descriptor.soft_cap {
        for (score, slope) in scores.iter_mut().zip(&mut *cap_slopes) {
            let capped = soft_cap(simd, simd.load(score), cap);
            let tanh = simd.mul(capped, simd.splat(cap.recip()));
            *slope = simd.lanes(simd.mul(simd.sub(simd.splat(1.0), tanh), simd.add(simd.splat(1.0), tanh)));
            *score = simd.lanes(capped);
        }
    }
    if !is_plain {
        finish_capped(simd, tensors, row, keys.clone(), scores);
    }
    // The forward pass may have rounded a huge score to less, but no probability is above 1.
    for score in &mut *scores {
        *score = simd.lanes(simd.min(simd.splat(terms.log_sum_exp), simd.load(score)));
    }
    exponentiate(Single(simd), scores, 0..scores.len(), terms.log_sum_exp, None);
    let (dropout, kept) = (Dropout::of(tensors, row, keys.start), simd.splat(tensors.kept_share().recip()));
    for (column, (score, gradient)) in scores.iter_mut().zip(&mut *gradients).enumerate() {
        let (probability, mut weight) = (simd.load(score), kept);
        if let Some(dropout) = dropout {
            weight = dropout.apply(simd, column, kept);
            *score = simd.lanes(simd.mul(probability, weight));
        }
        *gradient =
            simd.lanes(simd.mul(probability, simd.mul_add(simd.load(gradient), weight, simd.splat(-terms.mean))));
    }
    // SAFETY: the caller has the row to itself.
    unsafe { operands.write_bias(simd, row, keys.clone(), gradients.as_flattened()) };
    if tensors.descriptor.soft_cap.is_some() {
        for (gradient, slope) in gradients.iter_mut().zip(&*cap_slopes) {
            *gradient = simd.lanes(simd.mul(simd.load(gradient), simd.load(slope)));
        }
    }
}

/// Rounds the vectors `columns` of a row to words of consecutive keys.
#[inline(always)]
pub(super) fn round_along<M: Multiplier>(multiplier: M, row: &[Vector], columns: Range<usize>, words: &mut [Vector]) {
    let simd = multiplier.simd();
    for (word, vectors) in words[columns.start / M::TERMS..].iter_mut().zip(row[columns].chunks_exact(M::TERMS)) {
        *word = simd.lanes(multiplier.round([simd.load(&vectors[0]), simd.load(&vectors[M::TERMS - 1])]));
    }
}

/// Rounds the first `rows` rows in place, to words of consecutive rows. An odd one out is paired with zeros.
#[inline(always)]
pub(super) fn round_across<M: Multiplier>(multiplier: M, grid: &mut Grid<'_>, rows: usize, columns: Range<usize>) {
    if M::TERMS == 1 {
        return;
    }
    let (simd, stride, vectors) = (multiplier.simd(), grid.stride, &mut *grid.vectors);
    for row in (0..rows).step_by(2) {
        for column in columns.clone() {
            let second =
                if row + 1 < rows { simd.load(&vectors[(row + 1) * stride + column]) } else { simd.splat(0.0) };
            let [low, high]: [[u16; LANES]; 2] =
                cast(multiplier.round([simd.load(&vectors[row * stride + column]), second]));
            vectors[row / 2 * stride + column] =
                cast(simd.or(simd.widen_u16(low), simd.shift_left(simd.widen_u16(high), 16)));
        }
    }
}
