//! [`Attention`] and [`flashweld::MergeAttention`].

use std::ops::Range;

use flashweld::{Attention, Corner, MaskKind};
use flashweld_core::attention::dropout;

use crate::{
    Approx, Float,
    approx::{FEW_ROUNDINGS, SHORT_SUM_TERMS},
    data::HostAttention,
};

/// The absolute error allowed to `tanh`.
pub(super) const TANH_ERROR: f64 = 2e-6;
/// A rounding errs by 0.43 of its bound on average, so this many bounds are seven standard deviations of a sum.
pub(super) const INDEPENDENT_ROUNDINGS: f64 = 3.0;
/// A probability that underflows is lost whole, so seven standard deviations are seven times it.
pub(super) const UNDERFLOWS: f64 = 7.0;
/// Equal probabilities all round the same way. Twice the bound keeps their mean error within its limit.
pub(super) const SHARED_ROUNDINGS: f64 = 2.0;

/// The result of one head of one query.
#[derive(Debug, Clone)]
pub struct Attended {
    /// The output, before it is rounded to its type.
    pub output: Vec<Approx>,
    /// The logarithm of the softmax's denominator.
    pub log_sum_exp: Approx,
}

/// The keys and values of one KV head of one sequence, gathered once for all the queries that read them.
pub struct KvHead<'a, T> {
    pub(super) call: &'a HostAttention<T>,
    sequence: usize,
    keys: Vec<f32>,
    values: Vec<f32>,
}

/// One head of one query.
pub(super) struct Query {
    index: usize,
    head: usize,
    /// Its own key.
    own: i64,
    pub elements: Vec<f32>,
    /// What its keys share in dropout's hash.
    word: u32,
}

pub(super) struct Score {
    key: usize,
    pub value: Approx,
    /// The derivative of the soft cap.
    pub slope: Approx,
}

/// A key's share of the softmax.
struct Weight {
    key: usize,
    probability: f64,
    kept: f64,
    allowance: f64,
}

impl<'a, T: Float> KvHead<'a, T> {
    /// Gathers them.
    pub fn new(call: &'a HostAttention<T>, sequence: usize, kv_head: usize) -> Self {
        let count = call.lengths(sequence)[1];
        let [keys, values] = [1, 2].map(|tensor| {
            let mut gathered = Vec::with_capacity(count * call.descriptor.extents()[tensor].dim);
            (0..count).for_each(|key| call.gather(tensor, [sequence, key, kv_head], &mut gathered));
            gathered
        });
        Self { call, sequence, keys, values }
    }

    /// Attends with a query of the sequence, in a head that reads this KV head.
    pub fn attend(&self, query: usize, head: usize) -> Attended {
        let Attention { v_dim, sinks, .. } = self.call.descriptor;
        let query = self.query(query, head);
        let scores: Vec<_> =
            self.keys().filter_map(|key| self.score(&query, key)).map(|at| (at.key, at.value)).collect();
        let sink = if sinks { f64::from(self.call.sinks[head]) } else { f64::NEG_INFINITY };
        if scores.is_empty() {
            return Attended { output: vec![Approx::exact(0); v_dim], log_sum_exp: logarithm(sink, 1.0) };
        }
        let largest = scores.iter().fold(sink, |largest, (_, score)| score.value.max(largest));
        let total = scores.iter().map(|(_, score)| score.value).chain([sink]).map(|at| (at - largest).exp()).sum();
        let weigh = |&(key, score): &(usize, Approx)| {
            let probability: f64 = (score.value - largest).exp() / total;
            let rounding =
                INDEPENDENT_ROUNDINGS * T::ROUNDING * probability + UNDERFLOWS * T::UNDERFLOW.min(probability);
            let relative = score.allowance + exp_error(score.value - largest);
            Weight { key, probability, kept: self.kept(&query, key), allowance: probability * relative + rounding }
        };
        let weights: Vec<Weight> = scores.iter().map(weigh).collect();
        let denominator = Approx::sum(weights.iter().map(|weight| weight.probability));
        let independent = weights.iter().map(|weight| weight.allowance.powi(2)).sum::<f64>().sqrt();
        // An error that all scores share cancels in the output, but not here, nor beside a sink.
        let shared: f64 =
            weights.iter().zip(&scores).map(|(weight, (_, score))| weight.probability * score.allowance).sum();
        let rounding = independent.max(SHARED_ROUNDINGS * T::ROUNDING * denominator.value);
        let beside_sink = (sink - largest).exp() / total * (shared + FEW_ROUNDINGS * sink.abs().min(f64::MAX));
        Attended {
            output: self.average(&weights, denominator.allowance + beside_sink),
            log_sum_exp: logarithm(largest, total).widened(denominator.allowance + shared + rounding),
        }
    }

