//! What each layer does in a step: it writes its keys and values, and attends. Both can be captured in a graph.

use flashweld_core::require;

use super::{
    CachePlan, KvCache, Layer, OP,
    memory::{PoolPair, Scratch},
    plan::{AttentionPlan, GroupPlan},
    tables::{Table, Tables},
};
use crate::{
    Attention, AttentionExtras, AttentionViews, Buffer, Cast, Dtype, Element, Error, Heads, KvOutput, PagedKv, Plan,
    Pools, QkvEpilogue, QkvViews, Recode, Result, RopeCache, Stream, View, ViewMut, Workspace, bf16, f16,
};

/// What [`KvCache::attend`] reads and writes. Queries and outputs are indexed by row, head and dimension.
pub struct AttendViews<'a> {
    /// The queries.
    pub queries: View<'a, f32>,
    /// Each head's sink, exactly if the step asks for them.
    pub sinks: Option<View<'a, f32>>,
    /// Gets the result.
    pub output: ViewMut<'a, f32>,
}

/// One layer of a cache, in one shape of step.
struct LayerStep<'a> {
    stream: &'a Stream,
    plan: &'a GroupPlan,
    tables: &'a Tables,
    positions: View<'a, u32>,
}

impl KvCache {
    /// Writes a layer's keys and values of the step, each indexed by row, KV head and dimension. The first call with
    /// a shape compiles a kernel.
    pub fn append(
        &mut self,
        stream: &Stream,
        plan: &CachePlan,
        layer: usize,
        [keys, values]: [View<'_, f32>; 2],
    ) -> Result<()> {
        // The op needs queries, and the keys stand in for them.
        let heads = Heads { query: self.config.heads.kv, ..self.config.heads };
        let (tokens, epilogue) = (plan.step.rows(), QkvEpilogue { heads, ..plan.epilogue() });
        let elements = tokens * heads.widths()[1];
        for (name, len) in [("keys", keys.len()), ("values", values.len())] {
            require!(OP, len == elements, "`{name}` has {len} elements, but the step needs {elements}");
        }
        let store = RopeCache::new(tokens, epilogue).plan(&self.device)?;
        self.write_with(stream, plan, layer, |kv, positions, spare| {
            let queries = spare.view_mut().cast().slice(0..elements)?;
            let views = QkvViews { bias: None, frequencies: None, positions: Some(positions), queries, kv };
            store.run(stream, [keys, keys, values], None, views)
        })
    }

    /// Has `project` write a layer's keys and values of the step. It gets the output and the positions for a
    /// [`crate::Qkv`] that has [`CachePlan::epilogue`].
    pub fn write(
        &mut self,
        stream: &Stream,
        plan: &CachePlan,
        layer: usize,
        project: impl FnOnce(KvOutput<'_>, View<'_, u32>) -> Result<()>,
    ) -> Result<()> {
        self.write_with(stream, plan, layer, |kv, positions, _| project(kv, positions))
    }

    /// Attends from each token of the step to its sequence's keys up to its own, once the layer has been written. In
    /// a prompt chunk of a coded cache, a layer is written once, and must attend before the next is.
    pub fn attend(
        &mut self,
        stream: &Stream,
        plan: &CachePlan,
        layer: usize,
        views: AttendViews<'_>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        require!(
            OP,
            !plan.route.is_staged() || self.staged_layer == Some(layer),
            "in a prompt chunk of a coded cache, layer {layer} must attend right after it is written"
        );
        let (step, Layer { exact, coded, .. }, Scratch { staging, converted }) = self.enter(stream, plan, layer)?;
        if let Some(coded) = coded {
            step.recode(&step.plan.expand, Table::Expanded, coded, staging)?;
        }
        let exact = if plan.route.is_staged() { staging } else { exact };
        match &step.plan.attention {
            AttentionPlan::Flash { narrow, attend, widen } => {
                let is_f16 = attend.descriptor().dtype == Dtype::F16;
                let flash = if is_f16 { LayerStep::flash::<f16> } else { LayerStep::flash::<bf16> };
                flash(&step, (narrow, attend, widen), exact, converted, views, workspace)
            }
            AttentionPlan::Decode { rotate, attend, restore } => {
                let cache = PagedKv {
                    exact: step.pools(exact, Table::Exact)?,
                    coded: coded.as_ref().map(|coded| step.pools(coded, Table::Coded)).transpose()?,
                    positions: step.positions,
                    sinks: views.sinks,
                };
                let rows = 0..plan.step.rows() * plan.config.heads.widths()[0];
                let [rotated, attended] = converted;
                let mut queries = views.queries;
                if let Some(rotate) = rotate {
                    rotate.run(stream, queries, rotated.view_mut().cast().slice(rows.clone())?)?;
                    queries = rotated.view().cast().slice(rows.clone())?;
                }
                let Some(restore) = restore else { return attend.run(stream, queries, cache, views.output, workspace) };
                let mut attended = attended.view_mut().cast().slice(rows)?;
                attend.run(stream, queries, cache, attended.reborrow(), workspace)?;
                restore.run(stream, attended.as_view(), views.output)
            }
        }
    }

