//! `flashweld tokenize`: the tokens of stdin.

use std::{
    io::{self, BufWriter, Write, stdin, stdout},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use flashweld_llm::{Tokenizer, decode_text};

use super::source::{MODEL_HELP, locate};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// Print only the ids, on one line
    #[arg(long)]
    ids: bool,
    /// Add no BOS, and take the spellings of control tokens as text
    #[arg(long)]
    no_special: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let tokenizer = Tokenizer::open(&locate(&args.model)?)?;
    let text = decode_text(stdin(), Path::new("stdin"))?;
    let ids = if args.no_special { tokenizer.encode_fragment(&text) } else { tokenizer.encode_raw(&text) }?;
    let mut output = BufWriter::new(stdout().lock());
    let written = if args.ids { write_ids(&mut output, &ids) } else { write_pieces(&mut output, &tokenizer, &ids) };
    written.and_then(|()| output.flush()).context("cannot write the tokens")
}

fn write_ids(output: &mut impl Write, ids: &[u32]) -> io::Result<()> {
    for (index, id) in ids.iter().enumerate() {
        write!(output, "{}{id}", if index == 0 { "" } else { " " })?;
    }
    writeln!(output)
}

/// A line for each token. Bytes that are no whole character are shown in hexadecimal.
fn write_pieces(output: &mut impl Write, tokenizer: &Tokenizer, ids: &[u32]) -> io::Result<()> {
    for &id in ids {
        write!(output, "{id:>6} \"")?;
        for chunk in tokenizer.token_bytes(id).utf8_chunks() {
            write!(output, "{}{}", chunk.valid().escape_debug(), chunk.invalid().escape_ascii())?;
        }
        writeln!(output, "\"")?;
    }
    Ok(())
}
