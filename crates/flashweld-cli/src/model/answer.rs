//! Shows an answer while it is made, and what it took.

use std::{
    io::{self, Write, stdout},
    ops::ControlFlow,
    time::Duration,
};

use anstream::eprintln;
use anyhow::{Context, Result};
use flashweld::{Device, Sampling};
use flashweld_llm::{Answer, Ending, Event};
use indicatif::ProgressBar;

use crate::progress::{Planning, progress_bar};

/// What is on the screen for one answer.
pub struct Screen<'a> {
    device: &'a Device,
    planning: Option<Planning>,
    reading: Option<ProgressBar>,
    written: io::Result<()>,
}

impl<'a> Screen<'a> {
    pub fn new(device: &'a Device) -> Self {
        Self { device, planning: None, reading: None, written: Ok(()) }
    }

    /// Breaks once stdout takes no more.
    pub fn show(&mut self, event: Event<'_>) -> ControlFlow<()> {
        self.planning = None;
        match event {
            Event::Planning => self.planning = Some(Planning::on(self.device)),
            Event::Reading { done, total } => {
                let bar = self.reading.get_or_insert_with(|| progress_bar("{pos} of {len} tokens"));
                bar.set_message("reading the prompt");
                bar.set_length(total as u64);
                bar.set_position(done as u64);
            }
            Event::Text(text) => self.write(text),
        }
        if self.written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    /// Ends the answer's line.
    pub fn finish(mut self) -> Result<()> {
        self.write("\n");
        self.written.context("cannot write the answer")
    }

    fn write(&mut self, text: &str) {
        self.reading = None;
        if self.written.is_ok() {
            self.written = stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush());
        }
    }
}

/// Says on stderr why an answer was cut short, and how fast it came.
pub fn report(answer: &Answer, context: usize, sampling: &Sampling) {
    let &Answer { cached_tokens, read_tokens, drawn_tokens, .. } = answer;
    match answer.ending {
        Ending::Finished | Ending::StopString | Ending::Interrupted => {}
        Ending::Limit => eprintln!("note: stopped after {drawn_tokens} tokens; -n allows more"),
        Ending::ContextFull => {
            eprintln!("note: stopped because the context of {context} tokens is full; see --context")
        }
    }
    if drawn_tokens == 0 {
        return;
    }
    let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64();
    let mut line = format!("prompt: {read_tokens} tokens at {:.1}/s", rate(read_tokens, answer.reading_time));
    if cached_tokens > 0 {
        line += &format!(", after {cached_tokens} cached");
    }
    // The first token's time is the prompt's, so an answer of one token has no rate.
    if drawn_tokens > 1 {
        line += &format!("; answer: {drawn_tokens} tokens at {:.1}/s", rate(drawn_tokens - 1, answer.drawing_time));
    }
    if sampling.temperature > 0.0 {
        line += &format!("; seed: {}", sampling.seed);
    }
    eprintln!("{line}");
}
