//! The kernels of a step.

use rayon::{join, prelude::*};

use super::{
    CacheConfig, CacheStep, KvCache,
    config::Route,
    tables::{Lengths, Table},
};
use crate::{
    Attention, AttentionStrides, Cast, DecodeAttention, DecodeOptions, Device, Dtype, Keys, PAGE_TOKENS, Plan,
    QkvEpilogue, Queries, Recode, Recoding, Result, Transform, Window,
};

/// The compiled kernels of one shape of step, for a cache at its present capacity.
pub struct CachePlan {
    pub(super) step: CacheStep,
    pub(super) route: Route,
    pub(super) config: CacheConfig,
    /// For each distinct window.
    pub(super) groups: Vec<GroupPlan>,
}

pub(super) struct GroupPlan {
    pub lengths: Lengths,
    pub load: Option<Plan<Recode>>,
    pub close: Option<Plan<Recode>>,
    pub save: Option<Plan<Recode>>,
    pub expand: Option<Plan<Recode>>,
    pub attention: AttentionPlan,
}

#[allow(clippy::large_enum_variant, reason = "a plan has one for each window")]
pub(super) enum AttentionPlan {
    /// Only the plain chain has the transforms.
    Decode { rotate: Option<Plan<Transform>>, attend: Plan<DecodeAttention>, restore: Option<Plan<Transform>> },
    /// It takes the cache's type, so the queries are narrowed before it, and its output is widened.
    Flash { narrow: Plan<Cast>, attend: Plan<Attention>, widen: Plan<Cast> },
}

impl KvCache {
    /// Validates a shape of step and compiles its kernels.
    pub fn plan(&self, step: CacheStep) -> Result<CachePlan> {
        let (device, config, route) = (&self.device, &self.config, self.config.route(step)?);
        let windows: Vec<_> = self.groups.iter().map(|group| group.ledger.window).collect();
        let groups = windows.into_par_iter().map(|window| Planner { device, config, step, route, window }.group());
        Ok(CachePlan { step, route, config: config.clone(), groups: groups.collect::<Result<_>>()? })
    }
}

impl CachePlan {
    /// What was planned.
    pub fn step(&self) -> CacheStep {
        self.step
    }

    /// The epilogue with which [`crate::Qkv`] or [`crate::RopeCache`] writes such a step. Add the bias and RoPE to it.
    pub fn epilogue(&self) -> QkvEpilogue {
        self.config.epilogue_for(self.route)
    }

    /// The size of the [`crate::Workspace`] that [`KvCache::attend`] needs.
    pub fn workspace_bytes(&self) -> usize {
        let bytes = |group: &GroupPlan| match &group.attention {
            AttentionPlan::Decode { attend, .. } => attend.workspace_bytes(),
            AttentionPlan::Flash { attend, .. } => attend.workspace_bytes(),
        };
        self.groups.iter().map(bytes).fold(0, usize::max)
    }

    /// The most kernel launches of a layer, besides the one that writes its keys and values.
    pub fn launches(&self) -> usize {
        let launches = |GroupPlan { load, close, save, expand, attention, .. }: &GroupPlan| {
            let moves: usize = [load, close, save, expand].into_iter().flatten().map(Plan::launches).sum();
            moves
                + match attention {
                    AttentionPlan::Decode { rotate, attend, restore } => {
                        attend.launches() + rotate.iter().chain(restore).map(Plan::launches).sum::<usize>()
                    }
                    AttentionPlan::Flash { narrow, attend, widen } => {
                        narrow.launches() + attend.launches() + widen.launches()
                    }
                }
        };
        self.groups.iter().map(launches).fold(0, usize::max)
    }
}

impl CacheConfig {
    /// [`CachePlan::epilogue`] before there is a plan, so that the projection can be compiled meanwhile.
    pub fn epilogue(&self, step: CacheStep) -> Result<QkvEpilogue> {
        Ok(self.epilogue_for(self.route(step)?))
    }

