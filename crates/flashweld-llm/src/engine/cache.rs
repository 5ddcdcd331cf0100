//! The paged f16 KV cache: a pool of keys and of values for each layer, and the pages of them that are free.

use flashweld::{Buffer, PAGE_TOKENS, Stream, f16};

use super::Model;
use crate::Result;

/// The pages for each sequence up to which the cache doubles.
const DOUBLING_PAGES: usize = 16;

pub(super) struct Cache {
    pub pools: Vec<Pools>,
    /// The pages that each pool holds.
    pub capacity: usize,
    /// The last is given out first.
    free: Vec<u32>,
    page_elements: usize,
    sequences: usize,
    /// The pages of a sequence that fills the context.
    context_pages: usize,
}

pub(super) struct Pools {
    pub keys: Buffer<f16>,
    pub values: Buffer<f16>,
}

impl Cache {
    /// A cache with one page for each sequence.
    pub fn new(model: &Model, sequences: usize, context: usize) -> Result<Self> {
        let page_elements = model.config.heads.page_elements();
        let pool = || Buffer::zeros(&model.device, sequences * page_elements);
        let pools = model.layers.iter().map(|_| Ok(Pools { keys: pool()?, values: pool()? })).collect::<Result<_>>()?;
        let (free, context_pages) = ((0..sequences as u32).rev().collect(), context.div_ceil(PAGE_TOKENS));
        Ok(Self { pools, capacity: sequences, free, page_elements, sequences, context_pages })
    }

    pub fn bytes(&self) -> usize {
        self.pools.iter().map(|pools| (pools.keys.len() + pools.values.len()) * size_of::<f16>()).sum()
    }

    /// Adds to a sequence's pages until they hold `tokens`. `release` is as for [`Cache::reserve`].
    pub fn extend(
        &mut self,
        stream: &Stream,
        pages: &mut Vec<u32>,
        tokens: usize,
        release: impl FnOnce(),
    ) -> Result<()> {
        let missing = tokens.div_ceil(PAGE_TOKENS).saturating_sub(pages.len());
        if missing > self.free.len() {
            self.reserve(stream, (self.capacity + missing - self.free.len()).max(self.next_capacity()), release)?;
        }
        pages.extend(self.free.drain(self.free.len() - missing..).rev());
        Ok(())
    }

    /// Takes back the pages that a sequence does not need for its first `tokens`.
    pub fn truncate(&mut self, pages: &mut Vec<u32>, tokens: usize) {
        self.free.extend(pages.drain(tokens.div_ceil(PAGE_TOKENS).min(pages.len())..).rev());
    }

    /// Makes the pools hold at least `capacity` pages. If they have to move, `release` is called first, to drop whatever
    /// holds the old ones. One layer moves at a time, so the old and new cache are never both whole in memory.
    pub fn reserve(&mut self, stream: &Stream, capacity: usize, release: impl FnOnce()) -> Result<()> {
        if capacity <= self.capacity {
            return Ok(());
        }
        stream.synchronize()?;
        release();
        let (kept, any_in_use) = (0..self.capacity * self.page_elements, self.free.len() < self.capacity);
        let moved = |old: &Buffer<f16>| -> Result<_> {
            let mut new = Buffer::zeros(stream.device(), capacity * self.page_elements)?;
            if any_in_use {
                stream.copy(old.slice(kept.clone())?, new.slice_mut(kept.clone())?)?;
            }
            Ok(new)
        };
        for pools in &mut self.pools {
            let larger = Pools { keys: moved(&pools.keys)?, values: moved(&pools.values)? };
            stream.synchronize()?;
            *pools = larger;
        }
        self.free.splice(..0, (self.capacity as u32..capacity as u32).rev());
        self.capacity = capacity;
        Ok(())
    }

    /// A small cache doubles, so that it seldom moves. A large one must not ask for much more than it will use.
    fn next_capacity(&self) -> usize {
        let extra = self.capacity.min(self.sequences * DOUBLING_PAGES).max(self.capacity / 8);
        (self.capacity + extra).min(self.sequences * self.context_pages)
    }
}
