//! The options that say how tokens are drawn.

use std::hash::{BuildHasher, RandomState};

use anstream::eprintln;
use anyhow::Result;
use flashweld::Sampling;

/// llama.cpp's values. Always taking the likeliest token makes small models repeat themselves without end.
const DEFAULT: Sampling = Sampling { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, seed: 0 };

#[derive(clap::Args)]
pub struct SamplingArgs {
    /// 0 takes the likeliest token; higher is more random
    #[arg(long, default_value_t = DEFAULT.temperature, value_name = "T")]
    temperature: f32,
    /// Draw among the K likeliest tokens (0: all)
    #[arg(long, default_value_t = DEFAULT.top_k, value_name = "K")]
    top_k: u32,
    /// Draw among the likeliest tokens that hold this share of the probability (1: all)
    #[arg(long, default_value_t = DEFAULT.top_p, value_name = "P")]
    top_p: f32,
    /// Draw among the tokens at least this many times as likely as the likeliest (0: all)
    #[arg(long, default_value_t = DEFAULT.min_p, value_name = "P")]
    min_p: f32,
    /// The same seed gives the same draws [default: a new one each time]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl SamplingArgs {
    pub fn sampling(&self) -> Result<Sampling> {
        let Self { temperature, top_k, top_p, min_p, seed } = *self;
        let sampling = Sampling { temperature, top_k, top_p, min_p, seed: seed.unwrap_or_else(new_seed) };
        sampling.validate()?;
        if temperature == 0.0 && (top_k, top_p, min_p) != (DEFAULT.top_k, DEFAULT.top_p, DEFAULT.min_p) {
            eprintln!("note: --top-k, --top-p and --min-p do nothing without a --temperature above 0");
        }
        Ok(sampling)
    }
}

/// 32 bits from the system's randomness, which is all that the noise takes, and short enough to type.
fn new_seed() -> u64 {
    RandomState::new().hash_one(()) >> 32
}
