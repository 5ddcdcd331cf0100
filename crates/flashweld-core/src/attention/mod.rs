//! What an attention call computes. Every algorithm and back end follows this one descriptor.

mod backward;
mod batch;
pub mod dropout;
mod dtype;
mod mask;
pub mod quantized;
mod tensor;

use self::tensor::span;
pub use self::{
    backward::{AttentionBackward, GradientStrides},
    batch::{Keys, Queries},
    dtype::{Dtype, Element},
    mask::{Corner, Mask, MaskKind, Window},
    tensor::{Extent, Strides},
};
use crate::{
    Result,
    op::{MAX_HEAD_DIM, MAX_HEADS, validate_groups},
    operand::MAX_ELEMENTS,
    require, require_count,
};

const OP: &str = "attention";
/// The most sequences, queries or keys, so that sums and differences of positions fit 32 bits.
pub const MAX_LENGTH: usize = 1 << 28;
/// The largest scale or soft cap, far enough from the ends of f32 for their products and quotient.
const MAX_FACTOR: f32 = 1e15;
/// The most scores that [`Algorithm::Naive`] keeps: 8 GiB of them.
pub const MAX_NAIVE_SCORES: usize = 1 << 31;

/// The strides of each tensor of a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttentionStrides {
    /// The queries'.
    pub queries: Strides,
    /// The keys'.
    pub keys: Strides,
    /// The values'.
    pub values: Strides,
    /// The output's.
    pub output: Strides,
    /// The log-sum-exp's, which has one element for each head.
    pub log_sum_exp: Strides,
}

/// How the result is computed. They differ only in rounding, time and memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Writes every score to the workspace. It refuses more than [`MAX_NAIVE_SCORES`].
    Naive,
    /// Works on tiles in shared memory, or in cache, in two passes: one for the softmax's statistics, one for the output.
    Tiled,
    /// One pass with an online softmax, on matrix instructions where there are any.
    #[default]
    Flash,
}

/// A choice that is made by problem size unless it is forced.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Switch {
    /// Planning decides.
    #[default]
    Auto,
    /// On, wherever the kernel has the choice.
    On,
    /// Off.
    Off,
}

/// `softmax(scores) × values`, where the score of a query and a key is built in this order:
///
/// 1. `scale * q · k`;
/// 2. `cap * tanh(score / cap)`, with a soft cap;
/// 3. minus the head's slope times the distance from the query's own key, with ALiBi;
/// 4. plus the bias, or -∞ where the boolean mask or the window hides the key.
///
/// A head's sink is one more score, which has no value. A query that sees no key gets zeros, and its log-sum-exp is its
/// sink, or -∞. Offsets, lengths and page numbers are read on the device. Wrong ones touch nothing outside the views,
/// but a wrong length or page spoils its sequence, and offsets that fall spoil the call: pad them with the last one.
/// Packed queries that belong to no sequence are not written.
///
/// `flashweld::Plan::attention` plans it, and has an example.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Attention {
    /// The type of the queries, keys, values, bias and output. Sums and the softmax are f32.
    pub dtype: Dtype,
    /// The sequences.
    pub batch: usize,
    /// The queries of the batch.
    pub queries: Queries,
    /// The keys of the batch.
    pub keys: Keys,
    /// The query heads. Head `h` reads KV head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// The heads of keys and values.
    pub kv_heads: usize,
    /// The elements of a query and of a key, up to 512.
    pub qk_dim: usize,
    /// The elements of a value and of an output, up to 512.
    pub v_dim: usize,
    /// The layout of the tensors. `None` is contiguous and [token-major](Extent::token_major).
    pub strides: Option<AttentionStrides>,
    /// `None` is `1 / sqrt(qk_dim)`.
    pub scale: Option<f32>,
    /// The keys that a query sees.
    pub window: Window,
    /// Which key is a query's own, for the window and for ALiBi.
    pub corner: Corner,
    /// The bound of the scores.
    pub soft_cap: Option<f32>,
    /// Whether each head has an f32 slope.
    pub alibi: bool,
    /// Whether each head has an f32 sink.
    pub sinks: bool,
    /// A boolean mask or a bias.
    pub mask: Option<Mask>,
    /// The chance, from 0 to below 1, that each probability is [dropped](dropout) after the softmax. The others are
    /// divided by one minus it. The seed is two words on the device.
    pub dropout: Option<f32>,
    /// Whether the natural logarithm of each softmax's denominator is written too, as f32.
    pub log_sum_exp: bool,
    /// How it is computed.
    pub algorithm: Algorithm,
    /// Whether a tile of queries is several subtiles, each with its own softmax, that share each read of keys and values.
    pub subtiling: Switch,
    /// Whether loads, the two products and the softmax of different blocks of keys overlap on the matrix levels
    /// of a GPU. It costs short calls nothing, so `Auto` is on.
    pub pipelining: Switch,
}

impl Attention {
    /// Plain multi-head attention over contiguous `[batch, token, head, dim]` tensors.
    pub const fn new(dtype: Dtype, batch: usize, [queries, keys]: [usize; 2], heads: usize, dim: usize) -> Self {
        Self {
            dtype,
            batch,
            queries: Queries::Each(queries),
            keys: Keys::Each(keys),
            heads,
            kv_heads: heads,
            qk_dim: dim,
            v_dim: dim,
            strides: None,
            scale: None,
            window: Window::FULL,
            corner: Corner::BottomRight,
            soft_cap: None,
            alibi: false,
            sinks: false,
            mask: None,
            dropout: None,
            log_sum_exp: false,
            algorithm: Algorithm::Flash,
            subtiling: Switch::Auto,
            pipelining: Switch::Auto,
        }
    }

