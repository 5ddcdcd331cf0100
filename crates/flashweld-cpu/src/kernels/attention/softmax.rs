//! The softmax, a block of keys at a time, and the joining of its parts.

use std::{
    f32::consts::{LN_2, LOG2_E},
    ops::Range,
};

use bytemuck::cast;

use super::{
    Vector,
    dropout::Dropout,
    format::{Floats, Multiplier, Stored},
    product::Grid,
};
use crate::simd::{LANES, Reduction, Simd};

/// The maximum of a row that has seen no key. No finite score is lower, and -∞ less it is still -∞.
pub(super) const NO_MAXIMUM: f32 = f32::MIN;

/// Raises the maxima of the first `rows` rows to their scores in the vectors `columns`. Each row's correction is
/// what its earlier exponentials must be multiplied by.
#[inline(always)]
pub(super) fn raise_maxima<S: Simd>(
    simd: S,
    scores: &Grid<'_>,
    rows: usize,
    columns: Range<usize>,
    maxima: &mut [Vector],
    corrections: &mut [Vector],
) {
    for group in 0..rows.div_ceil(LANES) {
        let mut tops = [simd.splat(NO_MAXIMUM); LANES];
        for (top, row) in tops.iter_mut().zip(group * LANES..rows) {
            let (fours, rest) = scores.run(row)[columns.clone()].as_chunks::<4>();
            let mut chains = [*top; 4];
            for four in fours {
                for chain in 0..4 {
                    chains[chain] = simd.max(simd.load(&four[chain]), chains[chain]);
                }
            }
            for vector in rest {
                chains[0] = simd.max(simd.load(vector), chains[0]);
            }
            *top = simd.max(simd.max(chains[0], chains[1]), simd.max(chains[2], chains[3]));
        }
        let old = simd.load(&maxima[group]);
        let new = simd.max(simd.reduce_each(Reduction::Largest, tops), old);
        (maxima[group], corrections[group]) = (simd.lanes(new), simd.lanes(simd.exp(simd.sub(old, new))));
    }
}

/// Replaces the scores in the vectors `columns` with the words of `exp(score - maximum)`, and returns their sum by
/// lane. Word `i` is for the keys from `i * TERMS` on, so `columns` starts and ends at multiples of `TERMS`. Dropout
/// changes the words, and not the sum.
#[inline(always)]
pub(super) fn exponentiate<M: Multiplier>(
    multiplier: M,
    row: &mut [Vector],
    columns: Range<usize>,
    maximum: f32,
    dropout: Option<Dropout>,
) -> Floats<M> {
    let (mut sum, mut done) = (multiplier.simd().splat(0.0), columns.start);
    if M::Simd::REGISTERS >= 32 {
        exponentiate_runs::<M, 8>(multiplier, &mut row[..columns.end], maximum, dropout, &mut done, &mut sum);
    }
    exponentiate_runs::<M, 2>(multiplier, &mut row[..columns.end], maximum, dropout, &mut done, &mut sum);
    if M::TERMS == 1 {
        exponentiate_runs::<M, 1>(multiplier, &mut row[..columns.end], maximum, dropout, &mut done, &mut sum);
    }
    sum
}

/// Goes on from vector `done`, `N` vectors at a time.
#[inline(always)]
fn exponentiate_runs<M: Multiplier, const N: usize>(
    multiplier: M,
    row: &mut [Vector],
    maximum: f32,
    dropout: Option<Dropout>,
    done: &mut usize,
    sum: &mut Floats<M>,
) {
    let simd = multiplier.simd();
    while let Some(scores) = row[*done..].first_chunk::<N>() {
        let mut powers = powers(simd, scores, maximum);
        for power in powers {
            *sum = simd.add(*sum, power);
        }
        if let Some(dropout) = dropout {
            for index in 0..N {
                powers[index] = dropout.apply(simd, *done + index, powers[index]);
            }
        }
        for (words, powers) in row[*done / M::TERMS..][..N / M::TERMS].iter_mut().zip(powers.chunks_exact(M::TERMS)) {
            *words = simd.lanes(multiplier.round([powers[0], powers[M::TERMS - 1]]));
        }
        *done += N;
    }
}

