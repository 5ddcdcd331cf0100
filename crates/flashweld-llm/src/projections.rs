//! The matmuls of a model, for tuning and timing them without its weights.

use flashweld::{GateUp, InputForm, Matmul, MatrixShape, Projection, Qkv};

use crate::{
    Checkpoint, Quantization,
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

impl Checkpoint {
    /// The projections of the model when it is loaded with this quantization.
    pub fn projections(&self, quantization: Option<Quantization>) -> Projections {
        let config = self.config();
        let shape = |part| {
            let stored = self.tensor(part).shape;
            let weight_type = quantization.map_or(stored.weight_type, |mix| mix.matrix_type(part, stored, config));
            MatrixShape { weight_type, ..stored }
        };
        let input = InputForm::Normed { epsilon: config.epsilon };
        let layer = |index| {
            let shape = |part| shape(Part::Layer(index, part));
            let residual = |part| Matmul { residual: true, ..Matmul::new(shape(part), 1) }.into();
            let qkv = Qkv { input, ..Qkv::new([Query, Key, Value].map(shape), 1, config.qkv_epilogue()) };
            let gate_up = GateUp { input, ..GateUp::new([Gate, Up].map(shape), 1) };
            [qkv.into(), residual(AttentionOutput), gate_up.into(), residual(Down)]
        };
        let head = shape(if config.tied { Part::Embedding } else { Part::Output });
        Projections {
            layers: (0..config.layers).map(layer).collect(),
            head: Matmul { input, ..Matmul::new(head, 1) }.into(),
        }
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
