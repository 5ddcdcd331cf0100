//! Chat templates, rendered as transformers renders them.

use minijinja::{AutoEscape, Environment, ErrorKind, Value, context, syntax::SyntaxConfig};

use crate::{Error, Result};

/// The instructions that a template may run, and as many again for each message. Real ones take a few hundred.
const FUEL: u64 = 100_000;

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
            let reason =
                if error.kind() == ErrorKind::OutOfFuel { "it does not end".into() } else { error.to_string() };
            Error::Text(format!("the model's chat template failed: {reason}"))
        })
    }

    fn try_render(&self, messages: &[Message<'_>]) -> Result<String, minijinja::Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_fuel(Some(FUEL * (1 + messages.len() as u64)));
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
        environment.render_str(&self.source, variables)
    }
}
