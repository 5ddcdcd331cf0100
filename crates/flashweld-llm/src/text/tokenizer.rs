//! A model's tokenizer, with the rules for its first and last tokens.

use std::path::Path;

use tokenizers::vocab::AddedToken;

use super::{
    ChatTemplate, Message, TextStream,
    controls::{Controls, END_TOKENS, escape},
    from_folder, from_gguf,
    pipeline::Pipeline,
    stream::Spellings,
};
use crate::{Error, Result};

/// What a model is to go on from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Prompt<'a> {
    /// A conversation, for [`Tokenizer::encode_chat`].
    Chat(&'a [Message<'a>]),
    /// Plain text, for [`Tokenizer::encode_text`].
    Text(&'a str),
    /// Text with control tokens, for [`Tokenizer::encode_raw`].
    Raw(&'a str),
}

/// Turns text into a model's token ids, and back.
pub struct Tokenizer {
    pub(super) pipeline: Pipeline,
    bos: Option<u32>,
    /// The first is the model's EOS.
    pub(super) ends: Vec<u32>,
    controls: Controls,
    spellings: Spellings,
    template: Option<ChatTemplate>,
    /// Whether text after a control token gets a space before it even if it starts with one.
    pub(super) spaces_controls: bool,
}

impl Tokenizer {
    /// Reads the tokenizer of a GGUF file, which need hold nothing else, or of a folder with `tokenizer.json`.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() { from_folder::open(path) } else { from_gguf::open(path) }
    }

    pub(super) fn new(
        pipeline: Pipeline,
        added: Vec<(u32, AddedToken)>,
        bos: Option<u32>,
        mut ends: Vec<u32>,
        template: Option<ChatTemplate>,
    ) -> Result<Self> {
        let controls = || added.iter().filter(|(_, token)| token.special).map(|(id, token)| (*id, &*token.content));
        ends.extend(controls().filter(|(_, token)| END_TOKENS.contains(token)).map(|(id, _)| id));
        let (controls, spellings) =
            (Controls::new(controls().map(|(_, token)| token))?, Spellings::new(&pipeline, added));
        Ok(Self { pipeline, bos, ends, controls, spellings, template, spaces_controls: false })
    }

    /// The token that starts every sequence, if the model wants one.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// Whether a token ends the model's answer.
    pub fn is_end(&self, id: u32) -> bool {
        self.ends.contains(&id)
    }

    /// The model's chat template, if it has one.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.template.as_ref()
    }

    /// Starts a sequence with any prompt.
    pub fn encode(&self, prompt: Prompt<'_>) -> Result<Vec<u32>> {
        match prompt {
            Prompt::Chat(messages) => self.encode_chat(messages),
            Prompt::Text(text) => self.encode_text(text),
            Prompt::Raw(text) => self.encode_raw(text),
        }
    }

    /// The ids of text alone: there is no BOS, and nothing in it is a control token.
    pub fn encode_fragment(&self, text: &str) -> Result<Vec<u32>> {
        self.pipeline.encode(&escape(text), true)
    }

    /// Starts a sequence with text in which nothing is a control token.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.bos.into_iter().chain(self.encode_fragment(text)?).collect())
    }

    /// Starts a sequence with text in which the spelling of a control token is that token.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.start_sequence(&escape(text))
    }

    /// Starts a sequence with a conversation. Only the template makes control tokens; the messages stay text.
    pub fn encode_chat(&self, messages: &[Message<'_>]) -> Result<Vec<u32>> {
        let template = self.template.as_ref().ok_or_else(|| Error::Text("the model has no chat template".into()))?;
        let disarm = |message: &Message<'_>| [message.role, message.content].map(|text| self.controls.disarm(text));
        let disarmed: Vec<_> = messages.iter().map(disarm).collect();
        let messages: Vec<_> = disarmed.iter().map(|[role, content]| Message { role, content }).collect();
        let text = template.render(&messages)?;
        self.start_sequence(&if self.spaces_controls { self.controls.drop_following_spaces(&text) } else { text })
    }

    /// The bytes of text that a token stands for, or the spelling of a control token.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        self.spellings.bytes(id)
    }

    /// Starts turning the tokens that follow `prompt` into text.
    pub fn stream(&self, prompt: &[u32]) -> TextStream<'_> {
        TextStream::new(&self.spellings, prompt)
    }

    /// Whether a space that starts a text is only SentencePiece's mark of a word's start.
    pub(super) fn marks_first_word(&self) -> Result<bool> {
        Ok(self.encode_fragment("a")?.first().is_some_and(|&id| self.token_bytes(id).starts_with(b" ")))
    }

    /// Encodes escaped text, after exactly one BOS if the model wants one.
    fn start_sequence(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.pipeline.encode(text, false)?;
        if let Some(bos) = self.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }
}

pub(super) fn unusable(path: &Path) -> impl Fn(tokenizers::Error) -> Error {
    move |error| Error::damaged(path, format!("its tokenizer is unusable: {error}"))
}
