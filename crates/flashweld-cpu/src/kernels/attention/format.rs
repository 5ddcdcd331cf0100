//! How elements are stored, and how they are multiplied.

use std::marker::PhantomData;

use bytemuck::cast;
use flashweld_core::attention::Element;
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::Vector;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx512, Avx512Bf16, Bf16Pairs};
use crate::simd::{LANES, Simd, padded};

/// The type of a tensor's elements.
pub(in crate::kernels) trait Stored: Element + Send + Sync {
    fn widen<S: Simd>(simd: S, elements: [Self; LANES]) -> S::Floats;

    /// Rounds to the nearest.
    fn narrow(lanes: Vector) -> [Self; LANES];

    /// Widens the first 16 elements, with zeros for any that are missing.
    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[Self]) -> S::Floats {
        Self::widen(simd, padded(elements, Self::zeroed()))
    }
}

impl Stored for f32 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, elements: Vector) -> S::Floats {
        simd.load(&elements)
    }

    #[inline(always)]
    fn narrow(lanes: Vector) -> Vector {
        lanes
    }
}

impl Stored for f16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, elements: [Self; LANES]) -> S::Floats {
        simd.widen_f16(elements)
    }

    #[inline(always)]
    fn narrow(lanes: Vector) -> [Self; LANES] {
        let mut elements = [Self::ZERO; LANES];
        elements.convert_from_f32_slice(&lanes);
        elements
    }
}

impl Stored for bf16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, elements: [Self; LANES]) -> S::Floats {
        cast(simd.shift_left(simd.widen_u16(cast(elements)), 16))
    }

    #[inline(always)]
    fn narrow(lanes: Vector) -> [Self; LANES] {
        let mut elements = [Self::ZERO; LANES];
        elements.convert_from_f32_slice(&lanes);
        elements
    }
}

/// The vectors of a [`Multiplier`].
pub(super) type Floats<M> = <<M as Multiplier>::Simd as Simd>::Floats;

/// The instruction of the two products. It takes *words*: 32 bits that hold [`Multiplier::TERMS`] consecutive factors.
pub(super) trait Multiplier: Copy + Send + Sync + 'static {
    type Simd: Simd;
    /// The products that a lane sums at once: 1 or 2.
    const TERMS: usize;
    const NAME: &'static str;

    fn simd(self) -> Self::Simd;

    /// [`Simd::vectorize`], with the instruction.
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    /// Adds the products of the words of `a` and `b` to `sums`.
    fn multiply_add(self, a: Floats<Self>, b: Floats<Self>, sums: Floats<Self>) -> Floats<Self>;

    /// The words of the first `TERMS` vectors.
    fn round(self, vectors: [Floats<Self>; 2]) -> Floats<Self>;
}

/// A [`Multiplier`], and how it makes words of the elements of a tensor. Elements that a row lacks are zeros.
pub(super) trait Format: Copy + Send + Sync + 'static {
    type Element: Stored;
    type Multiplier: Multiplier;

    fn multiplier(self) -> Self::Multiplier;

    /// The first 16 words of a row.
    fn along(self, row: &[Self::Element]) -> Floats<Self::Multiplier>;

    /// A word for each of the first 16 columns of the first `TERMS` rows.
    fn across(self, rows: [&[Self::Element]; 2]) -> Floats<Self::Multiplier>;
}

/// A word is an `f32`.
#[derive(Clone, Copy)]
pub(super) struct Single<S>(pub S);

impl<S: Simd> Multiplier for Single<S> {
    type Simd = S;
    const TERMS: usize = 1;
    const NAME: &'static str = "f32";

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.vectorize(body)
    }

    #[inline(always)]
    fn multiply_add(self, a: S::Floats, b: S::Floats, sums: S::Floats) -> S::Floats {
        self.0.mul_add(a, b, sums)
    }

    #[inline(always)]
    fn round(self, vectors: [S::Floats; 2]) -> S::Floats {
        vectors[0]
    }
}

/// Elements of any type, widened to `f32`.
#[derive(Clone, Copy)]
pub(super) struct Widened<S, T>(S, PhantomData<T>);

impl<S, T> Widened<S, T> {
    pub fn new(simd: S) -> Self {
        Self(simd, PhantomData)
    }
}

impl<S: Simd, T: Stored> Format for Widened<S, T> {
    type Element = T;
    type Multiplier = Single<S>;

    #[inline(always)]
    fn multiplier(self) -> Single<S> {
        Single(self.0)
    }

    #[inline(always)]
    fn along(self, row: &[T]) -> S::Floats {
        T::load(self.0, row)
    }

    #[inline(always)]
    fn across(self, rows: [&[T]; 2]) -> S::Floats {
        T::load(self.0, rows[0])
    }
}

#[cfg(target_arch = "x86_64")]
impl Multiplier for Avx512Bf16 {
    type Simd = Avx512;
    const TERMS: usize = 2;
    const NAME: &'static str = "bf16";

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.base()
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        Self::vectorize(self, body)
    }

    #[inline(always)]
    fn multiply_add(self, a: Floats<Self>, b: Floats<Self>, sums: Floats<Self>) -> Floats<Self> {
        self.dot_pairs(a, b, sums)
    }

    #[inline(always)]
    fn round(self, [first, second]: [Floats<Self>; 2]) -> Floats<Self> {
        self.round_pairs(first, second)
    }
}

#[cfg(target_arch = "x86_64")]
impl Format for Avx512Bf16 {
    type Element = bf16;
    type Multiplier = Self;

    #[inline(always)]
    fn multiplier(self) -> Self {
        self
    }

    #[inline(always)]
    fn along(self, row: &[bf16]) -> Floats<Self> {
        self.load_pairs(row)
    }

    #[inline(always)]
    fn across(self, [low, high]: [&[bf16]; 2]) -> Floats<Self> {
        let simd = self.base();
        cast(simd.or(simd.widen_u16(cast(padded::<_, LANES>(low, bf16::ZERO))), cast(bf16::load(simd, high))))
    }
}
