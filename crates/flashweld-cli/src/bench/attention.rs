//! `flashweld bench attention`.

use std::{
    fmt::Debug,
    io::{self, Write},
    num::NonZeroUsize,
    ops::Range,
};

use anyhow::{Context, ensure};
use flashweld::{Algorithm, Attention, Buffer, Device, Error, MaskKind, Plan, Workspace};
use flashweld_check::{
    Approx, Float, Rig,
    data::{DeviceAttention, HostAttention, Random},
    reference::KvHead,
    with_dtype,
};
use rayon::prelude::*;
use serde_json::json;

use super::{
    attention_cells::{BASELINE, Cells, Shape, Way},
    meter::{plan_all, require_size, time_briefly},
};

/// The rows that are compared with the reference come from this many heads.
const CHECKED_HEADS: usize = 4;
/// A boolean mask hides one key in this many.
const HIDDEN_ONE_IN: u8 = 8;

#[derive(clap::Args)]
#[command(after_help = "With no lists, it times four presets with each algorithm and each setting of the switches.")]
pub struct Args {
    #[command(flatten)]
    cells: Cells,
    /// About this many rows of each result are compared with f64.
    #[arg(long, default_value = "16", value_name = "N")]
    checked_rows: NonZeroUsize,
    /// Print a line of JSON for each result.
    #[arg(long)]
    json: bool,
}

/// Operands that are large enough for every shape.
struct Bench<T> {
    rig: Rig,
    host: HostAttention<T>,
    operands: DeviceAttention<T>,
    output: Buffer<T>,
}

/// Some rows of the output, and what they should hold.
struct Sample {
    rows: Vec<Range<usize>>,
    expected: Vec<Approx>,
}

struct Measured {
    seconds: f64,
    /// The root mean square of the error, relative to that of the result.
    error: f64,
    /// How the result is outside its tolerance.
    fault: Option<String>,
    kernel: String,
    workspace_bytes: usize,
}

/// The inner error is a refusal that only this way meets, which is a result too.
type Refusable<T> = Result<T, String>;

pub fn run(device: &Device, args: &Args) -> anyhow::Result<()> {
    with_dtype!(args.cells.dtype, run_as(device, args))
}

fn run_as<T: Float>(device: &Device, args: &Args) -> anyhow::Result<()> {
    let (shapes, ways) = (args.cells.shapes(device.info().kind), args.cells.ways());
    shapes.iter().try_for_each(|shape| shape.descriptor.validate())?;
    let lens = largest_operands(&shapes);
    lens.iter().try_for_each(|len| require_size(len.saturating_mul(size_of::<T>())))?;
    let cells: Vec<_> = shapes.iter().flat_map(|shape| ways.iter().map(|&way| (shape.descriptor, way))).collect();
    let (plans, host) = rayon::join(
        || plan_all(&cells, |&(descriptor, way)| plan(device, descriptor, way)),
        || generate::<T>(shapes[0].descriptor, lens),
    );
    let (plans, mut bench) = (plans?, Bench::new(device, host, lens[3])?);

    if !args.json {
        let [shape, way, time, rate, error] = ["shape", "algorithm, subtiling, pipelining", "µs", "TFLOP/s", "error"];
        writeln!(io::stdout(), "{shape:<40} {way:<32} {time:>11} {rate:>9} {error:>8}  gain of the switches")?;
    }
    let (mut logarithms, mut faults) = (vec![0.0; ways.len()], 0);
    for (shape, plans) in shapes.iter().zip(plans.chunks(ways.len())) {
        let (sample, mut baseline) = (bench.sample(shape, args.checked_rows.get()), None);
        for ((&way, plan), logarithm) in ways.iter().zip(plans).zip(&mut logarithms) {
            let outcome = match plan {
                Ok(plan) => bench.measure(plan, &sample).with_context(|| shape.label())?,
                Err(refusal) => Err(refusal.clone()),
            };
            let seconds = outcome.as_ref().map_or(f64::NAN, |measured| measured.seconds);
            report(device, args, shape, way, &outcome, baseline.filter(|_| way.0 == Algorithm::Flash))?;
            baseline = if way == BASELINE { Some(seconds) } else { baseline };
            *logarithm += (shape.operations() / seconds / 1e12).ln();
            faults += usize::from(outcome.is_ok_and(|measured| measured.fault.is_some()));
        }
    }
    for (&way, logarithm) in
        ways.iter().zip(logarithms).filter(|(_, sum)| args.cells.grid && !args.json && !sum.is_nan())
    {
        let mean = (logarithm / shapes.len() as f64).exp();
        writeln!(io::stdout(), "{:<40} {:<32} {:>11} {mean:>9.3}", "geometric mean", way_label(way), "")?;
    }
    ensure!(faults == 0, "{faults} of {} results differ from the reference", cells.len());
    Ok(())
}

