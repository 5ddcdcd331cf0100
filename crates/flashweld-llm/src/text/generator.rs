//! Text in, text out: one sequence whose cache serves every prompt that starts like the last.

use std::{
    ops::ControlFlow,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use flashweld::Device;

use super::{Prompt, Tokenizer, stops::Stops};
use crate::{Checkpoint, Error, Model, Options, Progress, Quantization, Result, SequenceId, Session, error::ensure};

/// A model with its tokenizer.
pub struct TextModel {
    /// The weights.
    pub model: Model,
    /// The tokenizer and the chat template.
    pub tokenizer: Tokenizer,
}

impl TextModel {
    /// Loads a GGUF file or a folder as [`Model::load`] does, and builds its tokenizer meanwhile.
    pub fn load(
        device: &Device,
        path: &Path,
        quantization: Option<Quantization>,
        report: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::open(path));
            let model = Model::load(device, &checkpoint, quantization, report)?;
            Ok(Self { model, tokenizer: tokenizer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))? })
        })
    }

    /// Starts a generator with an empty cache.
    pub fn generator(&self, options: &Options) -> Result<Generator<'_>> {
        Generator::new(&self.model, &self.tokenizer, options)
    }
}

/// What ends an answer, besides the model's end tokens and a full context.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Limits {
    /// The most tokens to draw.
    pub tokens: usize,
    /// The answer ends before the first of these.
    pub stops: Vec<String>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { tokens: 4096, stops: Vec::new() }
    }
}

/// What happens while an answer is made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event<'a> {
    /// Kernels that the prompt needs are being planned. A GPU compiles those that it has not seen, which takes seconds.
    Planning,
    /// The prompt is being read.
    Reading {
        /// The tokens so far.
        done: usize,
        /// The tokens that were not in the cache.
        total: usize,
    },
    /// A token has added these whole characters to the answer, which may be none.
    Text(&'a str),
}

/// Why an answer ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The model drew one of its end tokens.
    Finished,
    /// It wrote one of [`Limits::stops`].
    StopString,
    /// It drew [`Limits::tokens`].
    Limit,
    /// It filled the context.
    ContextFull,
    /// The callback asked for it.
    Interrupted,
}

/// What a model wrote, and what that took.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Answer {
    /// All the text that the events had.
    pub text: String,
    /// Why it ends there.
    pub ending: Ending,
    /// The prompt's tokens that were in the cache already.
    pub cached_tokens: usize,
    /// Its other tokens.
    pub read_tokens: usize,
    /// The tokens that were drawn, with any end token.
    pub drawn_tokens: usize,
    /// The time from the end of planning to the first token.
    pub reading_time: Duration,
    /// The time from the first token to the last.
    pub drawing_time: Duration,
}

/// Answers prompts one after another. What a prompt shares with the last prompt and answer is not read again.
pub struct Generator<'a> {
    tokenizer: &'a Tokenizer,
    session: Session<'a>,
    sequence: SequenceId,
    context: usize,
    /// The tokens that the sequence has cached, and perhaps some that it was about to.
    tokens: Vec<u32>,
}

impl<'a> Generator<'a> {
    /// Starts with an empty cache.
    pub fn new(model: &'a Model, tokenizer: &'a Tokenizer, options: &Options) -> Result<Self> {
        let mut session = Session::new(model, &Options { sequences: 1, ..*options })?;
        let (sequence, context) = (session.open(0)?, options.validate(model.config())?);
        Ok(Self { tokenizer, session, sequence, context, tokens: Vec::new() })
    }

    /// The most tokens of prompt and answer together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Answers a prompt, and shows `watch` each event. It can interrupt the answer by breaking.
    pub fn generate(
        &mut self,
        prompt: Prompt<'_>,
        limits: &Limits,
        mut watch: impl FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<Answer> {
        ensure!(!limits.stops.iter().any(String::is_empty), Error::Request("a stop string cannot be empty".into()));
        let starts_text = matches!(prompt, Prompt::Chat(_)) && self.tokenizer.marks_first_word()?;
        let prompt = self.tokenizer.encode(prompt)?;
        ensure!(!prompt.is_empty(), Error::Request("the prompt is empty".into()));
        ensure!(prompt.len() <= self.context, Error::ContextFull { needed: prompt.len(), context: self.context });

        let cached_tokens = self.rewind(&prompt)?;
        let mut answer = Answer {
            text: String::new(),
            ending: if limits.tokens == 0 { Ending::Limit } else { Ending::Interrupted },
            cached_tokens,
            read_tokens: prompt.len() - cached_tokens,
            drawn_tokens: 0,
            reading_time: Duration::ZERO,
            drawing_time: Duration::ZERO,
        };
        if limits.tokens == 0 || watch(Event::Planning).is_break() {
            return Ok(answer);
        }
        self.session.prepare(&prompt[cached_tokens..])?;
        let start = Instant::now();
        if let Some(first) = self.read(&prompt[cached_tokens..], &mut watch)? {
            answer.reading_time = start.elapsed();
            self.draw(first, starts_text, limits, &mut answer, &mut watch)?;
            answer.drawing_time = start.elapsed() - answer.reading_time;
        }
        Ok(answer)
    }

    /// Keeps of the cache what `prompt` starts with, and returns its length. The last token must give logits again.
    fn rewind(&mut self, prompt: &[u32]) -> Result<usize> {
        let shared = self.tokens.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(old, new)| old == new).count();
        let kept = self.session.rewind(self.sequence, shared)?;
        self.tokens = prompt.to_vec();
        Ok(kept)
    }

    /// Reads tokens a chunk at a time, and returns the first one drawn after them unless it is interrupted.
    fn read(&mut self, tokens: &[u32], watch: &mut impl FnMut(Event<'_>) -> ControlFlow<()>) -> Result<Option<u32>> {
        let (total, mut done) = (tokens.len(), 0);
        for chunk in tokens.chunks(self.session.chunk_tokens()) {
            if watch(Event::Reading { done, total }).is_break() {
                break;
            }
            done += chunk.len();
            if done == total {
                return self.session.prompt(self.sequence, chunk).map(Some);
            }
            self.session.feed(self.sequence, chunk)?;
            self.session.synchronize()?;
        }
        Ok(None)
    }

    /// `starts_text` drops a space before the first word.
    fn draw(
        &mut self,
        mut token: u32,
        mut starts_text: bool,
        limits: &Limits,
        answer: &mut Answer,
        watch: &mut impl FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let (mut stream, mut stops) = (self.tokenizer.stream(&self.tokens), Stops::new(&limits.stops));
        let mut draws = Vec::new();
        answer.ending = loop {
            answer.drawn_tokens += 1;
            if self.tokenizer.is_end(token) {
                break Ending::Finished;
            }
            let piece = stream.push(token);
            let piece = piece.strip_prefix(' ').filter(|_| starts_text).unwrap_or(&piece);
            starts_text = false;
            let flow = watch(Event::Text(stops.push(piece)));
            if stops.found() {
                break Ending::StopString;
            } else if flow.is_break() {
                break Ending::Interrupted;
            } else if answer.drawn_tokens == limits.tokens {
                break Ending::Limit;
            }
            self.tokens.push(token);
            self.session.step(&mut draws)?;
            token = match draws.pop().expect("a step draws for the sequence that is running").token {
                Err(Error::ContextFull { .. }) => break Ending::ContextFull,
                drawn => drawn?,
            };
        };
        _ = watch(Event::Text(stops.release_all()));
        answer.text = stops.into_text();
        Ok(())
    }
}
