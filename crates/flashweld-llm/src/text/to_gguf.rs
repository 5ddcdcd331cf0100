//! The tokenizer of a folder as GGUF metadata.

use std::{collections::HashMap, path::Path};

use tokenizers::{models::bpe::BpeConfig, pipeline::Model};

use super::{
    Tokenizer,
    controls::END_TOKENS,
    families::Family,
    from_gguf::{key, kind},
    pipeline::Pipeline,
    stream::{SPACE, fallback_byte},
    tokenizer::unusable,
};
use crate::{Error, Result, error::ensure, gguf_writer::Metadata};

/// Text on which a normalizer or a way of splitting that GGUF cannot name would show.
const PROBE: &str = "Hello, World's 1234567 camelCase café ＡＢ 天气 🦀\n\n\tx  y.\r\n";

impl Tokenizer {
    /// Adds the tokenizer of `folder` to the metadata of a model with `rows` tokens.
    pub(crate) fn describe(&self, rows: usize, metadata: &mut Metadata, folder: &Path) -> Result<()> {
        let Pipeline::Merges(pipeline) = &self.pipeline else { return Err(inexpressible(folder)) };
        let Model::BPE(model) = pipeline.get_model() else { return Err(inexpressible(folder)) };
        let model = model.to_config().map_err(unusable(folder))?;
        let (tokens, kinds) = spell(pipeline, rows, &model);
        if model.byte_level {
            let family = Family::with(pipeline.get_pre_tokenizer(), model.ignore_merges);
            let merges: Vec<_> = model.merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
            metadata.set(&key("model"), "gpt2");
            metadata.set(&key("pre"), family.ok_or_else(|| inexpressible(folder))?.name());
            metadata.set(&key("merges"), merges.iter().map(String::as_str).collect::<Vec<_>>());
        } else {
            // An earlier merge is a better score.
            let products =
                model.merges.iter().enumerate().rev().map(|(rank, (left, right))| (left.clone() + right, rank));
            let ranks: HashMap<_, _> = products.collect();
            let score = |token: &String| -(ranks.get(token).copied().unwrap_or(model.merges.len()) as f32);
            metadata.set(&key("model"), "llama");
            metadata.set(&key("scores"), tokens.iter().map(score).collect::<Vec<_>>());
            metadata.set(&key("add_space_prefix"), self.marks_first_word()?);
        }
        metadata.set(&key("tokens"), tokens.iter().map(String::as_str).collect::<Vec<_>>());
        metadata.set(&key("token_type"), kinds.into_iter().map(|kind| kind as i32).collect::<Vec<_>>());
        metadata.set(&key("add_bos_token"), self.bos().is_some());

        // Readers know the usual end tokens by their spelling, and GGUF has three keys for any others.
        let mut ends: Vec<_> = self.ends.iter().copied().filter(|&id| (id as usize) < rows).collect();
        let eos = ends.first().copied();
        ends.retain(|&id| Some(id) != eos && !END_TOKENS.contains(&&*tokens[id as usize]));
        ends.sort_unstable();
        ends.dedup();
        let id_of = |token: &String| pipeline.token_to_id(token);
        let bos = self.bos().or_else(|| id_of(&self.chat_template()?.bos_token));
        let unknown = model.unk_token.as_ref().and_then(id_of);
        let [eot, eom] = [0, 1].map(|index| ends.get(index).copied());
        for (name, id) in [("bos", bos), ("eos", eos), ("eot", eot), ("eom", eom), ("unknown", unknown)] {
            id.into_iter().for_each(|id| metadata.set(&key(&format!("{name}_token_id")), id));
        }
        if let Some(template) = self.chat_template() {
            metadata.set("tokenizer.chat_template", template.source.as_str());
        }
        Ok(())
    }

    /// Refuses a GGUF file, written from `folder`, that tokenizes otherwise.
    pub(crate) fn require_same_in(&self, written: &Path, folder: &Path) -> Result<()> {
        let copied = Self::open(written).and_then(|copy| copy.encode_text(PROBE));
        ensure!(copied.ok() == Some(self.encode_text(PROBE)?), inexpressible(folder));
        Ok(())
    }
}

/// Each row's token and its kind. Rows that no token has get a filler.
fn spell(pipeline: &tokenizers::Tokenizer, rows: usize, model: &BpeConfig) -> (Vec<String>, Vec<u32>) {
    let added: HashMap<_, _> = pipeline.get_added_vocabulary().get_added_tokens_decoder().collect();
    let spell = |id: u32| match (pipeline.id_to_token(id), added.get(&id)) {
        (None, _) => (format!("[PAD{id}]"), kind::UNUSED),
        (Some(token), _) if model.unk_token.as_ref() == Some(&token) => (token, kind::UNKNOWN),
        (_, Some(added)) if added.special => (added.content.clone(), kind::CONTROL),
        // These are found in the text before its spaces are rewritten.
        (_, Some(added)) if !model.byte_level => (added.content.replace(SPACE, " "), kind::USER_DEFINED),
        (_, Some(added)) => (added.content.clone(), kind::USER_DEFINED),
        (Some(token), None) if !model.byte_level && fallback_byte(&token).is_some() => (token, kind::BYTE),
        (Some(token), None) => (token, kind::NORMAL),
    };
    (0..rows as u32).map(spell).unzip()
}

fn inexpressible(folder: &Path) -> Error {
    Error::unsupported_but(folder, "this tokenizer in GGUF", "run the folder with --quantize")
}