    fn write_with(
        &mut self,
        stream: &Stream,
        plan: &CachePlan,
        layer: usize,
        project: impl FnOnce(KvOutput<'_>, View<'_, u32>, &mut Buffer<u8>) -> Result<()>,
    ) -> Result<()> {
        let (step, Layer { exact, coded, is_written, .. }, Scratch { staging, converted }) =
            self.enter(stream, plan, layer)?;
        // The first write may reuse the page that the chunk's earlier tokens are loaded from.
        require!(
            OP,
            !(plan.route.is_staged() && *is_written) || stream.is_capturing(),
            "in a prompt chunk of a coded cache, layer {layer} can be written only once"
        );
        step.recode(&step.plan.load, Table::Loaded, exact, staging)?;
        let written = if plan.route.is_staged() { &mut *staging } else { &mut *exact };
        let ([keys, values], page_table) = (written.views_mut(), step.table(Table::Exact)?);
        project(KvOutput::Cache { keys, values, page_table }, step.positions, &mut converted[0])?;
        if let Some(coded) = coded {
            step.recode(&step.plan.close, Table::Closed, written, coded)?;
        }
        step.recode(&step.plan.save, Table::Saved, staging, exact)?;
        *is_written |= !stream.is_capturing();
        self.staged_layer = Some(layer);
        Ok(())
    }

    fn enter<'a>(
        &'a mut self,
        stream: &'a Stream,
        plan: &'a CachePlan,
        layer: usize,
    ) -> Result<(LayerStep<'a>, &'a mut Layer, &'a mut Scratch)> {
        require!(OP, plan.config == self.config, "the plan is for another cache, or for another capacity: plan again");
        require!(
            OP,
            stream.is_capturing() || self.uploaded == Some(plan.step),
            "no step of the plan's shape has begun, or one of its sequences was truncated, forked or freed since"
        );
        let layers = self.layers.len();
        require!(OP, layer < layers, "there is no layer {layer} among {layers}");
        let layer = &mut self.layers[layer];
        let (tables, positions) = (&self.groups[layer.group].tables, self.positions.slice(0..plan.step.rows())?);
        Ok((LayerStep { stream, plan: &plan.groups[layer.group], tables, positions }, layer, &mut self.scratch))
    }
}

impl<'a> LayerStep<'a> {
    fn table(&self, table: Table) -> Result<View<'a, u32>> {
        let reason = || "this shape of step has no scratch: call `prepare` before capturing it".into();
        self.tables.view(table, self.plan.lengths).map_err(|_| Error::Descriptor { op: OP, reason: reason() })
    }

    fn pools(&self, pools: &'a PoolPair, table: Table) -> Result<Pools<'a>> {
        let [keys, values] = pools.views();
        Ok(Pools { keys, values, page_table: self.table(table)? })
    }

    fn recode(&self, plan: &Option<Plan<Recode>>, jobs: Table, source: &PoolPair, target: &mut PoolPair) -> Result<()> {
        let Some(plan) = plan else { return Ok(()) };
        plan.run(self.stream, self.table(jobs)?, source.views(), target.views_mut())
    }

    fn flash<T: Element>(
        &self,
        (narrow, attend, widen): (&Plan<Cast>, &Plan<Attention>, &Plan<Cast>),
        pools: &PoolPair,
        [queries, output]: &mut [Buffer<u8>; 2],
        views: AttendViews<'_>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let rows = 0..narrow.descriptor().elements;
        let mut queries = queries.view_mut().cast::<T>().slice(rows.clone())?;
        let mut output = output.view_mut().cast::<T>().slice(rows)?;
        let [keys, values] = pools.views().map(View::cast);
        narrow.run(self.stream, views.queries, queries.reborrow())?;
        let extras = AttentionExtras {
            query_offsets: Some(self.table(Table::QueryOffsets)?),
            key_lengths: Some(self.table(Table::KeyLengths)?),
            page_table: Some(self.table(Table::Flash)?),
            sinks: views.sinks,
            ..AttentionExtras::NONE
        };
        let tensors =
            AttentionViews { extras, ..AttentionViews::new([queries.as_view(), keys, values], output.reborrow()) };
        attend.run(self.stream, tensors, workspace)?;
        widen.run(self.stream, output.as_view(), views.output)
    }
}