    /// Gathers a query of the sequence.
    pub(super) fn query(&self, index: usize, head: usize) -> Query {
        let Self { call, sequence, .. } = *self;
        let [queries, keys] = call.lengths(sequence);
        let shift = if call.descriptor.corner == Corner::BottomRight { keys as i64 - queries as i64 } else { 0 };
        let mut elements = Vec::new();
        call.gather(0, [sequence, index, head], &mut elements);
        let word = dropout::row_word(call.seed, sequence as u32, head as u32, index as u32);
        Query { index, head, own: index as i64 + shift, elements, word }
    }

    /// The keys of the sequence.
    pub(super) fn keys(&self) -> Range<usize> {
        0..self.keys.len() / self.call.descriptor.qk_dim
    }

    pub(super) fn key(&self, key: usize) -> &[f32] {
        let dim = self.call.descriptor.qk_dim;
        &self.keys[key * dim..][..dim]
    }

    pub(super) fn value(&self, key: usize) -> &[f32] {
        let dim = self.call.descriptor.v_dim;
        &self.values[key * dim..][..dim]
    }

    /// What dropout multiplies a probability by.
    pub(super) fn kept(&self, query: &Query, key: usize) -> f64 {
        let factor = |chance| {
            f64::from(dropout::keeps(query.word, key as u32, dropout::threshold(chance))) / (1.0 - f64::from(chance))
        };
        self.call.descriptor.dropout.map_or(1.0, factor)
    }

    /// The score of a key, if the query sees it.
    pub(super) fn score(&self, query: &Query, key: usize) -> Option<Score> {
        let (Self { call, sequence, .. }, Query { index, head, own, .. }) = (self, query);
        let Attention { window, soft_cap, alibi, mask, .. } = call.descriptor;
        let distance = own.abs_diff(key as i64) as usize;
        if (if (key as i64) < *own { window.before } else { window.after }).is_some_and(|most| distance > most) {
            return None;
        }
        let product = dot(&query.elements, self.key(key)).widened(call.product_error);
        let mut value = product * Approx::exact(call.descriptor.score_scale());
        let mut slope = Approx::exact(1);
        if let Some(cap) = soft_cap.map(f64::from) {
            let tanh = (value.value / cap).tanh();
            let inherited = value.allowance * (1.0 - tanh * tanh);
            value = Approx::relative(cap * tanh, FEW_ROUNDINGS).widened(inherited + cap * TANH_ERROR);
            slope = Approx::exact(1.0 - tanh * tanh).widened(2.0 * value.allowance / cap);
        }
        if alibi {
            value = value + Approx::exact(-f64::from(call.slopes[*head]) * distance as f64);
        }
        let Some(mask) = mask else { return Some(Score { key, value, slope }) };
        let at: usize = [*sequence, *head, *index, key].iter().zip(mask.strides).map(|(at, step)| at * step).sum();
        if mask.kind == MaskKind::Boolean {
            return (call.mask[at] != 0).then_some(Score { key, value, slope });
        }
        let bias = Approx::exact(call.bias[at]);
        // A bias that swallows the score in f64 does so in f32 too, so such keys tie exactly.
        let value = if bias.value + value.value.abs() + 1.0 == bias.value { bias } else { value + bias };
        (bias.value != f64::NEG_INFINITY).then_some(Score { key, value, slope })
    }

