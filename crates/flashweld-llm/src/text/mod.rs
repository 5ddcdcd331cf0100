//! Text to tokens and back.

mod from_folder;
mod from_gguf;
mod template;
mod tokenizer;

use std::{fs::File, io::Read, path::Path};

pub use template::{ChatTemplate, Message};
pub use tokenizer::{TextStream, Tokenizer};

use crate::{Error, Result, error::ensure};

const MAX_TEXT_BYTES: u64 = 1 << 30;

/// Reads a text file of up to 1 GiB: UTF-8, or UTF-16 with a byte-order mark. Every line end becomes `\n`.
pub fn read_text(path: &Path) -> Result<String> {
    let (file, mut bytes) = (File::open(path).map_err(Error::io(path))?, Vec::new());
    let too_long = || Error::malformed(path, format!("is longer than the limit of {MAX_TEXT_BYTES} bytes for text"));
    ensure!(file.metadata().map_err(Error::io(path))?.len() < MAX_TEXT_BYTES, too_long());
    // A pipe has no length to check beforehand.
    let len = file.take(MAX_TEXT_BYTES).read_to_end(&mut bytes).map_err(Error::io(path))?;
    ensure!((len as u64) < MAX_TEXT_BYTES, too_long());
    let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!damaged, Error::malformed(path, "is not UTF-8 text: save it as UTF-8"));
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
