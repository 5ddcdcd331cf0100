//! What turns text into ids, and knows each id's spelling.

use std::sync::Arc;

use tokenizers::{EncodeOptions, Override, pipeline::Model};

use super::sentencepiece::SentencePiece;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) enum Pipeline {
    /// A folder's tokenizer, or byte-level BPE from GGUF. Both come with their merges.
    Merges(tokenizers::Tokenizer),
    Scores(Arc<SentencePiece>),
}

impl Pipeline {
    /// Encodes escaped text, and adds no token of its own.
    pub fn encode(&self, text: &str, controls_are_text: bool) -> Result<Vec<u32>> {
        match self {
            Self::Merges(tokenizer) => {
                encode(tokenizer, text, EncodeOptions::no_specials().with_encode_special_tokens(controls_are_text))
            }
            Self::Scores(pieces) => pieces.encode(text, controls_are_text),
        }
    }

    pub fn token(&self, id: u32) -> Option<String> {
        match self {
            Self::Merges(tokenizer) => tokenizer.id_to_token(id),
            Self::Scores(pieces) => pieces.token(id).map(str::to_owned),
        }
    }

    pub fn is_byte_level(&self) -> bool {
        let Self::Merges(tokenizer) = self else { return false };
        matches!(tokenizer.get_model(), Model::BPE(model) if model.is_byte_level())
    }
}

/// Encodes all of `text`, whatever padding and truncation the tokenizer was saved with.
pub(super) fn encode(tokenizer: &tokenizers::Tokenizer, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
    let (options, mut tokens) = (options.with_padding(Override::Off).with_truncation(Override::Off), Vec::new());
    let failed = |error| Error::Text(format!("the tokenizer failed: {error}"));
    tokenizer.encode_into(text, &options, &mut tokens).map_err(failed)?;
    Ok(tokens.into_iter().map(u32::from).collect())
}
