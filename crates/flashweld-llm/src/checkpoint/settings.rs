//! transformers' `config.json` to a [`Config`].

use std::path::Path;

use flashweld::{Activation, Heads, Rope, RopePairing};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::read_json;
use crate::{Architecture, Config, Error, Result, RopeScaling, SlidingLayers, error::ensure};

/// Settings that change a model in ways that the engine lacks, unless they are null, false or zero.
const REFUSED: [&str; 5] = [
    "quantization_config",
    "quantization",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
];
const EXPERT_COUNTS: [&str; 3] = ["num_local_experts", "num_experts", "n_routed_experts"];

/// A JSON object, whose errors name the file and the key.
#[derive(Clone, Copy)]
struct Settings<'a> {
    path: &'a Path,
    values: &'a Value,
}

/// A `model_type`'s architecture, and what transformers assumes of a file that leaves it out.
fn family(model_type: &str) -> Option<(Architecture, Value)> {
    let qwen = |head_dim: Option<usize>| {
        json!({ "max_position_embeddings": 32_768, "sliding_window": 4096, "use_sliding_window": false,
                "max_window_layers": 28, "head_dim": head_dim })
    };
    Some(match model_type {
        "llama" => (Architecture::LLAMA, json!({ "max_position_embeddings": 2048 })),
        "mistral" => (
            Architecture::LLAMA,
            json!({ "max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096 }),
        ),
        "qwen2" => (Architecture::QWEN2, qwen(None)),
        "qwen3" => (Architecture::QWEN3, qwen(Some(128))),
        // The multimodal checkpoints leave out whatever is the default, even sizes.
        "gemma3" | "gemma3_text" => (
            Architecture::GEMMA3,
            json!({ "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "rope_theta": 1e6,
                    "max_position_embeddings": 131_072, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true }),
        ),
        _ => return None,
    })
}

/// Reads `config.json`, which is enough to refuse a model before its weights are downloaded.
pub(crate) fn read_config(folder: &Path) -> Result<Config> {
    let path = &folder.join("config.json");
    ensure!(path.exists(), Error::malformed(folder, "has no `config.json`; for a GGUF model, give the file itself"));
    let mut given: Map<String, Value> = read_json(path)?;
    let model_type: String = Settings { path, values: &given.clone().into() }.require("model_type")?;
    if let Some(Value::Object(text_model)) = given.remove("text_config") {
        given.extend(text_model);
    }
    let is_set = |key: &str| given.get(key).is_some_and(|value| !value.is_null() && *value != false && *value != 0.0);
    let has_experts = EXPERT_COUNTS.into_iter().any(is_set);
    let (architecture, mut values) = family(&model_type)
        .filter(|_| !has_experts)
        .ok_or_else(|| Architecture::refusal(path, &model_type, has_experts))?;
    if let Some(key) = REFUSED.into_iter().find(|key| is_set(key)) {
        let remedy = if key.starts_with("quantization") {
            "use a GGUF file, or the original weights"
        } else {
            "use another model"
        };
        return Err(Error::unsupported_but(path, format!("a checkpoint with `{key}`"), remedy));
    }
    for (key, value) in given {
        // Some tools write every number with a point.
        let count = value.as_f64().filter(|&number| f64::from(number as u32) == number);
        values[key] = count.map_or(value, |count| (count as u32).into());
    }
    Settings { path, values: &values }.config(architecture, &model_type)?.checked(path)
}

impl<'a> Settings<'a> {
    fn config(self, architecture: Architecture, model_type: &str) -> Result<Config> {
        let (key, names) = match architecture.activation {
            Activation::Silu => ("hidden_act", ["silu", "swish"]),
            Activation::Gelu => ("hidden_activation", ["gelu_pytorch_tanh", "gelu_new"]),
        };
        let activation = self.get(key)?.unwrap_or(names[0]);
        ensure!(names.contains(&activation), Error::unsupported(self.path, format!("the activation `{activation}`")));

        let (hidden, query): (usize, usize) = (self.require("hidden_size")?, self.require("num_attention_heads")?);
        let dim = self.get("head_dim")?.unwrap_or(hidden / query.max(1));
        let context = self.require("max_position_embeddings")?;
        let slides = model_type != "llama" && self.get("use_sliding_window")? != Some(false);

        // Version 5 of transformers keeps the base with the scaling, and both by the type of layer if they differ.
        let parameters = self.child("rope_parameters");
        let (full, local) = (parameters.child("full_attention").or(parameters), parameters.child("sliding_attention"));
        let scaling = self.child("rope_scaling").or(full);
        let base = scaling.get("rope_theta")?.or(full.get("rope_theta")?).or(self.get("rope_theta")?);
        let local_base = local.get("rope_theta")?.or(self.get("rope_local_base_freq")?);
        ensure!(
            local.values.is_null() || architecture.local_rope_base.is_some() && local.scaling(context)?.is_none(),
            Error::unsupported(self.path, "this RoPE for `sliding_attention`")
        );
        for settings in [self, scaling, full, local] {
            let rotated = settings.get("partial_rotary_factor")?.unwrap_or(1.0);
            ensure!(rotated == 1.0, Error::unsupported(self.path, "`partial_rotary_factor`"));
        }

        Ok(Config {
            architecture,
            layers: self.require("num_hidden_layers")?,
            hidden,
            feed_forward: self.require("intermediate_size")?,
            vocabulary: self.require("vocab_size")?,
            heads: Heads { query, kv: self.get("num_key_value_heads")?.unwrap_or(query), dim },
            score_divisor: self.get("query_pre_attn_scalar")?.unwrap_or(dim as f64),
            context,
            window: if slides { self.get("sliding_window")? } else { None },
            sliding_layers: Some(self.sliding_layers(architecture)?),
            epsilon: self.get("rms_norm_eps")?.unwrap_or(1e-6),
            rope: Rope { pairing: RopePairing::Halves, rotary_dim: dim },
            rope_base: base.unwrap_or(10_000.0),
            rope_scalings: scaling.scaling(context)?.into_iter().collect(),
            local_rope_base: architecture.local_rope_base.map(|usual| local_base.unwrap_or(usual.into())),
            qkv_bias: architecture.qkv_bias,
            tied: self.get("tie_word_embeddings")? == Some(true),
        })
    }

    fn sliding_layers(self, architecture: Architecture) -> Result<SlidingLayers> {
        let slides = |kind| match kind {
            "sliding_attention" => Ok(true),
            "full_attention" => Ok(false),
            other => Err(Error::unsupported(self.path, format!("the layer type `{other}`"))),
        };
        Ok(match (self.get::<Vec<&str>>("layer_types")?, architecture.full_attention_period) {
            (Some(kinds), _) => SlidingLayers::Listed(kinds.into_iter().map(slides).collect::<Result<_>>()?),
            (None, Some(usual)) => {
                let period = self.get("sliding_window_pattern")?.or(self.get("_sliding_window_pattern")?);
                SlidingLayers::Periodic(period.unwrap_or(usual))
            }
            (None, None) => SlidingLayers::From(self.get("max_window_layers")?.unwrap_or(0)),
        })
    }

    fn scaling(self, context: usize) -> Result<Option<RopeScaling>> {
        let original_context = self.get("original_max_position_embeddings")?.unwrap_or(context as f64);
        let refuse = |feature: String| Error::unsupported(self.path, feature);
        ensure!(self.child("mrope_section").values.is_null(), refuse("`mrope_section`".into()));
        let kind = match self.get("rope_type")?.or(self.get("type")?) {
            None if self.get::<f64>("factor")?.is_some() => self.require("rope_type")?,
            kind => kind.unwrap_or("default"),
        };
        Ok(Some(match kind {
            "default" => return Ok(None),
            "linear" => RopeScaling::Linear(self.require("factor")?),
            "llama3" => RopeScaling::Llama3 {
                factor: self.require("factor")?,
                original_context,
                slow_turns: self.require("low_freq_factor")?,
                fast_turns: self.require("high_freq_factor")?,
            },
            "yarn" => {
                ensure!(self.get("truncate")? != Some(false), refuse("YaRN without `truncate`".into()));
                ensure!(self.get("mscale_all_dim")?.unwrap_or(0.0) == 0.0, refuse("YaRN's `mscale_all_dim`".into()));
                let factor = self.get("factor")?.unwrap_or(context as f64 / original_context);
                RopeScaling::Yarn {
                    factor,
                    original_context,
                    slow_turns: self.get("beta_slow")?.unwrap_or(RopeScaling::YARN_TURNS[0]),
                    fast_turns: self.get("beta_fast")?.unwrap_or(RopeScaling::YARN_TURNS[1]),
                    magnitude: self.get("attention_factor")?.unwrap_or(RopeScaling::yarn_magnitude(factor)),
                }
            }
            other => return Err(refuse(format!("the RoPE scaling `{other}`"))),
        }))
    }

    /// The value of a key, unless it is missing or null.
    fn get<T: Deserialize<'a>>(self, key: &str) -> Result<Option<T>> {
        ensure!(
            self.values.is_object() || self.values.is_null(),
            self.wrong(format!("has {} for an object", self.values))
        );
        Option::deserialize(&self.values[key]).map_err(|error| self.wrong(format!("`{key}`: {error}")))
    }

    fn require<T: Deserialize<'a>>(self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.wrong(format!("has no `{key}`")))
    }

    fn wrong(self, reason: String) -> Error {
        Error::malformed(self.path, format!("{reason}; correct it, or download it again"))
    }

    fn child(self, key: &str) -> Self {
        Self { values: &self.values[key], ..self }
    }

    fn or(self, other: Self) -> Self {
        if self.values.is_null() { other } else { self }
    }
}
