//! One to three matrices times a batch of tokens, then an epilogue.
//!
//! The first step norms and quantizes each token into the workspace. In the second an item is a tile, or gate's and
//! up's tiles of the same rows, and a thread takes a run of items one matrix after the other: memory delivers one long
//! stream faster than two that take turns. With more than a few tokens, an item is a strip of tiles and a span of tokens.

use std::ops::Range;

use flashweld_core::{
    MatrixShape,
    layout::{GROUP_CODES, TILE_ROWS},
    op::{Epilogue, InputForm, Projection, QkvEpilogue, Rounding},
    operand::{Operands, Role},
};

use super::{
    Routine,
    activations::{Block, normalize, quantize},
    epilogue::{Outputs, Products},
    operands::{Target, Views, scratch_bytes},
    strip::{self, SPAN_TOKENS, STRIP_ROWS, STRIP_TILES, STRIP_TOKENS, Scratch, StripRows},
    tile::{self, Activations, TILE_TOKENS},
};
use crate::{
    lookahead::{Forecast, Tiles},
    pool::Pool,
    simd::{LANES, Simd},
};

/// The activations that are staged at a time, which should stay in the last-level cache.
const BATCH_BYTES: usize = 8 << 20;
/// How many tokens ahead of a strip's products their outputs are fetched.
const OUTPUTS_AHEAD: usize = 2 * STRIP_TOKENS;

pub(super) struct Project<S> {
    simd: S,
    tokens: usize,
    /// The tokens that are staged at a time.
    batch: usize,
    /// The threads that can work on strips, each of which has a [`Scratch`] at the start of the workspace.
    strip_threads: usize,
    input: InputForm,
    columns: usize,
    /// The floats and the blocks that the workspace holds for each token. Either may be 0.
    float_stride: usize,
    block_stride: usize,
    products: Products,
    matrices: [Option<MatrixShape>; 3],
    /// Without addresses.
    forecast: Forecast,
}

impl<S: Simd> Project<S> {
    pub fn new(simd: S, projection: &Projection, threads: usize) -> Self {
        let Projection { tokens, input, epilogue, ref matrices, .. } = *projection;
        let columns = projection.columns();
        let any = |quantized| matrices.iter().any(|matrix| matrix.weight_type.is_quantized() == quantized);
        let stages_floats = any(false) || matches!(input, InputForm::Normed { .. });
        let float_stride = if stages_floats { columns.next_multiple_of(LANES) } else { 0 };
        let block_stride = if any(true) { columns / GROUP_CODES } else { 0 };
        let token_bytes = float_stride * size_of::<f32>() + block_stride * size_of::<Block>();
        let products = Products::new(epilogue, &projection.rows());
        let item_bytes = matrices.iter().map(MatrixShape::packed_bytes).sum::<usize>() / products.items();
        let mut forecast = Forecast { items: products.items(), item_bytes, ..Forecast::default() };
        for (index, matrix) in matrices.iter().enumerate() {
            let (tile_bytes, first_item) = (matrix.layout().tile_bytes(columns), products.first_item(index));
            forecast.matrices[index] = Tiles { address: 0, tile_bytes, first_item, count: matrix.tiles() };
        }
        let mut most_tokens = (BATCH_BYTES / token_bytes).max(TILE_TOKENS);
        if let Epilogue::Qkv(QkvEpilogue { cache: Some(_), .. }) = epilogue {
            // Tokens may name one slot of the cache, so two threads must never have the same rows.
            most_tokens = most_tokens.min(SPAN_TOKENS);
        }
        let batch = even_share(tokens, most_tokens);
        let strip_items = batch.div_ceil(SPAN_TOKENS) * products.with_item_rows(STRIP_ROWS).items();
        Self {
            simd,
            tokens,
            batch,
            strip_threads: if batch > tile::most_tokens::<S>() { threads.min(strip_items) } else { 0 },
            input,
            columns,
            float_stride,
            block_stride,
            products,
            forecast,
            matrices: std::array::from_fn(|index| matrices.get(index).copied()),
        }
    }

    /// The first float of the workspace that lies after every [`Scratch`].
    fn first_float(&self) -> usize {
        self.strip_threads * size_of::<Scratch>() / size_of::<f32>()
    }

    /// The first block of the workspace that lies after all the floats.
    fn first_block(&self) -> usize {
        ((self.first_float() + self.batch * self.float_stride) * size_of::<f32>()).div_ceil(size_of::<Block>())
    }

