//! Every op in plain f64, with the error that a kernel's f32 arithmetic may add.

mod attention;
mod backward;
mod decode;
mod product;
mod quantized;
mod sampling;
mod turbo;
mod weights;

pub use attention::{Attended, KvHead, merge};
pub use backward::{Backward, QueryGradients, Saved};
pub use decode::attend;
use flashweld::{Activation, NO_POSITION, QkvEpilogue, Rope, RopePairing};
pub use product::{WeightRow, round_token, unit_roundoff};
pub(crate) use quantized::{Quantizing, dequantized};
pub use sampling::Candidates;
pub use turbo::{Coder, PAGE_MARGIN, ROW_MARGIN, squared_distance, transform};
pub use weights::dequantize;

use crate::Approx;

/// The activations in a block of Q8_1.
pub const BLOCK: usize = 32;
/// The error allowed to `exp`, relative to its result: an argument near 20 alone brings 1e-6.
const EXP_ERROR: f64 = 1e-5;
/// The error allowed to a sine or cosine. An f32 angle near 2π is rounded by 2.4e-7, and a GPU adds 5e-7.
const SINE_ERROR: f64 = 4e-6;

/// A block of Q8_1.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct QuantizedBlock {
    /// The value of code 1.
    pub scale: f64,
    /// From -127 to 127.
    pub codes: [i8; BLOCK],
}

impl QuantizedBlock {
    /// The values that the block stands for.
    pub fn values(self) -> [f64; BLOCK] {
        self.codes.map(|code| self.scale * f64::from(code))
    }

    /// Their sum.
    pub fn sum(self) -> f64 {
        self.scale * self.codes.map(f64::from).iter().sum::<f64>()
    }
}

/// Quantizes each whole block of `values`.
pub fn quantize(values: &[f64]) -> Vec<QuantizedBlock> {
    let block = |values: &[f64; BLOCK]| {
        let scale = values.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
        if scale < f32::MIN_POSITIVE.into() {
            return QuantizedBlock { scale: 0.0, codes: [0; BLOCK] };
        }
        QuantizedBlock { scale, codes: values.map(|value| (value / scale).round_ties_even() as i8) }
    };
    values.as_chunks().0.iter().map(block).collect()
}

/// RMSNorm of one token.
pub fn rms_norm(values: &[f32], weights: &[f32], epsilon: f32) -> Vec<Approx> {
    let squares = Approx::sum(values.iter().map(|&value| f64::from(value).powi(2)));
    let total = squares.value + f64::from(epsilon) * values.len() as f64;
    let factor = Approx::relative((values.len() as f64 / total).sqrt(), squares.allowance / total / 2.0);
    values.iter().zip(weights).map(|(&value, &weight)| Approx::exact(value) * Approx::exact(weight) * factor).collect()
}

/// `activation(gate) * up`.
pub fn gate(activation: Activation, gate: Approx, up: Approx) -> Approx {
    // Neither function is steeper than this anywhere.
    const STEEPEST: f64 = 1.13;
    // Below this, a kernel may cut the tail off.
    const NEGLIGIBLE: f64 = 1e-9;
    if gate == Approx::ANY {
        return gate;
    }
    let x = gate.value;
    let value = match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => {
            let slope = (2.0 / std::f64::consts::PI).sqrt();
            0.5 * x * (1.0 + (slope * (x + 0.044715 * x.powi(3))).tanh())
        }
    };
    Approx::relative(value, EXP_ERROR).widened(STEEPEST * gate.allowance + NEGLIGIBLE) * up
}

/// Rotates one head in place.
pub fn rotate(head: &mut [Approx], rope: Rope, frequencies: &[f64], position: u32) {
    for (pair, frequency) in frequencies.iter().enumerate() {
        let (first, second) = match rope.pairing {
            RopePairing::Adjacent => (2 * pair, 2 * pair + 1),
            RopePairing::Halves => (pair, pair + rope.rotary_dim / 2),
        };
        let (sin, cos) = (frequency * f64::from(position)).sin_cos();
        let [sin, minus_sin, cos] = [sin, -sin, cos].map(|value| Approx { value, allowance: SINE_ERROR });
        let (x, y) = (head[first], head[second]);
        (head[first], head[second]) = (x * cos + y * minus_sin, x * sin + y * cos);
    }
}

/// Applies the bias and RoPE to one token's product with matrix `index` (Q, K or V). `bias` is that of all three.
pub fn finish_qkv(
    product: &mut [Approx],
    index: usize,
    epilogue: &QkvEpilogue,
    bias: &[f32],
    frequencies: &[f64],
    position: u32,
) {
    if epilogue.bias {
        let bias = &bias[epilogue.heads.widths()[..index].iter().sum()..];
        product.iter_mut().zip(bias).for_each(|(element, &bias)| *element = *element + Approx::exact(bias));
    }
    match epilogue.rope.filter(|_| index < 2) {
        Some(_) if position == NO_POSITION => product.fill(Approx::ANY),
        Some(rope) => product.chunks_mut(epilogue.heads.dim).for_each(|head| rotate(head, rope, frequencies, position)),
        None => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn activations_match_published_values() {
        let at = |activation, x: f64| gate(activation, Approx::exact(x), Approx::exact(2.0)).value / 2.0;
        assert!((at(Activation::Silu, 1.0) - 0.731_058_578_6).abs() < 1e-9);
        assert!((at(Activation::Gelu, 1.0) - 0.841_191_990_6).abs() < 1e-9);
        assert!((at(Activation::Gelu, -1.0) + 0.158_808_009_4).abs() < 1e-9);
    }

    #[test]
    fn quantization_rounds_ties_to_even() {
        let mut values = [0.0; BLOCK];
        values[..4].copy_from_slice(&[-254.0, 1.0, 3.0, -5.0]);
        let block = quantize(&values)[0];
        assert_eq!((block.scale, &block.codes[..4], block.sum()), (2.0, &[-127, 0, 2, -2][..], -254.0));
    }

    #[test]
    fn epsilon_is_added_to_the_mean_square() {
        let normed = rms_norm(&[1.0, -5.0], &[4.0, 8.0], 3.0);
        assert_eq!([normed[0].value, normed[1].value], [1.0, -10.0]);
    }
}
