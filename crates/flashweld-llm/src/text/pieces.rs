//! SentencePiece's BPE: of all neighbours that make a piece, the two with the best score are joined, and the leftmost
//! among equals. It needs only the pieces, where a list of merges would take most of a second to find and index.

use std::{collections::BinaryHeap, num::NonZeroU32};

/// The text that is merged at a time, so that the queue stays short.
const WINDOW_BYTES: usize = 128;

/// A piece's score, as an integer in the same order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Score(NonZeroU32);

impl From<f32> for Score {
    fn from(score: f32) -> Self {
        const ZERO: u32 = 1 << 31;
        let size = score.abs().to_bits();
        Self(NonZeroU32::new(if score < 0.0 { ZERO - size } else { ZERO + size }).expect("a size has no sign bit"))
    }
}

#[derive(Clone, Copy, Default)]
struct Piece {
    /// Where the piece before it starts.
    before: usize,
    end: usize,
    /// The score of what it makes with the next piece.
    with_next: Option<Score>,
}

/// Cuts texts into pieces. `score_of` knows the pieces that joining may make.
pub(super) struct Merger<F> {
    score_of: F,
    /// By the offset of their first bytes.
    pieces: Vec<Piece>,
    /// The [`priority`] of each piece that has been offered with its next one. Some have changed since.
    queue: BinaryHeap<u64>,
}

impl<F: Fn(&str) -> Option<Score>> Merger<F> {
    pub fn new(score_of: F) -> Self {
        Self { score_of, pieces: Vec::new(), queue: BinaryHeap::new() }
    }

    /// The offsets at which the pieces of `text` start, and then its length, which is below 4 GiB.
    ///
    /// Pieces are those of the whole text exactly if each two neighbours stay apart when they are merged alone. So a
    /// window is merged together with some earlier pieces, and with more of them until the first comes out unchanged.
    pub fn cut(&mut self, text: &str) -> Vec<usize> {
        let (mut cuts, mut done) = (vec![0], 0);
        while done < text.len() {
            done = text.ceil_char_boundary(done + WINDOW_BYTES);
            let mut again = 1;
            let first = loop {
                let first = cuts.len().saturating_sub(1 + again);
                self.merge(&text[cuts[first]..done]);
                if first == 0 || cuts[first] + self.pieces[0].end == cuts[first + 1] {
                    break first;
                }
                again *= 2;
            };
            let start = cuts[first];
            cuts.truncate(first + 1);
            cuts.extend(self.ends().map(|end| start + end));
        }
        cuts
    }

    fn ends(&self) -> impl Iterator<Item = usize> {
        std::iter::successors(self.pieces.first(), |piece| self.pieces.get(piece.end)).map(|piece| piece.end)
    }

    fn merge(&mut self, text: &str) {
        self.pieces.resize(text.len(), Piece::default());
        let mut before = 0;
        for (start, character) in text.char_indices() {
            self.pieces[start] = Piece { before, end: start + character.len_utf8(), with_next: None };
            if start > 0 {
                self.offer(text, before);
            }
            before = start;
        }
        while let Some(best) = self.queue.pop() {
            let start = !(best as u32) as usize;
            let Piece { before, end: middle, with_next } = self.pieces[start];
            if with_next.map(|score| priority(score, start)) != Some(best) {
                continue;
            }
            let end = self.pieces[middle].end;
            (self.pieces[start], self.pieces[middle]) = (Piece { before, end, with_next: None }, Piece::default());
            if start > 0 {
                self.offer(text, before);
            }
            if end < text.len() {
                self.pieces[end].before = start;
                self.offer(text, start);
            }
        }
    }

    /// Queues the piece at `start` with the next one, if they make a piece.
    fn offer(&mut self, text: &str, start: usize) {
        let score = (self.score_of)(&text[start..self.pieces[self.pieces[start].end].end]);
        self.pieces[start].with_next = score;
        if let Some(score) = score {
            self.queue.push(priority(score, start));
        }
    }
}

/// Greater for a better score, and then for an earlier start.
fn priority(score: Score, start: usize) -> u64 {
    u64::from(score.0.get()) << 32 | u64::from(!(start as u32))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

    use super::*;

    fn cut_by_the_rule(text: &str, scores: &HashMap<String, f32>) -> Vec<usize> {
        let mut cuts = Vec::from_iter(text.char_indices().map(|(at, _)| at).chain([text.len()]));
        loop {
            let pairs = cuts.windows(3).zip(1..).filter_map(|(at, cut)| Some((cut, scores.get(&text[at[0]..at[2]])?)));
            match pairs.reduce(|best, next| if next.1 > best.1 { next } else { best }) {
                Some((cut, _)) => cuts.remove(cut),
                None => return cuts,
            };
        }
    }

    fn assert_follows_the_rule(text: &str, scores: &HashMap<String, f32>) {
        let cuts = Merger::new(|piece: &str| scores.get(piece).map(|&score| score.into())).cut(text);
        assert_eq!(cuts, cut_by_the_rule(text, scores), "{text} with {scores:?}");
    }

    #[test]
    fn windows_give_the_pieces_of_the_whole_text() {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        for round in 0..200 {
            let (letters, length) = (&['a', '▁', 'é'][..1 + round % 3], random.random_range(0..250));
            let mut word = |len| String::from_iter((0..len).map(|_| letters[random.random_range(0..letters.len())]));
            let (text, pieces) = (word(length), Vec::from_iter((0..round / 2).map(|index| word(2 + index % 5))));
            let score = |piece| (piece, [-2.5, -1.0, -0.0, 0.0, 3.0, 4.0][random.random_range(0..6)]);
            assert_follows_the_rule(&text, &pieces.into_iter().map(score).collect());
        }
    }

    /// Each pair scores better than the one before it, so the last character decides every cut.
    #[test]
    fn a_window_can_change_all_the_pieces_before_it() {
        let letters = Vec::from_iter(('一'..).take(301));
        let scores =
            letters.windows(2).zip(0i16..).map(|(pair, score)| (String::from_iter(pair), score.into())).collect();
        for len in [300, 301] {
            assert_follows_the_rule(&String::from_iter(&letters[..len]), &scores);
        }
    }
}
