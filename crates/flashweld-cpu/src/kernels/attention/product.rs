//! The matrix product that makes both the scores and the outputs.
//!
//! A register tile is up to 6 rows of up to 4 vectors. Each step broadcasts a word of each row of the left matrix
//! against a vector of each *strip* of the right one. A few strips stay in cache while all the rows pass over them.

use std::ops::Range;

use super::{
    Vector,
    format::{Floats, Multiplier},
};
use crate::simd::{LANES, Simd};

/// Equally long runs of vectors: the rows of a matrix, or its strips of 16 columns.
pub(super) struct Grid<'a> {
    pub vectors: &'a mut [Vector],
    pub stride: usize,
}

impl<'a> Grid<'a> {
    /// Cuts grids with these runs and strides from `memory`, which is at least [`Grid::total_len`] long.
    pub fn carve<const N: usize>(mut memory: &'a mut [Vector], shapes: [[usize; 2]; N]) -> [Self; N] {
        shapes.map(|[runs, stride]| Self {
            vectors: memory.split_off_mut(..runs * stride).expect("the memory holds every grid"),
            stride,
        })
    }

    /// The vectors of grids with these runs and strides.
    pub fn total_len(shapes: &[[usize; 2]]) -> usize {
        shapes.iter().map(|[runs, stride]| runs * stride).sum()
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.vectors.len() / self.stride
    }

    #[inline(always)]
    pub fn runs_mut(&mut self) -> impl Iterator<Item = &mut [Vector]> {
        self.vectors.chunks_exact_mut(self.stride)
    }

    #[inline(always)]
    pub fn run(&self, index: usize) -> &[Vector] {
        &self.vectors[index * self.stride..][..self.stride]
    }

    #[inline(always)]
    pub fn run_mut(&mut self, index: usize) -> &mut [Vector] {
        &mut self.vectors[index * self.stride..][..self.stride]
    }

    /// Some of the runs.
    #[inline(always)]
    pub fn part(&mut self, runs: Range<usize>) -> Grid<'_> {
        Grid { vectors: &mut self.vectors[runs.start * self.stride..runs.end * self.stride], stride: self.stride }
    }
}

/// What becomes of a product.
#[derive(Clone, Copy)]
pub(super) enum Update<'a> {
    /// It is multiplied by this, and replaces the target.
    Replace(f32),
    /// It is added to the target, after each row of that is multiplied by its factor.
    AddToScaled(&'a [f32]),
}

/// The rows of `left` times the strips of `right`.
pub(super) struct Product<'a> {
    pub left: &'a Grid<'a>,
    pub right: &'a Grid<'a>,
    pub rows: usize,
    /// The words of a row, and the vectors of a strip, that are summed over.
    pub depth: Range<usize>,
    /// The strips that are computed, each of which is a vector in each row of the target.
    pub strips: Range<usize>,
    pub update: Update<'a>,
}

