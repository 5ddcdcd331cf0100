//! The shapes of forward passes. A shape depends on the sequences in its pass alone, so no other changes their bits.

use std::ops::Range;

use flashweld::{CacheConfig, CacheStep, DeviceKind, KvFormat, PAGE_TOKENS};

use super::{Options, options::is_on};
use crate::{Config, Error, Result, error::ensure};

/// The default chunks. A GPU needs many tiles to keep its multiprocessors busy, and the CPU gains little past 256.
const GPU_CHUNK_TOKENS: usize = 2048;
const CPU_CHUNK_TOKENS: usize = 512;
/// What a default chunk's activations may take. The workspace adds up to half as much.
const ACTIVATION_BYTES: usize = 384 << 20;
/// What the logits of a scored chunk may take.
const LOGIT_BYTES: usize = 256 << 20;
/// Padded chunks are powers of two from the first of these to the second, and then multiples of the second.
const PADDED_TOKENS: [usize; 2] = [8, 128];
const MIN_TABLE_WIDTH: usize = 8;

/// What a pass is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Job {
    /// Caches a chunk of one sequence. It ends after the last layer's cache write, since nobody reads the rest.
    Fill,
    /// Takes the last token of a filled chunk through the last layer, and draws its successor.
    Finish,
    /// Caches a chunk of one sequence, and gives each token's logits.
    Score,
    /// Takes one token of each of several sequences, draws their successors, and moves to the next positions.
    Step,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Pass {
    pub job: Job,
    /// The tokens, padding included.
    pub rows: usize,
    /// The entries in a row of the page table.
    pub table_width: usize,
    /// [`Options::unfused_attention`].
    pub unfused: bool,
    /// The bits of [`Config::score_scale`].
    scale: u32,
}

impl Pass {
    /// What it is to the cache.
    pub fn step(&self) -> CacheStep {
        let (sequences, tokens) = if self.job == Job::Step { (self.rows, 1) } else { (1, self.rows) };
        CacheStep {
            unfused: self.unfused,
            scale: Some(f32::from_bits(self.scale)),
            ..CacheStep::new(sequences, tokens, self.table_width * PAGE_TOKENS)
        }
    }

    pub fn has_logits(&self) -> bool {
        self.job != Job::Fill
    }

    pub fn draws(&self) -> bool {
        matches!(self.job, Job::Finish | Job::Step)
    }
}

/// The sizes of a session, from which the shapes of its passes follow.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub sequences: usize,
    pub context: usize,
    pub chunk_tokens: usize,
    scored_tokens: usize,
    padded: bool,
    unfused: bool,
    scale: f32,
    kv: KvFormat,
}

impl Sizes {
    pub fn new(config: &Config, device: DeviceKind, options: &Options) -> Result<Self> {
        let (context, is_gpu) = (options.validate(config)?, device != DeviceKind::Cpu);
        let fitting = |bytes: usize, floats: usize| 1 << (bytes / (floats * size_of::<f32>())).max(1).ilog2();
        let activations = config.hidden + 3 * config.heads.widths()[0] + config.feed_forward;
        let fastest = if is_gpu { GPU_CHUNK_TOKENS } else { CPU_CHUNK_TOKENS };
        let chunk_tokens = options.chunk_tokens.unwrap_or(fastest.min(fitting(ACTIVATION_BYTES, activations)));
        let scored_tokens = chunk_tokens.min(fitting(LOGIT_BYTES, config.vocabulary));
        Ok(Self {
            sequences: options.sequences,
            context,
            chunk_tokens,
            scored_tokens,
            padded: is_on(options.padding, is_gpu),
            unfused: options.unfused_attention,
            scale: config.score_scale(),
            kv: options.kv,
        })
    }

    pub fn require_room(self, needed: usize) -> Result<()> {
        ensure!(needed <= self.context, Error::ContextFull { needed, context: self.context });
        Ok(())
    }

    /// The cache with a page for each sequence, or with those that `tokens` fill.
    pub fn cache_for(self, config: &Config, tokens: usize) -> CacheConfig {
        let Self { sequences, context, chunk_tokens, kv: format, .. } = self;
        let windows = (0..config.layers).map(|layer| config.window_of(layer).filter(|&keys| keys < context)).collect();
        let pages = tokens.div_ceil(PAGE_TOKENS).max(sequences);
        CacheConfig { heads: config.heads, format, windows, sequences, context, chunk_tokens, pages }
    }

    /// Cuts tokens that follow `cached` others into chunks, and gives the range of each with its pass.
    pub fn chunks(self, job: Job, cached: usize, tokens: usize) -> impl Iterator<Item = (Range<usize>, Pass)> {
        let most = if job == Job::Score { self.scored_tokens } else { self.chunk_tokens };
        (0..tokens).step_by(most).map(move |first| {
            let chunk = first..tokens.min(first + most);
            let rows = match chunk.len() {
                len if len == 1 || !self.padded => len,
                len if len <= PADDED_TOKENS[1] => len.next_power_of_two().max(PADDED_TOKENS[0]),
                len => len.next_multiple_of(PADDED_TOKENS[1]),
            };
            let pass = self.pass(job, rows.min(most), cached + chunk.end);
            (chunk, pass)
        })
    }

    /// The distinct passes of those chunks, and `then`.
    pub fn passes(self, job: Job, cached: usize, tokens: usize, then: impl IntoIterator<Item = Pass>) -> Vec<Pass> {
        let mut passes: Vec<Pass> = self.chunks(job, cached, tokens).map(|(_, pass)| pass).chain(then).collect();
        passes.dedup();
        passes
    }

    /// The passes that draw the first two tokens after a lone prompt.
    pub fn after_prompt(self, len: usize) -> [Pass; 2] {
        [self.finish(len), self.step(1, len + 1)]
    }

    /// The pass that finishes a sequence of `len` tokens.
    pub fn finish(self, len: usize) -> Pass {
        self.pass(Job::Finish, 1, len)
    }

    /// The step after which the longest of its sequences has `longest` tokens.
    pub fn step(self, sequences: usize, longest: usize) -> Pass {
        self.pass(Job::Step, if self.padded { self.sequences } else { sequences }, longest)
    }

    /// Flash attention divides its work by the table's width, so that is at most twice what is needed.
    fn pass(self, job: Job, rows: usize, longest: usize) -> Pass {
        let pages = longest.div_ceil(PAGE_TOKENS).next_power_of_two().max(MIN_TABLE_WIDTH);
        Pass {
            job,
            rows,
            table_width: pages.min(self.context.div_ceil(PAGE_TOKENS)),
            unfused: self.unfused,
            scale: self.scale.to_bits(),
        }
    }
}
