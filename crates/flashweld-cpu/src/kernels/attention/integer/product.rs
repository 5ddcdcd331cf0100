//! The product of packed queries and keys. A register tile is some rows of some strips of integer sums, which become
//! scores as they are stored.

use std::ops::Range;

use bytemuck::{cast_slice, from_bytes};

use super::{
    Codes, Grid, Place, QueryTerms, Sequence, TERM_WORDS,
    columns::{SCALES, ZERO_LINES},
};
use crate::simd::{LANES, Simd, Words};

/// Some packed queries against a block of packed keys.
#[derive(Clone, Copy)]
struct Block<'a, S> {
    simd: S,
    codes: &'a Codes<'a>,
    queries: &'a Grid<'a>,
    keys: &'a Grid<'a>,
    first_key: Place,
}

impl Codes<'_> {
    /// Writes the scores of each of `queries` for some strips of `keys`, whose first is `key` of the KV head.
    pub fn score<S: Simd>(
        &self,
        simd: S,
        (sequence, kv_head, key): (&Sequence, usize, usize),
        [queries, keys]: [&Grid<'_>; 2],
        strips: Range<usize>,
        scores: &mut Grid<'_>,
    ) {
        let block = Block { simd, codes: self, queries, keys, first_key: self.key_place(sequence, kv_head, key) };
        match S::REGISTERS {
            32.. => {
                let rest = block.panels::<6, 4>(strips.clone(), scores);
                block.panels::<6, 1>(block.panels::<6, 2>(rest, scores), scores)
            }
            8.. => block.panels::<3, 1>(strips.clone(), scores),
            _ => block.panels::<2, 1>(strips.clone(), scores),
        };
        if self.sizes.has_zero_points() || self.sizes.has_block_terms() {
            simd.vectorize(
                #[inline(always)]
                || block.add_other_terms(strips, scores),
            );
        }
    }
}

impl<'a, S: Simd> Block<'a, S> {
    /// The terms of a row, and what each centred block of keys adds to it.
    #[inline(always)]
    fn terms(self, row: usize) -> (&'a QueryTerms, &'a [f32]) {
        let (terms, blocks) =
            self.queries.run(row)[self.codes.sizes.code_vectors()..].as_flattened().split_at(TERM_WORDS);
        (from_bytes(cast_slice(terms)), blocks)
    }

    /// Computes `STRIPS` strips at a time, and returns those that are left.
    #[inline(always)]
    fn panels<const ROWS: usize, const STRIPS: usize>(
        self,
        strips: Range<usize>,
        scores: &mut Grid<'_>,
    ) -> Range<usize> {
        let (rows, end) = (self.queries.len(), strips.end - strips.len() % STRIPS);
        for strip in (strips.start..end).step_by(STRIPS) {
            self.tiles::<ROWS, STRIPS>(0..rows - rows % ROWS, strip, scores);
            self.tiles::<1, STRIPS>(rows - rows % ROWS..rows, strip, scores);
        }
        end..strips.end
    }

    #[inline(always)]
    fn tiles<const ROWS: usize, const STRIPS: usize>(self, rows: Range<usize>, strip: usize, scores: &mut Grid<'_>) {
        let Self { simd, codes, .. } = self;
        if rows.is_empty() {
            return;
        }
        simd.vectorize(
            #[inline(always)]
            move || {
                let key = Place { token: self.first_key.token + strip * LANES, ..self.first_key };
                let scales = &codes.columns.line(SCALES, key).as_chunks().0[..STRIPS];
                for first in rows.step_by(ROWS) {
                    // Only narrower vectors gain from knowing the bits.
                    let sums = if S::REGISTERS < 32 && codes.sizes.keys.0.strategy.precision.bits() == 4 {
                        self.sums::<ROWS, STRIPS>(4, first, strip)
                    } else {
                        self.sums::<ROWS, STRIPS>(8, first, strip)
                    };
                    let mut floats = [[simd.splat(0.0); STRIPS]; ROWS];
                    for row in 0..ROWS {
                        for index in 0..STRIPS {
                            floats[row][index] = simd.mul(simd.to_floats(sums[row][index]), simd.load(&scales[index]));
                        }
                    }
                    for row in 0..ROWS {
                        let terms = self.terms(first + row).0;
                        let means = &codes.columns.line(terms.line as usize, key).as_chunks().0[..STRIPS];
                        let scores = &mut scores.run_mut(first + row)[strip..][..STRIPS];
                        for index in 0..STRIPS {
                            let (factor, mean) = (simd.splat(terms.factor), simd.load(&means[index]));
                            scores[index] = simd.lanes(simd.mul_add(floats[row][index], factor, mean));
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn sums<const ROWS: usize, const STRIPS: usize>(
        self,
        bits: usize,
        first_row: usize,
        first_strip: usize,
    ) -> [[S::Ints; STRIPS]; ROWS] {
        let (simd, steps) = (self.simd, self.codes.sizes.keys.vectors());
        let mut sums = [[simd.splat_int(0); STRIPS]; ROWS];
        let mut rows: [&[[i32; 4]]; ROWS] = [&[]; ROWS];
        let mut strips: [&[[Words; 4]]; STRIPS] = [&[]; STRIPS];
        for row in 0..ROWS {
            rows[row] = &cast_slice(self.queries.run(first_row + row))[..steps];
            sums[row] = [simd.splat_int(self.terms(first_row + row).0.first_sum); STRIPS];
        }
        for strip in 0..STRIPS {
            strips[strip] = &cast_slice::<_, Words>(self.keys.run(first_strip + strip)).as_chunks().0[..steps];
        }
        for step in 0..steps {
            let (mut quads, mut codes) = ([&rows[0][step]; ROWS], [&strips[0][step]; STRIPS]);
            for row in 1..ROWS {
                quads[row] = &rows[row][step];
            }
            for strip in 1..STRIPS {
                codes[strip] = &strips[strip][step];
            }
            simd.dots(bits, &mut sums, codes, quads);
        }
        sums
    }

    /// Adds what zero points and the keys' means give.
    #[inline(always)]
    fn add_other_terms(self, strips: Range<usize>, scores: &mut Grid<'_>) {
        let Self { simd, codes, first_key, .. } = self;
        if codes.sizes.has_zero_points() {
            let [points, sums] =
                ZERO_LINES.map(|line| &codes.columns.line(line, first_key).as_chunks().0[strips.clone()]);
            for row in 0..self.queries.len() {
                let [first, second] = self.terms(row).0.zero_factors;
                for ((score, point), sum) in scores.run_mut(row)[strips.clone()].iter_mut().zip(points).zip(sums) {
                    let partial = simd.mul_add(simd.load(point), simd.splat(first), simd.load(score));
                    *score = simd.lanes(simd.mul_add(simd.load(sum), simd.splat(second), partial));
                }
            }
        }
        let mut start = strips.start;
        while codes.sizes.has_block_terms()
            && start < strips.end
            && let Some(each) = codes.sizes.keys.0.strategy.centring
        {
            let block = (first_key.token + start * LANES) / each;
            let end = strips.end.min(((block + 1) * each - first_key.token).div_ceil(LANES));
            for row in 0..self.queries.len() {
                let term = simd.splat(self.terms(row).1[block]);
                for score in &mut scores.run_mut(row)[start..end] {
                    *score = simd.lanes(simd.add(simd.load(score), term));
                }
            }
            start = end;
        }
    }
}