    /// What multiplies each dot product.
    pub fn score_scale(&self) -> f32 {
        self.scale.unwrap_or((self.qk_dim as f32).sqrt().recip())
    }

    /// The query heads that share a KV head.
    pub const fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The sizes of the queries, keys, values, output and log-sum-exp.
    pub const fn extents(&self) -> [Extent; 5] {
        let (batch, tokens) = match self.queries {
            Queries::Each(tokens) => (self.batch, tokens),
            Queries::Packed(tokens) => (1, tokens),
        };
        let queries = Extent { batch, tokens, heads: self.heads, dim: self.qk_dim };
        let (batch, tokens) = match self.keys {
            Keys::Each(tokens) | Keys::Padded(tokens) => (self.batch, tokens),
            Keys::Packed(tokens) => (1, tokens),
            Keys::Paged { pages, page_tokens, .. } => (pages, page_tokens),
        };
        let keys = Extent { batch, tokens, heads: self.kv_heads, dim: self.qk_dim };
        [
            queries,
            keys,
            Extent { dim: self.v_dim, ..keys },
            Extent { dim: self.v_dim, ..queries },
            Extent { dim: 1, ..queries },
        ]
    }

    /// The strides of the tensors of [`Attention::extents`].
    pub fn tensor_strides(&self) -> [Strides; 5] {
        match self.strides {
            Some(AttentionStrides { queries, keys, values, output, log_sum_exp }) => {
                [queries, keys, values, output, log_sum_exp]
            }
            None => self.extents().map(Extent::token_major),
        }
    }

    /// The queries of the whole batch.
    pub const fn total_queries(&self) -> usize {
        self.extents()[0].batch * self.extents()[0].tokens
    }

    /// The most keys that one sequence can have.
    pub const fn most_keys(&self) -> usize {
        match self.keys {
            Keys::Each(keys) | Keys::Padded(keys) | Keys::Packed(keys) => keys,
            Keys::Paged { page_tokens, table_width, .. } => page_tokens.saturating_mul(table_width),
        }
    }

    /// The elements from the first to the last of the mask.
    pub fn mask_span(&self, mask: &Mask) -> usize {
        span([self.batch, self.heads, mask.covers[0], mask.covers[1]].into_iter().zip(mask.strides), 1)
    }

    /// Refuses a call that has no meaning or is past a limit.
    pub fn validate(&self) -> Result<()> {
        let Self { heads, kv_heads, .. } = *self;
        let [queries, keys, _, output, log_sum_exp] = self.extents();
        for (name, size, limit) in [
            ("sequences", self.batch, MAX_LENGTH),
            ("queries", queries.tokens, MAX_LENGTH),
            ("keys", self.most_keys(), MAX_LENGTH),
            ("pages", keys.batch, MAX_LENGTH),
            ("heads", heads, MAX_HEADS),
            ("dimensions of a query", self.qk_dim, MAX_HEAD_DIM),
            ("dimensions of a value", self.v_dim, MAX_HEAD_DIM),
        ] {
            require_count(OP, name, size, limit)?;
        }
        validate_groups(OP, heads, kv_heads)?;
        let rows = (self.total_queries() + self.batch).saturating_mul(heads);
        require!(
            OP,
            rows <= MAX_ELEMENTS / 16,
            "{} queries of {heads} heads are past the limit of 2²⁸ rows",
            self.total_queries()
        );
        validate_scoring(OP, self.score_scale(), self.soft_cap)?;
        if let Some(chance) = self.dropout {
            require!(OP, (0.0..1.0).contains(&chance), "the chance of dropout must be from 0 to below 1, not {chance}");
        }
        let [.., output_strides, statistic_strides] = self.tensor_strides();
        require!(
            OP,
            output.is_disjoint(output_strides),
            "the output's rows overlap: {output:?} with {output_strides:?}"
        );
        require!(
            OP,
            !self.log_sum_exp || log_sum_exp.is_disjoint(statistic_strides),
            "the log-sum-exp's elements overlap: {log_sum_exp:?} with {statistic_strides:?}"
        );
        if let Some(Mask { covers, .. }) = self.mask {
            let needed = [
                if let Queries::Each(queries) = self.queries { queries } else { 1 },
                if let Keys::Each(keys) = self.keys { keys } else { 1 },
            ];
            require!(
                OP,
                (0..2).all(|axis| (needed[axis]..=MAX_LENGTH).contains(&covers[axis])),
                "the mask covers {covers:?} queries and keys, and must cover from {needed:?} to {MAX_LENGTH}"
            );
        }
        let scores = (self.total_queries() * heads).saturating_mul(self.most_keys());
        require!(
            OP,
            self.algorithm != Algorithm::Naive || scores <= MAX_NAIVE_SCORES,
            "the naive algorithm would keep {scores} scores (every query times the most keys, which is all of them if they are packed), and its limit is {MAX_NAIVE_SCORES}: use flash"
        );
        Ok(())
    }
}

pub(crate) fn validate_scoring(op: &'static str, scale: f32, soft_cap: Option<f32>) -> Result<()> {
    require!(op, scale.abs() <= MAX_FACTOR, "the scale must be finite and within ±{MAX_FACTOR:e}, not {scale:e}");
    if let Some(cap) = soft_cap {
        require!(
            op,
            (MAX_FACTOR.recip()..=MAX_FACTOR).contains(&cap),
            "the soft cap must be positive and at most {MAX_FACTOR:e}, or `None`, not {cap:e}"
        );
    }
    Ok(())
}
