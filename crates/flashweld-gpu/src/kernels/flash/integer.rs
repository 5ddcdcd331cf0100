//! From the integer products of codes to the products of the queries and keys that they stand for.
//!
//! With `q = s·a + o + m` and `k = t·b + p + n`, where `m` and `n` are means, `q·k` is
//! `s·t·(a·b) + p·Σ(s·a) + o·Σ(t·b + p) + m·(k − n) + q·n`. All but `a·b` are [terms](super::terms).

use cubecl::prelude::*;

use super::{
    Flash, place,
    scores::Row,
    sizes::{Size, size},
    terms::{Columns, MEANS, OFFSET, SCALE, SUM, row_term},
    tile::Tile,
};
use crate::kernels::collective::filled;

/// Which terms a call has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Integer {
    pub zero_points: bool,
    pub query_means: bool,
    pub key_means: KeyMeans,
}

/// What becomes of a query's products with the keys' means.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum KeyMeans {
    None,
    /// There is one, which shifts all its scores alike, and so only its softmax's level.
    Level,
    /// They are added to each score.
    Scores,
}

impl Flash {
    fn has(&self, key_means: KeyMeans) -> bool {
        self.variant.integer.is_some_and(|integer| integer.key_means == key_means)
    }
}

/// The terms of a lane's rows, by row and term. Without integers there are none.
#[cube]
pub fn row_terms(tile: &Tile, rows: &Sequence<Row>, #[comptime] config: Flash) -> Array<f32> {
    let mut terms = filled::<f32>(0.0f32, comptime![MEANS * config.lane_rows()]);
    if comptime![config.variant.integer.is_some()] {
        #[unroll]
        for index in 0..comptime![MEANS * config.lane_rows()] {
            if comptime![index % MEANS == SCALE || config.variant.integer.unwrap().zero_points] {
                terms[index] = row_term(tile, rows.index(comptime![index / MEANS]), comptime![index % MEANS].runtime(), config);
            }
        }
    }
    terms
}

/// What a row's products lack if its keys' mean only shifts its level.
#[cube]
pub fn level_shift(tile: &Tile, row: &Row, #[comptime] config: Flash) -> f32 {
    if comptime![config.has(KeyMeans::Level)] { row_term(tile, row, MEANS.runtime(), config) } else { 0.0f32.runtime() }
}

/// Restores a block's products. Matrix instructions leave their bits as integers.
#[cube]
pub fn restore(scores: &mut Array<f32>, rows: &Sequence<Row>, terms: &Array<f32>, columns: &Columns, #[comptime] config: Flash) {
    if comptime![config.variant.integer.is_some()] {
        let integer = comptime![config.variant.integer.unwrap()];
        let mut means = filled::<f32>(0.0f32, comptime![config.lane_rows()]);
        #[unroll]
        for row in 0..comptime![if config.has(KeyMeans::Scores) { config.lane_rows() } else { 0 }] {
            means[row] = row_term(&columns.tile, rows.index(row), MEANS + columns.first_key / size(Size::CentredKeys), config);
        }
        #[unroll]
        for eight in 0..comptime![config.block / 8] {
            let scales = columns.pair(SCALE, eight, config);
            let offsets = if comptime![integer.zero_points] { columns.pair(OFFSET, eight, config) } else { scales };
            let sums = if comptime![integer.zero_points] { columns.pair(SUM, eight, config) } else { scales };
            let addends = if comptime![integer.query_means] { columns.pair(MEANS, eight, config) } else { scales };
            #[unroll]
            for own in 0..comptime![4 * config.subtiles] {
                let (index, side) = comptime![(own / 4 * config.block / 2 + 4 * eight + own % 4, own % 2)];
                let row = comptime![place(index, config.block).0];
                let mut score = scores[index];
                if comptime![config.has_matrices()] {
                    score = f32::cast_from(i32::reinterpret(score));
                }
                score *= scales.extract(side);
                if comptime![integer.query_means] {
                    score = fma(score, terms[comptime![MEANS * row + SCALE]], addends.extract(side));
                } else {
                    score *= terms[comptime![MEANS * row + SCALE]];
                }
                if comptime![integer.zero_points] {
                    score = fma(terms[comptime![MEANS * row + SUM]], offsets.extract(side), score);
                    score = fma(terms[comptime![MEANS * row + OFFSET]], sums.extract(side), score);
                }
                scores[index] = if comptime![config.has(KeyMeans::Scores)] { score + means[row] } else { score };
            }
        }
    }
}
