//! Sampling by sorting.

use flashweld::Sampling;
use flashweld_core::sampling::{draw_key, gumbel};

/// How close two f32 probabilities or noisy scores must be for either order to be right.
const NEAR_TIE: f64 = 2e-5;

/// The tokens of one row that pass the filters.
pub struct Candidates {
    sampling: Sampling,
    /// Each token that may be kept with its logit over the temperature, the likeliest first.
    tokens: Vec<(u32, f64)>,
    /// How many of them are kept however near-ties fall.
    certain: usize,
}

impl Candidates {
    /// Filters a row of logits.
    pub fn new(logits: &[f32], sampling: Sampling) -> Self {
        let greedy = sampling.temperature == 0.0;
        let temperature = if greedy { 1.0 } else { f64::from(sampling.temperature) };
        // Adding zero turns -0 into 0, so that the two tie.
        let scaled = (0..).zip(logits).map(|(token, &logit)| (token, f64::from(logit) / temperature + 0.0));
        let is_sound = logits.iter().all(|&logit| logit < f32::INFINITY);
        let mut tokens: Vec<_> = scaled.filter(|&(_, logit)| is_sound && logit > f64::NEG_INFINITY).collect();
        tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
        let [certain, possible] = [-NEAR_TIE, NEAR_TIE].map(|lenience| match tokens.len() {
            0 => 0,
            _ if greedy => 1,
            _ => kept(&tokens, sampling, lenience),
        });
        tokens.truncate(possible);
        Self { sampling, tokens, certain }
    }

    /// The right draws: one, or more if there is a near-tie.
    pub fn draws(&self, seed: u32, counter: u32) -> Vec<u32> {
        if self.tokens.is_empty() {
            return vec![u32::MAX];
        }
        let key = draw_key(self.sampling.key(), seed, counter);
        let scores: Vec<f64> =
            self.tokens.iter().map(|&(token, logit)| logit + f64::from(gumbel(key, token))).collect();
        let best = scores[..self.certain].iter().copied().fold(f64::NEG_INFINITY, f64::max);
        self.tokens
            .iter()
            .zip(scores)
            .filter(|(_, score)| *score >= best - NEAR_TIE)
            .map(|(token, _)| token.0)
            .collect()
    }
}

/// How many of the sorted tokens pass, with the thresholds of top-p and min-p eased by `lenience`.
fn kept(sorted: &[(u32, f64)], sampling: Sampling, lenience: f64) -> usize {
    let with_ties = |count: usize| sorted.partition_point(|token| token.1 >= sorted[count - 1].1);
    let mut count = sorted.len();
    if sampling.top_k > 0 {
        count = with_ties(count.min(sampling.top_k as usize));
    }
    let weights: Vec<f64> = sorted[..count].iter().map(|token| (token.1 - sorted[0].1).exp()).collect();
    if sampling.top_p < 1.0 {
        let mut missing = (f64::from(sampling.top_p) + lenience) * weights.iter().sum::<f64>();
        let last = weights.iter().position(|weight| {
            missing -= weight;
            missing <= 0.0
        });
        count = last.map_or(count, |last| with_ties(last + 1));
    }
    let least = (f64::from(sampling.min_p) * (1.0 - lenience)).min(1.0);
    weights[..count].partition_point(|&weight| weight >= least)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_apply_in_order_and_keep_ties() {
        let logits = [0.1f32, 0.4, 0.2, 0.2, 0.06, 0.04].map(f32::ln);
        let kept = |top_k, top_p, min_p| {
            let candidates = Candidates::new(&logits, Sampling { temperature: 1.0, top_k, top_p, min_p, seed: 0 });
            candidates.tokens.iter().map(|token| token.0).collect::<Vec<_>>()
        };
        assert_eq!(kept(2, 1.0, 0.0), [1, 2, 3]);
        assert_eq!(kept(0, 0.45, 0.0), [1, 2, 3]);
        assert_eq!(kept(2, 0.45, 0.0), [1]);
        assert_eq!(kept(0, 1.0, 0.2), [1, 2, 3, 0]);
    }
}
