//! The functions of each lane that epilogues apply.

use std::f32::consts::TAU;

use bytemuck::cast;
use flashweld_core::op::{Activation, GELU_CUBIC, GELU_SLOPE};

use crate::simd::Simd;

#[inline(always)]
pub(super) fn activate<S: Simd>(simd: S, activation: Activation, x: S::Floats) -> S::Floats {
    let negated_argument = match activation {
        Activation::Silu => simd.sub(simd.splat(0.0), x),
        Activation::Gelu => {
            simd.mul(x, simd.mul_add(simd.mul(x, x), simd.splat(-GELU_SLOPE * GELU_CUBIC), simd.splat(-GELU_SLOPE)))
        }
    };
    simd.div(x, simd.add(simd.splat(1.0), simd.exp(negated_argument)))
}

/// The sines and cosines of angles in 2⁻³² turns.
#[inline(always)]
pub(super) fn sin_cos<S: Simd>(simd: S, angles: S::Ints) -> [S::Floats; 2] {
    const TERMS: [[f32; 2]; 4] =
        [[-1.0 / 5040.0, -1.0 / 720.0], [1.0 / 120.0, 1.0 / 24.0], [-1.0 / 6.0, -0.5], [1.0; 2]];
    // The top two bits are the nearest quarter turn.
    let quarters = simd.add_ints(angles, simd.splat_int(1 << 29));
    let rest = simd.mul(simd.to_floats(simd.shift_left(angles, 2)), simd.splat(TAU / (1u64 << 34) as f32));
    let (square, mut sine, mut cosine) = (simd.mul(rest, rest), simd.splat(1.0 / 362_880.0), simd.splat(1.0 / 40320.0));
    for [odd, even] in TERMS {
        (sine, cosine) = (simd.mul_add(sine, square, simd.splat(odd)), simd.mul_add(cosine, square, simd.splat(even)));
    }
    let [sine, cosine]: [S::Ints; 2] = cast([simd.mul(sine, rest), cosine]);
    // An odd quarter exchanges the two. The cosine is negative a quarter before the sine is.
    let exchange = simd.and(simd.xor(sine, cosine), simd.shift_right_signed(simd.shift_left(quarters, 1), 31));
    let (sign, ahead) = (simd.splat_int(i32::MIN), simd.add_ints(quarters, simd.splat_int(1 << 30)));
    cast([
        simd.xor(simd.xor(sine, exchange), simd.and(quarters, sign)),
        simd.xor(simd.xor(cosine, exchange), simd.and(ahead, sign)),
    ])
}
