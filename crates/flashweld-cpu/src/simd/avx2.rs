//! AVX2 with FMA and F16C: a vector is two registers.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, intrinsics};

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

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    intrinsics! {
        // Adds `weight` times the dot products of codes of up to 6 bits, summed in 16 bits for as long as they fit.
        fn dot_narrow(bits: usize, sums: Ints, codes: &[Ints; 4], quads: &[i32; 4], weight: i16) -> Ints {
            let run = if bits <= 5 { 4 } else { 2 };
            let (mut sums, mut pairs) = (sums, [_mm256_setzero_si256(); 2]);
            for index in 0..4 {
                let products = both!(_mm256_maddubs_epi16(codes[index]; _mm256_set1_epi32(quads[index])));
                pairs = both!(_mm256_add_epi16(pairs, products));
                if (index + 1) % run == 0 {
                    let wide = both!(_mm256_madd_epi16(pairs; _mm256_set1_epi16(weight)));
                    (sums, pairs) = (both!(_mm256_add_epi32(sums, wide)), [_mm256_setzero_si256(); 2]);
                }
            }
            sums
        }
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
    fn dot(self, bits: usize, sums: Ints, codes: &[Ints; 4], quads: &[i32; 4]) -> Ints {
        if bits <= 6 {
            return self.dot_narrow(bits, sums, codes, quads, 1);
        }
        let (mut low, mut high, nibbles) = (*codes, *codes, self.splat_int(0x0F0F_0F0F));
        for index in 0..4 {
            low[index] = self.and(codes[index], nibbles);
            high[index] = self.and(self.shift_right(codes[index], 4), nibbles);
        }
        self.dot_narrow(4, self.dot_narrow(4, sums, &low, quads, 1), &high, quads, 16)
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
        fn deinterleave(a: Floats, b: Floats) -> [Floats; 2] {
            [pick::<0b10_00_10_00>(a, b), pick::<0b11_01_11_01>(a, b)]
        }

        fn splat_int(value: i32) -> Ints { [_mm256_set1_epi32(value); 2] }
        fn add_ints(a: Ints, b: Ints) -> Ints { both!(_mm256_add_epi32(a, b)) }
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
