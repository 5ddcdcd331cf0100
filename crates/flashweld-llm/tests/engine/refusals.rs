//! Files that are damaged, or need something that is not implemented.

use std::fs;

use flashweld::WeightType;
use flashweld_llm::{Checkpoint, Model, Options, Result, Session, Tokenizer};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use serde_json::json;
use tempfile::{NamedTempFile, tempdir};

use crate::common::{gguf::Gguf, *};

fn open(bytes: &[u8]) -> Result<Checkpoint> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Checkpoint::open(file.path())
}

#[test]
fn gguf_metadata_that_cannot_be_honoured_is_named() {
    let good = Tiny::floats(LLAMA).gguf();
    type Change = fn(&mut Gguf) -> &mut Gguf;
    let cases: [(Change, &str); 12] = [
        (|file| file.set("general.architecture", "gemma3"), "architecture `gemma3` is not supported"),
        (|file| file.set("llama.expert_count", 8u32), "mixture of experts"),
        (|file| file.set("llama.rope.scaling.type", "yarn"), "`yarn` is not supported"),
        (|file| file.set("llama.attention.scale", 0.5), "`llama.attention.scale` is not supported"),
        (|file| file.set("llama.attention.value_length", 32u32), "value length"),
        (|file| file.set("llama.block_count", 3u32), "has no `blk.2."),
        (|file| file.set("llama.block_count", usize::MAX), "18446744073709551615 layers"),
        (|file| file.set("llama.block_count", "two"), "`llama.block_count` must hold a count"),
        (|file| file.set("llama.attention.head_count", 0u32), "query heads"),
        (|file| file.set("llama.feed_forward_length", 128u32), "[96, 64], but the metadata needs [128, 64]"),
        (|file| file.set("llama.rope.freq_base", -1.0), "RoPE base"),
        (|file| file.set("general.alignment", 0u32), "no power of two"),
    ];
    for (change, cause) in cases {
        assert_refused(open(&change(&mut good.clone()).bytes()), cause);
    }
}

#[test]
fn a_tensor_that_would_be_ignored_or_has_no_kernel_is_named() {
    let mut file = Tiny::floats(LLAMA).gguf();
    let (mut bytes, header) = (file.bytes(), file.header().len());
    // The header ends with the last tensor's type and offset.
    bytes[header - 12] = 21;
    assert_refused(open(&bytes), "the type IQ3_S of `token_embd.weight` is not supported");

    file.tensors.insert("blk.0.attn_output.bias".into(), Tensor::new(WeightType::F32, &[64], &[0.0; 64]));
    assert_refused(open(&file.bytes()), "`blk.0.attn_output.bias` is not supported");
}

#[test]
fn what_is_not_a_whole_gguf_file_says_what_it_is() {
    let good = Tiny::floats(LLAMA).gguf().bytes();
    assert_refused(open(&[]), "is empty");
    assert_refused(open(b"\n<!doctype html>"), "web page");
    assert_refused(open(b"version https://git-lfs.github.com/spec/v1"), "git lfs pull");
    assert_refused(open(&good[..good.len() - 1]), "truncated");
    assert_refused(open(&good[..100]), "truncated");
    assert_refused(open(&[&good[..4], &[0, 0, 0, 3], &good[8..]].concat()), "big-endian");
    assert_refused(open(&[&good[..8], &[0xFF; 8], &good[16..]].concat()), "tensors, and the limit is 65536");
}

#[test]
fn a_damaged_header_is_refused_or_runs_and_never_panics() {
    let (file, device) = (Tiny::new(QWEN2, |_| WeightType::Q4_0).gguf(), cpu());
    let (good, header, path) = (file.bytes(), file.header().len(), NamedTempFile::new().unwrap());
    let run = || -> Result<_> {
        let model = Model::load(&device, &Checkpoint::open(path.path())?, None, &mut |_| {})?;
        let prompt = Tokenizer::open(path.path())?.encode_text("the")?;
        Session::new(&model, &Options::default())?.add(&prompt[..1], 0)
    };
    let (mut random, mut refused) = (Xoshiro256PlusPlus::seed_from_u64(0), 0);
    for _ in 0..600 {
        let mut bytes = good.clone();
        bytes[random.random_range(0..header)] = [0, 0xFF, random.random()][random.random_range(0..3)];
        fs::write(&path, bytes).unwrap();
        refused += usize::from(run().is_err());
    }
    assert!((1..600).contains(&refused), "{refused} of 600 were refused");
}

#[test]
fn config_json_that_cannot_be_honoured_is_named() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(Shape { tied: true, ..LLAMA }));
    assert_refused(Checkpoint::open(folder.path()), "has no `config.json`");
    for (changes, cause) in [
        (json!({ "model_type": "mixtral", "hidden_size": null }), "architecture `mixtral`"),
        (json!({ "hidden_act": "gelu" }), "activation `gelu`"),
        (json!({ "quantization_config": { "quant_method": "awq" } }), "quantization_config"),
        (json!({ "rope_scaling": { "rope_type": "yarn", "factor": 4.0 } }), "`yarn`"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "tie_word_embeddings": false }), "has no `lm_head.weight`"),
        (json!({ "model_type": "qwen2" }), "q_proj.bias"),
    ] {
        assert_refused(Checkpoint::open(&tiny.save_folder(folder.path(), 1, changes)), cause);
    }
    let weights = tiny.save_folder(folder.path(), 1, json!({})).join("model.safetensors");
    assert_refused(Checkpoint::open(&weights), "give the folder");
    fs::write(&weights, &fs::read(&weights).unwrap()[..9000]).unwrap();
    assert_refused(Checkpoint::open(folder.path()), "truncated");
}

#[test]
fn a_sliding_window_whose_layers_are_not_known_bounds_the_context() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(QWEN2));
    let config = |used: bool| {
        let changes = json!({ "use_sliding_window": used, "sliding_window": 100 });
        Checkpoint::open(&tiny.save_folder(folder.path(), 1, changes)).unwrap().config().clone()
    };
    assert_eq!(Options::default().validate(&config(false)).unwrap(), CONTEXT as usize);
    assert_eq!(Options::default().validate(&config(true)).unwrap(), 100);
    assert_refused(Options { context: Some(101), ..Options::default() }.validate(&config(true)), "sliding window");
}
