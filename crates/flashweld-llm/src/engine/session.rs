//! Sequences that join, are fed and scored, and leave, over one cache.

use std::iter::once;

use flashweld::{PAGE_TOKENS, SequenceId};

use super::{
    MemoryUse, Model, Options,
    pass::{Job, Pass, Sizes},
    runner::Runner,
    step::Steps,
};
use crate::{Error, Result, error::ensure};

/// The rows of logits that come to the host at once.
const READ_ROWS: usize = 16;

/// Sequences of any lengths, with their cache, on a stream of their own. They join and leave between steps, and
/// neither a sequence's logits nor its draws depend on the others.
pub struct Session<'a> {
    pub(super) runner: Runner<'a>,
    pub(super) sizes: Sizes,
    /// In the order in which they joined.
    pub(super) sequences: Vec<Sequence>,
    pub(super) steps: Steps,
}

pub(super) struct Sequence {
    pub id: SequenceId,
    pub seed: u32,
    /// The tokens that are cached, or will be once the stream catches up. A step counts once it has been read.
    pub len: usize,
    /// The token that its next step takes. Without one it is paused.
    pub next: Option<u32>,
    /// Its row in the steps that were last enqueued, if those still apply to it.
    pub row: Option<usize>,
}

impl<'a> Session<'a> {
    /// Starts with no sequence. Kernels are planned when they are first needed, or by [`Session::prepare`].
    pub fn new(model: &'a Model, options: &Options) -> Result<Self> {
        let sizes = Sizes::new(&model.config, model.device.info().kind, options)?;
        let (runner, steps) = (Runner::new(model, sizes, options)?, Steps::new(&model.device, options)?);
        Ok(Self { runner, sizes, sequences: Vec::new(), steps })
    }

    /// Adds a sequence with its prompt, and returns its first token: [`Session::open`], then [`Session::prompt`].
    pub fn add(&mut self, prompt: &[u32], seed: u32) -> Result<(SequenceId, u32)> {
        let sequence = self.open(seed)?;
        match self.prompt(sequence, prompt) {
            Ok(token) => Ok((sequence, token)),
            Err(error) => self.remove(sequence).and(Err(error)),
        }
    }

    /// Adds an empty, paused sequence. Its noise depends on `seed`, on the sampling's seed, and on the position.
    pub fn open(&mut self, seed: u32) -> Result<SequenceId> {
        let most = self.sizes.sequences;
        ensure!(
            self.sequences.len() < most,
            Error::Request(format!("the session already holds all the sequences that it was planned for: {most}"))
        );
        let id = self.runner.cache.open()?;
        self.sequences.push(Sequence { id, seed, len: 0, next: None, row: None });
        Ok(id)
    }

    /// Removes a sequence. Its pages serve the others.
    pub fn remove(&mut self, sequence: SequenceId) -> Result<()> {
        self.truncate(sequence, 0)?;
        self.sequences.retain(|each| each.id != sequence);
        Ok(self.runner.cache.free(sequence)?)
    }

    /// Appends tokens to a sequence, and draws the next one, from which its steps go on. A token that was drawn before
    /// and has not been through a step is dropped, so start with it to keep it.
    pub fn prompt(&mut self, sequence: SequenceId, tokens: &[u32]) -> Result<u32> {
        let index = self.index(sequence)?;
        self.require_prompt(self.sequences[index].len, tokens)?;
        let finish = self.sizes.finish(self.sequences[index].len + tokens.len());
        self.append(index, tokens, Job::Fill, Some(finish), |_, _| Ok(()))?;

        let (runner, sequence) = (&mut self.runner, &mut self.sequences[index]);
        runner.keep_row((tokens.len() - 1) % self.sizes.chunk_tokens)?;
        runner.begin(|cache, stream| cache.revisit(stream, finish.step(), &[sequence.id]))?;
        runner.set_seeds(finish, once(sequence.seed))?;
        runner.launch(finish)?;
        Ok(*sequence.next.insert(drawn(runner.read_id()?)?))
    }

    /// The same, but returns the logits that the token was drawn from.
    pub fn score_last(&mut self, sequence: SequenceId, tokens: &[u32]) -> Result<Vec<f32>> {
        self.prompt(sequence, tokens)?;
        let mut logits = vec![0.0; self.runner.model.config.vocabulary];
        self.runner.read_logits(0, &mut logits)?;
        Ok(logits)
    }

    /// Appends tokens to a sequence, and pauses it. It may return before the device has finished.
    pub fn feed(&mut self, sequence: SequenceId, tokens: &[u32]) -> Result<()> {
        let index = self.admit(sequence, tokens)?;
        self.append(index, tokens, Job::Fill, None, |_, _| Ok(()))
    }

    /// The same, and shows `visit` the logits after each token, with the token's index in `tokens`.
    pub fn score(&mut self, sequence: SequenceId, tokens: &[u32], mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        let (index, vocabulary) = (self.admit(sequence, tokens)?, self.runner.model.config.vocabulary);
        let (mut logits, mut visited) = (Vec::new(), 0);
        self.append(index, tokens, Job::Score, None, |runner, rows| {
            for first in (0..rows).step_by(READ_ROWS) {
                logits.resize(READ_ROWS.min(rows - first) * vocabulary, 0.0);
                runner.read_logits(first, &mut logits)?;
                ensure!(logits.iter().fold(true, |sound, &logit| sound & (logit < f32::INFINITY)), Error::NotFinite);
                for row in logits.chunks(vocabulary) {
                    visit(visited, row);
                    visited += 1;
                }
            }
            Ok(())
        })
    }

    /// Has a sequence's next step take `token`, in place of any that was drawn.
    pub fn resume(&mut self, sequence: SequenceId, token: u32) -> Result<()> {
        let index = self.admit(sequence, &[token])?;
        self.pause(index).next = Some(token);
        Ok(())
    }

