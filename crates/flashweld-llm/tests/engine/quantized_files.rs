//! Quantizing into a GGUF file.

use std::{
    fs,
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use flashweld::{Heads, WeightType};
use flashweld_llm::{Checkpoint, Message, Model, Quantized, Result, Tokenizer, quantize_model};
use serde_json::{Map, Value, json};
use tempfile::tempdir;

use crate::common::{
    gguf::Gguf,
    reference::{QUANTIZED_TOLERANCE, assert_close, engine_logits},
    *,
};

fn write(source: &Path, output: &Path, mix: &str) -> Result<Quantized> {
    quantize_model(source, output, mix.parse().unwrap(), &mut |_| ControlFlow::Continue(()))
}

fn logits(path: &Path, mix: Option<&str>) -> Vec<f32> {
    let (checkpoint, mix) = (Checkpoint::open(path).unwrap(), mix.map(|mix| mix.parse().unwrap()));
    engine_logits(&Model::load(&cpu(), &checkpoint, mix, &mut |_| {}).unwrap(), &random_tokens(0, 40))
}

fn types(summary: &Quantized) -> Vec<(&str, usize)> {
    summary.types.iter().map(|(name, &count)| (name.as_str(), count)).collect()
}

fn listing(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths.map(|path| (path.clone(), fs::read(path).unwrap_or_default())).collect();
    files.sort();
    files
}

fn chat_ids(path: &Path, content: &str) -> Vec<u32> {
    Tokenizer::open(path).unwrap().encode_chat(&[Message { role: "user", content }]).unwrap()
}

fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    edit(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

#[test]
fn a_file_holds_what_quantizing_at_load_gives() {
    let folder = tempdir().unwrap();
    // The gate and up matrices take several slabs.
    let mut file = Tiny::new(Shape { hidden: 256, feed_forward: 4128, ..QWEN2 }, |_| WeightType::F16).gguf();
    file.align(64);
    file.tensors.insert("rope_freqs.weight".into(), Tensor::new(WeightType::F32, &[8], &[1.0, 8.0].repeat(4)));
    let (source, output) = (file.save(&folder.path().join("source.gguf")), folder.path().join("output.gguf"));
    for mix in ["Q8_0", "Q4_0", "Q6_K", "Q5_K_M", "Q4_K_M"] {
        let summary = write(&source, &output, mix).unwrap();
        assert_eq!(summary.bytes as u64, output.metadata().unwrap().len());
        assert_eq!(logits(&output, None), logits(&source, Some(mix)), "{mix}");
    }
    assert_eq!(chat_ids(&output, "the end"), chat_ids(&source, "the end"));

    let again = write(&output, &folder.path().join("again.gguf"), "Q4_K_M").unwrap();
    assert_eq!(types(&again), [("Q4_K", 10), ("Q5_0", 3), ("Q6_K", 2), ("Q8_0", 1)]);
    assert_eq!((again.too_narrow, again.already_quantized), (4, 16));
    assert!(fs::read(folder.path().join("again.gguf")).unwrap() == fs::read(output).unwrap());
}

#[test]
fn rows_of_no_whole_block_become_f16_and_a_70b_model_gets_more_bits_for_v() {
    let folder = tempdir().unwrap();
    let summary = |shape| {
        let source = Tiny::floats(shape).gguf().save(&folder.path().join("source.gguf"));
        write(&source, &folder.path().join("output.gguf"), "Q4_K_M").unwrap()
    };
    assert_eq!(types(&summary(Shape { feed_forward: 72, ..LLAMA })), [("F16", 2), ("Q5_0", 12), ("Q8_0", 2)]);
    let heads = Heads { query: 2, kv: 1, dim: 16 };
    assert_eq!(summary(Shape { layers: 80, hidden: 256, feed_forward: 32, heads, ..LLAMA }).types["Q5_K"], 40);
}

#[test]
fn a_folder_becomes_the_same_model() {
    let llama3 = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    });
    let yarn = json!({ "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32 });
    for (shape, changes) in [
        (LLAMA, json!({ "rope_scaling": llama3 })),
        (LLAMA, json!({ "model_type": "mistral", "sliding_window": 8 })),
        (QWEN2, json!({ "use_sliding_window": true, "sliding_window": 8, "max_window_layers": 1 })),
        (QWEN3, json!({ "rope_scaling": yarn })),
        (GEMMA3, json!({ "rope_scaling": { "rope_type": "linear", "factor": 8.0 } })),
        (GEMMA3, json!({ "sliding_window_pattern": 2 })),
    ] {
        let folder = tempdir().unwrap();
        let source = Tiny::floats(shape).save_folder(folder.path(), 2, changes);
        fs::write(source.join("generation_config.json"), r#"{ "eos_token_id": [10, 11] }"#).unwrap();
        let output = source.join("output.gguf");
        write(&source, &output, "Q8_0").unwrap();
        assert_close(&logits(&source, Some("Q8_0")), &logits(&output, None), QUANTIZED_TOLERANCE / 4.0);

        let [before, after] = [&source, &output].map(|path| Checkpoint::open(path).unwrap().config().clone());
        assert!((0..shape.layers).all(|layer| before.window_of(layer) == after.window_of(layer)));
        assert_eq!(chat_ids(&output, "the 1234<s>"), chat_ids(&source, "the 1234<s>"));
        let tokenizer = Tokenizer::open(&output).unwrap();
        let ends: Vec<_> = (0..vocabulary::SIZE as u32).filter(|&id| tokenizer.is_end(id)).collect();
        assert_eq!(ends, [10, 11, vocabulary::TURN_END, vocabulary::TEXT_END]);
    }
}

#[test]
fn a_folder_s_sentencepiece_keeps_the_order_of_its_merges() {
    let folder = tempdir().unwrap();
    let (source, output) =
        (Tiny::floats(LLAMA).save_folder(folder.path(), 1, json!({})), folder.path().join("out.gguf"));
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let tokens = bytes.chain(["▁", "a", "b", "c", "ab", "bc", "▁a"].map(String::from));
    edit_json(&source.join("tokenizer.json"), |tokenizer| {
        let vocab: Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
        tokenizer["model"] =
            json!({ "type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": ["b c", "▁ a", "a b"] });
        tokenizer["pre_tokenizer"] =
            json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false });
        tokenizer["decoder"] = Value::Null;
    });
    write(&source, &output, "Q8_0").unwrap();
    for path in [source, output] {
        let ids = Tokenizer::open(&path).unwrap().encode_text("abcab!").unwrap();
        assert_eq!(ids, [vocabulary::BOS, 262, 261, 260, b'!'.into()]);
    }
}

#[test]
fn what_gguf_cannot_say_is_refused() {
    let folder = tempdir().unwrap();
    let output = folder.path().join("output.gguf");
    let scaled = Tiny::floats(GEMMA3).save_folder(&folder.path().join("a"), 1, json!({ "query_pre_attn_scalar": 9 }));
    assert_refused(write(&scaled, &output, "Q8_0"), "this scale of attention in GGUF");
    let lower_case = Tiny::floats(LLAMA).save_folder(&folder.path().join("b"), 1, json!({}));
    edit_json(&lower_case.join("tokenizer.json"), |tokenizer| tokenizer["normalizer"] = json!({ "type": "Lowercase" }));
    assert_refused(write(&lower_case, &output, "Q8_0"), "this tokenizer in GGUF");
    assert_eq!(listing(folder.path()).len(), 2);
}

#[test]
fn no_file_of_the_source_is_written_over_by_any_name() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(LLAMA));
    let path = |name: &str| folder.path().join(name);
    let (mut first, mut second) = (tiny.gguf(), Gguf::default());
    second.tensors = first.tensors.split_off("output_norm.weight");
    let shards = [(first, 0u16), (second, 1)].map(|(mut shard, index)| {
        shard.set("split.no", index).set("split.count", 2u16).save(&path(&format!("m-0000{}-of-00002.gguf", index + 1)))
    });
    fs::hard_link(&shards[1], path("hard.gguf")).unwrap();
    let mut names = vec![shards[0].clone(), shards[1].clone(), path("hard.gguf")];
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&shards[0], path("soft.gguf")).unwrap();
        std::os::unix::fs::symlink(folder.path(), path("here")).unwrap();
        names.extend([path("soft.gguf"), path("here/hard.gguf")]);
    }
    let saved = tiny.save_folder(&path("saved"), 1, json!({}));

    let before = (listing(folder.path()), listing(&saved));
    for name in names {
        assert_refused(write(&shards[0], &name, "Q8_0"), "give the output another name");
    }
    assert_refused(write(&saved, &saved.join("model.safetensors"), "Q8_0"), "give the output another name");
    assert_refused(write(&shards[0], &saved, "Q8_0"), "not a regular file");
    assert_refused(write(&shards[0], &path("absent/output.gguf"), "Q8_0"), "choose a folder that exists");
    assert!(before == (listing(folder.path()), listing(&saved)));

    write(&shards[1], &path("whole.gguf"), "Q8_0").unwrap();
    assert_eq!(logits(&path("whole.gguf"), None), logits(&shards[0], Some("Q8_0")));
}

#[test]
fn a_failure_leaves_the_old_output_and_nothing_else() {
    let (folder, mut tiny) = (tempdir().unwrap(), Tiny::floats(LLAMA));
    let good = tiny.gguf().save(&folder.path().join("good.gguf"));
    tiny.tensors.get_mut("blk.1.ffn_up.weight").unwrap().bytes.fill(0xFF);
    let (damaged, output) = (tiny.gguf().save(&folder.path().join("damaged.gguf")), folder.path().join("output.gguf"));
    fs::write(&output, "old").unwrap();

    let before = listing(folder.path());
    assert_refused(write(&damaged, &output, "Q4_0"), "`blk.1.ffn_up.weight`");
    assert_refused(
        quantize_model(&good, &output, "Q4_0".parse().unwrap(), &mut |_| ControlFlow::Break(())),
        "interrupted",
    );
    assert!(before == listing(folder.path()));
}
