//! A model's architecture, whatever file it came from.

use std::{f64::consts::TAU, path::Path};

use flashweld::{Heads, KvFormat, QkvEpilogue, Rope};

use crate::{Error, Result, error::ensure};

const MAX_LAYERS: usize = 1024;

/// The sizes and options of a decoder with RMSNorm, RoPE, grouped-query attention and SwiGLU.
#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    /// The transformer layers.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The inner width of a feed-forward layer.
    pub feed_forward: usize,
    /// The token ids.
    pub vocabulary: usize,
    /// The attention heads.
    pub heads: Heads,
    /// The longest sequence that the model was trained for.
    pub context: usize,
    /// The most keys that a query sees in a layer with sliding attention, its own included.
    pub window: Option<usize>,
    /// The first such layer. If the file does not say, a context may be no longer than the window.
    pub first_windowed_layer: Option<usize>,
    /// RMSNorm's epsilon.
    pub epsilon: f32,
    /// How queries and keys are rotated.
    pub rope: Rope,
    /// The base of RoPE's frequencies.
    pub rope_base: f64,
    /// What slows those frequencies down.
    pub rope_scalings: Vec<RopeScaling>,
    /// Whether Q, K and V have biases.
    pub qkv_bias: bool,
    /// Whether the embedding matrix is also the output matrix.
    pub tied: bool,
}

/// A way of stretching RoPE over a longer context.
#[derive(Debug, Clone, PartialEq)]
pub enum RopeScaling {
    /// Divides every frequency.
    Linear(f64),
    /// Divides each frequency by its own factor.
    Factors(Vec<f32>),
    /// Llama 3.1's rule: slow pairs are divided by `factor`, fast ones are kept, and those between are blended.
    Llama3 {
        /// The divisor of the slow pairs.
        factor: f64,
        /// The context before stretching.
        original_context: f64,
        /// The turns within that context below which a pair is slow.
        slow_turns: f64,
        /// The turns above which it is fast.
        fast_turns: f64,
    },
}

impl RopeScaling {
    fn apply(&self, pair: usize, frequency: f64) -> f64 {
        match *self {
            Self::Linear(factor) => frequency / factor,
            Self::Factors(ref factors) => frequency / factors.get(pair).map_or(f64::NAN, |&factor| factor.into()),
            Self::Llama3 { factor, original_context, slow_turns, fast_turns } => {
                let turns = original_context * frequency / TAU;
                let kept = ((turns - slow_turns) / (fast_turns - slow_turns)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }
    }
}

impl Config {
    /// The angle per position, in radians, of each pair that RoPE rotates.
    pub fn rope_frequencies(&self) -> Vec<f64> {
        let scaled = |(pair, plain)| self.rope_scalings.iter().fold(plain, |so_far, rule| rule.apply(pair, so_far));
        self.rope.frequencies(self.rope_base).into_iter().enumerate().map(scaled).collect()
    }

    /// The longest context that the model suits and the engine runs exactly.
    pub fn default_context(&self) -> usize {
        self.context.min(self.unplaced_window().unwrap_or(usize::MAX)).min(crate::engine::MAX_CONTEXT)
    }

    /// The window of one layer.
    pub fn window_of(&self, layer: usize) -> Option<usize> {
        self.window.filter(|_| self.first_windowed_layer.is_some_and(|first| layer >= first))
    }

    /// The window, if it is not known which layers have it.
    pub(crate) fn unplaced_window(&self) -> Option<usize> {
        self.window.filter(|_| self.first_windowed_layer.is_none())
    }

    pub(crate) fn qkv_epilogue(&self) -> QkvEpilogue {
        QkvEpilogue {
            heads: self.heads,
            bias: self.qkv_bias,
            rope: Some(self.rope),
            cache: Some(KvFormat::F16),
            sequence_tokens: 1,
        }
    }

    /// Refuses values that no tensor's shape would contradict.
    pub(crate) fn validate(&self, path: &Path) -> Result<()> {
        let wrong = |reason: String| Error::malformed(path, reason);
        let Self { layers, heads, context, epsilon, rope: Rope { rotary_dim, .. }, .. } = *self;
        ensure!((1..=MAX_LAYERS).contains(&layers), wrong(format!("has {layers} layers, not 1 to {MAX_LAYERS}")));
        heads.validate("attention").map_err(|error| wrong(error.to_string()))?;
        ensure!(
            context > 0 && self.window != Some(0),
            wrong(format!("has a context of {context}, or an empty window"))
        );
        ensure!(epsilon.is_normal() && epsilon > 0.0, wrong(format!("has an RMSNorm epsilon of {epsilon}")));
        ensure!(
            (2..=heads.dim).contains(&rotary_dim) && rotary_dim.is_multiple_of(2),
            wrong(format!("rotates {rotary_dim} elements of heads that have {}", heads.dim))
        );
        ensure!(
            self.rope_frequencies().iter().all(|frequency| frequency.is_normal() && *frequency > 0.0),
            wrong(format!("its RoPE base ({}) or scaling gives frequencies that are not positive", self.rope_base))
        );
        Ok(())
    }
}
