//! Measures of a model's predictions: perplexity, and the distance between two sets of logits.

use flashweld::KvFormat;

use crate::{Error, Model, Options, Result, Session, error::ensure};

/// The tokens whose logits are kept at once, to compare another cache's with.
const COMPARED_TOKENS: usize = 256;

/// The result of [`perplexity`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Perplexity {
    /// The exponential of the mean negative log-likelihood.
    pub value: f64,
    /// The tokens that were scored.
    pub tokens: usize,
    /// If a format was given, how far those predictions are from the ones with an f16 cache.
    pub against_f16: Option<Agreement>,
}

/// Perplexity by llama.cpp's method. `tokens` is cut into whole chunks of `context`, each runs from an empty cache
/// with `bos` in place of its first token, and the predictions made in its second half are scored. `report` gets the
/// figure so far after each chunk. With `kv`, each token sees a cache of that format as it would in generation.
pub fn perplexity(
    model: &Model,
    tokens: &[u32],
    context: usize,
    bos: Option<u32>,
    kv: Option<KvFormat>,
    mut report: impl FnMut(Perplexity),
) -> Result<Perplexity> {
    ensure!(context >= 3, Error::Request(format!("a context of {context} leaves no token to score")));
    ensure!(
        tokens.len() >= context,
        Error::Request(format!("the text has {} tokens, and one chunk needs {context}", tokens.len()))
    );
    let start = |kv| -> Result<_> {
        let mut session = Session::new(model, &Options { context: Some(context), kv, ..Options::default() })?;
        Ok((session.open(0)?, session))
    };
    let mut tested = start(kv.unwrap_or(KvFormat::F16))?;
    let mut exact = kv.map(|_| start(KvFormat::F16)).transpose()?;
    let (piece_tokens, vocabulary) = (kv.map_or(context, |_| COMPARED_TOKENS), model.config().vocabulary);
    let mut result = Perplexity { value: f64::NAN, tokens: 0, against_f16: kv.map(|_| Agreement::default()) };
    let (mut surprise, mut expected) = (0.0, Vec::new());
    for chunk in tokens.chunks_exact(context) {
        let (lead, scored) = chunk.split_at(context / 2);
        for (sequence, session) in exact.iter_mut().chain([&mut tested]) {
            session.truncate(*sequence, 0)?;
            session.feed(*sequence, &[&[bos.unwrap_or(lead[0])], &lead[1..]].concat())?;
        }
        // The last token is fed too, so that it is checked against the vocabulary.
        for (piece, first) in scored.chunks(piece_tokens).zip((0..).step_by(piece_tokens)) {
            expected.clear();
            if let Some((sequence, session)) = &mut exact {
                session.score(*sequence, piece, |_, logits| expected.extend_from_slice(logits))?;
            }
            tested.1.score(tested.0, piece, |index, logits| {
                // A token outside the vocabulary is refused with the next piece.
                if let Some(&logit) = scored.get(first + index + 1).and_then(|&next| logits.get(next as usize)) {
                    surprise += log_sum_exp(logits) - f64::from(logit);
                    result.tokens += 1;
                    if let Some(agreement) = &mut result.against_f16 {
                        agreement.add(&expected[index * vocabulary..][..vocabulary], logits);
                    }
                }
            })?;
        }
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
