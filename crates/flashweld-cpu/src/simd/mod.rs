//! The vectors that kernels are written over: 16 lanes of 32 bits, which is a cache line and a row of a tile.

#![allow(clippy::needless_range_loop, reason = "register tiles are nested arrays, which read best with indices")]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod avx512_bf16;
#[cfg(target_arch = "aarch64")]
mod neon;
mod plain;
#[cfg(test)]
pub(crate) mod tests;

use std::f32::consts::LOG2_E;

use bytemuck::Pod;
use half::f16;

#[cfg(target_arch = "aarch64")]
pub(crate) use self::neon::Neon;
pub(crate) use self::plain::Plain;
#[cfg(target_arch = "x86_64")]
pub(crate) use self::{
    avx2::Avx2,
    avx512::Avx512,
    avx512_bf16::{Avx512Bf16, Bf16Pairs},
};
use crate::memory::LINE;

/// The lanes of a vector.
pub(crate) const LANES: usize = 16;

/// A vector of integers in memory.
pub(crate) type Words = [i32; LANES];

/// How the lanes of a vector become one value.
#[derive(Clone, Copy)]
pub(crate) enum Reduction {
    Sum,
    Largest,
}

/// Proof that this processor has an instruction set, and the operations on its vectors.
///
/// The operations become instructions only inside [`Simd::vectorize`], so everything that calls them is
/// `#[inline(always)]`, and uses loops where a closure might be left out of line.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// 16 `f32`s.
    type Floats: Pod;
    /// 16 `i32`s, or 64 bytes.
    type Ints: Pod;
    /// The vectors that fit in registers.
    const REGISTERS: usize;
    /// Whether the set has [`Simd::signed_dots`].
    const SIGNED_DOTS: bool = false;

    /// Calls `body`, compiled with this set's instructions.
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, fused where the set can.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The larger, or `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The smaller, or `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The sum of the lanes.
    fn sum(self, a: Self::Floats) -> f32;
    /// The largest lane, if none is NaN.
    fn largest(self, a: Self::Floats) -> f32;
    /// The even lanes of `a` and then `b`, and their odd lanes.
    fn deinterleave(self, a: Self::Floats, b: Self::Floats) -> [Self::Floats; 2];
    /// The lane of `table` that the low `bits`, 3 or 4, of each index name. The table repeats after `2^bits` lanes.
    fn permute(self, bits: usize, table: Self::Floats, indices: Self::Ints) -> Self::Floats;

    fn splat_int(self, value: i32) -> Self::Ints;
    /// Wraps on overflow.
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Multiplies each half of each lane, and keeps the low 16 bits.
    fn mul_shorts(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, a: Self::Ints, bits: usize) -> Self::Ints;
    /// Shifts in zeros.
    fn shift_right(self, a: Self::Ints, bits: usize) -> Self::Ints;
    /// Shifts in the sign.
    fn shift_right_signed(self, a: Self::Ints, bits: usize) -> Self::Ints;

    /// Multiplies each of `codes`, whose bytes are below `2^bits`, by each of `quads`. A lane of that pair's sums gains
    /// the products of its four bytes in each vector with the four signed bytes of the matching quad. It is exact.
    fn dots<const CODES: usize, const QUADS: usize>(
        self,
        bits: usize,
        sums: &mut [[Self::Ints; CODES]; QUADS],
        codes: [&[Words; 4]; CODES],
        quads: [&[i32; 4]; QUADS],
    );

    /// [`Simd::dots`] of codes that are signed bytes.
    fn signed_dots<const CODES: usize, const QUADS: usize>(
        self,
        _sums: &mut [[Self::Ints; CODES]; QUADS],
        _codes: [&[Words; 4]; CODES],
        _quads: [&[i32; 4]; QUADS],
    ) {
        unreachable!("this set multiplies only unsigned codes")
    }

    fn to_floats(self, a: Self::Ints) -> Self::Floats;
    /// Rounds ties to even. A lane that is NaN or out of range becomes any integer.
    fn round(self, a: Self::Floats) -> Self::Ints;
    fn widen_f16(self, values: [f16; LANES]) -> Self::Floats;
    /// Rounds to nearest.
    fn narrow_f16(self, a: Self::Floats) -> [f16; LANES];
    fn widen_u16(self, values: [u16; LANES]) -> Self::Ints;
    fn widen_u8(self, values: [u8; LANES]) -> Self::Ints;
    /// The entry of `table` for each byte of `indices`, which are below 16.
    fn look_up(self, table: [u8; 16], indices: Self::Ints) -> Self::Ints;
    /// The low 16 bits of each lane, and the high 16.
    fn unzip(self, a: Self::Ints) -> [[u16; LANES]; 2];
    /// Narrows lanes that are within the range of `i8`.
    fn narrow(self, a: Self::Ints) -> [i8; LANES];

    /// The `bits` bits of each byte from bit `shift` on.
    #[inline(always)]
    fn byte_field(self, a: Self::Ints, shift: usize, bits: usize) -> Self::Ints {
        self.and(self.shift_right(a, shift), self.splat_int(0x0101_0101 * ((1 << bits) - 1)))
    }

    /// Makes the compiler compute such values in the order of the source, where another order would spill registers.
    #[inline(always)]
    fn in_order(self, a: Self::Floats) -> Self::Floats {
        a
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        bytemuck::cast(*values)
    }

    /// Loads up to 16 values, with `padding` in the other lanes.
    #[inline(always)]
    fn load_padded(self, values: &[f32], padding: f32) -> Self::Floats {
        self.load(&padded(values, padding))
    }

    #[inline(always)]
    fn lanes(self, a: Self::Floats) -> [f32; LANES] {
        bytemuck::cast(a)
    }

    /// Stores as many lanes as `target` has room for.
    #[inline(always)]
    fn store(self, a: Self::Floats, target: &mut [f32]) {
        match target.first_chunk_mut() {
            Some(whole) => *whole = self.lanes(a),
            None => target.copy_from_slice(&self.lanes(a)[..target.len()]),
        }
    }

    /// Reduces each of 16 vectors to one lane of the result, at a fraction of the cost of reducing them one by one.
    #[inline(always)]
    fn reduce_each(self, reduction: Reduction, mut tree: [Self::Floats; LANES]) -> Self::Floats {
        for width in [8, 4, 2, 1] {
            for node in 0..width {
                let [even, odd] = self.deinterleave(tree[2 * node], tree[2 * node + 1]);
                tree[node] = match reduction {
                    Reduction::Sum => self.add(even, odd),
                    Reduction::Largest => self.max(even, odd),
                };
            }
        }
        tree[0]
    }

    /// `e^x` within 3 × 10⁻⁷ of its value. It is 0 below -87.7 and ∞ above 88.4.
    #[inline(always)]
    fn exp(self, x: Self::Floats) -> Self::Floats {
        // The first part has few enough bits for its product with the exponent to be exact.
        const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
        let mut rest = self.min(self.splat(89.0), self.max(self.splat(-88.0), x));
        let exponent = self.round(self.mul(rest, self.splat(LOG2_E)));
        for part in LN_2_PARTS {
            rest = self.mul_add(self.to_floats(exponent), self.splat(-part), rest);
        }
        let mut series = self.splat(1.0 / 5040.0);
        for coefficient in TAYLOR {
            series = self.mul_add(series, rest, self.splat(coefficient));
        }
        self.mul(series, bytemuck::cast(self.shift_left(self.add_ints(exponent, self.splat_int(127)), 23)))
    }
}

