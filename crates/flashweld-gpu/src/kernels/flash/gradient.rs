//! The arithmetic of the backward pass between its matrix products, for every level of hardware.
//!
//! With `X = Q × Kᵀ` and `Y = dO × Vᵀ`, the probabilities are `P = exp(scores − lse)`, and `dS = P ∘ (Y − delta)`. Then
//! `dQ = dS × K`, `dK = dSᵀ × Q` and `dV = Pᵀ × dO`.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    Flash, Pass,
    dropout::{keeps, kept_factor},
    output::{row_values, store_row},
    place,
    scores::{Row, adjust, cap_slope},
    sizes::{Size, Tensor, size},
    softmax::{deferred_scale, exp2},
    terms::{Columns, DELTA, LOG_SUM, row_term},
    tile::{Tile, lane_column},
};
use crate::kernels::{
    U4,
    cast::store_element,
    collective::filled,
    operands::{Setting, real_setting},
};

/// A lane's rows, as one query head sees them.
#[derive(CubeType)]
pub struct Rows {
    pub rows: Sequence<Row>,
    /// By row and term, where the rows are queries.
    terms: Array<f32>,
    #[cube(comptime)]
    config: Flash,
}

/// A block's probabilities, and the slopes of the soft cap.
#[derive(CubeType)]
pub struct Probabilities {
    pub values: Array<f32>,
    slopes: Array<f32>,
}

#[cube]
impl Rows {
    pub fn new(tile: &Tile, rows: Sequence<Row>, #[comptime] config: Flash) -> Rows {
        let mut terms = filled::<f32>(0.0f32, comptime![2 * config.lane_rows()]);
        #[unroll]
        for index in 0..comptime![if config.pass.is_transposed() { 0 } else { 2 * config.lane_rows() }] {
            terms[index] = row_term(tile, rows.index(comptime![index / 2]), comptime![index % 2].runtime(), config);
        }
        Rows { rows, terms, config }
    }

    /// A term of the query of each of a block's scores.
    fn by_query(&self, #[comptime] term: usize, columns: &Columns) -> Array<f32> {
        let config = comptime![self.config];
        let mut terms = Array::<f32>::new(comptime![config.lane_scores()]);
        #[unroll]
        for four in 0..comptime![config.lane_scores() / 4] {
            if comptime![config.pass.is_transposed()] {
                let pair = columns.pair(term, comptime![four % (config.block / 8)], config);
                #[unroll]
                for own in 0..4usize {
                    terms[comptime![4 * four + own]] = pair.extract(comptime![own % 2]);
                }
            } else {
                #[unroll]
                for index in comptime![4 * four]..comptime![4 * four + 4] {
                    terms[index] = self.terms[comptime![2 * place(index, config.block).0 + term]];
                }
            }
        }
        terms
    }

    pub fn probabilities(&self, products: Array<f32>, fetched: &Array<U4>, columns: &Columns) -> Probabilities {
        let config = comptime![self.config];
        let mut values = products;
        let mut slopes = filled::<f32>(1.0f32, comptime![config.lane_scores()]);
        #[unroll]
        for index in 0..comptime![if config.variant.soft_cap { config.lane_scores() } else { 0 }] {
            slopes[index] = cap_slope(values[index], config);
        }
        adjust(&mut values, &self.rows, fetched, columns.first_key, config);
        let (unit, logarithms) = (deferred_scale(config) * LOG2_E, self.by_query(LOG_SUM, columns));
        #[unroll]
        for index in 0..comptime![config.lane_scores()] {
            let exponent = if comptime![config.variant.has_bias()] {
                (values[index] - logarithms[index]) * unit
            } else {
                fma(values[index], unit, -logarithms[index])
            };
            values[index] = exp2(exponent, config);
        }
        Probabilities { values, slopes }
    }

    /// Turns `Y` into the gradients of the products `X`, but for the scale.
    pub fn differentiate(&self, products: &mut Array<f32>, probabilities: &Probabilities, columns: &Columns) {
        let (config, deltas) = (comptime![self.config], self.by_query(DELTA, columns));
        #[unroll]
        for index in 0..comptime![config.lane_scores()] {
            let (row, column) = comptime![place(index, config.block)];
            let (own, key) = (self.rows.index(row), columns.first_key + lane_column() + column);
            let mut change = products[index];
            if config.variant.dropout {
                change = select(keeps(own, key, config), change * kept_factor(config), 0.0f32);
            }
            let gradient = probabilities.values[index] * (change - deltas[index]);
            if comptime![config.variant.bias_gradient && config.pass == Pass::Queries] {
                store_bias_gradient(&columns.tile, own, key, gradient, config);
            }
            products[index] = if config.variant.soft_cap { gradient * probabilities.slopes[index] } else { gradient };
        }
    }
}

#[cube]
fn store_bias_gradient(tile: &Tile, row: &Row, key: usize, gradient: f32, #[comptime] config: Flash) {
    let (queries, keys) = (size(Size::MaskQueries), size(Size::MaskKeys));
    if row.live && tile.first_dim == 0 && row.query < queries && key < min(keys, tile.keys) {
        let at = ((tile.batch * size(Size::Heads) + row.head) * queries + row.query) * keys + key;
        store_element(Role::BiasGradient, at, gradient, config.variant.dtype);
    }
}

/// Writes one of a tile's gradients.
#[cube]
pub fn store_gradient(
    tile: &Tile,
    rows: &Sequence<Row>,
    sums: &Array<f32>,
    #[comptime] tensor: Tensor,
    #[comptime] config: Flash,
) {
    let of_values = comptime![tensor == Tensor::SecondOutput || config.pass == Pass::Values];
    let factor = if of_values { kept_factor(config) } else { real_setting(Setting::Real) };
    #[unroll]
    for index in 0..comptime![config.lane_rows()] {
        let row = rows.index(index);
        let values = row_values(sums, factor, row.sees_nothing(), index, comptime![config.width(tensor)]);
        store_row(tile, row, &values, tensor, config);
    }
}
