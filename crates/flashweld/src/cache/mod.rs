//! A paged KV cache for all the layers of a model.

mod begin;
mod config;
mod layer;
mod ledger;
mod memory;
mod plan;
mod tables;

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering},
};

pub use config::{CacheConfig, CacheStep};
use flashweld_core::{kv::MAX_QUERIES, require};
pub use layer::AttendViews;
use ledger::{Ledger, Part};
pub use memory::CacheMemory;
use memory::{PoolPair, Scratch};
pub use plan::CachePlan;
use tables::Tables;

use crate::{Buffer, Device, Error, PAGE_TOKENS, Plan, Recode, Result};

const OP: &str = "KV cache";

/// A sequence can lose this many of the most tokens that it has had, and be as if it never had them.
pub const EXACT_ROLLBACK: usize = PAGE_TOKENS;

/// The keys and values of some sequences, for every layer of a model, in any [`crate::KvFormat`].
///
/// Tokens are added in *steps*. [`KvCache::begin`] finds them pages; then each layer writes and attends. All the calls
/// of a cache go to one stream, or to streams that the caller keeps in order.
///
/// ```
/// use flashweld::{AttendViews, Buffer, CacheConfig, CacheStep, Device, Heads, KvCache, Workspace};
///
/// let device = Device::cpu(None)?;
/// let stream = device.stream()?;
/// let mut cache = KvCache::new(&device, CacheConfig::new(Heads { query: 1, kv: 1, dim: 16 }, 1, 4096))?;
/// let sequence = cache.open()?;
///
/// // Two tokens of one sequence, whose keys are equal.
/// let step = CacheStep::new(1, 2, 4096);
/// let plan = cache.plan(step)?;
/// let mut workspace = Workspace::new(&device, plan.workspace_bytes())?;
/// let (zeros, mut output) = (Buffer::zeros(&device, 32)?, Buffer::zeros(&device, 32)?);
/// let values = Buffer::from_slice(&device, [[2.0; 16], [4.0; 16]].as_flattened())?;
///
/// cache.begin(&stream, step, &[(sequence, 2)])?;
/// cache.append(&stream, &plan, 0, [zeros.view(), values.view()])?;
/// let views = AttendViews { queries: zeros.view(), sinks: None, output: output.view_mut() };
/// cache.attend(&stream, &plan, 0, views, &mut workspace)?;
/// assert_eq!(stream.to_vec(output.view())?, [[2.0; 16], [3.0; 16]].as_flattened());
/// # Ok::<(), flashweld::Error>(())
/// ```
pub struct KvCache {
    device: Device,
    config: CacheConfig,
    layers: Vec<Layer>,
    groups: Vec<Group>,
    /// By slot: the sequence that is in it, and its tokens.
    sequences: Vec<Option<SequenceId>>,
    lengths: Vec<usize>,
    scratch: Scratch,
    /// The layer whose prompt chunk is in the staging pools.
    staged_layer: Option<usize>,
    positions: Buffer<u32>,
    /// In a coded cache, what decodes and what encodes the pages of `jobs`.
    recoders: Option<[Plan<Recode>; 2]>,
    jobs: Buffer<u32>,
    /// The words of an upload.
    words: Vec<u32>,
    generation: u64,
    is_pinned: bool,
    /// The last step's sequences, its shape while the device's tables serve it, and whether a step can go on from it.
    parts: Vec<Part>,
    uploaded: Option<CacheStep>,
    can_advance: bool,
}

/// Names a sequence. No two get the same, even in different caches, and a later one's is greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId {
    serial: u64,
    slot: usize,
}

struct Layer {
    group: usize,
    exact: PoolPair,
    coded: Option<PoolPair>,
    /// Whether it has been written since pages were last placed.
    is_written: bool,
}

/// What the layers with the same window share.
struct Group {
    ledger: Ledger,
    tables: Tables,
}

