use flashweld::{
    DecodeAttention, Device, Embed, GateUp, Input, KvOutput, Matmul, MatrixShape, PAGE_TOKENS, PagedKv, Plan, Pools,
    Qkv, QkvViews, QkvWeights, Readback, RopeFrequencies, RopePairing, Sample, Sampling, WeightType::*, f16,
};

use super::{NORMED, decode::SMALL, qkv, same_bits};
use crate::{
    Approx, Case, Failure, Rig,
    data::{Decoder, HostCache, HostMatrix, Random, Row},
};

const HIDDEN: usize = 512;
const FEED_FORWARD: usize = 1024;
const VOCABULARY: usize = 500;
/// Enough to cross into a second page.
const STEPS: usize = 70;
const REPLAYED_DECODES: usize = 3;

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("graph: replays of a decode step give the same bits", Step::plan, check_replays),
        Case::new(
            "graph: a replay reads what the buffers hold then",
            |device| Decoder::plan(device, SMALL),
            check_capture,
        ),
    ]
}

fn check_capture(rig: &mut Rig, decoder: &Decoder) -> Result<(), Failure> {
    let (len, ones) = (decoder.elements(), |_: &mut Random, _: Row, elements: &mut [f32]| elements.fill(1.0));
    let (mut cache, _) = HostCache::new(&SMALL, &[1, 70, 200], &mut rig.random, ones).upload(rig, decoder, 0)?;
    let (queries, mut output) = (rig.upload(&vec![0.25; len])?, rig.upload(&vec![-1.0; len])?);
    let (plan, stream) = (decoder.attention(), &rig.stream);
    let mut workspace = rig.workspace(plan.workspace_bytes())?;
    let graph = stream.capture(|| plan.run(stream, queries.view(), cache.view(), output.view_mut(), &mut workspace))?;
    rig.expect("output after the capture", &output, &vec![Approx::exact(-1.0); len])?;

    let values = &mut cache.exact.pools.0[1];
    let twos = vec![f16::from_f32(2.0).to_bits(); values.view().len()];
    stream.write(values.view_mut(), &twos)?;
    // The graph keeps its operands alive.
    drop((queries, cache, workspace));
    stream.replay(&graph)?;
    rig.expect("output after the replay", &output, &vec![Approx::relative(2.0, 1e-5); len])
}

/// A one-layer model, in which each launch reads what the one before it wrote and each step feeds the next.
struct Step {
    embed: Plan<Embed>,
    qkv: Plan<Qkv>,
    attention: Plan<DecodeAttention>,
    output: Plan<Matmul>,
    gate_up: Plan<GateUp>,
    down: Plan<Matmul>,
    logits: Plan<Matmul>,
    sample: Plan<Sample>,
}

impl Step {
    fn plan(device: &Device) -> flashweld::Result<Self> {
        let epilogue = qkv::epilogue([8, 2, 64], Some((RopePairing::Halves, 64)), false, true);
        let table = MatrixShape::new(Q6_K, VOCABULARY, HIDDEN);
        let residual = |columns| Matmul { residual: true, ..Matmul::new(MatrixShape::new(Q4_0, HIDDEN, columns), 1) };
        let qkv = Qkv::new(qkv::shapes([Q4_0; 3], HIDDEN, epilogue.heads), 1, epilogue);
        let gate_up = GateUp::new([MatrixShape::new(Q4_K, FEED_FORWARD, HIDDEN); 2], 1);
        let sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };
        Ok(Self {
            embed: Embed { weights: table, tokens: 1 }.plan(device)?,
            qkv: Qkv { input: NORMED, ..qkv }.plan(device)?,
            attention: DecodeAttention::new(epilogue.heads, 1).plan(device)?,
            output: residual(HIDDEN).plan(device)?,
            gate_up: GateUp { input: NORMED, ..gate_up }.plan(device)?,
            down: residual(FEED_FORWARD).plan(device)?,
            logits: Matmul { input: NORMED, ..Matmul::new(table, 1) }.plan(device)?,
            sample: Sample { tokens: 1, vocabulary: VOCABULARY, sampling }.plan(device)?,
        })
    }

    fn workspace_bytes(&self) -> usize {
        let matmuls = [&self.output, &self.down, &self.logits].map(Plan::workspace_bytes);
        let fused = [self.qkv.workspace_bytes(), self.gate_up.workspace_bytes()];
        matmuls
            .into_iter()
            .chain(fused)
            .fold(self.attention.workspace_bytes(), usize::max)
            .max(self.sample.workspace_bytes())
    }
}

/// What is left after the last step.
struct Decoded {
    id: u32,
    logits: Vec<f32>,
    keys: Vec<f16>,
}

