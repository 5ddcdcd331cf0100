//! A folder as transformers saves it: `config.json`, and one or more safetensors files.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use flashweld::{Heads, Rope, RopePairing, WeightType};
use safetensors::SafeTensors;
use serde::{Deserialize, de::DeserializeOwned};

use super::{Checkpoint, FileTensor, OpenFile};
use crate::{
    Config, Error, Result, RopeScaling,
    error::ensure,
    part::{LayerPart, Naming, Part},
    read_text,
};

/// What is read first, so that another architecture is refused by name and not for a missing field.
#[derive(Deserialize)]
struct Family {
    model_type: String,
    quantization_config: Option<serde_json::Value>,
}

#[derive(Deserialize)]
struct Settings {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    vocab_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    hidden_act: Option<String>,
    rope_theta: Option<f64>,
    rope_scaling: Option<RopeSettings>,
    rope_parameters: Option<RopeSettings>,
    partial_rotary_factor: Option<f64>,
    use_sliding_window: Option<bool>,
    sliding_window: Option<usize>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
    tie_word_embeddings: Option<bool>,
}

#[derive(Default, Deserialize)]
struct RopeSettings {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

pub(super) fn open(folder: &Path) -> Result<Checkpoint> {
    let mut config = read_config(folder)?;
    let mut tensors = Vec::new();
    for name in weight_files(folder)? {
        tensors.extend(read_tensors(&folder.join(name))?);
    }
    // Old checkpoints saved RoPE's frequencies, which follow from the config.
    tensors.retain(|tensor| !tensor.name.ends_with(".rotary_emb.inv_freq"));
    let has = |part: Part| tensors.iter().any(|tensor| tensor.name == part.name(Naming::Transformers));
    config.qkv_bias |= has(Part::Layer(0, LayerPart::QueryBias));
    config.tied &= !has(Part::Output);
    Checkpoint::from_tensors(folder, config, Naming::Transformers, tensors)
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| Error::malformed(path, error))
}

/// The safetensors files that a folder should have.
pub(crate) fn weight_files(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let (single, index) = ("model.safetensors", folder.join("model.safetensors.index.json"));
    if folder.join(single).exists() || !index.exists() {
        return Ok([single.into()].into());
    }
    let names = read_json::<ShardIndex>(&index)?.weight_map.into_values().map(PathBuf::from);
    let in_folder = |name: PathBuf| match name.components().collect::<Vec<_>>()[..] {
        [Component::Normal(_)] => Ok(name.clone()),
        _ => Err(Error::malformed(&index, format!("names `{}`, which is outside its folder", name.display()))),
    };
    names.map(in_folder).collect()
}

fn read_tensors(path: &Path) -> Result<Vec<FileTensor>> {
    let file = OpenFile::open(path)?;
    let (header_bytes, metadata) = SafeTensors::read_metadata(&file.map_all()?)
        .map_err(|error| Error::malformed(path, format!("is truncated, or is not a safetensors file: {error}")))?;
    let describe = |(name, info): (String, &safetensors::tensor::TensorInfo)| FileTensor {
        name,
        weight_type: info.dtype.to_string().parse::<WeightType>().map_err(|_| info.dtype.to_string()),
        dimensions: info.shape.clone(),
        file: file.clone(),
        offset: size_of::<u64>() + header_bytes + info.data_offsets.0,
    };
    Ok(metadata.tensors().into_iter().map(describe).collect())
}

/// Reads `config.json`, which is enough to refuse a model before its weights are downloaded.
pub(crate) fn read_config(folder: &Path) -> Result<Config> {
    let path = folder.join("config.json");
    ensure!(path.exists(), Error::malformed(folder, "has no `config.json`; for a GGUF model, give the file itself"));
    let refuse = |feature: String| Error::unsupported(&path, feature);
    let Family { model_type, quantization_config } = read_json(&path)?;
    ensure!(matches!(&*model_type, "llama" | "qwen2"), refuse(format!("the architecture `{model_type}`")));
    ensure!(quantization_config.is_none(), refuse("a checkpoint with a `quantization_config`".into()));

    let settings: Settings = read_json(&path)?;
    let activation = settings.hidden_act.as_deref().unwrap_or("silu");
    ensure!(matches!(activation, "silu" | "swish"), refuse(format!("the activation `{activation}`")));
    let rope = settings.rope_scaling.or(settings.rope_parameters).unwrap_or_default();
    ensure!(
        rope.partial_rotary_factor.or(settings.partial_rotary_factor).unwrap_or(1.0) == 1.0,
        refuse("`partial_rotary_factor`".into())
    );

    // A list of layer types overrides `max_window_layers`, and only one in which full layers come first is followed.
    let first_windowed_layer = settings.layer_types.map_or(settings.max_window_layers, |types| {
        let full = types.iter().take_while(|kind| *kind == "full_attention").count();
        types[full..].iter().all(|kind| kind == "sliding_attention").then_some(full)
    });

    let query = settings.num_attention_heads;
    let dim = settings.head_dim.unwrap_or(settings.hidden_size / query.max(1));
    Ok(Config {
        layers: settings.num_hidden_layers,
        hidden: settings.hidden_size,
        feed_forward: settings.intermediate_size,
        vocabulary: settings.vocab_size,
        heads: Heads { query, kv: settings.num_key_value_heads.unwrap_or(query), dim },
        context: settings.max_position_embeddings,
        window: settings.sliding_window.filter(|_| settings.use_sliding_window == Some(true)),
        first_windowed_layer,
        epsilon: settings.rms_norm_eps,
        rope: Rope { pairing: RopePairing::Halves, rotary_dim: dim },
        rope_base: rope.rope_theta.or(settings.rope_theta).unwrap_or(10_000.0),
        rope_scalings: rope.scaling(&path)?.into_iter().collect(),
        qkv_bias: model_type == "qwen2",
        tied: settings.tie_word_embeddings == Some(true),
    })
}

impl RopeSettings {
    fn scaling(&self, path: &Path) -> Result<Option<RopeScaling>> {
        let need = |value: Option<f64>, name: &str| {
            value.ok_or_else(|| Error::malformed(path, format!("its RoPE scaling has no `{name}`")))
        };
        Ok(match self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default") {
            "default" => None,
            "linear" => Some(RopeScaling::Linear(need(self.factor, "factor")?)),
            "llama3" => Some(RopeScaling::Llama3 {
                factor: need(self.factor, "factor")?,
                original_context: need(self.original_max_position_embeddings, "original_max_position_embeddings")?,
                slow_turns: need(self.low_freq_factor, "low_freq_factor")?,
                fast_turns: need(self.high_freq_factor, "high_freq_factor")?,
            }),
            other => return Err(Error::unsupported(path, format!("the RoPE scaling `{other}`"))),
        })
    }
}
