//! How a token is drawn from logits. Every back end draws the same noise, so a seed means the same on each.

use crate::{Result, require};

/// The settings of sampling. The filters apply in the order of the fields, as in Hugging Face transformers, and
/// each keeps all the tokens that tie with the last one kept.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampling {
    /// Divides the logits. 0 takes the first of the largest logits and ignores the other settings.
    pub temperature: f32,
    /// Keeps the `top_k` likeliest tokens. 0 keeps all.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens that hold this share of the probability left by `top_k`. 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens at least this many times as likely as the likeliest. 0 keeps all.
    pub min_p: f32,
    /// Selects the noise.
    pub seed: u64,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

    /// Refuses settings outside their ranges.
    pub fn validate(&self) -> Result<()> {
        let Self { temperature, top_p, min_p, .. } = *self;
        require!(
            "sample",
            temperature == 0.0 || temperature.is_normal() && temperature > 0.0,
            "the temperature must be 0 or a positive number, not {temperature}"
        );
        require!("sample", top_p > 0.0 && top_p <= 1.0, "top-p must be above 0 and at most 1, not {top_p}");
        require!("sample", (0.0..=1.0).contains(&min_p), "min-p must be from 0 to 1, not {min_p}");
        Ok(())
    }

    /// The seed, folded to the width of the noise's hash.
    pub const fn key(&self) -> u32 {
        mix(mix(self.seed as u32).wrapping_add((self.seed >> 32) as u32))
    }
}

/// The two odd multipliers of [`mix`], from MurmurHash3's finalizer.
pub const MIX_MULTIPLIERS: [u32; 2] = [0x85EB_CA6B, 0xC2B2_AE35];
/// Added by [`mix`], so that zero is no fixed point.
pub const MIX_INCREMENT: u32 = 0x9E37_79B9;

/// A bijection of `u32` in which every input bit affects every output bit.
#[inline(always)]
pub const fn mix(value: u32) -> u32 {
    let mut bits = value.wrapping_add(MIX_INCREMENT);
    bits = (bits ^ (bits >> 16)).wrapping_mul(MIX_MULTIPLIERS[0]);
    bits = (bits ^ (bits >> 13)).wrapping_mul(MIX_MULTIPLIERS[1]);
    bits ^ (bits >> 16)
}

/// The key of one draw, from the seed and the counter of its row of logits.
pub const fn draw_key(key: u32, seed: u32, counter: u32) -> u32 {
    mix(mix(key ^ seed) ^ counter)
}

/// Gumbel noise, from -2.9 to 16.7. The draw is the kept token with the largest `logit / temperature + noise`.
pub fn gumbel(draw_key: u32, token: u32) -> f32 {
    -(-uniform(draw_key, token).ln()).ln()
}

/// The number between 0 and 1 that [`gumbel`] is made from.
#[inline(always)]
pub fn uniform(draw_key: u32, token: u32) -> f32 {
    ((mix(mix(token) ^ draw_key) >> 9) as f32 + 0.5) / (1 << 23) as f32
}
