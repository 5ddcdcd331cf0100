//! What Mistral, Qwen3, Gemma 3 and YaRN add to the forward pass, against the f64 reference.

use std::path::Path;

use flashweld::{Heads, WeightType};
use flashweld_llm::{Checkpoint, Options, Session};
use serde_json::json;
use tempfile::tempdir;

use crate::common::{reference::*, *};

fn tokens() -> Vec<u32> {
    random_tokens(0, 140)
}

#[track_caller]
fn assert_gives(expected: &[f32], path: &Path) {
    assert_close(expected, &engine_logits(&load(&cpu(), path), &tokens()), FLOAT_TOLERANCE);
}

#[test]
fn mistral_slides_in_every_layer_unless_its_window_is_null() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(LLAMA));
    let save = |model_type, window| {
        tiny.save_folder(folder.path(), 1, json!({ "model_type": model_type, "sliding_window": window }))
    };
    assert_gives(&tiny.reference_within(&tokens(), &[30; 2]), &save("mistral", Some(30)));
    assert_gives(&tiny.reference(&tokens()), &save("mistral", None));
    // transformers' llama has no window, whatever its file says.
    assert_gives(&tiny.reference(&tokens()), &save("llama", Some(30)));
}

#[test]
fn yarn_blends_the_frequencies_and_magnifies_queries_and_keys() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(QWEN2));
    // Within 512 positions, pair 0.81 of 8 turns 32 times, 2.02 turns 8 times, 3.82 once, and 4.42 half a time.
    let expected = |[fast, slow]: [f64; 2], magnitude| {
        let slowed = |pair: usize| ((pair as f64 - fast) / (slow - fast)).clamp(0.0, 1.0);
        tiny.reference_magnified(&tokens(), |pair, frequency| frequency * (1.0 - 0.75 * slowed(pair)), magnitude)
    };
    let mut yarn = json!({ "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512 });
    let (mut file, path) = (tiny.gguf(), folder.path().join("yarn.gguf"));
    file.set("qwen2.rope.scaling.type", "yarn").set("qwen2.rope.scaling.factor", 4.0);
    file.set("qwen2.rope.scaling.original_context_length", 512u32);

    let usual = expected([0.0, 4.0], 1.138_629);
    assert_gives(&usual, &tiny.save_folder(folder.path(), 1, json!({ "rope_scaling": yarn })));
    assert_gives(&usual, &file.save(&path));
    assert_eq!(Checkpoint::open(&path).unwrap().config().context, 2048);

    let tuned = expected([2.0, 5.0], 1.5);
    (yarn["beta_fast"], yarn["beta_slow"], yarn["attention_factor"]) = (8.into(), 0.5.into(), 1.5.into());
    file.set("qwen2.rope.scaling.yarn_beta_fast", 8.0).set("qwen2.rope.scaling.yarn_beta_slow", 0.5);
    assert_gives(&tuned, &tiny.save_folder(folder.path(), 1, json!({ "rope_parameters": yarn })));
    assert_gives(&tuned, &file.set("qwen2.rope.scaling.yarn_attn_factor", 1.5).save(&path));
}

#[test]
fn a_bias_comes_before_the_head_norms() {
    let (folder, mut tiny) = (tempdir().unwrap(), Tiny::floats(QWEN3));
    let biased = Tiny::floats(Shape { architecture: "qwen2", ..QWEN3 }).tensors;
    tiny.tensors.extend(biased.into_iter().filter(|(name, _)| name.ends_with("bias")));
    assert_gives(&tiny.reference(&tokens()), &tiny.gguf().save(&folder.path().join("biased.gguf")));
}

#[test]
fn gemma_scales_rope_in_its_full_layers_alone() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(GEMMA3));
    let expected = tiny.reference_with(&tokens(), |_, frequency| frequency / 8.0);
    let linear = json!({ "rope_type": "linear", "factor": 8.0, "rope_theta": ROPE_BASE });
    let by_layer = json!({ "full_attention": linear, "sliding_attention": { "rope_theta": LOCAL_ROPE_BASE } });
    for changes in [
        json!({ "rope_scaling": linear }),
        json!({ "rope_parameters": by_layer, "rope_theta": null, "rope_local_base_freq": null }),
    ] {
        assert_gives(&expected, &tiny.save_folder(folder.path(), 1, changes));
    }
    let mut file = tiny.gguf();
    file.set("gemma3.rope.scaling.type", "linear").set("gemma3.rope.scaling.factor", 8.0);
    assert_gives(&expected, &file.save(&folder.path().join("linear.gguf")));
}

#[test]
fn gemma_follows_its_pattern_of_layers_and_its_scale_of_scores() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(Shape { layers: 3, ..GEMMA3 }));
    let expected = tiny.reference_within(&tokens(), &[LOCAL_WINDOW as usize, usize::MAX, LOCAL_WINDOW as usize]);
    let kinds = ["sliding_attention", "full_attention", "sliding_attention"];
    for changes in [json!({ "sliding_window_pattern": 2 }), json!({ "layer_types": kinds })] {
        assert_gives(&expected, &tiny.save_folder(folder.path(), 1, changes));
    }
    let (key, path) = ("gemma3.attention.sliding_window_pattern", folder.path().join("pattern.gguf"));
    assert_gives(&expected, &tiny.gguf().set(key, 2u32).save(&path));
    assert_gives(&expected, &tiny.gguf().set(key, vec![true, false, true]).save(&path));

    let halved = tiny.reference_magnified(&tokens(), |_, frequency| frequency, 0.5f64.sqrt());
    assert_gives(&halved, &tiny.save_folder(folder.path(), 1, json!({ "query_pre_attn_scalar": 1024 })));
    let largest = Tiny::floats(Shape { layers: 62, heads: Heads { query: 2, kv: 1, dim: 16 }, ..GEMMA3 });
    assert_eq!(Checkpoint::open(&largest.gguf().save(&path)).unwrap().config().score_divisor, 32.0);
}

