//! Byte-level BPE and SentencePiece from GGUF metadata, tokenized as llama.cpp does.

use std::{collections::BTreeMap, path::Path};

use rayon::prelude::*;
use tokenizers::{
    models::bpe::{BPE, BpeConfig, Merges, Vocab},
    normalizers::{Prepend, Replace, ReplacePattern},
    pipeline::{Model, Normalizer, PostProcessor, PreTokenizer},
    vocab::{AddedToken, AddedVocabulary},
};

use super::{
    ChatTemplate, Tokenizer,
    controls::{UNESCAPES, looks_like_control},
    families::Family,
    stream::{SPACE, spelled_byte},
    tokenizer::unusable,
};
use crate::{Error, Result, error::ensure, gguf::Gguf};

/// The values of `tokenizer.ggml.token_type`.
pub(super) mod kind {
    pub const NORMAL: u32 = 1;
    pub const UNKNOWN: u32 = 2;
    pub const CONTROL: u32 = 3;
    pub const USER_DEFINED: u32 = 4;
    pub const UNUSED: u32 = 5;
    pub const BYTE: u32 = 6;
}

/// The most bytes in a token. Finding SentencePiece's merges takes the square of that.
const MAX_TOKEN_BYTES: usize = 4096;

/// What one kind of tokenizer is built from.
struct Parts {
    normalizers: Vec<Normalizer>,
    pre_tokenizer: PreTokenizer,
    model: BpeConfig,
}

struct Vocabulary<'a> {
    gguf: &'a Gguf,
    tokens: Vec<&'a str>,
    kinds: Vec<u32>,
}

pub(super) fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

pub(super) fn open(path: &Path) -> Result<Tokenizer> {
    let gguf = Gguf::open_first_shard(path)?;
    let family = match gguf.get(&key("model"))?.unwrap_or("none") {
        "gpt2" => Some(family(&gguf)?),
        "llama" => None,
        "none" | "no_vocab" => {
            return Err(Error::malformed(path, "has no tokenizer, so it cannot take text: use another file"));
        }
        other => return Err(Error::unsupported(path, format!("the tokenizer `{other}`"))),
    };
    let mut vocabulary = Vocabulary::read(&gguf)?;
    // SentencePiece has these two at fixed places unless it is told otherwise.
    let usual = |id: u32| Some(id).filter(|&id| family.is_none() && (id as usize) < vocabulary.tokens.len());
    let (bos, eos) = (vocabulary.special("bos")?.or(usual(1)), vocabulary.special("eos")?.or(usual(2)));
    let ends: Vec<_> = [eos, vocabulary.special("eot")?, vocabulary.special("eom")?].into_iter().flatten().collect();
    let adds_bos = gguf.get(&key("add_bos_token"))?.unwrap_or(family.as_ref().is_none_or(|family| family.whole_words));
    let adds_space = family.is_none() && gguf.get(&key("add_space_prefix"))?.unwrap_or(true);

    vocabulary.mark_controls(&Vec::from_iter(ends.iter().copied().chain(bos)));
    let parts = match family {
        Some(family) => vocabulary.byte_level(&family)?,
        None => vocabulary.sentencepiece(adds_space)?,
    };
    let pipeline = vocabulary.assemble(parts).map_err(unusable(path))?;

    let spelling = |id: Option<u32>| id.map_or("", |id| vocabulary.tokens[id as usize]).to_owned();
    let template = gguf.get::<&str>("tokenizer.chat_template")?.map(|source| ChatTemplate {
        source: source.into(),
        bos_token: spelling(bos),
        eos_token: spelling(eos),
    });
    let mut tokenizer = Tokenizer::new(pipeline, bos.filter(|_| adds_bos), ends, template)?;
    tokenizer.spaces_controls = adds_space;
    Ok(tokenizer)
}

fn family(gguf: &Gguf) -> Result<Family> {
    let unnamed = || Error::malformed(gguf.path(), "names no pre-tokenizer, as old files do: get a newer conversion");
    let name = gguf.get(&key("pre"))?.filter(|&name| name != "default").ok_or_else(unnamed)?;
    Family::named(name).ok_or_else(|| Error::unsupported(gguf.path(), format!("the pre-tokenizer `{name}`")))
}

impl<'a> Vocabulary<'a> {
    fn read(gguf: &'a Gguf) -> Result<Self> {
        let vocabulary = Self { gguf, tokens: gguf.array(&key("tokens"))?, kinds: gguf.array(&key("token_type"))? };
        vocabulary.require_each("types", vocabulary.kinds.len())?;
        let longest = vocabulary.tokens.iter().map(|token| token.len()).max().unwrap_or(0);
        ensure!(
            (1..=MAX_TOKEN_BYTES).contains(&longest),
            vocabulary.wrong(format!("its longest token has {longest} bytes, not 1 to {MAX_TOKEN_BYTES}"))
        );
        Ok(vocabulary)
    }

    fn wrong(&self, reason: String) -> Error {
        Error::damaged(self.gguf.path(), reason)
    }

    fn require_each(&self, what: &str, found: usize) -> Result<()> {
        let count = self.tokens.len();
        ensure!(found == count, self.wrong(format!("has {count} tokens, and {what} for {found}")));
        Ok(())
    }

    fn special(&self, name: &str) -> Result<Option<u32>> {
        match self.gguf.get::<u32>(&key(&format!("{name}_token_id")))? {
            Some(id) if id as usize >= self.tokens.len() => {
                Err(self.wrong(format!("has no token {id} to be its {name}")))
            }
            id => Ok(id),
        }
    }

