//! `flashweld perplexity`: how well a model predicts a text.

use std::{
    io::{Write, stdout},
    num::NonZeroUsize,
    path::PathBuf,
};

use anstream::eprintln;
use anyhow::{Result, ensure};
use flashweld::Device;
use flashweld_llm::{Checkpoint, Options, Perplexity, Tokenizer, perplexity, read_text};
use serde_json::json;

use super::source::{Caching, Loading, MODEL_HELP, locate};
use crate::progress::{Planning, progress_bar};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// The text
    file: PathBuf,
    /// The tokens in a chunk, of which the second half is scored
    #[arg(long, default_value = "512", value_name = "N")]
    context: NonZeroUsize,
    /// The chunks to score [default: all]
    #[arg(long, value_name = "N")]
    chunks: Option<NonZeroUsize>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    caching: Caching,
    #[command(flatten)]
    loading: Loading,
}

pub fn run(device: &Device, args: &Args) -> Result<()> {
    let text = read_text(&args.file)?;
    let path = locate(&args.model)?;
    let (checkpoint, tokenizer) = (Checkpoint::open(&path)?, Tokenizer::open(&path)?);
    Options { kv: args.caching.format(), ..Options::default() }.validate(checkpoint.config())?;
    let (tokens, context) = (tokenizer.encode_text(&text)?, args.context.get());

    let whole = tokens.len() / context;
    ensure!(
        whole > 0,
        "{} has {} tokens, and a chunk needs {context}: lower --context",
        args.file.display(),
        tokens.len()
    );
    let chunks = args.chunks.map_or(whole, NonZeroUsize::get);
    if chunks > whole {
        eprintln!("note: the text has only {whole} chunks of {context} tokens");
    }
    let chunks = chunks.min(whole);

    let model = args.loading.load(device, &checkpoint)?;
    let bar = progress_bar("chunk {pos} of {len}");
    bar.set_length(chunks as u64);
    let mut planning = Some(Planning::on(device));
    let report = move |so_far: Perplexity| {
        planning.take();
        bar.set_message(format!("{:.4}", so_far.value));
        bar.inc(1);
    };
    let Perplexity { value, tokens, against_f16 } =
        perplexity(&model, &tokens[..chunks * context], context, tokenizer.bos(), args.caching.kv, report)?;
    let kv = args.caching.format();
    let compared = against_f16.map(|agreement| (agreement.mean_kl(), agreement.same_top() as f64 / tokens as f64));

    if args.json {
        let device = device.to_string();
        let mut line =
            json!({ "perplexity": value, "chunks": chunks, "context": context, "tokens": tokens, "device": device });
        if let Some((kl, same_top)) = compared {
            (line["kv"], line["kl"], line["same_top"]) = (json!(kv.to_string()), json!(kl), json!(same_top));
        }
        writeln!(stdout(), "{line}")?;
    } else {
        writeln!(stdout(), "perplexity {value:.4} ({tokens} tokens scored in {chunks} chunks of {context})")?;
        if let Some((kl, same_top)) = compared {
            writeln!(stdout(), "{kv} against f16: KL {kl:.2e}, same top token in {:.1}%", 100.0 * same_top)?;
        }
    }
    Ok(())
}
