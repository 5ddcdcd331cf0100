//! `flashweld run`: streams a model's answer to a prompt.

use std::{
    io::{Write, stdout},
    ops::ControlFlow,
    path::PathBuf,
    time::{Duration, Instant},
};

use anstream::eprintln;
use anyhow::{Result, ensure};
use flashweld::Device;
use flashweld_llm::{Checkpoint, Error, Message, Options, Session, Stop, Tokenizer};

use super::{
    sampling::SamplingArgs,
    source::{Caching, Chunking, Loading, locate},
};

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a safetensors folder or a Hugging Face id
    model: PathBuf,
    /// What to ask
    prompt: String,
    /// The most tokens to generate
    #[arg(short = 'n', long, default_value_t = 512, value_name = "N")]
    max_tokens: usize,
    /// Skip the chat template; control tokens that the prompt spells are then real ones
    #[arg(long)]
    raw: bool,
    /// The most tokens of prompt and answer together [default: the model's]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    #[command(flatten)]
    chunking: Chunking,
    #[command(flatten)]
    caching: Caching,
    #[command(flatten)]
    loading: Loading,
    #[command(flatten)]
    sampling: SamplingArgs,
}

pub fn run(device: &Device, args: &Args) -> Result<()> {
    let (chunk_tokens, sampling) = (args.chunking.chunk_tokens, args.sampling.sampling()?);
    let options =
        Options { context: args.context, chunk_tokens, kv: args.caching.format(), sampling, ..Options::default() };
    let path = locate(&args.model)?;
    let (checkpoint, tokenizer) = (Checkpoint::open(&path)?, Tokenizer::open(&path)?);
    let (context, trained) = (options.validate(checkpoint.config())?, checkpoint.config().context);
    if context > trained {
        eprintln!("note: the model was trained on at most {trained} tokens, and degrades after that");
    }
    let prompt = encode(args, &tokenizer)?;
    ensure!(prompt.len() <= context, Error::ContextFull { needed: prompt.len(), context });

    let model = args.loading.load(device, &checkpoint)?;
    let mut session = Session::new(&model, &options)?;
    session.prepare(&prompt)?;

    let (mut text, mut output, mut outcome) = (tokenizer.stream(&prompt), stdout().lock(), Ok(()));
    let mut print = |id| -> Result<()> {
        output.write_all(text.push(id)?.as_bytes())?;
        Ok(output.flush()?)
    };
    let (start, mut first_token, mut drawn) = (Instant::now(), None, 0);
    let stops = session.generate(&[&prompt], args.max_tokens, |_, id| {
        first_token.get_or_insert_with(|| start.elapsed());
        drawn += 1;
        if tokenizer.is_end(id) {
            return ControlFlow::Break(());
        }
        outcome = print(id);
        if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    let total = start.elapsed();
    outcome?;
    writeln!(output)?;

    match stops[0] {
        Stop::Asked => {}
        Stop::Limit => eprintln!("note: stopped after {drawn} tokens; -n allows more"),
        Stop::ContextFull => eprintln!("note: stopped because the context of {context} tokens is full; see --context"),
    }
    if let Some(first_token) = first_token {
        let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64();
        let mut line = format!("prompt: {} tokens at {:.1}/s", prompt.len(), rate(prompt.len(), first_token));
        // The first token's time is the prompt's, so an answer of one token has no rate.
        if drawn > 1 {
            line += &format!("; answer: {drawn} tokens at {:.1}/s", rate(drawn - 1, total - first_token));
        }
        if options.sampling.temperature > 0.0 {
            line += &format!("; seed: {}", options.sampling.seed);
        }
        eprintln!("{line}");
    }
    Ok(())
}

fn encode(args: &Args, tokenizer: &Tokenizer) -> flashweld_llm::Result<Vec<u32>> {
    if args.raw {
        tokenizer.encode_raw(&args.prompt)
    } else if tokenizer.chat_template().is_some() {
        tokenizer.encode_chat(&[Message { role: "user", content: &args.prompt }])
    } else {
        eprintln!("note: the model has no chat template, so it continues the prompt as plain text");
        tokenizer.encode_text(&args.prompt)
    }
}
