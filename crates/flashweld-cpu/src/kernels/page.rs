//! Takes one page of the cache into the online softmax of one to four query heads.
//!
//! A lane is a dimension. Keys are scored a few at a time, and 16 keys' lanes are summed in one tree. Then the values
//! are weighted a few vectors of columns at a time. Each half fetches what the other will read next.

use flashweld_core::op::PAGE_TOKENS;
use half::f16;

use super::with_count;
use crate::{
    memory::LINE,
    simd::{LANES, Reduction, Simd, prefetch},
};

/// The query heads that share one pass over a page.
pub(super) const PASS_HEADS: usize = 4;
/// A head's dimension is a multiple of this.
const HALF_VECTOR: usize = LANES / 2;
/// The most keys, or vectors of a value, that are in registers at once.
const MAX_SPAN: usize = 4;

pub(super) type Vector = [f32; LANES];
/// A score, and then a weight, for each slot of a page.
type Scores = [Vector; PAGE_TOKENS / LANES];

/// One KV head's part of a page.
#[derive(Clone, Copy)]
pub(super) struct Page<'a> {
    pub keys: &'a [f16],
    pub values: &'a [f16],
    /// The slots that the token sees.
    pub len: usize,
    pub dim: usize,
    /// The keys that will be read next, to prefetch.
    pub next_keys: *const f16,
}

/// The vectors of a head's state: its weighted sum of values, then one with its top score and its total weight.
pub(super) const fn state_len(dim: usize) -> usize {
    dim.div_ceil(LANES) + 1
}

/// Updates the state of each head in `queries`.
pub(super) fn attend<S: Simd>(simd: S, scale: f32, page: &Page<'_>, queries: &[f32], states: &mut [Vector]) {
    with_count!(queries.len() / page.dim, attend_heads::<S>(simd, scale, page, queries, states));
}

#[inline(never)]
fn attend_heads<S: Simd, const HEADS: usize>(
    simd: S,
    scale: f32,
    page: &Page<'_>,
    queries: &[f32],
    states: &mut [Vector],
) {
    let Page { keys, values, len, dim, .. } = *page;
    let shapes_agree = [keys.len(), values.len(), queries.len()] == [PAGE_TOKENS, PAGE_TOKENS, HEADS].map(|n| n * dim);
    assert!(shapes_agree && len <= PAGE_TOKENS && dim.is_multiple_of(HALF_VECTOR));
    let pass = Pass::<S, HEADS> { simd, page: *page, queries };
    simd.vectorize(
        #[inline(always)]
        move || {
            let mut scores = pass.score(scale);
            let mut decays = [simd.splat(0.0); HEADS];
            for head in 0..HEADS {
                decays[head] = weigh(simd, &mut scores[head], len, &mut states[(head + 1) * state_len(dim) - 1]);
            }
            let (span, mut at) = (Pass::<S, HEADS>::SPAN, 0);
            while dim - at >= span * LANES {
                pass.accumulate::<LANES>(at, span, &scores, &decays, states);
                at += span * LANES;
            }
            while dim - at >= LANES {
                pass.accumulate::<LANES>(at, 1, &scores, &decays, states);
                at += LANES;
            }
            if at < dim {
                pass.accumulate::<HALF_VECTOR>(at, 1, &scores, &decays, states);
            }
        },
    );
}

/// A page and queries whose lengths have been checked against `dim`.
struct Pass<'a, S, const HEADS: usize> {
    simd: S,
    page: Page<'a>,
    queries: &'a [f32],
}

