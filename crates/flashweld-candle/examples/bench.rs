//! Times the ops beside candle's own, on CUDA if the build has it and on the CPU otherwise, or with `-- cpu`.
//! It prints a table, or with `--json` a line of JSON for each comparison.
//!
//!     cargo run --release -p flashweld-candle --example bench

use std::time::{Duration, Instant};

use candle_core::{
    D, DType, Device, Module, Result, Tensor, Var,
    quantized::{self, GgmlDType, QStorage, QTensor},
};
use candle_nn::{
    attention::{AttnMask, flash_attn as cpu_flash_attn},
    ops::{softmax, softmax_last_dim},
};
use flashweld_candle::{QMatMul, sdpa};

/// Operands take turns until they add up to this, so that no cache holds them.
const ROTATED_BYTES: usize = 500 << 20;
const BATCH_TIME: Duration = Duration::from_millis(60);

fn has_argument(word: &str) -> bool {
    std::env::args().any(|argument| argument == word)
}

/// A call on the operands of a turn.
type Op<'a> = &'a dyn Fn(usize) -> Result<Tensor>;

/// The median over five batches of a call's time, in µs. A batch has every turn.
fn time(device: &Device, turns: usize, op: Op<'_>) -> Result<f64> {
    let batch = |calls: usize| {
        let start = Instant::now();
        (0..calls).try_for_each(|call| op(call % turns).map(drop))?;
        device.synchronize().map(|()| start.elapsed().div_f64(calls as f64))
    };
    batch(turns)?;
    let calls = turns * BATCH_TIME.div_duration_f64(batch(turns)? * turns as u32).ceil() as usize;
    let mut times = (0..5).map(|_| batch(calls)).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[2].as_secs_f64() * 1e6)
}

/// Prints our time beside that of the fastest of candle's ops, and the most that their results differ from ours.
fn row(name: &str, device: &Device, turns: usize, ours: Op<'_>, theirs: &[Op<'_>]) -> Result<()> {
    let norm = |tensor: &Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let (result, mut best, mut difference) = (ours(0)?.to_dtype(DType::F32)?, f64::INFINITY, 0.0);
    for op in theirs {
        let share = norm(&(op(0)?.to_dtype(DType::F32)? - &result)?)? / norm(&result)?;
        difference = std::cmp::max_by(difference, share.abs(), f32::total_cmp);
        best = best.min(time(device, turns, op)?);
    }
    let ours = time(device, turns, ours)?;
    if has_argument("--json") {
        let section = if device.is_cpu() { "cpu candle" } else { "cuda candle" };
        let figures = format!(r#""own": {ours}, "peer": {best}, "peer_name": "candle", "unit": "µs""#);
        println!(r#"{{"section": "{section}", "work": "{name}", {figures}}}"#);
    } else {
        println!("| {name} | {ours:.1} | {best:.1} | {:.2} | {:.2}% |", best / ours, 100.0 * difference);
    }
    Ok(())
}

fn attention(device: &Device, [heads, queries, keys, dim]: [usize; 4], backward: bool) -> Result<()> {
    let dtype = if device.is_cpu() { DType::F32 } else { DType::BF16 };
    let random = |tokens| {
        let tensor = Tensor::randn(0f32, 1.0, (1, heads, tokens, dim), device)?.to_dtype(dtype)?;
        if backward { Var::from_tensor(&tensor).map(Var::into_inner) } else { Ok(tensor) }
    };
    let (q, k, v, scale) = (random(queries)?, random(keys)?, random(keys)?, (dim as f32).powf(-0.5));
    let hidden = |index| if index % keys > index / keys + keys - queries { f32::NEG_INFINITY } else { 0.0 };
    let mask = Tensor::from_iter((0..queries * keys).map(hidden), device)?.reshape((queries, keys))?.to_dtype(dtype)?;
    let finish = |output: Tensor| {
        if backward { Ok(output.backward()?.get(&q).expect("q is a variable").clone()) } else { Ok(output) }
    };

    let unfused = |_| {
        let scores = (q.matmul(&k.t()?)? * f64::from(scale))?;
        let scores = if queries > 1 { scores.broadcast_add(&mask)? } else { scores };
        // The fused softmax has no backward pass.
        finish(if backward { softmax(&scores, D::Minus1) } else { softmax_last_dim(&scores) }?.matmul(&v)?)
    };
    let by_token = [&q, &k, &v].map(|x| x.transpose(1, 2)?.contiguous()).into_iter().collect::<Result<Vec<_>>>()?;
    let fused = |_| {
        let mask = AttnMask::causal_with_offset(keys - queries);
        cpu_flash_attn::<f32>(&by_token[0], &by_token[1], &by_token[2], scale, mask, None, None)
    };
    let theirs: &[Op<'_>] = if device.is_cpu() && !backward { &[&unfused, &fused] } else { &[&unfused] };
    let passes = if backward { "Forward and backward" } else { "Attention" };
    let name = format!("{passes}, {heads} × {queries} × {keys} × {dim}");
    row(&name, device, 1, &|_| finish(sdpa(&q, &k, &v, None, true, scale, 1.0)?), theirs)
}

fn matmul(device: &Device, dtype: GgmlDType, [rows, columns]: [usize; 2], batches: &[usize]) -> Result<()> {
    // Quantizing is slow, so the matrix repeats 64 rows.
    let block = QTensor::quantize(&Tensor::randn(0f32, 1.0, (64, columns), &Device::Cpu)?, dtype)?;
    let bytes = block.data()?.repeat(rows / 64);
    let turns = if bytes.len() < 1 << 20 { 1 } else { ROTATED_BYTES.div_ceil(bytes.len()) };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..turns {
        let matrix = QTensor::new(QStorage::from_data(bytes.as_slice().into(), device, dtype)?, (rows, columns))?;
        ours.push(QMatMul::new(&matrix)?);
        theirs.push(quantized::QMatMul::from_qtensor(matrix)?);
    }
    for &tokens in batches {
        let input = Tensor::randn(0f32, 1.0, (tokens, columns), device)?;
        // A long prompt is bound by arithmetic, and too slow on the CPU for every turn.
        let turns = if tokens > 64 && device.is_cpu() { 1 } else { turns };
        let name = format!("{dtype:?}, {rows} × {columns} × {tokens}");
        row(&name, device, turns, &|turn| ours[turn].forward(&input), &[&|turn| theirs[turn].forward(&input)])?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let device = if has_argument("cpu") { Device::Cpu } else { Device::cuda_if_available(0)? };
    let (heads, long) = if device.is_cpu() { (8, 1024) } else { (16, 4096) };
    if !has_argument("--json") {
        println!("| {:?}, µs | flashweld | candle | ratio | difference |\n|---|---|---|---|---|", device.location());
    }
    attention(&device, [4, 16, 16, 64], false)?;
    attention(&device, [heads, 1, 4096, 128], false)?;
    attention(&device, [heads, long, long, 128], false)?;
    attention(&device, [4, 16, 16, 64], true)?;
    matmul(&device, GgmlDType::Q4_0, [256, 256], &[1])?;
    for dtype in [GgmlDType::Q4_0, GgmlDType::Q4K] {
        matmul(&device, dtype, [4096, 14336], &[1, 8, if device.is_cpu() { 128 } else { 512 }])?;
    }
    attention(&device, [heads, long, long, 128], true)
}