/// The first `N` of `values`, followed by `padding` if there are fewer.
#[inline(always)]
pub(crate) fn padded<T: Copy, const N: usize>(values: &[T], padding: T) -> [T; N] {
    if let Some(whole) = values.first_chunk() {
        return *whole;
    }
    let mut lanes = [padding; N];
    lanes[..values.len()].copy_from_slice(values);
    lanes
}

/// Whether fetched bytes are worth a place in the last-level cache.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Retention {
    #[default]
    Keep,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "it is known to pay only on AMD's processors"))]
    Discard,
}

impl Retention {
    /// For bytes that will be gone from every cache before they are read again. AMD's processors deliver them faster
    /// when told so. Intel's would also keep them out of the second level, and can drop them before they are used.
    pub fn of_single_use() -> Self {
        #[cfg(target_arch = "x86_64")]
        if std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth" {
            return Self::Discard;
        }
        Self::Keep
    }

    /// Starts to fetch the cache line at any address, valid or not.
    #[inline(always)]
    pub fn prefetch<T>(self, address: *const T) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has the instructions, and they never fault.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_NTA, _MM_HINT_T0, _mm_prefetch};
            match self {
                Self::Keep => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
                Self::Discard => _mm_prefetch::<_MM_HINT_NTA>(address.cast()),
            }
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: every AArch64 processor has the instruction, and it never faults.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let _ = address;
    }
}

/// Starts to fetch the cache line at any address, and keeps it.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    Retention::Keep.prefetch(address);
}

/// Starts to fetch `bytes` from any address on.
#[inline(always)]
pub(crate) fn prefetch_range(address: usize, bytes: usize) {
    for line in address / LINE..(address + bytes).div_ceil(LINE) {
        prefetch(std::ptr::without_provenance::<u8>(line * LINE));
    }
}

/// Defines methods of an instruction set, each one expression of its intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            // SAFETY: `self` proves that the processor has the instructions, and they take no pointers.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