/// The most elements of queries, keys, values, output and mask that any shape has.
fn largest_operands(shapes: &[Shape]) -> [usize; 5] {
    std::array::from_fn(|operand| {
        let len = |Shape { descriptor, .. }: &Shape| match operand {
            4 => descriptor.mask.map_or(0, |mask| descriptor.mask_span(&mask)),
            _ => descriptor.extents()[operand].span(descriptor.tensor_strides()[operand]),
        };
        shapes.iter().map(len).fold(0, usize::max)
    })
}

fn plan(device: &Device, shape: Attention, way: Way) -> flashweld::Result<Refusable<Plan<Attention>>> {
    let (algorithm, subtiling, pipelining) = way;
    match Plan::attention(device, Attention { algorithm, subtiling, pipelining, ..shape }) {
        Err(Error::Descriptor { reason, .. }) if algorithm != Algorithm::Flash => Ok(Err(reason)),
        other => other.map(Ok),
    }
}

fn generate<T: Float>(descriptor: Attention, [queries, keys, values, _, mask]: [usize; 5]) -> HostAttention<T> {
    let random = &mut Random::new(0);
    let mut host = HostAttention::new(descriptor, [queries, keys, values].map(|len| random.normals(len)));
    match descriptor.mask.map(|mask| mask.kind) {
        Some(MaskKind::Bias) => host.bias = random.normals(mask),
        Some(MaskKind::Boolean) => {
            host.mask = vec![0; mask];
            random.fill_chunks(&mut host.mask, 1 << 20, |random, _, bytes| {
                random.fill(bytes);
                bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte % HIDDEN_ONE_IN > 0));
            });
        }
        None => {}
    }
    host
}

impl<T: Float> Bench<T> {
    fn new(device: &Device, host: HostAttention<T>, output_len: usize) -> anyhow::Result<Self> {
        let rig = Rig::aligned(device, 0)?;
        Ok(Self { operands: host.upload(&rig)?, output: Buffer::zeros(device, output_len)?, rig, host })
    }

    /// Evenly spaced queries of evenly spaced heads, ending with the very last.
    fn sample(&mut self, shape: &Shape, rows: usize) -> Sample {
        self.host.descriptor = shape.descriptor;
        let (host, Attention { batch, heads, .. }) = (&self.host, shape.descriptor);
        let spaced = |len: usize, count: usize| (0..len).into_par_iter().rev().step_by(len.div_ceil(count));
        let attend = |index: usize| {
            let (sequence, head) = (index / heads, index % heads);
            let kv = KvHead::new(host, sequence, head / shape.descriptor.group());
            spaced(shape.lengths[0], rows.div_ceil(CHECKED_HEADS))
                .map(move |query| (host.row(3, sequence, query, head), kv.attend(query, head).output))
        };
        let (rows, expected): (_, Vec<_>) = spaced(batch * heads, CHECKED_HEADS).flat_map(attend).unzip();
        Sample { rows, expected: expected.concat() }
    }

