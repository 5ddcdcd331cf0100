//! What becomes of the products of a tile, whether a projection has just made them or they were in memory.

use std::{array::from_fn, ops::Range};

use bytemuck::{Pod, cast};
use flashweld_core::{
    kv::{KvCode, Side},
    layout::TILE_ROWS,
    op::{Epilogue, NO_POSITION, PAGE_TOKENS, QkvEpilogue},
    operand::Role,
};
use half::{bf16, f16};

use super::{
    functions::{activate, sin_cos},
    operands::{PageTable, Target, Views},
    tile::Rows,
};
use crate::simd::{Simd, padded, prefetch};

const TILE_PAIRS: usize = TILE_ROWS / 2;

/// The products that an epilogue takes, as items: the tiles of each matrix in turn, or of gate and up together.
#[derive(Clone, Copy)]
pub(super) struct Products {
    pub epilogue: Epilogue,
    /// Those of each matrix, and then zeros.
    pub rows: [usize; 3],
    /// The rows of an item, a whole number of tiles.
    item_rows: usize,
}

impl Products {
    pub fn new(epilogue: Epilogue, rows: &[usize]) -> Self {
        Self { epilogue, rows: padded(rows, 0), item_rows: TILE_ROWS }
    }

    /// The same products, with several tiles to an item in the place of each one.
    pub fn with_item_rows(self, item_rows: usize) -> Self {
        Self { item_rows, ..self }
    }

    pub fn items(&self) -> usize {
        (0..3).map(|matrix| self.first_item(matrix) + self.rows[matrix].div_ceil(self.item_rows)).fold(0, usize::max)
    }

    /// The item that has the first tile of a matrix.
    pub fn first_item(&self, matrix: usize) -> usize {
        match self.epilogue {
            Epilogue::Gate(_) => 0,
            _ => self.rows[..matrix].iter().map(|rows| rows.div_ceil(self.item_rows)).sum(),
        }
    }

    /// The tiles that a run of items has in each matrix.
    #[inline(always)]
    pub fn tiles(&self, run: Range<usize>) -> [Range<usize>; 3] {
        from_fn(|matrix| {
            let (first, count) = (self.first_item(matrix), self.rows[matrix].div_ceil(self.item_rows));
            run.start.saturating_sub(first).min(count)..run.end.saturating_sub(first).min(count)
        })
    }
}

