//! Files that are damaged, or need something that is not implemented.

use std::fs;

use flashweld::WeightType;
use flashweld_llm::{Checkpoint, Model, Options, Result, Session};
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
    let cases: [(Change, &str); 18] = [
        (|file| file.set("general.architecture", "gemma2"), "architecture `gemma2` is not supported: use a dense"),
        (
            |file| file.set("general.architecture", "qwen3moe").set("qwen3moe.expert_count", 8u32),
            "experts (`qwen3moe`)",
        ),
        (|file| file.set("general.architecture", "clip"), "a vision encoder"),
        (|file| file.set("general.type", "adapter"), "an adapter"),
        (|file| file.set("llama.pooling_type", 3u32), "an embedding or reranking model"),
        (|file| file.set("llama.final_logit_softcapping", 30.0), "`llama.final_logit_softcapping` is not supported"),
        (|file| file.set("llama.attention.sliding_window_pattern", vec![true]), "the types of 1 layers of 2"),
        (|file| file.set("llama.expert_count", 8u32), "mixture of experts"),
        (|file| file.set("llama.rope.scaling.type", "longrope"), "`longrope` is not supported"),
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
    assert_refused(open(&[0; 4096]), "let its download finish");
    assert_refused(open(b"version https://git-lfs.github.com/spec/v1"), "git lfs pull");
    assert_refused(open(&good[..good.len() - 1]), "truncated");
    assert_refused(open(&good[..100]), "truncated");
    assert_refused(open(&[&good[..4], &[0, 0, 0, 3], &good[8..]].concat()), "big-endian");
    assert_refused(open(&[&good[..8], &[0xFF; 8], &good[16..]].concat()), "tensors, and the limit is 65536");
}

#[test]
fn tensors_that_overlap_or_lie_past_the_end_are_refused() {
    let file = Tiny::floats(LLAMA).gguf();
    let (good, header) = (file.bytes(), file.header().len());
    for (offset, cause) in [(0, "overlaps `token_embd.weight`"), (4, "misaligned"), (u64::MAX << 5, "is truncated")] {
        assert_refused(open(&[&good[..header - 8], &offset.to_le_bytes(), &good[header..]].concat()), cause);
    }
}

#[test]
fn norms_that_are_zeros_or_not_numbers_are_named() {
    for (weight, cause) in [(0.0, "`blk.1.attn_norm.weight` is all zeros"), (f32::NAN, "are not numbers")] {
        let mut file = Tiny::floats(LLAMA).gguf();
        file.tensors.insert("blk.1.attn_norm.weight".into(), Tensor::new(WeightType::F32, &[64], &[weight; 64]));
        assert_refused(Model::load(&cpu(), &open(&file.bytes()).unwrap(), None, &mut |_| {}), cause);
    }
}

#[test]
fn one_logit_that_is_not_finite_is_an_error() {
    let mut tiny = Tiny::floats(LLAMA);
    // One of the two infinite weights makes its logit +∞.
    for weights in [[f32::NAN, 0.0], [f32::INFINITY, f32::NEG_INFINITY]] {
        let mut output = tiny.tensors["output.weight"].floats();
        [output[200 * 64], output[201 * 64]] = weights;
        tiny.tensors.insert("output.weight".into(), Tensor::new(WeightType::F32, &[vocabulary::SIZE, 64], &output));
        let model = tiny.load(&cpu());
        let mut session = Session::new(&model, &Options::default()).unwrap();
        let (sequence, mut draws) = (session.open(0).unwrap(), Vec::new());
        assert_refused(session.prompt(sequence, &[1, 2]), "not numbers");
        assert_refused(session.score(sequence, &[1, 2], |_, _| {}), "not numbers");
        session.resume(sequence, 1).and_then(|()| session.step(&mut draws)).unwrap();
        assert_refused(draws.remove(0).token, "not numbers");
    }
}

#[test]
fn config_json_that_cannot_be_honoured_is_named() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(Shape { tied: true, ..LLAMA }));
    assert_refused(Checkpoint::open(folder.path()), "has no `config.json`");
    for (changes, cause) in [
        (json!({ "model_type": "mixtral", "hidden_size": null }), "architecture `mixtral`"),
        (json!({ "hidden_act": "gelu" }), "activation `gelu`"),
        (json!({ "quantization_config": { "quant_method": "awq" } }), "quantization_config"),
        (json!({ "model_type": "qwen3_moe", "num_experts": 128 }), "a mixture of experts (`qwen3_moe`)"),
        (json!({ "rope_scaling": { "rope_type": "dynamic", "factor": 4.0 } }), "`dynamic`"),
        (json!({ "rope_scaling": { "rope_type": "yarn", "factor": 4.0, "truncate": false } }), "`truncate`"),
        (json!({ "rope_scaling": { "factor": 4.0 } }), "has no `rope_type`"),
        (json!({ "rope_scaling": "linear" }), "has \"linear\" for an object"),
        (json!({ "final_logit_softcapping": 30.0 }), "`final_logit_softcapping`"),
        (json!({ "layer_types": ["full_attention", "linear_attention"] }), "`linear_attention`"),
        (json!({ "hidden_size": "64" }), "`hidden_size`: invalid type"),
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
    fs::write(&weights, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(Checkpoint::open(folder.path()), "git lfs pull");
    fs::remove_file(&weights).unwrap();
    assert_refused(Checkpoint::open(folder.path()), "has no `model.safetensors`");
    fs::write(folder.path().join("config.json"), "<!DOCTYPE html>").unwrap();
    assert_refused(Checkpoint::open(folder.path()), "config.json: is a web page");
}

#[test]
fn a_sliding_window_whose_layers_are_not_known_bounds_the_context() {
    let checkpoint = open(&Tiny::floats(QWEN2).gguf().set("qwen2.attention.sliding_window", 100u32).bytes()).unwrap();
    assert_eq!(Options::default().validate(checkpoint.config()).unwrap(), 100);
    assert_refused(
        Options { context: Some(101), ..Options::default() }.validate(checkpoint.config()),
        "sliding window",
    );
}
