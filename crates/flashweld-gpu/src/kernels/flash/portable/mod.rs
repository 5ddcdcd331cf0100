//! The main loops for any GPU, over either of two ways to multiply.
//!
//! With two passes the forward one is the tiled algorithm: the first finds each row's level, so that the second never rescales.

pub mod cooperative;
pub mod plain;

use cubecl::prelude::*;

use super::{
    Flash, Pass,
    dropout::drop_some,
    gradient::{Rows, store_gradient},
    integer::{fetch_scales, restore, row_terms},
    output::store_tile,
    scores::{adjust, fetch_mask, lane_rows},
    sizes::Tensor,
    softmax::Softmax,
    terms::Columns,
    tile::{Tile, folded_heads},
};
use crate::kernels::{collective::cube_index, ptx};

/// A cube's way to load and multiply, with the sums of its outputs. The whole cube makes each call.
#[cube]
pub trait Products: CubeType + Sized {
    fn open(tile: &Tile, #[comptime] config: Flash) -> Self;

    /// A resident tensor of `tile` times a block of `seen`.
    fn dots(this: &mut Self, tile: &Tile, seen: &Tile, first_key: usize, #[comptime] tensor: Tensor) -> Array<f32>;

    /// Brings the outputs to the levels of the last step, before the next [`Products::mix`].
    fn rescale(this: &mut Self, softmax: &Softmax);

    /// `outputs += weights × block`, for the tile's slice of a streamed tensor. [`Products::dots`] comes between two of these.
    fn mix(this: &mut Self, weights: &Array<f32>, tile: &Tile, first_key: usize, #[comptime] tensor: Tensor);

    fn outputs(this: &mut Self) -> Array<f32>;
}

#[cube]
pub fn attend<P: Products>(#[comptime] config: Flash, #[comptime] passes: usize) {
    let item = cube_index(config.target);
    ptx::take_turn(config.target);
    let tile = Tile::new(item, config);
    if tile.blocks == 0 {
        terminate!();
    }
    let mut products = P::open(&tile, config);
    if comptime![config.pass == Pass::Forward] {
        forward::<P>(&mut products, &tile, passes, config);
    } else {
        backward::<P>(&mut products, &tile, config);
    }
}

#[cube]
fn forward<P: Products>(products: &mut P, tile: &Tile, #[comptime] passes: usize, #[comptime] config: Flash) {
    let rows = lane_rows(tile, config);
    let terms = row_terms(tile, &rows, config);
    let mut softmax = Softmax::new(config);
    for pass in 0..passes {
        softmax.sums[0] = 0.0;
        softmax.sums[1] = 0.0;
        for block in tile.first_block..tile.first_block + tile.blocks {
            let first_key = block * config.block;
            let mut scores = P::dots(products, tile, tile, first_key, Tensor::Queries);
            let columns = Columns::in_memory(tile, first_key);
            let factors = restore(&mut scores, &rows, &terms, &fetch_scales(&columns, config), &columns, config);
            adjust(&mut scores, &rows, &fetch_mask(&rows, first_key, config), first_key, config);
            softmax.step(&mut scores, &factors, config);
            if comptime![passes == 1] || pass == comptime![passes - 1] {
                if comptime![passes == 1] {
                    P::rescale(products, &softmax);
                }
                drop_some(&mut scores, &rows, first_key, config);
                P::mix(products, &scores, tile, first_key, Tensor::Values);
            }
        }
    }
    store_tile(tile, &rows, &softmax, &P::outputs(products), config);
}

#[cube]
fn backward<P: Products>(products: &mut P, tile: &Tile, #[comptime] config: Flash) {
    for head in 0..folded_heads(config) {
        let seen = tile.for_head(head, config);
        let rows = Rows::new(&seen, lane_rows(&seen, config), config);
        for block in tile.first_block..tile.first_block + tile.blocks {
            let key = block * config.block;
            let columns = Columns::in_memory(&seen, key);
            let scores = P::dots(products, tile, &seen, key, Tensor::Queries);
            let mut probabilities = rows.probabilities(scores, &fetch_mask(&rows.rows, key, config), &columns);
            if comptime![config.pass.has_partner()] {
                let mut gradients = P::dots(products, tile, &seen, key, Tensor::Partner);
                rows.differentiate(&mut gradients, &probabilities, &columns);
                P::mix(products, &gradients, &seen, key, Tensor::Keys);
            } else {
                drop_some(&mut probabilities.values, &rows.rows, key, config);
                P::mix(products, &probabilities.values, &seen, key, Tensor::Values);
            }
        }
    }
    store_gradient(tile, &lane_rows(tile, config), &P::outputs(products), Tensor::Output, config);
}
