//! The small launches of the backward pass: each query's [terms](super::terms) and the sinks' gradients.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    Variant,
    sizes::{Size, Tensor, row_start, size},
    terms::{DELTA, LOG_SUM},
};
use crate::{
    Target,
    kernels::{
        PLAIN_UNITS, Program, U4,
        cast::load_element,
        collective::{Reduce, across_cube, across_lanes, cube_index, minus_infinity, plane_results, unit, unpack_pair},
        operands::{operand, read, token_count},
        ptx,
    },
};

/// Eight adjacent lanes, or a plane if that is less, take a row. The launch's tokens are the queries of the whole batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Deltas {
    pub variant: Variant,
    /// Whether rows are read 16 bytes at a time.
    pub vectors: bool,
    pub target: Target,
}

impl Deltas {
    pub fn lanes(&self) -> usize {
        self.target.plane.min(8)
    }
}

impl Program for Deltas {
    fn name(&self) -> &'static str {
        "attention_deltas"
    }

    fn expand(&self, scope: &Scope) {
        deltas::expand(scope, *self);
    }
}

#[cube]
fn term_at(term: usize, head: usize, token: usize) -> usize {
    (term * size(Size::Heads) + head) * token_count() + token
}

#[cube]
fn deltas(#[comptime] config: Deltas) {
    let lanes = comptime![config.lanes()];
    let wanted = cube_index(config.target) * comptime![PLAIN_UNITS / lanes] + unit() / lanes;
    let row = min(wanted, token_count() * size(Size::Heads) - 1);
    let (token, head) = (row % token_count(), row / token_count());
    let (batch, query) = (token / size(Size::Queries), token % size(Size::Queries));
    let (output, gradient) =
        (row_start(Tensor::Output, batch, query, head), row_start(Tensor::Partner, batch, query, head));
    ptx::take_turn(config.target);
    let mut sum = 0.0f32;
    if config.vectors {
        #[unroll]
        for round in 0..comptime![(config.variant.v_dim / 8).div_ceil(lanes)] {
            let vector = comptime![round * lanes] + unit() % lanes;
            if vector < comptime![config.variant.v_dim / 8] {
                let left = read::<U4>(Role::Output, output / 8 + vector);
                let right = read::<U4>(comptime![Tensor::Partner.role()], gradient / 8 + vector);
                #[unroll]
                for word in 0..4usize {
                    let products = unpack_pair(left.extract(word), config.variant.dtype)
                        * unpack_pair(right.extract(word), config.variant.dtype);
                    sum += products.extract(0usize) + products.extract(1usize);
                }
            }
        }
    } else {
        for dim in range_stepped(unit() % lanes, config.variant.v_dim, lanes) {
            let right = load_element(comptime![Tensor::Partner.role()], gradient + dim, config.variant.dtype);
            sum = fma(load_element(Role::Output, output + dim, config.variant.dtype), right, sum);
        }
    }
    let delta = across_lanes::<f32>(sum, 1usize, lanes, Reduce::Sum);
    if wanted == row && unit() % lanes == 0 {
        let logarithm = read::<f32>(Role::LogSumExp, row_start(Tensor::LogSumExp, batch, query, head));
        let sees_nothing = u32::reinterpret(logarithm) == u32::reinterpret(minus_infinity(config.target));
        let mut terms = operand::<f32>(Role::RowTerms);
        terms[term_at(LOG_SUM.runtime(), head, token)] =
            select(sees_nothing, -logarithm, logarithm * comptime![config.variant.log_unit()]);
        terms[term_at(DELTA.runtime(), head, token)] = delta;
    }
}

/// A cube sums over all the queries of a head, in a fixed order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SinkGradients {
    pub variant: Variant,
    pub target: Target,
}

impl Program for SinkGradients {
    fn name(&self) -> &'static str {
        "sink_gradients"
    }

    fn units(&self) -> usize {
        self.target.row_units()
    }

    fn expand(&self, scope: &Scope) {
        sink_gradients::expand(scope, self.variant, self.target);
    }
}

#[cube]
fn sink_gradients(#[comptime] variant: Variant, #[comptime] target: Target) {
    let head = cube_index(target);
    ptx::take_turn(target);
    let mut first = 0usize;
    let mut end = token_count();
    if variant.packed_queries {
        end = min(read::<u32>(Role::QueryOffsets, size(Size::Batch)) as usize, end);
        first = min(read::<u32>(Role::QueryOffsets, 0usize) as usize, end);
    }
    let sink = read::<f32>(Role::Sinks, head) * comptime![variant.log_unit()];
    let mut sum = 0.0f32;
    for token in range_stepped(first + unit(), end, comptime![target.row_units()]) {
        let share = ((sink - read::<f32>(Role::RowTerms, term_at(LOG_SUM.runtime(), head, token)))
            * comptime![variant.log_unit().recip()])
        .exp();
        sum = fma(-share, read::<f32>(Role::RowTerms, term_at(DELTA.runtime(), head, token)), sum);
    }
    let total = across_cube(sum, &mut plane_results(target), Reduce::Sum, target);
    if unit() == 0 {
        let mut gradients = operand::<f32>(Role::SinkGradient);
        gradients[head] = total;
    }
}
