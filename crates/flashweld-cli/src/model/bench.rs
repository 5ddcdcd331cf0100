//! `flashweld bench model`: tokens per second by the wall clock, through the generation code of `run`.

use std::{
    io::{Write, stdout},
    num::NonZeroU16,
    ops::ControlFlow,
    time::Instant,
};

use anstream::eprintln;
use anyhow::{Result, ensure};
use flashweld::Device;
use flashweld_llm::{Options, Session};
use serde_json::json;

use super::{
    sampling::SamplingArgs,
    source::{Loading, Source, fixed_tokens},
};

/// The most prompt tokens, and the most steps, of the untimed first run of a test.
const WARM_UP: usize = 16;

// Greedy unless asked, since the cost of a draw depends on the logits, which random weights make unlike a real model's.
#[derive(clap::Args)]
#[command(mut_arg("temperature", |temperature| temperature.default_value("0")))]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// The tokens of the prompt test (0: none)
    #[arg(short = 'p', long, default_value_t = 512, value_name = "N")]
    prompt_tokens: u32,
    /// The tokens of the generation test (0: none)
    #[arg(short = 'n', long, default_value_t = 128, value_name = "N")]
    generated_tokens: u32,
    /// The tokens that each sequence has in its cache before a test
    #[arg(long, default_value_t = 0, value_name = "N")]
    depth: u32,
    /// The sequences that are decoded together
    #[arg(long, default_value_t = 1, value_name = "N")]
    sequences: usize,
    /// The runs of each test, of which the median is reported
    #[arg(short = 'r', long, default_value = "3", value_name = "N")]
    repetitions: NonZeroU16,
    /// Print one line of JSON for each test
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    loading: Loading,
    #[command(flatten)]
    sampling: SamplingArgs,
}

/// A prompt, then some steps. The first step takes the prompt's last token.
struct Test {
    name: &'static str,
    prompt: usize,
    steps: usize,
}

impl Test {
    /// The tokens of one sequence that go through the model.
    fn tokens(&self) -> usize {
        self.prompt + self.steps - 1
    }
}

pub fn run(device: &Device, args: &Args) -> Result<()> {
    let (depth, sequences) = (args.depth as usize, args.sequences);
    let (prompt, steps) = (args.prompt_tokens as usize, args.generated_tokens as usize);
    let tests = [Test { name: "pp", prompt, steps: 1 }, Test { name: "tg", prompt: 1, steps }];
    ensure!(prompt + steps > 0, "-p 0 and -n 0 leave nothing to measure");

    let checkpoint = args.source.open()?;
    let (config, longest) = (checkpoint.config(), depth + prompt.max(steps));
    let context = Some(longest.max(config.default_context()));
    let options = Options { sequences, context, sampling: args.sampling.sampling()?, ..Options::default() };
    options.validate(config)?;

    let start = Instant::now();
    let model = args.loading.load(device, &checkpoint)?;
    let loaded = start.elapsed();
    let mut session = Session::new(&model, &options)?;
    session.reserve(longest)?;
    eprintln!(
        "{}: loaded in {loaded:.1?}, planned in {:.1?}; a step is {} launches over {:.1} MB of weights",
        args.source,
        start.elapsed() - loaded,
        session.launches_per_step()?,
        model.step_bytes() as f64 / 1e6,
    );
    for sequence in 0..sequences {
        session.feed(sequence, &fixed_tokens(config, sequence, depth))?;
    }

    for test in tests.iter().filter(|test| test.tokens() > 0) {
        let mut seconds = |prompt: usize, steps: usize| -> Result<f64> {
            let prompts: Vec<_> = (0..sequences).map(|sequence| fixed_tokens(config, sequence, prompt)).collect();
            session.truncate(depth);
            session.synchronize()?;
            let start = Instant::now();
            session.generate(&prompts, steps, |_| ControlFlow::Continue(()))?;
            Ok(start.elapsed().as_secs_f64())
        };
        seconds(test.prompt.min(WARM_UP), test.steps.min(WARM_UP))?;
        let rate = |_| Ok((sequences * test.tokens()) as f64 / seconds(test.prompt, test.steps)?);
        let rates = (0..args.repetitions.get()).map(rate).collect::<Result<Vec<_>>>()?;
        report(args, device, &format!("{}{}", test.name, test.tokens()), rates)?;
    }
    Ok(())
}

fn report(args: &Args, device: &Device, test: &str, mut rates: Vec<f64>) -> std::io::Result<()> {
    rates.sort_by(f64::total_cmp);
    let (slowest, median, fastest) = (rates[0], rates[(rates.len() - 1) / 2], rates[rates.len() - 1]);
    if !args.json {
        return writeln!(stdout(), "{test:<8} {median:>10.1} tokens/s  ({slowest:.1} to {fastest:.1})");
    }
    let line = json!({
        "test": test, "tokens_per_s": median, "samples": rates, "depth": args.depth, "sequences": args.sequences,
        "model": args.source.to_string(), "quantize": args.loading.quantize.map(|mix| mix.to_string()),
        "device": device.to_string(),
    });
    writeln!(stdout(), "{line}")
}
