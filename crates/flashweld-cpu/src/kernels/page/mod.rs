//! Takes one page of the cache into the online softmax of one to four *rows*: query heads that see the same slots.
//!
//! The keys make scores, these become weights, and the values are weighted. Each side is read in its own way, so any
//! two go together.

mod codes;
mod halves;

use std::ops::Range;

use flashweld_core::{kv::KvCode, op::PAGE_TOKENS, turbo::Codebook};
use half::{bf16, f16};

use self::{codes::Codes, halves::Halves};
use super::{attention::soft_cap, coded::Levels, with_count};
use crate::simd::{LANES, Simd};

/// The rows that share one pass over a page.
pub(super) const PASS_ROWS: usize = 4;
/// The most vectors of sums that a row has in registers at once.
const MAX_SPAN: usize = 4;

pub(super) type Vector = [f32; LANES];
/// A score, and then a weight, for each slot of a page.
type Scores = [Vector; PAGE_TOKENS / LANES];

/// How the elements of a side are stored.
pub(super) enum Coding {
    F16,
    BF16,
    Turbo(Levels),
}

impl Coding {
    pub fn new(code: KvCode) -> Self {
        let plain = if code == KvCode::BF16 { Self::BF16 } else { Self::F16 };
        Codebook::of(code).map_or(plain, |book| Self::Turbo(Levels::new(book)))
    }
}

/// One KV head's keys or values in a page.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub coding: &'a Coding,
    pub bytes: &'a [u8],
    /// An equally long part that will be read soon, to prefetch.
    pub ahead: *const u8,
}

/// One KV head's share of a page.
pub(super) struct Page<'a> {
    pub keys: Part<'a>,
    pub values: Part<'a>,
    /// The slots that the rows see. The others may hold anything.
    pub slots: Range<usize>,
    pub dim: usize,
}

/// What makes a score of a dot product.
#[derive(Clone, Copy)]
pub(super) struct Scoring {
    pub scale: f32,
    pub soft_cap: Option<f32>,
}

/// The vectors of a row's state: its weighted sum of values, then one with its top score and its total weight.
pub(super) const fn state_len(dim: usize) -> usize {
    dim.div_ceil(LANES) + 1
}

/// As many vectors of sums for each row as leave half the registers free.
const fn span<S: Simd>(rows: usize) -> usize {
    match S::REGISTERS / 2 / rows {
        MAX_SPAN.. => MAX_SPAN,
        2.. => 2,
        _ => 1,
    }
}

/// Updates the state of each row. With TurboQuant keys the queries are transformed ones, and with TurboQuant values
/// so are the sums.
pub(super) fn attend<S: Simd>(simd: S, scoring: Scoring, page: &Page<'_>, queries: &[&[f32]], states: &mut [Vector]) {
    with_count!(queries.len(), attend_rows::<S>(simd, scoring, page, queries, states));
}

#[inline(never)]
fn attend_rows<S: Simd, const ROWS: usize>(
    simd: S,
    scoring: Scoring,
    page: &Page<'_>,
    queries: &[&[f32]],
    states: &mut [Vector],
) {
    let (queries, mut scores) = (std::array::from_fn(|row| queries[row]), [Scores::default(); ROWS]);
    match page.keys.coding {
        Coding::F16 => Halves::<S, f16>::new(simd, page, page.keys).score(queries, &mut scores),
        Coding::BF16 => Halves::<S, bf16>::new(simd, page, page.keys).score(queries, &mut scores),
        Coding::Turbo(levels) => Codes { simd, levels, page, part: page.keys }.score(queries, &mut scores),
    }
    let mut decays = [0.0; ROWS];
    simd.vectorize(
        #[inline(always)]
        || {
            for row in 0..ROWS {
                let totals = &mut states[(row + 1) * state_len(page.dim) - 1];
                decays[row] = weigh(simd, scoring, &mut scores[row], &page.slots, totals);
            }
        },
    );
    match page.values.coding {
        Coding::F16 => Halves::<S, f16>::new(simd, page, page.values).accumulate(&scores, decays, states),
        Coding::BF16 => Halves::<S, bf16>::new(simd, page, page.values).accumulate(&scores, decays, states),
        Coding::Turbo(levels) => {
            Codes { simd, levels, page, part: page.values }.accumulate(&mut scores, decays, states)
        }
    }
}

/// Turns dot products into weights, updates the top score and total weight, and returns the factor by which earlier
/// weights shrink.
#[inline(always)]
fn weigh<S: Simd>(simd: S, scoring: Scoring, scores: &mut Scores, slots: &Range<usize>, totals: &mut Vector) -> f32 {
    for scores in &mut *scores {
        let mut scaled = simd.mul(simd.load(scores), simd.splat(scoring.scale));
        if let Some(cap) = scoring.soft_cap {
            scaled = soft_cap(simd, scaled, cap);
        }
        *scores = simd.lanes(scaled);
    }
    fill_unseen(scores, slots, f32::NEG_INFINITY);
    let mut tops = simd.splat(totals[0]);
    for scores in &*scores {
        tops = simd.max(simd.load(scores), tops);
    }
    let (top, mut sums) = (simd.largest(tops), simd.splat(0.0));
    for scores in scores {
        let weights = simd.exp(simd.sub(simd.load(scores), simd.splat(top)));
        (*scores, sums) = (simd.lanes(weights), simd.add(sums, weights));
    }
    let decay = simd.lanes(simd.exp(simd.splat(totals[0] - top)))[0];
    (totals[0], totals[1]) = (top, totals[1] * decay + simd.sum(sums));
    decay
}

#[inline(always)]
fn fill_unseen(scores: &mut Scores, slots: &Range<usize>, value: f32) {
    if slots.len() < PAGE_TOKENS {
        scores.as_flattened_mut()[..slots.start].fill(value);
        scores.as_flattened_mut()[slots.end..].fill(value);
    }
}

/// Shrinks the first vectors of `state`, and adds `sums` to them.
#[inline(always)]
fn add_to_state<S: Simd>(simd: S, state: &mut [Vector], decay: f32, sums: &[S::Floats]) {
    for (state, &sum) in state[..sums.len()].iter_mut().zip(sums) {
        *state = simd.lanes(simd.mul_add(simd.load(state), simd.splat(decay), sum));
    }
}
