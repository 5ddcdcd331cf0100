//! The operands of one layer's projection, on which any kernel is timed and checked at any number of tokens.

use std::collections::{BTreeSet, HashMap};

use anyhow::Context;
use flashweld::{
    Buffer, Device, Epilogue, Projection, QkvWeights, Rope, RopePairing, Rounding, Stream, Weights, Workspace,
};
use flashweld_check::{
    Approx, Element, Rig,
    data::{Activations, DeviceActivations, HostMatrix},
    reference,
};

use super::{
    meter::{Pace, rotated, time},
    planned::{Planned, Plans, file_bytes},
    prompt::Prompt,
    unfused::Unfused,
};

/// About this many rows of each matrix are compared with the reference.
const CHECKED_ROWS: usize = 128;

pub struct Workload {
    rig: Rig,
    operands: Operands,
    sample: Sample,
}

struct Operands {
    /// Copies of the matrices, and of QKV's as the fused op takes them. Each is made when it is first needed.
    separate: Vec<Vec<Weights>>,
    joined: Vec<QkvWeights>,
    input: DeviceActivations,
    output: Buffer<f32>,
    prompt: Option<Prompt>,
    workspace: (usize, Workspace),
}

/// The reference, on some tokens and rows.
struct Sample {
    /// Each matrix, with its rows that are checked.
    matrices: Vec<(HostMatrix, Vec<usize>)>,
    tokens: Vec<usize>,
    input: Activations,
    /// By matrix, rounding, and whether the quantize op came first.
    products: HashMap<(usize, Rounding, bool), Vec<Approx>>,
}

impl Workload {
    /// Random operands for a valid projection, at each of `token_counts`.
    pub fn new(device: &Device, layer: &Projection, token_counts: &[usize]) -> anyhow::Result<Self> {
        let (mut rig, most) = (Rig::aligned(device, 0)?, token_counts.iter().copied().fold(1, usize::max));
        let input = Activations::random(layer.input, most, layer.columns(), &mut rig.random);
        let (prompt, rope) = match layer.epilogue {
            Epilogue::Qkv(qkv) => (Some(Prompt::new(&mut rig, qkv, most)?), qkv.rope.map(|rope| (rope, qkv.heads.dim))),
            _ => (None, None),
        };
        let operands = Operands {
            separate: Vec::new(),
            joined: Vec::new(),
            input: input.upload(&rig)?,
            output: Buffer::zeros(device, most * layer.matrices[0].rows)?,
            prompt,
            workspace: (0, rig.workspace(0)?),
        };
        let matrix = |&shape| (HostMatrix::random(shape, &mut rig.random), checked_rows(shape.rows, rope));
        let matrices = layer.matrices.iter().map(matrix).collect();
        let tokens =
            Vec::from_iter(token_counts.iter().flat_map(|&count| checked_tokens(count)).collect::<BTreeSet<_>>());
        let sample = Sample { matrices, input: input.select(&tokens), tokens, products: HashMap::new() };
        Ok(Self { rig, operands, sample })
    }

    /// The seconds of one call, if its result agrees with the reference.
    pub fn measure(&mut self, planned: &Planned, pace: Pace) -> anyhow::Result<f64> {
        self.prepare(planned)?;
        let Self { rig, operands, sample } = self;
        let Projection { tokens, epilogue, .. } = planned.projection;
        let mut chain = match &planned.plans {
            Plans::Unfused(plans) => Some(plans.with_buffers(rig.device())?),
            _ => None,
        };
        let copies =
            if matches!(planned.plans, Plans::Qkv(_)) { operands.joined.len() } else { operands.separate.len() };
        let copies: Vec<usize> = (0..copies).collect();
        let seconds = time(&rig.stream, pace, &copies, |&copy| operands.run(&rig.stream, planned, &mut chain, copy))?;

        let rows = planned.projection.matrices[0].rows;
        let before = if epilogue == Epilogue::Add { rig.random.bells(rows) } else { vec![f32::POISON; rows] };
        for token in checked_tokens(tokens) {
            rig.stream.write(operands.output.slice_mut(token * rows..(token + 1) * rows)?, &before)?;
            operands.prompt.iter_mut().try_for_each(|prompt| prompt.poison(&rig.stream, token))?;
        }
        operands.run(&rig.stream, planned, &mut chain, copies.len() - 1)?;
        for token in checked_tokens(tokens) {
            let mut products = sample.products(planned, token);
            let context = || format!("token {token}");
            if let Some(prompt) = &operands.prompt {
                prompt.finish_and_check(rig, token, &mut products).with_context(context)?;
            }
            let finish = |row: usize| match epilogue {
                Epilogue::Store | Epilogue::Qkv(_) => products[0][row],
                Epilogue::Add => products[0][row] + Approx::exact(before[row]),
                Epilogue::Gate(activation) => reference::gate(activation, products[0][row], products[1][row]),
            };
            let or_finite = |expected| if expected == Approx::ANY { Approx::FINITE } else { expected };
            let expected: Vec<Approx> = (0..rows).map(finish).map(or_finite).collect();
            let output = rig.stream.to_vec(operands.output.slice(token * rows..(token + 1) * rows)?)?;
            rig.expect_values("output", &output, &expected).with_context(context)?;
        }
        Ok(seconds)
    }

