//! Reading and quantizing activations, and the Q8_1 and RMSNorm kernels.
//!
//! Four lanes share a block of 32 values. Lane `l` holds quads `l` and `l + 4`, so that each load is coalesced.

use cubecl::prelude::*;
use flashweld_core::{layout::GROUP_CODES, operand::Role};

use super::{
    F2, F4, Program,
    collective::{Reduce, across_cube, across_lanes, cube_index, plane_results, token_and_item, unit, vector2},
    operands::{Setting, operand, read, real_setting},
    ptx,
};
use crate::Target;

/// The lanes that share a block.
pub const BLOCK_LANES: usize = 4;
/// The words of codes, or vectors of floats, in a block.
pub const BLOCK_QUADS: usize = 8;

/// Four floats of row `row` of an operand that is `width` wide, from column `4 * quad`. Those past the end are 0.
#[cube]
pub fn load_quad(#[comptime] role: Role, row: usize, quad: usize, #[comptime] width: usize) -> F4 {
    let mut values = F4::new(0.0f32);
    if comptime![width % 4 == 0] {
        if quad < comptime![width / 4] {
            values = read::<F4>(role, row * comptime![width / 4] + quad);
        }
    } else {
        #[unroll]
        for index in 0..4usize {
            if 4 * quad + index < width {
                values.insert(index, read::<f32>(role, row * width + 4 * quad + index));
            }
        }
    }
    values
}

/// The first of the two quads of item `item`, where consecutive items are consecutive lanes.
#[cube]
pub fn first_quad(item: usize) -> usize {
    item / BLOCK_LANES * BLOCK_QUADS + item % BLOCK_LANES
}

#[cube]
pub fn dot4(a: F4, b: F4, sum: f32) -> f32 {
    let mut total = sum;
    #[unroll]
    for index in 0..4usize {
        total = fma(a.extract(index), b.extract(index), total);
    }
    total
}

#[cube]
pub fn dot_bytes(a: u32, b: u32, sum: i32) -> i32 {
    dp4a(i32::reinterpret(a), i32::reinterpret(b), sum)
}

/// A lane's codes, and its block's scale and sum.
#[derive(CubeType)]
pub struct Coded {
    low: u32,
    high: u32,
    scale_and_sum: F2,
}

#[cube]
impl Coded {
    /// Quantizes a block. All its lanes call this together.
    pub fn new(low: F4, high: F4) -> Coded {
        // Magnitudes compare as integers, among which NaN is the largest, so it reaches the scale.
        let mut largest = 0u32;
        #[unroll]
        for index in 0..4usize {
            largest = max(largest, u32::reinterpret(low.extract(index)) & 0x7FFF_FFFF);
            largest = max(largest, u32::reinterpret(high.extract(index)) & 0x7FFF_FFFF);
        }
        let raw_scale = f32::reinterpret(across_lanes::<u32>(largest, 1usize, BLOCK_LANES, Reduce::Max)) / 127.0;
        let vanishes = u32::reinterpret(raw_scale) < comptime![f32::MIN_POSITIVE.to_bits()];
        let scale = select(vanishes, 0.0f32, raw_scale);
        let inverse = select(vanishes, 0.0f32, 1.0 / raw_scale);
        let low_codes = round_to_bytes(low, inverse);
        let high_codes = round_to_bytes(high, inverse);
        let own_sum = dot_bytes(low_codes, 0x0101_0101u32, dot_bytes(high_codes, 0x0101_0101u32, 0i32));
        let sum = across_lanes::<i32>(own_sum, 1usize, BLOCK_LANES, Reduce::Sum);
        Coded { low: low_codes, high: high_codes, scale_and_sum: vector2::<f32>(scale, scale * f32::cast_from(sum)) }
    }

    /// Stores the lane's part. `quad` is its [`first_quad()`], counted from the start of `codes`.
    pub fn store(&self, codes: &mut [u32], scales: &mut [F2], quad: usize) {
        codes[quad] = self.low;
        codes[quad + BLOCK_LANES] = self.high;
        if quad % BLOCK_QUADS == 0 {
            scales[quad / BLOCK_QUADS] = self.scale_and_sum;
        }
    }
}

/// Adding 1.5 × 2²³ rounds to the nearest even integer, and leaves it in the low byte in two's complement.
#[cube]
fn round_to_bytes(values: F4, factor: f32) -> u32 {
    let mut word = 0u32;
    #[unroll]
    for index in 0..4usize {
        let rounded = u32::reinterpret(fma(values.extract(index), factor, 12_582_912.0f32));
        word |= (rounded & 0xFF) << comptime![8 * index as u32];
    }
    word
}

/// RMSNorm's factor, from the sum of a row's squares.
#[cube]
pub fn inverse_rms(squares: f32, #[comptime] width: usize) -> f32 {
    (squares * comptime![1.0 / width as f32] + real_setting(Setting::Real)).inverse_sqrt()
}

/// Q8_1 of rows of `width`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Quantize {
    pub width: usize,
    pub target: Target,
}

impl Quantize {
    /// The units that a token needs.
    pub fn items(&self) -> usize {
        self.width / GROUP_CODES * BLOCK_LANES
    }
}

impl Program for Quantize {
    fn name(&self) -> &'static str {
        "quantize"
    }

    fn expand(&self, scope: &Scope) {
        quantize::expand(scope, *self);
    }
}

#[cube]
fn quantize(#[comptime] config: Quantize) {
    let (token, item) = token_and_item(comptime![config.items()], config.target);
    ptx::take_turn(config.target);
    let quad = first_quad(item);
    let low = load_quad(Role::Input, token, quad, config.width);
    let coded = Coded::new(low, load_quad(Role::Input, token, quad + BLOCK_LANES, config.width));
    if item < comptime![config.items()] {
        let mut codes = operand::<u32>(Role::Codes);
        let mut scales = operand::<F2>(Role::CodeScales);
        coded.store(&mut codes, &mut scales, token * comptime![config.width / 4] + quad);
    }
}

/// RMSNorm of rows of `width`, a cube each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RmsNorm {
    pub width: usize,
    pub residual: bool,
    pub target: Target,
}

impl Program for RmsNorm {
    fn name(&self) -> &'static str {
        "rms_norm"
    }

    fn units(&self) -> usize {
        self.target.row_units()
    }

    fn expand(&self, scope: &Scope) {
        rms_norm::expand(scope, *self);
    }
}

#[cube]
fn rms_norm(#[comptime] config: RmsNorm) {
    let row = cube_index(config.target) * config.width;
    let units = comptime![config.target.row_units()];
    let input = operand::<f32>(Role::Input);
    let mut output = operand::<f32>(Role::Output);
    ptx::take_turn(config.target);
    let mut squares = 0.0f32;
    for column in range_stepped(unit(), config.width, units) {
        squares = fma(input[row + column], input[row + column], squares);
    }
    let mut planes = plane_results(config.target);
    let factor = inverse_rms(across_cube(squares, &mut planes, Reduce::Sum, config.target), config.width);
    for column in range_stepped(unit(), config.width, units) {
        let normed = input[row + column] * factor * read::<f32>(Role::Norm, column);
        output[row + column] = if config.residual { output[row + column] + normed } else { normed };
    }
}
