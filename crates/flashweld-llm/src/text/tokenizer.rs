//! A model's tokenizer, with the rules for its first and last tokens.

use std::{collections::HashSet, path::Path};

use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions, Override};

use super::{ChatTemplate, Message, from_folder, from_gguf};
use crate::{Error, Result};

/// Control tokens that end a text or a turn, whether or not the model's metadata lists them.
const END_TOKENS: [&str; 6] = ["<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "</s>"];

/// Turns text into a model's token ids, and back.
pub struct Tokenizer {
    pub(super) pipeline: tokenizers::Tokenizer,
    /// The token that starts every sequence, if the model wants one.
    pub(super) bos: Option<u32>,
    pub(super) ends: Vec<u32>,
    /// The spellings of the control tokens.
    pub(super) controls: Vec<String>,
    pub(super) template: Option<ChatTemplate>,
}

/// Whether the spelling of a control token, such as `<|im_end|>`, becomes that token.
#[derive(Clone, Copy, PartialEq)]
enum Controls {
    Parsed,
    Text,
}

impl Tokenizer {
    /// Reads the tokenizer of a GGUF file, or of a folder with `tokenizer.json`.
    pub fn open(path: &Path) -> Result<Self> {
        let mut tokenizer = if path.is_dir() { from_folder::open(path) } else { from_gguf::open(path) }?;
        let known = END_TOKENS.iter().filter(|&&name| tokenizer.controls.iter().any(|control| control == name));
        tokenizer.ends.extend(known.filter_map(|name| tokenizer.pipeline.token_to_id(name)));
        Ok(tokenizer)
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

    /// Starts a sequence with text in which nothing is a control token.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        self.start_sequence([(text, Controls::Text)])
    }

    /// Starts a sequence with text in which the spelling of a control token is that token.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.start_sequence([(text, Controls::Parsed)])
    }

    /// Starts a sequence with a conversation. Only the template makes control tokens; the messages stay text.
    pub fn encode_chat(&self, messages: &[Message<'_>]) -> Result<Vec<u32>> {
        let template = self.template.as_ref().ok_or_else(|| Error::Text("the model has no chat template".into()))?;

        // Control tokens that a message spells pass through the template between two otherwise unused characters.
        let texts = messages.iter().map(|message| message.content).chain([&*template.source]);
        let used: HashSet<char> = texts.flat_map(str::chars).collect();
        let mut unused = ('\u{F0000}'..=char::MAX).filter(|character| !used.contains(character));
        let (Some(open), Some(close)) = (unused.next(), unused.next()) else {
            return Err(Error::Text("the messages use every private-use character".into()));
        };
        let contents: Vec<_> = messages.iter().map(|each| self.fence_controls(each.content, open, close)).collect();
        let fenced = messages.iter().zip(&contents).map(|(&message, content)| Message { content, ..message });
        let rendered = template.render(&fenced.collect::<Vec<_>>())?;

        self.start_sequence(rendered.split(open).flat_map(|piece| {
            let (inside, after) = piece.split_once(close).unwrap_or(("", piece));
            [(inside, Controls::Text), (after, Controls::Parsed)]
        }))
    }

    /// Starts turning the tokens that follow `prompt` into text.
    pub fn stream(&self, prompt: &[u32]) -> TextStream {
        // Some decoders drop the space that starts a text, so they need to see that one came before.
        const CONTEXT_TOKENS: usize = 8;
        let context = prompt[prompt.len().saturating_sub(CONTEXT_TOKENS)..].to_vec();
        TextStream(self.pipeline.decode_stream(context, DecodeOptions::default()))
    }

    fn fence_controls(&self, mut text: &str, open: char, close: char) -> String {
        let controls: Vec<_> = self.controls.iter().filter(|each| !each.is_empty() && text.contains(*each)).collect();
        let mut fenced = String::with_capacity(text.len());
        while let Some(first) = text.chars().next() {
            let control = controls.iter().find(|control| text.starts_with(control.as_str()));
            let (taken, rest) = text.split_at(control.map_or(first.len_utf8(), |control| control.len()));
            fenced.extend(control.map(|_| open).into_iter().chain(taken.chars()).chain(control.map(|_| close)));
            text = rest;
        }
        fenced
    }

    /// Encodes pieces end to end, after exactly one BOS if the model wants one.
    fn start_sequence<'a>(&self, pieces: impl IntoIterator<Item = (&'a str, Controls)>) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for (text, controls) in pieces.into_iter().filter(|(text, _)| !text.is_empty()) {
            let options = EncodeOptions::no_specials().with_encode_special_tokens(controls == Controls::Text);
            ids.extend(encode(&self.pipeline, text, options)?);
        }
        if let Some(bos) = self.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }
}

/// Encodes all of `text`, whatever padding and truncation the tokenizer was saved with.
pub(super) fn encode(pipeline: &tokenizers::Tokenizer, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
    let options = options.with_padding(Override::Off).with_truncation(Override::Off);
    let encodings = pipeline.encode(text, &options).wait().map_err(failed)?;
    Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
}

pub(super) fn build_pipeline(path: &Path, json: &str) -> Result<tokenizers::Tokenizer> {
    tokenizers::from_str(json).map_err(|error| Error::malformed(path, format!("its tokenizer is unusable: {error}")))
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Text(format!("the tokenizer failed: {error}"))
}

/// Turns tokens into text as they are drawn. Control tokens have no text.
pub struct TextStream(DecodeStream);

impl TextStream {
    /// The text that a token completes. The bytes of an unfinished character wait for the next token.
    pub fn push(&mut self, id: u32) -> Result<String> {
        Ok(self.0.step(&[id]).map_err(failed)?.unwrap_or_default())
    }
}
