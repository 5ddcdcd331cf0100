//! SentencePiece as GGUF files hold it: pieces with scores, among which some are found in the text before any merge.

use std::collections::BTreeMap;

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::models::bpe::Vocab;

use super::{
    controls::UNESCAPES,
    pieces::{Merger, Score},
    stream::SPACE,
};
use crate::{Error, Result, error::ensure};

pub(super) struct SentencePiece {
    /// By id: a token, and its score if merging may make it.
    tokens: Vec<(Box<str>, Option<Score>)>,
    ids: Vocab,
    /// The tokens of bytes, for characters that have none.
    bytes: [Option<u32>; 256],
    unknown: Option<u32>,
    adds_space: bool,
    /// The added tokens with the control tokens, and without them.
    finders: [Finder; 2],
}

struct Finder {
    spellings: AhoCorasick,
    ids: Vec<u32>,
}

/// Each added token's id, and whether it is a control token, by its spelling.
pub(super) type Added<'a> = BTreeMap<&'a str, (u32, bool)>;

impl SentencePiece {
    pub fn new(
        tokens: Vec<(Box<str>, Option<Score>)>,
        added: &Added<'_>,
        unknown: Option<u32>,
        adds_space: bool,
    ) -> tokenizers::Result<Self> {
        let mut ids = Vocab::with_capacity(tokens.len());
        ids.extend(tokens.iter().map(|(token, _)| token.to_string()).zip(0..));
        let bytes = std::array::from_fn(|byte| ids.get(&format!("<{byte:#04X}>")).copied());
        if unknown.is_none() && bytes.contains(&None) {
            return Err("it has neither a token for each byte, nor one for what is unknown".into());
        }
        let finder = |with_controls: bool| -> tokenizers::Result<_> {
            let found = added.iter().filter(|&(_, &(_, is_control))| with_controls || !is_control);
            let (spellings, ids): (Vec<&str>, _) = found.map(|(token, &(id, _))| (token, id)).unzip();
            Ok(Finder {
                spellings: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings)?,
                ids,
            })
        };
        Ok(Self { tokens, ids, bytes, unknown, adds_space, finders: [finder(true)?, finder(false)?] })
    }

    pub fn token(&self, id: u32) -> Option<&str> {
        Some(&self.tokens.get(id as usize)?.0)
    }

    /// Encodes escaped text.
    pub fn encode(&self, text: &str, controls_are_text: bool) -> Result<Vec<u32>> {
        let (finder, mut ids, mut done) = (&self.finders[usize::from(controls_are_text)], Vec::new(), 0);
        for found in finder.spellings.find_iter(text) {
            self.encode_between(&text[done..found.start()], &mut ids)?;
            ids.push(finder.ids[found.pattern()]);
            done = found.end();
        }
        self.encode_between(&text[done..], &mut ids).map(|()| ids)
    }

    /// Appends the ids of text that lies between added tokens.
    fn encode_between(&self, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        let mut text = UNESCAPES.iter().fold(text.replace(' ', SPACE), |text, (from, to)| text.replace(from, to));
        if self.adds_space && !text.is_empty() {
            text.insert_str(0, SPACE);
        }
        ensure!(u32::try_from(text.len()).is_ok(), Error::Text("the text is too long: give under 1 GiB".into()));
        let cuts = Merger::new(|piece: &str| self.tokens[*self.ids.get(piece)? as usize].1).cut(&text);
        for piece in cuts.windows(2).map(|ends| &text[ends[0]..ends[1]]) {
            let bytes = piece.bytes().map(|byte| self.bytes[usize::from(byte)]);
            match self.ids.get(piece) {
                Some(&id) => ids.push(id),
                None if bytes.clone().all(|id| id.is_some()) => ids.extend(bytes.flatten()),
                None => ids.extend(self.unknown),
            }
        }
        Ok(())
    }
}
