//! Attention from candle's own ops, and the comparison of results and gradients with it.

use candle_core::{D, DType, Device, Result, Tensor, Var};
use flashweld_candle::{AttentionOptions, Corner};

use crate::{Random, assert_close, host, tolerance};

/// Batched attention in f32 on the CPU. Every query must see a key.
pub fn unfused(q: &Tensor, k: &Tensor, v: &Tensor, options: &AttentionOptions) -> Result<Tensor> {
    let ((batch, queries, heads, dim), (_, keys, kv_heads, _)) = (q.dims4()?, k.dims4()?);
    let owners = Tensor::from_iter((0..heads).map(|head| (head / (heads / kv_heads)) as u32), &Device::Cpu)?;
    let by_head = |tensor: &Tensor| tensor.transpose(1, 2)?.contiguous();
    let (k, v) = (by_head(k)?.index_select(&owners, 1)?, by_head(v)?.index_select(&owners, 1)?);
    let scale = options.scale.map_or((dim as f64).powf(-0.5), f64::from);
    let mut scores = (by_head(q)?.matmul(&k.t()?)? * scale)?;
    if let Some(cap) = options.soft_cap.map(f64::from) {
        scores = ((scores / cap)?.tanh()? * cap)?;
    }

    let shift = if options.corner == Corner::BottomRight { keys as i64 - queries as i64 } else { 0 };
    let by_offset = |value: &dyn Fn(i64) -> f32| {
        let offsets = (0..queries as i64).flat_map(|query| (0..keys as i64).map(move |key| key - query - shift));
        Tensor::from_iter(offsets.map(value), &Device::Cpu)?.reshape((queries, keys))
    };
    if let Some(slopes) = &options.alibi_slopes {
        let distances = by_offset(&|offset| offset.abs() as f32)?;
        scores = scores.broadcast_sub(&host(slopes)?.reshape((heads, 1, 1))?.broadcast_mul(&distances)?)?;
    }
    let within = |limit: Option<usize>, offset: i64| limit.is_none_or(|limit| offset <= limit as i64);
    let seen = |offset: i64| within(options.window.before, -offset) && within(options.window.after, offset);
    scores = scores.broadcast_add(&by_offset(&|offset| if seen(offset) { 0.0 } else { f32::NEG_INFINITY })?)?;
    scores = match &options.mask {
        Some(mask) if mask.dtype() == DType::U8 => scores.broadcast_add(&host(mask)?.log()?)?,
        Some(bias) => scores.broadcast_add(bias)?,
        None => scores,
    };
    if let Some(sinks) = &options.sinks {
        let column = sinks.reshape((heads, 1, 1))?.broadcast_as((batch, heads, queries, 1))?;
        scores = Tensor::cat(&[scores, column], D::Minus1)?;
    }
    let probabilities = candle_nn::ops::softmax(&scores, D::Minus1)?.narrow(D::Minus1, 0, keys)?;
    probabilities.contiguous()?.matmul(&v)?.transpose(1, 2)
}

/// Compares `ours` of some tensors with `theirs` of their f32 copies on the CPU: the results, with and without
/// autograd, and the gradient of each tensor.
pub fn compare(
    what: &str,
    inputs: &[Tensor],
    ours: impl Fn(&[Tensor]) -> Result<Tensor>,
    theirs: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    let variable = |tensor: &Tensor| Var::from_tensor(tensor).map(Var::into_inner);
    let tracked = inputs.iter().map(variable).collect::<Result<Vec<_>>>()?;
    let copies = inputs.iter().map(|input| variable(&host(input)?)).collect::<Result<Vec<_>>>()?;
    let (actual, expected) = (ours(&tracked)?, theirs(&copies)?);
    let (dtype, share) = (inputs[0].dtype(), tolerance(inputs[0].dtype()));
    assert_eq!(actual.dtype(), dtype, "{what}");
    assert_close(what, &actual, &expected, share)?;
    assert_close(&format!("{what}, without autograd"), &ours(inputs)?, &expected, share)?;

    let weights = Random::new(7).tensor(actual.shape(), dtype, actual.device())?;
    let (actual, expected) = ((actual * &weights)?.backward()?, (expected * host(&weights)?)?.backward()?);
    for (index, (tracked, copy)) in tracked.iter().zip(&copies).enumerate() {
        let [actual, expected] =
            [actual.get(tracked), expected.get(copy)].map(|gradient| gradient.expect("a gradient"));
        assert_close(&format!("{what}, gradient {index}"), actual, expected, share)?;
    }
    Ok(())
}
