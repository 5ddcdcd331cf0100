//! Logits against the f64 reference.

use std::f64::consts::TAU;

use flashweld::{Heads, RopePairing, WeightType};
use flashweld_llm::{Agreement, Checkpoint, perplexity};
use serde_json::json;
use tempfile::tempdir;

use crate::common::{reference::*, *};

/// Enough to leave the first page, in a prompt chunk and then in a decode step.
fn tokens() -> Vec<u32> {
    random_tokens(0, 140)
}

#[test]
fn each_architecture_matches_from_both_formats() {
    let (folder, device) = (tempdir().unwrap(), cpu());
    let shapes = [LLAMA, LLAMA, QWEN2, QWEN3, GEMMA3];
    for (shape, weight_type) in
        shapes.into_iter().zip([WeightType::F32, WeightType::BF16, WeightType::F16].into_iter().cycle())
    {
        let tiny = Tiny::new(shape, |_| weight_type);
        let expected = tiny.reference(&tokens());
        assert_close(&expected, &engine_logits(&tiny.load(&device), &tokens()), FLOAT_TOLERANCE);
        let from_folder = load(&device, &tiny.save_folder(folder.path(), 1, json!({})));
        assert_close(&expected, &engine_logits(&from_folder, &tokens()), FLOAT_TOLERANCE);
    }
}

#[test]
fn every_quantized_type_matches_mixed_within_and_between_layers() {
    let type_of = |name: &str| match name.strip_suffix(".weight").unwrap() {
        "blk.0.attn_q" | "blk.0.attn_k" | "token_embd" => WeightType::Q4_K,
        "blk.0.attn_v" | "blk.1.ffn_down" | "output" => WeightType::Q6_K,
        "blk.0.ffn_gate" => WeightType::Q5_K,
        "blk.0.ffn_up" => WeightType::Q5_1,
        "blk.1.attn_q" => WeightType::Q5_0,
        "blk.1.attn_k" => WeightType::Q4_1,
        "blk.1.attn_v" => WeightType::Q8_0,
        _ => WeightType::Q4_0,
    };
    let tiny = Tiny::new(Shape { hidden: 256, feed_forward: 256, ..QWEN2 }, type_of);
    assert_close(&tiny.reference(&tokens()), &engine_logits(&tiny.load(&cpu()), &tokens()), QUANTIZED_TOLERANCE);
}

#[test]
fn the_embedding_serves_as_the_output_when_there_is_none() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(Shape { tied: true, ..LLAMA }));
    for model in [tiny.load(&cpu()), load(&cpu(), &tiny.save_folder(folder.path(), 1, json!({})))] {
        assert!(model.config().tied);
        assert_close(&tiny.reference(&tokens()), &engine_logits(&model, &tokens()), FLOAT_TOLERANCE);
    }
}

#[test]
fn the_head_dimension_need_not_be_hidden_over_heads() {
    let heads = Heads { query: 32, kv: 1, dim: 128 };
    let tiny = Tiny::new(Shape { layers: 1, hidden: 5120, feed_forward: 32, heads, ..LLAMA }, |_| WeightType::F32);
    let (model, tokens) = (tiny.load(&cpu()), random_tokens(0, 4));
    assert_eq!(model.config().heads.widths()[0], 4096);
    assert_close(&tiny.reference(&tokens), &engine_logits(&model, &tokens), FLOAT_TOLERANCE);
}

#[test]
fn each_format_pairs_rope_its_own_way() {
    let folder = tempdir().unwrap();
    let pairing = |path| Checkpoint::open(path).unwrap().config().rope.pairing;
    let [llama, qwen2] =
        [LLAMA, QWEN2].map(|shape| Tiny::floats(shape).gguf().save(&folder.path().join(shape.architecture)));
    let llama_folder = Tiny::floats(LLAMA).save_folder(folder.path(), 1, json!({}));
    assert_eq!(pairing(&llama), RopePairing::Adjacent);
    assert_eq!(pairing(&qwen2), RopePairing::Halves);
    assert_eq!(pairing(&llama_folder), RopePairing::Halves);
}

