//! `flashweld run`: streams a model's answer to a prompt, or holds a chat.

use std::{
    io::{IsTerminal, stdin},
    panic::resume_unwind,
    path::{Path, PathBuf},
    sync::mpsc,
    thread::{self, ScopedJoinHandle},
};

use anstream::eprintln;
use anyhow::{Result, anyhow, bail, ensure};
use clap::builder::NonEmptyStringValueParser;
use flashweld::{Device, DeviceKind};
use flashweld_llm::{
    Chat, Checkpoint, Error, Limits, Message, Model, Options, Prompt, TextModel, Tokenizer, decode_text, read_text,
    unify_line_ends,
};

use super::{
    answer::{Screen, report},
    chat::{Settings, converse},
    sampling::SamplingArgs,
    source::{Caching, Chunking, Loading, MODEL_HELP, locate},
};
use crate::{
    device, exit_with,
    progress::{Planning, byte_progress},
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// What to ask, or `-` to read it from stdin [default: a chat on a terminal, and otherwise stdin]
    prompt: Option<String>,
    /// Read the prompt from a file, or from stdin with `-`; any PROMPT and an empty line come before it
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The system message, which tells the model how to answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Chat even if there is a prompt, which comes first, or if stdin is no terminal
    #[arg(long)]
    chat: bool,
    /// End an answer before this text; repeat it to give more
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// The most tokens in an answer
    #[arg(short = 'n', long, default_value_t = Limits::default().tokens, value_name = "N")]
    max_tokens: usize,
    /// Skip the chat template; control tokens that the prompt spells are then real ones
    #[arg(long, conflicts_with_all = ["system", "chat"])]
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

/// What the arguments ask for.
struct Job<'a> {
    args: &'a Args,
    question: Option<String>,
    is_chat: bool,
    options: Options,
    context: usize,
}

pub fn run(device: &device::Options, args: &Args) -> Result<()> {
    let (chunk_tokens, sampling) = (args.chunking.chunk_tokens, args.sampling.sampling()?);
    let options =
        Options { context: args.context, chunk_tokens, kv: args.caching.format(), sampling, ..Options::default() };
    let path = locate(&args.model)?;
    let checkpoint = Checkpoint::open(&path)?;
    let (context, trained) = (options.validate(checkpoint.config())?, checkpoint.config().context);
    if context > trained {
        eprintln!("note: the model was trained on at most {trained} tokens, and degrades after that");
    }
    let question = args.read_question()?;
    let job = Job { args, is_chat: args.chat || question.is_none(), question, options, context };

    let (device, model) = job.load(device, &path, &checkpoint)?;
    let (mut generator, limits) =
        (model.generator(&options)?, Limits { tokens: args.max_tokens, stops: args.stop.clone() });
    if job.is_chat {
        let chat = Chat::new(generator, args.system.as_deref());
        return converse(chat, job.question, &Settings { device: &device, limits: &limits, sampling, context });
    }
    let (messages, mut screen) = (job.messages(), Screen::new(&device));
    let prompt = job.prompt(&model.tokenizer, &messages)?;
    if matches!(prompt, Prompt::Text(_)) {
        eprintln!("note: the model has no chat template, so it continues the prompt as plain text");
    }
    let answer = generator.generate(prompt, &limits, |event| screen.show(event))?;
    screen.finish()?;
    report(&answer, context, &sampling);
    Ok(())
}

impl Args {
    /// The prompt, unless a chat is to start without one.
    fn read_question(&self) -> Result<Option<String>> {
        let read = |path: &Path| -> Result<String> {
            let text = match path == Path::new("-") {
                true => decode_text(stdin(), Path::new("stdin")).map(unify_line_ends)?,
                false => read_text(path)?,
            };
            // An editor or `echo` adds the last line end. Only a template that is written by hand needs it.
            Ok(if self.raw { text } else { text.trim_end_matches('\n').to_owned() })
        };
        let parts = match (self.prompt.as_deref(), self.file.as_deref()) {
            (None, None) if self.chat || stdin().is_terminal() && !self.raw => return Ok(None),
            (None | Some("-"), None) => vec![read(Path::new("-"))?],
            (Some("-"), Some(_)) => bail!("give either `-` or --file, not both"),
            (Some(typed), None) => {
                // To read it unasked would hang a script whose stdin never ends, or eat the lines of a `while read`.
                if !self.chat && is_stdin_fed() {
                    eprintln!("note: stdin is not read; `-f -` adds it to the prompt");
                }
                vec![typed.to_owned()]
            }
            (typed, Some(file)) => typed.map(str::to_owned).into_iter().chain([read(file)?]).collect(),
        };
        // A raw prompt is continued as it is, even if it is all spaces.
        let is_empty = |part: &String| if self.raw { part.is_empty() } else { part.trim().is_empty() };
        if let Some(file) = self.file.as_ref().filter(|_| parts.last().is_some_and(is_empty)) {
            bail!("the prompt is empty in {}", file.display());
        }
        ensure!(!parts.iter().any(is_empty), "the prompt is empty: give one, or run in a terminal to chat");
        Ok(Some(parts.join("\n\n")))
    }
}

