//! `flashweld tune`.

use std::{
    io::{self, Write},
    num::NonZeroUsize,
    path::PathBuf,
};

use anstream::eprintln;
use anyhow::{Context, ensure};
use flashweld::{Device, MatmulKernel, Projection, TuningStore};
use flashweld_llm::{Checkpoint, Projections, Synthetic};
use rayon::prelude::*;

use super::{
    meter::Pace,
    planned::{Planned, label, variant},
    token_counts::TokenCounts,
    workload::Workload,
};
use crate::{
    model::source::{Loading, locate},
    progress::progress_bar,
};

const PRESETS: [&str; 6] =
    ["llama-8b:q4_0", "llama-8b:q4_k_m", "qwen-7b:q4_0", "qwen-7b:q4_k_m", "llama-1b:q4_0", "llama-1b:q4_k_m"];
/// The sizes to which the engine pads prompt chunks.
const ENGINE_TOKENS: &str = "8,16,32,64,128,256,384,512,640,768,896,1024,1152,1280,1408,1536,1664,1792,1920,2048";
/// A prompt needs the logits of one token, so the head gets more only in a batch of sequences or in scoring.
const MOST_HEAD_TOKENS: usize = 512;
/// The fastest kernels of the first look, which are then timed in turns with the default.
const FINALISTS: usize = 2;
const ROUNDS: usize = 3;
/// A winner's slowest round takes at most this share of the default's fastest.
const WINNING_SHARE: f64 = 0.98;

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a safetensors folder or a Hugging Face id. Only its shapes and types are read.
    model: Option<PathBuf>,
    /// The shapes to tune without a model.
    #[arg(long, value_delimiter = ',', default_values = PRESETS, conflicts_with = "model", value_name = "SHAPE:MIX,…")]
    synthetic: Vec<Synthetic>,
    #[command(flatten)]
    loading: Loading,
    /// The token counts [default: 8, 16, 32, 64, and multiples of 128 to 2048]
    #[arg(long, default_value = ENGINE_TOKENS, hide_default_value = true, value_name = "N,…")]
    tokens: TokenCounts,
    /// Time only this many kernels for each, from the start of the device's list.
    #[arg(long, value_name = "N")]
    candidates: Option<NonZeroUsize>,
}

/// A projection of some number of tokens, and its kernels, of which the first is the default.
type Contest = (Projection, Vec<MatmulKernel>);

/// The outcome of a contest, in seconds.
#[derive(Debug, PartialEq)]
struct Verdict {
    default: f64,
    /// The index of a kernel that clearly beats the default, and its time.
    winner: Option<(usize, f64)>,
}

pub fn run(device: &Device, args: &Args) -> anyhow::Result<()> {
    let layers = contests(device, args)?;
    if layers.is_empty() {
        return Ok(writeln!(io::stdout(), "nothing to tune: {device} has one kernel for each of these matmuls")?);
    }
    let store = TuningStore::for_user(device.info()).context("there is no cache folder: set FLASHWELD_CACHE")?;
    let update = |winners: Vec<Projection>| {
        store.update(winners).with_context(|| format!("cannot write {}", store.path().display()))
    };
    // A store that cannot be written is found before the minutes of timing.
    update(Vec::new())?;

    let (bar, total) = (progress_bar("{pos} of {len}"), layers.iter().map(Vec::len).sum::<usize>());
    bar.set_length(total as u64);
    let (mut won, mut faults) = (0, 0);
    for contests in &layers {
        let label = label(&contests[0].0);
        bar.set_message(label.clone());
        let token_counts: Vec<usize> = contests.iter().map(|(projection, _)| projection.tokens).collect();
        let plans: Vec<_> = contests.par_iter().map(|contest| plan(device, contest)).collect();
        let (mut workload, mut results) = (Workload::new(device, &contests[0].0, &token_counts)?, Vec::new());
        for ((projection, kernels), plans) in contests.iter().zip(plans) {
            let name = format!("{label}, n={}", projection.tokens);
            let verdict = judge(kernels.len(), |index, pace| {
                let planned = plans[index].as_ref().map_err(|error| error.clone().into());
                let fault = |error: &anyhow::Error| {
                    faults += 1;
                    bar.suspend(|| eprintln!("{name}, {}: {error:#}", kernels[index]));
                };
                planned.and_then(|planned| workload.measure(planned, pace)).inspect_err(fault).ok()
            });
            bar.inc(1);
            let Some(Verdict { default, winner }) = verdict else { continue };
            let outcome = winner.map_or(" stays".into(), |(index, seconds)| {
                format!(" → {} {:.1} µs ({:.2}×)", kernels[index], seconds * 1e6, default / seconds)
            });
            bar.suspend(|| writeln!(io::stdout(), "{name}: {} {:.1} µs{outcome}", kernels[0], default * 1e6))?;
            won += usize::from(winner.is_some());
            let kernel = winner.map_or(MatmulKernel::Auto, |(index, _)| kernels[index]);
            results.push(Projection { kernel, ..projection.clone() });
        }
        update(results)?;
    }
    drop(bar);
    writeln!(io::stdout(), "{won} of {total} defaults were beaten; the store is {}", store.path().display())?;
    ensure!(faults == 0, "{faults} kernels failed, and were left out");
    Ok(())
}

