//! The conversation of `flashweld run`, a line of stdin a turn.

use std::{
    io::{BufRead, IsTerminal, stdin},
    ops::ControlFlow,
    path::Path,
    sync::atomic::Ordering,
};

use anstream::{eprint, eprintln};
use anyhow::{Context, Result};
use flashweld::{Device, Sampling};
use flashweld_llm::{Chat, Error, Limits, decode_text};
use signal_hook::consts::SIGINT;

use super::answer::{Screen, report};
use crate::signals::catch_once;

const HELP: &str = "Ctrl-C stops an answer, /clear forgets the chat, and Ctrl-D or /exit leaves. \
    A line that ends in \\ goes on in the next.";

pub struct Settings<'a> {
    pub device: &'a Device,
    pub limits: &'a Limits,
    pub sampling: Sampling,
    pub context: usize,
}

/// Answers `first`, and then each message that stdin has.
pub fn converse(mut chat: Chat<'_>, mut first: Option<String>, settings: &Settings<'_>) -> Result<()> {
    let (interrupted, is_live) = (catch_once(&[SIGINT])?, stdin().is_terminal());
    if is_live {
        eprintln!("{HELP}");
    }
    while let Some(question) =
        first.take().map_or_else(|| read_message(&mut stdin().lock(), is_live), |first| Ok(Some(first)))?
    {
        interrupted.store(false, Ordering::Relaxed);
        match question.trim() {
            "" => continue,
            "/exit" => break,
            "/clear" => {
                chat.clear();
                continue;
            }
            _ => {}
        }
        let mut screen = Screen::new(settings.device);
        let outcome = chat.say(&question, settings.limits, |event| {
            screen.show(event)?;
            if interrupted.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        interrupted.store(false, Ordering::Relaxed);
        match outcome {
            Err(Error::ContextFull { needed, context }) if is_live => eprintln!(
                "note: with this message the chat has {needed} tokens, and the context holds {context}: \
                /clear starts again, and --context allows more"
            ),
            outcome => {
                let answer = outcome?;
                screen.finish()?;
                report(&answer, settings.context, &settings.sampling);
            }
        }
    }
    Ok(())
}

/// The next message, unless stdin has ended.
fn read_message(input: &mut impl BufRead, is_live: bool) -> Result<Option<String>> {
    let mut message: Option<String> = None;
    loop {
        if is_live {
            eprint!("{}", if message.is_none() { "\n> " } else { ". " });
        }
        let mut bytes = Vec::new();
        if input.read_until(b'\n', &mut bytes).context("cannot read stdin")? == 0 {
            if is_live {
                eprintln!();
            }
            return Ok(message);
        }
        let line = match decode_text(&*bytes, Path::new("stdin")) {
            // Backspace takes only one byte of a character in a terminal that is not set to UTF-8.
            Err(Error::Malformed { .. }) if is_live => {
                eprintln!(
                    "note: that line is not UTF-8, so type it again; `stty iutf8` makes Backspace take whole characters"
                );
                continue;
            }
            decoded => decoded?,
        };
        let line = line.trim_end_matches(['\r', '\n']);
        match line.strip_suffix('\\') {
            Some(start) => message.get_or_insert_default().extend([start, "\n"]),
            None => return Ok(Some(message.unwrap_or_default() + line)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_garbled_line_can_be_typed_again_and_fails_a_script() {
        let typed: &[u8] = b"a\\\n\xC3b\nb\n";
        assert_eq!(read_message(&mut { typed }, true).unwrap().unwrap(), "a\nb");
        assert!(read_message(&mut { typed }, false).unwrap_err().to_string().contains("not UTF-8"));
    }
}
