//! The KV cache.

use std::sync::Mutex;

use flashweld::{AttendViews, CacheConfig, CachePlan, CacheStep, Heads, KvCache, PAGE_TOKENS, SequenceId};
use pyo3::prelude::*;

use crate::{
    device::{Device, Memory, Queue, in_parallel, lock},
    error::{Result, invalid},
    plan::{input, optional_input, output},
};

/// A step's sequences, the tokens of each, the longest that one gets, the scale, the soft cap and whether it has sinks.
type Step = (usize, usize, usize, Option<f32>, Option<f32>, bool);

/// Names a sequence of a `KVCache`.
#[pyclass(frozen, eq, hash, from_py_object, module = "flashweld")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sequence(SequenceId);

#[pyclass(frozen, module = "flashweld._native")]
pub struct Cache {
    device: Device,
    state: Mutex<State>,
}

struct State {
    cache: KvCache,
    /// That of the last step.
    plan: Option<CachePlan>,
}

fn step((sequences, tokens, longest, scale, soft_cap, sinks): Step) -> CacheStep {
    CacheStep { scale, soft_cap, sinks, ..CacheStep::new(sequences, tokens, longest) }
}

#[pymethods]
impl Sequence {
    fn __repr__(&self) -> String {
        format!("<{}>", self.0)
    }
}

impl Cache {
    fn with<T: Send>(&self, py: Python<'_>, work: impl FnOnce(&mut State) -> Result<T> + Send) -> Result<T> {
        self.device.require_own_process("KVCache")?;
        py.detach(|| work(&mut lock(&self.state)))
    }
}

#[pymethods]
impl Cache {
    /// `sizes` are the most sequences, the most tokens of one, the most that a step gives one, and the tokens of all.
    #[new]
    fn new(
        py: Python<'_>,
        device: Device,
        heads: [usize; 3],
        format: &str,
        windows: Vec<Option<usize>>,
        sizes: [usize; 4],
    ) -> Result<Self> {
        let ([query, kv, dim], [sequences, context, chunk_tokens, capacity]) = (heads, sizes);
        let (heads, format, pages) = (Heads { query, kv, dim }, format.parse()?, capacity.div_ceil(PAGE_TOKENS));
        let config = CacheConfig { heads, format, windows, sequences, context, chunk_tokens, pages };
        let cache = in_parallel(py, || Ok(KvCache::new(device.get(), config)?))?;
        Ok(Self { device, state: Mutex::new(State { cache, plan: None }) })
    }

    fn open(&self, py: Python<'_>) -> Result<Sequence> {
        self.with(py, |state| Ok(Sequence(state.cache.open()?)))
    }

    fn fork(&self, py: Python<'_>, parent: Sequence) -> Result<Sequence> {
        self.with(py, |state| Ok(Sequence(state.cache.fork(parent.0)?)))
    }

    fn truncate(&self, py: Python<'_>, sequence: Sequence, length: usize) -> Result<()> {
        self.with(py, |state| Ok(state.cache.truncate(sequence.0, length)?))
    }

    fn free(&self, py: Python<'_>, sequence: Sequence) -> Result<()> {
        self.with(py, |state| Ok(state.cache.free(sequence.0)?))
    }

    fn length(&self, py: Python<'_>, sequence: Sequence) -> Result<usize> {
        self.with(py, |state| Ok(state.cache.len(sequence.0)?))
    }

    /// The capacity in tokens, and the bytes of the pages and of the scratch.
    fn sizes(&self, py: Python<'_>) -> Result<(usize, usize, usize)> {
        self.with(py, |State { cache, .. }| {
            Ok((cache.config().pages * PAGE_TOKENS, cache.memory().pages, cache.memory().scratch))
        })
    }

    fn set_pinned(&self, py: Python<'_>, is_pinned: bool) -> Result<()> {
        self.with(py, |state| {
            state.cache.set_pinned(is_pinned);
            Ok(())
        })
    }

    fn reserve(&self, py: Python<'_>, stream: usize, capacity: usize) -> Result<()> {
        self.with(py, |state| {
            state.cache.reserve(&self.device.stream(stream)?, capacity.div_ceil(PAGE_TOKENS))?;
            state.plan = None;
            Ok(())
        })
    }

    fn release_scratch(&self, py: Python<'_>, stream: usize) -> Result<()> {
        self.with(py, |state| Ok(state.cache.release_scratch(&self.device.stream(stream)?)?))
    }

    fn prepare(&self, py: Python<'_>, stream: usize, shape: Step) -> Result<()> {
        self.with(py, |state| Ok(state.cache.prepare(&self.device.stream(stream)?, step(shape))?))
    }

    /// Begins a step, and gives the bytes of scratch that each layer's call needs.
    fn begin(&self, py: Python<'_>, stream: usize, shape: Step, appended: Vec<(Sequence, usize)>) -> Result<usize> {
        let step = step(shape);
        let appended: Vec<_> = appended.into_iter().map(|(sequence, tokens)| (sequence.0, tokens)).collect();
        let is_planned = self.with(py, |state| Ok(state.plan.as_ref().is_some_and(|plan| plan.step() == step)))?;
        let fresh = (!is_planned).then(|| in_parallel(py, || Ok(lock(&self.state).cache.plan(step)?))).transpose()?;
        self.with(py, |State { cache, plan }| {
            cache.begin(&self.device.stream(stream)?, step, &appended)?;
            *plan = fresh.or(plan.take());
            Ok(plan.as_ref().map_or(0, CachePlan::workspace_bytes))
        })
    }

    /// The operands are the queries, keys, values, sinks and output. `scratch_bytes` is the size of the queue's scratch.
    fn attend(
        &self,
        py: Python<'_>,
        queue: Queue,
        scratch_bytes: usize,
        layer: usize,
        operands: [Memory; 5],
    ) -> Result<()> {
        self.with(py, |State { cache, plan }| {
            let plan = plan.as_ref().ok_or_else(|| invalid("no step has begun: call `begin` first"))?;
            let (stream, mut workspace) = self.device.enter(queue, scratch_bytes)?;
            let [queries, keys, values, sinks, result] = operands.map(|memory| self.device.adopt(memory));
            let [queries, keys, values, sinks, mut result] = [queries?, keys?, values?, sinks?, result?];
            cache.append(&stream, plan, layer, [input(&keys), input(&values)])?;
            let views =
                AttendViews { queries: input(&queries), sinks: optional_input(&sinks), output: output(&mut result) };
            Ok(cache.attend(&stream, plan, layer, views, &mut workspace)?)
        })
    }
}
