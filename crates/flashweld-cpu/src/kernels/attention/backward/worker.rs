//! The five products of one tile.
//!
//! The tile's queries and the gradient of its outputs are packed once, and keys and values a block at a time. Each
//! subtile that sees some of the block computes its probabilities again, and adds to all three gradients.

use std::ops::Range;

use flashweld_core::attention::Attention;

use super::{
    super::{
        Vector,
        format::{Format, Multiplier},
        pack::{self, Rows},
        product::{Grid, Product, Update},
        schedule::{Blocking, Tile},
        scores::are_modified,
    },
    MAX_BLOCK_KEYS, MAX_SUBTILES, SUBTILE_ROWS,
    gradients::{Gradients, RowTerms},
    scores::{self, Sight},
    turns::Turn,
};
use crate::simd::LANES;

/// Adds a product to its target, which is a subtile or a block.
const ADD: Update<'static> = Update::AddToScaled(&[1.0; SUBTILE_ROWS + MAX_BLOCK_KEYS]);

/// One thread's buffers. In each pair, the first is on the side of the queries and keys, and the second on that of the
/// values and outputs.
pub(super) struct Worker<'a, F: Format> {
    format: F,
    operands: &'a Gradients<'a, F::Element>,
    block_keys: usize,
    /// The queries, and the gradients of the outputs.
    rows: [Grid<'a>; 2],
    /// The same as strips of dimensions, subtile by subtile.
    row_strips: [Grid<'a>; 2],
    /// The keys and the values, as strips of keys.
    block_strips: [Grid<'a>; 2],
    /// The keys as strips of dimensions.
    key_strips: Grid<'a>,
    /// The products of `rows` and `block_strips`, which become the probabilities and the gradients of the scores.
    scores: [Grid<'a>; 2],
    /// The gradients of the scores as words of consecutive keys, unless a word is an f32.
    rounded: Grid<'a>,
    /// The gradients of the queries.
    query_sums: Grid<'a>,
    /// The tile's share of the gradients of the keys and of the values.
    block_sums: [Grid<'a>; 2],
    terms: [RowTerms; MAX_SUBTILES * SUBTILE_ROWS],
}

/// The runs and the stride of each grid of a [`Worker`], in the order of its fields.
fn buffers(descriptor: &Attention, Blocking { tile_rows, block_keys, .. }: Blocking, terms: usize) -> [[usize; 2]; 13] {
    let (rows, subtiles, columns) = (tile_rows.min(SUBTILE_ROWS), tile_rows.div_ceil(SUBTILE_ROWS), block_keys / LANES);
    let dims = [descriptor.qk_dim, descriptor.v_dim];
    let ([key_words, value_words], [key, value]) =
        (dims.map(|dim| dim.div_ceil(LANES * terms)), dims.map(|dim| dim.div_ceil(LANES)));
    // Runs that are read side by side are an odd number of cache lines apart, so that they fall in different sets.
    [
        [tile_rows, key_words],
        [tile_rows, value_words],
        [subtiles * key, rows.div_ceil(terms) | 1],
        [subtiles * value, rows.div_ceil(terms) | 1],
        [columns, key_words * LANES + 1],
        [columns, value_words * LANES + 1],
        [key, block_keys / terms + 1],
        [rows, columns | 1],
        [rows, columns | 1],
        [rows * (terms - 1), columns / terms],
        [tile_rows, key],
        [block_keys, key],
        [block_keys, value],
    ]
}

/// The rows of each subtile.
fn subtiles(tile: &Tile) -> impl Iterator<Item = Range<usize>> {
    (0..tile.len()).step_by(SUBTILE_ROWS).map(|first| first..tile.len().min(first + SUBTILE_ROWS))
}

/// The strips of the subtile that has these rows, in a grid that has `each` for every subtile.
fn strips_of<'g>(grid: &'g mut Grid<'_>, rows: &Range<usize>, each: usize) -> Grid<'g> {
    let first = rows.start / SUBTILE_ROWS * each;
    grid.part(first..first + each)
}

impl<'a, F: Format> Worker<'a, F> {
    const TERMS: usize = F::Multiplier::TERMS;

    /// The vectors of workspace that a worker needs.
    pub fn memory_len(descriptor: &Attention, blocking: Blocking) -> usize {
        Grid::total_len(&buffers(descriptor, blocking, Self::TERMS))
    }

    pub fn new(
        format: F,
        operands: &'a Gradients<'a, F::Element>,
        blocking: Blocking,
        memory: &'a mut [Vector],
    ) -> Self {
        let mut grids = Grid::carve(memory, buffers(operands.tensors.descriptor, blocking, Self::TERMS)).into_iter();
        let mut next = || grids.next().expect("there is a grid for each field");
        Self {
            format,
            operands,
            block_keys: blocking.block_keys,
            rows: [next(), next()],
            row_strips: [next(), next()],
            block_strips: [next(), next()],
            key_strips: next(),
            scores: [next(), next()],
            rounded: next(),
            query_sums: next(),
            block_sums: [next(), next()],
            terms: [RowTerms::default(); _],
        }
    }

    /// Writes the gradient of a tile's queries, and adds to those of the keys and values that it sees.
    ///
    /// # Safety
    /// No other thread has this tile, `turn` is its own, and every earlier item has started.
    pub unsafe fn run(&mut self, tile: &Tile, turn: &Turn<'_>) {
        let (multiplier, operands, sequence) = (self.format.multiplier(), self.operands, &tile.sequence);
        let (simd, kv_head) = (multiplier.simd(), tile.kv_heads.start);
        self.pack_tile(tile);
        // Every tile of a sequence has the same blocks.
        let (all, seen) = (sequence.seen_by(0..sequence.queries), tile.seen());
        let first = seen.start - (seen.start - all.start) % self.block_keys;
        for start in (first..seen.end).step_by(self.block_keys).filter(|_| !seen.is_empty()) {
            let block = start..all.end.min(start + self.block_keys);
            self.pack_block(tile, &block);
            if let [_, true] = turn.ends(&block) {
                operands.prefetch_block((sequence, kv_head), block.clone());
            }
            for rows in subtiles(tile) {
                // SAFETY: the caller has the tile to itself.
                unsafe { self.add_subtile(tile, rows, &block) };
            }
            let [keys, values] = self.block_sums.each_mut().map(|sums| &mut sums.vectors[..block.len() * sums.stride]);
            let number = operands.key_number(sequence, kv_head, start);
            multiplier.vectorize(
                #[inline(always)]
                // SAFETY: these are the blocks that the tile sees, and only the last tile to see one writes it.
                || unsafe {
                    if turn.pass(simd, &block, number, [keys, values]) {
                        operands.write_block(simd, (sequence, kv_head), start, [keys, values]);
                    }
                },
            );
        }
        multiplier.vectorize(
            #[inline(always)]
            || {
                for (index, row) in tile.rows(0..tile.len()).enumerate() {
                    // SAFETY: no other tile has this row.
                    unsafe { operands.write_query(simd, (sequence, row), self.query_sums.run(index)) };
                }
            },
        );
    }

    fn pack_tile(&mut self, tile: &Tile) {
        let (format, operands, tensors) = (self.format, self.operands, self.operands.tensors);
        let sides = [
            (tensors.queries, tensors.strides[0], tensors.descriptor.qk_dim),
            (operands.incoming, operands.strides[3], tensors.descriptor.v_dim),
        ];
        for rows in subtiles(tile) {
            tile.rows(rows.clone()).for_each(|row| operands.prefetch_row(&tile.sequence, row));
            for (side, (elements, strides, dim)) in sides.into_iter().enumerate() {
                let mut starts = [0; SUBTILE_ROWS];
                for (start, row) in starts.iter_mut().zip(tile.rows(rows.clone())) {
                    *start = tile.sequence.start_of(row, strides);
                }
                let source = Rows { elements, starts: &starts[..rows.len()], dim };
                let mut strips = strips_of(&mut self.row_strips[side], &rows, dim.div_ceil(LANES));
                pack::values(format, [source, Rows { starts: &[], ..source }], &mut strips);
                format.multiplier().vectorize(
                    #[inline(always)]
                    || {
                        for (index, &start) in rows.clone().zip(source.starts) {
                            pack::query(format, &elements[start..][..dim], self.rows[side].run_mut(index));
                        }
                    },
                );
            }
            format.multiplier().vectorize(
                #[inline(always)]
                || {
                    for (terms, row) in self.terms[rows.clone()].iter_mut().zip(tile.rows(rows.clone())) {
                        *terms = operands.row_terms(format.multiplier().simd(), (&tile.sequence, row));
                    }
                },
            );
        }
        self.query_sums.part(0..tile.len()).vectors.fill([0.0; LANES]);
    }

    fn pack_block(&mut self, tile: &Tile, block: &Range<usize>) {
        let (tensors, kv_head) = (self.operands.tensors, tile.kv_heads.start);
        let [mut key_starts, mut value_starts] = [[0; 2 * MAX_BLOCK_KEYS]; 2];
        let located = block.start..tile.seen().end.clamp(block.end, block.end + self.block_keys);
        tensors.locate(&tile.sequence, located.clone(), [&mut key_starts, &mut value_starts]);
        let (key_starts, next_starts) = key_starts[..located.len()].split_at(block.len());
        let (keys, values) = (tensors.keys(kv_head, key_starts), tensors.values(kv_head, &value_starts[..block.len()]));
        // Each later block's keys are fetched while the one before it is packed.
        if block.start <= tile.seen().start {
            keys.prefetch(0, block.len());
        }
        pack::values(self.format, [keys, values], &mut self.key_strips);
        pack::keys(self.format, [keys, Rows { starts: &[], ..keys }], &mut self.block_strips[0]);
        pack::keys(self.format, [values, tensors.keys(kv_head, next_starts)], &mut self.block_strips[1]);
        for sums in &mut self.block_sums {
            sums.part(0..block.len()).vectors.fill([0.0; LANES]);
        }
    }

    /// # Safety
    /// No other thread has this tile.
    unsafe fn add_subtile(&mut self, tile: &Tile, rows: Range<usize>, block: &Range<usize>) {
        let (multiplier, tensors, span) = (self.format.multiplier(), self.operands.tensors, LANES * Self::TERMS);
        let (descriptor, queries) = (tensors.descriptor, tile.queries(rows.clone()));
        let (seen, common) = (tile.sequence.seen_by(queries.clone()), tile.sequence.seen_by_all(queries));
        let (first, end) =
            (seen.start.saturating_sub(block.start), seen.end.min(block.end).saturating_sub(block.start));
        if first >= end {
            return;
        }
        let first = first - first % span;
        let keys = block.start + first..block.start + end;
        // A word of the last key and one past it needs the second hidden.
        let is_plain =
            !are_modified(tensors) && common.start <= keys.start && keys.end <= common.end && end % Self::TERMS == 0;
        let sight = Sight { keys, columns: first / LANES..end.div_ceil(span) * Self::TERMS, is_plain };

        let sides = [(descriptor.qk_dim, descriptor.score_scale()), (descriptor.v_dim, 1.0)];
        for (side, (dim, scale)) in sides.into_iter().enumerate() {
            Product {
                left: &self.rows[side].part(rows.clone()),
                right: &self.block_strips[side],
                rows: rows.len(),
                depth: 0..dim.div_ceil(Self::TERMS),
                strips: first / LANES..end.div_ceil(LANES),
                update: Update::Replace(scale),
            }
            .compute(multiplier, &mut self.scores[side]);
        }
        // SAFETY: the caller has the tile to itself.
        unsafe { self.differentiate(tile, rows.clone(), &sight) };

        Product {
            left: if Self::TERMS == 1 { &self.scores[1] } else { &self.rounded },
            right: &self.key_strips,
            rows: rows.len(),
            depth: first / Self::TERMS..end.div_ceil(Self::TERMS),
            strips: 0..self.query_sums.stride,
            update: ADD,
        }
        .compute(multiplier, &mut self.query_sums.part(rows.clone()));
        // The keys' gradient is that of the scores times the queries, and the values' the probabilities times the outputs'.
        for (side, left) in self.scores.iter_mut().rev().enumerate() {
            let strips = self.block_sums[side].stride;
            Product {
                left: &Grid { vectors: &mut left.vectors[first / LANES..], stride: left.stride },
                right: &strips_of(&mut self.row_strips[side], &rows, strips),
                rows: end - first,
                depth: 0..rows.len().div_ceil(Self::TERMS),
                strips: 0..strips,
                update: ADD,
            }
            .compute_transposed(multiplier, &mut self.block_sums[side].part(first..end));
        }
    }

    /// # Safety
    /// No other thread has this tile.
    unsafe fn differentiate(&mut self, tile: &Tile, rows: Range<usize>, sight: &Sight) {
        let (multiplier, columns) = (self.format.multiplier(), &sight.columns);
        multiplier.vectorize(
            #[inline(always)]
            || {
                let ([probabilities, gradients], mut cap_slopes) = (&mut self.scores, [[0.0; LANES]; _]);
                for (index, (row, &terms)) in tile.rows(rows.clone()).zip(&self.terms[rows.clone()]).enumerate() {
                    let row = ((&tile.sequence, row), terms);
                    let scores = [
                        &mut probabilities.run_mut(index)[columns.clone()],
                        &mut gradients.run_mut(index)[columns.clone()],
                    ];
                    // SAFETY: no other tile has this row.
                    unsafe {
                        scores::differentiate(multiplier.simd(), self.operands, row, sight, scores, &mut cap_slopes)
                    };
                    if Self::TERMS > 1 {
                        scores::round_along(
                            multiplier,
                            gradients.run(index),
                            columns.clone(),
                            self.rounded.run_mut(index),
                        );
                    }
                }
                for grid in &mut self.scores {
                    scores::round_across(multiplier, grid, rows.len(), columns.clone());
                }
            },
        );
    }
}
