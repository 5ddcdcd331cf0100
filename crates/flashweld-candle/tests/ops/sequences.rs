use candle_core::{DType, Device, Result, Tensor};
use flashweld_candle::{
    AttentionOptions, Window, flash_attn_varlen, flash_attn_varlen_alibi, flash_attn_varlen_alibi_windowed,
    flash_attn_varlen_alibi_windowed_softcap, flash_attn_varlen_paged_windowed,
};

use crate::{
    Random, assert_close, assert_refused, host,
    reference::{compare, unfused},
    tolerance,
};

on_each_device!(packed_sequences, packed_sequences_with_options, packed_sequences_with_slopes, paged_keys);

const QUERY_OFFSETS: [u32; 4] = [0, 5, 6, 40];
const KEY_OFFSETS: [u32; 4] = [0, 16, 48, 90];

/// Queries, keys and values, and the two tensors of offsets.
fn inputs(device: &Device) -> Result<(Vec<Tensor>, [Tensor; 2])> {
    let mut random = Random::new(4);
    let inputs = [(40, 4, 64), (90, 2, 64), (90, 2, 64)].map(|shape| random.tensor(shape, DType::F16, device));
    Ok((
        inputs.into_iter().collect::<Result<_>>()?,
        [Tensor::new(&QUERY_OFFSETS, device)?, Tensor::new(&KEY_OFFSETS, device)?],
    ))
}

fn one_by_one(x: &[Tensor], options: &AttentionOptions) -> Result<Tensor> {
    let sequence = |index: usize| {
        let part = |tensor: &Tensor, offsets: [u32; 4]| {
            tensor.narrow(0, offsets[index] as usize, (offsets[index + 1] - offsets[index]) as usize)?.unsqueeze(0)
        };
        unfused(&part(&x[0], QUERY_OFFSETS)?, &part(&x[1], KEY_OFFSETS)?, &part(&x[2], KEY_OFFSETS)?, options)?
            .squeeze(0)
    };
    Tensor::cat(&[sequence(0)?, sequence(1)?, sequence(2)?], 0)
}

fn causal() -> AttentionOptions {
    AttentionOptions { window: Window::CAUSAL, ..AttentionOptions::default() }
}

fn packed_sequences(device: &Device) -> Result<()> {
    let (inputs, [queries, keys]) = inputs(device)?;
    let attend = |x: &[Tensor], queries: &Tensor, keys: &Tensor| {
        flash_attn_varlen(&x[0], &x[1], &x[2], queries, keys, 34, 42, 0.125, true)
    };
    compare("packed", &inputs, |x| attend(x, &queries, &keys), |x| one_by_one(x, &causal()))?;

    let unowned = attend(&inputs, &queries.narrow(0, 0, 3)?, &keys.narrow(0, 0, 3)?)?.narrow(0, 6, 34)?;
    assert_close("queries of no sequence", &unowned, &unowned.zeros_like()?, 0.0)?;
    assert_refused(attend(&inputs, &queries, &keys.narrow(0, 0, 3)?), "must be [4]");
    assert_refused(attend(&inputs, &queries.to_dtype(DType::I64)?, &keys), "U32 or I32");
    Ok(())
}

fn packed_sequences_with_options(device: &Device) -> Result<()> {
    let ((inputs, [queries, keys]), slopes) = (inputs(device)?, Tensor::new(&[0.4f32, 0.3, 0.2, 0.1], device)?);
    let window = Window { before: Some(7), after: Some(1) };
    let options = AttentionOptions { window, soft_cap: Some(3.0), alibi_slopes: Some(slopes.clone()), ..causal() };
    let ours = |x: &[Tensor]| {
        flash_attn_varlen_alibi_windowed_softcap(
            &x[0],
            &x[1],
            &x[2],
            Some(&slopes),
            &queries,
            &keys,
            34,
            42,
            0.125,
            Some(7),
            Some(1),
            3.0,
        )
    };
    compare("options", &inputs, ours, |x| one_by_one(x, &options))
}

fn packed_sequences_with_slopes(device: &Device) -> Result<()> {
    let ((inputs, [queries, keys]), slopes) = (inputs(device)?, Tensor::new(&[0.4f32, 0.3, 0.2, 0.1], device)?);
    let options = AttentionOptions { alibi_slopes: Some(slopes.clone()), ..causal() };
    let ours =
        |x: &[Tensor]| flash_attn_varlen_alibi(&x[0], &x[1], &x[2], &slopes, &queries, &keys, 34, 42, 0.125, true);
    compare("causal", &inputs, ours, |x| one_by_one(x, &options))?;

    let (before, after) = (Some(7), Some(1));
    let options = AttentionOptions { window: Window { before, after }, ..options };
    let ours = |x: &[Tensor]| {
        flash_attn_varlen_alibi_windowed(&x[0], &x[1], &x[2], &slopes, &queries, &keys, 34, 42, 0.125, before, after)
    };
    compare("windowed", &inputs, ours, |x| one_by_one(x, &options))
}

fn paged_keys(device: &Device) -> Result<()> {
    let (x, [queries, keys]) = inputs(device)?;
    // Each sequence starts on a page, and the pool holds the six pages in reverse.
    let reversed = Tensor::new(&[5u32, 4, 3, 2, 1, 0], device)?;
    let pool = |tensor: &Tensor| tensor.pad_with_zeros(0, 0, 6)?.reshape((6, 16, 2, 64))?.index_select(&reversed, 0);
    let (k, v, table) = (pool(&x[1])?, pool(&x[2])?, Tensor::new(&[[5u32, 0, 0], [4, 3, 0], [2, 1, 0]], device)?);
    let attend = |prefixes, page| {
        flash_attn_varlen_paged_windowed(
            &x[0],
            &k,
            &v,
            &queries,
            &keys,
            &table,
            prefixes,
            34,
            42,
            0.125,
            None,
            Some(0),
            page,
            None,
        )
    };
    let expected = one_by_one(&x.iter().map(host).collect::<Result<Vec<_>>>()?, &causal())?;
    assert_refused(attend(Some(&table), 16), "mm_prefix_ranges");
    assert_refused(attend(None, 32), "a page has 32");
    assert_close("paged", &attend(None, 16)?, &expected, tolerance(DType::F16))
}
