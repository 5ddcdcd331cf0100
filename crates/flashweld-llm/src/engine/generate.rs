//! Answers any number of prompts, with as many at once as a session holds.

use std::{collections::HashMap, ops::ControlFlow};

use super::{Draw, SequenceId, Session};
use crate::{Error, Result, error::ensure};

/// Why an answer of [`Session::generate`] ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The callback asked for it.
    Asked,
    /// As many tokens were drawn as were allowed.
    Limit,
    /// The sequence filled the context.
    ContextFull,
}

impl Session<'_> {
    /// Draws up to `limit` tokens for each prompt, and gives each token to `accept` with its prompt's index, which is
    /// also its sequence's seed. When an answer ends, the next prompt takes its place. The session must be empty, and
    /// is left so. A bad prompt is refused before any is answered.
    pub fn generate(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        limit: usize,
        accept: impl FnMut(usize, u32) -> ControlFlow<()>,
    ) -> Result<Vec<Stop>> {
        ensure!(self.sequences.is_empty(), Error::Request("generating needs a session with no sequences".into()));
        prompts.iter().try_for_each(|prompt| self.require_prompt(0, prompt.as_ref()))?;
        let mut stops = vec![Stop::Limit; prompts.len()];
        let outcome = if limit > 0 { self.answer(prompts, limit, accept, &mut stops) } else { Ok(()) };
        while let Some(unfinished) = self.sequences.last() {
            self.remove(unfinished.id)?;
        }
        outcome.map(|()| stops)
    }

    fn answer(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        limit: usize,
        mut accept: impl FnMut(usize, u32) -> ControlFlow<()>,
        stops: &mut [Stop],
    ) -> Result<()> {
        let (mut waiting, mut draws) = (prompts.iter().enumerate(), Vec::new());
        // Each running sequence's prompt, and the tokens that it may still draw.
        let mut running: HashMap<SequenceId, (usize, usize)> = HashMap::new();
        loop {
            if running.len() < self.sizes.sequences
                && let Some((index, prompt)) = waiting.next()
            {
                let (sequence, token) = self.add(prompt.as_ref(), index as u32)?;
                running.insert(sequence, (index, limit));
                draws.push(Draw { sequence, token: Ok(token) });
            } else if running.is_empty() {
                return Ok(());
            } else {
                self.step(&mut draws)?;
            }
            for Draw { sequence, token } in draws.drain(..) {
                let (index, left) = running.get_mut(&sequence).expect("only running sequences are in the session");
                *left -= 1;
                stops[*index] = match token.map(|token| accept(*index, token)) {
                    Ok(ControlFlow::Continue(())) if *left > 0 => continue,
                    Ok(ControlFlow::Continue(())) => Stop::Limit,
                    Ok(ControlFlow::Break(())) => Stop::Asked,
                    Err(Error::ContextFull { .. }) => Stop::ContextFull,
                    Err(error) => return Err(error),
                };
                running.remove(&sequence);
                self.remove(sequence)?;
            }
        }
    }
}
