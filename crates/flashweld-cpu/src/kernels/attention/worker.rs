//! The three algorithms on one tile, and the steps that they share.
//!
//! Keys and values are packed a *block* at a time. Each *subtile* of rows that sees some of the block then computes its
//! scores, turns them into probabilities in place, and adds their product with the values to its outputs.

use std::ops::Range;

use flashweld_core::attention::Attention;

use super::{
    super::operands::Target,
    Vector, direct,
    dropout::Dropout,
    format::{Format, Multiplier},
    pack::{self, Rows},
    product::{Grid, Product, Update},
    schedule::{Blocking, FEW_ROWS_BLOCK_KEYS, MAX_BLOCK_KEYS, SUBTILE_ROWS, Tile},
    scores,
    softmax::{self, Denominator, NO_MAXIMUM, Part},
    tensors::Tensors,
};
use crate::simd::{LANES, Simd};

/// One thread's buffers.
pub(super) struct Worker<'a, F: Format> {
    format: F,
    tensors: &'a Tensors<'a, F::Element>,
    block_keys: usize,
    queries: Grid<'a>,
    keys: Grid<'a>,
    values: Grid<'a>,
    scores: Grid<'a>,
    outputs: Grid<'a>,
    /// The sum of each row's exponentials, by lane.
    sums: &'a mut [Vector],
    /// One for each row, and then a spare vector.
    maxima: &'a mut [f32],
    /// A lane for each row of a subtile.
    corrections: [Vector; SUBTILE_ROWS / LANES],
}

/// Some rows of a tile, against a block.
struct Subtile<'a, T> {
    tile: &'a Tile,
    /// The block's keys and values, and the keys that are read next, if they are read where they lie.
    unpacked: Option<[Rows<'a, T>; 3]>,
    rows: Range<usize>,
    block: Range<usize>,
    /// The keys that any of the rows sees, counted from the block's first.
    seen: Range<usize>,
    /// The vectors of scores that hold those, in whole vectors of words.
    columns: Range<usize>,
}

/// The runs and the stride of each buffer of a [`Worker`], in the order of its fields.
fn buffers(descriptor: &Attention, blocking: Blocking, terms: usize) -> [[usize; 2]; 7] {
    let (rows, Blocking { tile_rows, block_keys, .. }) = (blocking.most_rows(), blocking);
    let (query, value) = (descriptor.qk_dim.div_ceil(LANES * terms), descriptor.v_dim.div_ceil(LANES));
    // Strips are an odd number of cache lines apart, so that they fall in different sets.
    [
        [rows, query + blocking.query_terms],
        [block_keys / LANES, query * LANES + 1],
        [value, block_keys / terms + 1],
        [tile_rows.min(SUBTILE_ROWS), block_keys / LANES],
        [rows, value],
        [rows, 1],
        [rows.div_ceil(LANES) + 1, 1],
    ]
}

impl<'a, F: Format> Worker<'a, F> {
    const TERMS: usize = F::Multiplier::TERMS;

    /// The vectors of workspace that a worker needs.
    pub fn memory_len(descriptor: &Attention, blocking: Blocking) -> usize {
        Grid::total_len(&buffers(descriptor, blocking, Self::TERMS))
    }

    pub fn new(format: F, tensors: &'a Tensors<'a, F::Element>, blocking: Blocking, memory: &'a mut [Vector]) -> Self {
        let [queries, keys, values, scores, outputs, sums, maxima] =
            Grid::carve(memory, buffers(tensors.descriptor, blocking, Self::TERMS));
        Self {
            format,
            tensors,
            block_keys: blocking.block_keys,
            queries,
            keys,
            values,
            scores,
            outputs,
            sums: sums.vectors,
            maxima: maxima.vectors.as_flattened_mut(),
            corrections: [[1.0; LANES]; _],
        }
    }

    /// One pass, which corrects the outputs whenever a maximum rises.
    pub fn flash(&mut self, tile: &Tile, keys: Range<usize>) {
        self.start(tile);
        self.sweep(tile, keys, [true, true], |worker, subtile| {
            worker.score(subtile);
            worker.raise_maxima(subtile);
            worker.accumulate(subtile);
        });
    }

    /// One pass for the maxima, and one that computes the scores again.
    pub fn tiled(&mut self, tile: &Tile, keys: Range<usize>) {
        self.start(tile);
        self.sweep(tile, keys.clone(), [true, false], |worker, subtile| {
            worker.score(subtile);
            worker.raise_maxima(subtile);
        });
        self.corrections.fill([1.0; LANES]);
        self.sweep(tile, keys, [true, true], |worker, subtile| {
            worker.score(subtile);
            worker.accumulate(subtile);
        });
    }

