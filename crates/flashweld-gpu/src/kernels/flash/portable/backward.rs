//! The backward pass for any GPU. Both of a block's first products pass through the same shared memory.

use cubecl::prelude::*;

use super::{
    super::{
        Flash,
        dropout::drop_some,
        gradient::{Rows, store_gradient},
        scores::{fetch_mask, lane_rows},
        sizes::Tensor,
        terms::Columns,
        tile::{Tile, folded_heads},
    },
    Tiles,
};
use crate::kernels::collective::filled;

#[cube]
pub fn run(tiles: &mut Tiles, tile: &Tile, #[comptime] config: Flash) {
    let mut outputs = filled::<f32>(0.0f32, comptime![config.lane_outputs()]);
    for head in 0..folded_heads(config) {
        let seen = tile.for_head(head, config);
        let rows = Rows::new(&seen, lane_rows(&seen, config), config);
        for block in tile.first_block..tile.first_block + tile.blocks {
            let key = block * config.block;
            let columns = Columns::in_memory(&seen, key);
            let products = tiles.dots(tile, &seen, key, Tensor::Queries, false);
            let mut probabilities = rows.probabilities(products, &fetch_mask(&rows.rows, key, config), &columns);
            if comptime![config.pass.has_partner()] {
                let mut products = tiles.dots(tile, &seen, key, Tensor::Partner, false);
                rows.differentiate(&mut products, &probabilities, &columns);
                tiles.mix(&mut outputs, &products, &seen, key, Tensor::Keys);
            } else {
                drop_some(&mut probabilities.values, &rows.rows, key, config);
                tiles.mix(&mut outputs, &probabilities.values, &seen, key, Tensor::Values);
            }
        }
    }
    store_gradient(tile, &lane_rows(tile, config), &outputs, Tensor::Output, config);
}
