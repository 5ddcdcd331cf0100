//! The memory that a model is said to need, and a model that needs too much.

use std::{fs::File, io::Write};

use flashweld::{DeviceKind, WeightType};
use flashweld_llm::{Checkpoint, Model, Options, Session};
use serde_json::json;
use tempfile::tempdir;

use crate::common::*;

#[test]
fn the_forecast_is_what_a_full_session_takes() {
    let (folder, quantization) = (tempdir().unwrap(), "q4_0".parse().ok());
    for (shape, kv, sequences) in [(QWEN2, "f16", 3), (GEMMA3, "f16", 1), (GEMMA3, "tq4", 2)] {
        let checkpoint = Checkpoint::open(&Tiny::floats(shape).gguf().save(&folder.path().join("m.gguf"))).unwrap();
        let options = Options { sequences, kv: kv.parse().unwrap(), chunk_tokens: Some(128), ..Options::default() };
        let forecast = checkpoint.memory(DeviceKind::Cpu, quantization, &options).unwrap();

        let model = Model::load(&cpu(), &checkpoint, quantization, &mut |_| {}).unwrap();
        let mut session = Session::new(&model, &options).unwrap();
        for seed in 0..sequences as u32 {
            session.add(&random_tokens(0, CONTEXT as usize), seed).unwrap();
        }
        let used = session.memory();
        assert_eq!((forecast.weights, forecast.cache), (used.weights, used.cache));
        assert!(forecast.scratch > 0 && forecast.scratch <= used.scratch, "{forecast:?} against {used:?}");
    }
}

#[test]
fn progress_rises_to_the_whole_and_a_long_prompt_is_refused_without_the_weights() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::new(QWEN3, |_| WeightType::Q8_0));
    let (checkpoint, mut seen) = (Checkpoint::open(&tiny.gguf().save(&folder.path().join("m.gguf"))).unwrap(), vec![]);
    let compile = |tokens| Model::compile_for(&cpu(), &checkpoint, None, &Options::default(), tokens);
    assert_refused(compile(CONTEXT as usize + 1), "1025 tokens do not fit in a context of 1024");
    compile(700).unwrap();
    Model::load(&cpu(), &checkpoint, None, &mut |at| seen.push((at.done, at.total))).unwrap();
    let matrices = tiny.tensors.values().filter(|tensor| tensor.dimensions.len() == 2);
    let total = matrices.map(|tensor| tensor.bytes.len() as u64).sum();
    assert!(seen.is_sorted() && seen[0] == (0, total) && seen.last() == Some(&(total, total)), "{seen:?}");
}

/// Its two largest matrices are a hole of 4 TiB in a sparse file.
#[test]
#[cfg(unix)]
fn a_model_larger_than_the_memory_is_refused_before_it_is_read() {
    const VOCABULARY: usize = 1 << 24;
    let (folder, hidden) = (tempdir().unwrap(), 1 << 15);
    let shape =
        Shape { layers: 1, hidden, feed_forward: 1, heads: flashweld::Heads { query: 1, kv: 1, dim: 8 }, ..LLAMA };
    let tiny = Tiny::floats(shape);
    let path = tiny.save_folder(folder.path(), 1, json!({ "vocab_size": VOCABULARY })).join("model.safetensors");
    let mut end = 0;
    let mut header = serde_json::Map::new();
    for (name, tensor) in safetensors::SafeTensors::deserialize(&std::fs::read(&path).unwrap()).unwrap().iter() {
        let shape = if tensor.shape()[0] == vocabulary::SIZE { &[VOCABULARY, hidden] } else { tensor.shape() };
        let start = end;
        end += 4 * shape.iter().product::<usize>();
        header.insert(name.into(), json!({ "dtype": "F32", "shape": shape, "data_offsets": [start, end] }));
    }
    let (header, mut file) = (json!(header).to_string(), File::create(&path).unwrap());
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();

    let outcome = Model::load(&cpu(), &Checkpoint::open(folder.path()).unwrap(), None, &mut |_| panic!("it began"));
    assert_refused(outcome, "the model's weights would take 4096.0");
}

#[test]
fn a_cache_larger_than_the_memory_is_refused() {
    let model = Tiny::floats(QWEN3).load(&cpu());
    let options = Options { sequences: 1024, context: Some(1 << 22), ..Options::default() };
    assert_refused(Session::new(&model, &options).unwrap().reserve(1 << 22), "the KV cache's next pages would take");
}
