//! Chat templates, rendered as transformers renders them.

use std::{borrow::Cow, fmt::Write};

use minijinja::{AutoEscape, Environment, ErrorKind, Value, context, syntax::SyntaxConfig};

use crate::{Error, Result, error::one_line};

/// A template may run this many instructions, this many more for each message, and one for each byte of the messages.
/// Making 64 bytes of text counts as one, so this bounds memory too. Real templates take a few hundred a message.
const FUEL: usize = 500_000;
const FUEL_PER_MESSAGE: usize = 20_000;

/// One turn of a conversation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Message<'a> {
    /// `system`, `user` or `assistant`.
    pub role: &'a str,
    /// What was said.
    pub content: &'a str,
}

/// A model's Jinja template for conversations, with the tokens that it may name.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ChatTemplate {
    /// The template.
    pub source: String,
    /// Its `bos_token`.
    pub bos_token: String,
    /// Its `eos_token`.
    pub eos_token: String,
}

impl ChatTemplate {
    /// The text of a conversation, up to where the assistant's next answer starts.
    pub fn render(&self, messages: &[Message<'_>]) -> Result<String> {
        self.try_render(messages).map_err(|error| {
            Error::Template(one_line(match (error.kind(), error.detail()) {
                (ErrorKind::OutOfFuel, _) => "it does not end".into(),
                (ErrorKind::InvalidOperation, Some(reason)) => reason.into(),
                _ => error.to_string(),
            }))
        })
    }

    fn try_render(&self, messages: &[Message<'_>]) -> Result<String, minijinja::Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        let fuel = messages.iter().fold(FUEL, |fuel, message| fuel + FUEL_PER_MESSAGE + message.content.len());
        environment.set_fuel(Some(fuel as u64));
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("trim", trim);
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |reason: String| -> Result<Value, minijinja::Error> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, reason))
        });
        let messages = messages.iter().map(|message| context! { role => message.role, content => message.content });
        let variables = context! {
            messages => messages.collect::<Value>(),
            add_generation_prompt => true,
            bos_token => self.bos_token.as_str(),
            eos_token => self.eos_token.as_str(),
            tools => Value::from(()),
            documents => Value::from(()),
        };
        environment.render_str(&without_generation_tags(&self.source), variables)
    }
}

/// Python's white space has the four separators of ASCII too.
fn trim(text: Cow<'_, str>, characters: Option<&str>) -> String {
    let is_space = |each: char| each.is_whitespace() || ('\x1C'..='\x1F').contains(&each);
    text.trim_matches(|each| characters.map_or(is_space(each), |listed| listed.contains(each))).to_owned()
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| minijinja::Error::new(ErrorKind::InvalidOperation, format!("`{format}` is no date format")))?;
    Ok(text)
}

/// transformers has a `generation` block, which marks answers for training and renders what it holds.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split("{%").map(|piece| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => piece.replacen("generation", "with", 1),
            "endgeneration" => piece.replacen("endgeneration", "endwith", 1),
            _ => piece.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}
