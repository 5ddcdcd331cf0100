//! `flashweld bench model`: tokens per second by the wall clock, through the generation code of `run`.

use std::{
    io::{Write, stdout},
    num::NonZeroU16,
    ops::ControlFlow,
    time::Instant,
};

use anstream::eprintln;
use anyhow::{Result, ensure};
use flashweld::DeviceKind;
use flashweld_llm::{Config, MemoryUse, Options, SequenceId, Session};
use serde_json::json;

use super::{
    sampling::SamplingArgs,
    source::{Caching, Chunking, Loading, Source, fixed_tokens},
};
use crate::{
    bench::{
        limits::Cost,
        model_cost::ModelCost,
        plot::{self, Chart, Figure, Row},
        waking::wake,
    },
    device,
    progress::{Planning, progress_bar},
};

/// The prompt and generated tokens of llama-bench, and those with which batches are usually timed.
const ALONE: [u32; 2] = [512, 128];
const BATCHED: [u32; 2] = [128, 64];
/// The most steps of the untimed first run of a test.
const WARM_UP_STEPS: usize = 16;

// Greedy unless asked, since the cost of a draw depends on the logits, which random weights make unlike a real model's.
#[derive(clap::Args)]
#[command(mut_arg("temperature", |temperature| temperature.default_value("0")))]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// The tokens of the prompt test (0: none) [default: 512, or 128 with --sequences]
    #[arg(short = 'p', long, value_name = "N")]
    prompt_tokens: Option<u32>,
    /// The tokens of the generation test (0: none) [default: 128, or 64 with --sequences]
    #[arg(short = 'n', long, value_name = "N")]
    generated_tokens: Option<u32>,
    /// The tokens that each sequence has in its cache before a test
    #[arg(long, default_value_t = 0, value_name = "N")]
    depth: u32,
    /// Decode N sequences together, each after its own prompt, as llama-batched-bench does
    #[arg(long, value_name = "N")]
    sequences: Option<usize>,
    /// Time N requests that join and leave instead, whose lengths vary around -p and -n
    #[arg(long, value_name = "N", requires = "sequences", conflicts_with = "depth")]
    requests: Option<NonZeroU16>,
    /// The runs of each test, of which the median is reported
    #[arg(short = 'r', long, default_value = "3", value_name = "N")]
    repetitions: NonZeroU16,
    /// Attend by the plain chain of separate launches, to compare the fused kernel with
    #[arg(long)]
    unfused_attention: bool,
    /// Print one line of JSON for each test
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    plot: plot::Options,
    #[command(flatten)]
    chunking: Chunking,
    #[command(flatten)]
    caching: Caching,
    #[command(flatten)]
    loading: Loading,
    #[command(flatten)]
    sampling: SamplingArgs,
}

struct Bench<'a> {
    args: &'a Args,
    chart: &'a Chart,
    config: &'a Config,
    costs: ModelCost<'a>,
    kind: DeviceKind,
    session: Session<'a>,
    sequences: usize,
}

pub fn run(device: &device::Options, args: &Args) -> Result<()> {
    let quantized = args.loading.quantize.map_or(String::new(), |mix| format!(" as {mix}"));
    let title = format!("model {}{quantized}, {} cache", args.source, args.caching.format());
    args.plot.run(device, &title, |chart| time_model(chart, args))
}

