//! The epilogues as kernels of their own.

use cubecl::prelude::*;
use flashweld_core::{op::Heads, operand::Role};

use super::{
    F2, Program,
    activations::inverse_rms,
    collective::{Reduce, across_lanes, token_and_item, vector2},
    epilogue::{Ending, Pair},
    operands::{operand, read},
    ptx,
};
use crate::Target;

/// An epilogue alone, on products in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Finish {
    pub ending: Ending,
    pub target: Target,
}

impl Program for Finish {
    fn name(&self) -> &'static str {
        "finish"
    }

    fn expand(&self, scope: &Scope) {
        finish::expand(scope, self.ending, self.target);
    }
}

#[cube]
fn finish(#[comptime] ending: Ending, #[comptime] target: Target) {
    let (token, item) = token_and_item(comptime![ending.pairs()], target);
    let wanted = item < comptime![ending.pairs()];
    ptx::take_turn(target);
    if comptime![ending.gate().is_some()] {
        let pair = Pair::begin(wanted, token, 0usize, item, ending);
        if pair.live {
            let at = token * ending.rows + item;
            pair.finish(
                read::<f32>(comptime![Role::Matrix(0)], at),
                read::<f32>(comptime![Role::Matrix(1)], at),
                pair.find_page(),
            );
        }
    } else {
        let kv_rows = comptime![ending.kv_rows()];
        let past_q = 2 * item - ending.rows;
        let matrix = select(2 * item < ending.rows, 0, 1 + past_q / kv_rows);
        let pair = Pair::begin(wanted, token, matrix, select(matrix == 0, 2 * item, past_q % kv_rows), ending);
        let page = pair.find_page();
        let both = products(&pair, token, matrix, ending);
        pair.finish(both.extract(0usize), both.extract(1usize), page);
    }
}

/// A pair's two products in Q, K or V, or zeros if it does not exist.
#[cube]
fn products(pair: &Pair, token: usize, matrix: usize, #[comptime] ending: Ending) -> F2 {
    let mut both = F2::new(0.0f32);
    #[unroll]
    for index in 0..3usize {
        if pair.live && matrix == index {
            let products = operand::<f32>(comptime![Role::Matrix(index as u8)]);
            let start = token * comptime![if index == 0 { ending.rows } else { ending.kv_rows() }];
            both = vector2::<f32>(products[start + pair.first], products[start + pair.second]);
        }
    }
    both
}

/// The QKV epilogue with an RMSNorm of each head of Q and K before it. A plane takes a head.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct NormHeads {
    pub ending: Ending,
    pub target: Target,
}

impl NormHeads {
    fn heads(&self) -> Heads {
        self.ending.qkv().expect("only the QKV epilogue has head norms").heads
    }

    /// The units that a token needs.
    pub fn items(&self) -> usize {
        (self.heads().query + 2 * self.heads().kv) * self.target.plane
    }
}

impl Program for NormHeads {
    fn name(&self) -> &'static str {
        "norm_heads"
    }

    fn expand(&self, scope: &Scope) {
        norm_heads::expand(scope, *self);
    }
}

#[cube]
fn norm_heads(#[comptime] config: NormHeads) {
    let (heads, lanes) = comptime![(config.heads(), config.target.plane)];
    let (token, item) = token_and_item(comptime![config.items()], config.target);
    let past_q = item / lanes - heads.query;
    let matrix = select(item / lanes < heads.query, 0, 1 + past_q / heads.kv);
    let first_row = select(matrix == 0, item / lanes, past_q % heads.kv) * heads.dim;
    ptx::take_turn(config.target);

    let rounds = comptime![(heads.dim / 2).div_ceil(lanes)];
    let mut pairs = Sequence::<Pair>::new();
    let mut weighted = Array::<F2>::new(rounds);
    let mut squares = 0.0f32;
    #[unroll]
    for round in 0..rounds {
        let within = 2 * (comptime![round * lanes] + item % lanes);
        let pair = Pair::begin(matrix < 3 && within < heads.dim, token, matrix, first_row + within, config.ending);
        let mut both = products(&pair, token, matrix, config.ending);
        squares += both.dot(both);
        if pair.live && matrix < 2 {
            let (weights, start) = (operand::<f32>(Role::Norm), matrix * heads.dim - first_row);
            both *= vector2::<f32>(weights[start + pair.first], weights[start + pair.second]);
        }
        weighted[round] = both;
        pairs.push(pair);
    }
    let page = pairs.index(0usize).find_page();
    let factor = inverse_rms(across_lanes::<f32>(squares, 1usize, lanes, Reduce::Sum), heads.dim);
    #[unroll]
    for round in 0..rounds {
        let both = weighted[round] * F2::new(select(matrix < 2, factor, 1.0f32));
        pairs.index(round).finish(both.extract(0usize), both.extract(1usize), page);
    }
}
