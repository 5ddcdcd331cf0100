//! `flashweld check model`: a whole model on the chosen device, against the CPU and against itself.

use std::{
    io::{Write, stdout},
    num::NonZeroUsize,
    ops::ControlFlow,
};

use anstream::eprintln;
use anyhow::{Result, ensure};
use flashweld::{Device, DeviceKind, InstructionSet, PAGE_TOKENS, Sampling};
use flashweld_llm::{Agreement, Model, Options, Session};

use super::source::{Loading, Source, fixed_tokens};

/// The prompt enters the second page and ends in a padded chunk, and the decode steps enter the third page.
const PROMPT_TOKENS: usize = 2 * PAGE_TOKENS - 10;
const STEPS: usize = 20;
/// Enough for the cache to grow while steps are in flight.
const DRAWS: usize = PAGE_TOKENS + 6;

/// Two correct devices sum in different orders. That flips the rounding of some 8-bit activations, and soon their
/// rounding errors are independent: about 0.5% in each of a layer's four matmul inputs, on each device. The bound is
/// twice what those add up to. The errors of layers, and of the head, add as squares.
const ERROR_PER_LAYER: f64 = 0.03;
/// KL divergence is about half the variance of a logit's error, so this is the same bound for logits of size one. It
/// catches what the relative error misses in trained models, whose logits share a large offset.
const KL_PER_LAYER: f64 = ERROR_PER_LAYER * ERROR_PER_LAYER / 2.0;
const MAX_LAUNCHES_PER_LAYER: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Use only the first N layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// How often a decode step is replayed
    #[arg(long, default_value = "1000", value_name = "N")]
    replays: NonZeroUsize,
    #[command(flatten)]
    loading: Loading,
}

pub fn run(device: &Device, threads: Option<NonZeroUsize>, args: &Args) -> Result<()> {
    let mut checkpoint = args.source.open()?;
    if let Some(layers) = args.layers {
        checkpoint.keep_layers(layers)?;
    }
    let config = checkpoint.config();
    let tokens = fixed_tokens(config, 0, PROMPT_TOKENS + STEPS);

    // The CPU is compared with its own plain kernels.
    let instructions =
        if device.info().kind == DeviceKind::Cpu { InstructionSet::Plain } else { InstructionSet::best() };
    let reference = Device::cpu_with(instructions, threads)?;
    eprintln!("reference: {reference}");
    let expected = logits(&mut start(&args.loading.load(&reference, &checkpoint)?, Sampling::GREEDY)?, &tokens)?;
    let model = args.loading.load(device, &checkpoint)?;
    let mut session = start(&model, Sampling::GREEDY)?;
    let actual = logits(&mut session, &tokens)?;

    // A closed pipe must not hide a failure, so it is reported last.
    let (mut failures, mut written) = (0, Ok(()));
    let mut verdict = |passed: bool, finding: String| {
        failures += usize::from(!passed);
        written = writeln!(stdout(), "{} {finding}", if passed { "ok  " } else { "FAIL" });
    };
    let stages = (config.layers + 1) as f64;
    let (max_error, max_kl) = (ERROR_PER_LAYER * stages.sqrt(), KL_PER_LAYER * stages);
    for (path, rows) in [("prompt chunks", 0..PROMPT_TOKENS), ("decode steps", PROMPT_TOKENS..tokens.len())] {
        let mut agreement = Agreement::default();
        rows.for_each(|row| agreement.add(&expected[row], &actual[row]));
        let (error, kl) = (agreement.relative_error(), agreement.mean_kl());
        let finding = format!(
            "{path}: relative error {error:.2e} (bound {max_error:.2e}), KL {kl:.2e} (bound {max_kl:.2e}), \
             same top token in {} of {}",
            agreement.same_top(),
            agreement.rows(),
        );
        verdict(error <= max_error && kl <= max_kl, finding);
    }

    let (per_step, per_layer) = (session.launches_per_step()?, session.launches_per_layer());
    // In a shader, one workgroup cannot read another's results, so merging attention's splits is a launch of its own.
    let merges = usize::from(matches!(device.info().kind, DeviceKind::Vulkan | DeviceKind::Metal));
    let (layers, bound) = (config.layers, MAX_LAUNCHES_PER_LAYER + merges);
    let finding = format!("launches: {per_step} a step of {layers} layers, {per_layer} a layer (bound {bound})");
    verdict(per_layer <= bound, finding);

    let (pipelined, singly) = (draws(&model, tokens[0], DRAWS)?, draws(&model, tokens[0], 1)?);
    let same = pipelined.iter().zip(&singly).filter(|(a, b)| a == b).count();
    verdict(same == DRAWS, format!("generation: {same} of {DRAWS} tokens are those drawn one step at a time"));

    let replays = args.replays.get();
    let same = identical_replays(&mut session, [tokens[0], tokens[1]], replays)?;
    verdict(same == replays, format!("replays: {same} of {replays} gave the same bits"));

    ensure!(failures == 0, "{failures} of the model's checks failed");
    Ok(written?)
}

fn start(model: &Model, sampling: Sampling) -> flashweld_llm::Result<Session<'_>> {
    let context = model.config().default_context().max(PROMPT_TOKENS + STEPS + 1);
    Session::new(model, &Options { context: Some(context), sampling, ..Options::default() })
}

/// The logits after each token.
fn logits(session: &mut Session<'_>, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
    let mut rows = Vec::new();
    session.score(0, &tokens[..PROMPT_TOKENS], |_, row| rows.push(row.to_vec()))?;
    for &id in &tokens[PROMPT_TOKENS..] {
        rows.push(session.step(&[id])?);
    }
    Ok(rows)
}

/// Draws tokens in runs of `run_len` steps. Within a run, ids and positions stay on the device and steps overlap.
fn draws(model: &Model, first: u32, run_len: usize) -> Result<Vec<u32>> {
    // A greedy model with random weights soon repeats one token, which would hide a step that is lost.
    let (mut session, mut ids) = (start(model, Sampling { temperature: 1.0, ..Sampling::GREEDY })?, vec![first]);
    while ids.len() <= DRAWS {
        session.generate(&[[ids[ids.len() - 1]]], run_len, |drawn| {
            ids.extend(drawn);
            ControlFlow::Continue(())
        })?;
    }
    Ok(ids.split_off(1))
}

/// Replays one step, and counts the replays that match its first run. Two tokens take turns at the same position,
/// since a kernel that starts too early would otherwise find the right values left by the last replay.
fn identical_replays(session: &mut Session<'_>, ids: [u32; 2], replays: usize) -> Result<usize> {
    let mut bits = |turn: usize| -> Result<Vec<u32>> {
        session.truncate(PROMPT_TOKENS + STEPS);
        Ok(session.step(&ids[turn..=turn])?.into_iter().map(f32::to_bits).collect())
    };
    let first = [bits(0)?, bits(1)?];
    (0..replays).map(|replay| Ok(usize::from(bits(replay % 2)? == first[replay % 2]))).sum()
}
