//! GGUF metadata to a [`Config`].

use std::path::{Path, PathBuf};

use flashweld::{Heads, Rope};

use super::{Checkpoint, FileTensor};
use crate::{
    Architecture, Config, Error, Result, RopeScaling, SlidingLayers,
    error::ensure,
    gguf::{FromValue, Gguf},
    part::{LayerPart, Naming, Part},
};

pub(crate) const ROPE_FACTORS: &str = "rope_freqs.weight";
/// Keys that change a model in ways that the engine lacks, each with the value at which it changes nothing.
const REFUSED: [(&str, f64); 11] = [
    ("attention.scale", 0.0),
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("final_logit_softcapping", 0.0),
    ("logit_scale", 1.0),
    ("residual_scale", 1.0),
    ("embedding_scale", 1.0),
    ("rope.scaling.attn_factor", 1.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
];
/// GGUF does not record that the largest Gemma 3 scales its scores by the hidden width over the heads.
const GEMMA3_27B_LAYERS: usize = 62;

pub(super) fn open(path: &Path) -> Result<Checkpoint> {
    let mut gguf = Gguf::open_first_shard(path)?;
    let mut tensors = std::mem::take(&mut gguf.tensors);
    for index in 1..gguf.shards()? {
        tensors.append(&mut gguf.open_shard(index)?.tensors);
    }
    let mut config = read_config(&gguf, &tensors)?;
    ensure!(!tensors.is_empty(), Error::malformed(path, "has no weights, only a vocabulary: give a whole model"));
    if let Some(index) = tensors.iter().position(|tensor| tensor.name == ROPE_FACTORS) {
        let factors = tensors.swap_remove(index).check(&[config.rope.rotary_dim / 2])?.read_vector()?;
        config.rope_scalings.push(RopeScaling::Factors(factors));
    }
    Checkpoint::from_tensors(path, config.checked(path)?, Naming::Gguf, tensors)
}

/// Refuses what the start of a file shows to be unsupported. It is false if the header cannot be read yet.
pub(crate) fn screen_header(path: &Path) -> Result<bool> {
    let screen = || {
        let gguf = Gguf::open(path)?;
        if gguf.shard()? == 0 {
            read_config(&gguf, &gguf.tensors)?;
        }
        gguf.tensors.iter().try_for_each(|tensor| tensor.supported_type().map(drop))
    };
    match screen() {
        Err(error @ Error::Unsupported { .. }) => Err(error),
        outcome => Ok(outcome.is_ok()),
    }
}

impl Gguf {
    /// Opens a whole file, or the shard that has the metadata of a split one.
    pub fn open_first_shard(path: &Path) -> Result<Self> {
        let given = Self::open(path)?;
        if given.shard()? == 0 { Ok(given) } else { given.open_shard(0) }
    }

    /// The paths of all the shards, or of the one file.
    pub fn shard_paths(&self) -> Result<Vec<PathBuf>> {
        match self.shards()? {
            0 | 1 => Ok(vec![self.path().into()]),
            shards => (0..shards).map(|index| self.shard_path(index)).collect(),
        }
    }

    fn shard(&self) -> Result<usize> {
        Ok(self.get("split.no")?.unwrap_or(0))
    }

    fn shards(&self) -> Result<usize> {
        Ok(self.get("split.count")?.unwrap_or(1))
    }

    fn open_shard(&self, index: usize) -> Result<Self> {
        let (path, shards) = (self.shard_path(index)?, self.shards()?);
        let place = format!("shard {} of {shards}", index + 1);
        ensure!(path.exists(), Error::malformed(&path, format!("is missing; it is {place}, so download it too")));
        let shard = Self::open(&path)?;
        ensure!((shard.shard()?, shard.shards()?) == (index, shards), Error::damaged(&path, format!("is not {place}")));
        Ok(shard)
    }

    fn shard_path(&self, index: usize) -> Result<PathBuf> {
        let shards = self.shards()?;
        let suffix = |index: usize| format!("-{:05}-of-{shards:05}.gguf", index.saturating_add(1));
        let own_suffix = suffix(self.require("split.no")?);
        let stem =
            self.path().file_name().and_then(|name| name.to_str()?.strip_suffix(&own_suffix)).ok_or_else(|| {
                Error::malformed(self.path(), format!("is a shard, so its name must end in `{own_suffix}`"))
            })?;
        Ok(self.path().with_file_name(format!("{stem}{}", suffix(index))))
    }
}

/// The metadata under an architecture's name.
struct Section<'a> {
    gguf: &'a Gguf,
    name: &'a str,
}

