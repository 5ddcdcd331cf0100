//! What happens to a row of scaled dot products before the softmax: soft cap, ALiBi, mask and window.

use std::{array, ops::Range};

use bytemuck::{Pod, cast};
use flashweld_core::attention::{Mask, MaskKind};

use super::{
    Vector,
    format::Stored,
    tensors::{Row, Sequence, Tensors},
};
use crate::simd::{LANES, Simd, padded, prefetch};

/// Whether scores need more than their window.
pub(super) fn are_modified<T>(tensors: &Tensors<'_, T>) -> bool {
    let descriptor = tensors.descriptor;
    descriptor.soft_cap.is_some() || descriptor.alibi || descriptor.mask.is_some()
}

/// Finishes the scores of a row, whose first is for `first_key`. Keys from `end` on are not in the block.
#[inline(always)]
pub(super) fn finish<S: Simd, T: Stored>(
    simd: S,
    tensors: &Tensors<'_, T>,
    (sequence, row): (&Sequence, Row),
    keys: Range<usize>,
    scores: &mut [Vector],
) {
    if let Some(cap) = tensors.descriptor.soft_cap {
        for scores in &mut *scores {
            *scores = simd.lanes(soft_cap(simd, simd.load(scores), cap));
        }
    }
    finish_capped(simd, tensors, (sequence, row), keys, scores);
}

/// What [`finish`] does after the soft cap.
#[inline(always)]
pub(super) fn finish_capped<S: Simd, T: Stored>(
    simd: S,
    tensors: &Tensors<'_, T>,
    (sequence, row): (&Sequence, Row),
    Range { start: first_key, end }: Range<usize>,
    scores: &mut [Vector],
) {
    let descriptor = tensors.descriptor;
    if descriptor.alibi {
        let (slope, ramp) = (simd.splat(-tensors.slopes[row.head]), array::from_fn::<_, LANES, _>(|lane| lane as i32));
        let first = (first_key as isize - sequence.own_key(row.query)) as i32;
        let mut offsets = simd.add_ints(cast(ramp), simd.splat_int(first));
        for scores in &mut *scores {
            let offset = simd.to_floats(offsets);
            let distance = simd.max(offset, simd.sub(simd.splat(0.0), offset));
            *scores = simd.lanes(simd.mul_add(distance, slope, simd.load(scores)));
            offsets = simd.add_ints(offsets, simd.splat_int(LANES as i32));
        }
    }
    let keys = (end - first_key).min(scores.len() * LANES);
    if let Some(Mask { kind, covers, strides }) = descriptor.mask {
        let indices = [sequence.index, row.head, row.query.min(covers[0] - 1), first_key];
        let start = indices.into_iter().zip(strides).map(|(index, stride)| index * stride).sum::<usize>();
        let (scores, stride) = (&mut scores[..keys.div_ceil(LANES)], strides[3]);
        match kind {
            MaskKind::Boolean => {
                for (index, scores) in scores.iter_mut().enumerate() {
                    let seen =
                        simd.widen_u16(gather(&tensors.mask[start..], stride, index * LANES..keys).map(u16::from));
                    let hidden = simd.shift_right_signed(simd.add_ints(seen, simd.splat_int(-1)), 31);
                    let change = simd.and(hidden, simd.xor(cast(*scores), cast(simd.splat(f32::NEG_INFINITY))));
                    *scores = cast(simd.xor(cast(*scores), change));
                }
            }
            MaskKind::Bias => {
                for (index, scores) in scores.iter_mut().enumerate() {
                    let bias = T::widen(simd, gather(&tensors.bias[start..], stride, index * LANES..keys));
                    *scores = simd.lanes(simd.add(simd.load(scores), bias));
                }
            }
        }
    }
    let (seen, scores) = (sequence.seen_by(row.query..row.query + 1), scores.as_flattened_mut());
    scores[..seen.start.saturating_sub(first_key).min(keys)].fill(f32::NEG_INFINITY);
    scores[seen.end.saturating_sub(first_key).min(keys)..].fill(f32::NEG_INFINITY);
}

/// The elements of a mask's row for the first 16 of `keys`, and zeros for any that are missing.
#[inline(always)]
fn gather<E: Pod>(row: &[E], stride: usize, keys: Range<usize>) -> [E; LANES] {
    if stride == 1 {
        // The next block reads on from the end of this one, and rows are too many for the processor to see that.
        prefetch(row.as_ptr().wrapping_add(keys.end + keys.start));
        return padded(&row[keys], E::zeroed());
    }
    let mut lanes = [E::zeroed(); LANES];
    for (lane, key) in lanes.iter_mut().zip(keys) {
        *lane = row[key * stride];
    }
    lanes
}

/// `cap * tanh(score / cap)`, with a small relative error however far the score is below the cap.
#[inline(always)]
pub(in crate::kernels) fn soft_cap<S: Simd>(simd: S, score: S::Floats, cap: f32) -> S::Floats {
    // Up to this bound, past which tanh rounds to 1, `tanh(x) / x` is within 3 × 10⁻⁸ of this ratio of polynomials in x².
    const BOUND: f32 = 9.0;
    const NUMERATOR: [f32; 5] = [1.341_982_5e-8, 2.066_126_4e-5, 3.498_996e-3, 0.133_839_8, 1.0];
    const DENOMINATOR: [f32; 5] = [7.804_730_4e-7, 3.291_038_4e-4, 2.589_020_7e-2, 0.467_173, 1.0];
    let score = simd.min(simd.splat(BOUND * cap), simd.max(simd.splat(-BOUND * cap), score));
    let x = simd.mul(score, simd.splat(cap.recip()));
    let square = simd.mul(x, x);
    simd.mul(score, simd.div(polynomial(simd, &NUMERATOR, square), polynomial(simd, &DENOMINATOR, square)))
}

/// The coefficients start with that of the highest power.
#[inline(always)]
fn polynomial<S: Simd>(simd: S, coefficients: &[f32], x: S::Floats) -> S::Floats {
    let mut value = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = simd.mul_add(value, x, simd.splat(coefficient));
    }
    value
}
