//! GGUF metadata to a [`Config`].

use std::path::{Path, PathBuf};

use flashweld::{Heads, Rope, RopePairing};

use super::{Checkpoint, FileTensor};
use crate::{
    Config, Error, Result, RopeScaling,
    error::ensure,
    gguf::Gguf,
    part::{LayerPart, Naming, Part},
};

const ROPE_FACTORS: &str = "rope_freqs.weight";

pub(super) fn open(path: &Path) -> Result<Checkpoint> {
    let mut gguf = Gguf::open_first_shard(path)?;
    let mut tensors = std::mem::take(&mut gguf.tensors);
    for index in 1..gguf.shards()? {
        tensors.append(&mut gguf.open_shard(index)?.tensors);
    }
    let mut config = read_config(&gguf, &tensors)?;
    if let Some(index) = tensors.iter().position(|tensor| tensor.name == ROPE_FACTORS) {
        let factors = tensors.swap_remove(index).check(&[config.rope.rotary_dim / 2])?.read_vector()?;
        config.rope_scalings.push(RopeScaling::Factors(factors));
    }
    Checkpoint::from_tensors(path, config, Naming::Gguf, tensors)
}

impl Gguf {
    /// Opens a whole file, or the shard that has the metadata of a split one.
    pub fn open_first_shard(path: &Path) -> Result<Self> {
        let given = Self::open(path)?;
        if given.get::<usize>("split.no")?.unwrap_or(0) == 0 { Ok(given) } else { given.open_shard(0) }
    }

    fn shards(&self) -> Result<usize> {
        Ok(self.get("split.count")?.unwrap_or(1))
    }

    fn open_shard(&self, index: usize) -> Result<Self> {
        let (path, shards) = (self.shard_path(index)?, self.shards()?);
        ensure!(path.exists(), Error::malformed(&path, format!("is missing; it is shard {} of {shards}", index + 1)));
        Self::open(&path)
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

fn read_config(gguf: &Gguf, tensors: &[FileTensor]) -> Result<Config> {
    let refuse = |feature: String| Error::unsupported(gguf.path(), feature);
    let architecture: &str = gguf.require("general.architecture")?;
    let pairing = match architecture {
        "llama" => RopePairing::Adjacent,
        "qwen2" => RopePairing::Halves,
        other => return Err(refuse(format!("the architecture `{other}`"))),
    };
    let key = |name: &str| format!("{architecture}.{name}");
    let count = |name: &str| gguf.get::<usize>(&key(name));
    let required = |name: &str| gguf.require::<usize>(&key(name));
    let find = |part: Part| tensors.iter().find(|tensor| tensor.name == part.name(Naming::Gguf));

    ensure!(count("expert_count")?.unwrap_or(0) == 0, refuse("a mixture of experts".into()));
    ensure!(gguf.get(&key("attention.causal"))? != Some(false), refuse("attention that is not causal".into()));
    for (name, neutral) in [("attention.scale", 0.0), ("attention.clamp_kqv", 0.0), ("rope.scaling.attn_factor", 1.0)] {
        ensure!(gguf.get(&key(name))?.unwrap_or(neutral) == neutral, refuse(format!("`{}`", key(name))));
    }

    let (hidden, query) = (required("embedding_length")?, required("attention.head_count")?);
    let dim = count("attention.key_length")?.unwrap_or(hidden / query.max(1));
    ensure!(
        count("attention.value_length")?.unwrap_or(dim) == dim,
        refuse("a value length other than the key length".into())
    );

    let factor = gguf.get(&key("rope.scaling.factor"))?.or(gguf.get(&key("rope.scale_linear"))?);
    let rope_scalings = match gguf.get(&key("rope.scaling.type"))?.unwrap_or("linear") {
        "none" => Vec::new(),
        "linear" => factor.filter(|&factor| factor != 0.0).map(RopeScaling::Linear).into_iter().collect(),
        other => return Err(refuse(format!("the RoPE scaling `{other}`"))),
    };

    Ok(Config {
        layers: required("block_count")?,
        hidden,
        feed_forward: required("feed_forward_length")?,
        vocabulary: find(Part::Embedding).and_then(|tensor| tensor.dimensions.first().copied()).unwrap_or(0),
        heads: Heads { query, kv: count("attention.head_count_kv")?.unwrap_or(query), dim },
        context: required("context_length")?,
        window: count("attention.sliding_window")?.filter(|&window| window > 0),
        // Mistral slides in every layer, and Qwen2 only from one that GGUF does not record.
        first_windowed_layer: (architecture == "llama").then_some(0),
        epsilon: gguf.require::<f64>(&key("attention.layer_norm_rms_epsilon"))? as f32,
        rope: Rope { pairing, rotary_dim: count("rope.dimension_count")?.unwrap_or(dim) },
        rope_base: gguf.get(&key("rope.freq_base"))?.unwrap_or(10_000.0),
        rope_scalings,
        qkv_bias: find(Part::Layer(0, LayerPart::QueryBias)).is_some(),
        tied: find(Part::Output).is_none(),
    })
}