fn time_model(chart: &Chart, args: &Args) -> Result<()> {
    let device = &chart.device;
    let (depth, sequences) = (args.depth as usize, args.sequences.unwrap_or(1));
    let defaults = if args.sequences.is_some() { BATCHED } else { ALONE };
    let prompt = args.prompt_tokens.unwrap_or(defaults[0]) as usize;
    let steps = args.generated_tokens.unwrap_or(defaults[1]) as usize;
    ensure!(prompt + steps > 0, "-p 0 and -n 0 leave nothing to measure");
    ensure!(args.requests.is_none() || prompt.min(steps) > 0, "--requests needs -p and -n above 0");
    let steps_from = depth + if args.sequences.is_some() { prompt } else { 0 };
    let longest = if args.requests.is_some() { 2 * (prompt + steps) } else { (depth + prompt).max(steps_from + steps) };

    let checkpoint = args.source.open()?;
    let (config, sampling) = (checkpoint.config(), args.sampling.sampling()?);
    let (context, chunk_tokens) = (Some(longest.max(config.default_context())), args.chunking.chunk_tokens);
    let (kv, unfused_attention) = (args.caching.format(), args.unfused_attention);
    let options = Options { sequences, context, chunk_tokens, kv, unfused_attention, sampling, ..Options::default() };
    options.validate(config)?;

    let start = Instant::now();
    let model = args.loading.load(device, &checkpoint)?;
    let loaded = start.elapsed();
    let planning = Planning::on(device);
    let mut session = Session::new(&model, &options)?;
    session.reserve(longest)?;
    if prompt > 0 {
        session.prepare(&fixed_tokens(config, 0, prompt))?;
    }
    let launches = session.launches_per_step()?;
    drop(planning);
    eprintln!(
        "{}: loaded in {loaded:.1?}, planned in {:.1?}; a step is {launches} launches over {:.1} MB of weights",
        args.source,
        start.elapsed() - loaded,
        megabytes(model.step_bytes()),
    );

    let costs = ModelCost::new(&model, &checkpoint.projections(args.loading.quantize));
    let mut bench = Bench { args, chart, config, costs, kind: device.info().kind, session, sequences };
    match args.requests {
        Some(requests) => bench.time_requests(requests.get().into(), prompt, steps)?,
        None => bench.time_in_step(prompt, steps, steps_from)?,
    }
    let MemoryUse { weights, cache, scratch } = bench.session.memory();
    let [weights, cache, scratch] = [weights, cache, scratch].map(megabytes);
    eprintln!("device memory: weights {weights:.1} MB, cache {cache:.1} MB, scratch {scratch:.1} MB");
    Ok(())
}

