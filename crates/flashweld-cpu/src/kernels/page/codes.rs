//! The two products of attention over TurboQuant codes, which [their layout](crate::kernels::coded) makes the same.
//!
//! Codes become floats in registers, and each serves all the rows. Scales multiply the scores and the weights, so they
//! cost nothing for each element.

use bytemuck::{cast, cast_slice, pod_read_unaligned};
use flashweld_core::kv::Side;
use half::f16;

use super::{MAX_SPAN, Page, Part, Scores, Vector, add_to_state, fill_unseen, span, state_len};
use crate::{
    kernels::coded::{Layout, Levels, levels, square_bytes},
    memory::LINE,
    simd::{LANES, Simd, prefetch, prefetch_range},
};

#[derive(Clone, Copy)]
pub(super) struct Codes<'a, S> {
    pub simd: S,
    pub levels: &'a Levels,
    pub page: &'a Page<'a>,
    pub part: Part<'a>,
}

impl<S: Simd> Codes<'_, S> {
    /// The dot product of each transformed query with each key.
    #[inline(never)]
    pub fn score<const ROWS: usize>(self, queries: [&[f32]; ROWS], scores: &mut [Scores; ROWS]) {
        let (simd, layout, queries) = (self.simd, self.layout(Side::Keys), queries.map(|query| query.as_chunks().0));
        self.multiply(0, MAX_SPAN, queries, scores);
        simd.vectorize(
            #[inline(always)]
            move || {
                let mut offsets = [simd.splat(0.0); ROWS];
                for (vector, &mean) in cast_slice(&self.part.bytes[layout.mean()]).iter().enumerate() {
                    for row in 0..ROWS {
                        offsets[row] =
                            simd.mul_add(simd.widen_f16(mean), simd.load(&queries[row][vector]), offsets[row]);
                    }
                }
                let steps = self.steps(layout);
                for row in 0..ROWS {
                    let offset = simd.splat(simd.sum(offsets[row]));
                    for (scores, step) in scores[row].iter_mut().zip(steps) {
                        *scores = simd.lanes(simd.mul_add(simd.load(scores), step, offset));
                    }
                }
            },
        );
    }

    /// Shrinks each row's state, and adds its weighted values, which stay transformed.
    #[inline(never)]
    pub fn accumulate<const ROWS: usize>(
        self,
        weights: &mut [Scores; ROWS],
        decays: [f32; ROWS],
        states: &mut [Vector],
    ) {
        let (simd, dim) = (self.simd, self.page.dim);
        simd.vectorize(
            #[inline(always)]
            move || {
                let steps = self.steps(self.layout(Side::Values));
                for weights in &mut *weights {
                    for (weights, step) in weights.iter_mut().zip(steps) {
                        *weights = simd.lanes(simd.mul(simd.load(weights), step));
                    }
                    fill_unseen(weights, &self.page.slots, 0.0);
                }
                let mut sums = [Scores::default(); ROWS];
                for first in (0..dim / LANES).step_by(MAX_SPAN) {
                    let columns = MAX_SPAN.min(dim / LANES - first);
                    self.multiply(first, columns, weights.each_ref().map(|weights| &weights[..]), &mut sums);
                    for row in 0..ROWS {
                        let sums: [S::Floats; MAX_SPAN] = cast(sums[row]);
                        add_to_state(simd, &mut states[row * state_len(dim) + first..], decays[row], &sums[..columns]);
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn layout(self, side: Side) -> Layout {
        Layout { bits: self.levels.book.bits, side, dim: self.page.dim }
    }

    /// What one step of the levels is worth in each slot. It also fetches the scales and the mean that are ahead.
    #[inline(always)]
    fn steps(self, layout: Layout) -> [S::Floats; MAX_SPAN] {
        let (simd, scales) = (self.simd, layout.scales());
        prefetch_range(self.part.ahead.addr() + scales.start, layout.mean().end - scales.start);
        let scales: [[f16; LANES]; MAX_SPAN] = pod_read_unaligned(&self.part.bytes[scales]);
        let mut steps = [simd.splat(self.levels.book.unit); MAX_SPAN];
        for (step, scales) in steps.iter_mut().zip(scales) {
            *step = simd.mul(*step, simd.widen_f16(scales));
        }
        steps
    }

    /// Multiplies the levels, less the zero, of `count` columns from `first` on by each row's factors.
    #[inline(always)]
    fn multiply<const ROWS: usize>(
        self,
        first: usize,
        count: usize,
        factors: [&[Vector]; ROWS],
        sums: &mut [Scores; ROWS],
    ) {
        match self.levels.book.bits {
            3 => self.multiply_codes::<3, ROWS>(first, count, factors, sums),
            4 => self.multiply_codes::<4, ROWS>(first, count, factors, sums),
            5 => self.multiply_codes::<5, ROWS>(first, count, factors, sums),
            6 => self.multiply_codes::<6, ROWS>(first, count, factors, sums),
            8 => self.multiply_codes::<8, ROWS>(first, count, factors, sums),
            bits => unreachable!("no code has {bits} bits"),
        }
    }

    #[inline(never)]
    fn multiply_codes<const BITS: usize, const ROWS: usize>(
        self,
        first: usize,
        count: usize,
        factors: [&[Vector]; ROWS],
        sums: &mut [Scores; ROWS],
    ) {
        self.simd.vectorize(
            #[inline(always)]
            move || {
                let (span, mut done) = (const { span::<S>(ROWS) }, 0);
                while span > 1 && count - done >= span {
                    self.multiply_span::<BITS, ROWS>(first + done, span, factors, sums);
                    done += span;
                }
                for column in first + done..first + count {
                    self.multiply_span::<BITS, ROWS>(column, 1, factors, sums);
                }
            },
        );
    }

    /// As many columns as have their sums in registers.
    #[inline(always)]
    fn multiply_span<const BITS: usize, const ROWS: usize>(
        self,
        first: usize,
        count: usize,
        factors: [&[Vector]; ROWS],
        results: &mut [Scores; ROWS],
    ) {
        let (simd, squares, bytes) = (self.simd, factors[0].len(), square_bytes(BITS));
        let (table, start) = (simd.load(&self.levels.table), first * squares * bytes);
        let (columns, ahead) =
            (&self.part.bytes[start..][..count * squares * bytes], self.part.ahead.wrapping_add(start));
        let mut sums = [[simd.splat(0.0); MAX_SPAN]; ROWS];
        for index in 0..squares {
            for line in 0..(count * bytes).div_ceil(LINE) {
                prefetch(ahead.wrapping_add(index * count * bytes + line * LINE));
            }
            let (mut square, mut factor) = ([columns; MAX_SPAN], [&factors[0][index]; ROWS]);
            for column in 0..count {
                square[column] = &columns[(column * squares + index) * bytes..][..bytes];
            }
            for row in 0..ROWS {
                factor[row] = &factors[row][index];
            }
            // Written out, because each depth has its own constant shifts.
            macro_rules! at_each_depth {
                ($($depth:literal)*) => {$(
                    for column in 0..count {
                        let levels = levels(simd, BITS, table, square[column], $depth);
                        for row in 0..ROWS {
                            let sum = simd.mul_add(levels, simd.splat(factor[row][$depth]), sums[row][column]);
                            sums[row][column] = simd.in_order(sum);
                        }
                    }
                )*};
            }
            at_each_depth!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        }
        for row in 0..ROWS {
            for column in 0..count {
                results[row][(first + column) % MAX_SPAN] = simd.lanes(sums[row][column]);
            }
        }
    }
}
