//! Decode attention, fused or as a chain, with the plans that fill its cache.

use flashweld::{DecodeAttention, Device, KvCode, Plan, Recoding, Stream, Transform, Workspace};

use super::{DeviceCache, Recoder};
use crate::{Approx, Element, Failure, Guarded, Rig, approx::compare};

/// The most tokens, and heads of each, that a failure lists.
const LISTED: usize = 6;

/// The plans of one [`DecodeAttention`]. An `unfused` one lies between the transforms that it leaves to its caller.
pub struct Decoder {
    attention: Plan<DecodeAttention>,
    forward: Option<Plan<Transform>>,
    backward: Option<Plan<Transform>>,
    /// What encodes and what decodes a coded format.
    pub(crate) recoders: Option<[Recoder; 2]>,
}

/// What a [`Decoder`] reads and writes besides the cache.
pub struct DecodeOperands {
    queries: Guarded<f32>,
    transformed_queries: Guarded<f32>,
    transformed_output: Guarded<f32>,
    output: Guarded<f32>,
    workspace: Workspace,
}

impl Decoder {
    /// Compiles the kernels.
    pub fn plan(device: &Device, descriptor: DecodeAttention) -> flashweld::Result<Self> {
        let DecodeAttention { tokens, heads, options, .. } = descriptor;
        let attention = descriptor.plan(device)?;
        let transform = |code: KvCode, inverse| {
            let transform = Transform { rows: tokens * heads.query, dim: heads.dim, inverse };
            (options.unfused && code.is_coded()).then(|| transform.plan(device)).transpose()
        };
        let recoder = |recoding| Recoder::plan(device, heads, options.format, recoding);
        let recoders = options.format.is_coded().then(|| Ok([recoder(Recoding::Encode)?, recoder(Recoding::Decode)?]));
        Ok(Self {
            attention,
            forward: transform(options.format.keys, false)?,
            backward: transform(options.format.values, true)?,
            recoders: recoders.transpose()?,
        })
    }

    /// What was planned.
    pub fn descriptor(&self) -> &DecodeAttention {
        self.attention.descriptor()
    }

    /// The attention's plan.
    pub fn attention(&self) -> &Plan<DecodeAttention> {
        &self.attention
    }

    /// The kernel launches of one call.
    pub fn launches(&self) -> usize {
        self.attention.launches() + self.forward.iter().chain(&self.backward).map(Plan::launches).sum::<usize>()
    }

    /// The elements of the queries, and of the output.
    pub fn elements(&self) -> usize {
        self.descriptor().tokens * self.descriptor().heads.widths()[0]
    }

    /// Uploads queries, beside poisoned outputs and a dirty workspace.
    pub fn operands(&self, rig: &Rig, queries: &[f32]) -> Result<DecodeOperands, Failure> {
        Ok(DecodeOperands {
            queries: rig.upload(queries)?,
            transformed_queries: rig.output(queries.len())?,
            transformed_output: rig.output(queries.len())?,
            output: rig.output(queries.len())?,
            workspace: rig.workspace(self.attention.workspace_bytes())?,
        })
    }

    /// Enqueues one call.
    pub fn run(&self, stream: &Stream, cache: &DeviceCache, operands: &mut DecodeOperands) -> flashweld::Result<()> {
        let DecodeOperands { queries, transformed_queries, transformed_output, output, workspace } = operands;
        if let Some(forward) = &self.forward {
            forward.run(stream, queries.view(), transformed_queries.view_mut())?;
        }
        let queries = if self.forward.is_some() { transformed_queries } else { queries }.view();
        let Some(backward) = &self.backward else {
            return self.attention.run(stream, queries, cache.view(), output.view_mut(), workspace);
        };
        self.attention.run(stream, queries, cache.view(), transformed_output.view_mut(), workspace)?;
        backward.run(stream, transformed_output.view(), output.view_mut())
    }

    /// Checks an output. A failure lists the tokens and heads that are wrong, and shows the first of them.
    pub fn expect(&self, rig: &Rig, positions: &[u32], output: &[f32], expected: &[Approx]) -> Result<(), Failure> {
        let Err(overall) = rig.expect_values("output", output, expected) else { return Ok(()) };
        let DecodeAttention { heads, options, .. } = *self.descriptor();
        let fault = |token: usize, head: usize| {
            let start = (token * heads.query + head) * heads.dim;
            compare(&output[start..][..heads.dim], &expected[start..][..heads.dim]).err()
        };
        let describe = |(token, &position): (usize, &u32)| {
            let wrong: Vec<usize> = (0..heads.query).filter(|&head| fault(token, head).is_some()).collect();
            let (first, sequence) = (*wrong.first()?, token / options.sequence_tokens);
            let place = format!("token {token} (sequence {sequence}, position {})", position.cast_signed());
            let listed = &wrong[..wrong.len().min(LISTED)];
            Some((format!("{place}, {} heads from {listed:?}", wrong.len()), fault(token, first)?))
        };
        let wrong: Vec<(String, String)> = positions.iter().enumerate().filter_map(describe).collect();
        let Some((place, detail)) = wrong.first() else { return Err(overall) };
        let others: String = wrong.iter().take(LISTED).skip(1).map(|(place, _)| format!("; {place}")).collect();
        Err(Failure::Mismatch(format!("{} wrong tokens: {place}, whose first has: {detail}{others}", wrong.len())))
    }
}

impl DecodeOperands {
    /// Replaces the queries, and keeps the workspace as the last call left it.
    pub(crate) fn set_queries(&mut self, rig: &Rig, queries: &[f32]) -> Result<(), Failure> {
        Ok(rig.stream.write(self.queries.view_mut(), queries)?)
    }

    /// Returns the output, and poisons it again.
    pub fn take_output(&mut self, rig: &Rig) -> Result<Vec<f32>, Failure> {
        let output = rig.download("output", &self.output)?;
        for written in [&mut self.output, &mut self.transformed_output] {
            rig.stream.write(written.view_mut(), &vec![f32::POISON; output.len()])?;
        }
        Ok(output)
    }
}
