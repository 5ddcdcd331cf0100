//! [`attention`] under the signatures of `candle_flash_attn` and `candle_nn::ops::sdpa`.

#![allow(clippy::too_many_arguments, reason = "the signatures are those that callers already use")]

use candle_core::{DType, Result, Tensor, bail};

use crate::{AttentionOptions, Sequences, Window, attention};

fn windowed(scale: f32, before: Option<usize>, after: Option<usize>) -> AttentionOptions {
    AttentionOptions { scale: Some(scale), window: Window { before, after }, ..AttentionOptions::default() }
}

/// In flash-attn, a cap of 0 is none.
fn capped(options: AttentionOptions, alibi_slopes: Option<&Tensor>, cap: f32) -> AttentionOptions {
    AttentionOptions { alibi_slopes: alibi_slopes.cloned(), soft_cap: (cap != 0.0).then_some(cap), ..options }
}

/// Attention over `[batch, token, head, dim]`. If it is causal, the last query is at the last key.
pub fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, softmax_scale: f32, causal: bool) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`] over the keys from `window_size_left` before a query's own to `window_size_right` after it.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    attention(q, k, v, &windowed(softmax_scale, window_size_left, window_size_right))
}

/// [`flash_attn`] with a slope for each head.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, alibi_slopes, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn_windowed`] with a slope for each head.
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let (left, right) = (window_size_left, window_size_right);
    flash_attn_alibi_windowed_softcap(q, k, v, Some(alibi_slopes), softmax_scale, left, right, 0.0)
}

/// [`flash_attn_alibi_windowed`] with a bound on the scores, unless that is 0.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    attention(q, k, v, &capped(windowed(softmax_scale, window_size_left, window_size_right), alibi_slopes, softcap))
}

/// [`flash_attn`] over `[token, head, dim]`, where `seqlens_q` and `seqlens_k` are the `batch + 1` offsets of the
/// sequences. The kernels need no bound on a sequence's length, so the two maxima change nothing.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let right = causal.then_some(0);
    flash_attn_varlen_windowed(q, k, v, seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, None, right)
}

/// [`flash_attn_varlen`] with a window.
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    packed([q, k, v], [seqlens_q, seqlens_k], windowed(softmax_scale, window_size_left, window_size_right))
}

/// [`flash_attn_varlen`] with a slope for each head.
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let options = windowed(softmax_scale, None, causal.then_some(0));
    packed([q, k, v], [seqlens_q, seqlens_k], capped(options, Some(alibi_slopes), 0.0))
}

/// [`flash_attn_varlen_windowed`] with a slope for each head.
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let options = windowed(softmax_scale, window_size_left, window_size_right);
    packed([q, k, v], [seqlens_q, seqlens_k], capped(options, Some(alibi_slopes), 0.0))
}

/// [`flash_attn_varlen_alibi_windowed`] with a bound on the scores, unless that is 0.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let options = windowed(softmax_scale, window_size_left, window_size_right);
    packed([q, k, v], [seqlens_q, seqlens_k], capped(options, alibi_slopes, softcap))
}

/// [`flash_attn_varlen_windowed`] over keys and values of `[page, token, head, dim]`, with a row of `block_table` for
/// each sequence. `mm_prefix_ranges` must be `None`.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    if mm_prefix_ranges.is_some() {
        bail!("attention: `mm_prefix_ranges` is not supported");
    }
    if k.dims().get(1) != Some(&page_block_size) {
        bail!("attention: k is {:?}, but a page has {page_block_size} tokens", k.dims());
    }
    let (offsets, batch) = (seqlens_k.to_dtype(DType::U32)?, seqlens_k.dims1()?.saturating_sub(1));
    let key_lengths = (offsets.narrow(0, 1, batch)? - offsets.narrow(0, 0, batch)?)?;
    let sequences = Sequences::Paged { query_offsets: seqlens_q.clone(), key_lengths, page_table: block_table.clone() };
    let options = capped(windowed(softmax_scale, window_size_left, window_size_right), None, softcap.unwrap_or(0.0));
    attention(q, k, v, &AttentionOptions { sequences, ..options })
}

fn packed([q, k, v]: [&Tensor; 3], offsets: [&Tensor; 2], options: AttentionOptions) -> Result<Tensor> {
    let [query_offsets, key_offsets] = offsets.map(Tensor::clone);
    attention(q, k, v, &AttentionOptions { sequences: Sequences::Packed { query_offsets, key_offsets }, ..options })
}

/// Attention over `[batch, head, token, dim]`. `mask` is [`AttentionOptions::mask`], and a `softcapping` of 1 is none.
/// The result lies in memory by token, so the usual `transpose(1, 2)` and `reshape` after it copy nothing.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    if [q, k, v].map(Tensor::rank) != [4; 3] {
        bail!("sdpa: q, k and v are {:?}, but must be [batch, head, token, dim]", [q, k, v].map(Tensor::dims));
    }
    let options = AttentionOptions {
        mask: mask.cloned(),
        soft_cap: (softcapping != 1.0).then_some(softcapping),
        ..windowed(scale, None, do_causal.then_some(0))
    };
    attention(&q.transpose(1, 2)?, &k.transpose(1, 2)?, &v.transpose(1, 2)?, &options)?.transpose(1, 2)
}
