//! `flashweld check stress`: a model in a long run, on several threads, and short of memory.

mod shortage;

use std::{num::NonZeroUsize, ops::ControlFlow, panic::resume_unwind, thread};

use anyhow::{Context, Result, anyhow};
use flashweld::{Device, DeviceKind, PAGE_TOKENS};
use flashweld_llm::{Config, Model, Options, Session};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::{
    routes::UNFILTERED,
    source::{Caching, Shortened, fixed_tokens},
    verdicts::Verdicts,
};
use crate::progress::byte_progress;

/// The longest prompt. A GPU pads all of them to one size, so few kernels are compiled.
const PROMPT_TOKENS: usize = 8;
/// The longest answer, for which the cache grows twice.
const ANSWER_TOKENS: usize = 2 * PAGE_TOKENS + 6;
const THREADS: usize = 4;
/// How far memory may move without a leak: allocators and drivers keep some of what is freed, in pieces of 2 MiB.
const SLACK_BYTES: i64 = 4 << 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: Shortened,
    /// What to try
    #[arg(long, value_enum, value_delimiter = ',', default_value = "tokens,threads,memory", value_name = "PART,…")]
    only: Vec<Part>,
    /// The tokens of the long run
    #[arg(long, default_value = "100000", value_name = "N")]
    tokens: NonZeroUsize,
    /// The sequences of a session
    #[arg(long, default_value_t = 32, value_name = "N")]
    sequences: usize,
    /// Run out of memory by taking all of a GPU's, which other programs will feel, and not by a limit
    #[arg(long)]
    fill: bool,
    #[command(flatten)]
    caching: Caching,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// Memory stays flat while requests join and leave
    Tokens,
    /// Sessions on several threads share a model and its kernels
    Threads,
    /// Calls that run out of device memory work once there is room
    Memory,
}

pub fn run(device: &Device, args: &Args) -> Result<()> {
    let checkpoint = args.model.open()?;
    let (sequences, kv, context) = (args.sequences, args.caching.format(), Some(PROMPT_TOKENS + ANSWER_TOKENS + 1));
    let options = Options { sequences, kv, context, sampling: UNFILTERED, ..Options::default() };
    options.validate(checkpoint.config())?;

    let (load, mut verdicts) = (|| Model::load(device, &checkpoint, None, &mut byte_progress()), Verdicts::start());
    for part in &args.only {
        match part {
            Part::Tokens => run_long(&mut verdicts, device, &load()?, &options, args.tokens.get())?,
            Part::Threads => share_among_threads(&mut verdicts, &load()?, &options)?,
            Part::Memory => shortage::check(&mut verdicts, device, &checkpoint, &options, args.fill)?,
        }
    }
    verdicts.finish()
}

fn prompts(config: &Config, first: usize, count: usize) -> Vec<Vec<u32>> {
    Vec::from_iter((0..count).map(|index| fixed_tokens(config, first + index, PROMPT_TOKENS - index % 4)))
}

/// Answers of unequal lengths, so that sequences leave and join at all times.
fn answer(session: &mut Session<'_>, prompts: &[Vec<u32>]) -> flashweld_llm::Result<Vec<Vec<u32>>> {
    let mut answers = vec![Vec::new(); prompts.len()];
    session.generate(prompts, ANSWER_TOKENS, |index, id| {
        answers[index].push(id);
        let is_whole = answers[index].len() == ANSWER_TOKENS - index * 37 % (2 * PAGE_TOKENS);
        if is_whole { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    Ok(answers)
}

fn run_long(verdicts: &mut Verdicts, device: &Device, model: &Model, options: &Options, tokens: usize) -> Result<()> {
    let (mut session, mut system) = (Session::new(model, options)?, System::new());
    let mut round = |session: &mut Session<'_>, first: usize| -> Result<_> {
        let answers = answer(session, &prompts(model.config(), first, 2 * options.sequences))?;
        session.synchronize()?;
        let drawn: usize = answers.iter().map(Vec::len).sum();
        Ok((drawn, resident_bytes(&mut system)?, session.memory(), free_on_gpu(device)))
    };
    // The first round makes the cache and the graphs, and the second captures again what a growing cache dropped.
    round(&mut session, 0)?;
    let (_, first_resident, first_use, first_free) = round(&mut session, 0)?;
    let (mut drawn, mut on_host, mut on_device, mut is_same) = (0, 0, 0, true);
    while drawn < tokens {
        let (added, resident, used, free) = round(&mut session, drawn)?;
        (drawn, is_same) = (drawn + added, is_same && used == first_use);
        (on_host, on_device) = (on_host.max(resident - first_resident), on_device.max(first_free - free));
    }
    let [resident, on_host_kib, on_device_kib] = [first_resident, on_host, on_device].map(|bytes| bytes >> 10);
    let mut finding = format!("tokens: over {drawn}, the process grew by {on_host_kib} KiB from {resident}");
    if device.info().kind != DeviceKind::Cpu {
        finding += &format!(", and the device's use by {on_device_kib} KiB");
    }
    finding += if is_same { "; the session did not" } else { "; the session grew too" };
    verdicts.add(is_same && on_host.max(on_device) <= SLACK_BYTES, finding);
    Ok(())
}

fn resident_bytes(system: &mut System) -> Result<i64> {
    let own = sysinfo::get_current_pid().map_err(|reason| anyhow!(reason))?;
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    let bytes = system.process(own).map(|process| process.memory() as i64).filter(|&bytes| bytes > 0);
    bytes.context("the system does not say how much memory this process has")
}

/// The CPU's free memory moves with every other program, so it counts as 0.
fn free_on_gpu(device: &Device) -> i64 {
    device.free_bytes().filter(|_| device.info().kind != DeviceKind::Cpu).unwrap_or(0) as i64
}

/// The threads go first, so that they also plan and capture at the same time.
fn share_among_threads(verdicts: &mut Verdicts, model: &Model, options: &Options) -> Result<()> {
    let work = |index: usize| {
        let prompts = prompts(model.config(), index * options.sequences, THREADS);
        answer(&mut Session::new(model, options)?, &prompts)
    };
    let together = thread::scope(|scope| {
        let threads: [_; THREADS] = std::array::from_fn(|index| scope.spawn(move || work(index)));
        threads.map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    });
    let mut same = 0;
    for (index, answers) in together.into_iter().enumerate() {
        same += usize::from(answers? == work(index)?);
    }
    verdicts.add(same == THREADS, format!("threads: {same} of {THREADS} sessions at once drew what they draw alone"));
    Ok(())
}