/// For each distinct projection of the models, the token counts at which the device has a choice.
fn contests(device: &Device, args: &Args) -> anyhow::Result<Vec<Vec<Contest>>> {
    let checkpoints = match &args.model {
        Some(model) => vec![Checkpoint::open(&locate(model)?)?],
        None => args.synthetic.iter().map(Synthetic::checkpoint).collect(),
    };
    let mut distinct = Vec::new();
    for checkpoint in checkpoints {
        let Projections { layers, head } = checkpoint.projections(args.loading.quantize);
        for layer in layers.into_iter().flatten().map(|layer| (layer, usize::MAX)).chain([(head, MOST_HEAD_TOKENS)]) {
            if !distinct.contains(&layer) {
                distinct.push(layer);
            }
        }
    }
    let mut layers = Vec::new();
    for (layer, most_tokens) in distinct {
        let mut contests = Vec::new();
        for &tokens in args.tokens.0.iter().filter(|&&tokens| tokens <= most_tokens) {
            let projection = variant(&layer, tokens, MatmulKernel::Auto);
            let mut kernels = device.matmul_kernels(projection.clone())?;
            if kernels.len() > 1 {
                kernels.truncate(args.candidates.map_or(usize::MAX, NonZeroUsize::get));
                contests.push((projection, kernels));
            }
        }
        layers.extend((!contests.is_empty()).then_some(contests));
    }
    Ok(layers)
}

fn plan(device: &Device, (projection, kernels): &Contest) -> Vec<flashweld::Result<Planned>> {
    let plan = |&kernel| Planned::fused(device, &Projection { kernel, ..projection.clone() });
    kernels.par_iter().with_max_len(1).map(plan).collect()
}

/// Finds the kernel that beats number 0 by more than noise, unless that one fails. `measure` gives a kernel's seconds,
/// or nothing if it fails.
fn judge(kernels: usize, mut measure: impl FnMut(usize, Pace) -> Option<f64>) -> Option<Verdict> {
    let first_look = measure(0, Pace::GLANCE)?;
    let mut rivals: Vec<_> = (1..kernels).filter_map(|index| Some((index, measure(index, Pace::GLANCE)?))).collect();
    rivals.retain(|rival| rival.1 < first_look);
    rivals.sort_by(|a, b| a.1.total_cmp(&b.1));
    if rivals.is_empty() {
        return Some(Verdict { default: first_look, winner: None });
    }
    // The least of many times is biased low, so the finalists start afresh.
    let mut finalists: Vec<_> = rivals.iter().take(FINALISTS).map(|rival| (rival.0, 0.0)).collect();
    let mut default = f64::INFINITY;
    for _ in 0..ROUNDS {
        default = default.min(measure(0, Pace::QUICK)?);
        let again = |(index, slowest): (usize, f64)| Some((index, measure(index, Pace::QUICK)?.max(slowest)));
        finalists = finalists.into_iter().filter_map(again).collect();
    }
    let best = finalists.into_iter().min_by(|a, b| a.1.total_cmp(&b.1));
    Some(Verdict { default, winner: best.filter(|best| best.1 <= WINNING_SHARE * default) })
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAILS: f64 = f64::NAN;

    /// Judges kernels that take these times in turn, and the last one from then on.
    fn verdict(times: &[&[f64]]) -> Option<Verdict> {
        let mut calls = vec![0; times.len()];
        judge(times.len(), |index, _| {
            calls[index] += 1;
            Some(times[index][calls[index].min(times[index].len()) - 1]).filter(|time| !time.is_nan())
        })
    }

    #[test]
    fn the_fastest_wins() {
        let winner = verdict(&[&[100.0], &[90.0], &[120.0], &[70.0, 85.0], &[75.0, 80.0]]);
        assert_eq!(winner, Some(Verdict { default: 100.0, winner: Some((4, 80.0)) }));
    }

    #[test]
    fn noise_does_not_win() {
        let stays = Some(Verdict { default: 100.0, winner: None });
        assert_eq!(verdict(&[&[100.0], &[110.0]]), stays);
        assert_eq!(verdict(&[&[100.0], &[99.0]]), stays);
        assert_eq!(verdict(&[&[100.0], &[80.0, 90.0, 101.0, 90.0]]), stays);
        assert_eq!(verdict(&[&[150.0, 150.0, 100.0, 150.0], &[105.0]]), stays);
    }

    #[test]
    fn a_kernel_that_fails_even_once_does_not_win() {
        let winner = verdict(&[&[100.0], &[FAILS, 10.0], &[20.0, 20.0, FAILS, 20.0], &[90.0]]).unwrap().winner;
        assert_eq!(winner, Some((3, 90.0)));
        assert_eq!(verdict(&[&[FAILS], &[10.0]]), None);
    }
}
