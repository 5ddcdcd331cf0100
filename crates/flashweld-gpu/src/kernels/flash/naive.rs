//! The baseline: a cube for each query and head, which writes all its scores to the workspace and reads them back.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    Flash,
    dropout::keeps,
    output::store_log_sum_exp,
    scores::Row,
    sizes::{Size, Tensor, size},
    softmax::{close_row, probability},
    tile::Tile,
};
use crate::kernels::{
    cast::{load_element, store_element},
    collective::{Reduce, across_cube, cube_index, minus_infinity, plane_results, unit},
    operands::operand,
    ptx,
};

#[cube]
pub fn attend(#[comptime] config: Flash) {
    let (variant, units) = comptime![(config.variant, config.target.row_units())];
    let item = cube_index(config.target);
    ptx::take_turn(config.target);
    let tile = Tile::new(item, config);
    if tile.blocks > 0 {
        let row = Row::new(&tile, 0usize, config);
        let token = tile.token(row.query, config);
        let start = (token * size(Size::Heads) + row.head) * size(Size::Keys);
        let query = tile.query_row(Tensor::Queries, row.query, row.head);
        let mut scores = operand::<f32>(Role::Scratch);
        let mut planes = plane_results(config.target);

        let mut largest = minus_infinity(config.target);
        for key in range_stepped(unit(), tile.keys, units) {
            let key_start = tile.key_row(Tensor::Keys, key, config);
            let mut product = 0.0f32;
            for dim in 0..variant.qk_dim {
                let element = load_element(Role::Keys, key_start + dim, variant.dtype);
                product = fma(load_element(Role::Input, query + dim, variant.dtype), element, product);
            }
            let score = row.windowed(row.masked(row.scaled(product, key, 0usize, config), key, config), key, config);
            scores[start + key] = score;
            largest = max(largest, score);
        }
        let level = across_cube(largest, &mut planes, Reduce::Max, config.target);

        let mut own_sum = 0.0f32;
        for key in range_stepped(unit(), tile.keys, units) {
            scores[start + key] = probability(scores[start + key], level, config);
            own_sum += scores[start + key];
            if variant.dropout {
                scores[start + key] = select(keeps(&row, key, config), scores[start + key], 0.0f32);
            }
        }
        let sum = across_cube(own_sum, &mut planes, Reduce::Sum, config.target);
        let (factor, denominator) = close_row(&tile, &row, level, sum, config);
        sync_storage();

        for dim in range_stepped(unit(), variant.v_dim, units) {
            let mut total = 0.0f32;
            for key in 0..tile.keys {
                let value = load_element(Role::Values, tile.key_row(Tensor::Values, key, config) + dim, variant.dtype);
                total = fma(scores[start + key], value, total);
            }
            let at = tile.query_row(Tensor::Output, row.query, row.head) + dim;
            store_element(Role::Output, at, select(sum == 0.0, 0.0f32, total * factor), variant.dtype);
        }
        if unit() == 0 {
            store_log_sum_exp(
                tile.query_row(Tensor::LogSumExp, row.query, row.head),
                &denominator,
                variant,
                config.target,
            );
        }
    }
}