    /// Puts `token` into a slot of the workspace, in the forms that the matrices take.
    #[inline(always)]
    fn stage(&self, views: Views<'_>, token: usize, floats: &mut [f32], blocks: &mut [Block]) {
        if self.input == InputForm::Quantized {
            let first = token * blocks.len();
            let (codes, scales) = (&views.read(Role::Codes)[first..], &views.read(Role::CodeScales)[first..]);
            for ((block, codes), &scales) in blocks.iter_mut().zip(codes).zip(scales) {
                *block = Block::from_codes(codes, scales);
            }
            return;
        }
        let mut values = &views.read::<f32>(Role::Input)[token * self.columns..][..self.columns];
        if let Some((floats, padding)) = floats.split_at_mut_checked(self.columns) {
            match self.input {
                InputForm::Normed { epsilon } => normalize(self.simd, values, views.read(Role::Norm), epsilon, floats),
                _ => floats.copy_from_slice(values),
            }
            padding.fill(0.0);
            values = floats;
        }
        if !blocks.is_empty() {
            quantize(self.simd, values, |index, block| blocks[index] = block);
        }
    }

    /// Streams each tile past a few tokens.
    fn multiply_tiles(&self, batch: Batch<'_>, pool: &mut Pool) {
        let (simd, Forecast { items, item_bytes, .. }) = (self.simd, self.forecast);
        let Activations { floats, blocks, .. } = batch.input;
        let input = if blocks.is_empty() { bytemuck::cast_slice(floats) } else { bytemuck::cast_slice(blocks) };
        pool.split_reading(input, items, item_bytes * batch.count, move |items| {
            simd.vectorize(
                #[inline(always)]
                || {
                    let products = &mut [[0.0; TILE_ROWS]; TILE_TOKENS][..batch.count];
                    while let Some(run) = items.next_run() {
                        for (matrix, tiles) in self.products.tiles(run).into_iter().enumerate() {
                            let Some(shape) = &self.matrices[matrix] else { continue };
                            for tile in tiles {
                                let packed = self.packed(&batch, matrix, tile..tile + 1);
                                tile::multiply(simd, shape, packed, &batch.input, products);
                                for (token, products) in (batch.first..).zip(&*products) {
                                    // SAFETY: the pool gives each item to one thread.
                                    unsafe { batch.outputs.finish(simd, matrix, tile, token, &[*products]) };
                                }
                            }
                        }
                    }
                },
            );
        });
    }

    /// Multiplies each strip by each span of the tokens. The items of a span are consecutive.
    fn multiply_strips(&self, batch: Batch<'_>, scratch: Target<'_, Scratch>, pool: &mut Pool) {
        let products = self.products.with_item_rows(STRIP_ROWS);
        let (strips, span) = (products.items(), even_share(batch.count, SPAN_TOKENS).next_multiple_of(STRIP_TOKENS));
        pool.split(batch.count.div_ceil(span) * strips, STRIP_TILES * self.forecast.item_bytes * span, |items| {
            // SAFETY: only this thread has its number, and the staged tokens lie after every `Scratch`.
            let scratch = unsafe { &mut scratch.part_mut(items.thread(), 1)[0] };
            while let Some(run) = items.next_run() {
                for index in run.start / strips..run.end.div_ceil(strips) {
                    let slots = index * span..batch.count.min((index + 1) * span);
                    let within = run.start.saturating_sub(index * strips)..run.end - index * strips;
                    for (matrix, strips) in products.tiles(within).into_iter().enumerate() {
                        for strip in strips {
                            // SAFETY: the pool gives each item to one thread.
                            unsafe { self.multiply_strip(&batch, matrix, strip, slots.clone(), scratch) };
                        }
                    }
                }
            }
        });
    }