    /// Some files call the tokens around a turn user-defined, or even normal. `framing` are the first and last tokens
    /// that the metadata names, of which a normal one may also be just a comma or a line end.
    fn mark_controls(&mut self, framing: &[u32]) {
        for ((id, token), kind) in (0..).zip(&self.tokens).zip(&mut self.kinds) {
            let frames = framing.contains(&id) && (*kind == kind::USER_DEFINED || token.starts_with('<'));
            if matches!(*kind, kind::NORMAL | kind::USER_DEFINED) && (frames || looks_like_control(token)) {
                *kind = kind::CONTROL;
            }
        }
    }

    /// Each token's id, spelling and kind.
    fn all(&self) -> impl Iterator<Item = (u32, &'a str, u32)> {
        (0..).zip(&self.tokens).zip(&self.kinds).map(|((id, &token), &kind)| (id, token, kind))
    }

    /// The tokens that merges may name.
    fn mergeable(&self, keep: impl Fn(&str, u32) -> bool) -> Vocab {
        let mut vocab = Vocab::with_capacity(self.tokens.len());
        vocab.extend(self.all().filter(|&(_, token, kind)| keep(token, kind)).map(|(id, token, _)| (token.into(), id)));
        vocab
    }

    fn byte_level(&self, family: &Family) -> Result<Parts> {
        let split = |merge: &str| {
            let (left, right) = merge.split_once(' ').ok_or_else(|| self.wrong(format!("has the merge `{merge}`")))?;
            Ok((left.to_owned(), right.to_owned()))
        };
        let mut model = BpeConfig::default();
        model.merges = self.gguf.array::<&str>(&key("merges"))?.into_iter().map(split).collect::<Result<_>>()?;
        // Added tokens are plain text, so one with a space would be a second spelling of some bytes.
        model.vocab =
            self.mergeable(|token, kind| kind == kind::NORMAL || token.chars().all(|c| spelled_byte(c).is_some()));
        (model.byte_level, model.ignore_merges) = (true, family.whole_words);
        let pre_tokenizer = family.pre_tokenizer().map_err(unusable(self.gguf.path()))?;
        Ok(Parts { normalizers: Vec::new(), pre_tokenizer, model })
    }

    fn sentencepiece(&self, adds_space: bool) -> Result<Parts> {
        let scores = self.gguf.array::<f64>(&key("scores"))?;
        self.require_each("scores", scores.len())?;
        let mut model = BpeConfig::default();
        model.vocab = self.mergeable(|_, _| true);
        model.merges = self.merges_by_score(&scores, &model.vocab);
        model.unk_token = self.all().find(|&(_, _, kind)| kind == kind::UNKNOWN).map(|(_, token, _)| token.into());
        model.byte_fallback = true;
        let prefix = adds_space.then(|| Normalizer::Prepend(Prepend::new(SPACE.into())));
        let spaces = replace(" ", SPACE).map_err(unusable(self.gguf.path()))?;
        Ok(Parts {
            normalizers: prefix.into_iter().chain([spaces]).collect(),
            pre_tokenizer: PreTokenizer::None,
            model,
        })
    }

    /// SentencePiece joins the two neighbours that make the piece with the best score, and the leftmost among equals.
    /// As merges, that is every way to cut each piece in two. Runs of spaces all score the same, and grow from the left
    /// if a longer left part goes first.
    fn merges_by_score(&self, scores: &[f64], vocab: &Vocab) -> Merges {
        let pieces = (&self.tokens, &self.kinds, scores).into_par_iter();
        let pieces = pieces.filter(|(_, kind, _)| matches!(**kind, kind::NORMAL | kind::USER_DEFINED));
        let mut merges: Vec<(f64, &str, &str)> = pieces
            .flat_map_iter(|(token, _, &score)| {
                let cuts = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
                let cuts = cuts.filter(|(left, right)| vocab.contains_key(*right) && vocab.contains_key(*left));
                cuts.map(move |(left, right)| (score, left, right))
            })
            .collect();
        merges.par_sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.len().cmp(&a.1.len())));
        merges.into_iter().map(|(_, left, right)| (left.into(), right.into())).collect()
    }

    fn assemble(&self, parts: Parts) -> tokenizers::Result<tokenizers::Tokenizer> {
        let is_added = |kind| matches!(kind, kind::UNKNOWN | kind::CONTROL | kind::USER_DEFINED);
        let added: BTreeMap<_, _> =
            self.all().filter(|&(_, _, kind)| is_added(kind)).map(|(id, token, kind)| (token, (id, kind))).collect();
        let tokens = added
            .iter()
            .map(|(&token, &(_, kind))| AddedToken::from(token, kind != kind::USER_DEFINED).normalized(false));
        let mut added_vocabulary = AddedVocabulary::new();
        let id_of = |token: &str| added.get(token).map(|&(id, _)| id);
        added_vocabulary.add_tokens(tokens, self.tokens.len(), id_of, None::<&Prepend>)?;

        let unescapes = UNESCAPES.into_iter().map(|(pattern, content)| replace(pattern, content));
        Ok(tokenizers::Tokenizer::from_parts(
            added_vocabulary,
            unescapes.chain(parts.normalizers.into_iter().map(Ok)).collect::<Result<_, _>>()?,
            None,
            parts.pre_tokenizer,
            Model::BPE(BPE::from_config(parts.model)?),
            PostProcessor::default(),
            None,
            BTreeMap::new(),
            None,
            None,
        ))
    }
}

fn replace(pattern: &str, content: &str) -> tokenizers::Result<Normalizer> {
    Replace::new(ReplacePattern::String(pattern.into()), content).map(Normalizer::Replace)
}