/// Decodes once while waiting after every launch, where nothing can race, and then by replaying without a wait.
fn check_replays(rig: &mut Rig, step: &Step) -> Result<(), Failure> {
    let Qkv { weights: qkv_shapes, epilogue, .. } = *step.qkv.descriptor();
    let device = rig.device().clone();
    let qkv = qkv_shapes.map(|shape| HostMatrix::random(shape, &mut rig.random));
    let qkv = QkvWeights::new(&device, qkv.each_ref().map(HostMatrix::matrix), &epilogue)?;
    let mut weights = |shape| HostMatrix::random(shape, &mut rig.random).upload(&device);
    let [table, output, down] = [&step.logits, &step.output, &step.down].map(|plan| weights(plan.descriptor().weights));
    let [gate, up] = step.gate_up.descriptor().weights.map(weights);
    let (table, output, down, gate, up) = (table?, output?, down?, gate?, up?);
    let norm: Vec<f32> = (0..HIDDEN).map(|_| rig.random.factor()).collect();

    let (rig, stream) = (&*rig, &rig.stream);
    let frequencies = epilogue.rope.map(|rope| RopeFrequencies::new(&device, &rope.frequencies(1e4))).transpose()?;
    let (norm, page_table, seed) = (rig.upload(&norm)?, rig.upload(&[1u32, 0])?, rig.upload(&[0u32])?);
    let pool_len = STEPS.div_ceil(PAGE_TOKENS) * epilogue.heads.page_elements();
    let mut workspace = rig.workspace(step.workspace_bytes())?;

    let mut decode = |replayed: bool| -> Result<Decoded, Failure> {
        let (mut id, mut position) = (rig.upload(&[3u32])?, rig.upload(&[0u32])?);
        let [mut hidden, mut queries, mut attended] = [rig.output(HIDDEN)?, rig.output(HIDDEN)?, rig.output(HIDDEN)?];
        let (mut gated, mut logits) = (rig.output(FEED_FORWARD)?, rig.output(VOCABULARY)?);
        let (mut keys, mut values) = (rig.output::<f16>(pool_len)?, rig.output::<f16>(pool_len)?);
        let launched = |launch: flashweld::Result<()>| if replayed { launch } else { launch.and(stream.synchronize()) };
        let mut run_step = || {
            let workspace = &mut workspace;
            launched(step.embed.run(stream, &table, id.view(), hidden.view_mut()))?;
            let views = QkvViews {
                bias: None,
                frequencies: frequencies.as_ref(),
                positions: Some(position.view()),
                queries: queries.view_mut(),
                kv: KvOutput::Cache {
                    keys: keys.view_mut().cast(),
                    values: values.view_mut().cast(),
                    page_table: page_table.view(),
                },
            };
            let normed = Input::Normed { input: hidden.view(), norm: norm.view() };
            launched(step.qkv.run(stream, &qkv, normed, views, workspace))?;
            let (page_table, positions) = (page_table.view(), position.view());
            let exact = Pools { keys: keys.view().cast(), values: values.view().cast(), page_table };
            let cache = PagedKv { exact, coded: None, positions, sinks: None };
            launched(step.attention.run(stream, queries.view(), cache, attended.view_mut(), workspace))?;
            launched(step.output.run(stream, &output, attended.view().into(), hidden.view_mut(), workspace))?;
            let normed = Input::Normed { input: hidden.view(), norm: norm.view() };
            launched(step.gate_up.run(stream, [&gate, &up], normed, gated.view_mut(), workspace))?;
            launched(step.down.run(stream, &down, gated.view().into(), hidden.view_mut(), workspace))?;
            let normed = Input::Normed { input: hidden.view(), norm: norm.view() };
            launched(step.logits.run(stream, &table, normed, logits.view_mut(), workspace))?;
            launched(step.sample.run(stream, logits.view(), seed.view(), position.view_mut(), id.view_mut(), workspace))
        };
        if replayed {
            let graph = stream.capture(run_step)?;
            (0..STEPS).try_for_each(|_| stream.replay(&graph))?;
        } else {
            (0..STEPS).try_for_each(|_| run_step())?;
        }
        let mut last_id = Readback::new(&device, 1)?;
        last_id.request(stream, id.view())?;
        let id = last_id.collect()?[0];
        rig.expect("position", &position, &[Approx::exact(STEPS as u32)])?;
        Ok(Decoded { id, logits: rig.download("logits", &logits)?, keys: rig.download("keys", &keys)? })
    };

    let Decoded { id, logits, keys } = decode(false)?;
    if id as usize >= VOCABULARY || !logits.iter().all(|logit| logit.is_finite()) {
        return Err(Failure::Mismatch(format!("the last step drew {id} from logits such as {:?}", &logits[..4])));
    }
    for _ in 0..REPLAYED_DECODES {
        let replayed = decode(true)?;
        same_bits("replayed keys", &replayed.keys, &keys)?;
        same_bits("replayed logits", &replayed.logits, &logits)?;
        same_bits("replayed token", &[replayed.id], &[id])?;
    }
    Ok(())
}
