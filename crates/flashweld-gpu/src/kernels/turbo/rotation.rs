//! The rotation of a row that is spread over some lanes, and the kernel that does only that.

use cubecl::prelude::*;
use flashweld_core::{operand::Role, turbo};

use crate::{
    Target,
    kernels::{
        F4, PLAIN_UNITS, Program,
        collective::{cube_index, filled, unit},
        operands::{operand, read, token_count},
        ptx,
    },
};

/// How adjacent lanes hold a row: lane `l` has the quads `l`, `l + lanes`, …. Quads past the row hold zeros.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Spread {
    pub dim: usize,
    pub lanes: usize,
}

impl Spread {
    pub fn new(dim: usize, target: Target) -> Self {
        Self { dim, lanes: (dim / 4).next_power_of_two().min(target.plane) }
    }

    pub fn quads(&self) -> usize {
        self.dim / 4
    }

    pub fn lane_quads(&self) -> usize {
        self.quads().div_ceil(self.lanes)
    }
}

/// The quad of the row that is a lane's `index`-th.
#[cube]
pub fn own_quad(#[comptime] index: usize, #[comptime] spread: Spread) -> usize {
    unit() % spread.lanes + comptime![index * spread.lanes]
}

#[cube]
pub fn has_quad(#[comptime] index: usize, #[comptime] spread: Spread) -> bool {
    comptime![(index + 1) * spread.lanes <= spread.quads()] || own_quad(index, spread) < comptime![spread.quads()]
}

/// A lane's part of row `row` of the f32 input, or zeros.
#[cube]
pub fn load_row(row: usize, wanted: bool, #[comptime] spread: Spread) -> Array<F4> {
    let mut quads = filled::<F4>(F4::new(0.0f32), comptime![spread.lane_quads()]);
    #[unroll]
    for index in 0..comptime![spread.lane_quads()] {
        if wanted && has_quad(index, spread) {
            quads[index] = read::<F4>(Role::Input, row * comptime![spread.quads()] + own_quad(index, spread));
        }
    }
    quads
}

#[cube]
pub fn store_row(quads: &Array<F4>, factor: f32, row: usize, #[comptime] spread: Spread) {
    let mut output = operand::<F4>(Role::Output);
    #[unroll]
    for index in 0..comptime![spread.lane_quads()] {
        if has_quad(index, spread) {
            output[row * comptime![spread.quads()] + own_quad(index, spread)] = quads[index] * F4::new(factor);
        }
    }
}

/// Multiplies by the signs, and by the factor that makes the transform orthonormal.
#[cube]
fn flip_signs(quads: &mut Array<F4>, #[comptime] spread: Spread) {
    let factor = comptime![(turbo::block(spread.dim) as f32).sqrt().recip().to_bits()];
    #[unroll]
    for index in 0..comptime![spread.lane_quads()] {
        let quad = own_quad(index, spread);
        let (first, last) =
            comptime![(index * spread.lanes / 8, ((index + 1) * spread.lanes).min(spread.quads()).div_ceil(8))];
        let mut signs = 0u32;
        #[unroll]
        for word in first..last {
            signs = select(quad / 8 == word, comptime![turbo::SIGNS[word]], signs);
        }
        let mut factors = F4::new(0.0f32);
        #[unroll]
        for element in 0..4usize {
            factors.insert(element, f32::reinterpret((signs >> (quad % 8 * 4 + element) as u32) << 31 | factor));
        }
        quads[index] *= factors;
    }
}

/// Rotates a row, or undoes that. All the lanes of a plane call this together.
#[cube]
pub fn rotate(quads: &mut Array<F4>, #[comptime] inverse: bool, #[comptime] spread: Spread) {
    let (count, block_quads) = comptime![(spread.lane_quads(), turbo::block(spread.dim) / 4)];
    if comptime![!inverse] {
        flip_signs(quads, spread);
    }
    #[unroll]
    for index in 0..count {
        let mut quad = quads[index];
        #[unroll]
        for butterfly in 0..4usize {
            let (low, high) = comptime![[(0usize, 1usize), (2, 3), (0, 2), (1, 3)][butterfly]];
            let (a, b) = (quad.extract(low), quad.extract(high));
            quad.insert(low, a + b);
            quad.insert(high, a - b);
        }
        #[unroll]
        for stage in 0..comptime![block_quads.min(spread.lanes).ilog2()] {
            let sign = select(unit() & comptime![1usize << stage] == 0, 1.0f32, -1.0f32);
            #[unroll]
            for element in 0..4usize {
                let own = quad.extract(element);
                quad.insert(element, fma(own, sign, plane_shuffle_xor(own, comptime![1u32 << stage])));
            }
        }
        quads[index] = quad;
    }
    #[unroll]
    for stage in 0..comptime![(block_quads / spread.lanes).max(1).ilog2()] {
        #[unroll]
        for low in 0..count {
            if comptime![low & (1 << stage) == 0] {
                let high = comptime![low + (1 << stage)];
                let (a, b) = (quads[low], quads[high]);
                quads[low] = a + b;
                quads[high] = a - b;
            }
        }
    }
    if inverse {
        flip_signs(quads, spread);
    }
}

/// Rotates as many rows as the launch has tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Transform {
    pub spread: Spread,
    pub inverse: bool,
    pub target: Target,
}

impl Program for Transform {
    fn name(&self) -> &'static str {
        "transform"
    }

    fn expand(&self, scope: &Scope) {
        transform::expand(scope, *self);
    }
}

#[cube]
fn transform(#[comptime] config: Transform) {
    let row = cube_index(config.target) * comptime![PLAIN_UNITS / config.spread.lanes] + unit() / config.spread.lanes;
    ptx::take_turn(config.target);
    let mut quads = load_row(row, row < token_count(), config.spread);
    rotate(&mut quads, config.inverse, config.spread);
    if row < token_count() {
        store_row(&quads, 1.0f32, row, config.spread);
    }
}
