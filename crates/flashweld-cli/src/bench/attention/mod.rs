//! `flashweld bench attention`.

mod cells;
mod modes;
mod runs;

use std::{
    fmt::Debug,
    io::{self, Write},
    num::NonZeroUsize,
};

use anyhow::{Context, ensure};
use flashweld::{Algorithm, Attention, Device, Dtype, Error};
use flashweld_check::{Float, with_dtype};
use serde_json::json;

use self::{
    cells::{BASELINE, Cells, Shape, Way},
    modes::Mode,
    runs::{Bench, Lens, Measured, Planned, Refusable, generate},
};
use super::{
    limits::{Cost, Factors},
    meter::{plan_all, require_size},
    plot::{self, Chart, Figure, Row},
};
use crate::device;

#[derive(clap::Args)]
#[command(after_help = "With no lists, it times four presets with each algorithm and each setting of the switches.")]
pub struct Args {
    #[command(flatten)]
    cells: Cells,
    /// About this many rows of each result are compared with f64.
    #[arg(long, default_value = "16", value_name = "N")]
    checked_rows: NonZeroUsize,
    /// Count the forward pass's error in that of the gradients, which takes whole heads of it in f64.
    #[arg(long, requires = "backward")]
    exact_forward: bool,
    /// Print a line of JSON for each result.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    plot: plot::Options,
}

/// One line of the table, for any shape.
type Run<'a> = (&'a Mode, Way);

pub fn run(device: &device::Options, args: &Args) -> anyhow::Result<()> {
    let title = format!("attention, {}", lowercase(args.cells.dtype));
    args.plot.run(device, &title, |chart| with_dtype!(args.cells.dtype, run_as(chart, args)))
}

fn run_as<T: Float>(chart: &Chart, args: &Args) -> anyhow::Result<()> {
    let device = &chart.device;
    let (shapes, modes, ways) = (args.cells.shapes(device.info().kind), args.cells.modes(), args.cells.ways());
    shapes.iter().try_for_each(|shape| shape.descriptor.validate())?;
    let lens = largest_operands(&shapes);
    lens.iter().try_for_each(|len| require_size(len.saturating_mul(size_of::<T>())))?;
    let runs: Vec<Run> = modes.iter().flat_map(|mode| ways.iter().map(move |&way| (mode, way))).collect();
    let cells: Vec<_> = shapes.iter().flat_map(|shape| runs.iter().map(|&run| (shape.descriptor, run))).collect();
    let (plans, host) = rayon::join(
        || plan_all(&cells, |&(descriptor, run)| plan(device, descriptor, run)),
        || generate::<T>(shapes[0].descriptor, lens),
    );
    let (plans, mut bench) = (plans?, Bench::new(device, host, lens, args.cells.backward)?);

    if !args.json {
        let [shape, way, time, rate, error] = ["shape", "algorithm, subtiling, pipelining", "µs", "TFLOP/s", "error"];
        let gain = if modes.len() > 1 { "cosine, and gain over floats" } else { "gain of the switches" };
        writeln!(io::stdout(), "{shape:<40} {way:<38} {time:>11} {rate:>9} {error:>8}  {gain}")?;
    }
    let (mut logarithms, mut faults, rows) = (vec![0.0; runs.len()], 0, args.checked_rows.get());
    for (shape, plans) in shapes.iter().zip(plans.chunks(runs.len())) {
        let samples = match &plans[0] {
            Ok(Planned::Backward(forward, _)) => bench.sample_gradients(forward, rows, args.exact_forward)?,
            _ => vec![bench.sample_output(shape.descriptor, rows)],
        };
        let mut times: Vec<f64> = Vec::new();
        for ((&run @ (mode, way), plan), logarithm) in runs.iter().zip(plans).zip(&mut logarithms) {
            let outcome = match plan {
                Ok(plan) => bench.measure(mode, plan, &samples).with_context(|| shape.label())?,
                Err(refusal) => Err(refusal.clone()),
            };
            // Floats come first, in each way.
            let against = if mode.strategy().is_some() { way } else { BASELINE };
            let baseline = ways.iter().zip(&times).find(|(other, _)| **other == against && way.0 == Algorithm::Flash);
            report(device, args, shape, run, &outcome, baseline.map(|(_, &seconds)| seconds))?;
            let seconds = outcome.as_ref().map_or(f64::NAN, |measured| measured.seconds);
            times.push(seconds);
            if outcome.is_ok() {
                chart.add(row(shape, run, seconds));
            }
            *logarithm += (mode.work() * shape.operations() / seconds / 1e12).ln();
            faults += usize::from(outcome.is_ok_and(|measured| measured.fault.is_some()));
        }
    }
    for (&run, logarithm) in
        runs.iter().zip(logarithms).filter(|(_, sum)| args.cells.grid && !args.json && !sum.is_nan())
    {
        let mean = (logarithm / shapes.len() as f64).exp();
        writeln!(io::stdout(), "{:<40} {:<38} {:>11} {mean:>9.3}", "geometric mean", run_label(run), "")?;
    }
    ensure!(faults == 0, "{faults} of {} results differ from the reference", cells.len());
    Ok(())
}

