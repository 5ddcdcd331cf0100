//! One to three matrices times a batch of tokens, then an epilogue.
//!
//! The first step norms and quantizes each token into the workspace. In the second an item is a tile, or gate's and
//! up's tiles of the same rows, and a thread takes a run of items one matrix after the other: memory delivers one long
//! stream faster than two that take turns.

use std::ops::Range;

use flashweld_core::{
    MatrixShape,
    layout::{GROUP_CODES, TILE_ROWS},
    op::{InputForm, Projection, Rounding},
    operand::{Operands, Role},
};

use super::{
    Routine,
    activations::{Block, normalize, quantize},
    epilogue::{Outputs, Products},
    operands::{Views, scratch_bytes},
    tile::{self, Activations, TILE_TOKENS},
};
use crate::{
    lookahead::{Forecast, Tiles},
    pool::Pool,
    simd::{LANES, Retention, Simd},
};

/// The activations of one pass over the weights, which should stay in a core's second-level cache.
const BATCH_BYTES: usize = 256 << 10;

pub(super) struct Project<S> {
    simd: S,
    tokens: usize,
    /// The tokens of one pass over the weights.
    batch: usize,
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
    pub fn new(simd: S, projection: &Projection) -> Self {
        let Projection { tokens, input, epilogue, ref matrices, .. } = *projection;
        let columns = projection.columns();
        let any = |quantized| matrices.iter().any(|matrix| matrix.weight_type.is_quantized() == quantized);
        let stages_floats = any(false) || matches!(input, InputForm::Normed { .. });
        let float_stride = if stages_floats { columns.next_multiple_of(LANES) } else { 0 };
        let block_stride = if any(true) { columns / GROUP_CODES } else { 0 };
        let token_bytes = if any(false) { float_stride * size_of::<f32>() } else { block_stride * size_of::<Block>() };
        let products = Products::new(epilogue, &projection.rows());
        let item_bytes = matrices.iter().map(MatrixShape::packed_bytes).sum::<usize>() / products.items();
        let mut forecast = Forecast { items: products.items(), item_bytes, ..Forecast::default() };
        for (index, matrix) in matrices.iter().enumerate() {
            let (tile_bytes, first_item) = (matrix.layout().tile_bytes(columns), products.first_item(index));
            forecast.matrices[index] = Tiles { address: 0, tile_bytes, first_item, count: matrix.tiles() };
        }
        Self {
            simd,
            tokens,
            batch: (BATCH_BYTES / token_bytes).max(1).next_multiple_of(TILE_TOKENS).min(tokens),
            input,
            columns,
            float_stride,
            block_stride,
            products,
            forecast,
            matrices: std::array::from_fn(|index| matrices.get(index).copied()),
        }
    }

    /// The first block of the workspace that lies after all the floats.
    fn first_block(&self) -> usize {
        (self.batch * self.float_stride * size_of::<f32>()).div_ceil(size_of::<Block>())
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

    /// Multiplies some tiles of a matrix by the staged tokens, and finishes their products.
    ///
    /// # Safety
    /// No other thread has the items of these tiles.
    #[inline(always)]
    unsafe fn multiply(
        &self,
        matrix: usize,
        tiles: Range<usize>,
        packed: &[u8],
        batch: &Batch<'_>,
        outputs: &Outputs<'_>,
    ) {
        let (Some(shape), tile_bytes) = (&self.matrices[matrix], self.forecast.matrices[matrix].tile_bytes) else {
            return;
        };
        let mut products = [[0.0; TILE_ROWS]; TILE_TOKENS];
        for tile in tiles {
            for slot in (0..batch.count).step_by(TILE_TOKENS) {
                let products = &mut products[..TILE_TOKENS.min(batch.count - slot)];
                let input = Activations {
                    floats: &batch.input.floats[slot * self.float_stride..],
                    blocks: &batch.input.blocks[slot * self.block_stride..],
                    ..batch.input
                };
                tile::multiply(self.simd, shape, &packed[tile * tile_bytes..][..tile_bytes], &input, products);
                for (token, products) in (batch.first + slot..).zip(&*products) {
                    // SAFETY: the caller has this item to itself.
                    unsafe { outputs.finish(self.simd, matrix, tile, token, products) };
                }
            }
        }
    }
}

/// The staged tokens `first..first + count`.
struct Batch<'a> {
    first: usize,
    count: usize,
    input: Activations<'a>,
}

impl<S: Simd> Routine for Project<S> {
    fn description(&self) -> String {
        let activations = if self.block_stride == 0 { "float" } else { "Q8_1" };
        let (together, batch) = (self.tokens.min(TILE_TOKENS), self.batch);
        format!("tiles of {TILE_ROWS} rows × {together} of {batch} tokens a pass, on {activations} activations")
    }

    fn rounding(&self) -> Rounding {
        Rounding::Q8_1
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
        let (floats, blocks, first_block) = (views.scratch::<f32>(), views.scratch::<Block>(), self.first_block());
        let weights = [0, 1, 2].map(|index| views.read::<u8>(Role::Matrix(index)));
        let outputs = Outputs::new(views, &self.products, self.tokens);
        let Forecast { items, item_bytes, .. } = self.forecast;
        for first in (0..self.tokens).step_by(self.batch) {
            let count = self.batch.min(self.tokens - first);
            pool.split(count, self.columns * size_of::<f32>(), |slots| {
                for slot in slots {
                    // SAFETY: only this thread has this slot, and the blocks lie after all the floats.
                    let (floats, blocks) = unsafe {
                        let first_block = first_block + slot * block_stride;
                        (floats.part_mut(slot * float_stride, float_stride), blocks.part_mut(first_block, block_stride))
                    };
                    simd.vectorize(
                        #[inline(always)]
                        || self.stage(views, first + slot, floats, blocks),
                    );
                }
            });
            // SAFETY: nothing writes the workspace until the next batch.
            let (floats, blocks) =
                unsafe { (floats.part(0, count * float_stride), blocks.part(first_block, count * block_stride)) };
            // More tokens read each tile again.
            let retention = if self.tokens <= TILE_TOKENS { pool.retention } else { Retention::Keep };
            let batch =
                Batch { first, count, input: Activations { floats, blocks, float_stride, block_stride, retention } };
            let input = if blocks.is_empty() { bytemuck::cast_slice(floats) } else { bytemuck::cast_slice(blocks) };
            pool.split_reading(input, items, item_bytes * count, move |items| {
                simd.vectorize(
                    #[inline(always)]
                    || {
                        while let Some(run) = items.next_run() {
                            for (matrix, tiles) in self.products.tiles(run).into_iter().enumerate() {
                                // SAFETY: the pool gives each item to one thread.
                                unsafe { self.multiply(matrix, tiles, weights[matrix], &batch, &outputs) };
                            }
                        }
                    },
                );
            });
        }
    }
}
