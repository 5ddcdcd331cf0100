//! The forward pass, and the buffers that all of a session's passes share. Each pass uses the start of a buffer.

use flashweld::{AttendViews, Buffer, Device, Input, KvCache, QkvViews, Stream, Workspace};

use super::{
    Model,
    pass::{Job, Sizes},
    plans::Plans,
};
use crate::Result;

/// What the host tells a pass.
pub(super) struct Inputs {
    pub ids: Buffer<u32>,
    pub seeds: Buffer<u32>,
}

/// What a pass computes in.
pub(super) struct Scratch {
    pub room: Room,
    pub hidden: Buffer<f32>,
    /// The row of `hidden` that [`Job::Finish`] goes on with.
    pub last_hidden: Buffer<f32>,
    pub logits: Buffer<f32>,
    queries: Buffer<f32>,
    attended: Buffer<f32>,
    gated: Buffer<f32>,
    workspace: Workspace,
}

/// The size of a [`Scratch`].
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Room {
    rows: usize,
    logit_rows: usize,
    workspace_bytes: usize,
}

impl Inputs {
    pub fn new(device: &Device, sizes: Sizes) -> Result<Self> {
        let ids = Buffer::zeros(device, sizes.sequences.max(sizes.chunk_tokens))?;
        Ok(Self { ids, seeds: Buffer::zeros(device, sizes.sequences)? })
    }

    pub fn bytes(&self) -> usize {
        (self.ids.len() + self.seeds.len()) * size_of::<u32>()
    }
}

impl Room {
    /// Enough for these plans too.
    pub fn with(self, plans: &Plans) -> Self {
        Self {
            rows: self.rows.max(plans.pass.rows),
            logit_rows: self.logit_rows.max(if plans.pass.has_logits() { plans.pass.rows } else { 0 }),
            workspace_bytes: self.workspace_bytes.max(plans.workspace_bytes()),
        }
    }
}

impl Scratch {
    pub fn new(model: &Model, room: Room) -> Result<Self> {
        let (config, device) = (&model.config, &model.device);
        let query_elements = room.rows * config.heads.widths()[0];
        Ok(Self {
            room,
            hidden: Buffer::zeros(device, room.rows * config.hidden)?,
            last_hidden: Buffer::zeros(device, config.hidden)?,
            logits: Buffer::zeros(device, room.logit_rows * config.vocabulary)?,
            queries: Buffer::zeros(device, query_elements)?,
            attended: Buffer::zeros(device, query_elements)?,
            gated: Buffer::zeros(device, room.rows * config.feed_forward)?,
            workspace: Workspace::new(device, room.workspace_bytes)?,
        })
    }

    pub fn bytes(&self) -> usize {
        let buffers = [&self.hidden, &self.last_hidden, &self.logits, &self.queries, &self.attended, &self.gated];
        buffers.map(Buffer::len).iter().sum::<usize>() * size_of::<f32>() + self.room.workspace_bytes
    }
}

/// The model, from token ids to the next token ids, or as much of that as the pass's job needs.
pub(super) fn forward(
    stream: &Stream,
    model: &Model,
    plans: &Plans,
    inputs: &mut Inputs,
    scratch: &mut Scratch,
    cache: &mut KvCache,
) -> Result<()> {
    let (config, pass) = (&model.config, plans.pass);
    let Scratch { logits, queries, attended, gated, workspace, .. } = scratch;
    let hidden = if pass.job == Job::Finish { &mut scratch.last_hidden } else { &mut scratch.hidden };
    let rows = |width: usize| 0..pass.rows * width;
    let (hidden_rows, query_rows) = (|| rows(config.hidden), || rows(config.heads.widths()[0]));

    if let Some(embed) = &plans.embed {
        embed.run(stream, &model.embedding, inputs.ids.slice(rows(1))?, hidden.slice_mut(hidden_rows())?)?;
    }

    for (index, (number, layer)) in model.layers.iter().enumerate().skip(plans.first_layer).enumerate() {
        // Norm, Q, K and V, bias, RoPE, and the cache write.
        let input = Input::Normed { input: hidden.slice(hidden_rows())?, norm: layer.attention_norm.view() };
        let (bias, output) = (layer.qkv_bias.as_ref().map(Buffer::view), queries.slice_mut(query_rows())?);
        cache.write(stream, &plans.attention, number, |kv, positions| {
            let (frequencies, positions) = (Some(&model.frequencies), Some(positions));
            let views = QkvViews { bias, frequencies, positions, queries: output, kv };
            plans.qkv[index].run(stream, &layer.qkv, input, views, workspace)
        })?;
        if pass.job == Job::Fill && number + 1 == config.layers {
            break;
        }

        // Attention over each token's own sequence, up to its position.
        let (queries, output) = (queries.slice(query_rows())?, attended.slice_mut(query_rows())?);
        cache.attend(stream, &plans.attention, number, AttendViews { queries, sinks: None, output }, workspace)?;

        // The output projection, added to the residual stream.
        let (input, output) = (attended.slice(query_rows())?.into(), hidden.slice_mut(hidden_rows())?);
        plans.attention_output[index].run(stream, &layer.attention_output, input, output, workspace)?;

        // Norm, gate and up, and SwiGLU.
        let input = Input::Normed { input: hidden.slice(hidden_rows())?, norm: layer.feed_forward_norm.view() };
        let output = gated.slice_mut(rows(config.feed_forward))?;
        plans.gate_up[index].run(stream, [&layer.gate, &layer.up], input, output, workspace)?;

        // The down projection, added to the residual stream.
        let (input, output) = (gated.slice(rows(config.feed_forward))?.into(), hidden.slice_mut(hidden_rows())?);
        plans.down[index].run(stream, &layer.down, input, output, workspace)?;
    }

    if let Some(head) = &plans.head {
        let input = Input::Normed { input: hidden.slice(hidden_rows())?, norm: model.output_norm.view() };
        head.run(stream, model.output(), input, logits.slice_mut(rows(config.vocabulary))?, workspace)?;
    }
    // The draw leaves the next step's ids and positions on the device.
    if let Some(sample) = &plans.sample {
        let (logits, seeds) = (logits.slice(rows(config.vocabulary))?, inputs.seeds.slice(rows(1))?);
        let (positions, ids) = (cache.positions_mut(pass.step())?, inputs.ids.slice_mut(rows(1))?);
        sample.run(stream, logits, seeds, positions, ids, workspace)?;
    }
    Ok(())
}