    /// The weighted sum of the values, with a denominator that may be off by a share of `denominator_error`.
    fn average(&self, weights: &[Weight], denominator_error: f64) -> Vec<Approx> {
        let dim = self.call.descriptor.v_dim;
        let row =
            |&Weight { key, kept, .. }: &Weight| self.value(key).iter().map(move |&value| kept * f64::from(value));
        let [mut sums, mut squares, mut errors] = [(); 3].map(|()| vec![0.0; dim]);
        for weight in weights {
            for ((sum, square), value) in sums.iter_mut().zip(&mut squares).zip(row(weight)) {
                *sum += weight.probability * value;
                *square += (weight.probability * value).powi(2);
            }
        }
        for weight in weights {
            // A weight's error moves the output toward its value if the denominator shares it, and otherwise along it.
            for ((error, sum), value) in errors.iter_mut().zip(&sums).zip(row(weight)) {
                *error += (weight.allowance * value.abs().max((value - sum).abs())).powi(2);
            }
        }
        let terms = SHORT_SUM_TERMS.max(weights.len() as f64);
        let output = |index: usize| {
            let size = f64::abs(sums[index]);
            let weighting = f64::sqrt(errors[index]).max(SHARED_ROUNDINGS * T::ROUNDING * size);
            Approx::summed(terms, sums[index], squares[index]).widened(weighting + denominator_error * size)
        };
        (0..dim).map(output).collect()
    }
}

/// Joins the results of one query over two sets of keys.
pub fn merge(parts: [&Attended; 2]) -> Attended {
    let mut output = vec![Approx::exact(0); parts[0].output.len()];
    let seen = parts.into_iter().filter(|part| part.log_sum_exp.value != f64::NEG_INFINITY);
    let largest = seen.clone().fold(f64::NEG_INFINITY, |largest, part| part.log_sum_exp.value.max(largest));
    let total: f64 = seen.clone().map(|part| (part.log_sum_exp.value - largest).exp()).sum();
    let inherited: f64 = seen.clone().map(|part| part.log_sum_exp.allowance).sum();
    for part in seen {
        let gap = part.log_sum_exp.value - largest;
        let weight = Approx::relative(gap.exp() / total, exp_error(gap) + inherited).widened(f32::UNDERFLOW);
        output.iter_mut().zip(&part.output).for_each(|(sum, &value)| *sum = *sum + weight * value);
    }
    Attended { output, log_sum_exp: logarithm(largest, total).widened(inherited) }
}

/// A dot product, summed in lanes so that it vectorizes.
pub(super) fn dot(first: &[f32], second: &[f32]) -> Approx {
    const LANES: usize = 8;
    let [mut sums, mut squares] = [[0.0; LANES]; 2];
    let mut add = |first: &[f32], second: &[f32]| {
        for (lane, (&first, &second)) in first.iter().zip(second).enumerate() {
            let term = f64::from(first) * f64::from(second);
            sums[lane] += term;
            squares[lane] += term * term;
        }
    };
    let [(firsts, first_rest), (seconds, second_rest)] = [first, second].map(<[f32]>::as_chunks::<LANES>);
    firsts.iter().zip(seconds).for_each(|(first, second)| add(first, second));
    add(first_rest, second_rest);
    Approx::summed(first.len() as f64, sums.iter().sum(), squares.iter().sum())
}

/// The relative error allowed to `exp`, which grows with the rounding of its argument.
pub(super) fn exp_error(argument: f64) -> f64 {
    FEW_ROUNDINGS * (2.0 + argument.abs())
}

/// `largest + ln(total)`.
fn logarithm(largest: f64, total: f64) -> Approx {
    if largest == f64::NEG_INFINITY {
        return Approx::exact(largest);
    }
    Approx::relative(largest, FEW_ROUNDINGS) + Approx::relative(total.ln(), FEW_ROUNDINGS).widened(exp_error(0.0))
}
