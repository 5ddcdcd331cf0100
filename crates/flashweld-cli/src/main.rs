//! The `flashweld` command. Results go to stdout, and progress and statistics to stderr.

mod bench;
mod check;
mod device;
mod info;
mod model;
mod progress;
#[cfg(feature = "cuda")]
mod setup;
mod signals;

use std::{
    io::{self, Write},
    process,
};

use anstream::eprintln;
use clap::{CommandFactory, Parser, Subcommand};

/// Fused, quantized transformer kernels, and a small engine that runs models on them.
#[derive(Parser)]
#[command(name = "flashweld", version)]
struct Cli {
    #[command(flatten)]
    device: device::Options,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Stream a model's answer to a prompt, or chat with it.
    Run(model::run::Args),
    /// Show a model's tokens for the text on stdin.
    Tokenize(model::tokenize::Args),
    /// Write a model as a quantized GGUF file.
    Quantize(model::quantize::Args),
    /// Show the devices, the kernels that they get, and the memory that a model will need.
    Info(info::Args),
    /// Measure how well a model predicts a text.
    Perplexity(model::perplexity::Args),
    /// Time a model or a kernel.
    #[command(subcommand)]
    Bench(Bench),
    /// Compare every kernel with the f64 reference.
    Check {
        #[command(flatten)]
        kernels: check::Args,
        #[command(subcommand)]
        instead: Option<Check>,
    },
    /// Time the matmul kernels of a model on this device, and store the fastest.
    Tune(bench::tune::Args),
    /// Install what a GPU needs.
    #[cfg(feature = "cuda")]
    #[command(subcommand)]
    Setup(Setup),
    /// Print a script that completes these commands in a shell.
    Completions { shell: clap_complete::Shell },
}

#[cfg(feature = "cuda")]
#[derive(Subcommand)]
enum Setup {
    /// Have pip fetch NVIDIA's compiler (NVRTC) and headers, in the version that suits the driver.
    Cuda,
}

#[derive(Subcommand)]
enum Check {
    /// Compare a whole model's logits with the CPU's, and replay one decode step.
    Model(model::check::Args),
    /// Run a model for long, on several threads, and short of memory.
    Stress(model::stress::Args),
}

#[derive(Subcommand)]
enum Bench {
    /// Time a model's prompt processing and generation.
    Model(model::bench::Args),
    /// Time a matmul, beside the naive kernel and the unfused ops.
    Matmul(bench::matmul::Args),
    /// Time fused QKV and fused gate + up, beside the unfused ops.
    Fused(bench::fused::Args),
    /// Time the layers of three models in every type at every batch size, and look for cliffs.
    Sweep(bench::sweep::Args),
    /// Time attention: its algorithms and switches, its backward pass, and quantized operands.
    Attention(bench::attention::Args),
    /// Time decode attention in any cache format, or a model's whole decode step, beside the unfused ops.
    Decode(bench::decode::Args),
}

fn main() {
    if let Err(error) = run(Cli::parse()) {
        exit_with(&error);
    }
}

fn run(Cli { device, command }: Cli) -> anyhow::Result<()> {
    match command {
        Command::Run(args) => model::run::run(&device, &args),
        Command::Tokenize(args) => model::tokenize::run(&args),
        Command::Quantize(args) => model::quantize::run(device.threads, &args),
        Command::Info(args) => info::run(device.threads, &args),
        Command::Completions { shell } => print_completions(shell),
        Command::Perplexity(args) => model::perplexity::run(&device.open()?, &args),
        Command::Bench(Bench::Model(args)) => model::bench::run(&device, &args),
        Command::Bench(Bench::Matmul(args)) => bench::matmul::run(&device, &args),
        Command::Bench(Bench::Fused(args)) => bench::fused::run(&device, &args),
        Command::Bench(Bench::Sweep(args)) => bench::sweep::run(&device, &args),
        Command::Bench(Bench::Attention(args)) => bench::attention::run(&device, &args),
        Command::Bench(Bench::Decode(args)) => bench::decode::run(&device, &args),
        Command::Tune(args) => bench::tune::run(&device.open()?, &args),
        #[cfg(feature = "cuda")]
        Command::Setup(Setup::Cuda) => setup::cuda(),
        Command::Check { kernels, instead: None } => check::run(&device.open()?, &kernels),
        Command::Check { instead: Some(Check::Stress(args)), .. } => model::stress::run(&device.open()?, &args),
        Command::Check { instead: Some(Check::Model(args)), .. } => {
            model::check::run(&device.open()?, device.threads, &args)
        }
    }
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "flashweld", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// Ends the command with one line. A message can quote a file, whose control characters must not reach a terminal.
fn exit_with(error: &anyhow::Error) -> ! {
    if is_closed_pipe(error) {
        process::exit(0);
    }
    eprintln!("error: {}", format!("{error:#}").replace(char::is_control, " "));
    process::exit(1)
}

/// Whether whoever read our output has stopped, as `head` does.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>()).any(|io| io.kind() == io::ErrorKind::BrokenPipe)
}