impl KvCache {
    /// Allocates an empty cache.
    pub fn new(device: &Device, config: CacheConfig) -> Result<Self> {
        config.validate()?;
        let CacheConfig { heads, format, sequences, .. } = config;
        let (mut layers, mut groups) = (Vec::new(), Vec::<Group>::new());
        for &window in &config.windows {
            let group = groups.iter().position(|group| group.ledger.window == window).unwrap_or(groups.len());
            if group == groups.len() {
                let ledger = Ledger::new(window, format.is_coded(), sequences);
                groups.push(Group { ledger, tables: Tables::empty(device)? });
            }
            let counted = PoolPair::new(device, format, heads, config.pool_pages(window))?;
            let (exact, coded) = if format.is_coded() {
                (PoolPair::new(device, format.exact(), heads, config.exact_pages())?, Some(counted))
            } else {
                (counted, None)
            };
            layers.push(Layer { group, exact, coded, is_written: false });
        }
        let (recoders, job_words) = begin::recoders(device, &config)?;
        Ok(Self {
            device: device.clone(),
            layers,
            groups,
            sequences: vec![None; sequences],
            lengths: vec![0; sequences],
            scratch: Scratch::empty(device, &config)?,
            positions: Buffer::zeros(device, config.chunk_tokens.max(sequences * MAX_QUERIES))?,
            staged_layer: None,
            recoders,
            jobs: Buffer::zeros(device, job_words)?,
            words: Vec::new(),
            generation: 0,
            is_pinned: false,
            parts: Vec::new(),
            uploaded: None,
            can_advance: false,
            config,
        })
    }

    /// What it was made for, with its present capacity.
    pub fn config(&self) -> &CacheConfig {
        &self.config
    }

    /// Adds an empty sequence.
    pub fn open(&mut self) -> Result<SequenceId> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let most = self.config.sequences;
        let reason = || format!("it already holds all the sequences that it was made for: {most}");
        let slot = self.sequences.iter().position(Option::is_none);
        let slot = slot.ok_or_else(|| Error::Descriptor { op: OP, reason: reason() })?;
        Ok(*self.sequences[slot].insert(SequenceId { serial: OPENED.fetch_add(1, Ordering::Relaxed), slot }))
    }

    /// Adds a sequence with the same tokens as `parent`, between steps. They share their pages, and the one that first
    /// appends to a shared page gets a copy of it.
    pub fn fork(&mut self, parent: SequenceId) -> Result<SequenceId> {
        let (parent, child) = (self.slot(parent)?, self.open()?);
        self.end_step_of(parent);
        self.groups.iter_mut().for_each(|group| group.ledger.fork(parent, child.slot));
        self.lengths[child.slot] = self.lengths[parent];
        Ok(child)
    }

    /// Forgets all but the first `len` tokens of a sequence, and frees their pages.
    ///
    /// Past [`EXACT_ROLLBACK`], the kept tokens of the last page may keep their coded values. It is refused, and
    /// changes nothing, if a layer's window would then need keys that the layer has freed.
    pub fn truncate(&mut self, sequence: SequenceId, len: usize) -> Result<()> {
        let slot = self.slot(sequence)?;
        if len >= self.lengths[slot] {
            return Ok(());
        }
        if len > 0 {
            self.require_reach(sequence, len)?;
        }
        self.can_advance &= !self.end_step_of(slot);
        self.groups.iter_mut().for_each(|group| group.ledger.truncate(slot, len));
        self.lengths[slot] = len;
        Ok(())
    }

    /// Whether [`KvCache::truncate`] would go back to `len` tokens.
    pub fn can_truncate(&self, sequence: SequenceId, len: usize) -> Result<bool> {
        Ok(len >= self.len(sequence)? || len == 0 || self.require_reach(sequence, len).is_ok())
    }

    /// Removes a sequence. The pages that no other shares are reused.
    pub fn free(&mut self, sequence: SequenceId) -> Result<()> {
        self.truncate(sequence, 0)?;
        self.sequences[sequence.slot] = None;
        Ok(())
    }

    /// The tokens of a sequence, with those of a step that has begun.
    pub fn len(&self, sequence: SequenceId) -> Result<usize> {
        Ok(self.lengths[self.slot(sequence)?])
    }

    /// The pages of the capacity that each layer has in use.
    pub fn used_pages(&self) -> Vec<usize> {
        self.layers.iter().map(|layer| self.groups[layer.group].ledger.counted().used()).collect()
    }

    fn slot(&self, sequence: SequenceId) -> Result<usize> {
        require!(OP, self.sequences.get(sequence.slot) == Some(&Some(sequence)), "{sequence} is not in this cache");
        Ok(sequence.slot)
    }

    /// Ends the last step if the sequence is in it, and says whether it is.
    fn end_step_of(&mut self, slot: usize) -> bool {
        let is_member = self.parts.iter().any(|part| part.slot == slot);
        self.uploaded = self.uploaded.filter(|_| !is_member);
        is_member
    }

    fn require_reach(&self, sequence: SequenceId, position: usize) -> Result<()> {
        require!(
            OP,
            self.groups.iter().all(|group| group.ledger.reaches(sequence.slot, position)),
            "{sequence} cannot go back to position {position}: a layer with a window has freed keys that it would \
             see there, and keeps only what a rollback of {EXACT_ROLLBACK} tokens needs"
        );
        Ok(())
    }
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sequence {}", self.serial)
    }
}
