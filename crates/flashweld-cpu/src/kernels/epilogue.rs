//! What becomes of the products of a tile, whether a projection has just made them or they were in memory.

use std::{array::from_fn, f32::consts::TAU, ops::Range};

use flashweld_core::{
    RowOrder,
    kv::{KvCode, Side},
    layout::TILE_ROWS,
    op::{Activation, Epilogue, GELU_CUBIC, GELU_SLOPE, NO_POSITION, PAGE_TOKENS, QkvEpilogue},
    operand::{Operands, Role},
};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{
    Routine,
    operands::{PageTable, Target, Views},
    tile::Rows,
};
use crate::{
    pool::Pool,
    simd::{Simd, padded, prefetch},
};

const TILE_PAIRS: usize = TILE_ROWS / 2;

/// The products that an epilogue takes, as items: the tiles of each matrix in turn, or of gate and up together.
#[derive(Clone, Copy)]
pub(super) struct Products {
    epilogue: Epilogue,
    /// Those of each matrix, and then zeros.
    rows: [usize; 3],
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

    /// Starts to fetch the floats that [`Outputs::finish`] would write, if there are any.
    #[inline(always)]
    pub fn fetch(&self, matrix: usize, tile: usize, token: usize) {
        if matrix == 0 || !matches!(self.products.epilogue, Epilogue::Qkv(_)) {
            prefetch(self.floats[0].address(token * self.products.rows[matrix] + tile * TILE_ROWS));
        }
    }

    /// Finishes one token's products of a tile of `matrix`. The gate's wait in the output for up's.
    ///
    /// # Safety
    /// No other thread has the item of this tile for this token.
    #[inline(always)]
    pub unsafe fn finish<S: Simd>(&self, simd: S, matrix: usize, tile: usize, token: usize, products: &Rows) {
        let (rows, first) = (self.products.rows[matrix], tile * TILE_ROWS);
        let count = TILE_ROWS.min(rows - first);
        if let Epilogue::Qkv(qkv) = &self.products.epilogue {
            // SAFETY: the caller has these rows to itself.
            return unsafe { self.finish_qkv(qkv, matrix, first..first + count, token, products) };
        }
        // SAFETY: the caller has these rows to itself.
        let output = unsafe { self.floats[0].part_mut(token * rows + first, count) };
        let product = simd.load(products);
        let result = match self.products.epilogue {
            Epilogue::Add => simd.add(simd.load_padded(output, 0.0), product),
            Epilogue::Gate(activation) if matrix == 1 => {
                simd.mul(activate(simd, activation, simd.load_padded(output, 0.0)), product)
            }
            _ => product,
        };
        simd.store(result, output);
    }

