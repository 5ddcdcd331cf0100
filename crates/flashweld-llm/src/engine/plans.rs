//! The plans of one forward pass.

use flashweld::{
    Attention, AttentionStrides, Cast, DecodeAttention, Device, Dtype, Embed, GateUp, InputForm, Keys, Matmul,
    PAGE_TOKENS, Plan, Qkv, QkvEpilogue, Queries, Sample, Sampling, Weights, Window,
};
use rayon::{join, prelude::*};

use super::{
    Model,
    pass::{Job, Pass},
};
use crate::Result;

/// Each `Vec` has a plan for each layer from `first_layer` on, since layers may differ in their types.
pub(super) struct Plans {
    pub pass: Pass,
    pub first_layer: usize,
    pub embed: Option<Plan<Embed>>,
    pub qkv: Vec<Plan<Qkv>>,
    pub attention: AttentionPlans,
    pub attention_output: Vec<Plan<Matmul>>,
    pub gate_up: Vec<Plan<GateUp>>,
    pub down: Vec<Plan<Matmul>>,
    pub head: Option<Plan<Matmul>>,
    pub sample: Option<Plan<Sample>>,
}

#[allow(clippy::large_enum_variant, reason = "plans live only until their pass is captured")]
pub(super) enum AttentionPlans {
    Decode(Plan<DecodeAttention>),
    /// It takes the cache's type, so the queries are narrowed before it, and its output is widened.
    Flash {
        narrow: Plan<Cast>,
        attend: Plan<Attention>,
        widen: Plan<Cast>,
    },
}

impl Plans {
    /// Plans a pass over pools of `pages`. On a GPU each distinct descriptor is a kernel to compile, so all are planned
    /// in parallel.
    pub fn new(model: &Model, pass: Pass, pages: usize, sampling: Sampling) -> Result<Self> {
        let (config, device, tokens) = (&model.config, &model.device, pass.rows);
        let first_layer = if pass.job == Job::Finish { config.layers - 1 } else { 0 };
        let layers = || model.layers[first_layer..].iter();
        let input = InputForm::Normed { epsilon: config.epsilon };
        let residual = |weights: &Weights| Matmul { residual: true, ..Matmul::new(weights.shape(), tokens) };

        let epilogue = QkvEpilogue { sequence_tokens: tokens / pass.table_rows(), ..config.qkv_epilogue() };
        let qkv = layers().map(|layer| Qkv { input, ..Qkv::new(layer.qkv.shapes(), tokens, epilogue) });
        let gate_up =
            layers().map(|layer| GateUp { input, ..GateUp::new([layer.gate.shape(), layer.up.shape()], tokens) });
        let head = pass.has_logits().then(|| Matmul { input, ..Matmul::new(model.output().shape(), tokens) });
        let matmuls = layers().map(|layer| residual(&layer.attention_output));
        let matmuls = matmuls.chain(layers().map(|layer| residual(&layer.down))).chain(head);
        let (qkv, gate_up, matmuls) = (Vec::from_iter(qkv), Vec::from_iter(gate_up), Vec::from_iter(matmuls));
        let embed = (pass.job != Job::Finish).then(|| Embed { weights: model.embedding.shape(), tokens });
        let sample = pass.draws().then_some(Sample { tokens, vocabulary: config.vocabulary, sampling });

        let fused = || join(|| plan_all(device, &qkv, Qkv::plan), || plan_all(device, &gate_up, GateUp::plan));
        let plain = || join(|| plan_all(device, &matmuls, Matmul::plan), || AttentionPlans::new(model, pass, pages));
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

impl AttentionPlans {
    fn new(model: &Model, pass: Pass, pages: usize) -> Result<Self> {
        let (device, heads) = (&model.device, model.config.heads);
        if !pass.is_flash() {
            return Ok(Self::Decode(DecodeAttention::new(heads, pass.rows).plan(device)?));
        }
        let mut attention = Attention {
            // Packed queries end where the device is told that they do, which leaves the padding out.
            queries: Queries::Packed(pass.rows),
            keys: Keys::Paged { pages, page_tokens: PAGE_TOKENS, table_width: pass.table_width },
            kv_heads: heads.kv,
            window: Window::CAUSAL,
            ..Attention::new(Dtype::F16, 1, [0; 2], heads.query, heads.dim)
        };
        let ([queries, _, _, output, log_sum_exp], pool) =
            (attention.tensor_strides(), attention.extents()[1].head_major());
        attention.strides = Some(AttentionStrides { queries, keys: pool, values: pool, output, log_sum_exp });

        let cast = |from, to| Cast { elements: pass.rows * heads.widths()[0], from, to }.plan(device);
        let casts = || join(|| cast(Dtype::F32, Dtype::F16), || cast(Dtype::F16, Dtype::F32));
        let (attend, (narrow, widen)) = join(|| Plan::attention(device, attention), casts);
        Ok(Self::Flash { narrow: narrow?, attend: attend?, widen: widen? })
    }

    fn workspace_bytes(&self) -> usize {
        match self {
            Self::Decode(attend) => attend.workspace_bytes(),
            Self::Flash { attend, .. } => attend.workspace_bytes(),
        }
    }

    fn launches(&self) -> usize {
        match self {
            Self::Decode(attend) => attend.launches(),
            Self::Flash { narrow, attend, widen } => narrow.launches() + attend.launches() + widen.launches(),
        }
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