    /// Forgets all but the first `len` tokens of a sequence, frees their pages, and pauses it.
    /// [`flashweld::KvCache::truncate`] says what a rollback of more than 64 tokens does.
    pub fn truncate(&mut self, sequence: SequenceId, len: usize) -> Result<()> {
        let index = self.index(sequence)?;
        let len = len.min(self.sequences[index].len);
        self.runner.cache.truncate(sequence, len)?;
        self.pause(index).len = len;
        Ok(())
    }

    /// Goes back to the first `len` tokens as [`Session::truncate`] does, or to none if a sliding window has freed keys
    /// that would be seen from there. It returns the tokens that were kept, after which the caller feeds the rest.
    pub fn rewind(&mut self, sequence: SequenceId, len: usize) -> Result<usize> {
        let len = len.min(self.cached_tokens(sequence)?);
        let kept = if self.runner.cache.can_truncate(sequence, len)? { len } else { 0 };
        self.truncate(sequence, kept).map(|()| kept)
    }

    /// The tokens that a sequence has in the cache. The last one drawn is not among them.
    pub fn cached_tokens(&self, sequence: SequenceId) -> Result<usize> {
        Ok(self.sequences[self.index(sequence)?].len)
    }

    /// Allocates pages for as many sequences of `tokens` as the session can hold, so that the cache need not move.
    pub fn reserve(&mut self, tokens: usize) -> Result<()> {
        self.sizes.require_room(tokens)?;
        // A step that runs ahead takes one more token.
        self.runner.reserve(self.sizes.sequences * self.sizes.context.min(tokens + 1).div_ceil(PAGE_TOKENS))
    }

    /// Compiles, allocates and captures now what [`Session::add`] of this prompt, and the step after it, will need.
    pub fn prepare(&mut self, prompt: &[u32]) -> Result<()> {
        self.sizes.require_room(prompt.len())?;
        self.runner.reserve(self.held_pages() + prompt.len().div_ceil(PAGE_TOKENS))?;
        self.runner.capture(&self.sizes.passes(Job::Fill, 0, prompt.len(), self.sizes.after_prompt(prompt.len())))
    }

    /// Waits for the device.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.runner.stream.synchronize()?)
    }

    /// The device memory in use. The cache and the scratch grow to what is needed, and do not shrink.
    pub fn memory(&self) -> MemoryUse {
        let Self { runner, .. } = self;
        MemoryUse { weights: runner.model.bytes(), cache: runner.cache.memory().pages, scratch: runner.scratch_bytes() }
    }

    /// The most tokens of a prompt that one pass takes.
    pub fn chunk_tokens(&self) -> usize {
        self.sizes.chunk_tokens
    }

    /// Enqueues admitted tokens chunk by chunk, and calls `after_chunk` with the length of each. `then` is a pass that
    /// will go on with the last chunk.
    fn append(
        &mut self,
        index: usize,
        tokens: &[u32],
        job: Job,
        then: Option<Pass>,
        mut after_chunk: impl FnMut(&Runner<'a>, usize) -> Result<()>,
    ) -> Result<()> {
        let Sequence { id, len: cached, .. } = self.sequences[index];
        // The cache grows once, before any pass is captured.
        let added = (cached + tokens.len()).div_ceil(PAGE_TOKENS) - cached.div_ceil(PAGE_TOKENS);
        self.runner.grow(self.held_pages() + added)?;
        self.runner.capture(&self.sizes.passes(job, cached, tokens.len(), then))?;
        self.pause(index);
        // A step that ran ahead, or a prompt that failed, left tokens that do not count.
        self.runner.cache.truncate(id, cached)?;
        for (chunk, pass) in self.sizes.chunks(job, cached, tokens.len()) {
            self.runner.launch_chunk(pass, id, &tokens[chunk.clone()])?;
            after_chunk(&self.runner, chunk.len())?;
        }
        self.sequences[index].len += tokens.len();
        Ok(())
    }

    /// The pages that the sequences fill, if no window frees any.
    fn held_pages(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.len.div_ceil(PAGE_TOKENS)).sum()
    }

    /// Takes a sequence out of the steps, and out of any that is running ahead.
    pub(super) fn pause(&mut self, index: usize) -> &mut Sequence {
        self.steps.interrupt();
        let sequence = &mut self.sequences[index];
        (sequence.next, sequence.row) = (None, None);
        sequence
    }

    /// Finds a sequence that can take these tokens.
    pub(super) fn admit(&self, sequence: SequenceId, tokens: &[u32]) -> Result<usize> {
        let index = self.index(sequence)?;
        self.require_fit(self.sequences[index].len, tokens).map(|()| index)
    }

    pub(super) fn require_prompt(&self, len: usize, tokens: &[u32]) -> Result<()> {
        ensure!(!tokens.is_empty(), Error::Request("the prompt is empty".into()));
        self.require_fit(len, tokens)
    }

    /// Refuses tokens that the model does not have, or that do not fit after `len` others.
    fn require_fit(&self, len: usize, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.runner.model.config.vocabulary;
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(Error::Request(format!("token {id} is outside the model's vocabulary of {vocabulary}")));
        }
        self.sizes.require_room(len + tokens.len())
    }

    fn index(&self, sequence: SequenceId) -> Result<usize> {
        let found = self.sequences.binary_search_by_key(&sequence, |each| each.id);
        found.map_err(|_| Error::Request(format!("{sequence} is not in this session")))
    }
}

/// The token that sampling gave, unless a logit was NaN or +∞.
pub(super) fn drawn(id: u32) -> Result<u32> {
    ensure!(id != u32::MAX, Error::NotFinite);
    Ok(id)
}