impl Bench<'_> {
    /// Times a prompt for each sequence, and then steps of all of them from a length of `steps_from`.
    fn time_in_step(&mut self, prompt: usize, steps: usize, steps_from: usize) -> Result<()> {
        let (config, depth, kv) = (self.config, self.args.depth as usize, self.args.caching.format());
        let mut open = |index: usize| -> Result<_> {
            let sequence = self.session.open(index as u32)?;
            self.session.feed(sequence, &fixed_tokens(config, index, depth))?;
            Ok((sequence, fixed_tokens(config, index, prompt.max(1))))
        };
        let sequences: Vec<(SequenceId, Vec<u32>)> = (0..self.sequences).map(&mut open).collect::<Result<_>>()?;
        let rewind = |session: &mut Session<'_>, len: usize| {
            sequences.iter().try_for_each(|&(sequence, _)| session.truncate(sequence, len))
        };

        if prompt > 0 {
            let cost = self.costs.weights() + self.costs.prompt(kv, depth..depth + prompt).times(self.sequences);
            self.measure(&format!("pp{prompt}"), depth, cost, |session, _| {
                rewind(session, depth)?;
                for (sequence, tokens) in &sequences {
                    session.prompt(*sequence, tokens)?;
                }
                Ok(sequences.len() * prompt)
            })?;
        }
        if steps > 0 {
            let mut draws = Vec::new();
            let cost = self.costs.steps(kv, steps_from..steps_from + steps, self.sequences);
            self.measure(&format!("tg{steps}"), steps_from, cost, |session, is_warm_up| {
                rewind(session, steps_from)?;
                sequences.iter().try_for_each(|(sequence, tokens)| session.resume(*sequence, tokens[0]))?;
                let mut drawn = 0;
                for _ in 0..if is_warm_up { steps.min(WARM_UP_STEPS) } else { steps } {
                    session.step(&mut draws)?;
                    drawn += draws.len();
                    draws.drain(..).try_for_each(|draw| draw.token.map(drop))?;
                }
                Ok(drawn)
            })?;
        }
        Ok(())
    }

    /// Times requests whose prompts and answers have up to twice the given lengths. Only the answers' tokens count.
    fn time_requests(&mut self, requests: usize, prompt: usize, answer: usize) -> Result<()> {
        // The multiples of an irrational number spread evenly, and in no order.
        let spread = |mean: usize, index: usize, step: f64| {
            1 + (((index + 1) as f64 * step).fract() * (2 * mean - 1) as f64) as usize
        };
        let tokens = |index| fixed_tokens(self.config, index, spread(prompt, index, 2f64.sqrt()));
        let prompts: Vec<_> = (0..requests).map(tokens).collect();
        let answers: Vec<_> = (0..requests).map(|index| spread(answer, index, 3f64.sqrt())).collect();
        // An answer's first token comes from its prompt, and at best every step is full.
        let (costs, kv) = (&self.costs, self.args.caching.format());
        let request = |(prompt, answer): (&Vec<u32>, &usize)| {
            costs.prompt(kv, 0..prompt.len()) + costs.answer(kv, prompt.len()..prompt.len() + answer - 1)
        };
        let steps = (answers.iter().sum::<usize>() - requests).div_ceil(self.sequences);
        let cost = costs.weights().times(steps.max(1)) + prompts.iter().zip(&answers).map(request).sum();
        self.measure(&format!("rq{requests}"), 0, cost, |session, _| {
            let mut drawn = vec![0; requests];
            session.generate(&prompts, usize::MAX, |index, _| {
                drawn[index] += 1;
                if drawn[index] < answers[index] { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })?;
            Ok(drawn.iter().sum())
        })
    }

    /// Reports the rate of a test, which is told whether it is the untimed first run, and returns its tokens.
    fn measure(
        &mut self,
        name: &str,
        depth: usize,
        cost: Cost,
        mut test: impl FnMut(&mut Session<'_>, bool) -> Result<usize>,
    ) -> Result<()> {
        let Self { args, chart, costs, kind, session, sequences, .. } = self;
        let bar = progress_bar("run {pos} of {len}").with_message(name.to_owned());
        bar.set_length(u64::from(args.repetitions.get()) + 1);
        bar.tick();
        test(session, true)?;
        wake(*kind, || test(session, true))?;
        let mut tokens = 0.0;
        let mut rate = |_| {
            bar.inc(1);
            session.synchronize()?;
            let start = Instant::now();
            tokens = test(session, false)? as f64;
            Ok(tokens / start.elapsed().as_secs_f64())
        };
        let mut rates = (0..args.repetitions.get()).map(&mut rate).collect::<Result<Vec<_>>>()?;
        drop(bar);

        rates.sort_by(f64::total_cmp);
        let (slowest, median, fastest) = (rates[0], rates[(rates.len() - 1) / 2], rates[rates.len() - 1]);
        let batch = if *sequences > 1 { format!(", {sequences} sequences") } else { String::new() };
        let label = if depth > 0 { format!("{name} after {depth}{batch}") } else { format!("{name}{batch}") };
        let figure = Figure::Rate(tokens, "tokens/s");
        chart.add(Row { label, seconds: tokens / median, cost, factors: costs.factors, figure });
        if !args.json {
            return Ok(writeln!(stdout(), "{name:<8} {median:>10.1} tokens/s  ({slowest:.1} to {fastest:.1})")?);
        }
        let MemoryUse { weights, cache, scratch } = session.memory();
        let line = json!({
            "test": name, "tokens_per_s": median, "samples": rates, "depth": depth, "sequences": sequences,
            "chunk_tokens": session.chunk_tokens(), "weight_bytes": weights, "cache_bytes": cache,
            "scratch_bytes": scratch, "kv": args.caching.format().to_string(), "model": args.source.to_string(),
            "quantize": args.loading.quantize.map(|mix| mix.to_string()), "device": chart.device.to_string(),
        });
        Ok(writeln!(stdout(), "{line}")?)
    }
}

fn megabytes(bytes: usize) -> f64 {
    bytes as f64 / 1e6
}
