//! The tensors that a [`Config`] needs: their sizes, and their names in each file format.

use crate::Config;

/// One tensor of a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    Embedding,
    OutputNorm,
    Output,
    Layer(usize, LayerPart),
}

/// One tensor of a layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum LayerPart {
    AttentionNorm,
    Query,
    Key,
    Value,
    QueryBias,
    KeyBias,
    ValueBias,
    AttentionOutput,
    FeedForwardNorm,
    Gate,
    Up,
    Down,
}

/// Whose tensor names a file uses.
#[derive(Clone, Copy)]
pub(crate) enum Naming {
    Gguf,
    Transformers,
}

impl LayerPart {
    pub const BIASES: [Self; 3] = [Self::QueryBias, Self::KeyBias, Self::ValueBias];
    const ALWAYS: [Self; 9] = [
        Self::AttentionNorm,
        Self::Query,
        Self::Key,
        Self::Value,
        Self::AttentionOutput,
        Self::FeedForwardNorm,
        Self::Gate,
        Self::Up,
        Self::Down,
    ];

    const fn names(self) -> [&'static str; 2] {
        match self {
            Self::AttentionNorm => ["attn_norm.weight", "input_layernorm.weight"],
            Self::Query => ["attn_q.weight", "self_attn.q_proj.weight"],
            Self::Key => ["attn_k.weight", "self_attn.k_proj.weight"],
            Self::Value => ["attn_v.weight", "self_attn.v_proj.weight"],
            Self::QueryBias => ["attn_q.bias", "self_attn.q_proj.bias"],
            Self::KeyBias => ["attn_k.bias", "self_attn.k_proj.bias"],
            Self::ValueBias => ["attn_v.bias", "self_attn.v_proj.bias"],
            Self::AttentionOutput => ["attn_output.weight", "self_attn.o_proj.weight"],
            Self::FeedForwardNorm => ["ffn_norm.weight", "post_attention_layernorm.weight"],
            Self::Gate => ["ffn_gate.weight", "mlp.gate_proj.weight"],
            Self::Up => ["ffn_up.weight", "mlp.up_proj.weight"],
            Self::Down => ["ffn_down.weight", "mlp.down_proj.weight"],
        }
    }
}

impl Part {
    /// Every tensor of a model.
    pub fn all(config: &Config) -> impl Iterator<Item = Self> {
        let biases = config.qkv_bias.then_some(LayerPart::BIASES).into_iter().flatten();
        let of_layer = LayerPart::ALWAYS.into_iter().chain(biases);
        let layers = (0..config.layers).flat_map(move |layer| of_layer.clone().map(move |of| Self::Layer(layer, of)));
        [Self::Embedding, Self::OutputNorm].into_iter().chain((!config.tied).then_some(Self::Output)).chain(layers)
    }

    pub fn name(self, naming: Naming) -> String {
        let pick = |names: [&'static str; 2]| names[naming as usize];
        match self {
            Self::Embedding => pick(["token_embd.weight", "model.embed_tokens.weight"]).into(),
            Self::OutputNorm => pick(["output_norm.weight", "model.norm.weight"]).into(),
            Self::Output => pick(["output.weight", "lm_head.weight"]).into(),
            Self::Layer(layer, part) => format!("{}.{layer}.{}", pick(["blk", "model.layers"]), pick(part.names())),
        }
    }

    /// A vector's length, or a matrix's rows and columns.
    pub fn dimensions(self, config: &Config) -> Vec<usize> {
        use LayerPart::*;
        let (Config { hidden, feed_forward, vocabulary, .. }, [queries, keys, _]) = (config, config.heads.widths());
        match self {
            Self::Embedding | Self::Output => vec![*vocabulary, *hidden],
            Self::OutputNorm | Self::Layer(_, AttentionNorm | FeedForwardNorm) => vec![*hidden],
            Self::Layer(_, Query) => vec![queries, *hidden],
            Self::Layer(_, Key | Value) => vec![keys, *hidden],
            Self::Layer(_, QueryBias) => vec![queries],
            Self::Layer(_, KeyBias | ValueBias) => vec![keys],
            Self::Layer(_, AttentionOutput) => vec![*hidden, queries],
            Self::Layer(_, Gate | Up) => vec![*feed_forward, *hidden],
            Self::Layer(_, Down) => vec![*hidden, *feed_forward],
        }
    }
}
