//! `flashweld bench decode` with a model: a whole decode step, with fused attention and with the chain.

use std::{
    io::{Write, stdout},
    time::Instant,
};

use anyhow::Result;
use flashweld::{Device, KvFormat, PAGE_TOKENS};
use flashweld_llm::{Config, Model, Options, SequenceId, Session};
use serde_json::json;

use super::Args;
use crate::{
    bench::{
        model_cost::ModelCost,
        plot::{Chart, Figure, Row},
    },
    model::source::{Source, fixed_tokens},
};

/// The steps of a sample, which close one page.
const STEPS: usize = PAGE_TOKENS;
/// The samples of each way.
const ROUNDS: usize = 7;

/// Sequences that have `length` tokens cached.
struct Stepper<'a> {
    session: Session<'a>,
    sequences: Vec<(SequenceId, u32)>,
    length: usize,
}

pub fn run(chart: &Chart, source: &Source, args: &Args) -> Result<()> {
    let (device, checkpoint) = (&chart.device, source.open()?);
    let config = checkpoint.config();
    let mut cells = Vec::new();
    for &sequences in &args.sequences {
        for length in args.length.iter().map(|&length| length as usize) {
            let options = Options { sequences, context: Some(length + STEPS + 1), ..Options::default() };
            cells.extend(args.kv.iter().map(|&kv| (Options { kv, ..options }, length)));
        }
    }
    cells.iter().try_for_each(|(options, _)| options.validate(config).map(drop))?;
    let model = args.loading.load(device, &checkpoint)?;
    let costs = ModelCost::new(&model, &checkpoint.projections(args.loading.quantize));

    for (options, length) in cells {
        let ways = [false, true].into_iter().take(if args.no_baselines { 1 } else { 2 });
        let stepper =
            |unfused_attention| Stepper::new(&model, config, &Options { unfused_attention, ..options }, length);
        let mut steppers = ways.map(stepper).collect::<Result<Vec<_>>>()?;
        // Taking turns spreads a drifting clock over both.
        let round = |_| steppers.iter_mut().map(Stepper::sample).collect::<Result<Vec<f64>>>();
        let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        let result = |(way, stepper): (usize, &mut Stepper<'_>)| {
            let mut samples: Vec<f64> = rounds.iter().map(|round| round[way]).collect();
            samples.sort_by(f64::total_cmp);
            Ok((samples[ROUNDS / 2] * 1e6, stepper.session.launches_per_step()?))
        };
        let results = steppers.iter_mut().enumerate().map(result).collect::<Result<Vec<_>>>()?;
        let middle = length + STEPS / 2;
        let cost = costs.steps(options.kv, middle..middle + 1, options.sequences);
        for (way, &(us, _)) in ["fused", "unfused"].into_iter().zip(&results) {
            let label = format!("step {}, {length} keys, n={}, {way}", options.kv, options.sequences);
            chart.add(Row { label, seconds: us / 1e6, cost, factors: costs.factors, figure: Figure::Microseconds });
        }
        report(
            (device, source, args.json),
            (options.kv, length, options.sequences),
            results[0],
            results.get(1).copied(),
        )?;
    }
    Ok(())
}

/// Each way is its microseconds and its launches.
fn report(
    (device, source, json): (&Device, &Source, bool),
    (kv, length, sequences): (KvFormat, usize, usize),
    (us, launches): (f64, usize),
    unfused: Option<(f64, usize)>,
) -> std::io::Result<()> {
    let saved = |unfused_us: f64| 1.0 - us / unfused_us;
    if json {
        let (unfused_us, unfused_launches) = unfused.unzip();
        let line = json!({
            "op": "step", "model": source.to_string(), "kv": kv.to_string(), "length": length, "sequences": sequences,
            "us": us, "launches": launches, "unfused_us": unfused_us, "unfused_launches": unfused_launches,
            "share_saved": unfused_us.map(saved), "device": device.to_string(),
        });
        return writeln!(stdout(), "{line}");
    }
    let chain = unfused.map_or(String::new(), |(us, launches)| {
        format!("; unfused {us:.1} µs in {launches}, of which fusion saves {:.1}%", 100.0 * saved(us))
    });
    writeln!(stdout(), "step {kv}, {length} keys, n={sequences}: {us:.1} µs in {launches} launches{chain}")
}

impl<'a> Stepper<'a> {
    /// Fills the cache, and warms the steps up.
    fn new(model: &'a Model, config: &Config, options: &Options, length: usize) -> Result<Self> {
        let mut session = Session::new(model, options)?;
        session.reserve(length + STEPS)?;
        let open = |index: usize| -> Result<_> {
            let (sequence, tokens) = (session.open(index as u32)?, fixed_tokens(config, index, length));
            session.feed(sequence, &tokens)?;
            Ok((sequence, tokens[0]))
        };
        let sequences = (0..options.sequences).map(open).collect::<Result<_>>()?;
        let mut stepper = Self { session, sequences, length };
        stepper.sample()?;
        Ok(stepper)
    }

    /// The mean seconds of a step. It ends with the cache as it began.
    fn sample(&mut self) -> Result<f64> {
        let Self { session, sequences, length } = self;
        sequences.iter().try_for_each(|&(sequence, token)| session.resume(sequence, token))?;
        session.synchronize()?;
        let (start, mut draws) = (Instant::now(), Vec::new());
        for _ in 0..STEPS {
            session.step(&mut draws)?;
            draws.drain(..).try_for_each(|draw| draw.token.map(drop))?;
        }
        let seconds = start.elapsed().as_secs_f64() / STEPS as f64;
        sequences.iter().try_for_each(|&(sequence, _)| session.truncate(sequence, *length))?;
        session.synchronize()?;
        Ok(seconds)
    }
}
