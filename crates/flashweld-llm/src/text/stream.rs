//! Tokens to bytes, and bytes to whole characters.

use std::collections::HashMap;

use encoding_rs::{Decoder, UTF_8};
use tokenizers::vocab::AddedToken;

use super::pipeline::Pipeline;

/// How SentencePiece writes a space.
pub(super) const SPACE: &str = "▁";

/// What each token stands for.
pub(super) struct Spellings {
    pipeline: Pipeline,
    added: HashMap<u32, AddedToken>,
}

impl Spellings {
    pub fn new(pipeline: &Pipeline, added: Vec<(u32, AddedToken)>) -> Self {
        Self { pipeline: pipeline.clone(), added: added.into_iter().collect() }
    }

    pub fn is_control(&self, id: u32) -> bool {
        self.added.get(&id).is_some_and(|token| token.special)
    }

    /// A model can have more rows than its tokenizer has tokens. Those stand for nothing.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let token = self.pipeline.token(id).unwrap_or_default();
        match self.added.get(&id) {
            Some(added) if added.special || self.pipeline.is_byte_level() => added.content.clone().into(),
            None if self.pipeline.is_byte_level() => token.chars().filter_map(spelled_byte).collect(),
            _ => fallback_byte(&token).map_or_else(|| token.replace(SPACE, " ").into(), |byte| vec![byte]),
        }
    }
}

/// Byte-level BPE spells printable bytes as themselves, and the others in order as the characters from U+0100 on.
pub(super) fn spelled_byte(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7F) as u8),
        0x143 => Some(0xAD),
        _ => None,
    }
}

/// SentencePiece spells a lone byte as `<0x0A>`.
pub(super) fn fallback_byte(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?, 16).ok()
}

/// Turns tokens into text as they are drawn. Control tokens have no text.
pub struct TextStream<'a> {
    spellings: &'a Spellings,
    decoder: Decoder,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(spellings: &'a Spellings, prompt: &[u32]) -> Self {
        let mut stream = Self { spellings, decoder: UTF_8.new_decoder_without_bom_handling() };
        // The prompt may end within a character, of which it then has three bytes at most.
        prompt[prompt.len().saturating_sub(3)..].iter().for_each(|&id| drop(stream.push(id)));
        stream
    }

    /// The text that a token completes. The bytes of an unfinished character wait for the next token.
    pub fn push(&mut self, id: u32) -> String {
        let bytes = if self.spellings.is_control(id) { Vec::new() } else { self.spellings.bytes(id) };
        let room = self.decoder.max_utf8_buffer_length(bytes.len()).expect("a token is far shorter than memory");
        let mut text = String::with_capacity(room);
        _ = self.decoder.decode_to_string(&bytes, &mut text, false);
        text
    }
}
