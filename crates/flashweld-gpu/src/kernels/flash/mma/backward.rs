//! The backward pass on `mma.sync`. With pipelining, the next block arrives in a second stage while this one is used.

use cubecl::prelude::*;

use super::{
    super::{
        Flash, Pass,
        dropout::drop_some,
        gradient::{Rows, store_gradient},
        scores::{fetch_mask, lane_rows},
        sizes::Tensor,
        terms::Columns,
        tile::{Tile, folded_heads},
    },
    Staged, await_copies, dots, mix, stage,
};
use crate::kernels::collective::filled;

/// Starts to copy the `number`-th block of a tile, counted over all the heads that it is seen by.
#[cube]
fn stage_block(base: u32, tile: &Tile, number: usize, #[comptime] config: Flash) {
    let seen = tile.for_head(number / tile.blocks, config);
    let key = (tile.first_block + number % tile.blocks) * config.block;
    stage(stage_base(base, number, config), &seen, key, Tensor::Keys, config);
    stage(stage_base(base, number, config), &seen, key, Tensor::Values, config);
}

#[cube]
fn stage_base(base: u32, number: usize, #[comptime] config: Flash) -> u32 {
    base + (number % comptime![1 + config.pipelined as usize] * comptime![Staged::block_bytes(&config)]) as u32
}

#[cube]
pub fn run(base: u32, tile: &Tile, #[comptime] config: Flash) {
    let (partnered, both) = comptime![(config.pass.has_partner(), config.pass == Pass::KeysAndValues)];
    stage(base, tile, 0usize, Tensor::Queries, config);
    if partnered {
        stage(base, tile, 0usize, Tensor::Partner, config);
    }
    if config.pipelined {
        stage_block(base, tile, 0usize, config);
    }
    let mut outputs = filled::<f32>(0.0f32, comptime![config.lane_outputs()]);
    let mut second = filled::<f32>(0.0f32, comptime![if both { config.width(Tensor::SecondOutput) / 2 } else { 1 }]);
    for head in 0..folded_heads(config) {
        let seen = tile.for_head(head, config);
        let rows = Rows::new(&seen, lane_rows(&seen, config), config);
        for block in 0..tile.blocks {
            let (number, key) = (head * tile.blocks + block, (tile.first_block + block) * config.block);
            await_copies();
            if comptime![!config.pipelined] {
                stage_block(base, tile, number, config);
                await_copies();
            } else if number + 1 < folded_heads(config) * tile.blocks {
                stage_block(base, tile, number + 1, config);
            }
            let (own, columns) = (stage_base(base, number, config), Columns::in_memory(&seen, key));
            let fetched = fetch_mask(&rows.rows, key, config);
            let mut probabilities = rows.probabilities(dots(base, own, Tensor::Queries, config), &fetched, &columns);
            if partnered {
                let mut products = dots(base, own, Tensor::Partner, config);
                rows.differentiate(&mut products, &probabilities, &columns);
                mix(&mut outputs, &products, own + 2 * tile.first_dim as u32, Tensor::Keys, config.slice, config);
            }
            drop_some(&mut probabilities.values, &rows.rows, key, config);
            if both {
                mix(
                    &mut second,
                    &probabilities.values,
                    own,
                    Tensor::Values,
                    comptime![config.width(Tensor::SecondOutput)],
                    config,
                );
            } else if comptime![!partnered] {
                mix(&mut outputs, &probabilities.values, own, Tensor::Values, config.slice, config);
            }
        }
    }
    let rows = lane_rows(tile, config);
    store_gradient(tile, &rows, &outputs, Tensor::Output, config);
    if both {
        store_gradient(tile, &rows, &second, Tensor::SecondOutput, config);
    }
}
