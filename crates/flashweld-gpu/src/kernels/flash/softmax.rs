//! The online softmax of a lane's rows.
//!
//! Probabilities are taken against a *level*, which follows the row's maximum only when that has risen well above it.
//! So the outputs are seldom rescaled, and the result is the same, since the sum uses the same level. A kernel can even
//! leave out the maximum: it tries the levels that it has, and [raises](Softmax::raise) them only where the sums overflow.

use std::f32::consts::{LN_2, LOG2_E};

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    Flash,
    dropout::kept_factor,
    integer::level_shift,
    place,
    scores::{Row, outer_scale},
    tile::Tile,
};
use crate::Target;
use crate::kernels::{
    U4,
    collective::{Reduce, across_lanes, filled, minus_infinity},
    operands::{Setting, read, real_setting},
    ptx,
};

/// A level rises only for a probability above two to this power.
const HEADROOM: f32 = 8.0;
/// A lane's sum over a block is below this unless one of its 32 probabilities is that large. It is within f16's range.
const OVERFLOW: f32 = 8192.0;
/// Above this exponent, a level's own rounding would show if it were multiplied before it is subtracted.
const LARGE_EXPONENT: f32 = 512.0;

#[cube]
pub fn exp2(x: f32, #[comptime] config: Flash) -> f32 {
    if comptime![config.target.cuda.is_some()] { ptx::fast_exp2(x) } else { (x * LN_2).exp() }
}

/// What scores and levels must still be multiplied by.
#[cube]
pub fn deferred_scale(#[comptime] config: Flash) -> f32 {
    if comptime![config.variant.defers_scale()] { outer_scale(config) } else { 1.0f32.runtime() }
}

/// A score times its row's factor, rounded as the level was, and so not fused with what follows.
#[cube]
fn rounded_product(score: f32, factor: f32, #[comptime] config: Flash) -> f32 {
    if comptime![config.defers_factors()] { fma(score, factor, 0.0f32) } else { score }
}

/// A level that can be subtracted from -∞.
#[cube]
fn finite(level: f32, #[comptime] config: Flash) -> f32 {
    select(level > minus_infinity(config.target), level, 0.0f32)
}

#[cube]
pub fn probability(score: f32, level: f32, #[comptime] config: Flash) -> f32 {
    exp2((score - finite(level, config)) * (deferred_scale(config) * LOG2_E), config)
}

/// A softmax's denominator, `sum * exp(level)`. The two stay apart, since a huge level would swallow the sum's logarithm.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Denominator {
    pub level: f32,
    pub sum: f32,
}

#[cube]
impl Denominator {
    pub fn logarithm(&self, #[comptime] target: Target) -> f32 {
        select(self.sum == 0.0, minus_infinity(target), self.level + self.sum.ln())
    }
}

/// Adds the sink to a row's whole sum. Returns what its outputs are multiplied by, and its denominator.
#[cube]
pub fn close_row(tile: &Tile, row: &Row, level: f32, sum: f32, #[comptime] config: Flash) -> (f32, Denominator) {
    let mut own = level * deferred_scale(config);
    if comptime![config.variant.integer.is_some()] {
        own = fma(level_shift(tile, row, config), real_setting(Setting::Real), own);
    }
    let mut top = own;
    let mut share = 1.0f32;
    let mut total = sum;
    if config.variant.sinks {
        if tile.split == 0 {
            let sink = read::<f32>(Role::Sinks, row.head);
            top = max(own, sink);
            share = (own - finite(top, config)).exp();
            total = fma(sum, share, (sink - finite(top, config)).exp());
        }
    }
    (select(sum == 0.0, 0.0f32, share / total * kept_factor(config)), Denominator { level: top, sum: total })
}

/// The level of each of a lane's rows, and its sum over the lane's own columns.
#[derive(CubeType)]
pub struct Softmax {
    pub levels: Array<f32>,
    pub sums: Array<f32>,
    /// What the last step's change of level asks the outputs to be multiplied by.
    carried: Array<f32>,
}

#[cube]
impl Softmax {
    pub fn new(#[comptime] config: Flash) -> Softmax {
        let rows = comptime![config.lane_rows()];
        Softmax {
            levels: filled::<f32>(minus_infinity(config.target), rows),
            sums: filled::<f32>(0.0f32, rows),
            carried: filled::<f32>(1.0f32, rows),
        }
    }

    /// Turns a block's scores, which each row's positive factor has yet to multiply, into probabilities.
    pub fn step(&mut self, scores: &mut Array<f32>, factors: &Array<f32>, #[comptime] config: Flash) {
        let exponents = self.raise(scores, factors, &filled::<bool>(true, comptime![config.lane_rows()]), config);
        let sums = exponents.exponentiate(scores, config);
        self.add(&sums, config);
    }

    /// The exponents at the present levels, which are right unless [`Softmax::overflows`] says otherwise.
    pub fn exponents(&self, factors: &Array<f32>, #[comptime] config: Flash) -> Exponents {
        let (rows, unit) = (comptime![config.lane_rows()], deferred_scale(config) * LOG2_E);
        let mut exponents = Exponents { units: Array::<f32>::new(rows), levels: Array::<f32>::new(rows) };
        #[unroll]
        for row in 0..rows {
            exponents.units[row] = unit * factors[row];
            exponents.levels[row] = self.levels[row] * unit;
        }
        exponents
    }

