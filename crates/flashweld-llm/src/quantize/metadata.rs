//! The metadata of a quantized file: its source's, or what llama.cpp's converter would make of a folder.

use std::path::Path;

use crate::{
    Architecture, Checkpoint, Config, Error, Result, RopeScaling, error::ensure, gguf::Gguf, gguf_writer::Metadata,
};

/// All but how the source was laid out.
pub(super) fn copied(gguf: &Gguf) -> Result<Metadata> {
    let mut metadata =
        Metadata(gguf.encoded_values()?.into_iter().map(|(key, bytes)| (key.into(), bytes.into())).collect());
    metadata.0.retain(|key, _| !key.starts_with("split.") && key != "general.alignment");
    Ok(metadata)
}

/// All but the tokenizer, and what [`rope_factors`] has.
pub(super) fn described(config: &Config) -> Metadata {
    let (mut metadata, heads) = (Metadata::default(), config.heads);
    let key = |name: &str| format!("{}.{name}", config.architecture);
    let count = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
    metadata.set("general.architecture", config.architecture.name);
    metadata.set("general.type", "model");
    for (name, value) in [
        ("block_count", config.layers),
        ("context_length", config.context),
        ("embedding_length", config.hidden),
        ("feed_forward_length", config.feed_forward),
        ("vocab_size", config.vocabulary),
        ("attention.head_count", heads.query),
        ("attention.head_count_kv", heads.kv),
        ("attention.key_length", heads.dim),
        ("attention.value_length", heads.dim),
        ("rope.dimension_count", config.rope.rotary_dim),
    ] {
        metadata.set(&key(name), count(value));
    }
    metadata.set(&key("attention.layer_norm_rms_epsilon"), config.epsilon);
    metadata.set(&key("rope.freq_base"), config.rope_base as f32);
    if let Some(base) = config.local_rope_base {
        metadata.set(&key("rope.freq_base_swa"), base as f32);
    }

    let slides: Vec<_> = (0..config.layers).map(|layer| config.window_of(layer).is_some()).collect();
    if let Some(window) = config.window.filter(|_| slides.contains(&true)) {
        metadata.set(&key("attention.sliding_window"), count(window));
        let usual = |layer: usize| match config.architecture.full_attention_period {
            Some(period) => Some(!(layer + 1).is_multiple_of(period)),
            None => (config.architecture == Architecture::LLAMA).then_some(true),
        };
        if slides.iter().enumerate().any(|(layer, &slides)| usual(layer) != Some(slides)) {
            metadata.set(&key("attention.sliding_window_pattern"), slides);
        }
    }

    let key = |name: &str| key(&format!("rope.scaling.{name}"));
    match config.rope_scalings[..] {
        [RopeScaling::Linear(factor)] => {
            metadata.set(&key("type"), "linear");
            metadata.set(&key("factor"), factor as f32);
        }
        [RopeScaling::Yarn { factor, original_context, slow_turns, fast_turns, magnitude }] => {
            metadata.set(&key("type"), "yarn");
            metadata.set(&key("original_context_length"), original_context as u32);
            for (name, value) in [("factor", factor), ("yarn_beta_slow", slow_turns), ("yarn_beta_fast", fast_turns)] {
                metadata.set(&key(name), value as f32);
            }
            if magnitude != RopeScaling::yarn_magnitude(factor) {
                metadata.set(&key("yarn_attn_factor"), magnitude as f32);
            }
        }
        _ => {}
    }
    metadata
}

/// What each of RoPE's frequencies is divided by, for the scalings that GGUF keeps as a tensor.
pub(super) fn rope_factors(config: &Config) -> Option<Vec<f32>> {
    config.rope_scalings.iter().find_map(|scaling| match scaling {
        RopeScaling::Factors(factors) => Some(factors.clone()),
        RopeScaling::Llama3 { .. } => {
            let pairs = config.rope.frequencies(config.rope_base).into_iter().zip(config.rope_frequencies());
            Some(pairs.map(|(plain, scaled)| (plain / scaled) as f32).collect())
        }
        RopeScaling::Linear(_) | RopeScaling::Yarn { .. } => None,
    })
}

/// GGUF has no key for the scale of attention's scores, so the file must imply the folder's.
pub(super) fn require_same_scale(source: &Checkpoint, written: &Path) -> Result<()> {
    let (wanted, implied) = (source.config().score_scale(), Checkpoint::open(written)?.config().score_scale());
    ensure!(
        (implied / wanted - 1.0).abs() < 1e-5,
        Error::unsupported_but(&source.path, "this scale of attention in GGUF", "run the folder with --quantize")
    );
    Ok(())
}
