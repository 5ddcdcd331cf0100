//! A conversation that remembers its turns.

use std::ops::ControlFlow;

use super::{Answer, Event, Generator, Limits, Message, Prompt};
use crate::Result;

/// A conversation with a model. Each turn reads only what the cache does not hold.
pub struct Chat<'a> {
    generator: Generator<'a>,
    system: Option<String>,
    /// Each question and its answer.
    turns: Vec<[String; 2]>,
}

impl<'a> Chat<'a> {
    /// Starts a conversation. Without a system message, the template's own applies, if it has one.
    pub fn new(generator: Generator<'a>, system: Option<&str>) -> Self {
        Self { generator, system: system.map(str::to_owned), turns: Vec::new() }
    }

    /// The conversation so far.
    pub fn messages(&self) -> Vec<Message<'_>> {
        messages(&self.system, &self.turns).collect()
    }

    /// Answers as [`Generator::generate`] does. A turn that fails, or is interrupted before any token, is forgotten.
    pub fn say(
        &mut self,
        question: &str,
        limits: &Limits,
        watch: impl FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<Answer> {
        let asked = Message { role: "user", content: question };
        let messages: Vec<_> = messages(&self.system, &self.turns).chain([asked]).collect();
        let answer = self.generator.generate(Prompt::Chat(&messages), limits, watch)?;
        if answer.drawn_tokens > 0 {
            self.turns.push([question.into(), answer.text.clone()]);
        }
        Ok(answer)
    }

    /// Forgets every turn, and keeps the system message.
    pub fn clear(&mut self) {
        self.turns.clear();
    }
}

fn messages<'a>(system: &'a Option<String>, turns: &'a [[String; 2]]) -> impl Iterator<Item = Message<'a>> {
    let turns = turns.iter().flat_map(|turn| ["user", "assistant"].into_iter().zip(turn));
    system.iter().map(|content| ("system", content)).chain(turns).map(|(role, content)| Message { role, content })
}
