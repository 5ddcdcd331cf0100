//! How each family of byte-level BPE models cuts text into words, by the name that GGUF has for it.

use tokenizers::{
    RegexPattern, RegexSyntax, SplitDelimiterBehavior,
    pipeline::PreTokenizer,
    pre_tokenizers::{Digits, Sequence, Split, SplitPattern},
};

// The `tokenizers` crate knows these patterns by their spelling, and has a fast scanner for each.
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const FAMILIES: [Family; 8] = [
    Family::plain(&["gpt-2", "phi-2", "olmo", "mpt", "gigachat", "a.x-4.0", "mellum", "trillion"], GPT2),
    Family {
        lone_digits: true,
        ..Family::plain(&["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"], GPT2)
    },
    Family {
        whole_words: true,
        ..Family::plain(&["llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral", "midm-2.0"], LLAMA3)
    },
    Family::plain(&["smaug-bpe", "dbrx"], LLAMA3),
    Family::plain(&["qwen2", "deepseek-r1-qwen", "megrez", "kormo", "stablelm2"], QWEN2),
    Family::plain(&["qwen35"], QWEN35),
    Family { whole_words: true, ..Family::plain(&["tekken"], TEKKEN) },
    Family::plain(&["gpt-4o", "llama4", "kanana2"], GPT4O),
];

pub(super) struct Family {
    /// The first is the one that is written.
    names: &'static [&'static str],
    /// What a word is.
    pattern: &'static str,
    /// Whether each digit is cut out before that.
    lone_digits: bool,
    /// Whether a word that is in the vocabulary is one token, even if no merges lead to it. These are also the
    /// families whose sequences start with BOS when the file does not say.
    pub whole_words: bool,
}

impl Family {
    const fn plain(names: &'static [&'static str], pattern: &'static str) -> Self {
        Self { names, pattern, lone_digits: false, whole_words: false }
    }

    pub fn named(name: &str) -> Option<Self> {
        FAMILIES.into_iter().find(|family| family.names.contains(&name))
    }

    /// The family that cuts words so. Of two, it is the one that takes whole words likewise.
    pub fn with(pre_tokenizer: &PreTokenizer, whole_words: bool) -> Option<Self> {
        let stages = match pre_tokenizer {
            PreTokenizer::Sequence(sequence) => sequence.pre_tokenizers(),
            only => std::slice::from_ref(only),
        };
        let (PreTokenizer::Split(Split { pattern: SplitPattern::Regex(words), .. }), before) = stages.split_last()?
        else {
            return None;
        };
        let digits = [PreTokenizer::Digits(Digits::new(true))];
        let cuts_so = |family: &Self| family.pattern == words.pattern && *before == digits[..family.lone_digits.into()];
        FAMILIES.into_iter().filter(cuts_so).min_by_key(|family| family.whole_words != whole_words)
    }

    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    pub fn pre_tokenizer(&self) -> tokenizers::Result<PreTokenizer> {
        let pattern = SplitPattern::Regex(RegexPattern::new(self.pattern.to_owned(), RegexSyntax::Oniguruma));
        let words = PreTokenizer::Split(Split::native(pattern, SplitDelimiterBehavior::Isolated, false)?);
        let digits = PreTokenizer::Digits(Digits::new(true));
        Ok(if self.lone_digits { PreTokenizer::Sequence(Sequence::new(vec![digits, words])) } else { words })
    }
}