    fn epilogue_for(&self, route: Route) -> QkvEpilogue {
        let (heads, cache) = (self.heads, Some(self.format.exact()));
        QkvEpilogue { heads, bias: false, rope: None, cache, sequence_tokens: route.row_tokens }
    }
}

struct Planner<'a> {
    device: &'a Device,
    config: &'a CacheConfig,
    step: CacheStep,
    route: Route,
    window: Option<usize>,
}

impl Planner<'_> {
    fn group(&self) -> Result<GroupPlan> {
        let (&CacheConfig { heads, format, .. }, pool_pages) = (self.config, self.config.pool_pages(self.window));
        let lengths = Lengths::new(self.config, self.step, self.route, pool_pages);
        let recode = |table, recoding| {
            let jobs = lengths.jobs(table);
            (jobs > 0).then(|| Recode { jobs, heads, format, recoding }.plan(self.device)).transpose()
        };
        let copies = || (recode(Table::Loaded, Recoding::Copy), recode(Table::Saved, Recoding::Copy));
        let codes = || join(|| recode(Table::Closed, Recoding::Encode), || recode(Table::Expanded, Recoding::Decode));
        let attention = || if self.route.is_flash { self.flash(pool_pages) } else { self.decode() };
        let (attention, ((load, save), (close, expand))) = join(attention, || join(copies, codes));
        Ok(GroupPlan { lengths, attention: attention?, load: load?, close: close?, save: save?, expand: expand? })
    }

    fn decode(&self) -> Result<AttentionPlan> {
        let (&CacheConfig { heads, format, .. }, step) = (self.config, self.step);
        let (CacheStep { soft_cap, sinks, unfused, .. }, sequence_tokens) = (step, self.route.row_tokens);
        let options = DecodeOptions { sequence_tokens, format, window: self.window, soft_cap, sinks, unfused };
        let plain = DecodeAttention::new(heads, step.rows());
        let transform = |is_coded: bool, inverse| {
            let transform = Transform { rows: step.rows() * heads.query, dim: heads.dim, inverse };
            (unfused && is_coded).then(|| transform.plan(self.device)).transpose()
        };
        Ok(AttentionPlan::Decode {
            attend: DecodeAttention { scale: step.scale.unwrap_or(plain.scale), options, ..plain }.plan(self.device)?,
            rotate: transform(format.keys.is_coded(), false)?,
            restore: transform(format.values.is_coded(), true)?,
        })
    }

    fn flash(&self, pool_pages: usize) -> Result<AttentionPlan> {
        let Self { device, config: &CacheConfig { heads, format, .. }, step, route, window } = *self;
        let dtype = format.keys.dtype();
        let pages = if route.is_staged() { route.staged_pages + route.expanded_pages(pool_pages) } else { pool_pages };
        let mut attention = Attention {
            // Packed queries end where the device is told that they do, which leaves the padding out.
            queries: Queries::Packed(step.tokens),
            keys: Keys::Paged { pages, page_tokens: PAGE_TOKENS, table_width: route.width },
            kv_heads: heads.kv,
            scale: step.scale,
            window: Window { before: window.map(|keys| keys - 1), ..Window::CAUSAL },
            soft_cap: step.soft_cap,
            sinks: step.sinks,
            ..Attention::new(dtype, route.flash_batch(), [0; 2], heads.query, heads.dim)
        };
        let ([queries, _, _, output, log_sum_exp], pool) =
            (attention.tensor_strides(), attention.extents()[1].head_major());
        attention.strides = Some(AttentionStrides { queries, keys: pool, values: pool, output, log_sum_exp });

        let cast = |from, to| Cast { elements: step.tokens * heads.widths()[0], from, to }.plan(device);
        let casts = || join(|| cast(Dtype::F32, dtype), || cast(dtype, Dtype::F32));
        let (attend, (narrow, widen)) = join(|| Plan::attention(device, attention), casts);
        Ok(AttentionPlan::Flash { narrow: narrow?, attend: attend?, widen: widen? })
    }
}
