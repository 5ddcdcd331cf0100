//! Decode steps: one token of every sequence that is not paused.
//!
//! A step leaves the next ids and positions on the device. So while the same sequences go on, the next step needs no
//! upload, and can be enqueued before this one's tokens are read. After any change the rows are laid out anew.

use std::mem;

use flashweld::{Device, Readback};

use super::{
    Options, SequenceId, Session,
    options::is_on,
    pass::Pass,
    runner::Runner,
    session::{Sequence, drawn},
};
use crate::{Error, Result, error::ensure};

/// What a step gave one sequence.
#[derive(Debug)]
pub struct Draw {
    /// The sequence.
    pub sequence: SequenceId,
    /// Its next token, or [`Error::ContextFull`] or [`Error::NotFinite`], which pause it and leave the others alone.
    pub token: Result<u32>,
}

pub(super) struct Steps {
    /// The ids of the step that is read next, and of the one after it.
    drawn: [Readback<u32>; 2],
    runs_ahead: bool,
    /// Whether a step has been enqueued and not read.
    is_ahead: bool,
    /// Whether the device's inputs are those of a further step of all the sequences that are not paused.
    is_steady: bool,
}

impl Steps {
    pub fn new(device: &Device, options: &Options) -> Result<Self> {
        let drawn = [Readback::new(device, options.sequences)?, Readback::new(device, options.sequences)?];
        let runs_ahead = is_on(options.run_ahead, drawn[0].is_asynchronous());
        Ok(Self { drawn, runs_ahead, is_ahead: false, is_steady: false })
    }

    /// Notes that a sequence has changed, or that another pass has used the device's inputs.
    pub fn interrupt(&mut self) {
        self.is_steady = false;
    }
}

impl Session<'_> {
    /// Draws the next token of each sequence that is not paused, and replaces the contents of `draws` with them. A
    /// sequence that joined while a step was running ahead is first in the call after this one.
    ///
    /// It allocates and uploads nothing, unless the sequences have changed or one enters a new page.
    pub fn step(&mut self, draws: &mut Vec<Draw>) -> Result<()> {
        draws.clear();
        let context = self.sizes.context;
        // Both are false until the step has been read, so that one that fails can be tried again.
        let is_running = mem::take(&mut self.steps.is_ahead) && members(&self.sequences).next().is_some();
        let mut is_steady = mem::take(&mut self.steps.is_steady);

        if !is_running {
            if !is_steady {
                let mut rows = 0..;
                for each in &mut self.sequences {
                    each.row = each.next.filter(|_| each.len < context).and_then(|_| rows.next());
                }
            }
            if members(&self.sequences).next().is_some() {
                self.launch_step(0, is_steady)?;
                is_steady = true;
            }
        }
        let is_ahead =
            self.steps.runs_ahead && is_steady && members(&self.sequences).all(|each| each.len + 1 < context);
        if is_ahead {
            self.launch_step(1, true)?;
        }

        let ids = self.steps.drawn[0].collect()?;
        for each in &mut self.sequences {
            let token = match each.row {
                Some(row) => drawn(ids[row]),
                None if each.next.is_some() && each.len == context => {
                    Err(Error::ContextFull { needed: context + 1, context })
                }
                None => continue,
            };
            each.len += usize::from(each.row.is_some());
            each.next = token.as_ref().ok().copied();
            if token.is_err() || each.len == context {
                (each.row, is_steady) = (None, false);
            }
            draws.push(Draw { sequence: each.id, token });
        }
        self.steps.drawn.reverse();
        (self.steps.is_ahead, self.steps.is_steady) = (is_ahead, is_steady);
        Ok(())
    }

    /// Appends one given token to each of some sequences in a decode step, pauses them, and returns their logits in turn.
    /// Those are as they came, even if NaN, so that one sequence's damage does not hide the others' logits.
    pub fn score_step(&mut self, tokens: &[(SequenceId, u32)]) -> Result<Vec<f32>> {
        let mut indices = Vec::new();
        for &(sequence, id) in tokens {
            let index = self.admit(sequence, &[id])?;
            ensure!(!indices.contains(&index), Error::Request(format!("{sequence} was given twice for one step")));
            indices.push(index);
        }
        ensure!(!tokens.is_empty(), Error::Request("a step needs at least one token".into()));
        for &index in &indices {
            self.pause(index);
        }
        let rows = indices.iter().map(|&index| &self.sequences[index]);
        let pass = self.step_pass(rows.clone(), 0);
        begin_step(&mut self.runner, pass, rows)?;
        self.runner.set_ids(pass, tokens.iter().map(|&(_, id)| id))?;
        self.runner.launch(pass)?;

        let mut logits = vec![0.0; tokens.len() * self.runner.model.config.vocabulary];
        self.runner.read_logits(0, &mut logits)?;
        indices.iter().for_each(|&index| self.sequences[index].len += 1);
        Ok(logits)
    }

    /// The kernel launches of a step of all the sequences that the session can hold.
    pub fn launches_per_step(&mut self) -> Result<usize> {
        Ok(self.runner.graph(self.sizes.step(self.sizes.sequences, 1))?.launches())
    }

    /// The most kernel launches that a layer takes in such a step.
    pub fn launches_per_layer(&self) -> Result<usize> {
        Ok(self.runner.plan(self.sizes.step(self.sizes.sequences, 1))?.launches_per_layer())
    }

    /// Enqueues a step of the sequences that have rows, after `unread` (0 or 1) that are enqueued already.
    fn launch_step(&mut self, unread: usize, is_steady: bool) -> Result<()> {
        let rows = members(&self.sequences);
        let pass = self.step_pass(rows.clone(), unread);
        if is_steady {
            self.runner.begin(|cache, stream| cache.advance(stream, pass.step()))?;
        } else {
            begin_step(&mut self.runner, pass, rows.clone())?;
            self.runner.set_ids(pass, rows.clone().filter_map(|each| each.next))?;
            self.runner.set_seeds(pass, rows.map(|each| each.seed))?;
        }
        self.runner.launch(pass)?;
        self.runner.request_ids(&mut self.steps.drawn[unread])
    }

    fn step_pass<'s>(&self, rows: impl Iterator<Item = &'s Sequence> + Clone, unread: usize) -> Pass {
        self.sizes.step(rows.clone().count(), rows.map(|each| each.len).fold(0, usize::max) + unread + 1)
    }
}

/// Gives each row its next position, in place of any token that ran ahead.
fn begin_step<'s>(runner: &mut Runner<'_>, pass: Pass, rows: impl Iterator<Item = &'s Sequence>) -> Result<()> {
    let appended = rows.map(|each| runner.cache.truncate(each.id, each.len).map(|()| (each.id, 1)));
    let appended = appended.collect::<flashweld::Result<Vec<_>>>()?;
    runner.begin(|cache, stream| cache.begin(stream, pass.step(), &appended))
}

/// The sequences that have rows, in the order of those.
fn members(sequences: &[Sequence]) -> impl Iterator<Item = &Sequence> + Clone {
    sequences.iter().filter(|each| each.row.is_some())
}
