//! The forward pass in f64, with no cache and nothing fused.

use std::f64::consts::FRAC_2_PI;

use flashweld::Heads;
use flashweld_llm::{Agreement, Model, Options, Session};

use super::{EPSILON, LOCAL_ROPE_BASE, LOCAL_WINDOW, ROPE_BASE, Tiny, vocabulary};

type Rows = Vec<Vec<f64>>;

/// The relative error that an f16 cache may cause: twice its rounding step of 2⁻¹¹.
pub const FLOAT_TOLERANCE: f64 = 1e-3;
/// The same with 8-bit activations. Each of nine matmuls adds about 0.5%, and attention and gating amplify that.
pub const QUANTIZED_TOLERANCE: f64 = 4e-2;

impl Tiny {
    /// The logits after each token, end to end.
    pub fn reference(&self, tokens: &[u32]) -> Vec<f32> {
        self.reference_with(tokens, |_, frequency| frequency)
    }

    /// The same, with each RoPE pair's frequency passed through `scale`.
    pub fn reference_with(&self, tokens: &[u32], scale: impl Fn(usize, f64) -> f64) -> Vec<f32> {
        self.reference_magnified(tokens, scale, 1.0)
    }

    /// The same, with rotated queries and keys multiplied by `magnitude`.
    pub fn reference_magnified(&self, tokens: &[u32], scale: impl Fn(usize, f64) -> f64, magnitude: f64) -> Vec<f32> {
        let window = |layer| if self.shape.is_gemma() && layer % 6 != 5 { LOCAL_WINDOW as usize } else { usize::MAX };
        self.forward(tokens, (scale, magnitude), &Vec::from_iter((0..self.shape.layers).map(window)))
    }

    /// The logits with a sliding window in each layer.
    pub fn reference_within(&self, tokens: &[u32], windows: &[usize]) -> Vec<f32> {
        self.forward(tokens, (|_, frequency| frequency, 1.0), windows)
    }

    fn forward(
        &self,
        tokens: &[u32],
        (scale, magnitude): (impl Fn(usize, f64) -> f64, f64),
        windows: &[usize],
    ) -> Vec<f32> {
        let (heads, is_gemma) = (self.shape.heads, self.shape.is_gemma());
        let embedding = self.rows("token_embd.weight");
        let factor = if is_gemma { (self.shape.hidden as f64).sqrt() } else { 1.0 };
        let mut hidden: Rows =
            tokens.iter().map(|&id| embedding[id as usize].iter().map(|x| x * factor).collect()).collect();
        for (layer, &window) in windows.iter().enumerate() {
            let linear = |name: &str, input: &Rows| self.linear(&format!("blk.{layer}.{name}"), input);
            let norm = |name: &str, input: &Rows| self.norm(&format!("blk.{layer}.{name}"), input);
            let frequency = |pair: usize| {
                let plain = |base: f32| f64::from(base).powf(-2.0 * pair as f64 / heads.dim as f64);
                if is_gemma && window < usize::MAX { plain(LOCAL_ROPE_BASE) } else { scale(pair, plain(ROPE_BASE)) }
            };
            let normed = norm("attn_norm", &hidden);
            let [queries, keys] = ["attn_q", "attn_k"].map(|name| {
                rotate(norm(&format!("{name}_norm"), &linear(name, &normed)), heads.dim, frequency, magnitude)
            });
            let attended = attend(heads, window, &queries, &keys, &linear("attn_v", &normed));
            hidden = combine(&hidden, &norm("post_attention_norm", &linear("attn_output", &attended)), |a, b| a + b);

            let normed = norm("ffn_norm", &hidden);
            let gelu = |x: f64| 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh());
            let gate = |x: f64, up| if is_gemma { gelu(x) * up } else { x / (1.0 + (-x).exp()) * up };
            let gated = combine(&linear("ffn_gate", &normed), &linear("ffn_up", &normed), gate);
            hidden = combine(&hidden, &norm("post_ffw_norm", &linear("ffn_down", &gated)), |a, b| a + b);
        }
        let head = if self.shape.tied { "token_embd" } else { "output" };
        self.linear(head, &self.norm("output_norm", &hidden)).concat().into_iter().map(|logit| logit as f32).collect()
    }

    fn rows(&self, name: &str) -> Rows {
        let tensor = &self.tensors[name];
        let floats = tensor.floats();
        floats.chunks(tensor.matrix().shape().columns).map(|row| row.iter().map(|&x| x.into()).collect()).collect()
    }

    fn linear(&self, name: &str, input: &Rows) -> Rows {
        let weights = self.rows(&format!("{name}.weight"));
        let bias = self.tensors.get(&format!("{name}.bias")).map_or(vec![0.0; weights.len()], |bias| bias.floats());
        let project = |x: &Vec<f64>| weights.iter().zip(&bias).map(|(row, &b)| dot(row, x) + f64::from(b)).collect();
        input.iter().map(project).collect()
    }

    /// Normalizes each run that is as long as the weight, if the model has such a norm.
    fn norm(&self, name: &str, input: &Rows) -> Rows {
        let Some(weight) = self.tensors.get(&format!("{name}.weight")).map(|weight| weight.floats()) else {
            return input.clone();
        };
        let normalize = |x: &[f64]| {
            let root = (dot(x, x) / x.len() as f64 + f64::from(EPSILON)).sqrt();
            Vec::from_iter(x.iter().zip(&weight).map(|(x, &weight)| x * f64::from(weight) / root))
        };
        input.iter().map(|row| row.chunks(weight.len()).flat_map(normalize).collect()).collect()
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn combine(a: &Rows, b: &Rows, operation: impl Fn(f64, f64) -> f64) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| operation(a, b)).collect()).collect()
}

