//! Sequences that are fed, scored and extended over one cache.

use std::ops::ControlFlow;

use flashweld::{Readback, Sampling, Stream};

use super::{
    Model,
    cache::{Cache, Sequence},
    pass::Pass,
    plans::{Ending, Plans},
};
use crate::{Config, Error, Result, error::ensure};

/// The most tokens in a sequence.
pub const MAX_CONTEXT: usize = 1 << 22;
/// The most sequences in a session, and the most tokens in a prompt chunk.
pub const MAX_SEQUENCES: usize = 1024;

/// What a [`Session`] is planned for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Options {
    /// The sequences that a step decodes together.
    pub sequences: usize,
    /// The most tokens in each, or `None` for [`Config::default_context`]. Pages are allocated as they are needed.
    pub context: Option<usize>,
    /// The tokens of a prompt that one pass takes. A shorter tail is padded.
    pub chunk_tokens: usize,
    /// How tokens are drawn.
    pub sampling: Sampling,
}

impl Default for Options {
    fn default() -> Self {
        Self { sequences: 1, context: None, chunk_tokens: 16, sampling: Sampling::GREEDY }
    }
}

impl Options {
    /// Refuses what [`Session::new`] would, without the weights, and returns the context.
    pub fn validate(&self, config: &Config) -> Result<usize> {
        let context = self.context.unwrap_or(config.default_context());
        for (what, count, limit) in [
            ("the context", context, MAX_CONTEXT),
            ("the number of sequences", self.sequences, MAX_SEQUENCES),
            ("the length of a prompt chunk", self.chunk_tokens, MAX_SEQUENCES),
        ] {
            ensure!((1..=limit).contains(&count), Error::Request(format!("{what} must be 1 to {limit}, not {count}")));
        }
        if let Some(window) = config.window.filter(|&window| window < context) {
            let reason = format!("sliding-window attention is not supported, so the context can be at most {window}");
            return Err(Error::Request(reason));
        }
        self.sampling.validate()?;
        Ok(context)
    }
}

/// Why [`Session::generate`] returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The callback asked for it.
    Asked,
    /// As many tokens were drawn as were allowed.
    Limit,
    /// A sequence filled the context.
    ContextFull,
}

/// A fixed number of sequences, with their cache, on a stream of their own.
pub struct Session<'a> {
    model: &'a Model,
    /// One token of each sequence.
    step: Pass,
    /// A chunk of one sequence.
    prompt: Pass,
    /// The same with logits, planned on first use.
    scoring: Option<Pass>,
    cache: Cache,
    /// Steps take turns with these, so that one can be enqueued before the last one's tokens are read.
    drawn: [Readback<u32>; 2],
    stream: Stream,
}

impl<'a> Session<'a> {
    /// Plans the model's kernels, and starts with empty sequences.
    pub fn new(model: &'a Model, options: &Options) -> Result<Self> {
        let (context, device) = (options.validate(&model.config)?, &model.device);
        let (step, prompt) = rayon::join(
            || Plans::new(model, options.sequences, Ending::Sample(options.sampling)),
            || Plans::new(model, options.chunk_tokens, Ending::Cache),
        );
        let cache = Cache::new(model, options.sequences, context)?;
        Ok(Self {
            model,
            step: Pass::new(model, &cache, step?)?,
            prompt: Pass::new(model, &cache, prompt?)?,
            scoring: None,
            cache,
            drawn: [Readback::new(device, options.sequences)?, Readback::new(device, options.sequences)?],
            stream: device.stream()?,
        })
    }

    /// Appends a prompt to each sequence, then draws up to `limit` tokens for each. `accept` gets each step's
    /// tokens, one for each sequence. The last tokens drawn are not in the cache: to go on, start the next prompts
    /// with them.
    ///
    /// A step allocates and uploads nothing, unless a sequence enters a new page.
    pub fn generate(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        limit: usize,
        mut accept: impl FnMut(&[u32]) -> ControlFlow<()>,
    ) -> Result<Stop> {
        let prompts: Vec<&[u32]> = prompts.iter().map(AsRef::as_ref).collect();
        let (given, sequences) = (prompts.len(), self.step.tokens());
        ensure!(given == sequences, Error::Request(format!("{given} prompts were given for {sequences} sequences")));
        for (sequence, prompt) in prompts.iter().enumerate() {
            ensure!(!prompt.is_empty(), Error::Request("the prompt is empty".into()));
            self.admit(sequence, prompt)?;
        }
        // The last token of a prompt goes through the first step, which draws its successor.
        let held_back = usize::from(limit > 0);
        self.make_room(|sequence| prompts[sequence].len())?;
        for (sequence, prompt) in prompts.iter().enumerate() {
            self.feed(sequence, &prompt[..prompt.len() - held_back])?;
        }
        let lengths = self.cache.sequences.iter().map(|sequence| sequence.len);
        let steps = limit.min(self.cache.context - lengths.clone().fold(0, usize::max));
        self.step.set_input(&self.stream, prompts.iter().map(|prompt| prompt[prompt.len() - 1]).zip(lengths))?;

        let (ahead, mut launched) = (usize::from(self.drawn[0].is_asynchronous()), 0);
        for step in 0..steps {
            while launched < steps.min(step + 1 + ahead) {
                self.launch_step(launched % 2)?;
                launched += 1;
            }
            let tokens = self.drawn[step % 2].collect()?;
            ensure!(!tokens.contains(&u32::MAX), Error::NotFinite);
            if accept(tokens).is_break() {
                self.cache.sequences.iter_mut().for_each(|sequence| sequence.len -= launched - (step + 1));
                return Ok(Stop::Asked);
            }
        }
        Ok(if steps == limit { Stop::Limit } else { Stop::ContextFull })
    }