/// Whether stdin is a pipe, or a file with something in it.
#[cfg(unix)]
fn is_stdin_fed() -> bool {
    use std::os::unix::fs::FileTypeExt;
    std::fs::metadata("/dev/stdin").is_ok_and(|stdin| stdin.file_type().is_fifo() || stdin.is_file() && stdin.len() > 0)
}

#[cfg(not(unix))]
fn is_stdin_fed() -> bool {
    !stdin().is_terminal()
}

impl Job<'_> {
    /// Opens the device and loads the weights while another thread builds the tokenizer, tries the prompt and
    /// compiles its kernels. If that fails, the command ends without waiting for the weights.
    fn load(&self, device: &device::Options, path: &Path, checkpoint: &Checkpoint) -> Result<(Device, TextModel)> {
        let quantization = self.args.loading.quantize;
        thread::scope(|scope| {
            let (sender, opened) = mpsc::channel::<Device>();
            let worker = scope.spawn(move || -> Result<Tokenizer> {
                let (tokenizer, tokens) = self.open_tokenizer(path)?;
                if let Some(gpu) = opened.recv().ok().filter(|device| device.info().kind != DeviceKind::Cpu) {
                    let _planning = Planning::on(&gpu);
                    Model::compile_for(&gpu, checkpoint, quantization, &self.options, tokens)?;
                }
                Ok(tokenizer)
            });
            let device = device.open()?;
            // A worker that has already failed is joined below.
            _ = sender.send(device.clone());
            let (mut worker, mut built, mut bar) = (Some(worker), None, Some(byte_progress()));
            let model = Model::load(&device, checkpoint, quantization, &mut |progress| {
                bar.iter_mut().for_each(|show| show(progress));
                match worker.take_if(|worker| worker.is_finished()).map(join) {
                    Some(Err(error)) => {
                        bar = None;
                        exit_with(&error)
                    }
                    outcome => built = built.take().or(outcome),
                }
            })?;
            let tokenizer = built.or_else(|| worker.map(join)).expect("the worker is joined once")?;
            Ok((device, TextModel { model, tokenizer }))
        })
    }

    /// The tokenizer, and the length of the first prompt.
    fn open_tokenizer(&self, path: &Path) -> Result<(Tokenizer, usize)> {
        let tokenizer = Tokenizer::open(path)?;
        let tokens = tokenizer.encode(self.prompt(&tokenizer, &self.messages())?).map_err(|error| match error {
            Error::Template(_) if self.args.system.is_some() => anyhow!("{error}; try without --system, or with --raw"),
            Error::Template(_) => anyhow!("{error}; --raw runs a prompt without it"),
            other => other.into(),
        })?;
        let (needed, context) = (tokens.len(), self.context);
        ensure!(
            needed <= context,
            "the prompt's {needed} tokens do not fit in a context of {context}: shorten it, or raise --context"
        );
        Ok((tokenizer, needed))
    }

    /// The first turn. Before a chat's first message it has an empty one, with which to try the template.
    fn messages(&self) -> Vec<Message<'_>> {
        let system = self.args.system.as_deref().map(|content| Message { role: "system", content });
        system.into_iter().chain([Message { role: "user", content: self.question() }]).collect()
    }

    fn question(&self) -> &str {
        self.question.as_deref().unwrap_or_default()
    }

    fn prompt<'a>(&'a self, tokenizer: &Tokenizer, messages: &'a [Message<'a>]) -> Result<Prompt<'a>> {
        if self.args.raw {
            return Ok(Prompt::Raw(self.question()));
        } else if tokenizer.chat_template().is_some() {
            return Ok(Prompt::Chat(messages));
        }
        ensure!(
            !self.is_chat && self.args.system.is_none(),
            "a chat and --system need a chat template, and this model has none: give it only a prompt to continue"
        );
        Ok(Prompt::Text(self.question()))
    }
}

fn join<T>(worker: ScopedJoinHandle<'_, T>) -> T {
    worker.join().unwrap_or_else(|panic| resume_unwind(panic))
}
