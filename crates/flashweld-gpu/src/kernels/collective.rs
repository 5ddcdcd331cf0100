//! Where a unit is, and what units compute together. Every unit of a plane or cube must make the same calls.

use cubecl::prelude::*;
use flashweld_core::attention::Dtype;
use half::f16;

use super::{
    F2, PLAIN_UNITS, U4,
    operands::{Setting, setting},
};
use crate::Target;

/// The cubes along the first dimension of a grid. Vulkan and Metal allow no more, so larger grids are folded.
pub const GRID_WIDTH: usize = 65535;

#[cube]
pub fn unit() -> usize {
    UNIT_POS_X as usize
}

/// The cube's number. The cubes that pad a folded grid end here.
#[cube]
pub fn cube_index(#[comptime] target: Target) -> usize {
    if comptime![target.cuda.is_some()] {
        CUBE_POS_X as usize
    } else {
        let index = CUBE_POS_Y as usize * GRID_WIDTH + CUBE_POS_X as usize;
        // Settings are a load away, which a grid that is not folded need not wait for.
        if CUBE_POS_Y > 0 {
            if index >= setting(Setting::Cubes) as usize {
                terminate!();
            }
        }
        index
    }
}

/// The token and the item within it of a unit that works alone, when each token has `items`.
#[cube]
pub fn token_and_item(#[comptime] items: usize, #[comptime] target: Target) -> (usize, usize) {
    let cubes_per_token = comptime![items.div_ceil(PLAIN_UNITS)];
    let cube = cube_index(target);
    (cube / cubes_per_token, cube % cubes_per_token * PLAIN_UNITS + unit())
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reduce {
    Sum,
    Max,
}

#[cube]
fn combine<N: Numeric>(a: N, b: N, #[comptime] how: Reduce) -> N {
    if comptime![how == Reduce::Sum] { a + b } else { max(a, b) }
}

/// Combines the lanes that differ only in the bits from `first` up to, but without, `end`. Both are powers of two.
#[cube]
pub fn across_lanes<N: Numeric>(
    value: N,
    #[comptime] first: usize,
    #[comptime] end: usize,
    #[comptime] how: Reduce,
) -> N {
    let mut result = value;
    #[unroll]
    for bit in comptime![first.ilog2()]..comptime![end.ilog2()] {
        result = combine::<N>(result, plane_shuffle_xor(result, comptime![1u32 << bit]), how);
    }
    result
}

/// Combines a value from each of a cube's [`Target::row_units`], in a fixed order, and gives every unit the result.
#[cube]
pub fn across_cube(value: f32, planes: &mut [f32], #[comptime] how: Reduce, #[comptime] target: Target) -> f32 {
    let own = across_lanes::<f32>(value, 1usize, target.plane, how);
    sync_cube();
    if unit() % target.plane == 0 {
        planes[unit() / target.plane] = own;
    }
    sync_cube();
    let mut result = planes[0];
    #[unroll]
    for plane in 1..comptime![target.row_units() / target.plane] {
        result = combine::<f32>(result, planes[plane], how);
    }
    result
}

/// The shared memory of [`across_cube()`].
#[cube]
pub fn plane_results(#[comptime] target: Target) -> Shared<[f32]> {
    Shared::<[f32]>::new_aligned_slice(comptime![target.row_units() / target.plane], 16usize)
}

#[cube]
pub fn unpack_halves(word: u32) -> F2 {
    F2::cast_from(Vector::<f16, Const<2>>::reinterpret(word))
}

/// The two 16-bit floats of a word.
#[cube]
pub fn unpack_pair(word: u32, #[comptime] dtype: Dtype) -> F2 {
    if comptime![dtype == Dtype::F16] {
        unpack_halves(word)
    } else {
        vector2::<f32>(f32::reinterpret(word << 16), f32::reinterpret(word & 0xFFFF_0000u32))
    }
}

#[cube]
pub fn pack_halves(low: f32, high: f32) -> u32 {
    u32::reinterpret(Vector::<f16, Const<2>>::cast_from(vector2::<f32>(low, high)))
}

#[cube]
pub fn vector2<N: Numeric>(x: N, y: N) -> Vector<N, Const<2>> {
    let mut vector = Vector::<N, Const<2>>::new(x);
    vector.insert(1usize, y);
    vector
}

#[cube]
pub fn vector4<N: Numeric>(x: N, y: N, z: N, w: N) -> Vector<N, Const<4>> {
    let mut vector = Vector::<N, Const<4>>::new(x);
    vector.insert(1usize, y);
    vector.insert(2usize, z);
    vector.insert(3usize, w);
    vector
}

/// An element that is known at run time, without the indexing that would move registers to memory.
#[cube]
pub fn pick(vector: U4, index: usize) -> u32 {
    let low = select(index % 2 == 0, vector.extract(0usize), vector.extract(1usize));
    select(index < 2, low, select(index % 2 == 0, vector.extract(2usize), vector.extract(3usize)))
}

/// An array of one value.
#[cube]
pub fn filled<T: CubePrimitive>(value: T, #[comptime] length: usize) -> Array<T> {
    let mut array = Array::<T>::new(length);
    #[unroll]
    for index in 0..length {
        array[index] = value;
    }
    array
}

/// A NaN, made at run time because some shader languages have no constant for it.
#[cube]
pub fn not_a_number() -> f32 {
    f32::reinterpret(setting(Setting::Cubes) | 0x7FC0_0000u32)
}

/// -∞. Shaders make it at run time, like [`not_a_number()`].
#[cube]
pub fn minus_infinity(#[comptime] target: Target) -> f32 {
    if comptime![target.cuda.is_some()] {
        f32::reinterpret(0xFF80_0000u32.runtime())
    } else {
        f32::reinterpret((setting(Setting::Cubes) & 0x8000_0000u32) | 0xFF80_0000u32)
    }
}

/// Transposes the 4 × 4 words of each four adjacent lanes.
#[cube]
pub fn transpose_in_fours(words: U4) -> U4 {
    let mut result = words;
    #[unroll]
    for trade in 0..4usize {
        let (bit, low) = comptime![[(1usize, 0usize), (1, 2), (2, 0), (2, 1)][trade]];
        let upper = unit() & bit != 0;
        let (first, second) = (result.extract(low), result.extract(comptime![low + bit]));
        let received = plane_shuffle_xor(select(upper, first, second), comptime![bit as u32]);
        result.insert(low, select(upper, received, first));
        result.insert(comptime![low + bit], select(upper, second, received));
    }
    result
}

/// `tanh`. Some shaders' own overflows for large arguments, and loses the small ones.
#[cube]
pub fn tanh_of(x: f32) -> f32 {
    let small = f32::exp(x.abs() * -2.0f32);
    let square = x * x;
    let tail = fma(square, comptime![-17.0f32 / 315.0], comptime![2.0f32 / 15.0]);
    let series = fma(x * square, fma(square, tail, comptime![-1.0f32 / 3.0]), x);
    select(square < 0.03, series, select(x < 0.0, small - 1.0, 1.0 - small) / (1.0 + small))
}
