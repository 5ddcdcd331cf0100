//! The plans of one forward pass.

use flashweld::{
    CachePlan, Device, Embed, GateUp, KvCache, Matmul, Plan, Qkv, QkvEpilogue, RmsNorm, RopeCache, Sample, Sampling,
};
use rayon::{join, prelude::*};

use super::pass::{Job, Pass};
use crate::{
    Config, Result,
    projections::{LayerProjections, Shapes},
};

/// Each `Vec` has a plan for each layer from `first_layer` on, since layers may differ in their types.
pub(super) struct Plans {
    pub pass: Pass,
    pub first_layer: usize,
    pub embed: Option<Plan<Embed>>,
    pub qkv: Vec<Plan<Qkv>>,
    pub head_norms: Option<Plan<RopeCache>>,
    pub attention: CachePlan,
    pub attention_output: Vec<Plan<Matmul>>,
    pub gate_up: Vec<Plan<GateUp>>,
    pub down: Vec<Plan<Matmul>>,
    pub post_norm: Option<Plan<RmsNorm>>,
    pub head: Option<Plan<Matmul>>,
    pub sample: Option<Plan<Sample>>,
}

/// All that planning needs, which is none of the weights.
#[derive(Clone, Copy)]
pub(super) struct Planner<'a> {
    pub device: &'a Device,
    pub config: &'a Config,
    pub shapes: &'a Shapes,
    pub cache: &'a KvCache,
    pub sampling: Sampling,
}

impl Planner<'_> {
    /// On a GPU each distinct descriptor is a kernel to compile, so all are planned in parallel.
    pub fn plans(self, pass: Pass) -> Result<Plans> {
        let (Self { device, config, shapes, cache, sampling }, tokens) = (self, pass.rows);
        let first_layer = if pass.job == Job::Finish { config.layers - 1 } else { 0 };
        let write = cache.config().epilogue(pass.step())?;
        let describe = |&shapes| LayerProjections::new(config, shapes, tokens, write);
        let described: Vec<_> = shapes.layers[first_layer..].iter().map(describe).collect();
        let layers = || described.iter();

        let head = pass.has_logits().then(|| config.head(shapes.output, tokens));
        let matmuls = layers().map(|layer| layer.attention_output).chain(layers().map(|layer| layer.down)).chain(head);
        let (qkv, gate_up) = (layers().map(|layer| layer.qkv), layers().map(|layer| layer.gate_up));
        let (qkv, gate_up, matmuls) = (Vec::from_iter(qkv), Vec::from_iter(gate_up), Vec::from_iter(matmuls));
        let embed = (pass.job != Job::Finish).then_some(Embed { weights: shapes.embedding, tokens });
        let sample = pass.draws().then_some(Sample { tokens, vocabulary: config.vocabulary, sampling });
        let (epilogue, epsilon) = (QkvEpilogue { rope: Some(config.rope), ..write }, config.epsilon);
        let head_norms =
            config.architecture.head_norms.then_some(RopeCache { tokens, epilogue, head_norm: Some(epsilon) });
        let post_norm =
            config.architecture.post_norms.then_some(RmsNorm { tokens, width: config.hidden, epsilon, residual: true });

        let fused = || join(|| plan_all(device, &qkv, Qkv::plan), || plan_all(device, &gate_up, GateUp::plan));
        let plain = || join(|| plan_all(device, &matmuls, Matmul::plan), || cache.plan(pass.step()));
        let ends = || join(|| embed.map(|embed| embed.plan(device)), || sample.map(|sample| sample.plan(device)));
        let norms = || join(|| head_norms.map(|each| each.plan(device)), || post_norm.map(|each| each.plan(device)));
        let (((qkv, gate_up), (matmuls, attention)), ((embed, sample), (head_norms, post_norm))) =
            join(|| join(fused, plain), || join(ends, norms));
        let mut matmuls = matmuls?.into_iter();
        Ok(Plans {
            pass,
            first_layer,
            embed: embed.transpose()?,
            qkv: qkv?,
            head_norms: head_norms.transpose()?,
            attention: attention?,
            attention_output: matmuls.by_ref().take(layers().len()).collect(),
            gate_up: gate_up?,
            down: matmuls.by_ref().take(layers().len()).collect(),
            post_norm: post_norm.transpose()?,
            head: matmuls.next(),
            sample: sample.transpose()?,
        })
    }
}

impl Plans {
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
        let norms =
            self.head_norms.as_ref().map_or(0, Plan::launches) + 2 * self.post_norm.as_ref().map_or(0, Plan::launches);
        (0..self.qkv.len()).map(of_layer).fold(0, usize::max) + norms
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