    /// Whether a row's level will not do for a block, by this lane's sum. That is so until it has seen a key.
    pub fn overflows(&self, sum: f32, #[comptime] row: usize, #[comptime] config: Flash) -> bool {
        !((sum <= OVERFLOW) & ((self.levels[row] * (deferred_scale(config) * LOG2_E)).abs() <= LARGE_EXPONENT))
    }

    pub fn add(&mut self, sums: &Array<f32>, #[comptime] config: Flash) {
        #[unroll]
        for row in 0..comptime![config.lane_rows()] {
            self.sums[row] += sums[row];
        }
    }

    /// Raises the levels of those `wanted` rows whose scores are well above them. Huge levels are subtracted here.
    pub fn raise(
        &mut self,
        scores: &mut Array<f32>,
        factors: &Array<f32>,
        wanted: &Array<bool>,
        #[comptime] config: Flash,
    ) -> Exponents {
        let rows = comptime![config.lane_rows()];
        let mut largest = filled::<f32>(minus_infinity(config.target), comptime![2 * rows]);
        #[unroll]
        for index in 0..comptime![config.lane_scores()] {
            let chain = comptime![2 * place(index, config.block).0 + index % 2];
            largest[chain] = if comptime![index % (config.block / 2) < 4] {
                scores[index]
            } else {
                max(largest[chain], scores[index])
            };
        }
        let unit = deferred_scale(config) * LOG2_E;
        let mut exponents = Array::<f32>::new(rows);
        let mut subtracted = Array::<f32>::new(rows);
        let mut early = Array::<f32>::new(rows);
        let mut units = Array::<f32>::new(rows);
        let mut any_large = false;
        #[unroll]
        for row in 0..rows {
            let top = across_lanes::<f32>(max(largest[2 * row], largest[2 * row + 1]), 1usize, 4usize, Reduce::Max)
                * factors[row];
            let old = self.levels[row];
            let rises = wanted[row] && top > old && (top - old) * unit > HEADROOM;
            self.levels[row] = select(rises, top, old);
            self.carried[row] = select(rises, probability(old, top, config), 1.0f32);
            self.sums[row] *= self.carried[row];
            // Each row decides for itself, so that its bits do not depend on the lane's other rows.
            let level = finite(self.levels[row], config);
            let large = (level * unit).abs() > LARGE_EXPONENT;
            exponents[row] = select(large, 0.0f32, level * unit);
            subtracted[row] = select(large, level, 0.0f32);
            units[row] = select(large, unit, unit * factors[row]);
            early[row] = select(large, factors[row], 1.0f32);
            any_large = any_large || large;
        }
        if any_large {
            #[unroll]
            for index in 0..comptime![config.lane_scores()] {
                let row = comptime![place(index, config.block).0];
                scores[index] = rounded_product(scores[index], early[row], config) - subtracted[row];
            }
        }
        Exponents { units, levels: exponents }
    }

    /// Whether the last step changed a level.
    pub fn has_risen(&self, #[comptime] config: Flash) -> bool {
        let mut risen = false;
        #[unroll]
        for row in 0..comptime![config.lane_rows()] {
            risen = risen || self.carried[row] != 1.0;
        }
        risen
    }

    /// The factor of the lane's `index`-th output.
    pub fn carry(&self, #[comptime] index: usize, #[comptime] config: Flash) -> f32 {
        self.carried[comptime![place(index, config.slice).0]]
    }

    /// Brings outputs to the levels of the last step.
    pub fn rescale(&self, outputs: &mut Array<f32>, #[comptime] config: Flash) {
        if self.has_risen(config) {
            #[unroll]
            for index in 0..comptime![config.lane_outputs()] {
                outputs[index] *= self.carry(index, config);
            }
        }
    }
}

/// A probability is two to the power `score * unit - level`, with those of its row.
#[derive(CubeType)]
pub struct Exponents {
    units: Array<f32>,
    levels: Array<f32>,
}

#[cube]
impl Exponents {
    /// Turns scores into probabilities, and returns the lane's sum of each row.
    pub fn exponentiate(&self, scores: &mut Array<f32>, #[comptime] config: Flash) -> Array<f32> {
        let mut sums = Array::<f32>::new(comptime![config.lane_rows()]);
        #[unroll]
        for index in 0..comptime![config.lane_scores()] {
            let (row, column) = comptime![place(index, config.block)];
            scores[index] = exp2(fma(scores[index], self.units[row], -self.levels[row]), config);
            sums[row] = if comptime![column == 0] { scores[index] } else { sums[row] + scores[index] };
        }
        sums
    }
}

/// Probabilities as the left operands of the second product: one for each subtile and 16 keys.
#[cube]
pub fn as_operands(probabilities: &Array<f32>, operands: &mut Array<U4>, #[comptime] config: Flash) {
    #[unroll]
    for index in 0..comptime![config.lane_scores() / 8] {
        let mut words = U4::new(0u32);
        #[unroll]
        for word in 0..4usize {
            let at = comptime![8 * index + 2 * word];
            words.insert(
                word,
                ptx::pack_pair(probabilities[at], probabilities[comptime![at + 1]], config.variant.dtype),
            );
        }
        operands[index] = words;
    }
}
