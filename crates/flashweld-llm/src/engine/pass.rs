//! The forward pass over a fixed number of tokens, with its buffers and its captured graph.

use flashweld::{Buffer, Graph, Input, KvOutput, NO_POSITION, PagedKv, QkvViews, Stream, Workspace};

use super::{Model, cache::Cache, plans::Plans};
use crate::Result;

pub(super) struct Pass {
    /// Captured on first use, and again after the cache's pools have moved.
    pub graph: Option<Graph>,
    pub plans: Plans,
    pub ids: Buffer<u32>,
    pub logits: Buffer<f32>,
    positions: Buffer<u32>,
    seeds: Buffer<u32>,
    page_table: PageTable,
    hidden: Buffer<f32>,
    queries: Buffer<f32>,
    attended: Buffer<f32>,
    gated: Buffer<f32>,
    workspace: Workspace,
}

/// A row of page numbers for each token, long enough for the whole context.
struct PageTable {
    on_device: Buffer<u32>,
    on_host: Vec<u32>,
    /// The sequence that each row shows, and how many pages that had when the row was written.
    rows: Vec<(usize, usize)>,
}

impl Pass {
    pub fn new(model: &Model, cache: &Cache, plans: Plans) -> Result<Self> {
        let (config, device, tokens) = (&model.config, &model.device, plans.embed.descriptor().tokens);
        let floats = |width: usize| Buffer::zeros(device, tokens * width);
        let (table_len, query_width) = (tokens * cache.pages_per_sequence(), config.heads.widths()[0]);
        Ok(Self {
            graph: None,
            ids: Buffer::zeros(device, tokens)?,
            logits: floats(if plans.head.is_some() { config.vocabulary } else { 0 })?,
            positions: Buffer::zeros(device, tokens)?,
            seeds: Buffer::from_slice(device, &Vec::from_iter(0..tokens as u32))?,
            page_table: PageTable {
                on_device: Buffer::zeros(device, table_len)?,
                on_host: vec![0; table_len],
                rows: vec![(0, 0); tokens],
            },
            hidden: floats(config.hidden)?,
            queries: floats(query_width)?,
            attended: floats(query_width)?,
            gated: floats(config.feed_forward)?,
            workspace: Workspace::new(device, plans.workspace_bytes())?,
            plans,
        })
    }

    /// The model, from token ids to the next token ids.
    fn forward(&mut self, stream: &Stream, model: &Model, cache: &mut Cache) -> Result<()> {
        let Self { plans, ids, logits, positions, seeds, hidden, queries, attended, gated, workspace, .. } = self;
        let page_table = self.page_table.on_device.view();

        plans.embed.run(stream, &model.embedding, ids.view(), hidden.view_mut())?;

        for (index, (layer, pools)) in model.layers.iter().zip(&mut cache.pools).enumerate() {
            // Norm, Q, K and V, bias, RoPE, and the cache write.
            let input = Input::Normed { input: hidden.view(), norm: layer.attention_norm.view() };
            let views = QkvViews {
                bias: layer.qkv_bias.as_ref().map(Buffer::view),
                frequencies: Some(&model.frequencies),
                positions: Some(positions.view()),
                queries: queries.view_mut(),
                kv: KvOutput::Cache { keys: pools.keys.view_mut(), values: pools.values.view_mut(), page_table },
            };
            plans.qkv[index].run(stream, &layer.qkv, input, views, workspace)?;

            // Attention over each token's own sequence, up to its position.
            let (keys, values) = (pools.keys.view(), pools.values.view());
            let cached = PagedKv { keys, values, page_table, positions: positions.view() };
            plans.attention.run(stream, queries.view(), cached, attended.view_mut(), workspace)?;

            // The output projection, added to the residual stream.
            let (weights, input) = (&layer.attention_output, attended.view().into());
            plans.attention_output[index].run(stream, weights, input, hidden.view_mut(), workspace)?;

            // Norm, gate and up, and SwiGLU.
            let input = Input::Normed { input: hidden.view(), norm: layer.feed_forward_norm.view() };
            plans.gate_up[index].run(stream, [&layer.gate, &layer.up], input, gated.view_mut(), workspace)?;

            // The down projection, added to the residual stream.
            plans.down[index].run(stream, &layer.down, gated.view().into(), hidden.view_mut(), workspace)?;
        }

        if let Some(head) = &plans.head {
            let input = Input::Normed { input: hidden.view(), norm: model.output_norm.view() };
            head.run(stream, model.output(), input, logits.view_mut(), workspace)?;
        }
        // The draw leaves the next step's ids and positions on the device.
        if let Some(sample) = &plans.sample {
            sample.run(stream, logits.view(), seeds.view(), positions.view_mut(), ids.view_mut(), workspace)?;
        }
        Ok(())
    }

    pub fn tokens(&self) -> usize {
        self.ids.len()
    }

    /// Uploads ids with their positions. Rows that are left over take no part.
    pub fn set_input(&mut self, stream: &Stream, input: impl Iterator<Item = (u32, usize)>) -> Result<()> {
        let padded = input.map(|(id, position)| (id, position as u32)).chain(std::iter::repeat((0, NO_POSITION)));
        let (ids, positions): (Vec<u32>, Vec<u32>) = padded.take(self.tokens()).unzip();
        stream.write(self.ids.view_mut(), &ids)?;
        Ok(stream.write(self.positions.view_mut(), &positions)?)
    }

    pub fn capture(&mut self, stream: &Stream, model: &Model, cache: &mut Cache) -> Result<&Graph> {
        let graph = match self.graph.take() {
            Some(graph) => graph,
            None => stream.capture(|| self.forward(stream, model, cache))?,
        };
        Ok(self.graph.insert(graph))
    }

    /// Enqueues the pass, with the token in row `row` belonging to sequence `sequence_of(row)`.
    pub fn launch(
        &mut self,
        stream: &Stream,
        model: &Model,
        cache: &mut Cache,
        sequence_of: impl Fn(usize) -> usize,
    ) -> Result<()> {
        self.page_table.update(stream, cache, sequence_of)?;
        Ok(stream.replay(self.capture(stream, model, cache)?)?)
    }
}

impl PageTable {
    /// Uploads the table, unless it is already right.
    fn update(&mut self, stream: &Stream, cache: &Cache, sequence_of: impl Fn(usize) -> usize) -> Result<()> {
        let mut changed = false;
        for (row, entries) in self.on_host.chunks_exact_mut(cache.pages_per_sequence()).enumerate() {
            let sequence = sequence_of(row);
            let pages = &cache.sequences[sequence].pages;
            if self.rows[row] != (sequence, pages.len()) {
                entries[..pages.len()].copy_from_slice(pages);
                (self.rows[row], changed) = ((sequence, pages.len()), true);
            }
        }
        if changed {
            stream.write(self.on_device.view_mut(), &self.on_host)?;
        }
        Ok(())
    }
}