    fn measure(&mut self, plan: &Plan<Attention>, sample: &Sample) -> anyhow::Result<Refusable<Measured>> {
        let (stream, workspace_bytes) = (&self.rig.stream, plan.workspace_bytes());
        let mut workspace = match Workspace::new(stream.device(), workspace_bytes) {
            Err(error @ Error::OutOfMemory { .. }) => return Ok(Err(error.to_string())),
            other => other?,
        };
        // The way before this one left the right result there.
        for row in &sample.rows {
            stream.write(self.output.slice_mut(row.clone())?, &vec![T::nearest(f32::NAN); row.len()])?;
        }
        let seconds = time_briefly(stream, || {
            plan.run(stream, self.operands.views(self.output.view_mut(), None), &mut workspace)
        })?;
        let mut actual = Vec::new();
        for row in &sample.rows {
            actual.extend(stream.to_vec(self.output.slice(row.clone())?)?);
        }
        let errors: f64 =
            actual.iter().zip(&sample.expected).map(|(&got, want)| (got.into() - want.value).powi(2)).sum();
        let error = (errors / sample.expected.iter().map(|want| want.value.powi(2)).sum::<f64>()).sqrt();
        let fault = self.rig.expect_values("sample", &actual, &sample.expected).err().map(|fault| fault.to_string());
        Ok(Ok(Measured { seconds, error, fault, kernel: plan.explain(), workspace_bytes }))
    }
}

fn lowercase(value: impl Debug) -> String {
    format!("{value:?}").to_lowercase()
}

fn way_label((algorithm, subtiling, pipelining): Way) -> String {
    match algorithm {
        Algorithm::Flash => format!("flash, {}, {}", lowercase(subtiling), lowercase(pipelining)),
        Algorithm::Naive | Algorithm::Tiled => lowercase(algorithm),
    }
}

/// Prints one result. `baseline` is the time of the same shape with both switches off.
fn report(
    device: &Device,
    args: &Args,
    shape: &Shape,
    way: Way,
    outcome: &Refusable<Measured>,
    baseline: Option<f64>,
) -> io::Result<()> {
    let Attention { dtype, batch, heads, kv_heads, qk_dim, v_dim, window, soft_cap, mask, .. } = shape.descriptor;
    let mut line = json!({
        "device": device.to_string(), "op": "attention", "preset": shape.preset, "dtype": lowercase(dtype),
        "batch": batch, "heads": heads, "kv_heads": kv_heads, "head_dim": qk_dim, "value_dim": v_dim,
        "queries": shape.lengths[0], "length": shape.lengths[1], "causal": shape.is_causal(), "window": window.before,
        "soft_cap": soft_cap, "mask": mask.map(|mask| lowercase(mask.kind)),
        "algorithm": lowercase(way.0), "subtiling": lowercase(way.1), "pipelining": lowercase(way.2),
    });
    let figures = match outcome {
        Ok(Measured { seconds, error, fault, kernel, workspace_bytes }) => {
            let (us, rate, gain) =
                (seconds * 1e6, shape.operations() / seconds / 1e12, baseline.map(|off| off / seconds));
            [line["us"], line["tflop_per_s"], line["error"], line["gain_of_switches"]] =
                [json!(us), json!(rate), json!(error), json!(gain)];
            [line["fault"], line["kernel"], line["workspace_bytes"]] =
                [json!(fault), json!(kernel), json!(workspace_bytes)];
            let gain = gain.map_or(String::new(), |gain| format!("  {gain:.3}×"));
            let fault = fault.as_ref().map_or(String::new(), |fault| format!("  WRONG {fault}"));
            format!("{us:>11.1} {rate:>9.3} {error:>8.1e}{gain}{fault}")
        }
        Err(refusal) => {
            line["refused"] = json!(refusal);
            format!("refused: {refusal}")
        }
    };
    if args.json {
        return writeln!(io::stdout(), "{line}");
    }
    writeln!(io::stdout(), "{:<40} {:<32} {figures}", shape.label(), way_label(way))
}
