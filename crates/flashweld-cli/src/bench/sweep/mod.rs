//! `flashweld bench sweep`.

mod plot;
mod report;
mod series;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write},
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::{Mutex, mpsc},
    thread,
};

use anstream::eprintln;
use anyhow::{Context, ensure};
use flashweld::{Device, DeviceKind, MatmulKernel, Projection, WeightType};
use flashweld_llm::Synthetic;
use serde_json::json;

use self::series::Series;
use super::{
    limits::{MATRIX_RATE_HELP, MatrixRate},
    meter::{Pace, read_limit},
    planned::{Planned, file_bytes, variant},
    plot::SvgFile,
    token_counts::TokenCounts,
    workload::Workload,
};
use crate::device;

const MODELS: [&str; 3] = ["llama-8b", "qwen-7b", "llama-1b"];
/// In the order of [`flashweld_llm::Projections::layers`].
const OPS: [&str; 4] = ["qkv", "output", "gate-up", "down"];
/// The cores that do not compile, so that timing is not kept waiting.
const SPARED_CORES: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    /// Whose layer shapes are timed.
    #[arg(long, value_delimiter = ',', default_values = MODELS, value_parser = MODELS, value_name = "NAME,…")]
    model: Vec<String>,
    /// The projections of a layer.
    #[arg(long, value_delimiter = ',', default_values = OPS, value_parser = OPS, value_name = "NAME,…")]
    op: Vec<String>,
    /// The weight types [default: all but F32]
    #[arg(long = "type", value_delimiter = ',', value_name = "TYPE,…")]
    types: Vec<WeightType>,
    /// The token counts.
    #[arg(long, default_value = "1-64,100,500,2048", value_name = "N,…")]
    tokens: TokenCounts,
    #[arg(long, value_name = "TFLOP/S", help = MATRIX_RATE_HELP)]
    matrix_rate: Option<MatrixRate>,
    /// Add each finished series to this file of JSON lines, and do not time again what it holds.
    #[arg(long, value_name = "FILE")]
    results: Option<PathBuf>,
    /// Time nothing, and report the selected series of the results file.
    #[arg(long, requires = "results", conflicts_with_all = ["tokens", "matrix_rate"])]
    report_only: bool,
    /// Draw the times, and the shares of the limit.
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print a line of JSON for each series, and then one with the cells that miss a condition.
    #[arg(long)]
    json: bool,
}

/// A series that is selected.
struct Job {
    model: &'static str,
    op: &'static str,
    layer: Projection,
}

impl Job {
    fn weight_type(&self) -> String {
        self.layer.matrices[0].weight_type.to_string()
    }

    /// The last of the series that are this one.
    fn find<'a>(&self, all: &'a [Series]) -> Option<&'a Series> {
        all.iter().rfind(|series| series.layer() == (self.model, self.op) && series.weight_type == self.weight_type())
    }
}

pub fn run(options: &device::Options, args: &Args) -> anyhow::Result<()> {
    let plot = args.plot.as_deref().map(SvgFile::check).transpose()?;
    let (jobs, mut faults) = (jobs(args)?, 0);
    let mut all = args.results.as_deref().map(read_results).transpose()?.unwrap_or_default();
    if args.report_only {
        if let Some(&Series { limit_gb_per_s, limit_tflop_per_s, .. }) = all.last() {
            set_limits(&mut all, limit_gb_per_s, limit_tflop_per_s);
        }
    } else {
        let device = options.open()?;
        if let Some(Series { device: other, .. }) = all.iter().find(|series| series.device != device.to_string()) {
            anyhow::bail!("the results file is of another device ({other})");
        }
        all.retain(|series| series.us.iter().map(|cell| cell.0).eq(args.tokens.0.iter().copied()));
        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let MatrixRate(rate) = args.matrix_rate.unwrap_or(MatrixRate::assumed(device.info().kind, options.threads));
        let compilers = cores.saturating_sub(SPARED_CORES).max(1);
        faults = time_missing(&device, args, &jobs, (rate, compilers), &mut all)?;
    }
    let selected: Vec<Series> = jobs.iter().filter_map(|job| job.find(&all)).cloned().collect();
    ensure!(!selected.is_empty(), "there is no result for any of the {} selected series", jobs.len());
    if args.report_only {
        selected.iter().try_for_each(|series| report::series(series, args.json))?;
    }
    eprintln!("{} of the {} selected series have results", selected.len(), jobs.len());
    report::conditions(&selected, args.json)?;
    ensure!(faults == 0, "{faults} series failed");
    plot.map_or(Ok(()), |file| file.write(&plot::svg(&selected)))
}

fn jobs(args: &Args) -> anyhow::Result<Vec<Job>> {
    let is_chosen =
        |kind: &WeightType| if args.types.is_empty() { *kind != WeightType::F32 } else { args.types.contains(kind) };
    let mut jobs = Vec::new();
    for model in MODELS.into_iter().filter(|model| args.model.iter().any(|name| name == model)) {
        let projections = format!("{model}:q4_0").parse::<Synthetic>()?.checkpoint().projections(None);
        let layers = OPS.into_iter().zip(&projections.layers[0]);
        for (op, layer) in layers.filter(|(op, _)| args.op.iter().any(|name| name == op)) {
            for weight_type in WeightType::ALL.into_iter().filter(is_chosen) {
                let mut layer = layer.clone();
                layer.matrices.iter_mut().for_each(|matrix| matrix.weight_type = weight_type);
                jobs.push(Job { model, op, layer });
            }
        }
    }
    Ok(jobs)
}

