//! Arrays, which the compiler vectorizes with whatever every processor of the target has.

use std::array::from_fn;

use half::{f16, slice::HalfFloatSliceExt};

use super::{LANES, Simd};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Plain;

type Floats = [f32; LANES];
type Ints = [i32; LANES];

/// Defines methods that compute lane `$lane` of their result with one expression.
macro_rules! lanewise {
    ($lane:ident; $(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline]
        fn $name(self, $($argument: $type),*) -> $output {
            from_fn(|$lane| $body)
        }
    )*};
}

#[inline]
fn dot(mut sums: Ints, codes: &[Ints; 4], quads: &[i32; 4]) -> Ints {
    for (codes, quad) in codes.iter().zip(quads) {
        for (byte, factor) in quad.to_le_bytes().into_iter().enumerate() {
            for (sum, code) in sums.iter_mut().zip(codes) {
                *sum = sum.wrapping_add((code >> (8 * byte) & 0xFF) * i32::from(factor as i8));
            }
        }
    }
    sums
}

impl Simd for Plain {
    type Floats = Floats;
    type Ints = Ints;
    const REGISTERS: usize = 4;

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    lanewise! { i;
        fn add(a: Floats, b: Floats) -> Floats { a[i] + b[i] }
        fn sub(a: Floats, b: Floats) -> Floats { a[i] - b[i] }
        fn mul(a: Floats, b: Floats) -> Floats { a[i] * b[i] }
        fn div(a: Floats, b: Floats) -> Floats { a[i] / b[i] }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { a[i] * b[i] + c[i] }
        fn max(a: Floats, b: Floats) -> Floats { if a[i] > b[i] { a[i] } else { b[i] } }
        fn min(a: Floats, b: Floats) -> Floats { if a[i] < b[i] { a[i] } else { b[i] } }
        fn permute(_bits: usize, table: Floats, indices: Ints) -> Floats { table[indices[i] as usize % LANES] }

        fn add_ints(a: Ints, b: Ints) -> Ints { a[i].wrapping_add(b[i]) }
        fn mul_shorts(a: Ints, b: Ints) -> Ints { a[i].wrapping_mul(b[i]) & 0xFFFF | ((a[i] >> 16) * (b[i] >> 16)) << 16 }
        fn and(a: Ints, b: Ints) -> Ints { a[i] & b[i] }
        fn or(a: Ints, b: Ints) -> Ints { a[i] | b[i] }
        fn xor(a: Ints, b: Ints) -> Ints { a[i] ^ b[i] }
        fn shift_left(a: Ints, bits: usize) -> Ints { a[i] << bits }
        fn shift_right(a: Ints, bits: usize) -> Ints { (a[i] as u32 >> bits) as i32 }
        fn shift_right_signed(a: Ints, bits: usize) -> Ints { a[i] >> bits }

        fn to_floats(a: Ints) -> Floats { a[i] as f32 }
        fn round(a: Floats) -> Ints { a[i].round_ties_even() as i32 }
        fn widen_u16(values: [u16; LANES]) -> Ints { i32::from(values[i]) }
        fn widen_u8(values: [u8; LANES]) -> Ints { i32::from(values[i]) }
        fn narrow(a: Ints) -> [i8; LANES] { a[i] as i8 }
    }

    #[inline]
    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    #[inline]
    fn splat_int(self, value: i32) -> Ints {
        [value; LANES]
    }

    #[inline]
    fn sum(self, a: Floats) -> f32 {
        a.iter().sum()
    }

    #[inline]
    fn largest(self, a: Floats) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline]
    fn deinterleave(self, a: Floats, b: Floats) -> [Floats; 2] {
        let both = [a, b];
        [0, 1].map(|parity| from_fn(|lane| both.as_flattened()[2 * lane + parity]))
    }

    /// Kept out of line: unrolled into every kernel, it would take most of the crate's build time.
    #[inline(never)]
    fn dots<const CODES: usize, const QUADS: usize>(
        self,
        _bits: usize,
        sums: &mut [[Ints; CODES]; QUADS],
        codes: [&[Ints; 4]; CODES],
        quads: [&[i32; 4]; QUADS],
    ) {
        for (sums, quads) in sums.iter_mut().zip(quads) {
            sums.iter_mut().zip(codes).for_each(|(sums, codes)| *sums = dot(*sums, codes, quads));
        }
    }

    #[inline]
    fn narrow_f16(self, a: Floats) -> [f16; LANES] {
        let mut narrowed = [f16::ZERO; LANES];
        narrowed.convert_from_f32_slice(&a);
        narrowed
    }

    #[inline(never)]
    fn look_up(self, table: [u8; 16], indices: Ints) -> Ints {
        bytemuck::cast(bytemuck::cast::<_, [u8; 64]>(indices).map(|index| table[usize::from(index % 16)]))
    }

    #[inline]
    fn widen_f16(self, values: [f16; LANES]) -> Floats {
        let mut floats = [0.0; LANES];
        values.convert_to_f32_slice(&mut floats);
        floats
    }

    #[inline]
    fn unzip(self, a: Ints) -> [[u16; LANES]; 2] {
        [a.map(|lane| lane as u16), a.map(|lane| (lane >> 16) as u16)]
    }
}
