use crate::RowOrder;

/// Which two elements of a head RoPE rotates together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RopePairing {
    /// Elements `2 * i` and `2 * i + 1`: llama in GGUF files.
    Adjacent,
    /// Elements `i` and `i + rotary_dim / 2`: qwen2, and all Hugging Face checkpoints.
    Halves,
}

/// Rotary position embedding. Pair `i` turns by its frequency times the token's position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rope {
    /// Which elements make a pair.
    pub pairing: RopePairing,
    /// How many elements at the start of each head are rotated. It is even.
    pub rotary_dim: usize,
}

impl Rope {
    /// The angle per position, in radians, of each pair: `base ^ (-2 * i / rotary_dim)`.
    pub fn frequencies(&self, base: f64) -> Vec<f64> {
        (0..self.rotary_dim / 2).map(|pair| base.powf(-2.0 * pair as f64 / self.rotary_dim as f64)).collect()
    }

    /// The order of Q's and K's packed rows that makes each pair adjacent.
    #[inline]
    pub const fn row_order(&self, head_dim: usize) -> RowOrder {
        match self.pairing {
            RopePairing::Adjacent => RowOrder::Natural,
            RopePairing::Halves => RowOrder::RotaryHalves { head_dim, rotary_dim: self.rotary_dim },
        }
    }
}

/// A frequency in units of 2⁻³² turns per position. Multiplying it by a position, with wrapping, reduces the angle
/// exactly: at position 2¹⁷ it is within 10⁻⁴ radians, where an f32 product can be off by 10⁻².
pub fn rope_turns(radians_per_position: f64) -> u32 {
    ((radians_per_position / std::f64::consts::TAU).rem_euclid(1.0) * 2f64.powi(32)).round() as u64 as u32
}
