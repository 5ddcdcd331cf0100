//! Text to tokens and back, and a model's answers as text.

mod chat;
mod controls;
mod families;
mod from_folder;
mod from_gguf;
mod generator;
mod pieces;
mod pipeline;
mod sentencepiece;
mod stops;
mod stream;
mod template;
mod to_gguf;
mod tokenizer;

use std::{fs::File, io::Read, path::Path};

pub use chat::Chat;
pub use generator::{Answer, Ending, Event, Generator, Limits, TextModel};
pub use stream::TextStream;
pub use template::{ChatTemplate, Message};
pub use tokenizer::{Prompt, Tokenizer};

use crate::{Error, Result, error::ensure};

const MAX_TEXT_BYTES: u64 = 1 << 30;

/// Reads a text file as [`decode_text`] does. Every line end becomes `\n`.
pub fn read_text(path: &Path) -> Result<String> {
    let file = File::open(path).map_err(Error::io(path))?;
    ensure!(file.metadata().map_err(Error::io(path))?.len() < MAX_TEXT_BYTES, too_long(path));
    decode_text(file, path).map(unify_line_ends)
}

/// Reads up to 1 GiB of UTF-8, or of UTF-16 with a byte-order mark, and drops the mark. Errors call the source `name`.
pub fn decode_text(source: impl Read, name: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let len = source.take(MAX_TEXT_BYTES).read_to_end(&mut bytes).map_err(Error::io(name))?;
    ensure!((len as u64) < MAX_TEXT_BYTES, too_long(name));
    let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!damaged, Error::malformed(name, "is not UTF-8 text: save it as UTF-8"));
    Ok(text.into_owned())
}

/// Turns the line ends of Windows and of old Macs into `\n`.
pub fn unify_line_ends(text: String) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text }
}

fn too_long(name: &Path) -> Error {
    Error::malformed(name, format!("is longer than the limit of {MAX_TEXT_BYTES} bytes for text"))
}
