//! AVX-512's BF16 extension, which multiplies two pairs of `bf16`s in each lane.

use std::{any::Any, arch::x86_64::*};

use bytemuck::cast;
use half::bf16;

use super::{Avx512, Simd, intrinsics};

/// Proof that this processor has the extension.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    /// The extension, if `simd` is AVX-512 and the processor has it.
    pub fn detect<S: Simd>(simd: S) -> Option<Self> {
        let base = (&simd as &dyn Any).downcast_ref()?;
        is_x86_feature_detected!("avx512bf16").then_some(Self(*base))
    }

    #[inline(always)]
    pub fn base(self) -> Avx512 {
        self.0
    }

    /// The first 32 of `values`, with zeros for any that are missing.
    #[inline(always)]
    pub fn load_pairs(self, values: &[bf16]) -> __m512 {
        let present = ((1u64 << values.len().min(32)) - 1) as u32;
        // SAFETY: `self` proves that the processor has the instruction, which reads only the elements of its mask.
        cast(unsafe { _mm512_maskz_loadu_epi16(present, values.as_ptr().cast()) })
    }

    /// [`Simd::vectorize`], with the extension.
    #[inline(always)]
    pub fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found this feature, and `Avx512` proves the others.
        unsafe { enabled(body) }
    }
}

/// Its operations, on vectors whose lanes hold two `bf16`s each.
pub(crate) trait Bf16Pairs {
    /// Adds to each lane of `sums` the two products of the halves of `a` and `b`. Subnormals count as 0.
    fn dot_pairs(self, a: __m512, b: __m512, sums: __m512) -> __m512;
    /// Rounds 32 values to the nearest `bf16`, and keeps their order.
    fn round_pairs(self, first: __m512, second: __m512) -> __m512;
}

impl Bf16Pairs for Avx512Bf16 {
    intrinsics! {
        fn dot_pairs(a: __m512, b: __m512, sums: __m512) -> __m512 { _mm512_dpbf16_ps(sums, cast(a), cast(b)) }
        fn round_pairs(first: __m512, second: __m512) -> __m512 { cast(_mm512_cvtne2ps_pbh(second, first)) }
    }
}
