//! Keeps what a user types from becoming a control token.
//!
//! The tokenizer finds control tokens before it normalizes. So a break is put into each spelling that must stay text,
//! and the first normalizer takes it out again. The text then gets the ids that it would without control tokens.

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use crate::{Error, Result};

/// A noncharacter, which Unicode keeps for such use.
const MARK: &str = "\u{FDD0}";
const BREAK: &str = "\u{FDD0}0";
const ESCAPED_MARK: &str = "\u{FDD0}1";
/// The replacements, in order, with which every tokenizer's normalizer starts.
pub(super) const UNESCAPES: [(&str, &str); 2] = [(BREAK, ""), (ESCAPED_MARK, MARK)];

/// Control tokens that end a text or a turn, whether or not the model's metadata lists them.
pub(super) const END_TOKENS: [&str; 10] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<｜end▁of▁sentence｜>",
    "<end_of_turn>",
    "<eos>",
    "</s>",
];

/// Gemma's and Mistral's marks around a turn.
const TURN_MARKS: [&str; 4] = ["<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]"];

/// Whether a token frames turns, although its file may not call it special. `<|>` is an operator in code.
pub(super) fn looks_like_control(token: &str) -> bool {
    let between = |open, close| token.starts_with(open) && token.ends_with(close);
    (between("<|", "|>") || between("<｜", "｜>")) && token.contains(char::is_alphanumeric)
        || TURN_MARKS.contains(&token)
}

/// The spellings of a model's control tokens.
pub(super) struct Controls(AhoCorasick);

impl Controls {
    pub fn new<'a>(spellings: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let spellings = spellings.into_iter().filter(|spelling| !spelling.is_empty());
        let finder = AhoCorasick::builder().kind(Some(AhoCorasickKind::NoncontiguousNFA)).build(spellings);
        finder.map(Self).map_err(|error| Error::Text(format!("the model's control tokens are unusable: {error}")))
    }

    /// Escapes text so that none of it is a control token.
    pub fn disarm(&self, text: &str) -> String {
        let text = escape(text);
        let mut cuts: Vec<_> =
            self.0.find_overlapping_iter(&text).map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
        cuts.sort_unstable();
        let bounds = || [0].into_iter().chain(cuts.iter().copied()).chain([text.len()]);
        bounds().zip(bounds().skip(1)).map(|(start, end)| &text[start..end]).collect::<Vec<_>>().join(BREAK)
    }

    /// Takes out the space between a control token and text, for a tokenizer that puts one there itself.
    pub fn drop_following_spaces(&self, text: &str) -> String {
        let (mut kept, mut start) = (String::with_capacity(text.len()), 0);
        let mut controls = self.0.find_iter(text).peekable();
        while let Some(control) = controls.next() {
            let between = &text[control.end()..controls.peek().map_or(text.len(), |next| next.start())];
            if between.len() > 1 && between.starts_with(' ') {
                kept += &text[start..control.end()];
                start = control.end() + 1;
            }
        }
        kept + &text[start..]
    }
}

/// Escapes text, and leaves its control tokens as they are.
pub(super) fn escape(text: &str) -> String {
    text.replace(MARK, ESCAPED_MARK)
}
