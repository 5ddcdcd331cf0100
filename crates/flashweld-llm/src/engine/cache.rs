//! The paged f16 KV cache: a pool of keys and of values for each layer, and the pages that each sequence owns.

use flashweld::{Buffer, PAGE_TOKENS, Stream, f16};

use super::Model;
use crate::Result;

/// The pages for each sequence up to which the cache doubles.
const DOUBLING_PAGES: usize = 16;

pub(super) struct Cache {
    pub pools: Vec<Pools>,
    pub sequences: Vec<Sequence>,
    /// The most tokens in a sequence.
    pub context: usize,
    page_elements: usize,
    /// The pages that each pool holds.
    capacity: usize,
    /// The pages that have an owner. They are the first of each pool.
    assigned: usize,
}

pub(super) struct Pools {
    pub keys: Buffer<f16>,
    pub values: Buffer<f16>,
}

#[derive(Clone, Default)]
pub(super) struct Sequence {
    /// The tokens that are cached, or will be once the stream catches up.
    pub len: usize,
    /// Its pages, in order. The list only grows.
    pub pages: Vec<u32>,
}

impl Sequence {
    fn missing_pages(&self, extra_tokens: usize) -> usize {
        (self.len + extra_tokens).div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len())
    }
}

impl Cache {
    /// A cache with one page for each sequence.
    pub fn new(model: &Model, sequences: usize, context: usize) -> Result<Self> {
        let page_elements = model.config.heads.page_elements();
        let pool = || Buffer::zeros(&model.device, sequences * page_elements);
        let pools = model.layers.iter().map(|_| Ok(Pools { keys: pool()?, values: pool()? })).collect::<Result<_>>()?;
        let (capacity, sequences) = (sequences, vec![Sequence::default(); sequences]);
        Ok(Self { pools, sequences, context, page_elements, capacity, assigned: 0 })
    }

    /// The length of a row of a page table.
    pub fn pages_per_sequence(&self) -> usize {
        self.context.div_ceil(PAGE_TOKENS)
    }

    pub fn bytes(&self) -> usize {
        self.pools.iter().map(|pools| (pools.keys.len() + pools.values.len()) * size_of::<f16>()).sum()
    }

    /// Gives each sequence the pages for `extra_tokens(sequence)` more tokens, which must fit in the context. If the
    /// pools have to move, `release` is called first, to drop whatever holds the old ones.
    pub fn make_room(
        &mut self,
        stream: &Stream,
        extra_tokens: impl Fn(usize) -> usize,
        release: impl FnOnce(),
    ) -> Result<()> {
        let missing = self.sequences.iter().enumerate().map(|(index, each)| each.missing_pages(extra_tokens(index)));
        let needed = self.assigned + missing.sum::<usize>();
        if needed > self.capacity {
            stream.synchronize()?;
            release();
            self.grow(stream, needed.max(self.next_capacity()))?;
        }
        for (index, sequence) in self.sequences.iter_mut().enumerate() {
            let first = self.assigned;
            self.assigned += sequence.missing_pages(extra_tokens(index));
            sequence.pages.extend(first as u32..self.assigned as u32);
        }
        Ok(())
    }

    /// A small cache doubles, so that it seldom moves. A large one must not ask for much more than it will use.
    fn next_capacity(&self) -> usize {
        let sequences = self.sequences.len();
        let extra = self.capacity.min(sequences * DOUBLING_PAGES).max(self.capacity / 8);
        (self.capacity + extra).min(sequences * self.pages_per_sequence())
    }

    /// Moves one layer at a time, so that the old and new cache are never both whole in memory.
    fn grow(&mut self, stream: &Stream, pages: usize) -> Result<()> {
        let in_use = 0..self.assigned * self.page_elements;
        let moved = |old: &Buffer<f16>| -> Result<_> {
            let mut new = Buffer::zeros(stream.device(), pages * self.page_elements)?;
            if !in_use.is_empty() {
                stream.copy(old.slice(in_use.clone())?, new.slice_mut(in_use.clone())?)?;
            }
            Ok(new)
        };
        for pools in &mut self.pools {
            let larger = Pools { keys: moved(&pools.keys)?, values: moved(&pools.values)? };
            stream.synchronize()?;
            *pools = larger;
        }
        self.capacity = pages;
        Ok(())
    }
}
