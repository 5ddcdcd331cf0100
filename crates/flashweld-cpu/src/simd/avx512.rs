//! AVX-512 with VNNI: a vector is one register.

use std::arch::{asm, x86_64::*};

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, Words, intrinsics};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Avx512(());

#[inline]
#[target_feature(enable = "avx512f")]
fn in_order(mut value: __m512) -> __m512 {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Ints = __m512i;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(body) }
    }

    /// Takes a quad of every pair before the next of any, so that few operands are in registers at a time.
    #[inline(always)]
    fn dots<const CODES: usize, const QUADS: usize>(
        self,
        _bits: usize,
        sums: &mut [[__m512i; CODES]; QUADS],
        codes: [&[Words; 4]; CODES],
        quads: [&[i32; 4]; QUADS],
    ) {
        for index in 0..4 {
            for column in 0..CODES {
                for row in 0..QUADS {
                    let (codes, quad) = (cast(codes[column][index]), self.splat_int(quads[row][index]));
                    // SAFETY: `self` proves that the processor has the instruction.
                    sums[row][column] = unsafe { _mm512_dpbusd_epi32(sums[row][column], codes, quad) };
                }
            }
        }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn sum(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        fn largest(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }
        fn permute(_bits: usize, table: __m512, indices: __m512i) -> __m512 { _mm512_permutexvar_ps(indices, table) }
        fn in_order(a: __m512) -> __m512 { in_order(a) }
        fn deinterleave(a: __m512, b: __m512) -> [__m512; 2] {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            [_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b)]
        }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn add_ints(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn mul_shorts(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi16(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(a: __m512i, bits: usize) -> __m512i { _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(a: __m512i, bits: usize) -> __m512i { _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right_signed(a: __m512i, bits: usize) -> __m512i {
            _mm512_sra_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }

        fn to_floats(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn round(a: __m512) -> __m512i { _mm512_cvtps_epi32(a) }
        fn widen_f16(values: [f16; LANES]) -> __m512 { _mm512_cvtph_ps(cast(values)) }
        fn narrow_f16(a: __m512) -> [f16; LANES] { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)) }
        fn widen_u16(values: [u16; LANES]) -> __m512i { _mm512_cvtepu16_epi32(cast(values)) }
        fn widen_u8(values: [u8; LANES]) -> __m512i { _mm512_cvtepu8_epi32(cast(values)) }
        fn look_up(table: [u8; 16], indices: __m512i) -> __m512i { _mm512_shuffle_epi8(cast([table; 4]), indices) }
        fn unzip(a: __m512i) -> [[u16; LANES]; 2] {
            [cast(_mm512_cvtepi32_epi16(a)), cast(_mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(a)))]
        }
        fn narrow(a: __m512i) -> [i8; LANES] { cast(_mm512_cvtepi32_epi8(a)) }
    }
}
