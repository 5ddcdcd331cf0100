//! A cache's pools and scratch, and how they grow.

use std::mem;

use bytemuck::Pod;
use flashweld_core::require;

use super::{CacheConfig, CacheStep, KvCache, OP, tables::Tables};
use crate::{Buffer, Device, Heads, KvFormat, Result, Side, Stream, View, ViewMut};

/// The bytes that a cache has allocated on its device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheMemory {
    /// The keys and values, coded and exact, with the pages that are free.
    pub pages: usize,
    /// Page tables, positions, and what prompt chunks compute in. See [`KvCache::release_scratch`].
    pub scratch: usize,
}

/// A pool of keys and one of values.
pub(super) struct PoolPair([Buffer<u8>; 2]);

/// What all the layers compute in.
pub(super) struct Scratch {
    /// Exact pages: those that a prompt chunk writes, and after them the expansion of the coded ones that it sees.
    pub staging: PoolPair,
    /// The queries and the output, in the type or the rotation that the attention kernel takes.
    pub converted: [Buffer<u8>; 2],
}

impl PoolPair {
    pub fn new(device: &Device, format: KvFormat, heads: Heads, pages: usize) -> Result<Self> {
        let pool = |side| Buffer::zeros(device, format.page_bytes(side, heads).saturating_mul(pages));
        Ok(Self([pool(Side::Keys)?, pool(Side::Values)?]))
    }

    pub fn views(&self) -> [View<'_, u8>; 2] {
        self.0.each_ref().map(Buffer::view)
    }

    pub fn views_mut(&mut self) -> [ViewMut<'_, u8>; 2] {
        self.0.each_mut().map(Buffer::view_mut)
    }

    fn bytes(&self) -> usize {
        self.0.iter().map(Buffer::len).sum()
    }
}

impl Scratch {
    pub fn empty(device: &Device, config: &CacheConfig) -> Result<Self> {
        let converted = [Buffer::zeros(device, 0)?, Buffer::zeros(device, 0)?];
        Ok(Self { staging: PoolPair::new(device, config.format, config.heads, 0)?, converted })
    }
}

impl KvCache {
    /// The device memory in use.
    pub fn memory(&self) -> CacheMemory {
        let pools = self.layers.iter().flat_map(|layer| layer.coded.iter().chain([&layer.exact]));
        let words = self.positions.len() + self.jobs.len();
        let tables: usize = self.groups.iter().map(|group| group.tables.bytes()).sum();
        let converted: usize = self.scratch.converted.iter().map(Buffer::len).sum();
        let scratch = words * size_of::<u32>() + tables + self.scratch.staging.bytes() + converted;
        CacheMemory { pages: pools.map(PoolPair::bytes).sum(), scratch }
    }

    /// Changes whenever a buffer of the cache moves. A graph that was captured before must not be replayed after.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// While it is pinned, whatever would move a buffer is refused. That protects a graph which another framework has
    /// captured, and which does not keep the buffers alive.
    pub fn set_pinned(&mut self, is_pinned: bool) {
        self.is_pinned = is_pinned;
    }

    /// Raises the capacity to `pages`, and waits for the stream. Plans must then be made again. One layer moves at a
    /// time, so the old and the new cache are never both whole in memory, unless a graph holds the old one.
    pub fn reserve(&mut self, stream: &Stream, pages: usize) -> Result<()> {
        let larger = CacheConfig { pages: pages.max(self.config.pages), ..self.config.clone() };
        larger.validate()?;
        require_movable(self.is_pinned && larger != self.config)?;
        for layer in &mut self.layers {
            let ledger = &self.groups[layer.group].ledger;
            let pages = larger.pool_pages(ledger.window);
            if pages == self.config.pool_pages(ledger.window) {
                continue;
            }
            let old = layer.coded.as_mut().unwrap_or(&mut layer.exact);
            let mut new = PoolPair::new(&self.device, larger.format, larger.heads, pages)?;
            for (old, new) in old.views().into_iter().zip(new.views_mut()).filter(|_| ledger.counted().used() > 0) {
                // After a call that ran out of memory, some pools are already larger.
                let kept = 0..old.len().min(new.as_view().len());
                stream.copy(old.slice(kept.clone())?, new.slice(kept)?)?;
            }
            stream.synchronize()?;
            *old = new;
            self.generation += 1;
        }
        self.config = larger;
        Ok(())
    }

    /// Allocates the scratch that steps of this shape need. [`KvCache::begin`] does so too; call this for each shape
    /// before capturing any.
    pub fn prepare(&mut self, stream: &Stream, step: CacheStep) -> Result<()> {
        let Self { config, groups, scratch, generation, uploaded, is_pinned, .. } = self;
        let route = config.route(step)?;
        let mut grower = Grower { stream, generation, uploaded, is_pinned: *is_pinned };
        let mut staging_pages = 0;
        for group in groups {
            let pool_pages = config.pool_pages(group.ledger.window);
            staging_pages = staging_pages.max(route.staged_pages + route.expanded_pages(pool_pages));
            group.tables.grow(config, step, route, pool_pages, |buffer, len| grower.grow(buffer, len))?;
        }
        for (side, pool) in Side::BOTH.into_iter().zip(&mut scratch.staging.0) {
            grower.grow(pool, staging_pages * config.format.exact().page_bytes(side, config.heads))?;
        }
        let [queries, keys, _] = config.heads.widths().map(|width| step.rows() * width);
        let converted = if route.is_flash { 2 * queries } else { usize::from(step.unfused) * 4 * queries };
        // `append` lets the first take a copy of the keys.
        let [first, second] = &mut scratch.converted;
        grower.grow(first, converted.max(4 * keys))?;
        grower.grow(second, converted)
    }

    /// Waits for the stream, ends the step, and frees the scratch until a step needs it again. After prompt chunks, that
    /// of a coded cache is as large as one layer's 16-bit keys and values of the longest sequence.
    pub fn release_scratch(&mut self, stream: &Stream) -> Result<()> {
        require_movable(self.is_pinned)?;
        stream.synchronize()?;
        (self.generation, self.uploaded) = (self.generation + 1, None);
        for group in &mut self.groups {
            group.tables = Tables::empty(&self.device)?;
        }
        self.scratch = Scratch::empty(&self.device, &self.config)?;
        Ok(())
    }
}

fn require_movable(is_pinned: bool) -> Result<()> {
    require!(OP, !is_pinned, "a graph holds its memory, which this would move: `prepare` each step before capturing");
    Ok(())
}

struct Grower<'a> {
    stream: &'a Stream,
    generation: &'a mut u64,
    uploaded: &'a mut Option<CacheStep>,
    is_pinned: bool,
}

impl Grower<'_> {
    /// Makes a buffer hold at least `len` elements, whatever becomes of its contents.
    fn grow<T: Pod>(&mut self, buffer: &mut Buffer<T>, len: usize) -> Result<()> {
        if buffer.len() < len {
            require_movable(self.is_pinned)?;
            self.stream.synchronize()?;
            (*self.generation, *self.uploaded) = (*self.generation + 1, None);
            // The old one goes before the new one comes.
            drop(mem::replace(buffer, Buffer::zeros(self.stream.device(), 0)?));
            *buffer = Buffer::zeros(self.stream.device(), len)?;
        }
        Ok(())
    }
}
