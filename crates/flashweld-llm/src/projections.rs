//! The matmuls of a model, as the engine plans them. They can be tuned and timed without its weights.

use flashweld::{GateUp, InputForm, KvFormat, Matmul, MatrixShape, Projection, Qkv, QkvEpilogue};

use crate::{
    Checkpoint, Config, Quantization,
    part::{LayerPart::*, Part},
};

/// The projections that a [`crate::Session`] plans, each for one token.
#[derive(Debug, Clone, PartialEq)]
pub struct Projections {
    /// For each layer: QKV, the attention's output, gate + up, and down.
    pub layers: Vec<[Projection; 4]>,
    /// The one that gives the logits.
    pub head: Projection,
}

/// The matrices of a loaded model.
pub(crate) struct Shapes {
    pub embedding: MatrixShape,
    /// Q, K, V, the attention's output, gate, up and down.
    pub layers: Vec<[MatrixShape; 7]>,
    pub output: MatrixShape,
}

pub(crate) struct LayerProjections {
    pub qkv: Qkv,
    pub attention_output: Matmul,
    pub gate_up: GateUp,
    pub down: Matmul,
}

impl Shapes {
    pub fn new(config: &Config, shape: impl Fn(Part) -> MatrixShape) -> Self {
        let matrices = [Query, Key, Value, AttentionOutput, Gate, Up, Down];
        Self {
            embedding: shape(Part::Embedding),
            layers: (0..config.layers).map(|layer| matrices.map(|part| shape(Part::Layer(layer, part)))).collect(),
            output: shape(if config.tied { Part::Embedding } else { Part::Output }),
        }
    }

    /// The bytes of matrices that a decode step reads.
    pub fn step_bytes(&self) -> usize {
        self.layers.iter().flatten().chain([&self.output]).map(MatrixShape::packed_bytes).sum()
    }

    /// The device memory of the matrices, norms and biases.
    pub fn bytes(&self, config: &Config) -> usize {
        let vectors = Part::all(config).map(|part| part.dimensions(config)).filter(|dimensions| dimensions.len() == 1);
        let embedding = if config.tied { 0 } else { self.embedding.packed_bytes() };
        self.step_bytes() + embedding + vectors.flatten().sum::<usize>() * size_of::<f32>()
    }
}

impl LayerProjections {
    /// `write` is the epilogue with which the cache is written.
    pub fn new(config: &Config, shapes: [MatrixShape; 7], tokens: usize, write: QkvEpilogue) -> Self {
        let ([query, key, value, output, gate, up, down], architecture) = (shapes, config.architecture);
        let input = InputForm::Normed { epsilon: config.stream_epsilon() };
        let closing = |weights| Matmul { residual: !architecture.post_norms, ..Matmul::new(weights, tokens) };
        Self {
            qkv: Qkv { input, ..Qkv::new([query, key, value], tokens, config.qkv_epilogue(write)) },
            attention_output: closing(output),
            gate_up: GateUp { input, activation: architecture.activation, ..GateUp::new([gate, up], tokens) },
            down: closing(down),
        }
    }
}

impl Config {
    /// The matmul that gives the logits.
    pub(crate) fn head(&self, weights: MatrixShape, tokens: usize) -> Matmul {
        Matmul { input: InputForm::Normed { epsilon: self.stream_epsilon() }, ..Matmul::new(weights, tokens) }
    }

    /// The epilogue with which a decode step writes an f16 cache.
    pub(crate) fn plain_write(&self) -> QkvEpilogue {
        QkvEpilogue { heads: self.heads, bias: false, rope: None, cache: Some(KvFormat::F16), sequence_tokens: 1 }
    }

    /// What the fused projection ends with. Head norms need whole heads, so they leave RoPE and `write` to a later op.
    pub(crate) fn qkv_epilogue(&self, write: QkvEpilogue) -> QkvEpilogue {
        if self.architecture.head_norms {
            QkvEpilogue { bias: self.qkv_bias, cache: None, ..self.plain_write() }
        } else {
            QkvEpilogue { bias: self.qkv_bias, rope: Some(self.rope), ..write }
        }
    }
}

impl Checkpoint {
    /// The projections of the model when it is loaded with this quantization.
    pub fn projections(&self, quantization: Option<Quantization>) -> Projections {
        let (config, Shapes { layers, output, .. }) = (self.config(), self.shapes(quantization));
        let layer = |shapes| {
            let layer = LayerProjections::new(config, shapes, 1, config.plain_write());
            [layer.qkv.into(), layer.attention_output.into(), layer.gate_up.into(), layer.down.into()]
        };
        Projections { layers: layers.into_iter().map(layer).collect(), head: config.head(output, 1).into() }
    }

    pub(crate) fn shapes(&self, quantization: Option<Quantization>) -> Shapes {
        Shapes::new(self.config(), |part| self.quantized_shape(part, quantization))
    }

    pub(crate) fn quantized_shape(&self, part: Part, quantization: Option<Quantization>) -> MatrixShape {
        let stored = self.tensor(part).shape;
        let weight_type = quantization.map_or(stored.weight_type, |mix| mix.matrix_type(part, stored, self.config()));
        MatrixShape { weight_type, ..stored }
    }
}

#[cfg(test)]
mod tests {
    use flashweld::WeightType::{Q4_K, Q6_K};

    use super::*;
    use crate::Synthetic;

    #[test]
    fn quantizing_changes_the_types_as_loading_does() {
        let checkpoint = "llama-8b:q8_0".parse::<Synthetic>().unwrap().checkpoint();
        let Projections { layers, head } = checkpoint.projections(Some("q4_k_m".parse().unwrap()));
        let matrix = |weight_type, rows| MatrixShape::new(weight_type, rows, 4096);
        assert_eq!(layers[0][0].matrices, [matrix(Q4_K, 4096), matrix(Q4_K, 1024), matrix(Q6_K, 1024)]);
        assert_eq!(layers[4][3].matrices, [MatrixShape::new(Q4_K, 4096, 14_336)]);
        assert_eq!((layers.len(), head.matrices), (32, vec![matrix(Q6_K, 128_256)]));
    }
}
