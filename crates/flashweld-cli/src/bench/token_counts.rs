//! Lists of token counts on the command line.

use std::str::FromStr;

/// The activations and outputs of a large layer take a gigabyte at this many tokens.
const MAX_TOKENS: usize = 8192;

/// Counts and ranges such as `1-64,100`, in rising order and each once.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenCounts(pub Vec<usize>);

impl FromStr for TokenCounts {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = |text: &str| {
            let count = text.parse().ok().filter(|count| (1..=MAX_TOKENS).contains(count));
            count.ok_or_else(|| format!("{text} is not in 1..={MAX_TOKENS}"))
        };
        let mut counts = Vec::new();
        for item in text.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let range = count(first)?..=count(last)?;
            if range.is_empty() {
                return Err(format!("the range {item} runs backwards"));
            }
            counts.extend(range);
        }
        counts.sort_unstable();
        counts.dedup();
        Ok(Self(counts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_expanded_and_sorted() {
        assert_eq!("100,2-4,3".parse(), Ok(TokenCounts(vec![2, 3, 4, 100])));
        for text in ["", "0", "4-2", "1-", "1,x", "1-9000"] {
            assert!(text.parse::<TokenCounts>().is_err(), "{text}");
        }
    }
}
