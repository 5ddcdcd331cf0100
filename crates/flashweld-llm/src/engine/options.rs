//! What a session is planned for, and its limits.

use flashweld::{KvFormat, Sampling, Switch};

use crate::{Config, Error, Result, error::ensure};

/// The most tokens in a sequence.
pub const MAX_CONTEXT: usize = 1 << 22;
/// The most sequences in a session.
pub const MAX_SEQUENCES: usize = 1024;
/// The most tokens in a prompt chunk.
pub const MAX_CHUNK_TOKENS: usize = 16384;

/// What a [`crate::Session`] is planned for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Options {
    /// The most sequences that it holds at once.
    pub sequences: usize,
    /// The most tokens in each, or `None` for [`Config::default_context`]. Pages are allocated as they are needed.
    pub context: Option<usize>,
    /// The most tokens of a prompt that one pass takes, which bounds the scratch memory. `None` suits the device.
    pub chunk_tokens: Option<usize>,
    /// How keys and values are cached.
    pub kv: KvFormat,
    /// Whether decode attention is the plain chain of separate launches, to compare the fused kernel with.
    pub unfused_attention: bool,
    /// How tokens are drawn.
    pub sampling: Sampling,
    /// Whether chunks are padded to a few sizes, and steps to `sequences` rows. `Auto` pads on a GPU, where a new size
    /// can mean a compile, and other rounding.
    pub padding: Switch,
    /// Whether the next step is enqueued before a step's tokens are read. `Auto` does so where that gains time.
    pub run_ahead: Switch,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            sequences: 1,
            context: None,
            chunk_tokens: None,
            kv: KvFormat::F16,
            unfused_attention: false,
            sampling: Sampling::GREEDY,
            padding: Switch::Auto,
            run_ahead: Switch::Auto,
        }
    }
}

impl Options {
    /// Refuses what [`crate::Session::new`] would, without the weights, and returns the context.
    pub fn validate(&self, config: &Config) -> Result<usize> {
        let context = self.context.unwrap_or(config.default_context());
        for (what, count, limit) in [
            ("the context", context, MAX_CONTEXT),
            ("the number of sequences", self.sequences, MAX_SEQUENCES),
            ("the length of a prompt chunk", self.chunk_tokens.unwrap_or(1), MAX_CHUNK_TOKENS),
        ] {
            ensure!((1..=limit).contains(&count), Error::Request(format!("{what} must be 1 to {limit}, not {count}")));
        }
        if let Some(window) = config.unplaced_window().filter(|&window| window < context) {
            let reason = "the model's file does not say which layers have its sliding window";
            return Err(Error::Request(format!("{reason}, so the context can be at most {window}")));
        }
        self.kv.validate("KV cache", config.heads)?;
        self.sampling.validate()?;
        Ok(context)
    }
}

pub(super) fn is_on(switch: Switch, automatically: bool) -> bool {
    switch == Switch::On || switch == Switch::Auto && automatically
}