/// `exp(score - maximum)`, within 3 × 10⁻⁷ of the largest that it can be, which is 1.
///
/// That allows half the instructions of [`Simd::exp`]. Each is applied to all the vectors before the next, because one
/// vector's chain is longer than a processor looks ahead.
#[inline(always)]
fn powers<S: Simd, const N: usize>(simd: S, scores: &[Vector; N], maximum: f32) -> [S::Floats; N] {
    // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
    const SHIFTER: f32 = (3 << 22) as f32 + 127.0;
    // 2^x from -½ to ½, highest power first.
    const SERIES: [f32; 6] = [1.330_027_6e-3, 9.669_712e-3, 5.550_56e-2, 0.240_222_81, LN_2, 1.0];
    let [mut fractions, mut scales, mut powers] = [[simd.splat(SERIES[0]); N]; 3];
    for index in 0..N {
        // At this floor the biased exponent is 0, and so is the result.
        let x = simd.max(simd.splat(-88.0), simd.sub(simd.load(&scores[index]), simd.splat(maximum)));
        let shifted = simd.mul_add(x, simd.splat(LOG2_E), simd.splat(SHIFTER));
        fractions[index] = simd.mul_add(x, simd.splat(LOG2_E), simd.sub(simd.splat(SHIFTER), shifted));
        scales[index] = cast(simd.shift_left(cast(shifted), 23));
    }
    for &coefficient in &SERIES[1..] {
        for index in 0..N {
            powers[index] = simd.mul_add(powers[index], fractions[index], simd.splat(coefficient));
        }
    }
    for index in 0..N {
        powers[index] = simd.mul(powers[index], scales[index]);
    }
    powers
}

/// A softmax's denominator, `sum * exp(maximum)`. As one logarithm it would lose `sum` beside a huge bias.
#[derive(Clone, Copy)]
pub(super) struct Denominator {
    pub maximum: f32,
    pub sum: f32,
}

impl Denominator {
    /// That of no keys.
    pub const ZERO: Self = Self { maximum: NO_MAXIMUM, sum: 0.0 };

    #[inline(always)]
    pub fn from_logarithm(logarithm: f32) -> Self {
        if logarithm == f32::NEG_INFINITY { Self::ZERO } else { Self { maximum: logarithm, sum: 1.0 } }
    }

    #[inline(always)]
    pub fn logarithm(self) -> f32 {
        self.maximum + self.sum.ln()
    }

    /// What the exponentials must be multiplied by, to count from another maximum.
    #[inline(always)]
    fn factor<S: Simd>(self, simd: S, maximum: f32) -> f32 {
        if self.sum == 0.0 {
            0.0
        } else if self.maximum == maximum {
            1.0
        } else {
            simd.lanes(simd.exp(simd.splat(self.maximum - maximum)))[0]
        }
    }
}

/// Some keys' share of a row of the output: their denominator, and their values weighted by `exp(score - maximum)`.
pub(super) type Part<'a, T> = (Denominator, &'a [T]);

/// Writes the row that `parts` make together, divided by the share that dropout keeps, and returns its denominator. A
/// part with no keys is not read.
#[inline(always)]
pub(super) fn join<S: Simd, P: Stored, T: Stored, const PARTS: usize>(
    simd: S,
    parts: &[Part<'_, P>],
    sink: Denominator,
    kept_share: f32,
    output: &mut [T],
) -> Denominator {
    let maximum = parts.iter().fold(sink.maximum, |maximum, (part, _)| maximum.max(part.maximum));
    let (mut factors, mut sum) = ([0.0; PARTS], sink.factor(simd, maximum));
    for (factor, (part, _)) in factors.iter_mut().zip(parts) {
        *factor = part.factor(simd, maximum);
        sum += *factor * part.sum;
    }
    let divisor = simd.splat(if sum == 0.0 { 1.0 } else { sum * kept_share });
    let (whole, rest) = output.as_chunks_mut();
    for (index, output) in whole.iter_mut().enumerate() {
        *output = T::narrow(simd.lanes(simd.div(weighted(simd, parts, &factors, index), divisor)));
    }
    if !rest.is_empty() {
        let elements = T::narrow(simd.lanes(simd.div(weighted(simd, parts, &factors, whole.len()), divisor)));
        rest.copy_from_slice(&elements[..rest.len()]);
    }
    Denominator { maximum, sum }
}

/// One vector of each part's values, times the part's factor.
#[inline(always)]
fn weighted<S: Simd, P: Stored>(simd: S, parts: &[Part<'_, P>], factors: &[f32], index: usize) -> S::Floats {
    let mut total = simd.splat(0.0);
    for (&factor, (_, values)) in factors.iter().zip(parts) {
        if factor != 0.0 {
            total = simd.mul_add(P::load(simd, &values[index * LANES..]), simd.splat(factor), total);
        }
    }
    total
}