fn largest_operands(shapes: &[Shape]) -> Lens {
    std::array::from_fn(|operand| {
        let len = |Shape { descriptor, .. }: &Shape| match operand {
            5 => descriptor.mask.map_or(0, |mask| descriptor.mask_span(&mask)),
            _ => descriptor.extents()[operand].span(descriptor.tensor_strides()[operand]),
        };
        shapes.iter().map(len).fold(0, usize::max)
    })
}

fn plan(device: &Device, shape: Attention, (mode, way): Run) -> flashweld::Result<Refusable<Planned>> {
    let (algorithm, subtiling, pipelining) = way;
    match Planned::new(device, mode, shape, Attention { algorithm, subtiling, pipelining, ..shape }) {
        Err(Error::Descriptor { reason, .. }) if algorithm != Algorithm::Flash => Ok(Err(reason)),
        other => other.map(Ok),
    }
}

fn lowercase(value: impl Debug) -> String {
    format!("{value:?}").to_lowercase()
}

fn run_label((mode, (algorithm, subtiling, pipelining)): Run) -> String {
    let name = match mode {
        Mode::Forward if algorithm != Algorithm::Flash => return lowercase(algorithm),
        Mode::Forward => "flash",
        Mode::Backward { .. } => "backward",
        Mode::Quantized(strategy, _) => strategy,
    };
    format!("{name}, {}, {}", lowercase(subtiling), lowercase(pipelining))
}

/// The operands stay in cache if they fit, so only arithmetic limits a call. Integers are held to the floats' limit.
fn row(shape: &Shape, run: Run, seconds: f64) -> Row {
    let operations = run.0.work() * shape.operations();
    Row {
        label: format!("{}, {}", shape.label(), run_label(run)),
        seconds,
        cost: Cost { bytes: 0.0, operations },
        factors: if shape.descriptor.dtype == Dtype::BF16 { Factors::Bf16 } else { Factors::F32 },
        figure: Figure::Rate(operations / 1e12, "TFLOP/s"),
    }
}

/// Prints one result. `baseline` is the time of the same shape with both switches off, or of floats beside integers.
fn report(
    device: &Device,
    args: &Args,
    shape: &Shape,
    run @ (mode, way): Run,
    outcome: &Refusable<Measured>,
    baseline: Option<f64>,
) -> io::Result<()> {
    let Attention { dtype, batch, heads, kv_heads, qk_dim, v_dim, window, soft_cap, mask, .. } = shape.descriptor;
    let mut line = json!({
        "device": device.to_string(), "op": "attention", "preset": shape.preset, "dtype": lowercase(dtype),
        "batch": batch, "heads": heads, "kv_heads": kv_heads, "head_dim": qk_dim, "value_dim": v_dim,
        "queries": shape.lengths[0], "length": shape.lengths[1], "causal": shape.is_causal(), "window": window.before,
        "soft_cap": soft_cap, "mask": mask.map(|mask| lowercase(mask.kind)), "dropout": shape.descriptor.dropout,
        "algorithm": lowercase(way.0), "subtiling": lowercase(way.1), "pipelining": lowercase(way.2),
        "backward": args.cells.backward, "strategy": mode.strategy(),
    });
    let figures = match outcome {
        Ok(Measured { seconds, errors, cosine, fault, kernel, workspace_bytes }) => {
            let (us, rate) = (seconds * 1e6, mode.work() * shape.operations() / seconds / 1e12);
            let error = errors.iter().copied().max_by(f64::total_cmp).unwrap_or(f64::NAN);
            let gain = baseline.map(|other| other / seconds);
            line[if mode.strategy().is_some() { "gain_over_floats" } else { "gain_of_switches" }] = json!(gain);
            [line["us"], line["tflop_per_s"], line["error"], line["errors"], line["cosine"]] =
                [json!(us), json!(rate), json!(error), json!(errors), json!(cosine)];
            [line["fault"], line["kernel"], line["workspace_bytes"]] =
                [json!(fault), json!(kernel), json!(workspace_bytes)];
            let cosine = mode.strategy().map_or(String::new(), |_| format!("  {cosine:.6}"));
            let gain = gain.map_or(String::new(), |gain| format!("  {gain:.3}×"));
            let fault = fault.as_ref().map_or(String::new(), |fault| format!("  WRONG {fault}"));
            format!("{us:>11.1} {rate:>9.3} {error:>8.1e}{cosine}{gain}{fault}")
        }
        Err(refusal) => {
            line["refused"] = json!(refusal);
            format!("refused: {refusal}")
        }
    };
    if args.json {
        return writeln!(io::stdout(), "{line}");
    }
    writeln!(io::stdout(), "{:<40} {:<38} {figures}", shape.label(), run_label(run))
}
