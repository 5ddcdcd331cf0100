//! Attention over candle's tensors.

mod call;
mod passes;

use std::sync::Arc;

use candle_core::{Result, Tensor};
use flashweld::{Corner, Window};

use self::call::Call;
use crate::{memory::Fresh, node, runtime::device_at};

/// What [`attention`] computes besides `softmax(scale × q · k) × v`. Any of them combine.
#[derive(Debug, Clone)]
pub struct AttentionOptions {
    /// `None` is `1 / sqrt(dim)`.
    pub scale: Option<f32>,
    /// The keys that a query sees, counted from its own.
    pub window: Window,
    /// Which key is a query's own. By default the last query is at the last key, as a cache needs.
    pub corner: Corner,
    /// Bounds each score to `cap × tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// It broadcasts to `[batch, head, query, key]`. In `U8`, a query sees a key where it is not 0. Floats are added to
    /// the scores, and get a gradient.
    pub mask: Option<Tensor>,
    /// ALiBi's slope for each head.
    pub alibi_slopes: Option<Tensor>,
    /// One more score for each head, which has no value. It gets a gradient.
    pub sinks: Option<Tensor>,
    /// Drops probabilities after the softmax.
    pub dropout: Option<Dropout>,
    /// How the sequences are stored.
    pub sequences: Sequences,
}

impl Default for AttentionOptions {
    fn default() -> Self {
        Self {
            scale: None,
            window: Window::FULL,
            corner: Corner::BottomRight,
            soft_cap: None,
            mask: None,
            alibi_slopes: None,
            sinks: None,
            dropout: None,
            sequences: Sequences::Batched,
        }
    }
}

/// Which probabilities are dropped.
#[derive(Debug, Clone, Copy)]
pub struct Dropout {
    /// From 0 to below 1.
    pub chance: f32,
    /// Give each layer and each step its own.
    pub seed: u64,
}

/// How the sequences of a batch are stored. Offsets, lengths and page numbers are `U32` or `I32`, and are read on the
/// device.
#[derive(Debug, Clone)]
pub enum Sequences {
    /// Queries, keys and values are `[batch, token, head, dim]`.
    Batched,
    /// They are `[token, head, dim]`, one sequence after another.
    Packed {
        /// Where each sequence starts among the queries, and where the last one ends.
        query_offsets: Tensor,
        /// The same for the keys.
        key_offsets: Tensor,
    },
    /// Queries are packed, and keys and values are `[page, token, head, dim]`. It has no backward pass.
    Paged {
        /// As in [`Sequences::Packed`].
        query_offsets: Tensor,
        /// The keys of each sequence.
        key_lengths: Tensor,
        /// A row of page numbers for each sequence.
        page_table: Tensor,
    },
}

/// Flash attention over `[batch, token, head, dim]` tensors in f32, f16 or bf16, with any strides. The query heads are
/// a multiple of the KV heads, and a head has up to 512 dimensions. A query that sees no key gets zeros.
pub fn attention(q: &Tensor, k: &Tensor, v: &Tensor, options: &AttentionOptions) -> Result<Tensor> {
    let call = Call::new([q, k, v], options)?;
    if call.is_empty() {
        return Tensor::zeros(call.output_shape(), q.dtype(), q.device());
    }
    let (output, log_sum_exp) = call.forward()?;
    let Some(log_sum_exp) = log_sum_exp else { return output.into_tensor() };

    let saved = Arc::new((call, log_sum_exp));
    let (call, for_inputs) = (&saved.0, saved.clone());
    let mut output = node::of_three(&call.inputs, output, move |output, gradient| {
        Ok(for_inputs.0.backward([output, &for_inputs.1, gradient], None)?.0)
    })?;
    // A custom op has three inputs at most, so each further one enters through a term of zeros.
    let computed = output.detach();
    for (learned, tensor) in call.learned() {
        let (saved, computed) = (saved.clone(), computed.clone());
        let zeros = Fresh::new(q.device(), &device_at(q.device().location())?, q.dtype(), call.output_shape(), true)?;
        let term = node::of_one(tensor, zeros, move |gradient| {
            saved.0.learned_gradient([&computed, &saved.1, gradient], learned)
        })?;
        output = (output + term)?;
    }
    Ok(output)
}
