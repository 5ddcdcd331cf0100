//! AVX2 with FMA and F16C: a vector is two registers.

use std::arch::{asm, x86_64::*};

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, Words, intrinsics};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Avx2(());

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

/// Applies an intrinsic to each register of some vectors, with an optional last argument that both share.
macro_rules! both {
    ($intrinsic:ident($($vector:expr),+ $(; $shared:expr)?)) => {
        [$intrinsic($($vector[0]),+ $(, $shared)?), $intrinsic($($vector[1]),+ $(, $shared)?)]
    };
}

/// Puts in order the 64-bit quarters that an instruction on two registers interleaves.
const DEINTERLEAVE: i32 = 0b11_01_10_00;

/// The two of every four lanes that `LANE_PAIR` selects, from `a` and then `b`.
#[inline]
#[target_feature(enable = "avx2")]
fn pick<const LANE_PAIR: i32>(a: Floats, b: Floats) -> Floats {
    let [a, b] = cast([_mm256_shuffle_ps::<LANE_PAIR>(a[0], a[1]), _mm256_shuffle_ps::<LANE_PAIR>(b[0], b[1])]);
    cast([_mm256_permute4x64_pd::<DEINTERLEAVE>(a), _mm256_permute4x64_pd::<DEINTERLEAVE>(b)])
}

/// Makes the compiler compute such values in the order of the source. Left alone it finishes one sum after another,
/// and spills the codes that they share.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut value: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    /// [`Simd::dots`] for the field of `bits`, at most 6, at `shift` in each code. Products are summed in 16 bits for
    /// as long as they fit.
    #[inline(always)]
    fn field_dots<const CODES: usize, const QUADS: usize>(
        self,
        bits: usize,
        shift: Option<usize>,
        sums: &mut [[Ints; CODES]; QUADS],
        codes: [&[Words; 4]; CODES],
        quads: [&[i32; 4]; QUADS],
    ) {
        let run = if bits <= 5 { 4 } else { 2 };
        for column in 0..CODES {
            let mut pairs = [self.splat_int(0); QUADS];
            for index in 0..4 {
                let mut field = cast(codes[column][index]);
                if let Some(shift) = shift {
                    field = self.byte_field(field, shift, bits);
                }
                for row in 0..QUADS {
                    pairs[row] = self.add_pairs(pairs[row], field, quads[row][index]);
                    if (index + 1) % run == 0 {
                        let wide = self.widen_pairs(pairs[row], 1 << shift.unwrap_or(0));
                        (sums[row][column], pairs[row]) = (self.add_ints(sums[row][column], wide), self.splat_int(0));
                    }
                }
            }
        }
    }

    intrinsics! {
        fn add_pairs(pairs: Ints, codes: Ints, quad: i32) -> Ints {
            let products = both!(_mm256_maddubs_epi16(codes; _mm256_set1_epi32(quad)));
            let sums = both!(_mm256_add_epi16(pairs, products));
            both!(in_order(sums))
        }
        fn widen_pairs(pairs: Ints, weight: i16) -> Ints { both!(_mm256_madd_epi16(pairs; _mm256_set1_epi16(weight))) }
    }
}

