//! The three algorithms on one tile, and the steps that they share.
//!
//! Keys and values are packed a *block* at a time. Each *subtile* of rows that sees some of the block then computes its
//! scores, turns them into probabilities in place, and adds their product with the values to its outputs.

use std::ops::Range;

use flashweld_core::attention::Attention;

use super::{
    super::operands::Target,
    Vector,
    format::{Format, Multiplier},
    pack::{self, Rows},
    product::{Grid, Product, Update},
    schedule::{Blocking, MAX_BLOCK_KEYS, SUBTILE_ROWS, Tile},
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
    /// A lane for each row.
    maxima: &'a mut [Vector],
    /// A lane for each row of a subtile.
    corrections: [Vector; SUBTILE_ROWS / LANES],
    /// Where the block's keys start, and its values.
    starts: [[usize; MAX_BLOCK_KEYS]; 2],
}

/// Some rows of a tile, against a block.
struct Subtile<'a> {
    tile: &'a Tile,
    rows: Range<usize>,
    block: Range<usize>,
    /// The keys that any of the rows sees, counted from the block's first.
    seen: Range<usize>,
    /// The vectors of scores that hold those, in whole vectors of words.
    columns: Range<usize>,
}

/// The runs and the stride of each buffer of a [`Worker`], in the order of its fields.
fn buffers(descriptor: &Attention, blocking: Blocking, terms: usize) -> [[usize; 2]; 7] {
    let Blocking { tile_rows, block_keys, .. } = blocking;
    let (query, value) = (descriptor.qk_dim.div_ceil(LANES * terms), descriptor.v_dim.div_ceil(LANES));
    // Strips are an odd number of cache lines apart, so that they fall in different sets.
    [
        [tile_rows, query],
        [block_keys / LANES, query * LANES + 1],
        [value, block_keys / terms + 1],
        [tile_rows.min(SUBTILE_ROWS), block_keys / LANES],
        [tile_rows, value],
        [tile_rows, 1],
        [tile_rows.div_ceil(LANES), 1],
    ]
}

impl<'a, F: Format> Worker<'a, F> {
    const TERMS: usize = F::Multiplier::TERMS;

    /// The vectors of workspace that a worker needs.
    pub fn memory_len(descriptor: &Attention, blocking: Blocking) -> usize {
        buffers(descriptor, blocking, Self::TERMS).iter().map(|[runs, stride]| runs * stride).sum()
    }