impl<S: Simd, const HEADS: usize> Pass<'_, S, HEADS> {
    /// As many keys or vectors as leave half the registers free of sums.
    const SPAN: usize = match S::REGISTERS / 2 / HEADS {
        MAX_SPAN.. => MAX_SPAN,
        2.. => 2,
        _ => 1,
    };

    /// `WIDTH` elements of a row from column `at` on, and then zeros. Callers stay within the rows and `dim`.
    #[inline(always)]
    fn lanes<T: Copy + Default, const WIDTH: usize>(&self, rows: &[T], row: usize, at: usize) -> [T; LANES] {
        let (mut lanes, start) = ([T::default(); LANES], row * self.page.dim + at);
        // SAFETY: `attend_heads` checked that the keys, values and queries have all their rows.
        lanes[..WIDTH].copy_from_slice(unsafe { rows.get_unchecked(start..start + WIDTH) });
        lanes
    }

    #[inline(always)]
    fn score(&self, scale: f32) -> [Scores; HEADS] {
        let (simd, Page { values, len, dim, .. }) = (self.simd, self.page);
        let mut scores = [[[0.0; LANES]; PAGE_TOKENS / LANES]; HEADS];
        let mut trees = [[simd.splat(0.0); LANES]; HEADS];
        for block in 0..len.div_ceil(LANES) {
            for leaf in (0..LANES / Self::SPAN).map(|index| index * Self::SPAN) {
                let slot = block * LANES + leaf;
                let mut sums = [[simd.splat(0.0); MAX_SPAN]; HEADS];
                for at in (0..dim / LANES).map(|vector| vector * LANES) {
                    fetch_vectors(values.as_ptr().wrapping_add(slot * dim + at * Self::SPAN), Self::SPAN);
                    self.multiply_keys::<LANES>(slot, at, &mut sums);
                }
                if !dim.is_multiple_of(LANES) {
                    self.multiply_keys::<HALF_VECTOR>(slot, dim - HALF_VECTOR, &mut sums);
                }
                for head in 0..HEADS {
                    trees[head][leaf..leaf + Self::SPAN].copy_from_slice(&sums[head][..Self::SPAN]);
                }
            }
            for head in 0..HEADS {
                let dots = simd.reduce_each(Reduction::Sum, trees[head]);
                scores[head][block] = simd.lanes(simd.mul(dots, simd.splat(scale)));
            }
        }
        scores
    }

    #[inline(always)]
    fn multiply_keys<const WIDTH: usize>(&self, slot: usize, at: usize, sums: &mut [[S::Floats; MAX_SPAN]; HEADS]) {
        let simd = self.simd;
        for offset in 0..Self::SPAN {
            let key = simd.widen_f16(self.lanes::<_, WIDTH>(self.page.keys, slot + offset, at));
            for (head, sums) in sums.iter_mut().enumerate() {
                let query = simd.load(&self.lanes::<_, WIDTH>(self.queries, head, at));
                sums[offset] = simd.mul_add(key, query, sums[offset]);
            }
        }
    }

    /// Shrinks `vectors` vectors of each state from column `at` on, and adds the weighted values to them.
    #[inline(always)]
    fn accumulate<const WIDTH: usize>(
        &self,
        at: usize,
        vectors: usize,
        weights: &[Scores; HEADS],
        decays: &[S::Floats; HEADS],
        states: &mut [Vector],
    ) {
        let (simd, Page { values, len, dim, next_keys, .. }) = (self.simd, self.page);
        let mut sums = [[simd.splat(0.0); MAX_SPAN]; HEADS];
        for slot in 0..len.min(PAGE_TOKENS) {
            fetch_vectors(next_keys.wrapping_add(at * PAGE_TOKENS + slot * vectors * WIDTH), vectors);
            for vector in 0..vectors {
                let value = simd.widen_f16(self.lanes::<_, WIDTH>(values, slot, at + vector * WIDTH));
                for head in 0..HEADS {
                    let weight = simd.splat(weights[head].as_flattened()[slot]);
                    sums[head][vector] = simd.mul_add(value, weight, sums[head][vector]);
                }
            }
        }
        for head in 0..HEADS {
            let state = &mut states[head * state_len(dim) + at / LANES..][..vectors];
            for (state, &sum) in state.iter_mut().zip(&sums[head]) {
                *state = simd.lanes(simd.mul_add(simd.load(state), decays[head], sum));
            }
        }
    }
}

#[inline(always)]
fn fetch_vectors(start: *const f16, vectors: usize) {
    for line in 0..(vectors * size_of::<[f16; LANES]>()).div_ceil(LINE) {
        prefetch(start.wrapping_byte_add(line * LINE));
    }
}

/// Turns the first `len` scores into weights, updates the top score and total weight, and returns the factor by which
/// earlier weights shrink.
#[inline(always)]
fn weigh<S: Simd>(simd: S, scores: &mut Scores, len: usize, totals: &mut Vector) -> S::Floats {
    // Unused slots may hold anything.
    scores.as_flattened_mut()[len..].fill(f32::NEG_INFINITY);
    let mut tops = simd.splat(totals[0]);
    for scores in &*scores {
        tops = simd.max(simd.load(scores), tops);
    }
    let (top, mut sums) = (simd.largest(tops), simd.splat(0.0));
    for scores in scores {
        let weights = simd.exp(simd.sub(simd.load(scores), simd.splat(top)));
        (*scores, sums) = (simd.lanes(weights), simd.add(sums, weights));
    }
    let decay = simd.exp(simd.splat(totals[0] - top));
    (totals[0], totals[1]) = (top, totals[1] * simd.lanes(decay)[0] + simd.sum(sums));
    decay
}