/// The memory that an epilogue reads and writes.
#[derive(Clone, Copy)]
pub(super) struct Outputs<'a> {
    products: Products,
    /// The output, or Q, K and V.
    floats: [Target<'a, f32>; 3],
    bias: &'a [f32],
    turns: &'a [u32],
    positions: &'a [u32],
    /// Those of a bf16 side hold its bits.
    pools: [Target<'a, f16>; 2],
    page_table: Option<PageTable<'a>>,
}

impl<'a> Outputs<'a> {
    pub fn new(views: Views<'a>, products: &Products, tokens: usize) -> Self {
        let pools = [Role::Keys, Role::Values].map(|role| views.write(role));
        let page_table = match products.epilogue {
            Epilogue::Qkv(QkvEpilogue { heads, cache: Some(_), sequence_tokens, .. }) => {
                Some(PageTable::new(views, tokens, sequence_tokens, pools[0].len() / heads.page_elements()))
            }
            _ => None,
        };
        Self {
            products: *products,
            floats: [Role::Output, Role::Keys, Role::Values].map(|role| views.write(role)),
            bias: views.read(Role::Bias),
            turns: views.read(Role::Turns),
            positions: views.read(Role::Positions),
            pools,
            page_table,
        }
    }

    /// Starts to fetch the `count` floats from row `first` on that [`Outputs::finish`] would write, if it would.
    #[inline(always)]
    pub fn fetch(&self, matrix: usize, first: usize, count: usize, token: usize) {
        if matrix == 0 || !matches!(self.products.epilogue, Epilogue::Qkv(_)) {
            for row in (0..count).step_by(TILE_ROWS) {
                prefetch(self.floats[0].address(token * self.products.rows[matrix] + first + row));
            }
        }
    }

    /// Finishes one token's products of the tiles of `matrix` from `tile` on. The gate's wait in the output for up's.
    ///
    /// # Safety
    /// No other thread has the item of these tiles for this token, nor for any token if the epilogue has a cache.
    #[inline(always)]
    pub unsafe fn finish<S: Simd, const TILES: usize>(
        &self,
        simd: S,
        matrix: usize,
        tile: usize,
        token: usize,
        products: &[Rows; TILES],
    ) {
        let (rows, first) = (self.products.rows[matrix], tile * TILE_ROWS);
        if let Epilogue::Qkv(qkv) = &self.products.epilogue {
            for (first, products) in (first..rows).step_by(TILE_ROWS).zip(products) {
                // SAFETY: the caller has these rows to itself.
                unsafe { self.finish_qkv(simd, qkv, matrix, first..rows.min(first + TILE_ROWS), token, products) };
            }
            return;
        }
        // SAFETY: the caller has these rows to itself.
        let output = unsafe { self.floats[0].part_mut(token * rows + first, (TILES * TILE_ROWS).min(rows - first)) };
        if let Some(whole) = output.as_chunks_mut().0.first_chunk_mut() {
            return self.combine(simd, matrix, whole, products);
        }
        let mut whole = [[0.0; TILE_ROWS]; TILES];
        whole.as_flattened_mut()[..output.len()].copy_from_slice(output);
        self.combine(simd, matrix, &mut whole, products);
        output.copy_from_slice(&whole.as_flattened()[..output.len()]);
    }

    #[inline(always)]
    fn combine<S: Simd, const TILES: usize>(
        &self,
        simd: S,
        matrix: usize,
        output: &mut [Rows; TILES],
        products: &[Rows; TILES],
    ) {
        match self.products.epilogue {
            Epilogue::Add => {
                for tile in 0..TILES {
                    output[tile] = simd.lanes(simd.add(simd.load(&output[tile]), simd.load(&products[tile])));
                }
            }
            Epilogue::Gate(activation) if matrix == 1 => {
                for tile in 0..TILES {
                    let gate = activate(simd, activation, simd.load(&output[tile]));
                    output[tile] = simd.lanes(simd.mul(gate, simd.load(&products[tile])));
                }
            }
            _ => *output = *products,
        }
    }

    /// Finishes a tile of Q, K or V as runs of rows that are in one head, and are all rotated or all not.
    ///
    /// # Safety
    /// No other thread has these packed rows of this matrix.
    #[inline(always)]
    unsafe fn finish_qkv<S: Simd>(
        &self,
        simd: S,
        qkv: &QkvEpilogue,
        matrix: usize,
        packed: Range<usize>,
        token: usize,
        values: &Rows,
    ) {
        let (dim, order) = (qkv.heads.dim, qkv.row_order(matrix));
        let rotated = if matrix < 2 { 2 * self.turns.len() } else { 0 };
        let mut row = packed.start;
        while row < packed.end {
            let (head, place) = (row / dim, row % dim);
            let len = (if place < rotated { rotated } else { dim } - place).min(packed.end - row);
            let (first, second) = (order.source_row(place), order.source_row(place + 1));
            let run = Run { matrix, token, head, first, gap: second - first, pairs: len / 2 };
            let turns = (place < rotated).then(|| padded(&self.turns[place / 2..], 0));
            // SAFETY: the run is a part of the caller's rows.
            unsafe { self.finish_run(simd, qkv, &run, turns, padded(&values[row - packed.start..], 0.0)) };
            row += len;
        }
    }

    /// # Safety
    /// No other thread has the rows of this run.
    #[inline(always)]
    unsafe fn finish_run<S: Simd>(
        &self,
        simd: S,
        qkv: &QkvEpilogue,
        run: &Run,
        turns: Option<[u32; TILE_PAIRS]>,
        mut values: Rows,
    ) {
        let (Run { matrix, token, head, .. }, dim) = (*run, qkv.heads.dim);
        if qkv.bias {
            let bias = &self.bias[self.products.rows[..matrix].iter().sum::<usize>() + head * dim..];
            run.for_each_row(|lane, element| values[lane] += bias[element]);
        }
        if let Some(turns) = turns {
            values = rotate(simd, &values, turns, self.positions[token]);
        }
        let Some(page_table) = self.page_table.as_ref().filter(|_| matrix > 0) else {
            let (output, start) = (self.floats[matrix], token * self.products.rows[matrix] + head * dim);
            // SAFETY: each packed row is a different natural row, and the caller has these to itself.
            return unsafe { run.store(values, output, start) };
        };
        let position = self.positions[token];
        let page = page_table.pages(token, position).and_then(|pages| pages.last().copied());
        let Some(page) = page.filter(|&page| position != NO_POSITION && page_table.holds(page)) else { return };
        let start = ((page as usize * qkv.heads.kv + head) * PAGE_TOKENS + position as usize % PAGE_TOKENS) * dim;
        let narrowed = match qkv.cache.map(|format| format.code(Side::BOTH[matrix - 1])) {
            Some(KvCode::BF16) => cast(values.map(bf16::from_f32)),
            _ => simd.narrow_f16(simd.load(&values)),
        };
        // SAFETY: in any slot, only the thread that has a row writes its element, even if tokens share a slot.
        unsafe { run.store(narrowed, self.pools[matrix - 1], start) };
    }
}

/// Consecutive packed rows of one head.
#[derive(Clone, Copy)]
struct Run {
    matrix: usize,
    token: usize,
    head: usize,
    /// The first row's natural place in the head, and how far on from it the other row of its pair is.
    first: usize,
    gap: usize,
    pairs: usize,
}

impl Run {
    /// Writes each row's value to its natural place in the head at `start`.
    ///
    /// # Safety
    /// No other thread uses those places.
    #[inline(always)]
    unsafe fn store<T: Pod>(&self, values: [T; TILE_ROWS], target: Target<'_, T>, start: usize) {
        // SAFETY: each branch writes only the places of the run's rows.
        unsafe {
            if self.pairs < TILE_PAIRS {
                self.for_each_row(|lane, element| target.set(start + element, values[lane]));
            } else if self.gap == 1 {
                target.part_mut(start + self.first, TILE_ROWS).copy_from_slice(&values);
            } else {
                for side in 0..2 {
                    let half: [T; TILE_PAIRS] = from_fn(|pair| values[2 * pair + side]);
                    target.part_mut(start + self.first + side * self.gap, TILE_PAIRS).copy_from_slice(&half);
                }
            }
        }
    }

    /// Calls `visit` with each row's place in the run, and its natural place in the head.
    #[inline(always)]
    fn for_each_row(&self, mut visit: impl FnMut(usize, usize)) {
        let step = if self.gap == 1 { 2 } else { 1 };
        for pair in 0..self.pairs.min(TILE_PAIRS) {
            visit(2 * pair, self.first + pair * step);
            visit(2 * pair + 1, self.first + pair * step + self.gap);
        }
    }
}

/// Rotates each pair of adjacent rows. The first of a pair takes the negated angle, so that both have one formula.
#[inline(always)]
fn rotate<S: Simd>(simd: S, values: &Rows, turns: [u32; TILE_PAIRS], position: u32) -> Rows {
    let (mut angles, mut partners) = ([0; TILE_ROWS], [0.0; TILE_ROWS]);
    for lane in 0..TILE_ROWS {
        angles[lane] = turns[lane / 2].wrapping_mul([position.wrapping_neg(), position][lane % 2]);
        partners[lane] = values[lane ^ 1];
    }
    let [sines, cosines] = sin_cos(simd, cast(angles));
    simd.lanes(simd.mul_add(simd.load(values), cosines, simd.mul(simd.load(&partners), sines)))
}
