//! The product of packed queries and keys. A register tile is some rows of some strips of integer sums, which become
//! scores as they are stored.

use std::ops::Range;

use bytemuck::{cast_slice, from_bytes};
use flashweld_core::attention::quantized::Precision;

use super::{
    super::schedule::SUBTILE_ROWS,
    Codes, Grid, Place, QueryTerms, Sequence, TERM_WORDS, Vector,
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
    rows: &'a [RowTerms<'a>],
}

/// What a register tile reads for each of its rows.
#[derive(Clone, Copy, Default)]
struct RowTerms<'a> {
    first_sum: i32,
    factor: f32,
    /// What the query's mean adds to each strip.
    means: &'a [Vector],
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
        let first_key = self.key_place(sequence, kv_head, key);
        let block = Block { simd, codes: self, queries, keys, first_key, rows: &[] };
        let rows = &mut [RowTerms::default(); SUBTILE_ROWS][..queries.len()];
        for (index, row) in rows.iter_mut().enumerate() {
            let QueryTerms { first_sum, factor, line, .. } = *block.terms(index).0;
            let means = &self.columns.line(line as usize, first_key).as_chunks().0[..strips.end];
            *row = RowTerms { first_sum, factor, means };
        }
        let block = Block { rows, ..block };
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
        let (rows, end) = (self.rows.len(), strips.end - strips.len() % STRIPS);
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
                let (steps, stride, [query_stride, key_stride]) =
                    (codes.sizes.keys.vectors(), scores.stride, [self.queries.stride, self.keys.stride]);
                assert!(
                    strip + STRIPS <= stride && steps <= (4 * query_stride).min(key_stride / 4),
                    "a tile does not fit"
                );
                let is_narrow = codes.sizes.keys.0.strategy.precision == Precision::Int4;
                let scales = &codes.columns.line(SCALES, self.first_key).as_chunks().0[strip..][..STRIPS];
                let keys = (cast_slice(&self.keys.vectors[strip * key_stride..][..STRIPS * key_stride]), key_stride);
                let (all_queries, all_scores, mut first) = (&*self.queries.vectors, &mut *scores.vectors, rows.start);
                while first < rows.end {
                    let terms = &self.rows[first..][..ROWS];
                    let queries =
                        (cast_slice(&all_queries[first * query_stride..][..ROWS * query_stride]), 4 * query_stride);
                    let scores = &mut all_scores[first * stride..][..ROWS * stride];
                    let mut sums = [[simd.splat_int(0); STRIPS]; ROWS];
                    for row in 0..ROWS {
                        sums[row] = [simd.splat_int(terms[row].first_sum); STRIPS];
                    }
                    // SAFETY: the slices are whole runs, and the steps are inside a run.
                    unsafe {
                        // Only narrower vectors gain from knowing the bits.
                        if S::REGISTERS < 32 && is_narrow {
                            add_products(simd, [4, steps], queries, keys, &mut sums);
                        } else {
                            add_products(simd, [8, steps], queries, keys, &mut sums);
                        }
                    }
                    for row in 0..ROWS {
                        let (factor, means) = (simd.splat(terms[row].factor), terms[row].means);
                        for index in 0..STRIPS {
                            let product = simd.mul(simd.to_floats(sums[row][index]), simd.load(&scales[index]));
                            // SAFETY: `means` reaches the block's last strip, `scores` is `ROWS` rows, and the strips are inside a row.
                            unsafe {
                                let score =
                                    simd.mul_add(product, factor, simd.load(means.get_unchecked(strip + index)));
                                *scores.get_unchecked_mut(row * stride + strip + index) = simd.lanes(score);
                            }
                        }
                    }
                    first += ROWS;
                }
            },
        );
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

/// Adds `steps` times 16 products of each row with each strip of keys of `bits` bits. Each comes with its stride.
///
/// # Safety
/// There are `ROWS` rows of at least `steps` elements, and `STRIPS` strips of at least `4 * steps`.
#[inline(always)]
unsafe fn add_products<S: Simd, const ROWS: usize, const STRIPS: usize>(
    simd: S,
    [bits, steps]: [usize; 2],
    (queries, query_stride): (&[[i32; 4]], usize),
    (keys, key_stride): (&[Words], usize),
    sums: &mut [[S::Ints; STRIPS]; ROWS],
) {
    for step in 0..steps {
        let (mut quads, mut codes) = ([&[0; 4]; ROWS], [&[[0; LANES]; 4]; STRIPS]);
        for row in 0..ROWS {
            // SAFETY: the caller vouches for the rows.
            quads[row] = unsafe { queries.get_unchecked(row * query_stride + step) };
        }
        for strip in 0..STRIPS {
            // SAFETY: the caller vouches for the strips.
            codes[strip] = unsafe { &*keys.as_ptr().add(strip * key_stride + 4 * step).cast() };
        }
        simd.dots(bits, sums, codes, quads);
    }
}
