//! Prints the cosine similarity of quantized attention to f32 attention over the same bf16 operands, for each strategy.
//!
//! Its argument is a file from `bench/dump_operands.py`.

use std::{env, error::Error, f32::consts::TAU, fs};

use flashweld::{
    Attention, AttentionViews, Buffer, Device, Dtype, Granularity, QuantizedAttention, Strategy, Stream, Window,
    Workspace, attention, bf16,
};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A call with its operands and its exact output.
struct Sample {
    call: Attention,
    operands: Vec<Buffer<bf16>>,
    exact: Vec<f32>,
}

impl Sample {
    fn new(stream: &Stream, call: Attention, tensors: [&[f32]; 3]) -> Result<Self> {
        let (mut operands, mut wide) = (Vec::new(), Vec::new());
        for tensor in tensors {
            let rounded: Vec<_> = tensor.iter().copied().map(bf16::from_f32).collect();
            wide.push(Buffer::from_slice(stream.device(), &Vec::from_iter(rounded.iter().copied().map(f32::from)))?);
            operands.push(Buffer::from_slice(stream.device(), &rounded)?);
        }
        let exact = attention(stream, Attention { dtype: Dtype::F32, ..call }, [0, 1, 2].map(|at| wide[at].view()))?;
        Ok(Self { call, operands, exact: stream.to_vec(exact.view())? })
    }

    /// Unit-normal operands. Each dimension of each head's keys is shifted by `mean`, up or down.
    fn random(stream: &Stream, keys: usize, mean: f32) -> Result<Self> {
        let (call, mut rng) =
            (Attention::new(Dtype::BF16, 1, [512, keys], 2, 128), Xoshiro256PlusPlus::seed_from_u64(0));
        let width = call.heads * call.qk_dim;
        let shifts: Vec<_> = (0..width).map(|_| if rng.random() { mean } else { -mean }).collect();
        let mut normal = || (-2.0 * (1.0 - rng.random::<f32>()).ln()).sqrt() * (TAU * rng.random::<f32>()).cos();
        let [queries, mut keys, values] =
            [512, keys, keys].map(|tokens| (0..tokens * width).map(|_| normal()).collect::<Vec<_>>());
        keys.iter_mut().zip(shifts.iter().cycle()).for_each(|(key, shift)| *key += shift);
        Self::new(stream, call, [&queries, &keys, &values])
    }

    fn layers(stream: &Stream, file: &[u8]) -> Result<Vec<Self>> {
        let (header, floats) = file.split_first_chunk::<20>().ok_or("the file has no header")?;
        let [layers, tokens, heads, kv_heads, dim] = bytemuck::cast::<_, [u32; 5]>(*header).map(|size| size as usize);
        let call = Attention::new(Dtype::BF16, 1, [tokens; 2], heads, dim);
        let call = Attention { kv_heads, window: Window::CAUSAL, ..call };
        call.validate()?;
        let (floats, [queries, keys]) =
            (bytemuck::pod_collect_to_vec::<_, f32>(floats), [heads, kv_heads].map(|heads| tokens * heads * dim));
        if layers.checked_mul(queries + 2 * keys) != Some(floats.len()) {
            return Err("the file's length does not match its header".into());
        }
        let layer =
            |all: &[f32]| Self::new(stream, call, [&all[..queries], &all[queries..][..keys], &all[queries + keys..]]);
        floats.chunks(queries + 2 * keys).map(layer).collect()
    }

    fn similarity(&self, stream: &Stream, strategies: [Option<Strategy>; 3]) -> Result<f64> {
        let device = stream.device();
        let plan = QuantizedAttention { attention: self.call, strategies }.plan(device)?;
        let mut output = Buffer::zeros(device, self.exact.len())?;
        let views = AttentionViews::new([0, 1, 2].map(|at| self.operands[at].view().into()), output.view_mut());
        plan.run(stream, views, &mut Workspace::new(device, plan.workspace_bytes())?)?;
        let output = Vec::from_iter(stream.to_vec(output.view())?.into_iter().map(bf16::to_f32));
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
        Ok(dot(&output, &self.exact) / (dot(&output, &output) * dot(&self.exact, &self.exact)).sqrt())
    }
}

fn strategies() -> Vec<(String, [Option<Strategy>; 3])> {
    let [queries, keys] = Strategy::INT8_PAIR;
    let mut rows = vec![("bf16".into(), [None; 3]), ("The 8-bit default".into(), [Some(queries), Some(keys), None])];
    for (name, default) in [("INT8", Strategy::INT8), ("INT4", Strategy::INT4)] {
        let changes = [
            ("", default),
            (
                if default.rotated { ", not rotated" } else { ", rotated" },
                Strategy { rotated: !default.rotated, ..default },
            ),
            (
                if default.symmetric { ", asymmetric" } else { ", symmetric" },
                Strategy { symmetric: !default.symmetric, ..default },
            ),
            (", centred blocks of 1,024", Strategy { centring: Some(1024), ..default }),
            (", not centred", Strategy { centring: None, ..default }),
            (", a scale for 64 tokens", Strategy { granularity: Granularity::Block(64), ..default }),
            (", one scale", Strategy { granularity: Granularity::Tensor, ..default }),
        ];
        rows.extend(changes.map(|(change, both)| (format!("{name}{change}"), [Some(both), Some(both), None])));
        for (values, strategy) in [("INT8", Strategy::INT8), ("INT4", Strategy::INT4)] {
            rows.push((format!("{name}, V in {values}"), [default, default, strategy].map(Some)));
        }
    }
    let eight = Strategy { rotated: true, ..Strategy::INT8 };
    rows.push(("Q in INT8 and K in INT4, rotated".into(), [Some(eight), Some(Strategy::INT4), None]));
    rows
}

fn main() -> Result<()> {
    let path = env::args_os().nth(1).ok_or("usage: quantized_error FILE")?;
    let stream = Device::auto(None)?.device.stream()?;
    let mut columns = vec![Sample::layers(&stream, &fs::read(path)?)?];
    for (keys, mean) in [(4096, 100.0), (131_072, 0.0), (131_072, 100.0)] {
        columns.push(vec![Sample::random(&stream, keys, mean)?]);
    }
    println!("{}\n", stream.device());
    println!("| Q and K | worst layer | mean of 100 | 131,072 keys | both |\n|---|---|---|---|---|");
    for (name, strategies) in strategies() {
        print!("| {name} |");
        for samples in &columns {
            let all =
                samples.iter().map(|sample| sample.similarity(&stream, strategies)).collect::<Result<Vec<_>>>()?;
            let worst = all.into_iter().reduce(|a, b| if a < b || a.is_nan() { a } else { b }).unwrap_or(f64::NAN);
            print!(" {:.5} |", (worst * 1e5).floor() / 1e5);
        }
        println!();
    }
    Ok(())
}
