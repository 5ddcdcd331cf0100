//! [`flashweld::AttentionBackward`].

#[cfg(test)]
mod tests;

use flashweld::Attention;
use rayon::prelude::*;

use super::attention::{INDEPENDENT_ROUNDINGS, KvHead, Query, SHARED_ROUNDINGS, UNDERFLOWS, dot, exp_error};
use crate::{
    Approx, Float,
    approx::{FEW_ROUNDINGS, SHORT_SUM_TERMS},
    data::HostAttention,
};

/// A score's gradient may be rounded twice: once itself, and once in the probability that it is made from.
const GRADIENT_ROUNDINGS: f64 = 4.0;

/// What the backward pass is given for one head of one query.
pub struct Saved {
    /// The gradient of the output.
    gradient: Vec<f32>,
    /// Its product with the output.
    delta: Approx,
    log_sum_exp: f64,
}

impl Saved {
    /// From the output's gradient, and the output and log-sum-exp as the forward pass gave them.
    pub fn new<T: Float, O: Copy + Into<f64>>(gradient: &[T], output: &[O], log_sum_exp: f64) -> Self {
        let terms = gradient.iter().zip(output).map(|(&gradient, &output)| gradient.into() * output.into());
        let (sum, squares) = terms.fold((0.0, 0.0), |(sum, squares), term: f64| (sum + term, squares + term * term));
        let delta = Approx::summed(output.len() as f64, sum, squares);
        Self { gradient: gradient.iter().map(|&element| element.into() as f32).collect(), delta, log_sum_exp }
    }

    /// What this row adds to the gradient of its head's sink.
    pub fn sink_term(&self, sink: f32) -> Approx {
        let gap = f64::from(sink) - self.log_sum_exp;
        let relative = exp_error(gap) + FEW_ROUNDINGS * self.log_sum_exp.abs();
        Approx::relative(-gap.exp(), relative).widened(f32::UNDERFLOW) * self.delta
    }
}

/// The gradients that belong to one head of one query.
pub struct QueryGradients {
    /// That of the query.
    pub query: Vec<Approx>,
    /// That of the bias of each key.
    pub bias: Vec<Approx>,
}

/// One KV head of one sequence, with all the queries that read it.
pub struct Backward<'a, T> {
    kv: KvHead<'a, T>,
    /// By query, and by head of the group.
    rows: Vec<(Query, Saved)>,
}

/// What one score adds to the gradients, each with the error that it shares with no other.
struct Pair {
    /// The probability after dropout, as the product with the output's gradient takes it.
    weight: Approx,
    /// The gradient of the score.
    score: Approx,
    /// The gradient of the dot product, as the products with the queries and keys take it.
    product: Approx,
    /// The relative error that the probabilities of a row may share.
    shared: f64,
}

impl<'a, T: Float> Backward<'a, T> {
    /// Gathers them. `saved` takes a query and a head.
    pub fn new(
        call: &'a HostAttention<T>,
        sequence: usize,
        kv_head: usize,
        saved: impl Fn(usize, usize) -> Saved + Sync,
    ) -> Self {
        let (kv, group) = (KvHead::new(call, sequence, kv_head), call.descriptor.group());
        let row = |row: usize| {
            let (query, head) = (row / group, kv_head * group + row % group);
            (kv.query(query, head), saved(query, head))
        };
        Self { rows: (0..call.lengths(sequence)[0] * group).into_par_iter().map(row).collect(), kv }
    }

    /// The same after an exact forward pass. `upstream`, the gradient of the output, is laid out as the output is.
    pub fn exact(call: &'a HostAttention<T>, sequence: usize, kv_head: usize, upstream: &[T]) -> Self {
        let kv = KvHead::new(call, sequence, kv_head);
        Self::new(call, sequence, kv_head, |query, head| {
            let attended = kv.attend(query, head);
            let output: Vec<f64> = attended.output.iter().map(|element| element.value).collect();
            Saved::new(&upstream[call.row(3, sequence, query, head)], &output, attended.log_sum_exp.value)
        })
    }

    /// The gradients of a query, in a head that reads this KV head.
    pub fn of_query(&self, query: usize, head: usize) -> QueryGradients {
        let descriptor = &self.kv.call.descriptor;
        let row = &self.rows[query * descriptor.group() + head % descriptor.group()];
        let (mut sum, mut bias) = (WeightedSum::new(descriptor.qk_dim), vec![Approx::exact(0); self.kv.keys().len()]);
        for (key, pair) in self.kv.keys().filter_map(|key| Some((key, self.pair(row, key)?))) {
            sum.add(pair.product, pair.shared, self.kv.key(key));
            bias[key] = pair.score;
        }
        QueryGradients { query: sum.finish::<T>(), bias }
    }

