//! NEON with the dot product extension: a vector is four registers.
//!
//! `sdot` multiplies signed bytes, so weights keep their sign. I8MM adds `usdot`, for codes that have none.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, Words, intrinsics};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Neon<const I8MM: bool>(());

type Floats = [float32x4_t; 4];
type Ints = [int32x4_t; 4];
type Bytes = [uint8x16_t; 4];
type Shorts = [uint16x8_t; 4];

/// Applies a function to each register of some vectors, with an optional last argument that all four share.
macro_rules! each {
    ($function:ident($($vector:expr),+ $(; $shared:expr)?)) => {[
        $function($($vector[0]),+ $(, $shared)?),
        $function($($vector[1]),+ $(, $shared)?),
        $function($($vector[2]),+ $(, $shared)?),
        $function($($vector[3]),+ $(, $shared)?),
    ]};
}

/// Defines a function that adds to each lane of `sums` the products of its four bytes in `codes` with those in lane
/// `QUAD` of `quads`. The intrinsics of these instructions are not stable.
macro_rules! dot_function {
    ($name:ident, $feature:literal, $instruction:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name<const QUAD: usize>(mut sums: int32x4_t, codes: int32x4_t, quads: int32x4_t) -> int32x4_t {
            // SAFETY: the function has the feature, and the instruction touches only its registers.
            unsafe {
                asm!(
                    concat!($instruction, " {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]"),
                    inout(vreg) sums, in(vreg) codes, in(vreg) quads, const QUAD,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
    };
}
dot_function!(signed_dot, "dotprod", "sdot");
dot_function!(mixed_dot, "i8mm", "usdot");

/// The bytes of `table` for the lane that the low bits of each index name, where `last` has all of those bits.
#[inline]
#[target_feature(enable = "neon")]
fn permute(indices: int32x4_t, (table, last): (Bytes, i32)) -> uint8x16_t {
    let first_bytes = vmulq_s32(vandq_s32(indices, vdupq_n_s32(last)), vdupq_n_s32(0x0404_0404));
    let bytes = cast(vorrq_s32(first_bytes, vdupq_n_s32(0x0302_0100)));
    if last < 8 { vqtbl2q_u8(uint8x16x2_t(table[0], table[1]), bytes) } else { vqtbl4q_u8(cast(table), bytes) }
}

/// Makes the compiler compute such values in the order of the source.
#[inline(always)]
fn in_order(mut value: float32x4_t) -> float32x4_t {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0:v} */", inout(vreg) value, options(nomem, nostack, preserves_flags)) };
    value
}

impl<const I8MM: bool> Neon<I8MM> {
    pub fn detect() -> Option<Self> {
        (is_aarch64_feature_detected!("dotprod") && (!I8MM || is_aarch64_feature_detected!("i8mm"))).then_some(Self(()))
    }

    /// [`Simd::dots`] of the codes with the bits of `flip` inverted. `MIXED` needs `I8MM`.
    #[inline(always)]
    fn products<const MIXED: bool, const CODES: usize, const QUADS: usize>(
        self,
        flip: i32,
        sums: &mut [[Ints; CODES]; QUADS],
        codes: [&[Words; 4]; CODES],
        quads: [&[i32; 4]; QUADS],
    ) {
        macro_rules! at_each_quad {
            ($($quad:literal)*) => {$(
                for column in 0..CODES {
                    let codes = self.xor(cast(codes[column][$quad]), self.splat_int(flip));
                    for register in 0..4 {
                        for row in 0..QUADS {
                            let (sum, code, quads) = (&mut sums[row][column][register], codes[register], cast(*quads[row]));
                            // SAFETY: `self` proves that the processor has the instruction.
                            *sum = unsafe {
                                if MIXED && I8MM {
                                    mixed_dot::<$quad>(*sum, code, quads)
                                } else {
                                    signed_dot::<$quad>(*sum, code, quads)
                                }
                            };
                        }
                    }
                }
            )*};
        }
        at_each_quad!(0 1 2 3);
    }

    intrinsics! {
        fn byte_sum_times_128(quads: [i32; 4]) -> Ints {
            [vshll_n_s16::<7>(vdup_n_s16(vaddlvq_s8(cast(quads)))); 4]
        }
    }
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type Floats = Floats;
    type Ints = Ints;
    const REGISTERS: usize = 8;
    const SIGNED_DOTS: bool = true;

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn with_dot<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_i8mm<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { if I8MM { with_i8mm(body) } else { with_dot(body) } }
    }

    #[inline(always)]
    fn dots<const CODES: usize, const QUADS: usize>(
        self,
        bits: usize,
        sums: &mut [[Ints; CODES]; QUADS],
        codes: [&[Words; 4]; CODES],
        quads: [&[i32; 4]; QUADS],
    ) {
        if bits < 8 {
            return self.signed_dots(sums, codes, quads);
        }
        if I8MM {
            return self.products::<true, CODES, QUADS>(0, sums, codes, quads);
        }
        // With its top bit inverted, a code is a signed byte that is less by 128.
        self.products::<false, CODES, QUADS>(i32::from_le_bytes([0x80; 4]), sums, codes, quads);
        for row in 0..QUADS {
            for column in 0..CODES {
                sums[row][column] = self.add_ints(sums[row][column], self.byte_sum_times_128(*quads[row]));
            }
        }
    }

    #[inline(always)]
    fn signed_dots<const CODES: usize, const QUADS: usize>(
        self,
        sums: &mut [[Ints; CODES]; QUADS],
        codes: [&[Words; 4]; CODES],
        quads: [&[i32; 4]; QUADS],
    ) {
        self.products::<false, CODES, QUADS>(0, sums, codes, quads);
    }

    #[inline(always)]
    fn in_order(self, a: Floats) -> Floats {
        each!(in_order(a))
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn add(a: Floats, b: Floats) -> Floats { each!(vaddq_f32(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { each!(vsubq_f32(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { each!(vmulq_f32(a, b)) }
        fn div(a: Floats, b: Floats) -> Floats { each!(vdivq_f32(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { each!(vfmaq_f32(c, a, b)) }
        // Neither `fmax` nor `fmaxnm` treats NaN as the trait asks.
        fn max(a: Floats, b: Floats) -> Floats {
            let is_larger = each!(vcgtq_f32(a, b));
            each!(vbslq_f32(is_larger, a, b))
        }
        fn min(a: Floats, b: Floats) -> Floats {
            let is_smaller = each!(vcltq_f32(a, b));
            each!(vbslq_f32(is_smaller, a, b))
        }
        fn sum(a: Floats) -> f32 { vaddvq_f32(vaddq_f32(vaddq_f32(a[0], a[2]), vaddq_f32(a[1], a[3]))) }
        fn largest(a: Floats) -> f32 { vmaxvq_f32(vmaxq_f32(vmaxq_f32(a[0], a[2]), vmaxq_f32(a[1], a[3]))) }
        fn permute(bits: usize, table: Floats, indices: Ints) -> Floats {
            cast(each!(permute(indices; (cast(table), (1 << bits) - 1))))
        }
        fn deinterleave(a: Floats, b: Floats) -> [Floats; 2] {
            let (first, second) = ([a[0], a[2], b[0], b[2]], [a[1], a[3], b[1], b[3]]);
            [each!(vuzp1q_f32(first, second)), each!(vuzp2q_f32(first, second))]
        }

        fn splat_int(value: i32) -> Ints { [vdupq_n_s32(value); 4] }
        fn add_ints(a: Ints, b: Ints) -> Ints { each!(vaddq_s32(a, b)) }
        fn mul_shorts(a: Ints, b: Ints) -> Ints { cast(each!(vmulq_u16(cast::<_, Shorts>(a), cast::<_, Shorts>(b)))) }
        fn and(a: Ints, b: Ints) -> Ints { each!(vandq_s32(a, b)) }
        fn or(a: Ints, b: Ints) -> Ints { each!(vorrq_s32(a, b)) }
        fn xor(a: Ints, b: Ints) -> Ints { each!(veorq_s32(a, b)) }
        fn shift_left(a: Ints, bits: usize) -> Ints { each!(vshlq_s32(a; vdupq_n_s32(bits as i32))) }
        fn shift_right(a: Ints, bits: usize) -> Ints {
            cast(each!(vshlq_u32(cast::<_, [uint32x4_t; 4]>(a); vdupq_n_s32(-(bits as i32)))))
        }
        fn shift_right_signed(a: Ints, bits: usize) -> Ints { each!(vshlq_s32(a; vdupq_n_s32(-(bits as i32)))) }

        // A field at the top of its byte then needs no mask.
        fn byte_field(a: Ints, shift: usize, bits: usize) -> Ints {
            let shifted = each!(vshlq_u8(cast::<_, Bytes>(a); vdupq_n_s8(-(shift as i8))));
            cast(each!(vandq_u8(shifted; vdupq_n_u8((1 << bits) - 1))))
        }

        fn to_floats(a: Ints) -> Floats { each!(vcvtq_f32_s32(a)) }
        fn round(a: Floats) -> Ints { each!(vcvtnq_s32_f32(a)) }
        fn widen_f16(values: [f16; LANES]) -> Floats {
            let [first, second]: [uint16x8_t; 2] = cast(values);
            let [first, second] = [vreinterpretq_f16_u16(first), vreinterpretq_f16_u16(second)];
            [
                vcvt_f32_f16(vget_low_f16(first)),
                vcvt_high_f32_f16(first),
                vcvt_f32_f16(vget_low_f16(second)),
                vcvt_high_f32_f16(second),
            ]
        }
        fn narrow_f16(a: Floats) -> [f16; LANES] {
            let halves = each!(vcvt_f16_f32(a));
            cast(each!(vreinterpret_u16_f16(halves)))
        }
        fn widen_u16(values: [u16; LANES]) -> Ints {
            let [first, second]: [uint16x8_t; 2] = cast(values);
            cast([vmovl_u16(vget_low_u16(first)), vmovl_high_u16(first), vmovl_u16(vget_low_u16(second)), vmovl_high_u16(second)])
        }
        fn widen_u8(values: [u8; LANES]) -> Ints {
            let bytes = cast(values);
            Self(()).widen_u16(cast([vmovl_u8(vget_low_u8(bytes)), vmovl_high_u8(bytes)]))
        }
        fn look_up(table: [u8; 16], indices: Ints) -> Ints {
            cast(each!(vqtbl1q_u8(cast::<_, Bytes>([table; 4]), cast::<_, Bytes>(indices))))
        }
        fn unzip(a: Ints) -> [[u16; LANES]; 2] {
            let a: Shorts = cast(a);
            cast([vuzp1q_u16(a[0], a[1]), vuzp1q_u16(a[2], a[3]), vuzp2q_u16(a[0], a[1]), vuzp2q_u16(a[2], a[3])])
        }
        fn narrow(a: Ints) -> [i8; LANES] {
            let a: Shorts = cast(a);
            cast(vuzp1q_u8(cast(vuzp1q_u16(a[0], a[1])), cast(vuzp1q_u16(a[2], a[3]))))
        }
    }
}