/// A file may hold runs with different limits, and shares can be compared only under the same ones.
fn set_limits(all: &mut [Series], gb_per_s: f64, tflop_per_s: f64) {
    all.iter_mut().for_each(|series| (series.limit_gb_per_s, series.limit_tflop_per_s) = (gb_per_s, tflop_per_s));
}

/// A file that does not exist yet holds nothing.
fn read_results(path: &Path) -> anyhow::Result<Vec<Series>> {
    let read = || {
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            text => text?,
        };
        let all: Vec<Series> = serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<_, _>>()?;
        all.iter().try_for_each(|series| {
            ensure!(series.is_sound(), "{} has a figure that is not positive, or no rising counts", series.name());
            ensure!(series.device == all[0].device, "they are of more than one device");
            Ok(())
        })?;
        anyhow::Ok(all)
    };
    read().with_context(|| format!("cannot read the results in {}", path.display()))
}

/// Times the jobs that `all` lacks, each as soon as another thread has compiled it, and returns how many failed.
fn time_missing(
    device: &Device,
    args: &Args,
    jobs: &[Job],
    (limit_tflop_per_s, compilers): (f64, usize),
    all: &mut Vec<Series>,
) -> anyhow::Result<usize> {
    let missing: Vec<&Job> = jobs.iter().filter(|job| job.find(all).is_none()).collect();
    let append = |path: &PathBuf| {
        File::options().create(true).append(true).open(path).with_context(|| format!("cannot write {}", path.display()))
    };
    let mut results = args.results.as_ref().map(append).transpose()?;
    let limit_gb_per_s = match all.last() {
        Some(series) => series.limit_gb_per_s,
        None => read_limit(device)? / 1e9,
    };
    set_limits(all, limit_gb_per_s, limit_tflop_per_s);
    jobs.iter().filter_map(|job| job.find(all)).try_for_each(|series| report::series(series, args.json))?;

    let queue = Mutex::new(missing.into_iter());
    let next = || queue.lock().expect("taking a job does not panic").next();
    let plan = |job: &Job| -> flashweld::Result<Vec<Planned>> {
        let plan = |&tokens| Planned::fused(device, &variant(&job.layer, tokens, MatmulKernel::Auto));
        args.tokens.0.iter().map(plan).collect()
    };
    thread::scope(|scope| {
        let (sender, planned) = mpsc::channel();
        for sender in std::iter::repeat_n(sender, compilers) {
            scope.spawn(move || std::iter::from_fn(next).all(|job| sender.send((job, plan(job))).is_ok()));
        }
        let mut faults = 0;
        for (job, plans) in planned {
            let mut series = Series {
                device: device.to_string(),
                model: job.model.into(),
                op: job.op.into(),
                weight_type: job.weight_type(),
                rows: job.layer.rows().iter().sum(),
                columns: job.layer.columns(),
                bytes: file_bytes(&job.layer),
                limit_gb_per_s,
                limit_tflop_per_s,
                in_f32: device.info().kind == DeviceKind::Cpu && !job.layer.matrices[0].weight_type.is_quantized(),
                us: Vec::new(),
            };
            if let Err(error) = plans.map_err(Into::into).and_then(|plans| measure(device, &plans, &mut series)) {
                faults += 1;
                eprintln!("{}: {error:#}", series.name());
                continue;
            }
            // One write, so that an interruption leaves whole lines.
            results.iter_mut().try_for_each(|file| file.write_all(format!("{}\n", json!(series)).as_bytes()))?;
            report::series(&series, args.json)?;
            all.push(series);
        }
        Ok(faults)
    })
}

/// Times each plan at a glance. Both cells of a step that misses are timed again at more length, and keep that time.
fn measure(device: &Device, plans: &[Planned], series: &mut Series) -> anyhow::Result<()> {
    let counts: Vec<usize> = plans.iter().map(|planned| planned.projection.tokens).collect();
    let mut workload = Workload::new(device, &plans[0].projection, &counts)?;
    let mut cell = |planned: &Planned, pace| {
        let tokens = planned.projection.tokens;
        let seconds = workload.measure(planned, pace).with_context(|| format!("n={tokens}"))?;
        anyhow::Ok((tokens, (seconds * 1e9).ceil() / 1e3))
    };
    series.us = plans.iter().map(|planned| cell(planned, Pace::GLANCE)).collect::<Result<_, _>>()?;
    let misses = series.steps().into_iter().filter(|step| step.misses());
    let suspects: BTreeSet<usize> = misses.flat_map(|step| [step.tokens, step.larger]).collect();
    for (planned, timed) in plans.iter().zip(&mut series.us).filter(|(_, timed)| suspects.contains(&timed.0)) {
        *timed = cell(planned, Pace::QUICK)?;
    }
    Ok(())
}