    /// Makes the weights and the workspace that a plan needs, unless an earlier one did.
    fn prepare(&mut self, planned: &Planned) -> anyhow::Result<()> {
        let Self { rig, operands, sample } = self;
        let (device, stream, bytes) = (rig.device(), &rig.stream, file_bytes(&planned.projection));
        match &planned.plans {
            Plans::Qkv(plan) if operands.joined.is_empty() => {
                let matrices = [0, 1, 2].map(|index| sample.matrices[index].0.matrix());
                let packed = QkvWeights::new(device, matrices, &plan.descriptor().epilogue)?;
                operands.joined = rotated(bytes, |_| packed.duplicate(stream))?;
                stream.synchronize()?;
            }
            Plans::Matmul(_) | Plans::GateUp(_) | Plans::Unfused(_) if operands.separate.is_empty() => {
                let packed = sample.matrices.iter().map(|(matrix, _)| matrix.upload(device));
                let packed = packed.collect::<Result<Vec<_>, _>>()?;
                operands.separate = rotated(bytes, |_| packed.iter().map(|one| one.duplicate(stream)).collect())?;
                stream.synchronize()?;
            }
            _ => {}
        }
        if planned.workspace_bytes > operands.workspace.0 {
            let bytes = planned.workspace_bytes.next_power_of_two();
            operands.workspace = (bytes, Workspace::new(device, bytes)?);
        }
        Ok(())
    }
}

impl Operands {
    fn run(
        &mut self,
        stream: &Stream,
        planned: &Planned,
        chain: &mut Option<Unfused<'_>>,
        copy: usize,
    ) -> flashweld::Result<()> {
        let Self { separate, joined, input, output, prompt, workspace: (_, workspace) } = self;
        let Projection { tokens, ref matrices, .. } = planned.projection;
        let (input, output) = (input.first(tokens)?, output.slice_mut(0..tokens * matrices[0].rows)?);
        match &planned.plans {
            Plans::Matmul(plan) => plan.run(stream, &separate[copy][0], input, output, workspace),
            Plans::GateUp(plan) => plan.run(stream, [&separate[copy][0], &separate[copy][1]], input, output, workspace),
            Plans::Qkv(plan) => {
                let views = prompt.as_mut().expect("QKV has a prompt").views(tokens, output)?;
                plan.run(stream, &joined[copy], input, views, workspace)
            }
            Plans::Unfused(_) => {
                let chain = chain.as_mut().expect("a chain has its buffers");
                chain.run(stream, &separate[copy], input, (output, prompt.as_mut()), workspace)
            }
        }
    }
}

impl Sample {
    /// A checked token's product with each matrix. Rows that are not checked are [`Approx::ANY`].
    fn products(&mut self, planned: &Planned, token: usize) -> Vec<Vec<Approx>> {
        let place = self.tokens.binary_search(&token).expect("the workload was made for this many tokens");
        let prequantized = matches!(&planned.plans, Plans::Unfused(chain) if chain.quantize.is_some());
        let product = |(index, (matrix, rows)): (usize, &(HostMatrix, Vec<usize>))| {
            let rounding = planned.roundings[index];
            let sampled = self.products.entry((index, rounding, prequantized)).or_insert_with(|| {
                let quantized = prequantized.then(|| self.input.prequantized());
                quantized.as_ref().unwrap_or(&self.input).sampled_product(matrix, rounding, rows)
            });
            let mut product = vec![Approx::ANY; matrix.shape().rows];
            rows.iter().zip(&sampled[place * rows.len()..]).for_each(|(&row, &value)| product[row] = value);
            product
        };
        self.matrices.iter().enumerate().map(product).collect()
    }
}

fn checked_tokens(count: usize) -> BTreeSet<usize> {
    [0, count / 3, 2 * count / 3, count - 1].into()
}

/// Rows at an odd stride, which meets every row of a tile, with those that RoPE mixes them with in heads of `dim`.
fn checked_rows(rows: usize, rope: Option<(Rope, usize)>) -> Vec<usize> {
    let partner = |row: usize| match rope {
        Some((Rope { pairing: RopePairing::Adjacent, .. }, _)) => row ^ 1,
        Some((Rope { rotary_dim, .. }, dim)) if row % dim < rotary_dim => {
            row - row % dim + (row % dim + rotary_dim / 2) % rotary_dim
        }
        _ => row,
    };
    let strided = (0..rows).step_by((rows / CHECKED_ROWS) | 1).chain([rows - 1]);
    Vec::from_iter(strided.flat_map(|row| [row, partner(row)]).collect::<BTreeSet<_>>())
}