impl Product<'_> {
    pub fn compute<M: Multiplier>(&self, multiplier: M, target: &mut Grid<'_>) {
        self.panels::<M, false>(multiplier, target);
    }

    /// The same, where a run of `left` is a step of the depth, with a word for each row.
    pub fn compute_transposed<M: Multiplier>(&self, multiplier: M, target: &mut Grid<'_>) {
        self.panels::<M, true>(multiplier, target);
    }

    fn panels<M: Multiplier, const TRANSPOSED: bool>(&self, multiplier: M, target: &mut Grid<'_>) {
        let (most_rows, most_strips) = match M::Simd::REGISTERS {
            32.. => (6, 4),
            8.. => (6, 1),
            _ => (2, 1),
        };
        let mut strip = self.strips.start;
        // Equal parts, because a narrow tile would wait for its own sums.
        for parts_left in (1..=self.strips.len().div_ceil(most_strips)).rev() {
            let strips = (self.strips.end - strip).div_ceil(parts_left).min(most_strips);
            match strips {
                1 => self.panel::<M, TRANSPOSED, 1>(multiplier, most_rows, strip, target),
                2 => self.panel::<M, TRANSPOSED, 2>(multiplier, most_rows, strip, target),
                3 => self.panel::<M, TRANSPOSED, 3>(multiplier, most_rows, strip, target),
                4 => self.panel::<M, TRANSPOSED, 4>(multiplier, most_rows, strip, target),
                _ => unreachable!("a tile has 1 to 4 strips"),
            }
            strip += strips;
        }
    }

    /// Computes `STRIPS` strips of every row.
    #[inline(always)]
    fn panel<M: Multiplier, const TRANSPOSED: bool, const STRIPS: usize>(
        &self,
        multiplier: M,
        most_rows: usize,
        strip: usize,
        target: &mut Grid<'_>,
    ) {
        let mut row = 0;
        if most_rows >= 6 {
            row = self.tiles::<M, TRANSPOSED, 6, STRIPS>(multiplier, [row, strip], target);
            row = self.tiles::<M, TRANSPOSED, 4, STRIPS>(multiplier, [row, strip], target);
        }
        row = self.tiles::<M, TRANSPOSED, 2, STRIPS>(multiplier, [row, strip], target);
        self.tiles::<M, TRANSPOSED, 1, STRIPS>(multiplier, [row, strip], target);
    }

    /// Computes as many register tiles as fit from `first_row` on, and returns the row after them.
    #[inline(always)]
    fn tiles<M: Multiplier, const TRANSPOSED: bool, const ROWS: usize, const STRIPS: usize>(
        &self,
        multiplier: M,
        [first_row, first_strip]: [usize; 2],
        target: &mut Grid<'_>,
    ) -> usize {
        let end = self.rows - (self.rows - first_row) % ROWS;
        if first_row == end {
            return end;
        }
        multiplier.vectorize(
            #[inline(always)]
            move || {
                let (simd, stride, update) = (multiplier.simd(), target.stride, self.update);
                assert!(first_strip + STRIPS <= stride, "a product is wider than its target");
                let (mut first_row, vectors) = (first_row, &mut *target.vectors);
                while first_row < end {
                    let target = &mut vectors[first_row * stride..][..ROWS * stride];
                    let mut factors = [0.0; ROWS];
                    if let Update::AddToScaled(all) = update {
                        factors.copy_from_slice(&all[first_row..][..ROWS]);
                    }
                    let sums = self.sums::<M, TRANSPOSED, ROWS, STRIPS>(multiplier, first_row, first_strip);
                    for row in 0..ROWS {
                        for strip in 0..STRIPS {
                            // SAFETY: `target` is `ROWS` rows, and the strips are inside a row.
                            let target = unsafe { target.get_unchecked_mut(row * stride + first_strip + strip) };
                            *target = simd.lanes(match update {
                                Update::Replace(scale) => simd.mul(sums[row][strip], simd.splat(scale)),
                                Update::AddToScaled(_) => {
                                    simd.mul_add(simd.load(target), simd.splat(factors[row]), sums[row][strip])
                                }
                            });
                        }
                    }
                    first_row += ROWS;
                }
            },
        );
        end
    }

    #[inline(always)]
    fn sums<M: Multiplier, const TRANSPOSED: bool, const ROWS: usize, const STRIPS: usize>(
        &self,
        multiplier: M,
        first_row: usize,
        first_strip: usize,
    ) -> [[Floats<M>; STRIPS]; ROWS] {
        let (simd, Self { left, right, depth, .. }) = (multiplier.simd(), self);
        let (row_words, step_words) = if TRANSPOSED { (1, left.stride * LANES) } else { (left.stride * LANES, 1) };
        let words = &left.vectors.as_flattened()[first_row * row_words..];
        let last_word = (ROWS - 1) * row_words + depth.end.saturating_sub(1) * step_words;
        assert!(last_word < words.len() && depth.end <= right.stride, "a product is larger than its factors");
        let vectors = &right.vectors[first_strip * right.stride..][..STRIPS * right.stride];
        let mut sums = [[simd.splat(0.0); STRIPS]; ROWS];
        for step in depth.clone() {
            let mut columns = [simd.splat(0.0); STRIPS];
            for strip in 0..STRIPS {
                // SAFETY: `vectors` is `STRIPS` strips, and the step is inside a strip.
                columns[strip] = simd.load(unsafe { vectors.get_unchecked(strip * right.stride + step) });
            }
            for row in 0..ROWS {
                // SAFETY: no word is past `last_word`.
                let word = simd.splat(unsafe { *words.get_unchecked(row * row_words + step * step_words) });
                for strip in 0..STRIPS {
                    sums[row][strip] = multiplier.multiply_add(word, columns[strip], sums[row][strip]);
                }
            }
        }
        sums
    }
}
