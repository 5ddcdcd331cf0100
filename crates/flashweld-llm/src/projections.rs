//! The matmuls of a model, as the engine plans them. They can be tuned and timed without its weights.

use flashweld::{GateUp, InputForm, Matmul, MatrixShape, Projection, Qkv, QkvEpilogue};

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

pub(crate) struct LayerProjections {
    pub qkv: Qkv,
    pub attention_output: Matmul,
    pub gate_up: GateUp,
    pub down: Matmul,
}

impl LayerProjections {
    pub fn new(config: &Config, shapes: [MatrixShape; 7], tokens: usize, epilogue: QkvEpilogue) -> Self {
        let [query, key, value, output, gate, up, down] = shapes;
        let input = InputForm::Normed { epsilon: config.epsilon };
        let residual = |weights| Matmul { residual: true, ..Matmul::new(weights, tokens) };
        Self {
            qkv: Qkv { input, ..Qkv::new([query, key, value], tokens, epilogue) },
            attention_output: residual(output),
            gate_up: GateUp { input, ..GateUp::new([gate, up], tokens) },
            down: residual(down),
        }
    }
}

impl Config {
    /// The matmul that gives the logits.
    pub(crate) fn head(&self, weights: MatrixShape, tokens: usize) -> Matmul {
        Matmul { input: InputForm::Normed { epsilon: self.epsilon }, ..Matmul::new(weights, tokens) }
    }
}

impl Checkpoint {
    /// The projections of the model when it is loaded with this quantization.
    pub fn projections(&self, quantization: Option<Quantization>) -> Projections {
        let config = self.config();
        let shape = |part| {
            let stored = self.tensor(part).shape;
            let weight_type = quantization.map_or(stored.weight_type, |mix| mix.matrix_type(part, stored, config));
            MatrixShape { weight_type, ..stored }
        };
        let layer = |index| {
            let shapes =
                [Query, Key, Value, AttentionOutput, Gate, Up, Down].map(|part| shape(Part::Layer(index, part)));
            let layer = LayerProjections::new(config, shapes, 1, config.qkv_epilogue());
            [layer.qkv.into(), layer.attention_output.into(), layer.gate_up.into(), layer.down.into()]
        };
        let head = shape(if config.tied { Part::Embedding } else { Part::Output });
        Projections { layers: (0..config.layers).map(layer).collect(), head: config.head(head, 1).into() }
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
