//! `flashweld bench fused`.

use anyhow::Context;
use flashweld::{
    Device, Gate, GateUp, Heads, InputForm, MatrixShape, Plan, Qkv, QkvEpilogue, QkvWeights, Rope, RopeCache,
    RopePairing, WeightType, Weights,
};
use flashweld_check::{
    Rig,
    data::{Activations, HostMatrix, Placement, QkvOperands},
};
use serde_json::json;

use super::{
    meter::{Meter, ProjectionOptions, Work, checked_stride, plan_all, require_size, rotated, time},
    unfused::UnfusedPlans,
};

const NORMED: InputForm = InputForm::Normed { epsilon: 1e-6 };
const POSITION: u32 = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// The weight types.
    #[arg(long = "type", value_delimiter = ',', default_value = "q4_0", value_name = "TYPE,…")]
    types: Vec<WeightType>,
    /// The width of the input.
    #[arg(long, default_value_t = 3584, value_name = "N")]
    hidden: usize,
    /// The query heads.
    #[arg(long, default_value_t = 28, value_name = "N")]
    heads: usize,
    /// The key and value heads.
    #[arg(long, default_value_t = 4, value_name = "N")]
    kv_heads: usize,
    /// The elements of a head.
    #[arg(long, default_value_t = 128, value_name = "N")]
    head_dim: usize,
    /// The rows of the gate matrix, and of the up matrix.
    #[arg(long, default_value_t = 18944, value_name = "N")]
    feed_forward: usize,
    #[command(flatten)]
    options: ProjectionOptions,
}

/// A fused op `F`, and the chain that ends in `L` and computes the same.
struct Plans<F, L> {
    fused: Plan<F>,
    unfused: Option<(UnfusedPlans, Plan<L>)>,
}

pub fn run(device: &Device, args: &Args) -> anyhow::Result<()> {
    let ProjectionOptions { ref tokens, kernel, no_baselines, json } = args.options;
    let (kernel, heads) = (kernel.into(), Heads { query: args.heads, kv: args.kv_heads, dim: args.head_dim });
    heads.validate("QKV")?;
    let rope = Some(Rope { pairing: RopePairing::Halves, rotary_dim: heads.dim });
    let epilogue = QkvEpilogue { heads, bias: true, rope, cache: true, sequence_tokens: 1 };
    let runs: Vec<_> = args.types.iter().flat_map(|&kind| tokens.iter().map(move |&tokens| (kind, tokens))).collect();
    let chain = |matrices: &[MatrixShape], tokens| UnfusedPlans::new(device, matrices, tokens, NORMED, kernel);

    let plan_qkv = |&(weight_type, tokens): &(WeightType, usize)| {
        let weights = heads.widths().map(|rows| MatrixShape::new(weight_type, rows, args.hidden));
        let fused = Qkv { weights, tokens, input: NORMED, epilogue, kernel }.plan(device)?;
        let unfused =
            || flashweld::Result::Ok((chain(&weights, tokens)?, RopeCache { tokens, epilogue }.plan(device)?));
        Ok(Plans { fused, unfused: (!no_baselines).then(unfused).transpose()? })
    };
    let plan_gate_up = |&(weight_type, tokens): &(WeightType, usize)| {
        let weights = [MatrixShape::new(weight_type, args.feed_forward, args.hidden); 2];
        let fused = GateUp { input: NORMED, kernel, ..GateUp::new(weights, tokens) }.plan(device)?;
        let gate = Gate { tokens, width: args.feed_forward, activation: fused.descriptor().activation };
        let unfused = || flashweld::Result::Ok((chain(&weights, tokens)?, gate.plan(device)?));
        Ok(Plans { fused, unfused: (!no_baselines).then(unfused).transpose()? })
    };
    let (qkv, gate_up) = rayon::join(|| plan_all(&runs, plan_qkv), || plan_all(&runs, plan_gate_up));
    let (qkv, gate_up) = (qkv?, gate_up?);
    qkv.iter().try_for_each(|plans| require_size(file_bytes(&plans.fused.descriptor().weights)))?;
    gate_up.iter().try_for_each(|plans| require_size(file_bytes(&plans.fused.descriptor().weights)))?;

    let (meter, mut rig) = (Meter::new(device, json)?, Rig::aligned(device, 0)?);
    for (qkv, gate_up) in qkv.chunks(tokens.len()).zip(gate_up.chunks(tokens.len())) {
        measure_qkv(&meter, &mut rig, qkv).context("QKV")?;
        measure_gate_up(&meter, &mut rig, gate_up).context("gate + up")?;
    }
    Ok(())
}

