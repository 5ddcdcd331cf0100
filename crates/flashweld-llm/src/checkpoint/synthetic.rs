//! Models with real shapes and random weights, for timing and for comparing devices.

use std::{fmt, str::FromStr};

use flashweld::{Heads, MatrixShape, Rope, WeightType, f16};
use rand::{Rng, RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rayon::prelude::*;

use super::{Checkpoint, Storage, Tensor, file::as_matrix};
use crate::{
    Architecture, Config, Error,
    part::{LayerPart, Part},
};

/// Layers, hidden width, feed-forward width, heads, KV heads and vocabulary.
const SHAPES: [(&str, [usize; 6]); 3] = [
    ("llama-8b", [32, 4096, 14336, 32, 8, 128_256]),
    ("qwen-7b", [28, 3584, 18944, 28, 4, 152_064]),
    ("llama-1b", [16, 2048, 8192, 32, 8, 128_256]),
];
const MIXES: [(&str, WeightType); 8] = [
    ("q4_0", WeightType::Q4_0),
    ("q4_k_m", WeightType::Q4_K),
    ("q8_0", WeightType::Q8_0),
    ("q2_k", WeightType::Q2_K),
    ("q3_k", WeightType::Q3_K),
    ("iq4_nl", WeightType::IQ4_NL),
    ("iq4_xs", WeightType::IQ4_XS),
    ("mxfp4", WeightType::MXFP4),
];
/// The blocks that one task generates.
const TASK_BLOCKS: usize = 2048;

/// A shape and a mix of types, written as in `llama-8b:q4_0`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Synthetic {
    shape: (&'static str, [usize; 6]),
    mix: (&'static str, WeightType),
}

impl FromStr for Synthetic {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let all = SHAPES.into_iter().flat_map(|shape| MIXES.map(|mix| Self { shape, mix }));
        all.into_iter().find(|model| model.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let (shapes, mixes) = (SHAPES.map(|shape| shape.0).join(","), MIXES.map(|mix| mix.0).join(","));
            Error::Request(format!("a synthetic model is {{{shapes}}}:{{{mixes}}}, not `{text}`"))
        })
    }
}

impl fmt::Display for Synthetic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.shape.0, self.mix.0)
    }
}

impl Synthetic {
    /// Describes the model. Its weights are generated while it loads, and are the same every time.
    pub fn checkpoint(&self) -> Checkpoint {
        let config = self.config();
        let tensor = |(part, seed): (Part, u64)| {
            let dimensions = part.dimensions(&config);
            let weight_type = if dimensions.len() == 1 { WeightType::F32 } else { self.matrix_type(part, &config) };
            (part, Tensor { shape: as_matrix(weight_type, &dimensions), storage: Storage::Random { part, seed } })
        };
        Checkpoint { path: self.to_string().into(), tensors: Part::all(&config).zip(0..).map(tensor).collect(), config }
    }

    fn config(&self) -> Config {
        let (name, [layers, hidden, feed_forward, query, kv, vocabulary]) = self.shape;
        let (qwen, dim) = (name.starts_with("qwen"), hidden / query);
        let architecture = if qwen { Architecture::QWEN2 } else { Architecture::LLAMA };
        Config {
            architecture,
            score_divisor: dim as f64,
            layers,
            hidden,
            feed_forward,
            vocabulary,
            heads: Heads { query, kv, dim },
            context: 131_072,
            window: None,
            sliding_layers: None,
            epsilon: 1e-5,
            rope: Rope { pairing: architecture.gguf_pairing, rotary_dim: dim },
            rope_base: 500_000.0,
            rope_scalings: Vec::new(),
            local_rope_base: None,
            qkv_bias: architecture.qkv_bias,
            tied: false,
        }
    }

    fn matrix_type(&self, part: Part, config: &Config) -> WeightType {
        let (base, edge) = (self.mix.1, config.layers / 8);
        let wide = |layer| !(edge..config.layers - edge).contains(&layer) || (layer - edge) % 3 == 2;
        match (part, base) {
            (Part::Output, _) if base != WeightType::Q8_0 => WeightType::Q6_K,
            (Part::Layer(layer, LayerPart::Value | LayerPart::Down), WeightType::Q4_K) if wide(layer) => {
                WeightType::Q6_K
            }
            _ => base,
        }
    }
}

/// Norms of one, biases with a deviation of 0.1, and matrices of random codes whose weights are near 0.02.
pub(super) fn generate(part: Part, shape: MatrixShape, seed: u64) -> Vec<u8> {
    let generator = |task: usize| Xoshiro256PlusPlus::seed_from_u64(seed << 32 | task as u64);
    let halves = |values: &[f32]| values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect();
    let (offset, scales): (usize, Vec<u8>) = match shape.weight_type {
        WeightType::Q4_0 => (0, halves(&[4e-3])),
        WeightType::Q8_0 => (0, halves(&[2.5e-4])),
        WeightType::Q2_K => (80, halves(&[1.4e-3, 2.1e-3])),
        WeightType::Q3_K => (108, halves(&[4.6e-4])),
        WeightType::Q4_K => (0, halves(&[8e-5, 6e-4])),
        WeightType::Q6_K => (208, halves(&[1.5e-5])),
        WeightType::IQ4_NL => (0, halves(&[3e-4])),
        WeightType::IQ4_XS => (0, halves(&[1.6e-5])),
        WeightType::MXFP4 => (0, vec![120]),
        _ => {
            let (mut random, reach) = (generator(0), 0.1 * 3f32.sqrt());
            let is_bias = matches!(part, Part::Layer(_, of) if LayerPart::BIASES.contains(&of));
            let element = |_| if is_bias { random.random_range(-reach..reach) } else { 1.0 };
            return (0..shape.columns).map(element).flat_map(f32::to_le_bytes).collect();
        }
    };
    // These types' values do not average zero, so their scales keep a random sign, as they have in real files.
    let kept_sign = if matches!(shape.weight_type, WeightType::Q4_0 | WeightType::IQ4_NL) { 0x80 } else { 0 };

    let (block_bytes, mut bytes) = (shape.weight_type.block_bytes(), vec![0; shape.file_bytes()]);
    bytes.par_chunks_mut(TASK_BLOCKS * block_bytes).enumerate().for_each(|(task, blocks)| {
        generator(task).fill_bytes(blocks);
        for block in blocks.chunks_exact_mut(block_bytes) {
            let sign = block[1] & kept_sign;
            block[offset..][..scales.len()].copy_from_slice(&scales);
            block[1] |= sign;
        }
    });
    bytes
}
