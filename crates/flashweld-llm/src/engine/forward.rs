//! The forward pass, and the buffers that all of a session's passes share. Each pass uses the start of a buffer.

use flashweld::{
    AttentionViews, Buffer, Device, Element, Input, KvOutput, PAGE_TOKENS, PagedKv, Pools, QkvViews, Stream, Workspace,
    f16,
};

use super::{
    Model,
    cache::Cache,
    pass::{DECODED_CHUNK_TOKENS, Job, Sizes},
    plans::{AttentionPlans, Plans},
};
use crate::Result;

/// What the host tells a pass.
pub(super) struct Inputs {
    pub ids: Buffer<u32>,
    pub positions: Buffer<u32>,
    pub seeds: Buffer<u32>,
    pub page_table: Buffer<u32>,
    /// For flash attention: zero and the chunk's tokens without padding.
    pub query_offsets: Buffer<u32>,
    /// For flash attention: the sequence's tokens, with the chunk's.
    pub key_length: Buffer<u32>,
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
    narrow_queries: Buffer<f16>,
    narrow_attended: Buffer<f16>,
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
        let (rows, table_rows) = (sizes.sequences.max(sizes.chunk_tokens), sizes.sequences.max(DECODED_CHUNK_TOKENS));
        Ok(Self {
            ids: Buffer::zeros(device, rows)?,
            positions: Buffer::zeros(device, rows)?,
            seeds: Buffer::zeros(device, sizes.sequences)?,
            page_table: Buffer::zeros(device, table_rows * sizes.context.div_ceil(PAGE_TOKENS))?,
            query_offsets: Buffer::zeros(device, 2)?,
            key_length: Buffer::zeros(device, 1)?,
        })
    }

    pub fn bytes(&self) -> usize {
        let Self { ids, positions, seeds, page_table, query_offsets, key_length } = self;
        [ids, positions, seeds, page_table, query_offsets, key_length].map(Buffer::len).iter().sum::<usize>()
            * size_of::<u32>()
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
            narrow_queries: Buffer::zeros(device, query_elements)?,
            narrow_attended: Buffer::zeros(device, query_elements)?,
            gated: Buffer::zeros(device, room.rows * config.feed_forward)?,
            workspace: Workspace::new(device, room.workspace_bytes)?,
        })
    }

    pub fn bytes(&self) -> usize {
        fn total<T: Element>(buffers: &[&Buffer<T>]) -> usize {
            buffers.iter().map(|buffer| buffer.len() * size_of::<T>()).sum()
        }
        total(&[&self.hidden, &self.last_hidden, &self.logits, &self.queries, &self.attended, &self.gated])
            + total(&[&self.narrow_queries, &self.narrow_attended])
            + self.room.workspace_bytes
    }
}

/// The model, from token ids to the next token ids, or as much of that as the pass's job needs.
pub(super) fn forward(
    stream: &Stream,
    model: &Model,
    plans: &Plans,
    inputs: &mut Inputs,
    scratch: &mut Scratch,
    cache: &mut Cache,
) -> Result<()> {
    let (config, pass) = (&model.config, plans.pass);
    let Scratch { logits, queries, attended, narrow_queries, narrow_attended, gated, workspace, .. } = scratch;
    let hidden = if pass.job == Job::Finish { &mut scratch.last_hidden } else { &mut scratch.hidden };
    let rows = |width: usize| 0..pass.rows * width;
    let (hidden_rows, query_rows) = (|| rows(config.hidden), || rows(config.heads.widths()[0]));
    let positions = inputs.positions.slice(rows(1))?;
    let page_table = inputs.page_table.slice(0..pass.table_rows() * pass.table_width)?;

    if let Some(embed) = &plans.embed {
        embed.run(stream, &model.embedding, inputs.ids.slice(rows(1))?, hidden.slice_mut(hidden_rows())?)?;
    }

    for (index, (layer, pools)) in model.layers.iter().zip(&mut cache.pools).skip(plans.first_layer).enumerate() {
        // Norm, Q, K and V, bias, RoPE, and the cache write.
        let input = Input::Normed { input: hidden.slice(hidden_rows())?, norm: layer.attention_norm.view() };
        let views = QkvViews {
            bias: layer.qkv_bias.as_ref().map(Buffer::view),
            frequencies: Some(&model.frequencies),
            positions: Some(positions),
            queries: queries.slice_mut(query_rows())?,
            kv: KvOutput::Cache {
                keys: pools.keys.view_mut().cast(),
                values: pools.values.view_mut().cast(),
                page_table,
            },
        };
        plans.qkv[index].run(stream, &layer.qkv, input, views, workspace)?;
        if pass.job == Job::Fill && index + 1 == config.layers {
            break;
        }

        // Attention over each token's own sequence, up to its position.
        let (keys, values) = (pools.keys.view(), pools.values.view());
        let (input, output) = (queries.slice(query_rows())?, attended.slice_mut(query_rows())?);
        match &plans.attention {
            AttentionPlans::Decode(attend) => {
                let exact = Pools { keys: keys.cast(), values: values.cast(), page_table };
                attend.run(stream, input, PagedKv { exact, coded: None, positions, sinks: None }, output, workspace)?;
            }
            AttentionPlans::Flash { narrow, attend, widen } => {
                narrow.run(stream, input, narrow_queries.slice_mut(query_rows())?)?;
                let views = AttentionViews {
                    query_offsets: Some(inputs.query_offsets.view()),
                    key_lengths: Some(inputs.key_length.view()),
                    page_table: Some(page_table),
                    ..AttentionViews::new([narrow_queries.view(), keys, values], narrow_attended.view_mut())
                };
                attend.run(stream, views, workspace)?;
                widen.run(stream, narrow_attended.slice(query_rows())?, output)?;
            }
        }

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
        let (positions, ids) = (inputs.positions.slice_mut(rows(1))?, inputs.ids.slice_mut(rows(1))?);
        sample.run(stream, logits, seeds, positions, ids, workspace)?;
    }
    Ok(())
}
