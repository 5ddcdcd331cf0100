//! A model's sizes and options, whatever file they came from.

use std::{f64::consts::TAU, path::Path};

use flashweld::{Heads, Rope};

use crate::{Architecture, Error, Result, error::ensure};

const MAX_LAYERS: usize = 1024;

/// The sizes and options of a model.
#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    /// Its family.
    pub architecture: Architecture,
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
    /// Attention's scores are divided by the root of this, which is nearly always the head dimension.
    pub score_divisor: f64,
    /// The longest sequence that the model was trained for.
    pub context: usize,
    /// The most keys that a query sees in a layer with sliding attention, its own included.
    pub window: Option<usize>,
    /// Which layers those are. If the file does not say, a context may be no longer than the window.
    pub sliding_layers: Option<SlidingLayers>,
    /// RMSNorm's epsilon.
    pub epsilon: f32,
    /// How queries and keys are rotated.
    pub rope: Rope,
    /// The base of RoPE's frequencies.
    pub rope_base: f64,
    /// What slows those frequencies down.
    pub rope_scalings: Vec<RopeScaling>,
    /// The base in the layers that slide, if they have their own. No scaling applies to it.
    pub local_rope_base: Option<f64>,
    /// Whether Q, K and V have biases.
    pub qkv_bias: bool,
    /// Whether the embedding matrix is also the output matrix.
    pub tied: bool,
}

/// The layers that have sliding attention.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SlidingLayers {
    /// This one and all after it.
    From(usize),
    /// All but the last of every so many.
    Periodic(usize),
    /// Those whose entry is true.
    Listed(Vec<bool>),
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
    /// YaRN: the same, but blended by a pair's index, and with longer queries and keys.
    Yarn {
        /// The divisor of the slow pairs.
        factor: f64,
        /// The context before stretching.
        original_context: f64,
        /// The turns within that context below which a pair is slow.
        slow_turns: f64,
        /// The turns above which it is fast.
        fast_turns: f64,
        /// Multiplies queries and keys.
        magnitude: f64,
    },
}

impl RopeScaling {
    /// YaRN's usual slow and fast turns.
    pub(crate) const YARN_TURNS: [f64; 2] = [1.0, 32.0];

    /// YaRN's usual magnitude for a factor.
    pub(crate) fn yarn_magnitude(factor: f64) -> f64 {
        1.0 + 0.1 * factor.max(1.0).ln()
    }

    fn apply(&self, config: &Config, pair: usize, frequency: f64) -> f64 {
        let blend = |kept: f64, factor: f64| {
            let kept = kept.clamp(0.0, 1.0);
            frequency * (kept + (1.0 - kept) / factor)
        };
        match *self {
            Self::Linear(factor) => frequency / factor,
            Self::Factors(ref factors) => frequency / factors.get(pair).map_or(f64::NAN, |&factor| factor.into()),
            Self::Llama3 { factor, original_context, slow_turns, fast_turns } => {
                blend((original_context * frequency / TAU - slow_turns) / (fast_turns - slow_turns), factor)
            }
            Self::Yarn { factor, original_context, slow_turns, fast_turns, .. } => {
                let dim = config.rope.rotary_dim as f64;
                let pair_with = |turns: f64| dim / 2.0 * (original_context / (turns * TAU)).log(config.rope_base);
                let (fast, slow) = (pair_with(fast_turns).floor(), pair_with(slow_turns).ceil());
                let (fast, slow) = (fast.clamp(0.0, f64::INFINITY), slow.clamp(f64::NEG_INFINITY, dim - 1.0));
                blend(1.0 - (pair as f64 - fast) / (slow - fast).clamp(1e-3, f64::INFINITY), factor)
            }
        }
    }
}

impl Config {
    /// The angle per position, in radians, of each pair that RoPE rotates.
    pub fn rope_frequencies(&self) -> Vec<f64> {
        let scaled =
            |(pair, plain)| self.rope_scalings.iter().fold(plain, |so_far, rule| rule.apply(self, pair, so_far));
        self.rope.frequencies(self.rope_base).into_iter().enumerate().map(scaled).collect()
    }

    /// The same in one layer.
    pub fn rope_frequencies_of(&self, layer: usize) -> Vec<f64> {
        let local_base = self.local_rope_base.filter(|_| self.window_of(layer).is_some());
        local_base.map_or_else(|| self.rope_frequencies(), |base| self.rope.frequencies(base))
    }

