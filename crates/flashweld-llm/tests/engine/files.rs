//! The ways in which a good model can lie in files.

use std::{fs, path::Path};

use flashweld_llm::{Checkpoint, Synthetic, Tokenizer};
use serde_json::json;
use tempfile::tempdir;

use crate::common::{gguf::Gguf, reference::engine_logits, *};

fn logits(path: &Path) -> Vec<f32> {
    engine_logits(&load(&cpu(), path), &random_tokens(0, 6))
}

#[test]
fn data_starts_at_the_declared_alignment() {
    let (folder, plain) = (tempdir().unwrap(), Tiny::floats(LLAMA).gguf());
    let path = folder.path().join("model.gguf");
    let expected = logits(&plain.save(&path));
    for (alignment, data_start) in [(Some(16), 208), (None, 224), (Some(64), 256)] {
        let mut file = plain.clone();
        alignment.inspect(|&bytes| file.align(bytes));
        // The header ends at byte 200, but for whole multiples of 256.
        let unpadded = file.set("general.name", "").header().len();
        file.set("general.name", &*"x".repeat(456 - unpadded % 256));
        let header = file.header().len();
        let first = &file.tensors.values().next().unwrap().bytes;
        assert!(header % 256 == 200 && file.bytes()[header - 200 + data_start..].starts_with(first));
        assert_eq!(logits(&file.save(&path)), expected);
    }
}

#[test]
fn a_split_file_gives_the_same_logits_and_a_missing_shard_is_named() {
    let (folder, mut first) = (tempdir().unwrap(), Tiny::floats(LLAMA).gguf());
    let expected = logits(&first.save(&folder.path().join("whole.gguf")));
    let mut second = Gguf::default();
    second.tensors = first.tensors.split_off("output_norm.weight");
    let paths = [(first, 0u16), (second, 1)].map(|(mut shard, index)| {
        let path = folder.path().join(format!("tiny-0000{}-of-00002.gguf", index + 1));
        shard.set("split.no", index).set("split.count", 2u16).save(&path)
    });
    for path in &paths {
        assert_eq!(logits(path), expected);
        assert_eq!(Tokenizer::open(path).unwrap().bos(), Some(vocabulary::BOS));
    }
    fs::remove_file(&paths[1]).unwrap();
    assert_refused(Checkpoint::open(&paths[0]), "tiny-00002-of-00002.gguf: is missing");
}

#[test]
fn sharded_safetensors_give_the_same_logits_and_a_missing_shard_is_named() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(QWEN2));
    let sharded = tiny.save_folder(&folder.path().join("sharded"), 3, json!({}));
    assert_eq!(logits(&sharded), logits(&tiny.save_folder(&folder.path().join("whole"), 1, json!({}))));
    fs::remove_file(sharded.join("model-00002-of-00003.safetensors")).unwrap();
    assert_refused(Checkpoint::open(&sharded), "model-00002-of-00003.safetensors");

    let index = json!({ "weight_map": { "lm_head.weight": "../whole/model.safetensors" } });
    fs::write(sharded.join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_refused(Checkpoint::open(&sharded), "outside its folder");
}

#[test]
fn a_config_saved_on_windows_or_with_points_reads_the_same() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(LLAMA));
    let expected = Checkpoint::open(&tiny.save_folder(folder.path(), 1, json!({}))).unwrap();
    let text = format!("\u{FEFF}{:#}", tiny.config_json()).replace('\n', "\r\n").replace("1024", "1024.0");
    fs::write(folder.path().join("config.json"), text).unwrap();
    assert_eq!(Checkpoint::open(folder.path()).unwrap().config(), expected.config());
}

#[test]
fn kept_layers_are_the_first() {
    let (folder, mut tiny) = (tempdir().unwrap(), Tiny::floats(LLAMA));
    let mut checkpoint = Checkpoint::open(&tiny.gguf().save(&folder.path().join("two.gguf"))).unwrap();
    assert_refused(checkpoint.keep_layers(3), "has 2 layers");
    checkpoint.keep_layers(1).unwrap();
    let cut = flashweld_llm::Model::load(&cpu(), &checkpoint, None, &mut |_| {}).unwrap();
    tiny.shape.layers = 1;
    tiny.tensors.retain(|name, _| !name.starts_with("blk.1."));
    assert_eq!(engine_logits(&cut, &[1, 2]), engine_logits(&tiny.load(&cpu()), &[1, 2]));
}

#[test]
fn synthetic_models_are_named_by_shape_and_mix() {
    let config = "Qwen-7B:Q4_K_M".parse::<Synthetic>().unwrap().checkpoint().config().clone();
    assert_eq!((config.layers, config.heads.widths(), config.qkv_bias), (28, [3584, 512, 512], true));
    assert_refused("llama-70b:q4_0".parse::<Synthetic>(), "llama-8b,qwen-7b,llama-1b");
}
