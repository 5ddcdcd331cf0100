use std::thread;

use candle_core::{D, DType, Device, Result, Tensor, Var};
use flashweld_candle::{
    AttentionOptions, Corner, Dropout, Window, attention, flash_attn, flash_attn_alibi,
    flash_attn_alibi_windowed_softcap, sdpa,
};

use crate::{
    Random, assert_close, assert_refused, host,
    reference::{compare, unfused},
};

on_each_device!(
    random_calls_in_f32,
    random_calls_in_f16,
    random_calls_in_bf16,
    boolean_mask,
    bias_and_sinks_get_gradients,
    slopes_and_cap,
    head_major_signature,
    dropout_is_the_same_in_both_passes,
    queries_without_keys_get_zeros,
    threads_share_a_device,
    bad_calls_name_their_cause,
);

fn causal(scale: f32) -> AttentionOptions {
    AttentionOptions { scale: Some(scale), window: Window::CAUSAL, ..AttentionOptions::default() }
}

/// 2 sequences of 19 queries and 45 keys, with 4 heads on 2 KV heads.
fn inputs(dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(1);
    [(2, 19, 4, 64), (2, 45, 2, 64), (2, 45, 2, 64)]
        .into_iter()
        .map(|shape| random.tensor(shape, dtype, device))
        .collect()
}

/// The same values in one of five layouts. The last two cannot be read where they lie.
fn laid_out(tensor: &Tensor, layout: usize) -> Result<Tensor> {
    let swapped = |axis| tensor.transpose(1, axis)?.contiguous()?.transpose(1, axis);
    let padded =
        |before| tensor.pad_with_zeros(3, before, 16 - before)?.contiguous()?.narrow(3, before, tensor.dim(3)?);
    match layout {
        0 => Ok(tensor.clone()),
        1 => swapped(2),
        2 => padded(8),
        3 => padded(1),
        _ => swapped(3),
    }
}

fn random_calls(dtype: DType, [dim, v_dim]: [usize; 2], device: &Device) -> Result<()> {
    let mut random = Random::new(dim as u64);
    for _ in 0..12 {
        let [batch, kv_heads, group, queries] = [3, 3, 4, 70].map(|most| 1 + random.below(most));
        let keys = queries + 1 + random.below(150);
        let window = [Window::FULL, Window::CAUSAL, Window { before: Some(9), after: Some(3) }][random.below(3)];
        let corner = [Corner::TopLeft, Corner::BottomRight][random.below(2)];
        let options = AttentionOptions { window, corner, ..AttentionOptions::default() };
        let layouts = [(); 3].map(|()| random.below(5));
        let shapes =
            [(batch, queries, kv_heads * group, dim), (batch, keys, kv_heads, dim), (batch, keys, kv_heads, v_dim)];
        let inputs = shapes.into_iter().map(|shape| random.tensor(shape, dtype, device)).collect::<Result<Vec<_>>>()?;
        let ours = |x: &[Tensor]| {
            let [q, k, v] = [0, 1, 2].map(|index| laid_out(&x[index], layouts[index]));
            attention(&q?, &k?, &v?, &options)
        };
        let what = format!("{shapes:?} in layouts {layouts:?}, {window:?}, {corner:?}");
        compare(&what, &inputs, ours, |x| unfused(&x[0], &x[1], &x[2], &options))?;
    }
    Ok(())
}

fn random_calls_in_f32(device: &Device) -> Result<()> {
    random_calls(DType::F32, [20, 7], device)
}

fn random_calls_in_f16(device: &Device) -> Result<()> {
    random_calls(DType::F16, [64, 64], device)
}

fn random_calls_in_bf16(device: &Device) -> Result<()> {
    random_calls(DType::BF16, [128, 128], device)
}

fn boolean_mask(device: &Device) -> Result<()> {
    let mask = Random::new(2).tensor((2, 1, 19, 45), DType::F32, device)?.gt(-1.0)?;
    let options = AttentionOptions { mask: Some(mask), ..causal(0.2) };
    let ours = |x: &[Tensor]| attention(&x[0], &x[1], &x[2], &options);
    compare("mask", &inputs(DType::F16, device)?, ours, |x| unfused(&x[0], &x[1], &x[2], &options))
}

fn bias_and_sinks_get_gradients(device: &Device) -> Result<()> {
    let (mut random, mut inputs) = (Random::new(3), inputs(DType::F32, device)?);
    inputs.extend([random.tensor((4, 1, 45), DType::F32, device)?, random.tensor(4, DType::F32, device)?]);
    let options =
        |x: &[Tensor]| AttentionOptions { mask: Some(x[3].clone()), sinks: Some(x[4].clone()), ..causal(0.1) };
    let ours = |x: &[Tensor]| attention(&x[0], &x[1], &x[2], &options(x));
    compare("bias", &inputs, ours, |x| unfused(&x[0], &x[1], &x[2], &options(x)))
}

fn slopes_and_cap(device: &Device) -> Result<()> {
    let (slopes, inputs) = (Tensor::new(&[0.5f32, 0.25, 0.125, 0.0625], device)?, inputs(DType::F32, device)?);
    let alibi = AttentionOptions { alibi_slopes: Some(slopes.clone()), ..causal(0.2) };
    let ours = |x: &[Tensor]| flash_attn_alibi(&x[0], &x[1], &x[2], &slopes, 0.2, true);
    compare("slopes", &inputs, ours, |x| unfused(&x[0], &x[1], &x[2], &alibi))?;

    let capped = AttentionOptions { soft_cap: Some(2.0), window: Window { before: Some(20), after: Some(2) }, ..alibi };
    let ours = |x: &[Tensor]| {
        flash_attn_alibi_windowed_softcap(&x[0], &x[1], &x[2], Some(&slopes), 0.2, Some(20), Some(2), 2.0)
    };
    compare("cap", &inputs, ours, |x| unfused(&x[0], &x[1], &x[2], &capped))
}

