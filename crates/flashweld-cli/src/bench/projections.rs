//! What `bench matmul` and `bench fused` share: timing projections against their baselines, or kernel against kernel.

use std::{
    io::{self, Write},
    str::FromStr,
};

use anstream::eprintln;
use anyhow::{Context, ensure};
use flashweld::{Epilogue, MatmulKernel, Projection};
use rayon::prelude::*;

use super::{
    meter::{Meter, Pace, plan_all, require_size},
    planned::{Planned, file_bytes, label, variant},
    plot::{self, Chart},
    token_counts::TokenCounts,
    workload::Workload,
};
use crate::device;

#[derive(clap::Args)]
#[group(id = "projections")]
pub struct Options {
    /// The tokens multiplied at once: counts, and ranges such as 1-8.
    #[arg(long, default_value = "1", value_name = "N,…")]
    tokens: TokenCounts,
    /// Compare these kernels briefly, without baselines: auto, streaming, portable, naive, tiled:ROWSxTOKENS/SHARERS,
    /// or `all` that the device offers.
    #[arg(long, value_delimiter = ',', value_name = "NAME,…")]
    kernel: Vec<Choice>,
    /// Leave out the slower ways that the gain is measured against.
    #[arg(long)]
    no_baselines: bool,
    /// Print a line of JSON for each result.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    plot: plot::Options,
}

#[derive(Clone, Copy)]
enum Choice {
    All,
    One(MatmulKernel),
}

impl FromStr for Choice {
    type Err = flashweld::Error;

    fn from_str(name: &str) -> flashweld::Result<Self> {
        if name == "all" { Ok(Self::All) } else { name.parse().map(Self::One) }
    }
}

/// Times each layer at each token count.
pub fn run(device: &device::Options, title: &str, layers: &[Projection], options: &Options) -> anyhow::Result<()> {
    options.plot.run(device, title, |chart| time_layers(chart, layers, options))
}

fn time_layers(chart: &Chart, layers: &[Projection], options: &Options) -> anyhow::Result<()> {
    let device = &chart.device;
    let variants = |layer| options.tokens.0.iter().map(move |&tokens| variant(layer, tokens, MatmulKernel::Auto));
    let projections: Vec<Projection> = layers.iter().flat_map(variants).collect();
    // This also validates them.
    let offered = plan_all(&projections, |projection| device.matmul_kernels(projection.clone()))?;
    layers.iter().try_for_each(|layer| require_size(file_bytes(layer)))?;
    if options.kernel.is_empty() {
        return against_baselines(chart, layers, &projections, options);
    }
    let kernels = |offered: Vec<MatmulKernel>| {
        let chosen = |&choice| match choice {
            Choice::All if offered.is_empty() => vec![MatmulKernel::Auto],
            Choice::All => offered.clone(),
            Choice::One(kernel) => vec![kernel],
        };
        options.kernel.iter().flat_map(chosen).collect()
    };
    let rows: Vec<_> = projections.into_iter().zip(offered.into_iter().map(kernels)).collect();
    against_each_other(chart, layers, &rows, options)
}

fn against_baselines(
    chart: &Chart,
    layers: &[Projection],
    projections: &[Projection],
    options: &Options,
) -> anyhow::Result<()> {
    let device = &chart.device;
    let plans = plan_all(projections, |projection| {
        let is_plain = projection.epilogue == Epilogue::Store;
        let mut ways = vec![("fused", Planned::fused(device, projection)?)];
        // A plain matmul of float weights has nothing to unfuse.
        if !options.no_baselines && (!is_plain || projection.matrices[0].weight_type.is_quantized()) {
            ways.push(("unfused", Planned::unfused(device, projection)?));
        }
        if !options.no_baselines && is_plain {
            ways.push(("naive", Planned::fused(device, &variant(projection, projection.tokens, MatmulKernel::Naive))?));
        }
        Ok(ways)
    })?;
    let meter = Meter::new(chart, options.json)?;
    for (layer, plans) in layers.iter().zip(plans.chunks(options.tokens.0.len())) {
        let mut workload = Workload::new(device, layer, &options.tokens.0)?;
        for ways in plans {
            let (work, mut fused) = (ways[0].1.work(), None);
            for (way, planned) in ways {
                let seconds = workload.measure(planned, Pace::THOROUGH);
                let seconds = seconds.with_context(|| format!("{}, {way}", work.label))?;
                meter.report(&work, way, seconds, fused)?;
                fused.get_or_insert(seconds);
            }
        }
    }
    Ok(())
}

/// A kernel that is refused or wrong does not keep the others from being timed.
fn against_each_other(
    chart: &Chart,
    layers: &[Projection],
    rows: &[(Projection, Vec<MatmulKernel>)],
    options: &Options,
) -> anyhow::Result<()> {
    let device = &chart.device;
    let plan_row = |(projection, kernels): &(Projection, Vec<MatmulKernel>)| -> Vec<_> {
        let plan = |&kernel| (kernel, Planned::fused(device, &variant(projection, projection.tokens, kernel)));
        kernels.par_iter().with_max_len(1).map(plan).collect()
    };
    let plans: Vec<_> = rows.par_iter().with_max_len(1).map(plan_row).collect();
    let meter = options.json.then(|| Meter::new(chart, true)).transpose()?;
    let (mut plans, mut faults) = (plans.into_iter(), 0);
    for layer in layers {
        let mut workload = Workload::new(device, layer, &options.tokens.0)?;
        if meter.is_none() {
            writeln!(io::stdout(), "{}, µs (* is the fastest)", label(layer))?;
        }
        for (tokens, row) in options.tokens.0.iter().zip(plans.by_ref()) {
            let mut timed = Vec::new();
            for (kernel, planned) in row {
                let measured =
                    |planned: Planned| anyhow::Ok((workload.measure(&planned, Pace::QUICK)?, planned.work()));
                match (planned.map_err(Into::into).and_then(measured), &meter) {
                    (Ok((seconds, work)), Some(meter)) => meter.report(&work, &kernel.to_string(), seconds, None)?,
                    (Ok((seconds, work)), None) => {
                        chart.add(work.row(&kernel.to_string(), seconds));
                        timed.push((kernel, seconds));
                    }
                    (Err(error), _) => {
                        faults += 1;
                        eprintln!("{}, n={tokens}, {kernel}: {error:#}", label(layer));
                    }
                }
            }
            let fastest = timed.iter().map(|cell| cell.1).fold(f64::INFINITY, f64::min);
            let cell = |&(kernel, seconds): &(MatmulKernel, f64)| {
                format!("  {kernel} {:.1}{}", seconds * 1e6, if seconds == fastest { "*" } else { "" })
            };
            if meter.is_none() {
                writeln!(io::stdout(), "  n={tokens:<4}{}", timed.iter().map(cell).collect::<String>())?;
            }
        }
    }
    ensure!(faults == 0, "{faults} kernels were refused or wrong");
    Ok(())
}