    /// # Safety
    /// No other thread has the item of this strip and these slots.
    unsafe fn multiply_strip(
        &self,
        batch: &Batch<'_>,
        matrix: usize,
        strip: usize,
        slots: Range<usize>,
        scratch: &mut Scratch,
    ) {
        let (simd, Some(shape)) = (self.simd, &self.matrices[matrix]) else { return };
        let tiles = strip * STRIP_TILES..shape.tiles().min((strip + 1) * STRIP_TILES);
        let (first, outputs) = (batch.first + slots.start, &batch.outputs);
        let finish = |tokens: Range<usize>, products: &[StripRows]| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for (token, products) in tokens.zip(products) {
                        outputs.fetch(matrix, tiles.start * TILE_ROWS, STRIP_ROWS, first + token + OUTPUTS_AHEAD);
                        // SAFETY: the caller has this item to itself.
                        unsafe { outputs.finish(simd, matrix, tiles.start, first + token, products) };
                    }
                },
            );
        };
        let (packed, input) = (self.packed(batch, matrix, tiles.clone()), batch.input.skip(slots.start));
        strip::multiply(simd, shape, packed, &input, slots.len(), scratch, &finish);
    }

    #[inline(always)]
    fn packed<'a>(&self, batch: &Batch<'a>, matrix: usize, tiles: Range<usize>) -> &'a [u8] {
        let tile_bytes = self.forecast.matrices[matrix].tile_bytes;
        &batch.weights[matrix][tiles.start * tile_bytes..tiles.end * tile_bytes]
    }
}

/// The size of the fewest, nearly equal parts of `total` that are no larger than `limit`.
fn even_share(total: usize, limit: usize) -> usize {
    total.div_ceil(total.div_ceil(limit))
}

/// The staged tokens `first..first + count`, what multiplies them, and where the products go.
struct Batch<'a> {
    first: usize,
    count: usize,
    input: Activations<'a>,
    weights: [&'a [u8]; 3],
    outputs: Outputs<'a>,
}

impl<S: Simd> Routine for Project<S> {
    fn description(&self) -> String {
        let activations = if self.block_stride == 0 { "float" } else { "Q8_1" };
        match self.batch {
            batch if batch <= tile::most_tokens::<S>() => {
                format!("tiles of {TILE_ROWS} rows × {batch} tokens, on {activations} activations")
            }
            batch => {
                format!("strips of {STRIP_ROWS} rows × {STRIP_TOKENS} of {batch} tokens, on {activations} activations")
            }
        }
    }

    fn rounding(&self) -> Rounding {
        if self.block_stride == 0 { Rounding::None } else { Rounding::Q8_1 }
    }

    fn scratch_bytes(&self) -> usize {
        scratch_bytes((self.first_block() + self.batch * self.block_stride) * size_of::<Block>())
    }

    fn weight_bytes(&self) -> usize {
        self.forecast.items * self.forecast.item_bytes
    }

    fn forecast(&self, operands: &Operands) -> Option<Forecast> {
        let mut forecast = self.forecast;
        for (index, tiles) in (0..).zip(&mut forecast.matrices) {
            tiles.address = operands.get(Role::Matrix(index)).map_or(0, |span| span.address() as usize);
        }
        Some(forecast)
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { simd, float_stride, block_stride, .. } = *self;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (floats, blocks) = (views.scratch::<f32>(), views.scratch::<Block>());
        let (first_float, first_block) = (self.first_float(), self.first_block());
        let weights = [0, 1, 2].map(|index| views.read::<u8>(Role::Matrix(index)));
        let outputs = Outputs::new(views, &self.products, self.tokens);
        for first in (0..self.tokens).step_by(self.batch) {
            let count = self.batch.min(self.tokens - first);
            pool.split(count, self.columns * size_of::<f32>(), |slots| {
                for slot in slots {
                    // SAFETY: only this thread has this slot, and the blocks lie after all the floats.
                    let (floats, blocks) = unsafe {
                        let (first_float, first_block) =
                            (first_float + slot * float_stride, first_block + slot * block_stride);
                        (floats.part_mut(first_float, float_stride), blocks.part_mut(first_block, block_stride))
                    };
                    simd.vectorize(
                        #[inline(always)]
                        || self.stage(views, first + slot, floats, blocks),
                    );
                }
            });
            // SAFETY: nothing writes the workspace until the next batch.
            let (floats, blocks) = unsafe {
                (floats.part(first_float, count * float_stride), blocks.part(first_block, count * block_stride))
            };
            let input = Activations { floats, blocks, float_stride, block_stride, retention: pool.retention };
            let batch = Batch { first, count, input, weights, outputs };
            if count <= tile::most_tokens::<S>() {
                self.multiply_tiles(batch, pool)
            } else {
                self.multiply_strips(batch, views.scratch(), pool)
            }
        }
    }
}