    /// Finishes a tile of Q, K or V as runs of rows that are in one head, and are all rotated or all not.
    ///
    /// # Safety
    /// No other thread has these packed rows of this matrix.
    #[inline(always)]
    unsafe fn finish_qkv(&self, qkv: &QkvEpilogue, matrix: usize, packed: Range<usize>, token: usize, values: &Rows) {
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
            unsafe { self.finish_run(qkv, &run, turns, padded(&values[row - packed.start..], 0.0)) };
            row += len;
        }
    }

    /// # Safety
    /// No other thread has the rows of this run.
    #[inline(always)]
    unsafe fn finish_run(&self, qkv: &QkvEpilogue, run: &Run, turns: Option<[u32; TILE_PAIRS]>, mut values: Rows) {
        let (Run { matrix, token, head, .. }, dim) = (*run, qkv.heads.dim);
        if qkv.bias {
            let bias = &self.bias[self.products.rows[..matrix].iter().sum::<usize>() + head * dim..];
            run.for_each_row(|lane, element| values[lane] += bias[element]);
        }
        if let Some(turns) = turns {
            rotate(&mut values, turns, self.positions[token]);
        }
        let Some(page_table) = self.page_table.as_ref().filter(|_| matrix > 0) else {
            let (output, start) = (self.floats[matrix], token * self.products.rows[matrix] + head * dim);
            // SAFETY: each packed row is a different natural row, and the caller has these to itself.
            return run.for_each_row(|lane, element| unsafe { output.set(start + element, values[lane]) });
        };
        let position = self.positions[token];
        let page = page_table.pages(token, position).and_then(|pages| pages.last().copied());
        let Some(page) = page.filter(|&page| position != NO_POSITION && page_table.holds(page)) else { return };
        let start = ((page as usize * qkv.heads.kv + head) * PAGE_TOKENS + position as usize % PAGE_TOKENS) * dim;
        let (pool, mut narrowed) = (self.pools[matrix - 1], [f16::ZERO; TILE_ROWS]);
        if qkv.cache.is_some_and(|format| format.code(Side::BOTH[matrix - 1]) == KvCode::BF16) {
            narrowed = bytemuck::cast(values.map(bf16::from_f32));
        } else {
            narrowed.convert_from_f32_slice(&values);
        }
        // SAFETY: in any slot, only the thread that has a row writes its element, even if tokens share a slot.
        run.for_each_row(|lane, element| unsafe { pool.set(start + element, narrowed[lane]) });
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

/// Rotates each pair of adjacent rows.
#[inline(always)]
fn rotate(values: &mut Rows, turns: [u32; TILE_PAIRS], position: u32) {
    for ([x, y], turns) in values.as_chunks_mut().0.iter_mut().zip(turns) {
        let (sine, cosine) = sin_cos(position.wrapping_mul(turns));
        (*x, *y) = (*x * cosine - *y * sine, *x * sine + *y * cosine);
    }
}

#[inline(always)]
fn activate<S: Simd>(simd: S, activation: Activation, x: S::Floats) -> S::Floats {
    let negated_argument = match activation {
        Activation::Silu => simd.sub(simd.splat(0.0), x),
        Activation::Gelu => {
            simd.mul(x, simd.mul_add(simd.mul(x, x), simd.splat(-GELU_SLOPE * GELU_CUBIC), simd.splat(-GELU_SLOPE)))
        }
    };
    simd.div(x, simd.add(simd.splat(1.0), simd.exp(negated_argument)))
}

/// The sine and cosine of an angle in 2⁻³² turns, without branches so that a loop of them vectorizes.
#[inline(always)]
fn sin_cos(angle: u32) -> (f32, f32) {
    let quarters = angle.wrapping_add(1 << 29) >> 30;
    let rest = angle.wrapping_sub(quarters << 30) as i32 as f32 * (TAU / (1u64 << 32) as f32);
    let series = |terms: [f32; 5]| terms.into_iter().reduce(|sum, term| sum * (rest * rest) + term).unwrap_or(0.0);
    let sine = rest * series([1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0]);
    let cosine = series([1.0 / 40320.0, -1.0 / 720.0, 1.0 / 24.0, -0.5, 1.0]);
    let (sine, cosine) = if quarters & 1 == 0 { (sine, cosine) } else { (cosine, -sine) };
    if quarters & 2 == 0 { (sine, cosine) } else { (-sine, -cosine) }
}

pub(super) struct Finish<S> {
    pub simd: S,
    pub tokens: usize,
    pub products: Products,
}

impl<S: Simd> Finish<S> {
    /// Gathers a tile of each token's products into packed order, and finishes it.
    ///
    /// # Safety
    /// No other thread has the item of this tile.
    unsafe fn finish_tile(&self, source: &[f32], matrix: usize, tile: usize, outputs: &Outputs<'_>) {
        let (simd, rows) = (self.simd, self.products.rows[matrix]);
        let order =
            if let Epilogue::Qkv(qkv) = self.products.epilogue { qkv.row_order(matrix) } else { RowOrder::Natural };
        // Lanes past the last row repeat it, and are not stored.
        let natural: [usize; TILE_ROWS] = from_fn(|lane| order.source_row((tile * TILE_ROWS + lane).min(rows - 1)));
        for (token, source) in source.chunks_exact(rows).enumerate() {
            let products = natural.map(|row| source[row]);
            simd.vectorize(
                #[inline(always)]
                || {
                    // SAFETY: the caller has this item to itself.
                    unsafe { outputs.finish(simd, matrix, tile, token, &products) }
                },
            );
        }
    }
}

impl<S: Simd> Routine for Finish<S> {
    fn description(&self) -> String {
        format!("a projection's epilogue, {TILE_ROWS} rows an item")
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { tokens, ref products, .. } = *self;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let sources = [0, 1, 2].map(|index| views.read::<f32>(Role::Matrix(index)));
        let outputs = Outputs::new(views, products, tokens);
        pool.split(products.items(), tokens * size_of::<[Rows; 2]>(), |items| {
            while let Some(run) = items.next_run() {
                for (matrix, tiles) in products.tiles(run).into_iter().enumerate() {
                    for tile in tiles {
                        // SAFETY: the pool gives each item to one thread.
                        unsafe { self.finish_tile(sources[matrix], matrix, tile, &outputs) };
                    }
                }
            }
        });
    }
}