    fn launch_step(&mut self, turn: usize) -> Result<()> {
        self.make_room(|_| 1)?;
        self.step.launch(&self.stream, self.model, &mut self.cache, |row| row)?;
        self.cache.sequences.iter_mut().for_each(|sequence| sequence.len += 1);
        Ok(self.drawn[turn].request(&self.stream, self.step.ids.view())?)
    }

    /// Runs one decode step on the given token of each sequence, and returns each sequence's logits in turn.
    pub fn step(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        self.generate(&tokens.chunks(1).collect::<Vec<_>>(), 1, |_| ControlFlow::Continue(()))?;
        Ok(self.stream.to_vec(self.step.logits.view())?)
    }

    /// Appends tokens to a sequence. It may return before the device has finished.
    pub fn feed(&mut self, sequence: usize, tokens: &[u32]) -> Result<()> {
        self.prepare(sequence, tokens)?;
        let Self { prompt, stream, model, cache, .. } = self;
        tokens.chunks(prompt.tokens()).try_for_each(|chunk| launch_chunk(prompt, stream, model, cache, sequence, chunk))
    }

    /// Appends tokens to a sequence, and shows `visit` the logits after each, with the token's index in `tokens`.
    pub fn score(&mut self, sequence: usize, tokens: &[u32], mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        self.prepare(sequence, tokens)?;
        let Self { scoring, stream, model, cache, .. } = self;
        let (width, vocabulary) = (self.prompt.tokens(), model.config.vocabulary);
        let pass = match scoring {
            Some(pass) => pass,
            None => scoring.insert(Pass::new(model, cache, Plans::new(model, width, Ending::Logits)?)?),
        };
        let mut logits = vec![0.0; width * vocabulary];
        for (first, chunk) in (0..).step_by(width).zip(tokens.chunks(width)) {
            launch_chunk(pass, stream, model, cache, sequence, chunk)?;
            stream.read(pass.logits.view(), &mut logits)?;
            (first..first + chunk.len()).zip(logits.chunks(vocabulary)).for_each(|(index, row)| visit(index, row));
        }
        Ok(())
    }

    /// Allocates pages for `tokens` more tokens in every sequence, and captures the graphs, so that neither happens
    /// while they are generated.
    pub fn reserve(&mut self, tokens: usize) -> Result<()> {
        (0..self.step.tokens()).try_for_each(|sequence| self.require_room(sequence, tokens))?;
        self.make_room(|_| tokens)?;
        for pass in [&mut self.step, &mut self.prompt] {
            pass.capture(&self.stream, self.model, &mut self.cache)?;
        }
        Ok(())
    }

    /// Forgets all but the first `len` tokens of every sequence. Their pages are kept.
    pub fn truncate(&mut self, len: usize) {
        self.cache.sequences.iter_mut().for_each(|sequence| sequence.len = sequence.len.min(len));
    }

    /// Waits for the device.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    /// The tokens that each sequence has in the cache.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.cache.sequences.iter().map(|sequence| sequence.len)
    }

    /// The device memory that the cache takes now.
    pub fn cache_bytes(&self) -> usize {
        self.cache.bytes()
    }

    /// The kernel launches of a decode step.
    pub fn launches_per_step(&mut self) -> Result<usize> {
        Ok(self.step.capture(&self.stream, self.model, &mut self.cache)?.launches())
    }

    /// The most kernel launches that a layer takes in a decode step.
    pub fn launches_per_layer(&self) -> usize {
        self.step.plans.launches_per_layer()
    }

    fn prepare(&mut self, sequence: usize, tokens: &[u32]) -> Result<()> {
        self.admit(sequence, tokens)?;
        self.make_room(|each| if each == sequence { tokens.len() } else { 0 })
    }

    fn admit(&self, sequence: usize, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.model.config.vocabulary;
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(Error::Request(format!("token {id} is outside the model's vocabulary of {vocabulary}")));
        }
        self.require_room(sequence, tokens.len())
    }

    fn require_room(&self, sequence: usize, tokens: usize) -> Result<()> {
        let Some(Sequence { len, .. }) = self.cache.sequences.get(sequence) else {
            return Err(Error::Request(format!("there is no sequence {sequence} among {}", self.step.tokens())));
        };
        let (needed, context) = (len.saturating_add(tokens), self.cache.context);
        ensure!(needed <= context, Error::ContextFull { needed, context });
        Ok(())
    }

    fn make_room(&mut self, extra_tokens: impl Fn(usize) -> usize) -> Result<()> {
        let passes = [&mut self.step, &mut self.prompt].into_iter().chain(&mut self.scoring);
        self.cache.make_room(&self.stream, extra_tokens, || passes.for_each(|pass| pass.graph = None))
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        // A step that ran ahead still writes to this session's memory. Nobody is left to hear of a failure.
        let _ = self.stream.synchronize();
    }
}

/// Enqueues a pass over consecutive tokens of one sequence, which already has their pages.
fn launch_chunk(
    pass: &mut Pass,
    stream: &Stream,
    model: &Model,
    cache: &mut Cache,
    sequence: usize,
    tokens: &[u32],
) -> Result<()> {
    pass.set_input(stream, tokens.iter().copied().zip(cache.sequences[sequence].len..))?;
    pass.launch(stream, model, cache, |_| sequence)?;
    cache.sequences[sequence].len += tokens.len();
    Ok(())
}