    /// What multiplies attention's scores, with YaRN's magnitude for the query and for the key.
    pub fn score_scale(&self) -> f32 {
        (self.yarn().map_or(1.0, |(_, magnitude)| magnitude * magnitude) / self.score_divisor.sqrt()) as f32
    }

    /// The longest context that the model suits and the engine runs exactly.
    pub fn default_context(&self) -> usize {
        self.context.min(self.unplaced_window().unwrap_or(usize::MAX)).min(crate::engine::MAX_CONTEXT)
    }

    /// The window of one layer.
    pub fn window_of(&self, layer: usize) -> Option<usize> {
        let slides = match *self.sliding_layers.as_ref()? {
            SlidingLayers::From(first) => layer >= first,
            SlidingLayers::Periodic(period) => !(layer + 1).is_multiple_of(period),
            SlidingLayers::Listed(ref slides) => slides.get(layer) == Some(&true),
        };
        self.window.filter(|_| slides)
    }

    /// The window, if it is not known which layers have it.
    pub(crate) fn unplaced_window(&self) -> Option<usize> {
        self.window.filter(|_| self.sliding_layers.is_none())
    }

    /// The engine's residual stream is the model's divided by this, so that a scaled embedding costs no work.
    pub(crate) fn stream_divisor(&self) -> f32 {
        if self.architecture.scaled_embedding { (self.hidden as f32).sqrt() } else { 1.0 }
    }

    /// The epsilon with which a norm of the engine's residual stream gives what the model's would.
    pub(crate) fn stream_epsilon(&self) -> f32 {
        self.epsilon / self.stream_divisor().powi(2)
    }

    /// The context that YaRN reaches, and its magnitude.
    fn yarn(&self) -> Option<(f64, f64)> {
        self.rope_scalings.iter().find_map(|scaling| match *scaling {
            RopeScaling::Yarn { factor, original_context, magnitude, .. } => {
                Some((factor * original_context, magnitude))
            }
            _ => None,
        })
    }

    /// Refuses values that no tensor's shape would contradict.
    pub(crate) fn checked(mut self, path: &Path) -> Result<Self> {
        // Users turn YaRN on by adding it to a file whose context stays the original one.
        self.context = self.context.max(self.yarn().map_or(0, |(reach, _)| reach as usize));

        let wrong = |reason: String| Error::damaged(path, reason);
        let Self { layers, heads, context, epsilon, rope: Rope { rotary_dim, .. }, .. } = self;
        ensure!((1..=MAX_LAYERS).contains(&layers), wrong(format!("has {layers} layers, not 1 to {MAX_LAYERS}")));
        heads.validate("attention").map_err(|error| wrong(error.to_string()))?;
        ensure!(
            context > 0 && self.window != Some(0),
            wrong(format!("has a context of {context}, or an empty window"))
        );
        if let Some(SlidingLayers::Listed(slides)) = &self.sliding_layers {
            ensure!(slides.len() == layers, wrong(format!("lists the types of {} layers of {layers}", slides.len())));
        }
        let is_positive = |value: f32| value.is_normal() && value > 0.0;
        ensure!(is_positive(epsilon), wrong(format!("has an RMSNorm epsilon of {epsilon}")));
        ensure!(
            (2..=heads.dim).contains(&rotary_dim) && rotary_dim.is_multiple_of(2),
            wrong(format!("rotates {rotary_dim} elements of heads that have {}", heads.dim))
        );
        let local = self.local_rope_base.map(|base| self.rope.frequencies(base)).unwrap_or_default();
        ensure!(
            self.rope_frequencies().iter().chain(&local).all(|frequency| frequency.is_normal() && *frequency > 0.0),
            wrong(format!("its RoPE base ({}) or scaling gives frequencies that are not positive", self.rope_base))
        );
        ensure!(is_positive(self.score_scale()), wrong(format!("scales attention by {}", self.score_scale())));
        // The magnitude is folded into the one scale of all the layers' scores.
        let is_local = self.local_rope_base.is_some() && (0..layers).any(|layer| self.window_of(layer).is_some());
        ensure!(
            self.yarn().is_none() || rotary_dim == heads.dim && !is_local,
            Error::unsupported(path, "YaRN in only a part of each head, or of the layers,")
        );
        Ok(self)
    }
}
