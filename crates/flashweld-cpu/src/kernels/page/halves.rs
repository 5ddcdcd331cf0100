//! The two products of attention over 16-bit rows.
//!
//! A lane is a dimension. Keys are scored a few at a time, and 16 keys' lanes are summed in one tree. Values are
//! weighted a few vectors of columns at a time.

use flashweld_core::op::PAGE_TOKENS;

use super::{MAX_SPAN, Page, Part, Scores, Vector, add_to_state, span, state_len};
use crate::{
    kernels::attention::Stored,
    memory::LINE,
    simd::{LANES, Reduction, Simd, prefetch},
};

/// A head's dimension is a multiple of this.
const HALF_VECTOR: usize = LANES / 2;

/// A part that has been checked to hold the rows before `end`, and those that round them up to a whole span.
#[derive(Clone, Copy)]
pub(super) struct Halves<'a, S, T> {
    simd: S,
    elements: &'a [T],
    ahead: *const T,
    start: usize,
    end: usize,
    dim: usize,
}

impl<'a, S: Simd, T: Stored> Halves<'a, S, T> {
    #[inline(always)]
    pub fn new(simd: S, page: &Page<'_>, part: Part<'a>) -> Self {
        let (elements, dim, end) = (bytemuck::cast_slice(part.bytes), page.dim, page.slots.end.min(PAGE_TOKENS));
        assert!(elements.len() >= end.next_multiple_of(MAX_SPAN) * dim && dim.is_multiple_of(HALF_VECTOR));
        Self { simd, elements, ahead: part.ahead.cast(), start: page.slots.start, end, dim }
    }

    /// The dot product of each query with each key that it sees.
    #[inline(never)]
    pub fn score<const ROWS: usize>(self, queries: [&[f32]; ROWS], scores: &mut [Scores; ROWS]) {
        let Self { simd, dim, .. } = self;
        assert!(queries.iter().all(|query| query.len() == dim));
        simd.vectorize(
            #[inline(always)]
            move || {
                let (span, mut trees) = (const { span::<S>(ROWS) }, [[simd.splat(0.0); LANES]; ROWS]);
                for block in self.start / LANES..self.end.div_ceil(LANES) {
                    for leaf in (0..LANES.min(self.end - block * LANES).div_ceil(span)).map(|index| index * span) {
                        let slot = block * LANES + leaf;
                        let mut sums = [[simd.splat(0.0); MAX_SPAN]; ROWS];
                        for at in (0..dim / LANES).map(|vector| vector * LANES) {
                            self.fetch_vectors(slot * dim + at * span, span);
                            self.multiply_keys::<ROWS, LANES>(queries, slot, at, &mut sums);
                        }
                        if !dim.is_multiple_of(LANES) {
                            self.multiply_keys::<ROWS, HALF_VECTOR>(queries, slot, dim - HALF_VECTOR, &mut sums);
                        }
                        for row in 0..ROWS {
                            trees[row][leaf..leaf + span].copy_from_slice(&sums[row][..span]);
                        }
                    }
                    for row in 0..ROWS {
                        scores[row][block] = simd.lanes(simd.reduce_each(Reduction::Sum, trees[row]));
                    }
                }
            },
        );
    }

    /// Shrinks each row's state, and adds its weighted values.
    #[inline(never)]
    pub fn accumulate<const ROWS: usize>(self, weights: &[Scores; ROWS], decays: [f32; ROWS], states: &mut [Vector]) {
        self.simd.vectorize(
            #[inline(always)]
            move || {
                let (span, mut at) = (const { span::<S>(ROWS) }, 0);
                while self.dim - at >= span * LANES {
                    self.accumulate_columns::<ROWS, LANES>(at, span, weights, decays, states);
                    at += span * LANES;
                }
                while self.dim - at >= LANES {
                    self.accumulate_columns::<ROWS, LANES>(at, 1, weights, decays, states);
                    at += LANES;
                }
                if at < self.dim {
                    self.accumulate_columns::<ROWS, HALF_VECTOR>(at, 1, weights, decays, states);
                }
            },
        );
    }

    #[inline(always)]
    fn multiply_keys<const ROWS: usize, const WIDTH: usize>(
        self,
        queries: [&[f32]; ROWS],
        slot: usize,
        at: usize,
        sums: &mut [[S::Floats; MAX_SPAN]; ROWS],
    ) {
        let simd = self.simd;
        for offset in 0..const { span::<S>(ROWS) } {
            let key = self.load::<WIDTH>(slot + offset, at);
            for row in 0..ROWS {
                // SAFETY: `score` checked that each query has `dim` elements, and stays within them.
                let query = simd.load(&unsafe { lanes::<_, WIDTH>(queries[row], at) });
                sums[row][offset] = simd.mul_add(key, query, sums[row][offset]);
            }
        }
    }

    /// [`Halves::accumulate`] for `vectors` vectors from column `at` on.
    #[inline(always)]
    fn accumulate_columns<const ROWS: usize, const WIDTH: usize>(
        self,
        at: usize,
        vectors: usize,
        weights: &[Scores; ROWS],
        decays: [f32; ROWS],
        states: &mut [Vector],
    ) {
        let simd = self.simd;
        let mut sums = [[simd.splat(0.0); MAX_SPAN]; ROWS];
        for slot in self.start..self.end.min(PAGE_TOKENS) {
            self.fetch_vectors(at * PAGE_TOKENS + slot * vectors * WIDTH, vectors);
            for vector in 0..vectors {
                let value = self.load::<WIDTH>(slot, at + vector * WIDTH);
                for row in 0..ROWS {
                    let weight = simd.splat(weights[row].as_flattened()[slot]);
                    sums[row][vector] = simd.mul_add(value, weight, sums[row][vector]);
                }
            }
        }
        for row in 0..ROWS {
            add_to_state(
                simd,
                &mut states[row * state_len(self.dim) + at / LANES..],
                decays[row],
                &sums[row][..vectors],
            );
        }
    }

    /// `WIDTH` elements of a slot from column `at` on. Callers stay within the checked rows and `dim`.
    #[inline(always)]
    fn load<const WIDTH: usize>(self, slot: usize, at: usize) -> S::Floats {
        // SAFETY: `new` checked that the part has these rows.
        T::widen(self.simd, unsafe { lanes::<_, WIDTH>(self.elements, slot * self.dim + at) })
    }

    #[inline(always)]
    fn fetch_vectors(self, start: usize, vectors: usize) {
        for line in 0..(vectors * size_of::<[T; LANES]>()).div_ceil(LINE) {
            prefetch(self.ahead.wrapping_add(start).wrapping_byte_add(line * LINE));
        }
    }
}

/// `WIDTH` elements from `start` on, and then zeros.
///
/// # Safety
/// They are all in `elements`.
#[inline(always)]
unsafe fn lanes<T: bytemuck::Pod, const WIDTH: usize>(elements: &[T], start: usize) -> [T; LANES] {
    let mut lanes = [T::zeroed(); LANES];
    // SAFETY: the caller vouches for the range.
    lanes[..WIDTH].copy_from_slice(unsafe { elements.get_unchecked(start..start + WIDTH) });
    lanes
}
