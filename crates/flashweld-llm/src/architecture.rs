//! What sets each family of models apart, over the one forward pass.

use std::{fmt, path::Path};

use flashweld::{Activation, RopePairing};

use crate::Error;

/// A family of decoders with RMSNorm, RoPE, grouped-query attention and a gated feed-forward layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Architecture {
    /// Its `general.architecture` in GGUF.
    pub name: &'static str,
    /// How a GGUF file pairs the rows of Q and K. transformers always pairs halves.
    pub gguf_pairing: RopePairing,
    /// What the gate goes through.
    pub activation: Activation,
    /// Whether transformers always gives Q, K and V biases. A file of any family may have them.
    pub qkv_bias: bool,
    /// Whether each head of Q and K goes through RMSNorm before RoPE.
    pub head_norms: bool,
    /// Whether attention and the feed-forward layer go through RMSNorm before they are added to the residual stream.
    pub post_norms: bool,
    /// Whether embeddings are multiplied by the root of their width. It needs `post_norms`.
    pub scaled_embedding: bool,
    /// Whether transformers stores the weights of a norm less one.
    pub centred_norms: bool,
    /// Unless a file says otherwise, every so many layers one sees all the keys, and the others slide.
    pub full_attention_period: Option<usize>,
    /// The usual base of RoPE in the layers that slide, if they have their own.
    pub local_rope_base: Option<u32>,
}

impl Architecture {
    /// Llama, Mistral and SmolLM.
    pub const LLAMA: Self = Self {
        name: "llama",
        gguf_pairing: RopePairing::Adjacent,
        activation: Activation::Silu,
        qkv_bias: false,
        head_norms: false,
        post_norms: false,
        scaled_embedding: false,
        centred_norms: false,
        full_attention_period: None,
        local_rope_base: None,
    };
    /// Qwen2 and Qwen2.5.
    pub const QWEN2: Self = Self { name: "qwen2", gguf_pairing: RopePairing::Halves, qkv_bias: true, ..Self::LLAMA };
    /// The dense models of Qwen3.
    pub const QWEN3: Self = Self { name: "qwen3", qkv_bias: false, head_norms: true, ..Self::QWEN2 };
    /// The text model of Gemma 3.
    pub const GEMMA3: Self = Self {
        name: "gemma3",
        activation: Activation::Gelu,
        post_norms: true,
        scaled_embedding: true,
        centred_norms: true,
        full_attention_period: Some(6),
        local_rope_base: Some(10_000),
        ..Self::QWEN3
    };
    /// Every one that the engine runs.
    pub const ALL: [Self; 4] = [Self::LLAMA, Self::QWEN2, Self::QWEN3, Self::GEMMA3];

    /// The launches of a layer in a decode step, if each op is one.
    pub const fn launches_per_layer(&self) -> usize {
        5 + self.head_norms as usize + 2 * self.post_norms as usize
    }

    /// The error for a model of another architecture, or with experts.
    pub(crate) fn refusal(path: &Path, name: &str, has_experts: bool) -> Error {
        let feature =
            if has_experts { format!("a mixture of experts (`{name}`)") } else { format!("the architecture `{name}`") };
        Error::unsupported_but(path, feature, "use a dense llama, Mistral, qwen2, qwen3 or gemma3 model")
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}