#[test]
fn a_multimodal_gemma_runs_its_text_model() {
    let (folder, mut tiny) = (tempdir().unwrap(), Tiny::floats(GEMMA3));
    let expected = tiny.reference(&tokens());
    for name in ["vision_tower.patch.weight", "multi_modal_projector.input.weight"] {
        tiny.tensors.insert(name.into(), Tensor::new(WeightType::F32, &[1, 1, 2], &[0.0; 2]));
    }
    let mut text_model = tiny.config_json();
    text_model.as_object_mut().unwrap().retain(|key, _| !matches!(&**key, "head_dim" | "tie_word_embeddings"));
    let config = json!({ "model_type": "gemma3", "text_config": text_model, "vision_config": { "hidden_size": 8 } });
    let older = |name: String| name.replace("model.", "language_model.model.");
    let newer = |name: String| format!("model.{}", name.replace("model.", "language_model."));
    for rename in [older, newer] {
        tiny.save_renamed(folder.path(), 2, json!({}), rename);
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        assert_gives(&expected, folder.path());
    }
}

#[test]
fn activations_past_the_range_of_f16_are_kept() {
    for (weight_type, tolerance) in [(WeightType::F16, FLOAT_TOLERANCE), (WeightType::Q8_0, QUANTIZED_TOLERANCE)] {
        let mut tiny = Tiny::new(Shape { layers: 2, ..GEMMA3 }, |_| weight_type);
        for (name, factor) in [
            ("blk.0.ffn_norm.weight", 1e3),
            ("blk.0.post_ffw_norm.weight", 1e6),
            ("blk.1.post_attention_norm.weight", 1e6),
        ] {
            let larger = Vec::from_iter(tiny.tensors[name].floats().iter().map(|weight| weight * factor));
            tiny.tensors.insert(name.into(), Tensor::new(WeightType::F32, &[larger.len()], &larger));
        }
        assert_close(&tiny.reference(&tokens()), &engine_logits(&tiny.load(&cpu()), &tokens()), tolerance);
    }
}

#[test]
fn the_last_of_262144_tokens_is_read_and_drawn() {
    const VOCABULARY: usize = 1 << 18;
    let mut tiny = Tiny::floats(Shape { layers: 1, hidden: 32, ..GEMMA3 });
    // Only the last token has an embedding, so it alone has a logit, and follows itself.
    let mut embedding = vec![0.0; VOCABULARY * 32];
    embedding[(VOCABULARY - 1) * 32..].fill(5.0);
    tiny.tensors.insert("token_embd.weight".into(), Tensor::new(WeightType::F16, &[VOCABULARY, 32], &embedding));
    let (model, last) = (tiny.load(&cpu()), VOCABULARY as u32 - 1);
    let mut session = Session::new(&model, &Options::default()).unwrap();
    let (sequence, token) = session.add(&[last], 0).unwrap();
    let (logits, expected) = (session.score_last(sequence, &[last]).unwrap(), tiny.reference(&[last; 2]));
    assert_eq!(token, last);
    assert!((logits[last as usize] / expected[2 * VOCABULARY - 1] - 1.0).abs() < FLOAT_TOLERANCE as f32);
}

#[test]
fn prompts_of_any_chunk_and_cache_agree_with_head_norms() {
    for shape in [QWEN3, GEMMA3] {
        let (tiny, tokens) = (Tiny::floats(shape), random_tokens(1, 200));
        let (model, expected) = (tiny.load(&cpu()), tiny.reference(&tokens));
        for (chunk_tokens, kv, tolerance) in [(7, "f16", 3.0), (150, "f16", 3.0), (150, "tq8", 30.0)] {
            let options = Options { chunk_tokens: Some(chunk_tokens), kv: kv.parse().unwrap(), ..Options::default() };
            let mut session = Session::new(&model, &options).unwrap();
            let sequence = session.open(0).unwrap();
            let logits = session.score_last(sequence, &tokens).unwrap();
            assert_close(&expected[199 * vocabulary::SIZE..], &logits, tolerance * FLOAT_TOLERANCE);
        }
    }
}

#[test]
fn a_rewind_past_a_window_starts_again() {
    let (model, tokens) = (Tiny::floats(GEMMA3).load(&cpu()), random_tokens(2, 600));
    let mut session = Session::new(&model, &Options { chunk_tokens: Some(64), ..Options::default() }).unwrap();
    let sequence = session.open(0).unwrap();
    let expected = session.score_last(sequence, &tokens).unwrap();
    for (len, kept) in [(550, 550), (100, 0)] {
        assert_eq!(session.rewind(sequence, len).unwrap(), kept);
        assert_close(&expected, &session.score_last(sequence, &tokens[kept..]).unwrap(), FLOAT_TOLERANCE);
    }
}
