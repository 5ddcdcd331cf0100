//! A session's side on the device: it plans and captures passes when they are first needed, and gives them their input.

use std::{
    collections::{HashMap, hash_map::Entry},
    iter::repeat,
};

use flashweld::{Buffer, CacheConfig, Graph, KvCache, PAGE_TOKENS, Readback, Sampling, SequenceId, Stream};
use rayon::prelude::*;

use super::{
    Model, Options,
    forward::forward,
    memory::require_free,
    pass::{Pass, Sizes},
    plans::{Planner, Plans},
    scratch::{Inputs, Room, Scratch},
};
use crate::Result;

/// Without padding every length is a pass of its own, so graphs are dropped when there are more than this.
const MAX_GRAPHS: usize = 128;
/// The pages for each sequence up to which the cache doubles.
const DOUBLING_PAGES: usize = 16;
const CACHE_TOO_LARGE: &str = "use fewer tokens, or a compressed cache such as tq4";

pub(super) struct Runner<'a> {
    pub model: &'a Model,
    pub stream: Stream,
    /// They hold the addresses of the cache and the scratch, and go when either moves.
    graphs: HashMap<Pass, Graph>,
    /// The cache's generation when they were captured.
    generation: u64,
    pub cache: KvCache,
    inputs: Inputs,
    scratch: Scratch,
    sampling: Sampling,
    /// The words of an upload.
    staged: Vec<u32>,
}

impl<'a> Runner<'a> {
    pub fn new(model: &'a Model, sizes: Sizes, options: &Options) -> Result<Self> {
        Ok(Self {
            model,
            stream: model.device.stream()?,
            graphs: HashMap::new(),
            generation: 0,
            cache: KvCache::new(&model.device, sizes.cache_for(&model.config, 0))?,
            inputs: Inputs::new(&model.device, sizes)?,
            scratch: Scratch::new(model, Room::default())?,
            sampling: options.sampling,
            staged: Vec::new(),
        })
    }

    /// Makes the cache hold at least this many pages.
    pub fn reserve(&mut self, pages: usize) -> Result<()> {
        let present = self.cache.config();
        if pages > present.pages {
            let added = CacheConfig { pages, ..present.clone() }.page_bytes() - present.page_bytes();
            require_free(&self.model.device, "the KV cache's next pages", added, CACHE_TOO_LARGE)?;
            // They would keep the old pools alive beside the new ones.
            self.drop_graphs()?;
            self.cache.reserve(&self.stream, pages)?;
        }
        Ok(())
    }

    /// The same, with pages to spare. A small cache doubles, so that it seldom moves. A large one must not ask for much
    /// more than it will use.
    pub fn grow(&mut self, needed: usize) -> Result<()> {
        let CacheConfig { pages, sequences, context, .. } = *self.cache.config();
        let extra = pages.min(sequences * DOUBLING_PAGES).max(pages / 8);
        let next = (pages + extra).min(sequences * context.div_ceil(PAGE_TOKENS));
        if needed > pages { self.reserve(needed.max(next)) } else { Ok(()) }
    }

    /// Begins a step of the cache, which grows if it is full.
    pub fn begin(&mut self, mut begin: impl FnMut(&mut KvCache, &Stream) -> flashweld::Result<()>) -> Result<()> {
        match begin(&mut self.cache, &self.stream) {
            Err(flashweld::Error::CacheFull { needed, .. }) => {
                self.grow(needed)?;
                Ok(begin(&mut self.cache, &self.stream)?)
            }
            outcome => Ok(outcome?),
        }
    }

    pub fn plan(&self, pass: Pass) -> Result<Plans> {
        self.planner().plans(pass)
    }