#[test]
fn rope_factors_divide_the_angles() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(LLAMA));
    let with_factors = |factors: &[f32]| {
        let mut file = tiny.gguf();
        file.set("llama.rope.dimension_count", 2 * factors.len());
        file.tensors.insert("rope_freqs.weight".into(), Tensor::new(WeightType::F32, &[factors.len()], factors));
        load(&cpu(), &file.save(&folder.path().join("factors.gguf")))
    };
    let frequencies = with_factors(&[1.0, 8.0]).config().rope_frequencies();
    assert_eq!(frequencies.iter().map(|frequency| (800.0 * frequency) as f32).collect::<Vec<_>>(), [800.0, 1.0]);

    let factors = [1.0, 1.0, 2.0, 3.0, 8.0, 8.0, 8.0, 8.0];
    let expected = tiny.reference_with(&tokens(), |pair, frequency| frequency / f64::from(factors[pair]));
    assert_close(&expected, &engine_logits(&with_factors(&factors), &tokens()), FLOAT_TOLERANCE);
}

#[test]
fn linear_and_llama3_scaling_apply() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::floats(LLAMA));
    let logits = |changes| engine_logits(&load(&cpu(), &tiny.save_folder(folder.path(), 1, changes)), &tokens());

    let linear = tiny.reference_with(&tokens(), |_, frequency| frequency / 4.0);
    assert_close(&linear, &logits(json!({ "rope_scaling": { "type": "linear", "factor": 4.0 } })), FLOAT_TOLERANCE);
    let mut file = tiny.gguf();
    file.set("llama.rope.scaling.type", "linear").set("llama.rope.scaling.factor", 4.0);
    let from_gguf = load(&cpu(), &file.save(&folder.path().join("linear.gguf")));
    assert_close(&linear, &engine_logits(&from_gguf, &tokens()), FLOAT_TOLERANCE);

    let llama3 = tiny.reference_with(&tokens(), |_, frequency| match TAU / frequency {
        ..32.0 => frequency,
        128.0.. => frequency / 8.0,
        wavelength => {
            let smooth = (128.0 / wavelength - 1.0) / 3.0;
            (1.0 - smooth) * frequency / 8.0 + smooth * frequency
        }
    });
    let parameters = json!({ "rope_type": "llama3", "rope_theta": ROPE_BASE, "factor": 8.0, "low_freq_factor": 1.0,
                             "high_freq_factor": 4.0, "original_max_position_embeddings": 128 });
    assert_close(&llama3, &logits(json!({ "rope_theta": null, "rope_parameters": parameters })), FLOAT_TOLERANCE);
}

#[test]
fn perplexity_scores_the_second_half_of_each_whole_chunk() {
    let (tiny, tokens) = (Tiny::floats(LLAMA), random_tokens(3, 100));
    let mut surprises = Vec::new();
    for chunk in tokens.chunks_exact(40) {
        let logits = tiny.reference(&[&[vocabulary::BOS], &chunk[1..]].concat());
        for (row, &next) in logits.chunks(vocabulary::SIZE).zip(&chunk[1..]).skip(20) {
            let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
            surprises.push(total.ln() - f64::from(row[next as usize]));
        }
    }
    let expected = (surprises.iter().sum::<f64>() / 38.0).exp();
    let model = tiny.load(&cpu());
    let actual = perplexity(&model, &tokens, 40, Some(vocabulary::BOS), None, |_| {}).unwrap();
    assert_eq!(actual.tokens, 38);
    assert!((actual.value / expected - 1.0).abs() < FLOAT_TOLERANCE, "{} against {expected}", actual.value);
    assert_refused(perplexity(&model, &tokens, 101, None, None, |_| {}), "has 100 tokens");
}

#[test]
fn agreement_measures_a_known_pair() {
    let mut agreement = Agreement::default();
    agreement.add(&[3f32.ln(), 0.0], &[0.0, 3f32.ln()]);
    assert_eq!((agreement.rows(), agreement.same_top()), (1, 0));
    assert!((agreement.mean_kl() - 0.5 * 3f64.ln()).abs() < 1e-6);
    assert!((agreement.relative_error() - 2f64.sqrt()).abs() < 1e-6);
    agreement.add(&[1.0, 0.0], &[f32::NAN, 0.0]);
    assert!(agreement.mean_kl().is_nan() && agreement.relative_error().is_nan());
}
