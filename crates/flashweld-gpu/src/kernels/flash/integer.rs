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
use crate::kernels::{
    F2,
    collective::filled,
    operands::{Setting, real_setting},
};

/// Which terms a call has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Integer {
    /// Whether all the keys of a block have one scale.
    pub block_scales: bool,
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
    /// Whether a row's products with a block need only one factor, which can wait for the exponential.
    pub fn defers_factors(&self) -> bool {
        let plain = |integer: Integer| integer.block_scales && !integer.zero_points && !integer.query_means;
        self.variant.integer.is_some_and(plain)
            && !self.has(KeyMeans::Scores)
            && self.variant.defers_scale()
            && !self.variant.soft_cap
    }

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
                terms[index] =
                    row_term(tile, rows.index(comptime![index / MEANS]), comptime![index % MEANS].runtime(), config);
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

/// Starts to read the scales of a lane's columns. Shared memory answers slowly while `wgmma` reads it too.
#[cube]
pub fn fetch_scales(columns: &Columns, #[comptime] config: Flash) -> Array<F2> {
    let mut scales = filled::<F2>(F2::new(1.0f32), comptime![config.block / 8]);
    if comptime![config.variant.integer.is_some()] {
        let alike = comptime![config.variant.integer.unwrap().block_scales];
        #[unroll]
        for eight in 0..comptime![config.block / 8] {
            scales[eight] = if comptime![alike && eight > 0] { scales[0] } else { columns.pair(SCALE, eight, config) };
        }
    }
    scales
}

/// Adds a term of each column to a block's products, times term `factor` of each row if that is given.
#[cube]
fn add_term(
    scores: &mut Array<f32>,
    terms: &Array<f32>,
    columns: &Columns,
    #[comptime] term: usize,
    #[comptime] factor: Option<usize>,
    #[comptime] config: Flash,
) {
    let mut pairs = Array::<F2>::new(comptime![config.block / 8]);
    #[unroll]
    for eight in 0..comptime![config.block / 8] {
        pairs[eight] = columns.pair(term, eight, config);
    }
    #[unroll]
    for index in 0..comptime![config.lane_scores()] {
        let (row, column) = comptime![place(index, config.block)];
        let addend = pairs[comptime![column / 8]].extract(comptime![column % 2]);
        scores[index] +=
            if comptime![factor.is_some()] { addend * terms[comptime![MEANS * row + factor.unwrap()]] } else { addend };
    }
}

/// A deferred factor must keep the order of a row's products, and must not vanish, since -∞ is multiplied by it.
#[cube]
fn make_positive(scores: &mut Array<f32>, factors: &mut Array<f32>, #[comptime] row: usize, #[comptime] config: Flash) {
    if factors[row] * real_setting(Setting::Real) < f32::MIN_POSITIVE {
        #[unroll]
        for index in 0..comptime![config.lane_scores()] {
            if comptime![place(index, config.block).0 == row] {
                scores[index] *= factors[row];
            }
        }
        factors[row] = 1.0;
    }
}

/// Restores a block's products, but for the factor of each row that it returns, if the kernel defers that.
#[cube]
pub fn restore(
    scores: &mut Array<f32>,
    rows: &Sequence<Row>,
    terms: &Array<f32>,
    scales: &Array<F2>,
    columns: &Columns,
    #[comptime] config: Flash,
) -> Array<f32> {
    let mut factors = filled::<f32>(1.0f32, comptime![config.lane_rows()]);
    if comptime![config.variant.integer.is_some()] {
        let integer = comptime![config.variant.integer.unwrap()];
        #[unroll]
        for index in 0..comptime![config.lane_scores()] {
            let (row, column) = comptime![place(index, config.block)];
            if comptime![config.has_matrices()] {
                scores[index] = f32::cast_from(i32::reinterpret(scores[index]));
            }
            let (own, other) =
                (terms[comptime![MEANS * row + SCALE]], scales[comptime![column / 8]].extract(comptime![column % 2]));
            if comptime![config.defers_factors()] {
                factors[row] = own * other;
            } else if comptime![integer.block_scales] {
                scores[index] *= own * other;
            } else {
                scores[index] = scores[index] * other * own;
            }
        }
        #[unroll]
        for row in 0..comptime![if config.defers_factors() { config.lane_rows() } else { 0 }] {
            make_positive(scores, &mut factors, row, config);
        }
        if comptime![integer.query_means] {
            add_term(scores, terms, columns, MEANS, comptime![None], config);
        }
        if comptime![integer.zero_points] {
            add_term(scores, terms, columns, OFFSET, comptime![Some(SUM)], config);
            add_term(scores, terms, columns, SUM, comptime![Some(OFFSET)], config);
        }
        #[unroll]
        for index in 0..comptime![if config.has(KeyMeans::Scores) { config.lane_scores() } else { 0 }] {
            let term = MEANS + columns.first_key / size(Size::CentredKeys);
            scores[index] += row_term(&columns.tile, rows.index(comptime![place(index, config.block).0]), term, config);
        }
    }
    factors
}
