//! An epilogue on products that are already in memory, after any RMSNorm of the heads of Q and K.

use std::{array::from_fn, ops::Range};

use flashweld_core::{
    RowOrder,
    layout::TILE_ROWS,
    op::Epilogue,
    operand::{Operands, Role},
};

use super::{
    Routine,
    activations::inverse_rms,
    epilogue::{Outputs, Products},
    operands::Views,
    tile::Rows,
};
use crate::{pool::Pool, simd::Simd};

/// The tiles that go through the tokens together, so that those of a head share its sum of squares.
const BAND_TILES: usize = 16;

pub(super) struct Finish<S> {
    pub simd: S,
    pub tokens: usize,
    pub products: Products,
    pub head_norm: Option<f32>,
}

impl<S: Simd> Finish<S> {
    /// Gathers up to [`BAND_TILES`] tiles of each token's products into packed order, and finishes them.
    ///
    /// # Safety
    /// No other thread has the items of these tiles.
    #[inline(always)]
    unsafe fn finish_band(&self, views: Views<'_>, matrix: usize, tiles: Range<usize>, outputs: &Outputs<'_>) {
        let (simd, rows) = (self.simd, self.products.rows[matrix]);
        let (order, dim) = match self.products.epilogue {
            Epilogue::Qkv(qkv) => (qkv.row_order(matrix), qkv.heads.dim),
            _ => (RowOrder::Natural, rows),
        };
        let epsilon = self.head_norm.filter(|_| matrix < 2);
        let (mut natural, mut heads) = ([[0; TILE_ROWS]; BAND_TILES], [[0; TILE_ROWS]; BAND_TILES]);
        let mut weights = [[0.0; TILE_ROWS]; BAND_TILES];
        for (index, tile) in tiles.clone().enumerate() {
            // Lanes past the last row repeat it, and are not stored.
            natural[index] = from_fn(|lane| order.source_row((tile * TILE_ROWS + lane).min(rows - 1)));
            if epsilon.is_some() {
                let norm = &views.read::<f32>(Role::Norm)[matrix * dim..];
                heads[index] = natural[index].map(|row| row / dim);
                weights[index] = natural[index].map(|row| norm[row % dim]);
            }
        }
        for (token, source) in views.read::<f32>(Role::Matrix(matrix as u8)).chunks_exact(rows).enumerate() {
            let (mut head, mut factor) = (usize::MAX, 0.0);
            for (index, tile) in tiles.clone().enumerate() {
                let mut products = natural[index].map(|row| source[row]);
                if let Some(epsilon) = epsilon {
                    for lane in 0..TILE_ROWS {
                        if heads[index][lane] != head {
                            head = heads[index][lane];
                            factor = inverse_rms(simd, &source[head * dim..][..dim], epsilon);
                        }
                        products[lane] *= factor * weights[index][lane];
                    }
                }
                // SAFETY: the caller has this item to itself.
                unsafe { outputs.finish(simd, matrix, tile, token, &[products]) };
            }
        }
    }
}

impl<S: Simd> Routine for Finish<S> {
    fn description(&self) -> String {
        format!("a projection's epilogue, {TILE_ROWS} rows an item")
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { simd, tokens, ref products, .. } = *self;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let outputs = Outputs::new(views, products, tokens);
        pool.split(products.items(), tokens * size_of::<[Rows; 2]>(), |items| {
            while let Some(run) = items.next_run() {
                for (matrix, tiles) in products.tiles(run).into_iter().enumerate() {
                    for first in tiles.clone().step_by(BAND_TILES) {
                        let band = first..tiles.end.min(first + BAND_TILES);
                        simd.vectorize(
                            #[inline(always)]
                            || {
                                // SAFETY: the pool gives each item to one thread.
                                unsafe { self.finish_band(views, matrix, band, &outputs) }
                            },
                        );
                    }
                }
            }
        });
    }
}