    /// One pass that writes the scores to the whole call's `matrix`, and one that reads them.
    ///
    /// # Safety
    /// No other thread uses the tile's rows of the matrix.
    pub unsafe fn naive(&mut self, tile: &Tile, keys: Range<usize>, matrix: Target<'_, Vector>) {
        let tensors = self.tensors;
        let exchange = |scores: &mut Grid<'_>, subtile: &Subtile<'_, F::Element>| {
            let Subtile { rows, block, columns, .. } = subtile;
            for (index, row) in tile.rows(rows.clone()).enumerate() {
                let row_start = tensors.row_number(&tile.sequence, row) * Self::matrix_stride(tensors.descriptor);
                let start = row_start + (block.start - keys.start) / LANES + columns.start;
                // SAFETY: the caller has the row to itself.
                unsafe { matrix.part_mut(start, columns.len()) }
                    .swap_with_slice(&mut scores.run_mut(index)[columns.clone()]);
            }
        };
        self.start(tile);
        self.sweep(tile, keys.clone(), [true, false], |worker, subtile| {
            worker.score(subtile);
            worker.raise_maxima(subtile);
            exchange(&mut worker.scores, subtile);
        });
        self.corrections.fill([1.0; LANES]);
        self.sweep(tile, keys.clone(), [false, true], |worker, subtile| {
            exchange(&mut worker.scores, subtile);
            worker.accumulate(subtile);
        });
    }

    /// The vectors of a row of the naive algorithm's matrix.
    pub fn matrix_stride(descriptor: &Attention) -> usize {
        descriptor.most_keys().div_ceil(LANES).next_multiple_of(Self::TERMS)
    }