    pub fn new(
        format: F,
        tensors: &'a Tensors<'a, F::Element>,
        blocking: Blocking,
        mut memory: &'a mut [Vector],
    ) -> Self {
        let [queries, keys, values, scores, outputs, sums, maxima] = buffers(tensors.descriptor, blocking, Self::TERMS)
            .map(|[runs, stride]| Grid {
                vectors: memory.split_off_mut(..runs * stride).expect("the memory is `memory_len` long"),
                stride,
            });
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
            maxima: maxima.vectors,
            corrections: [[1.0; LANES]; _],
            starts: [[0; _]; 2],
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
        let exchange = |scores: &mut Grid<'_>, subtile: &Subtile<'_>| {
            let Subtile { rows, block, columns, .. } = subtile;
            for (index, row) in tile.rows(rows.start).take(rows.len()).enumerate() {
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
        let denominator =
            Denominator { maximum: self.maxima.as_flattened()[row], sum: simd.sum(simd.load(&self.sums[row])) };
        (denominator, self.outputs.run(row).as_flattened())
    }

    fn start(&mut self, tile: &Tile) {
        self.format.multiplier().vectorize(
            #[inline(always)]
            || {
                for (index, row) in tile.rows(0).enumerate() {
                    pack::query(self.format, self.tensors.query(&tile.sequence, row), self.queries.run_mut(index));
                }
                self.outputs.part(0..tile.len()).vectors.fill([0.0; LANES]);
                self.sums[..tile.len()].fill([0.0; LANES]);
                self.maxima.fill([NO_MAXIMUM; LANES]);
            },
        );
    }

    /// Packs the keys, the values or both of each block, and calls `step` for each subtile that sees any of it.
    fn sweep(
        &mut self,
        tile: &Tile,
        keys: Range<usize>,
        [packs_keys, packs_values]: [bool; 2],
        step: impl Fn(&mut Self, &Subtile<'_>),
    ) {
        let (tensors, span) = (self.tensors, LANES * Self::TERMS);
        let mut block = keys.start..keys.start;
        while block.end < keys.end {
            let first_key = block.end;
            block = first_key..keys.end.min((first_key + 1).next_multiple_of(self.block_keys));
            tensors.locate(&tile.sequence, tile.kv_head, block.clone(), self.starts.each_mut().map(|row| &mut row[..]));
            let [key_starts, value_starts] = self.starts.each_ref().map(|starts| &starts[..block.len()]);
            if packs_keys {
                let rows = Rows { elements: tensors.keys, starts: key_starts, dim: tensors.descriptor.qk_dim };
                pack::keys(self.format, rows, &mut self.keys);
            }
            if packs_values {
                let rows = Rows { elements: tensors.values, starts: value_starts, dim: tensors.descriptor.v_dim };
                pack::values(self.format, rows, &mut self.values);
            }
            for first_row in (0..tile.len()).step_by(SUBTILE_ROWS) {
                let rows = first_row..tile.len().min(first_row + SUBTILE_ROWS);
                let seen = tile.sequence.seen_by(tile.queries(rows.clone()));
                let seen = seen.start.saturating_sub(first_key)..seen.end.min(block.end).saturating_sub(first_key);
                if !seen.is_empty() {
                    let columns = seen.start / span * Self::TERMS..seen.end.div_ceil(span) * Self::TERMS;
                    step(self, &Subtile { tile, rows, block: block.clone(), seen, columns });
                }
            }
        }
    }

    /// Computes a subtile's scores, with -∞ for every key of its columns that a row does not see.
    fn score(&mut self, subtile: &Subtile<'_>) {
        let Subtile { tile, rows, block, seen, columns } = subtile;
        let (multiplier, descriptor) = (self.format.multiplier(), self.tensors.descriptor);
        Product {
            left: &self.queries.part(rows.clone()),
            right: &self.keys,
            rows: rows.len(),
            depth: 0..descriptor.qk_dim.div_ceil(Self::TERMS),
            strips: seen.start / LANES..seen.end.div_ceil(LANES),
            update: Update::Replace(descriptor.score_scale()),
        }
        .compute(multiplier, &mut self.scores);
        let keys = block.start + columns.start * LANES..block.start + columns.end * LANES;
        let common = tile.sequence.seen_by_all(tile.queries(rows.clone()));
        if scores::are_modified(self.tensors) || keys.start < common.start || keys.end > common.end.min(block.end) {
            multiplier.vectorize(
                #[inline(always)]
                || {
                    for (index, row) in tile.rows(rows.start).take(rows.len()).enumerate() {
                        let (row, scores) = ((&tile.sequence, row), &mut self.scores.run_mut(index)[columns.clone()]);
                        scores::finish(multiplier.simd(), self.tensors, row, keys.start..block.end, scores);
                    }
                },
            );
        }
    }

    fn raise_maxima(&mut self, Subtile { rows, columns, .. }: &Subtile<'_>) {
        let (simd, maxima) = (self.format.multiplier().simd(), &mut self.maxima[rows.start / LANES..]);
        simd.vectorize(
            #[inline(always)]
            || softmax::raise_maxima(simd, &self.scores, rows.len(), columns.clone(), maxima, &mut self.corrections),
        );
    }

    /// Corrects a subtile's sums and outputs, and adds what its scores give.
    fn accumulate(&mut self, Subtile { rows, seen, columns, .. }: &Subtile<'_>) {
        let (multiplier, corrections) = (self.format.multiplier(), self.corrections.as_flattened());
        let (maxima, sums) = (&self.maxima.as_flattened()[rows.clone()], &mut self.sums[rows.clone()]);
        multiplier.vectorize(
            #[inline(always)]
            || {
                let simd = multiplier.simd();
                for (row, sum) in sums.iter_mut().enumerate() {
                    let added =
                        softmax::exponentiate(multiplier, self.scores.run_mut(row), columns.clone(), maxima[row]);
                    *sum = simd.lanes(simd.mul_add(simd.load(sum), simd.splat(corrections[row]), added));
                }
            },
        );
        Product {
            left: &self.scores,
            right: &self.values,
            rows: rows.len(),
            depth: seen.start / Self::TERMS..seen.end.div_ceil(Self::TERMS),
            strips: 0..self.outputs.stride,
            update: Update::AddToScaled(corrections),
        }
        .compute(multiplier, &mut self.outputs.part(rows.clone()));
    }
}
