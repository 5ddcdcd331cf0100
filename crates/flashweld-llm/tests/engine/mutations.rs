//! Seeded damage to good files. Each must run or be refused in one line, and never panic.
//!
//! `FLASHWELD_MUTATIONS` sets the rounds of each test, for a longer search.

use std::{env, fs, path::Path};

use flashweld::WeightType;
use flashweld_llm::{Checkpoint, Model, Options, Result, Session, Tokenizer};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus as Random};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::common::*;

const EDGES: [u64; 14] = [0, 1, 2, 3, 8, 9, 32, 255, 1 << 16, 1 << 24, 1 << 31, 1 << 32, 1 << 63, u64::MAX];
const FLOATS: [f32; 8] = [0.0, -1.0, 0.5, 1.0, 1e-38, 3e38, f32::INFINITY, f32::NAN];

fn pick<T: Clone>(random: &mut Random, choices: &[T]) -> T {
    choices[random.random_range(0..choices.len())].clone()
}

/// Runs the model at `path` after each call of `damage`.
fn survives(path: &Path, mut damage: impl FnMut(&mut Random)) {
    let rounds = env::var("FLASHWELD_MUTATIONS").map_or(300, |rounds| rounds.parse().unwrap());
    let (device, mut refused) = (cpu(), 0);
    let run = || -> Result<_> {
        let model = Model::load(&device, &Checkpoint::open(path)?, None, &mut |_| {})?;
        let prompt = Tokenizer::open(path)?.encode_text("the 12")?;
        Session::new(&model, &Options::default())?.generate(&[prompt], 2, |_, _| std::ops::ControlFlow::Continue(()))
    };
    for seed in 0..rounds {
        damage(&mut Random::seed_from_u64(seed));
        if let Err(error) = run() {
            let message = error.to_string();
            assert!(message.len() < 2000 && !message.contains(char::is_control), "seed {seed}: {message:?}");
            refused += 1;
        }
    }
    assert!((1..rounds).contains(&refused), "{refused} of {rounds} were refused");
}

/// Changes a few places among the first `header` bytes, or the length.
fn damaged(good: &[u8], header: usize, random: &mut Random) -> Vec<u8> {
    let mut bytes = good.to_vec();
    for _ in 0..pick(random, &[1, 1, 1, 2, 4]) {
        let at = random.random_range(0..header - 8);
        let new = match random.random_range(0..6) {
            0 => vec![random.random()],
            1 => vec![bytes[at] ^ 1 << random.random_range(0..8)],
            2 => pick(random, &EDGES).to_le_bytes()[..pick(random, &[1, 4, 8])].into(),
            3 => vec![random.random_range(b'0'..=b'9')],
            4 => good[random.random_range(0..header - 8)..][..8].into(),
            _ => vec![bytes[at].wrapping_add(1)],
        };
        bytes[at..][..new.len()].copy_from_slice(&new);
    }
    match random.random_range(0..20) {
        0 => bytes.truncate(random.random_range(0..header)),
        1 => bytes.truncate(random.random_range(0..good.len())),
        2 => drop(bytes.remove(random.random_range(0..header))),
        _ => {}
    }
    bytes
}

fn small(shape: Shape, weight_type: WeightType) -> Tiny {
    let heads = flashweld::Heads { query: 2, kv: 1, dim: 16 };
    Tiny::new(Shape { layers: 2, hidden: 32, feed_forward: 32, heads, ..shape }, |_| weight_type)
}

#[test]
fn bytes_of_a_gguf_header() {
    let files = [QWEN2, GEMMA3]
        .map(|shape| small(shape, WeightType::Q4_0).gguf())
        .map(|file| (file.bytes(), file.header().len()));
    let folder = tempdir().unwrap();
    let path = folder.path().join("m.gguf");
    survives(&path, |random| {
        let (good, header) = pick(random, &files);
        fs::write(&path, damaged(&good, header, random)).unwrap();
    });
}

#[test]
fn values_of_gguf_metadata() {
    let counts = "block_count context_length embedding_length feed_forward_length attention.head_count \
        attention.head_count_kv attention.key_length attention.sliding_window attention.sliding_window_pattern \
        rope.dimension_count rope.scaling.original_context_length";
    let floats = "attention.layer_norm_rms_epsilon rope.freq_base rope.freq_base_swa rope.scaling.factor \
        rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow rope.scaling.yarn_attn_factor";
    let [counts, floats] = [counts, floats].map(|keys| Vec::from_iter(keys.split(' ')));
    let files = [LLAMA, QWEN3, GEMMA3].map(|shape| (shape.architecture, small(shape, WeightType::Q8_0).gguf()));
    let folder = tempdir().unwrap();
    let path = folder.path().join("m.gguf");
    survives(&path, |random| {
        let (name, mut file) = pick(random, &files);
        file.set(&format!("{name}.rope.scaling.type"), pick(random, &["none", "linear", "yarn"]));
        file.set(&format!("{name}.rope.scaling.factor"), 4.0);
        for _ in 0..random.random_range(1..3) {
            match random.random_range(0..9) {
                0 => file.set(
                    pick(random, &["split.no", "split.count", "general.alignment"]),
                    pick(random, &EDGES) as usize,
                ),
                1..5 => file.set(&format!("{name}.{}", pick(random, &counts)), pick(random, &EDGES) as usize),
                _ => file.set(&format!("{name}.{}", pick(random, &floats)), pick(random, &FLOATS)),
            };
        }
        file.save(&path);
    });
}

#[test]
fn bytes_of_a_safetensors_header_and_its_index() {
    let folder = tempdir().unwrap();
    small(GEMMA3, WeightType::BF16).save_folder(folder.path(), 2, json!({}));
    let files =
        ["model-00001-of-00002.safetensors", "model.safetensors.index.json"].map(|name| folder.path().join(name));
    let good = files.each_ref().map(|path| fs::read(path).unwrap());
    let headers = [8 + usize::from(u16::from_le_bytes([good[0][0], good[0][1]])), good[1].len()];
    survives(folder.path(), |random| {
        let index = random.random_range(0..2);
        fs::write(&files[index], damaged(&good[index], headers[index], random)).unwrap();
        fs::write(&files[1 - index], &good[1 - index]).unwrap();
    });
}

#[test]
fn values_of_config_json() {
    let (folder, tiny) = (tempdir().unwrap(), small(QWEN3, WeightType::F32));
    let mut good = tiny.config_json();
    let more = json!({ "sliding_window": 4, "use_sliding_window": true, "max_window_layers": 1, "layer_types": null,
                       "rope_parameters": null, "text_config": null, "query_pre_attn_scalar": 16 });
    good.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    good["rope_scaling"] = json!({ "type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "beta_fast": 32,
                                   "attention_factor": 1, "low_freq_factor": 1, "high_freq_factor": 4 });
    let mut values = vec![json!(null), json!(true), json!("a\nb"), json!([]), json!({}), json!(["sliding_attention"])];
    values.extend(["llama3", "linear", "mistral", "gemma3"].map(Value::from));
    values.extend(EDGES.map(Value::from).into_iter().chain(FLOATS.map(Value::from)));
    survives(&tiny.save_folder(folder.path(), 1, json!({})), |random| {
        let mut config = good.clone();
        for _ in 0..random.random_range(1..3) {
            let is_inner = random.random_ratio(1, 3) && config["rope_scaling"] == good["rope_scaling"];
            let object = if is_inner { &mut config["rope_scaling"] } else { &mut config }.as_object_mut().unwrap();
            let index = random.random_range(0..object.len());
            *object.values_mut().nth(index).unwrap() = pick(random, &values);
        }
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    });
}
