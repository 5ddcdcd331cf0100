//! The tensors that a [`Config`] needs: their sizes, and their names in each file format.

use crate::{Architecture, Config};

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
    QueryNorm,
    KeyNorm,
    AttentionOutput,
    AttentionPostNorm,
    FeedForwardNorm,
    Gate,
    Up,
    Down,
    FeedForwardPostNorm,
}

/// Whose tensor names a file uses.
#[derive(Clone, Copy)]
pub(crate) enum Naming {
    Gguf,
    Transformers(Architecture),
}

impl LayerPart {
    pub const BIASES: [Self; 3] = [Self::QueryBias, Self::KeyBias, Self::ValueBias];
    pub const HEAD_NORMS: [Self; 2] = [Self::QueryNorm, Self::KeyNorm];
    pub const POST_NORMS: [Self; 2] = [Self::AttentionPostNorm, Self::FeedForwardPostNorm];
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
            Self::QueryNorm => ["attn_q_norm.weight", "self_attn.q_norm.weight"],
            Self::KeyNorm => ["attn_k_norm.weight", "self_attn.k_norm.weight"],
            Self::AttentionPostNorm => ["post_attention_norm.weight", "post_attention_layernorm.weight"],
            Self::FeedForwardPostNorm => ["post_ffw_norm.weight", "post_feedforward_layernorm.weight"],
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
        let head_norms = config.architecture.head_norms.then_some(LayerPart::HEAD_NORMS);
        let post_norms = config.architecture.post_norms.then_some(LayerPart::POST_NORMS);
        let norms = head_norms.into_iter().chain(post_norms).flatten();
        let of_layer = LayerPart::ALWAYS.into_iter().chain(biases).chain(norms);
        let layers = (0..config.layers).flat_map(move |layer| of_layer.clone().map(move |of| Self::Layer(layer, of)));
        [Self::Embedding, Self::OutputNorm].into_iter().chain((!config.tied).then_some(Self::Output)).chain(layers)
    }

    pub fn name(self, naming: Naming) -> String {
        let pick = |names: [&'static str; 2]| names[usize::from(!matches!(naming, Naming::Gguf))];
        match self {
            // Where there are post-norms, this norm's usual name means one of them.
            Self::Layer(layer, LayerPart::FeedForwardNorm)
                if matches!(naming, Naming::Transformers(Architecture { post_norms: true, .. })) =>
            {
                format!("model.layers.{layer}.pre_feedforward_layernorm.weight")
            }
            Self::Embedding => pick(["token_embd.weight", "model.embed_tokens.weight"]).into(),
            Self::OutputNorm => pick(["output_norm.weight", "model.norm.weight"]).into(),
            Self::Output => pick(["output.weight", "lm_head.weight"]).into(),
            Self::Layer(layer, part) => format!("{}.{layer}.{}", pick(["blk", "model.layers"]), pick(part.names())),
        }
    }

    /// Whether it is the weight of an RMSNorm.
    pub fn is_norm(self) -> bool {
        self.name(Naming::Gguf).ends_with("norm.weight")
    }

    /// A vector's length, or a matrix's rows and columns.
    pub fn dimensions(self, config: &Config) -> Vec<usize> {
        use LayerPart::*;
        let (Config { hidden, feed_forward, vocabulary, .. }, [queries, keys, _]) = (config, config.heads.widths());
        match self {
            Self::Embedding | Self::Output => vec![*vocabulary, *hidden],
            Self::OutputNorm
            | Self::Layer(_, AttentionNorm | FeedForwardNorm | AttentionPostNorm | FeedForwardPostNorm) => {
                vec![*hidden]
            }
            Self::Layer(_, QueryNorm | KeyNorm) => vec![config.heads.dim],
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
