//! A tokenizer as transformers saves it.

use std::{collections::HashSet, path::Path};

use serde_json::{Value, json};
use tokenizers::EncodeOptions;

use super::{
    ChatTemplate, Tokenizer,
    controls::{UNESCAPES, looks_like_control},
    pipeline::{Pipeline, encode},
    read_text,
    tokenizer::unusable,
};
use crate::{Result, checkpoint::read_json};

pub(super) fn open(folder: &Path) -> Result<Tokenizer> {
    let optional = |name: &str| match folder.join(name) {
        path if path.exists() => read_json(&path),
        _ => Ok(Value::Null),
    };
    let settings = optional("tokenizer_config.json")?;
    // A token is its spelling, or an object that has it.
    let spelling = |name: &str| settings[name].as_str().or(settings[name]["content"].as_str()).unwrap_or_default();
    let path = folder.join("tokenizer.json");
    let mut description = read_json(&path)?;
    add_listed_tokens(&mut description, &settings["added_tokens_decoder"]);
    let pipeline = build_pipeline(description, ["bos_token", "eos_token"].map(spelling)).map_err(unusable(&path))?;
    let id_of =
        |name: &str| Some(spelling(name)).filter(|token| !token.is_empty()).and_then(|t| pipeline.token_to_id(t));

    let bos = match settings["add_bos_token"].as_bool() {
        Some(adds_bos) => id_of("bos_token").filter(|_| adds_bos),
        None => added_prefix(&pipeline)?,
    };
    let mut ends = Vec::from_iter(id_of("eos_token"));
    for name in ["config.json", "generation_config.json"] {
        let listed = &optional(name)?["eos_token_id"];
        let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
        ends.extend(listed.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
    }

    let source = match folder.join("chat_template.jinja") {
        path if path.exists() => Some(read_text(&path)?),
        _ => default_template(&settings["chat_template"]).map(str::to_owned),
    };
    let (bos_token, eos_token) = (spelling("bos_token").to_owned(), spelling("eos_token").to_owned());
    let template = source.map(|source| ChatTemplate { source, bos_token, eos_token });
    let added = pipeline.get_added_vocabulary().get_added_tokens_decoder().collect();
    Tokenizer::new(Pipeline::Merges(pipeline), added, bos, ends, template)
}

/// transformers also adds the tokens that only the settings list, by id, and fine-tunes put their turns' marks there.
fn add_listed_tokens(description: &mut Value, listed: &Value) {
    let Some(added) = description.get_mut("added_tokens").and_then(Value::as_array_mut) else { return };
    let known: HashSet<_> = added.iter().flat_map(|token| [token["id"].clone(), token["content"].clone()]).collect();
    for (id, token) in listed.as_object().into_iter().flatten() {
        let (Ok(id), Some(content)) = (id.parse::<u32>(), token["content"].as_str()) else { continue };
        if !known.contains(&id.into()) && !known.contains(&token["content"]) {
            let mut whole = json!({ "id": id, "content": content });
            for flag in ["special", "normalized", "single_word", "lstrip", "rstrip"] {
                whole[flag] = (token[flag] == true).into();
            }
            added.push(whole);
        }
    }
    added.sort_by_key(|token| token["id"].as_u64());
}

/// Builds the tokenizer with what [`super::controls`] needs of it. `framing` are control tokens whatever it calls them.
fn build_pipeline(mut description: Value, framing: [&str; 2]) -> tokenizers::Result<tokenizers::Tokenizer> {
    tokenizers::canonicalize_value(&mut description)?;
    let description = description.as_object_mut().ok_or("it is no JSON object")?;
    let added = description.get_mut("added_tokens").and_then(Value::as_array_mut);
    let is_control = |token: &str| framing.contains(&token) || looks_like_control(token);
    for token in added.into_iter().flatten().filter(|token| token["content"].is_string()) {
        if token["special"] == true || token["content"].as_str().is_some_and(is_control) {
            (token["special"], token["normalized"]) = (true.into(), false.into());
        }
    }
    let unescapes =
        UNESCAPES.map(|(from, to)| json!({ "type": "Replace", "pattern": { "String": from }, "content": to }));
    let own = description.remove("normalizer").filter(|own| !own.is_null());
    let normalizers: Vec<_> = unescapes.into_iter().chain(own).collect();
    description.insert("normalizer".into(), json!({ "type": "Sequence", "normalizers": normalizers }));
    tokenizers::from_json(&serde_json::to_string(description)?)
}

/// The token that the post-processor puts before every text.
fn added_prefix(pipeline: &tokenizers::Tokenizer) -> Result<Option<u32>> {
    let first = |options| encode(pipeline, "a", options).map(|ids| ids.first().copied());
    let plain = first(EncodeOptions::no_specials())?;
    Ok(first(EncodeOptions::default())?.filter(|&id| Some(id) != plain))
}

/// The only template, or the one named `default` in a list.
fn default_template(templates: &Value) -> Option<&str> {
    let named = || templates.as_array()?.iter().find(|each| each["name"] == "default")?["template"].as_str();
    templates.as_str().or_else(named)
}