/// Times plans that differ only in their tokens.
fn measure_qkv(meter: &Meter, rig: &mut Rig, all_plans: &[Plans<Qkv, RopeCache>]) -> anyhow::Result<()> {
    let Qkv { weights: shapes, epilogue, .. } = *all_plans[0].fused.descriptor();
    let (device, matrices) = (rig.device().clone(), shapes.map(|shape| HostMatrix::random(shape, &mut rig.random)));
    let pack = |_| QkvWeights::new(&device, matrices.each_ref().map(HostMatrix::matrix), &epilogue);
    let copies = rotated(file_bytes(&shapes), pack)?;
    // The separate matmuls need the rows in their natural order.
    let natural = if all_plans[0].unfused.is_some() { separate_copies(&device, &matrices)? } else { Vec::new() };

    for Plans { fused: plan, unfused } in all_plans {
        let tokens = plan.descriptor().tokens;
        let work = work("qkv", &shapes, tokens, plan.explain());
        let input = Activations::random(NORMED, tokens, shapes[0].columns, &mut rig.random);
        let products = matrices.each_ref().map(|matrix| input.product(matrix, 1));
        let (input, placements) = (input.upload(rig)?, vec![Placement::At(POSITION); tokens]);

        let mut operands = QkvOperands::new(rig, epilogue, &placements, 0)?;
        let (stream, mut workspace) = (&rig.stream, rig.workspace(plan.workspace_bytes())?);
        let fused = time(stream, &copies, |weights| {
            plan.run(stream, weights, input.input(), operands.views(), &mut workspace)
        })?;
        operands.expect(rig, &products).context("fused")?;
        meter.report(&work, "fused", fused, None)?;

        let Some((chain, rope)) = unfused else { continue };
        let mut operands = QkvOperands::new(rig, epilogue, &placements, 0)?;
        let (stream, mut chain) = (&rig.stream, chain.with_buffers(rig)?);
        let seconds = time(stream, &natural, |weights| {
            chain.run(stream, weights, &input)?;
            rope.run(stream, [0, 1, 2].map(|index| chain.products[index].view()), operands.views())
        })?;
        operands.expect(rig, &products).context("unfused")?;
        meter.report(&work, "unfused", seconds, Some(fused))?;
    }
    Ok(())
}

/// Times plans that differ only in their tokens.
fn measure_gate_up(meter: &Meter, rig: &mut Rig, all_plans: &[Plans<GateUp, Gate>]) -> anyhow::Result<()> {
    let GateUp { weights: shapes, activation, .. } = *all_plans[0].fused.descriptor();
    let matrices = shapes.map(|shape| HostMatrix::random(shape, &mut rig.random));
    let copies = separate_copies(rig.device(), &matrices)?;

    for Plans { fused: plan, unfused } in all_plans {
        let tokens = plan.descriptor().tokens;
        let work = work("gate-up", &shapes, tokens, plan.explain());
        let input = Activations::random(NORMED, tokens, shapes[0].columns, &mut rig.random);
        let expected = input.gated(activation, matrices.each_ref(), checked_stride(shapes[0].rows));
        let (stream, input) = (&rig.stream, input.upload(rig)?);

        let (mut output, mut workspace) = (rig.output(expected.len())?, rig.workspace(plan.workspace_bytes())?);
        let fused = time(stream, &copies, |weights| {
            plan.run(stream, [&weights[0], &weights[1]], input.input(), output.view_mut(), &mut workspace)
        })?;
        rig.expect("fused", &output, &expected)?;
        meter.report(&work, "fused", fused, None)?;

        let Some((chain, gate)) = unfused else { continue };
        let (mut output, mut chain) = (rig.output(expected.len())?, chain.with_buffers(rig)?);
        let seconds = time(stream, &copies, |weights| {
            chain.run(stream, weights, &input)?;
            gate.run(stream, [0, 1].map(|index| chain.products[index].view()), output.view_mut())
        })?;
        rig.expect("unfused", &output, &expected)?;
        meter.report(&work, "unfused", seconds, Some(fused))?;
    }
    Ok(())
}

fn separate_copies(device: &Device, matrices: &[HostMatrix]) -> flashweld::Result<Vec<Vec<Weights>>> {
    let shapes: Vec<MatrixShape> = matrices.iter().map(HostMatrix::shape).collect();
    rotated(file_bytes(&shapes), |_| matrices.iter().map(|matrix| matrix.upload(device)).collect())
}

fn file_bytes(shapes: &[MatrixShape]) -> usize {
    shapes.iter().map(MatrixShape::file_bytes).sum()
}

fn work(op: &str, shapes: &[MatrixShape], tokens: usize, kernel: String) -> Work {
    let MatrixShape { weight_type, columns, .. } = shapes[0];
    let rows: usize = shapes.iter().map(|shape| shape.rows).sum();
    Work {
        label: format!("{op} {weight_type} {rows} × {columns}, n={tokens}"),
        fields: json!({
            "op": op, "type": weight_type.to_string(), "rows": rows, "columns": columns, "tokens": tokens,
            "kernel": kernel,
        }),
        bytes: file_bytes(shapes),
        operations: 2 * rows * columns * tokens,
    }
}
