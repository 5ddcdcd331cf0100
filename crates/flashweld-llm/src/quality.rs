//! Measures of a model's predictions: perplexity, and the distance between two sets of logits.

use crate::{Error, Model, Options, Result, Session, error::ensure};

/// The result of [`perplexity`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Perplexity {
    /// The exponential of the mean negative log-likelihood.
    pub value: f64,
    /// The tokens that were scored.
    pub tokens: usize,
}

/// Perplexity by llama.cpp's method. `tokens` is cut into whole chunks of `context`, each runs from an empty cache
/// with `bos` in place of its first token, and the predictions made in its second half are scored. `report` gets the
/// figure so far after each chunk.
pub fn perplexity(
    model: &Model,
    tokens: &[u32],
    context: usize,
    bos: Option<u32>,
    mut report: impl FnMut(Perplexity),
) -> Result<Perplexity> {
    ensure!(context >= 3, Error::Request(format!("a context of {context} leaves no token to score")));
    ensure!(
        tokens.len() >= context,
        Error::Request(format!("the text has {} tokens, and one chunk needs {context}", tokens.len()))
    );
    let mut session = Session::new(model, &Options { context: Some(context), ..Options::default() })?;
    let sequence = session.open(0)?;
    let (mut surprise, mut result) = (0.0, Perplexity { value: f64::NAN, tokens: 0 });
    for chunk in tokens.chunks_exact(context) {
        let (lead, scored) = chunk.split_at(context / 2);
        session.truncate(sequence, 0)?;
        session.feed(sequence, &[&[bos.unwrap_or(lead[0])], &lead[1..]].concat())?;
        // The last token is fed too, so that it is checked against the vocabulary before it is an index.
        session.score(sequence, scored, |index, logits| {
            if let Some(&next) = scored.get(index + 1) {
                surprise += log_sum_exp(logits) - f64::from(logits[next as usize]);
                result.tokens += 1;
            }
        })?;
        ensure!(surprise.is_finite(), Error::NotFinite);
        result.value = (surprise / result.tokens as f64).exp();
        report(result);
    }
    Ok(result)
}

/// How far rows of logits are from those that were expected. A NaN in either makes the measures NaN.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Agreement {
    rows: usize,
    same_top: usize,
    squared_error: f64,
    squared_norm: f64,
    divergence: f64,
}

impl Agreement {
    /// Adds one token's logits.
    pub fn add(&mut self, expected: &[f32], actual: &[f32]) {
        let (expected_total, actual_total) = (log_sum_exp(expected), log_sum_exp(actual));
        for (&expected, &actual) in expected.iter().zip(actual) {
            let (expected, actual) = (f64::from(expected), f64::from(actual));
            self.squared_error += (actual - expected).powi(2);
            self.squared_norm += expected.powi(2);
            let log_probability = expected - expected_total;
            self.divergence += log_probability.exp() * (log_probability - (actual - actual_total));
        }
        let top = |logits: &[f32]| (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
        self.same_top += usize::from(top(expected) == top(actual));
        self.rows += 1;
    }

    /// The rows that were added.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The rows whose likeliest token is the same.
    pub fn same_top(&self) -> usize {
        self.same_top
    }

    /// The norm of the difference over the norm of the expected logits.
    pub fn relative_error(&self) -> f64 {
        (self.squared_error / self.squared_norm).sqrt()
    }

    /// The mean Kullback-Leibler divergence from the expected distribution, in nats.
    pub fn mean_kl(&self) -> f64 {
        self.divergence / self.rows as f64
    }
}

fn log_sum_exp(logits: &[f32]) -> f64 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    f64::from(largest) + logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln()
}
