//! Byte-level BPE and SentencePiece from GGUF metadata, tokenized as llama.cpp does.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use tokenizers::{
    models::bpe::{BPE, BpeConfig, Vocab},
    normalizers::{Prepend, Replace, ReplacePattern},
    pipeline::{Model, Normalizer, PostProcessor},
    vocab::{AddedToken, AddedVocabulary},
};

use super::{
    ChatTemplate, Tokenizer,
    controls::{UNESCAPES, looks_like_control},
    families::Family,
    pipeline::Pipeline,
    sentencepiece::{Added, SentencePiece},
    stream::spelled_byte,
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

/// The most bytes in a token. SentencePiece looks up each two neighbours, so its time grows with that.
const MAX_TOKEN_BYTES: usize = 4096;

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
    let added = vocabulary.added();
    let pipeline = match family {
        Some(family) => Pipeline::Merges(vocabulary.byte_level(&family, &added)?),
        None => Pipeline::Scores(Arc::new(vocabulary.sentencepiece(&added, adds_space)?)),
    };

    let spelling = |id: Option<u32>| id.map_or("", |id| vocabulary.tokens[id as usize]).to_owned();
    let template = gguf.get::<&str>("tokenizer.chat_template")?.map(|source| ChatTemplate {
        source: source.into(),
        bos_token: spelling(bos),
        eos_token: spelling(eos),
    });
    let added = added.iter().map(|(token, &(id, is_control))| (id, added_token(token, is_control))).collect();
    let mut tokenizer = Tokenizer::new(pipeline, added, bos.filter(|_| adds_bos), ends, template)?;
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

    fn added(&self) -> Added<'a> {
        let is_added =
            |token: &str, kind| matches!(kind, kind::UNKNOWN | kind::CONTROL | kind::USER_DEFINED) && !token.is_empty();
        let added = self.all().filter(|&(_, token, kind)| is_added(token, kind));
        added.map(|(id, token, kind)| (token, (id, kind != kind::USER_DEFINED))).collect()
    }

    fn byte_level(&self, family: &Family, added: &Added<'_>) -> Result<tokenizers::Tokenizer> {
        let split = |merge: &str| {
            let (left, right) = merge.split_once(' ').ok_or_else(|| self.wrong(format!("has the merge `{merge}`")))?;
            Ok((left.to_owned(), right.to_owned()))
        };
        let mut model = BpeConfig::default();
        model.merges = self.gguf.array::<&str>(&key("merges"))?.into_iter().map(split).collect::<Result<_>>()?;
        // Added tokens are plain text, so one with a space would be a second spelling of some bytes.
        let is_mergeable = |token: &str, kind| kind == kind::NORMAL || token.chars().all(|c| spelled_byte(c).is_some());
        let mergeable = self.all().filter(|&(_, token, kind)| is_mergeable(token, kind));
        model.vocab = Vocab::with_capacity(self.tokens.len());
        model.vocab.extend(mergeable.map(|(id, token, _)| (token.into(), id)));
        (model.byte_level, model.ignore_merges) = (true, family.whole_words);
        self.assemble(model, family, added).map_err(unusable(self.gguf.path()))
    }

    fn assemble(
        &self,
        model: BpeConfig,
        family: &Family,
        added: &Added<'_>,
    ) -> tokenizers::Result<tokenizers::Tokenizer> {
        let tokens = added.iter().map(|(token, &(_, is_control))| added_token(token, is_control));
        let mut added_vocabulary = AddedVocabulary::new();
        let id_of = |token: &str| added.get(token).map(|&(id, _)| id);
        added_vocabulary.add_tokens(tokens, self.tokens.len(), id_of, None::<&Prepend>)?;

        let replace = |(from, to): (&str, &str)| Replace::new(ReplacePattern::String(from.into()), to);
        Ok(tokenizers::Tokenizer::from_parts(
            added_vocabulary,
            UNESCAPES.into_iter().map(|each| replace(each).map(Normalizer::Replace)).collect::<Result<_, _>>()?,
            None,
            family.pre_tokenizer()?,
            Model::BPE(BPE::from_config(model)?),
            PostProcessor::default(),
            None,
            BTreeMap::new(),
            None,
            None,
        ))
    }

    fn sentencepiece(&self, added: &Added<'_>, adds_space: bool) -> Result<SentencePiece> {
        let scores = self.gguf.array::<f64>(&key("scores"))?;
        self.require_each("scores", scores.len())?;
        let tokens = self.all().zip(scores).map(|((_, token, kind), score)| {
            (token.into(), matches!(kind, kind::NORMAL | kind::USER_DEFINED).then(|| (score as f32).into()))
        });
        let unknown = self.all().find(|&(_, _, kind)| kind == kind::UNKNOWN).map(|(id, ..)| id);
        SentencePiece::new(tokens.collect(), added, unknown, adds_space).map_err(unusable(self.gguf.path()))
    }
}

fn added_token(spelling: &str, is_control: bool) -> AddedToken {
    AddedToken::from(spelling, is_control).normalized(false)
}
