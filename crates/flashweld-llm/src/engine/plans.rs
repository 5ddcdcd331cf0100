//! The plans of one forward pass.

use flashweld::{CachePlan, Device, Embed, GateUp, KvCache, Matmul, Plan, Qkv, QkvEpilogue, Sample, Sampling};
use rayon::{join, prelude::*};

use super::{
    Model,
    model::Layer,
    pass::{Job, Pass},
};
use crate::{Result, projections::LayerProjections};

/// Each `Vec` has a plan for each layer from `first_layer` on, since layers may differ in their types.
pub(super) struct Plans {
    pub pass: Pass,
    pub first_layer: usize,
    pub embed: Option<Plan<Embed>>,
    pub qkv: Vec<Plan<Qkv>>,
    pub attention: CachePlan,
    pub attention_output: Vec<Plan<Matmul>>,
    pub gate_up: Vec<Plan<GateUp>>,
    pub down: Vec<Plan<Matmul>>,
    pub head: Option<Plan<Matmul>>,
    pub sample: Option<Plan<Sample>>,
}

impl Plans {
    /// On a GPU each distinct descriptor is a kernel to compile, so all are planned in parallel.
    pub fn new(model: &Model, pass: Pass, cache: &KvCache, sampling: Sampling) -> Result<Self> {
        let (config, device, tokens) = (&model.config, &model.device, pass.rows);
        let first_layer = if pass.job == Job::Finish { config.layers - 1 } else { 0 };
        let QkvEpilogue { cache: format, sequence_tokens, .. } = cache.config().epilogue(pass.step())?;
        let epilogue = QkvEpilogue { cache: format, sequence_tokens, ..config.qkv_epilogue() };
        let describe = |layer: &Layer| LayerProjections::new(config, layer.shapes(), tokens, epilogue);
        let described: Vec<_> = model.layers[first_layer..].iter().map(describe).collect();
        let layers = || described.iter();

        let head = pass.has_logits().then(|| config.head(model.output().shape(), tokens));
        let matmuls = layers().map(|layer| layer.attention_output).chain(layers().map(|layer| layer.down)).chain(head);
        let (qkv, gate_up) = (layers().map(|layer| layer.qkv), layers().map(|layer| layer.gate_up));
        let (qkv, gate_up, matmuls) = (Vec::from_iter(qkv), Vec::from_iter(gate_up), Vec::from_iter(matmuls));
        let embed = (pass.job != Job::Finish).then(|| Embed { weights: model.embedding.shape(), tokens });
        let sample = pass.draws().then_some(Sample { tokens, vocabulary: config.vocabulary, sampling });

        let fused = || join(|| plan_all(device, &qkv, Qkv::plan), || plan_all(device, &gate_up, GateUp::plan));
        let plain = || join(|| plan_all(device, &matmuls, Matmul::plan), || cache.plan(pass.step()));
        let ends = || join(|| embed.map(|embed| embed.plan(device)), || sample.map(|sample| sample.plan(device)));
        let (((qkv, gate_up), (matmuls, attention)), (embed, sample)) = join(|| join(fused, plain), ends);
        let mut matmuls = matmuls?.into_iter();
        Ok(Self {
            pass,
            first_layer,
            embed: embed.transpose()?,
            qkv: qkv?,
            attention: attention?,
            attention_output: matmuls.by_ref().take(layers().len()).collect(),
            gate_up: gate_up?,
            down: matmuls.by_ref().take(layers().len()).collect(),
            head: matmuls.next(),
            sample: sample.transpose()?,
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
