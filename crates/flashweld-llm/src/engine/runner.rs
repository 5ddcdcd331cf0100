//! A session's side on the device: it plans and captures passes when they are first needed, and gives them their input.

use std::{
    collections::{HashMap, hash_map::Entry},
    iter::repeat,
};

use flashweld::{Buffer, Graph, NO_POSITION, Readback, Sampling, Stream};
use rayon::prelude::*;

use super::{
    Model,
    cache::Cache,
    forward::{Inputs, Room, Scratch, forward},
    pass::{Pass, Sizes},
    plans::Plans,
};
use crate::Result;

/// Without padding every length is a pass of its own, so graphs are dropped when there are more than this.
const MAX_GRAPHS: usize = 128;

pub(super) struct Runner<'a> {
    pub model: &'a Model,
    pub stream: Stream,
    /// They hold the addresses of the cache and the scratch, and go when either moves.
    graphs: HashMap<Pass, Graph>,
    cache: Cache,
    inputs: Inputs,
    scratch: Scratch,
    sampling: Sampling,
    /// The words of an upload.
    staged: Vec<u32>,
}

impl<'a> Runner<'a> {
    pub fn new(model: &'a Model, sizes: Sizes, sampling: Sampling) -> Result<Self> {
        Ok(Self {
            model,
            stream: model.device.stream()?,
            graphs: HashMap::new(),
            cache: Cache::new(model, sizes.sequences, sizes.context)?,
            inputs: Inputs::new(&model.device, sizes)?,
            scratch: Scratch::new(model, Room::default())?,
            sampling,
            staged: Vec::new(),
        })
    }

    /// Adds to a sequence's pages until they hold `tokens`.
    pub fn extend(&mut self, pages: &mut Vec<u32>, tokens: usize) -> Result<()> {
        self.cache.extend(&self.stream, pages, tokens, || self.graphs.clear())
    }

    /// Frees the pages that a sequence does not need for its first `tokens`.
    pub fn truncate(&mut self, pages: &mut Vec<u32>, tokens: usize) {
        self.cache.truncate(pages, tokens);
    }

    /// Makes the cache hold at least this many pages.
    pub fn reserve(&mut self, pages: usize) -> Result<()> {
        self.cache.reserve(&self.stream, pages, || self.graphs.clear())
    }

    pub fn plan(&self, pass: Pass) -> Result<Plans> {
        Plans::new(self.model, pass, self.cache.capacity, self.sampling)
    }

    /// Has a graph for each of these passes, which hand results to one another in the scratch. They compile together.
    pub fn capture(&mut self, passes: &[Pass]) -> Result<()> {
        if passes.iter().all(|pass| self.graphs.contains_key(pass)) {
            return Ok(());
        }
        let (model, pages, sampling) = (self.model, self.cache.capacity, self.sampling);
        let plans = passes.par_iter().map(|&pass| Plans::new(model, pass, pages, sampling));
        let plans = plans.collect::<Result<Vec<_>>>()?;

        let room = plans.iter().fold(self.scratch.room, Room::with);
        if room != self.scratch.room || self.graphs.len() > MAX_GRAPHS {
            self.stream.synchronize()?;
            self.graphs.clear();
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

    /// Enqueues a pass over consecutive tokens of one sequence, from position `first`.
    pub fn launch_chunk(&mut self, pass: Pass, tokens: &[u32], first: usize, pages: &[u32]) -> Result<()> {
        self.set_tokens(pass, tokens.iter().copied().zip(first..))?;
        self.set_pages(pass, repeat(pages))?;
        if pass.is_flash() {
            self.stream.write(self.inputs.query_offsets.view_mut(), &[0, tokens.len() as u32])?;
            self.stream.write(self.inputs.key_length.view_mut(), &[(first + tokens.len()) as u32])?;
        }
        self.launch(pass)
    }

    /// Hands one row of the chunk that was just filled to the pass that finishes it.
    pub fn keep_row(&mut self, row: usize) -> Result<()> {
        let (Scratch { hidden, last_hidden, .. }, width) = (&mut self.scratch, self.model.config.hidden);
        Ok(self.stream.copy(hidden.slice(row * width..(row + 1) * width)?, last_hidden.view_mut())?)
    }

    /// Uploads each row's id and position. The rows that are left over see no key, and are not cached.
    pub fn set_tokens(&mut self, pass: Pass, tokens: impl Iterator<Item = (u32, usize)> + Clone) -> Result<()> {
        let Self { stream, staged, inputs, .. } = self;
        upload(stream, staged, &mut inputs.ids, padded(tokens.clone().map(|(id, _)| id), 0, pass.rows))?;
        let positions = tokens.map(|(_, position)| position as u32);
        upload(stream, staged, &mut inputs.positions, padded(positions, NO_POSITION, pass.rows))
    }

    pub fn set_seeds(&mut self, pass: Pass, seeds: impl Iterator<Item = u32>) -> Result<()> {
        upload(&self.stream, &mut self.staged, &mut self.inputs.seeds, padded(seeds, 0, pass.rows))
    }

    /// Uploads the page table, from the pages of each of its rows.
    pub fn set_pages<'p>(&mut self, pass: Pass, rows: impl Iterator<Item = &'p [u32]>) -> Result<()> {
        let entries = rows.flat_map(|pages| padded(pages.iter().copied(), 0, pass.table_width));
        let table = padded(entries, 0, pass.table_rows() * pass.table_width);
        upload(&self.stream, &mut self.staged, &mut self.inputs.page_table, table)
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

    pub fn cache_bytes(&self) -> usize {
        self.cache.bytes()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.inputs.bytes() + self.scratch.bytes()
    }
}

impl Drop for Runner<'_> {
    fn drop(&mut self) {
        // A step that ran ahead still writes to this memory. Nobody is left to hear of a failure.
        let _ = self.stream.synchronize();
    }
}

fn padded(words: impl Iterator<Item = u32>, filler: u32, len: usize) -> impl Iterator<Item = u32> {
    words.chain(repeat(filler)).take(len)
}

fn upload(
    stream: &Stream,
    staged: &mut Vec<u32>,
    to: &mut Buffer<u32>,
    words: impl Iterator<Item = u32>,
) -> Result<()> {
    staged.clear();
    staged.extend(words);
    Ok(stream.write(to.slice_mut(0..staged.len())?, staged)?)
}