    fn planner(&self) -> Planner<'_> {
        let Model { device, config, shapes, .. } = self.model;
        Planner { device, config, shapes, cache: &self.cache, sampling: self.sampling }
    }

    /// Has a graph for each of these passes, which hand results to one another in the scratch. They compile together.
    pub fn capture(&mut self, passes: &[Pass]) -> Result<()> {
        if self.generation == self.cache.generation() && passes.iter().all(|pass| self.graphs.contains_key(pass)) {
            return Ok(());
        }
        passes.iter().try_for_each(|pass| self.cache.prepare(&self.stream, pass.step()))?;
        let (model, cache, planner) = (self.model, &self.cache, self.planner());
        let plans = passes.par_iter().map(|&pass| planner.plans(pass)).collect::<Result<Vec<_>>>()?;

        let room = plans.iter().fold(self.scratch.room, Room::with);
        if room != self.scratch.room || self.generation != cache.generation() || self.graphs.len() > MAX_GRAPHS {
            self.drop_graphs()?;
        }
        if room != self.scratch.room {
            // The old buffers go before the new ones come.
            self.scratch = Scratch::new(model, Room::default())?;
            self.scratch = Scratch::new(model, room)?;
        }
        let Self { stream, graphs, inputs, scratch, cache, .. } = self;
        for plans in &plans {
            if let Entry::Vacant(entry) = graphs.entry(plans.pass) {
                entry.insert(stream.capture(|| forward(stream, model, plans, inputs, scratch, cache))?);
            }
        }
        Ok(())
    }

    pub fn graph(&mut self, pass: Pass) -> Result<&Graph> {
        self.capture(&[pass])?;
        Ok(&self.graphs[&pass])
    }

    pub fn launch(&mut self, pass: Pass) -> Result<()> {
        self.capture(&[pass])?;
        Ok(self.stream.replay(&self.graphs[&pass])?)
    }

    /// Enqueues a pass over the next tokens of one sequence.
    pub fn launch_chunk(&mut self, pass: Pass, sequence: SequenceId, tokens: &[u32]) -> Result<()> {
        self.begin(|cache, stream| cache.begin(stream, pass.step(), &[(sequence, tokens.len())]))?;
        self.set_ids(pass, tokens.iter().copied())?;
        self.launch(pass)
    }

    /// Hands one row of the chunk that was just filled to the pass that finishes it.
    pub fn keep_row(&mut self, row: usize) -> Result<()> {
        let (Scratch { hidden, last_hidden, .. }, width) = (&mut self.scratch, self.model.config.hidden);
        Ok(self.stream.copy(hidden.slice(row * width..(row + 1) * width)?, last_hidden.view_mut())?)
    }

    pub fn set_ids(&mut self, pass: Pass, ids: impl Iterator<Item = u32>) -> Result<()> {
        upload(&self.stream, &mut self.staged, &mut self.inputs.ids, ids, pass.rows)
    }

    pub fn set_seeds(&mut self, pass: Pass, seeds: impl Iterator<Item = u32>) -> Result<()> {
        upload(&self.stream, &mut self.staged, &mut self.inputs.seeds, seeds, pass.rows)
    }

    /// Asks for the ids that the last pass drew, as many as a step can have.
    pub fn request_ids(&self, readback: &mut Readback<u32>) -> Result<()> {
        Ok(readback.request(&self.stream, self.inputs.ids.slice(0..self.inputs.seeds.len())?)?)
    }

    /// Waits for the last pass, and reads the first id that it drew.
    pub fn read_id(&self) -> Result<u32> {
        Ok(self.stream.to_vec(self.inputs.ids.slice(0..1)?)?[0])
    }

    /// Waits for the last pass, and reads its logits from row `first` on.
    pub fn read_logits(&self, first: usize, logits: &mut [f32]) -> Result<()> {
        let start = first * self.model.config.vocabulary;
        Ok(self.stream.read(self.scratch.logits.slice(start..start + logits.len())?, logits)?)
    }

    pub fn scratch_bytes(&self) -> usize {
        self.inputs.bytes() + self.scratch.bytes(&self.model.config) + self.cache.memory().scratch
    }

    fn drop_graphs(&mut self) -> Result<()> {
        self.stream.synchronize()?;
        self.graphs.clear();
        self.generation = self.cache.generation();
        Ok(())
    }
}

impl Drop for Runner<'_> {
    fn drop(&mut self) {
        // A step that ran ahead still writes to this memory. Nobody is left to hear of a failure.
        let _ = self.stream.synchronize();
    }
}

/// Zeros fill the rows that are left over.
fn upload(
    stream: &Stream,
    staged: &mut Vec<u32>,
    to: &mut Buffer<u32>,
    words: impl Iterator<Item = u32>,
    rows: usize,
) -> Result<()> {
    staged.clear();
    staged.extend(words.chain(repeat(0)).take(rows));
    Ok(stream.write(to.slice_mut(0..staged.len())?, staged)?)
}