fn rotate(mut rows: Rows, dim: usize, frequency: impl Fn(usize) -> f64, magnitude: f64) -> Rows {
    for (position, row) in rows.iter_mut().enumerate() {
        for head in row.chunks_mut(dim) {
            for pair in 0..dim / 2 {
                let (sin, cos) = (position as f64 * frequency(pair)).sin_cos();
                let (a, b) = (magnitude * head[pair], magnitude * head[pair + dim / 2]);
                (head[pair], head[pair + dim / 2]) = (a * cos - b * sin, a * sin + b * cos);
            }
        }
    }
    rows
}

fn attend(heads: Heads, window: usize, queries: &Rows, keys: &Rows, values: &Rows) -> Rows {
    let dim = heads.dim;
    let one_head = |position: usize, head: usize| {
        let (query, start) = (&queries[position][head * dim..][..dim], head / heads.group() * dim);
        let weight = |key: &Vec<f64>| (dot(query, &key[start..]) / (dim as f64).sqrt()).exp();
        let first = (position + 1).saturating_sub(window);
        let (keys, values) = (&keys[first..=position], &values[first..]);
        let weights: Vec<f64> = keys.iter().map(weight).collect();
        let total: f64 = weights.iter().sum();
        (start..start + dim).map(move |at| weights.iter().zip(values).map(|(w, value)| w * value[at] / total).sum())
    };
    (0..queries.len()).map(|position| (0..heads.query).flat_map(|head| one_head(position, head)).collect()).collect()
}

/// The engine's logits after each token: through prompt chunks for the first half, and decode steps for the rest.
pub fn engine_logits(model: &Model, tokens: &[u32]) -> Vec<f32> {
    let (mut session, mut logits) = (Session::new(model, &Options::default()).unwrap(), Vec::new());
    let (prompt, rest) = tokens.split_at(tokens.len() / 2);
    let sequence = session.open(0).unwrap();
    session.score(sequence, prompt, |_, row| logits.extend(row)).unwrap();
    logits.extend(rest.iter().flat_map(|&id| session.score_step(&[(sequence, id)]).unwrap()));
    logits
}

/// Asserts that predictions are within a mean KL divergence of 0.005 of those with float activations.
#[track_caller]
pub fn assert_near_floats(floats: &[f32], actual: &[f32]) {
    assert_eq!(floats.len(), actual.len());
    let mut agreement = Agreement::default();
    floats.chunks(vocabulary::SIZE).zip(actual.chunks(vocabulary::SIZE)).for_each(|(a, b)| agreement.add(a, b));
    assert!(agreement.mean_kl() <= 0.005, "the KL divergence is {}", agreement.mean_kl());
}

/// Asserts that the logits as a whole are within `tolerance`, and that no token's are far outside it.
#[track_caller]
pub fn assert_close(expected: &[f32], actual: &[f32], tolerance: f64) {
    let error = |expected, actual| {
        let mut agreement = Agreement::default();
        agreement.add(expected, actual);
        agreement.relative_error()
    };
    assert_eq!(expected.len(), actual.len());
    assert!(error(expected, actual) <= tolerance, "the relative error is {}", error(expected, actual));
    for (token, (expected, actual)) in
        expected.chunks(vocabulary::SIZE).zip(actual.chunks(vocabulary::SIZE)).enumerate()
    {
        assert!(error(expected, actual) <= 3.0 * tolerance, "token {token} is off by {}", error(expected, actual));
    }
}