fn read_config(gguf: &Gguf, tensors: &[FileTensor]) -> Result<Config> {
    let companion =
        |what: &str| Error::unsupported_but(gguf.path(), what, "give the file of the language model itself");
    let kind = gguf.get("general.type")?.unwrap_or("model");
    ensure!(!matches!(kind, "adapter" | "imatrix"), companion(&format!("an {kind}")));
    let section = Section { gguf, name: gguf.require("general.architecture")? };
    ensure!(section.name != "clip", companion("a vision encoder"));
    let architecture = section.architecture()?;
    let find = |part: Part| tensors.iter().find(|tensor| tensor.name == part.name(Naming::Gguf));

    let (layers, context) = (section.require("block_count")?, section.require("context_length")?);
    let (hidden, query): (usize, usize) =
        (section.require("embedding_length")?, section.require("attention.head_count")?);
    let dim = section.get("attention.key_length")?.unwrap_or(hidden / query.max(1));
    ensure!(
        section.get("attention.value_length")?.unwrap_or(dim) == dim,
        Error::unsupported(gguf.path(), "a value length other than the key length")
    );
    let is_gemma3_27b = architecture == Architecture::GEMMA3 && layers == GEMMA3_27B_LAYERS;
    let local_base = section.get("rope.freq_base_swa")?;

    Ok(Config {
        architecture,
        layers,
        hidden,
        feed_forward: section.require("feed_forward_length")?,
        vocabulary: find(Part::Embedding).and_then(|tensor| tensor.dimensions.first().copied()).unwrap_or(0),
        heads: Heads { query, kv: section.get("attention.head_count_kv")?.unwrap_or(query), dim },
        score_divisor: if is_gemma3_27b { hidden / query.max(1) } else { dim } as f64,
        context,
        window: section.get("attention.sliding_window")?.filter(|&window| window > 0),
        sliding_layers: section.sliding_layers(architecture)?,
        epsilon: section.require::<f64>("attention.layer_norm_rms_epsilon")? as f32,
        rope: Rope {
            pairing: architecture.gguf_pairing,
            rotary_dim: section.get("rope.dimension_count")?.unwrap_or(dim),
        },
        rope_base: section.get("rope.freq_base")?.unwrap_or(10_000.0),
        rope_scalings: section.scaling(context)?.into_iter().collect(),
        local_rope_base: local_base.or(architecture.local_rope_base.map(f64::from)),
        qkv_bias: find(Part::Layer(0, LayerPart::QueryBias)).is_some(),
        tied: find(Part::Output).is_none(),
    })
}

impl<'a> Section<'a> {
    /// Refuses any model that would not run as it should.
    fn architecture(&self) -> Result<Architecture> {
        let (path, name) = (self.gguf.path(), self.name);
        let has_experts = self.get::<usize>("expert_count")?.unwrap_or(0) > 0;
        let known = Architecture::ALL.into_iter().find(|known| known.name == name && !has_experts);
        let architecture = known.ok_or_else(|| Architecture::refusal(path, name, has_experts))?;
        let refuse = |feature: &str| Error::unsupported(path, feature);
        ensure!(self.get("attention.causal")? != Some(false), refuse("attention that is not causal"));
        ensure!(self.get::<usize>("pooling_type")?.unwrap_or(0) == 0, refuse("an embedding or reranking model"));
        for (key, neutral) in REFUSED {
            ensure!(self.get(key)?.unwrap_or(neutral) == neutral, refuse(&format!("`{}`", self.key(key))));
        }
        Ok(architecture)
    }

    fn sliding_layers(&self, architecture: Architecture) -> Result<Option<SlidingLayers>> {
        let key = self.key("attention.sliding_window_pattern");
        if self.gguf.has_array(&key)? {
            return Ok(Some(SlidingLayers::Listed(self.gguf.array(&key)?)));
        }
        let periodic = self.gguf.get(&key)?.or(architecture.full_attention_period).map(SlidingLayers::Periodic);
        // Mistral slides in every layer, and Qwen only from one that the file would have to give.
        Ok(periodic.or((architecture == Architecture::LLAMA).then_some(SlidingLayers::From(0))))
    }

    fn scaling(&self, context: usize) -> Result<Option<RopeScaling>> {
        let factor = self.get("rope.scaling.factor")?.or(self.get("rope.scale_linear")?);
        Ok(match (self.get("rope.scaling.type")?.unwrap_or("linear"), factor.filter(|&factor| factor != 0.0)) {
            ("none", _) | ("linear" | "yarn", None) => None,
            ("linear", Some(factor)) => Some(RopeScaling::Linear(factor)),
            ("yarn", Some(factor)) => {
                // llama.cpp's converter puts either of two settings here. One is the magnitude, which is at least 1.
                // Neither llama.cpp nor transformers follows the other.
                let magnitude = self.get("rope.scaling.yarn_attn_factor")?.filter(|&magnitude: &f64| magnitude >= 1.0);
                Some(RopeScaling::Yarn {
                    factor,
                    original_context: self.get("rope.scaling.original_context_length")?.unwrap_or(context) as f64,
                    slow_turns: self.get("rope.scaling.yarn_beta_slow")?.unwrap_or(RopeScaling::YARN_TURNS[0]),
                    fast_turns: self.get("rope.scaling.yarn_beta_fast")?.unwrap_or(RopeScaling::YARN_TURNS[1]),
                    magnitude: magnitude.unwrap_or(RopeScaling::yarn_magnitude(factor)),
                })
            }
            (other, _) => return Err(Error::unsupported(self.gguf.path(), format!("the RoPE scaling `{other}`"))),
        })
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.name)
    }

    fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.gguf.get(&self.key(key))
    }

    fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.gguf.require(&self.key(key))
    }
}
