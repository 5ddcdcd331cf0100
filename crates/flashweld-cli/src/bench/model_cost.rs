//! The least that a model's prompts and decode steps ask of a device.

use std::ops::Range;

use flashweld::{KvFormat, Projection};
use flashweld_llm::{Config, Model, Projections};

use super::limits::{Cost, Factors, sequence_bytes};

pub struct ModelCost<'a> {
    config: &'a Config,
    weight_bytes: usize,
    /// The operations of one token's projections, in a decode step and in a prompt.
    step_operations: usize,
    prompt_operations: usize,
    pub factors: Factors,
}

impl<'a> ModelCost<'a> {
    pub fn new(model: &'a Model, projections: &Projections) -> Self {
        Self::of(model.config(), model.step_bytes(), projections)
    }

    fn of(config: &'a Config, weight_bytes: usize, Projections { layers, head }: &Projections) -> Self {
        let all = layers.as_flattened();
        let operations = |projections: &[Projection]| -> usize {
            projections.iter().flat_map(|each| &each.matrices).map(|matrix| 2 * matrix.rows * matrix.columns).sum()
        };
        let types = || all.iter().map(|projection| Factors::of_weights(projection.matrices[0].weight_type));
        Self {
            config,
            weight_bytes,
            step_operations: operations(all) + operations(std::slice::from_ref(head)),
            // A prompt ends with the last layer's QKV, but for its last token.
            prompt_operations: operations(&all[..all.len() - 3]),
            factors: if types().all(|factors| factors == Factors::F32) { Factors::F32 } else { Factors::Int8 },
        }
    }

    /// One read of the weights, which a pass shares among all its tokens.
    pub fn weights(&self) -> Cost {
        Cost::new(self.weight_bytes, 0)
    }

    /// A sequence's prompt at these positions, apart from reading the weights.
    pub fn prompt(&self, kv: KvFormat, positions: Range<usize>) -> Cost {
        let attention = |layer| {
            let operations = positions.clone().map(|position| self.attention(kv, layer, position).operations).sum();
            Cost { operations, ..self.attention(kv, layer, positions.end - 1) }
        };
        Cost::new(0, self.prompt_operations).times(positions.len()) + (0..self.config.layers - 1).map(attention).sum()
    }

    /// A sequence's share of the decode steps at these positions, apart from reading the weights.
    pub fn answer(&self, kv: KvFormat, positions: Range<usize>) -> Cost {
        let attention = |position| (0..self.config.layers).map(move |layer| self.attention(kv, layer, position));
        Cost::new(0, self.step_operations).times(positions.len()) + positions.flat_map(attention).sum()
    }

    /// Whole decode steps of sequences that are all at these positions.
    pub fn steps(&self, kv: KvFormat, positions: Range<usize>, sequences: usize) -> Cost {
        self.weights().times(positions.len()) + self.answer(kv, positions).times(sequences)
    }

    fn attention(&self, kv: KvFormat, layer: usize, position: usize) -> Cost {
        let (heads, keys) = (self.config.heads, self.config.window_of(layer).unwrap_or(usize::MAX).min(position + 1));
        Cost::new(sequence_bytes(heads, kv, keys), 4 * heads.widths()[0] * keys)
    }
}

#[cfg(test)]
mod tests {
    use flashweld_llm::{SlidingLayers, Synthetic};

    use super::*;

    #[test]
    fn llama_8b_costs_what_its_shapes_say() {
        let checkpoint = "llama-8b:q4_0".parse::<Synthetic>().unwrap().checkpoint();
        let (config, projections) = (checkpoint.config(), checkpoint.projections(None));
        let cost = ModelCost::of(config, 1000, &projections);
        let (qkv, rest, head) = (2 * 4096 * 6144, 2 * 4096 * (4096 + 3 * 14_336), 2 * 4096 * 128_256);
        // In each layer, a key and its value take 4,096 bytes and 16,384 operations.
        let token = 32 * (qkv + rest) + head;
        let two_steps = Cost::new(2000 + 3 * 32 * 201 * 4096, 3 * (2 * token + 32 * 201 * 16_384));
        assert_eq!(cost.steps(KvFormat::F16, 99..101, 3), two_steps);
        let prompt = Cost::new(31 * 4 * 4096, 4 * (32 * qkv + 31 * rest) + 31 * 10 * 16_384);
        assert_eq!(cost.prompt(KvFormat::F16, 0..4), prompt);

        let sliding = Config { window: Some(10), sliding_layers: Some(SlidingLayers::From(1)), ..config.clone() };
        let answer = ModelCost::of(&sliding, 0, &projections).answer(KvFormat::F16, 99..100);
        assert_eq!(answer.bytes, f64::from((100 + 31 * 10) * 4096));
    }
}
