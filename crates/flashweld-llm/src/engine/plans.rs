//! The plans of a forward pass over a fixed number of tokens.

use flashweld::{DecodeAttention, Device, Embed, GateUp, InputForm, Matmul, Plan, Qkv, Sample, Sampling, Weights};
use rayon::{join, prelude::*};

use super::Model;
use crate::Result;

/// How far a pass goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    /// It fills the cache, and no more.
    Cache,
    /// It also computes each token's logits.
    Logits,
    /// It also draws each token's successor, and moves to the next position.
    Sample(Sampling),
}

/// Each `Vec` has a plan for each layer, since layers may differ in their types.
pub(super) struct Plans {
    pub embed: Plan<Embed>,
    pub qkv: Vec<Plan<Qkv>>,
    pub attention: Plan<DecodeAttention>,
    pub attention_output: Vec<Plan<Matmul>>,
    pub gate_up: Vec<Plan<GateUp>>,
    pub down: Vec<Plan<Matmul>>,
    pub head: Option<Plan<Matmul>>,
    pub sample: Option<Plan<Sample>>,
}

impl Plans {
    /// On a GPU each distinct descriptor is a kernel to compile, so all are planned in parallel.
    pub fn new(model: &Model, tokens: usize, ending: Ending) -> Result<Self> {
        let (config, device, layers) = (&model.config, &model.device, || model.layers.iter());
        let input = InputForm::Normed { epsilon: config.epsilon };
        let residual = |weights: &Weights| Matmul { residual: true, ..Matmul::new(weights.shape(), tokens) };

        let qkv = layers().map(|layer| Qkv { input, ..Qkv::new(layer.qkv.shapes(), tokens, config.qkv_epilogue()) });
        let gate_up =
            layers().map(|layer| GateUp { input, ..GateUp::new([layer.gate.shape(), layer.up.shape()], tokens) });
        let head = (ending != Ending::Cache).then(|| Matmul { input, ..Matmul::new(model.output().shape(), tokens) });
        let matmuls = layers().map(|layer| residual(&layer.attention_output));
        let matmuls = matmuls.chain(layers().map(|layer| residual(&layer.down))).chain(head);
        let (qkv, gate_up, matmuls) = (Vec::from_iter(qkv), Vec::from_iter(gate_up), Vec::from_iter(matmuls));
        let embed = Embed { weights: model.embedding.shape(), tokens };
        let attention = DecodeAttention::new(config.heads, tokens);
        let sample = match ending {
            Ending::Sample(sampling) => Some(Sample { tokens, vocabulary: config.vocabulary, sampling }),
            _ => None,
        };

        let fused = || join(|| plan_all(device, &qkv, Qkv::plan), || plan_all(device, &gate_up, GateUp::plan));
        let plain = || join(|| plan_all(device, &matmuls, Matmul::plan), || attention.plan(device));
        let ends = || join(|| embed.plan(device), || sample.map(|sample| sample.plan(device)).transpose());
        let (((qkv, gate_up), (matmuls, attention)), (embed, sample)) = join(|| join(fused, plain), ends);
        let mut matmuls = matmuls?.into_iter();
        Ok(Self {
            embed: embed?,
            qkv: qkv?,
            attention: attention?,
            attention_output: matmuls.by_ref().take(config.layers).collect(),
            gate_up: gate_up?,
            down: matmuls.by_ref().take(config.layers).collect(),
            head: matmuls.next(),
            sample: sample?,
        })
    }

    pub fn workspace_bytes(&self) -> usize {
        let matmuls = self.attention_output.iter().chain(&self.down).chain(&self.head);
        (matmuls.map(Plan::workspace_bytes))
            .chain(self.qkv.iter().map(Plan::workspace_bytes))
            .chain(self.gate_up.iter().map(Plan::workspace_bytes))
            .chain(self.sample.iter().map(Plan::workspace_bytes))
            .fold(self.attention.workspace_bytes(), usize::max)
    }

    /// The launches of the layer that has the most.
    pub fn launches_per_layer(&self) -> usize {
        let of_layer = |layer: usize| {
            let attention = self.qkv[layer].launches() + self.attention.launches();
            let feed_forward = self.gate_up[layer].launches() + self.down[layer].launches();
            attention + self.attention_output[layer].launches() + feed_forward
        };
        (0..self.qkv.len()).map(of_layer).fold(0, usize::max)
    }
}

/// A plan for each descriptor. Equal descriptors are planned once.
fn plan_all<D: Copy + PartialEq + Send + Sync>(
    device: &Device,
    descriptors: &[D],
    plan: fn(D, &Device) -> flashweld::Result<Plan<D>>,
) -> Result<Vec<Plan<D>>> {
    let mut distinct = Vec::new();
    let slot = |descriptor: &D| {
        distinct.iter().position(|seen| seen == descriptor).unwrap_or_else(|| {
            distinct.push(*descriptor);
            distinct.len() - 1
        })
    };
    let slots: Vec<usize> = descriptors.iter().map(slot).collect();
    let plans = distinct.into_par_iter().map(|each| plan(each, device)).collect::<flashweld::Result<Vec<_>>>()?;
    Ok(slots.into_iter().map(|slot| plans[slot].clone()).collect())
}
