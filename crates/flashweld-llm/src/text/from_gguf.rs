//! Byte-level BPE from GGUF metadata, by way of the `tokenizer.json` that it was converted from.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::{ChatTemplate, Tokenizer, tokenizer::build_pipeline};
use crate::{Error, Result, error::ensure, gguf::Gguf};

const CONTROL: u32 = 3;
const USER_DEFINED: u32 = 4;

/// What the name in `tokenizer.ggml.pre` stands for.
struct Family {
    pre_tokenizer: Value,
    normalizer: Value,
    /// Whether a word that is in the vocabulary is one token, even if no merges lead to it.
    whole_words: bool,
    /// Whether sequences start with BOS when the file does not say.
    adds_bos: bool,
}

impl Family {
    fn named(name: &str) -> Option<Self> {
        // With `use_regex` it first splits the text as GPT-2 does.
        let bytes = |split: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "use_regex": split });
        let both = |first: Value, second: Value| json!({ "type": "Sequence", "pretokenizers": [first, second] });
        let words = |number: &str| {
            let pattern = [
                r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+",
                number,
                r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            ];
            let pattern = json!({ "Regex": pattern.join("|") });
            both(json!({ "type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false }), bytes(false))
        };
        let plain =
            |pre_tokenizer| Self { pre_tokenizer, normalizer: Value::Null, whole_words: false, adds_bos: false };
        Some(match name {
            "gpt-2" => plain(bytes(true)),
            "smollm" => plain(both(json!({ "type": "Digits", "individual_digits": true }), bytes(true))),
            "llama-bpe" | "llama3" | "llama-v3" => {
                Self { whole_words: true, adds_bos: true, ..plain(words(r"\p{N}{1,3}")) }
            }
            "qwen2" | "deepseek-r1-qwen" => Self { normalizer: json!({ "type": "NFC" }), ..plain(words(r"\p{N}")) },
            _ => return None,
        })
    }
}

pub(super) fn open(path: &Path) -> Result<Tokenizer> {
    let gguf = Gguf::open_first_shard(path)?;
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    match gguf.get(&key("model"))?.unwrap_or("none") {
        "gpt2" => {}
        "none" | "no_vocab" => return Err(Error::malformed(path, "has no tokenizer, so it cannot take text")),
        "llama" => return Err(Error::unsupported(path, "a SentencePiece tokenizer in a GGUF file")),
        other => return Err(Error::unsupported(path, format!("the tokenizer `{other}`"))),
    }
    let name = gguf.require(&key("pre"))?;
    let family = Family::named(name).ok_or_else(|| Error::unsupported(path, format!("the pre-tokenizer `{name}`")))?;

    let (tokens, types) = (gguf.array::<&str>(&key("tokens"))?, gguf.array::<u32>(&key("token_type"))?);
    let (count, typed) = (tokens.len(), types.len());
    ensure!(count == typed, Error::malformed(path, format!("has {count} tokens, and types for {typed}")));
    let special = |name: &str| match gguf.get::<u32>(&key(&format!("{name}_token_id")))? {
        Some(id) if id as usize >= count => Err(Error::malformed(path, format!("has no token {id} to be its {name}"))),
        id => Ok(id),
    };
    let spelling = |id: Option<u32>| id.map_or("", |id| tokens[id as usize]).to_owned();
    let (bos, eos) = (special("bos")?, special("eos")?);

    let all = || tokens.iter().copied().zip(types.iter().copied()).enumerate();
    let added = all().filter(|(_, (_, kind))| matches!(*kind, CONTROL | USER_DEFINED)).map(|(id, (token, kind))| {
        json!({
            "id": id, "content": token, "special": kind == CONTROL,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let description = json!({
        "version": "1.0",
        "added_tokens": added.collect::<Vec<_>>(),
        "normalizer": family.normalizer,
        "pre_tokenizer": family.pre_tokenizer,
        "decoder": { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true },
        "model": {
            "type": "BPE",
            "ignore_merges": family.whole_words,
            "vocab": all().map(|(id, (token, _))| (token.to_owned(), id.into())).collect::<Map<_, _>>(),
            "merges": gguf.array::<&str>(&key("merges"))?,
        },
    });

    let adds_bos = gguf.get(&key("add_bos_token"))?.unwrap_or(family.adds_bos);
    let template = gguf.get::<&str>("tokenizer.chat_template")?;
    Ok(Tokenizer {
        pipeline: build_pipeline(path, &description.to_string())?,
        bos: bos.filter(|_| adds_bos),
        ends: [eos, special("eot")?, special("eom")?].into_iter().flatten().collect(),
        controls: all().filter(|(_, (_, kind))| *kind == CONTROL).map(|(_, (token, _))| token.to_owned()).collect(),
        template: template.map(|source| ChatTemplate {
            source: source.into(),
            bos_token: spelling(bos),
            eos_token: spelling(eos),
        }),
    })
}