    /// What the last algorithm made of a row of its tile.
    #[inline(always)]
    pub fn result(&self, row: usize) -> Part<'_, f32> {
        let simd = self.format.multiplier().simd();
        let denominator = Denominator { maximum: self.maxima[row], sum: simd.sum(simd.load(&self.sums[row])) };
        (denominator, self.outputs.run(row).as_flattened())
    }

    fn start(&mut self, tile: &Tile) {
        self.format.multiplier().vectorize(
            #[inline(always)]
            || {
                for (index, row) in tile.rows(0..tile.len()).enumerate() {
                    let target = self.queries.run_mut(index);
                    match self.tensors.codes {
                        Some(codes) => codes.pack_query(self.format.multiplier().simd(), &tile.sequence, row, target),
                        None => pack::query(self.format, self.tensors.query(&tile.sequence, row), target),
                    }
                }
                self.outputs.part(0..tile.len()).vectors.fill([0.0; LANES]);
                self.sums[..tile.len()].fill([0.0; LANES]);
                self.maxima.fill(NO_MAXIMUM);
            },
        );
    }

    /// Packs the keys, the values or both of each block, and calls `step` for each subtile that sees any of it.
    fn sweep(
        &mut self,
        tile: &Tile,
        keys: Range<usize>,
        [packs_keys, packs_values]: [bool; 2],
        step: impl Fn(&mut Self, &Subtile<'_, F::Element>),
    ) {
        let (tensors, span, is_direct) = (self.tensors, LANES * Self::TERMS, tile.has_few_rows());
        let block_keys = if is_direct { self.block_keys.min(FEW_ROWS_BLOCK_KEYS) } else { self.block_keys };
        let [mut key_starts, mut value_starts] = [[0; 2 * MAX_BLOCK_KEYS]; 2];
        let mut block = keys.start..keys.start;
        while block.end < keys.end {
            block = block.end..keys.end.min((block.end + 1).next_multiple_of(block_keys));
            let located = block.start..keys.end.min(block.end + block_keys);
            tensors.locate(&tile.sequence, located.clone(), [&mut key_starts, &mut value_starts]);
            let (key_starts, next_starts) = key_starts[..located.len()].split_at(block.len());
            for (index, kv_head) in tile.kv_heads.clone().enumerate() {
                let key_rows = tensors.keys(kv_head, key_starts);
                let value_rows = tensors.values(kv_head, &value_starts[..block.len()]);
                let next_rows = if kv_head + 1 < tile.kv_heads.end {
                    tensors.keys(kv_head + 1, key_starts)
                } else {
                    tensors.keys(tile.kv_heads.start, next_starts)
                };
                if let Some(codes) = tensors.codes {
                    codes.pack_keys(self.format.multiplier().simd(), [key_rows, value_rows], &mut self.keys);
                } else if packs_keys && !is_direct {
                    pack::keys(self.format, [key_rows, value_rows], &mut self.keys);
                }
                if packs_values && !is_direct {
                    pack::values(self.format, [value_rows, next_rows], &mut self.values);
                }
                let unpacked = is_direct.then_some([key_rows, value_rows, next_rows]);
                for rows in tile.subtiles(index) {
                    let seen = tile.sequence.seen_by(tile.queries(rows.clone()));
                    let seen =
                        seen.start.saturating_sub(block.start)..seen.end.min(block.end).saturating_sub(block.start);
                    if !seen.is_empty() {
                        let columns = seen.start / span * Self::TERMS..seen.end.div_ceil(span) * Self::TERMS;
                        step(self, &Subtile { tile, unpacked, rows, block: block.clone(), seen, columns });
                    }
                }
            }
        }
    }

    /// Computes a subtile's scores, with -∞ for every key of its columns that a row does not see.
    fn score(&mut self, subtile: &Subtile<'_, F::Element>) {
        let Subtile { tile, unpacked, rows, block, seen, columns } = subtile;
        let (multiplier, descriptor) = (self.format.multiplier(), self.tensors.descriptor);
        let (queries, scale) = (self.queries.part(rows.clone()), descriptor.score_scale());
        let strips = seen.start / LANES..seen.end.div_ceil(LANES);
        if let Some(codes) = self.tensors.codes {
            let first = (&tile.sequence, tile.kv_head(rows.start), block.start);
            codes.score(multiplier.simd(), first, [&queries, &self.keys], strips, &mut self.scores);
        } else if let &Some([keys, values, _]) = unpacked {
            direct::scores(self.format, &queries, [keys, values], (strips, scale), &mut self.scores);
        } else {
            let depth = 0..descriptor.qk_dim.div_ceil(Self::TERMS);
            Product {
                left: &queries,
                right: &self.keys,
                rows: rows.len(),
                depth,
                strips,
                update: Update::Replace(scale),
            }
            .compute(multiplier, &mut self.scores);
        }
        let keys = block.start + columns.start * LANES..block.start + columns.end * LANES;
        let common = tile.sequence.seen_by_all(tile.queries(rows.clone()));
        if scores::are_modified(self.tensors) || keys.start < common.start || keys.end > common.end.min(block.end) {
            multiplier.vectorize(
                #[inline(always)]
                || {
                    for (index, row) in tile.rows(rows.clone()).enumerate() {
                        let (row, scores) = ((&tile.sequence, row), &mut self.scores.run_mut(index)[columns.clone()]);
                        scores::finish(multiplier.simd(), self.tensors, row, keys.start..block.end, scores);
                    }
                },
            );
        }
    }

    fn raise_maxima(&mut self, Subtile { rows, columns, .. }: &Subtile<'_, F::Element>) {
        let (simd, maxima) = (self.format.multiplier().simd(), self.maxima[rows.start..].as_chunks_mut().0);
        simd.vectorize(
            #[inline(always)]
            || softmax::raise_maxima(simd, &self.scores, rows.len(), columns.clone(), maxima, &mut self.corrections),
        );
    }

    /// Corrects a subtile's sums and outputs, and adds what its scores give.
    fn accumulate(&mut self, subtile: &Subtile<'_, F::Element>) {
        let Subtile { tile, unpacked, rows, block, seen, columns } = subtile;
        let (multiplier, corrections) = (self.format.multiplier(), self.corrections.as_flattened());
        let (maxima, sums) = (&self.maxima[rows.clone()], &mut self.sums[rows.clone()]);
        multiplier.vectorize(
            #[inline(always)]
            || {
                let simd = multiplier.simd();
                for (index, (sum, row)) in sums.iter_mut().zip(tile.rows(rows.clone())).enumerate() {
                    let dropout = Dropout::of(self.tensors, (&tile.sequence, row), block.start);
                    let added = softmax::exponentiate(
                        multiplier,
                        self.scores.run_mut(index),
                        columns.clone(),
                        maxima[index],
                        dropout,
                    );
                    *sum = simd.lanes(simd.mul_add(simd.load(sum), simd.splat(corrections[index]), added));
                }
            },
        );
        let (mut outputs, depth) =
            (self.outputs.part(rows.clone()), seen.start / Self::TERMS..seen.end.div_ceil(Self::TERMS));
        if let &Some([_, values, next_keys]) = unpacked {
            direct::outputs(self.format, &self.scores, [values, next_keys], (depth, corrections), &mut outputs);
        } else {
            let (strips, update) = (0..outputs.stride, Update::AddToScaled(corrections));
            Product { left: &self.scores, right: &self.values, rows: rows.len(), depth, strips, update }
                .compute(multiplier, &mut outputs);
        }
    }
}