    /// The gradients of a key and of its value.
    pub fn of_key(&self, key: usize) -> [Vec<Approx>; 2] {
        let Attention { qk_dim, v_dim, .. } = self.kv.call.descriptor;
        let [mut of_key, mut of_value] = [qk_dim, v_dim].map(WeightedSum::new);
        for ((query, saved), pair) in self.rows.iter().filter_map(|row| Some((row, self.pair(row, key)?))) {
            of_key.add(pair.product, pair.shared, &query.elements);
            of_value.add(pair.weight, pair.shared, &saved.gradient);
        }
        [of_key, of_value].map(WeightedSum::finish::<T>)
    }

    fn pair(&self, (query, saved): &(Query, Saved), key: usize) -> Option<Pair> {
        let (score, kept) = (self.kv.score(query, key)?, Approx::exact(self.kv.kept(query, key)));
        let gap = score.value.value - saved.log_sum_exp;
        let shared = score.value.allowance + exp_error(gap) + FEW_ROUNDINGS * saved.log_sum_exp.abs();
        let probability = Approx::relative(gap.exp(), shared);
        // A key that a huge bias hides has a huge relative error, and no weight. A row of such keys has no gradient.
        let shared = if shared < 1.0 { shared } else { 0.0 };
        let underflowed = probability.widened(UNDERFLOWS * T::UNDERFLOW.min(probability.value));

        let excess = kept * dot(&saved.gradient, self.kv.value(key)) + Approx::exact(-saved.delta.value);
        // Delta's error is common to a row. With the root of each probability, a random walk bounds its sum.
        let of_score = (underflowed * excess).widened(saved.delta.allowance * probability.value.sqrt());
        let scale = f64::from(self.kv.call.descriptor.score_scale());
        let product = of_score * score.slope * Approx::exact(scale);
        // The scale may come before the rounding or after it.
        let underflow = UNDERFLOWS * (T::UNDERFLOW * scale.abs().max(1.0)).min(product.value.abs());
        let weight = underflowed * kept;
        Some(Pair {
            weight: weight.widened(INDEPENDENT_ROUNDINGS * T::ROUNDING * weight.value),
            score: of_score,
            product: product.widened(GRADIENT_ROUNDINGS * T::ROUNDING * product.value.abs() + underflow),
            shared,
        })
    }
}

/// A sum of exact rows, with weights that err independently.
struct WeightedSum {
    sums: Vec<f64>,
    squares: Vec<f64>,
    errors: Vec<f64>,
    terms: f64,
    /// The sum of the weights' sizes, and of those times the relative error that they may share.
    shared: [f64; 2],
}

impl WeightedSum {
    fn new(dim: usize) -> Self {
        Self { sums: vec![0.0; dim], squares: vec![0.0; dim], errors: vec![0.0; dim], terms: 0.0, shared: [0.0; 2] }
    }

    fn add(&mut self, weight: Approx, shared: f64, row: &[f32]) {
        for (((sum, square), error), &element) in
            self.sums.iter_mut().zip(&mut self.squares).zip(&mut self.errors).zip(row)
        {
            let [term, allowance] = [weight.value, weight.allowance].map(|factor| factor * f64::from(element));
            *sum += term;
            *square += term * term;
            *error += allowance * allowance;
        }
        self.terms += 1.0;
        self.shared = [self.shared[0] + weight.value.abs(), self.shared[1] + weight.value.abs() * shared];
    }

    fn finish<T: Float>(self) -> Vec<Approx> {
        let shared = SHARED_ROUNDINGS * T::ROUNDING + self.shared[1] / self.shared[0].max(f64::MIN_POSITIVE);
        // A sum of nothing is exactly 0, and any other may be flushed to it.
        let flushed = self.terms.min(1.0) * f32::UNDERFLOW;
        let element = |((&sum, &squares), error): ((&f64, &f64), &f64)| {
            Approx::summed(self.terms.max(SHORT_SUM_TERMS), sum, squares)
                .widened(error.sqrt().max(shared * sum.abs()) + flushed)
        };
        self.sums.iter().zip(&self.squares).zip(&self.errors).map(element).collect()
    }
}
