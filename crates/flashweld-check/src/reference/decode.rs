//! [`DecodeAttention`] of one head of one query.

use flashweld::{DecodeAttention, KvCode, bf16, f16};

use super::attention::{INDEPENDENT_ROUNDINGS, SHARED_ROUNDINGS, TANH_ERROR, UNDERFLOWS};
use crate::{
    Approx, Float,
    approx::{FEW_ROUNDINGS, SHORT_SUM_TERMS},
    data::widen,
};

/// A score's error moves all of a head's output at once, so its mean has fewer draws and needs more room than
/// [`INDEPENDENT_ROUNDINGS`].
const SCORE_ROUNDINGS: f64 = 4.0;
/// The error allowed to the inverse transform, relative to the root mean square of its row.
const TRANSFORM_ERROR: f64 = 1e-5;

/// What a kernel may lose of the query that multiplies keys of this code, or of the probability that multiplies values.
/// A 16-bit code gets two terms of its type, of which f16's are as good as f32, and TurboQuant one f16.
fn rounding(code: KvCode) -> f64 {
    match code {
        KvCode::F16 => 0.0,
        KvCode::BF16 => bf16::ROUNDING.powi(2),
        _ => f16::ROUNDING,
    }
}

/// Attends to rows of keys and of values. Those of a TurboQuant side were rounded to f16 when they were decoded, which
/// the kernel does not do. With no rows it gives zeros.
pub fn attend(
    descriptor: &DecodeAttention,
    query: &[f32],
    sink: Option<f32>,
    [keys, values]: &[Vec<&[u16]>; 2],
) -> Vec<Approx> {
    let (dim, code) = (query.len(), descriptor.options.format.values);
    if keys.is_empty() {
        return vec![Approx::exact(0); dim];
    }
    let (scores, sink) = (scores(descriptor, query, keys), sink.map_or(f64::NEG_INFINITY, f64::from));
    let largest = scores.iter().fold(sink, |largest, score| score.value.max(largest));
    let total: f64 = scores.iter().map(|score| score.value).chain([sink]).map(|score| (score - largest).exp()).sum();

    // A score's error moves the output by its probability times `value - output`. Three moments give that walk.
    let [mut sums, mut squares, mut first_moments, mut second_moments] = [(); 4].map(|()| vec![0.0; dim]);
    let (mut variances, mut row) = (0.0, vec![0.0; dim]);
    let mut peaks = vec![0f32; dim];
    for (score, bits) in scores.iter().zip(values) {
        let probability = (score.value - largest).exp() / total;
        let variance = (probability * score.allowance).powi(2);
        widen(code, bits, &mut row);
        variances += variance;
        for index in 0..dim {
            let value = f64::from(row[index]);
            sums[index] += probability * value;
            squares[index] += (probability * value).powi(2);
            first_moments[index] += variance * value;
            second_moments[index] += variance * value * value;
            peaks[index] = peaks[index].max(row[index].abs());
        }
    }

    let (terms, roundings) = (keys.len() as f64, if code.is_coded() { 2.0 } else { 1.0 });
    let mut floor = 0.0;
    if code.is_coded() {
        let size = (sums.iter().map(|sum| sum * sum).sum::<f64>() / dim as f64).sqrt();
        let peak = f64::from(peaks.into_iter().fold(0.0, f32::max));
        // A product may underflow beside the largest value, and a decoded element on its own.
        floor = TRANSFORM_ERROR * size + f16::UNDERFLOW * (UNDERFLOWS * terms.sqrt() * peak / total + 4.0);
    }
    let output = |index: usize| {
        let (value, size) = (sums[index], f64::abs(sums[index]));
        let sum = Approx::summed(terms.max(SHORT_SUM_TERMS), value, squares[index]);
        let moved = second_moments[index] - 2.0 * value * first_moments[index] + value * value * variances;
        let walk = INDEPENDENT_ROUNDINGS * f64::sqrt(roundings * squares[index]);
        let rounded = rounding(code) * walk.hypot(SHARED_ROUNDINGS * roundings * size);
        // The weights bring as much error again as the sum, from their scores and `exp` in f32.
        sum.widened(sum.allowance + FEW_ROUNDINGS * size + moved.max(0.0).sqrt() + rounded + floor)
    };
    (0..dim).map(output).collect()
}

/// Each key's score, with the error that it may have beyond that of f32.
fn scores(descriptor: &DecodeAttention, query: &[f32], keys: &[&[u16]]) -> Vec<Approx> {
    let DecodeAttention { scale, options, .. } = *descriptor;
    let (code, mut row) = (options.format.keys, vec![0.0; query.len()]);
    let query: Vec<f64> = query.iter().map(|&element| f64::from(element) * f64::from(scale)).collect();
    let mean_square = query.iter().map(|element| element * element).sum::<f64>() / query.len() as f64;
    // The transform spreads the query and the key evenly over the terms that the rounded query takes part in.
    let spread = if code.is_coded() { mean_square } else { 0.0 };
    let score = |bits: &&[u16]| {
        widen(code, bits, &mut row);
        let (dot, squares) = query.iter().zip(&row).fold((0.0, 0.0), |(dot, squares), (q, &k)| {
            (dot + q * f64::from(k), squares + (q * q + spread) * f64::from(k).powi(2))
        });
        let allowance = SCORE_ROUNDINGS * rounding(code) * f64::sqrt(squares);
        let Some(cap) = options.soft_cap.map(f64::from) else { return Approx { value: dot, allowance } };
        let tanh = f64::tanh(dot / cap);
        Approx { value: cap * tanh, allowance: allowance * (1.0 - tanh * tanh) + cap * TANH_ERROR }
    };
    keys.iter().map(score).collect()
}
