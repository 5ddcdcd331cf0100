//! Finds and loads the model that a command names, with a progress bar.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use flashweld::{Device, KvFormat};
use flashweld_llm::{Checkpoint, Config, Hub, Model, Quantization, Synthetic, Tokenizer};

use crate::progress::byte_progress;

pub const MODEL_HELP: &str =
    "A GGUF file, a safetensors folder, or a Hugging Face id: OWNER/NAME, or OWNER/NAME:Q4_K_M for GGUF";

/// A model that need not have a tokenizer.
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Source {
    #[arg(help = MODEL_HELP)]
    model: Option<PathBuf>,
    /// Random weights in a real shape: {llama-8b,qwen-7b,llama-1b}:{q4_0,q4_k_m,q8_0,q2_k,q3_k,iq4_nl,iq4_xs,mxfp4}
    #[arg(long, value_name = "SHAPE:MIX")]
    synthetic: Option<Synthetic>,
}

/// A model of which a check may take only the start.
#[derive(clap::Args)]
pub struct Shortened {
    #[command(flatten)]
    pub source: Source,
    /// Use only the first N layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
}

/// How weights are loaded.
#[derive(clap::Args)]
pub struct Loading {
    /// Quantize while loading: q4_0, q4_1, q5_0, q5_1, q8_0, q4_k_m, q5_k_m or q6_k
    #[arg(long, value_name = "TYPE")]
    pub quantize: Option<Quantization>,
}

/// How prompts are cut.
#[derive(clap::Args)]
pub struct Chunking {
    /// The most prompt tokens in one pass; fewer take less memory [default: 2048 on a GPU, 512 on the CPU]
    #[arg(long, value_name = "N")]
    pub chunk_tokens: Option<usize>,
}

/// How keys and values are cached.
#[derive(clap::Args)]
pub struct Caching {
    /// The cache's code, or the keys' and the values': f16, bf16, tq3, tq4, tq5, tq6 or tq8 [default: f16]
    #[arg(long, value_name = "CODE[,CODE]")]
    pub kv: Option<KvFormat>,
}

impl Caching {
    pub fn format(&self) -> KvFormat {
        self.kv.unwrap_or(KvFormat::F16)
    }
}

impl Source {
    pub fn open(&self) -> Result<Checkpoint> {
        Ok(match self.synthetic {
            Some(synthetic) => synthetic.checkpoint(),
            None => Checkpoint::open(&locate(self.path())?)?,
        })
    }

    /// The tokenizer of a model that is not synthetic.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Ok(Tokenizer::open(&locate(self.path())?)?)
    }

    fn path(&self) -> &Path {
        self.model.as_deref().expect("the argument group has a model wherever it has no synthetic one")
    }
}

impl Shortened {
    pub fn open(&self) -> Result<Checkpoint> {
        let mut checkpoint = self.source.open()?;
        self.layers.map(|layers| checkpoint.keep_layers(layers)).transpose()?;
        Ok(checkpoint)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.synthetic {
            Some(synthetic) => synthetic.fmt(f),
            None => self.path().display().fmt(f),
        }
    }
}

impl Loading {
    pub fn load(&self, device: &Device, checkpoint: &Checkpoint) -> Result<Model> {
        Ok(Model::load(device, checkpoint, self.quantize, &mut byte_progress())?)
    }

    pub fn load_dequantized(&self, device: &Device, checkpoint: &Checkpoint) -> Result<Model> {
        Ok(Model::load_dequantized(device, checkpoint, self.quantize, &mut byte_progress())?)
    }
}

/// The local path of a model, which is downloaded if need be.
pub fn locate(name: &Path) -> Result<PathBuf> {
    Ok(Hub::from_env().locate(name, &mut byte_progress())?)
}

/// Token ids that are spread over the vocabulary, and differ from one `variant` to the next.
pub fn fixed_tokens(config: &Config, variant: usize, len: usize) -> Vec<u32> {
    const PRIME_STRIDE: u64 = 7919;
    (0..len as u64)
        .map(|index| ((variant as u64 + (index + 1) * PRIME_STRIDE) % config.vocabulary as u64) as u32)
        .collect()
}