impl Simd for Avx2 {
    type Floats = Floats;
    type Ints = Ints;
    const REGISTERS: usize = 8;

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(body) }
    }

    /// Two products of 8-bit codes can saturate 16 bits, so their nibbles are multiplied apart.
    #[inline(always)]
    fn dots<const CODES: usize, const QUADS: usize>(
        self,
        bits: usize,
        sums: &mut [[Ints; CODES]; QUADS],
        codes: [&[Words; 4]; CODES],
        quads: [&[i32; 4]; QUADS],
    ) {
        if bits <= 6 {
            return self.field_dots(bits, None, sums, codes, quads);
        }
        self.field_dots(4, Some(0), sums, codes, quads);
        self.field_dots(4, Some(4), sums, codes, quads);
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn add(a: Floats, b: Floats) -> Floats { both!(_mm256_add_ps(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { both!(_mm256_sub_ps(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(_mm256_mul_ps(a, b)) }
        fn div(a: Floats, b: Floats) -> Floats { both!(_mm256_div_ps(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(_mm256_fmadd_ps(a, b, c)) }
        fn max(a: Floats, b: Floats) -> Floats { both!(_mm256_max_ps(a, b)) }
        fn min(a: Floats, b: Floats) -> Floats { both!(_mm256_min_ps(a, b)) }
        fn sum(a: Floats) -> f32 {
            let eight = _mm256_add_ps(a[0], a[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest(a: Floats) -> f32 {
            let eight = _mm256_max_ps(a[0], a[1]);
            let four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn permute(bits: usize, table: Floats, indices: Ints) -> Floats {
            let low = both!(_mm256_permutevar8x32_ps([table[0]; 2], indices));
            if bits < 4 {
                return low;
            }
            let high = both!(_mm256_permutevar8x32_ps([table[1]; 2], indices));
            let is_high: Floats = cast(both!(_mm256_sll_epi32(indices; _mm_cvtsi32_si128(28))));
            both!(_mm256_blendv_ps(low, high, is_high))
        }
        fn in_order(a: Floats) -> Floats { cast(both!(in_order(cast::<_, Ints>(a)))) }
        fn deinterleave(a: Floats, b: Floats) -> [Floats; 2] {
            [pick::<0b10_00_10_00>(a, b), pick::<0b11_01_11_01>(a, b)]
        }

        fn splat_int(value: i32) -> Ints { [_mm256_set1_epi32(value); 2] }
        fn add_ints(a: Ints, b: Ints) -> Ints { both!(_mm256_add_epi32(a, b)) }
        fn mul_shorts(a: Ints, b: Ints) -> Ints { both!(_mm256_mullo_epi16(a, b)) }
        fn and(a: Ints, b: Ints) -> Ints { both!(_mm256_and_si256(a, b)) }
        fn or(a: Ints, b: Ints) -> Ints { both!(_mm256_or_si256(a, b)) }
        fn xor(a: Ints, b: Ints) -> Ints { both!(_mm256_xor_si256(a, b)) }
        fn shift_left(a: Ints, bits: usize) -> Ints { both!(_mm256_sll_epi32(a; _mm_cvtsi32_si128(bits as i32))) }
        fn shift_right(a: Ints, bits: usize) -> Ints { both!(_mm256_srl_epi32(a; _mm_cvtsi32_si128(bits as i32))) }
        fn shift_right_signed(a: Ints, bits: usize) -> Ints {
            both!(_mm256_sra_epi32(a; _mm_cvtsi32_si128(bits as i32)))
        }

        fn to_floats(a: Ints) -> Floats { both!(_mm256_cvtepi32_ps(a)) }
        fn round(a: Floats) -> Ints { both!(_mm256_cvtps_epi32(a)) }
        fn widen_f16(values: [f16; LANES]) -> Floats { both!(_mm256_cvtph_ps(cast::<_, [__m128i; 2]>(values))) }
        fn narrow_f16(a: Floats) -> [f16; LANES] {
            cast([_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[0]), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[1])])
        }
        fn widen_u16(values: [u16; LANES]) -> Ints { both!(_mm256_cvtepu16_epi32(cast::<_, [__m128i; 2]>(values))) }
        fn widen_u8(values: [u8; LANES]) -> Ints {
            let bytes = cast(values);
            both!(_mm256_cvtepu8_epi32([bytes, _mm_unpackhi_epi64(bytes, bytes)]))
        }
        fn look_up(table: [u8; 16], indices: Ints) -> Ints {
            both!(_mm256_shuffle_epi8(cast::<_, Ints>([table; 4]), indices))
        }
        fn unzip(a: Ints) -> [[u16; LANES]; 2] {
            let order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
            let [first, second] = both!(_mm256_shuffle_epi8(a; order));
            let (low, high) = (_mm256_unpacklo_epi64(first, second), _mm256_unpackhi_epi64(first, second));
            cast([_mm256_permute4x64_epi64::<DEINTERLEAVE>(low), _mm256_permute4x64_epi64::<DEINTERLEAVE>(high)])
        }
        fn narrow(a: Ints) -> [i8; LANES] {
            let shorts = _mm256_permute4x64_epi64::<DEINTERLEAVE>(_mm256_packs_epi32(a[0], a[1]));
            cast(_mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256::<1>(shorts)))
        }
    }
}