fn head_major_signature(device: &Device) -> Result<()> {
    let ours = |x: &[Tensor]| {
        let [q, k, v] = [0, 1, 2].map(|index| x[index].transpose(1, 2)?.contiguous());
        sdpa(&q?, &k?, &v?, None, true, 0.2, 1.0)?.transpose(1, 2)
    };
    compare("sdpa", &inputs(DType::F16, device)?, ours, |x| unfused(&x[0], &x[1], &x[2], &causal(0.2)))
}

/// With equal scores and values that are the identity, the output is the pattern of what is kept.
fn dropout_is_the_same_in_both_passes(device: &Device) -> Result<()> {
    let zeros = Tensor::zeros((1, 64, 1, 64), DType::F32, device)?;
    let identity =
        Var::from_tensor(&Tensor::eye(64, DType::F32, &Device::Cpu)?.reshape(zeros.shape())?.to_device(device)?)?;
    let pattern = |seed| {
        let options = AttentionOptions { dropout: Some(Dropout { chance: 0.25, seed }), ..AttentionOptions::default() };
        attention(&zeros, &zeros, &identity, &options)?.reshape((64, 64))
    };
    let kept = pattern(1)?;
    let dropped = |pattern: &Tensor| host(pattern)?.eq(0.0)?.flatten_all()?.to_vec1::<u8>();
    let count: usize = dropped(&kept)?.into_iter().map(usize::from).sum();
    assert!((900..1150).contains(&count), "{count} of 4,096 were dropped");
    assert_eq!(dropped(&kept)?, dropped(&pattern(1)?)?);
    assert_ne!(dropped(&kept)?, dropped(&pattern(1 << 32 | 1)?)?);
    let gradient = kept.backward()?.get(&identity).expect("a gradient").reshape((64, 64))?;
    assert_close("gradient", &gradient, &host(&kept)?.sum_keepdim(0)?.t()?.broadcast_as((64, 64))?, 1e-5)
}

fn queries_without_keys_get_zeros(device: &Device) -> Result<()> {
    let (q, k) = (Tensor::ones((1, 3, 1, 1), DType::F32, device)?, Tensor::ones((1, 1, 1, 1), DType::F32, device)?);
    let outputs = |q: &Tensor, k: &Tensor, v: &Tensor| flash_attn(q, k, v, 1.0, true)?.flatten_all()?.to_vec1::<f32>();
    assert_eq!(outputs(&q, &k, &(&k * 5.0)?)?, [0.0, 0.0, 5.0]);
    let none = k.narrow(1, 0, 0)?;
    assert_eq!(outputs(&q, &none, &none)?, [0.0; 3]);
    assert_eq!(flash_attn(&none, &k, &k, 1.0, true)?.dims(), [1, 0, 1, 1]);
    Ok(())
}

fn threads_share_a_device(device: &Device) -> Result<()> {
    // Each thread makes its own tensors, since candle's default stream is another one on each.
    let attend = || {
        let x = inputs(DType::F16, device)?;
        host(&flash_attn(&x[0], &x[1], &x[2], 0.2, true)?)
    };
    let expected = attend()?;
    let repeat = || (0..20).try_for_each(|_| assert_close("threads", &attend()?, &expected, 0.0));
    thread::scope(|scope| {
        [scope.spawn(repeat), scope.spawn(repeat)].into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })
}

fn bad_calls_name_their_cause(device: &Device) -> Result<()> {
    let [q, k, v] = &inputs(DType::F32, device)?[..] else { unreachable!() };
    let plain = |q: &Tensor, k: &Tensor, v: &Tensor| flash_attn(q, k, v, 1.0, false);
    assert_refused(plain(&q.to_dtype(DType::F16)?, k, v), "must all be f32, f16 or bf16");
    assert_refused(plain(&q.get(0)?, k, v), "[batch, token, head, dim]");
    assert_refused(plain(&q.narrow(0, 0, 1)?, k, v), "same batch");
    assert_refused(plain(&q.narrow(D::Minus1, 0, 32)?, k, v), "same dimensions");
    assert_refused(plain(q, k, &v.narrow(1, 0, 44)?), "only in their last axis");
    assert_refused(plain(&q.narrow(2, 0, 3)?, k, v), "heads");
    assert_refused(plain(q, &k.narrow(2, 0, 0)?, &v.narrow(2, 0, 0)?), "heads");
    assert_refused(flash_attn(q, k, v, f32::NAN, false), "scale");
    assert_refused(sdpa(q, k, v, None, false, 1.0, 1.0), "heads");
    let with_mask = |mask| attention(q, k, v, &AttentionOptions { mask: Some(mask), ..causal(1.0) });
    assert_refused(with_mask(Tensor::zeros((19, 44), DType::F32, device)?), "does not broadcast");
    assert_refused(with_mask(Tensor::zeros((19, 45), DType::I64, device)?), "U8 or floats");
    assert_refused(flash_attn_alibi(q, k, v, &Tensor::zeros(2, DType::F32, device)?, 1.0, true), "must be [4]");
    assert_refused(flash_attn_alibi(q, k, v, Var::zeros(4, DType::F32, device)?.as_tensor(), 1.0, true), "no gradient");
    if device.is_cuda() {
        assert_refused(plain(q, &host(k)?, v), "k on Cpu");
    }
    Ok(())
}
