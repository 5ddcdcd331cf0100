//! Quantized tensors: how their rows are read, and the routines that make them and undo them.

mod dequantize;
mod quantize;

use std::marker::PhantomData;

use bytemuck::cast;
use flashweld_core::{
    attention::{
        Dtype, Strides,
        quantized::{Granularity, Precision, QuantizedShape},
    },
    op::MAX_HEAD_DIM,
    operand::{QuantizedPart, Role},
};
use half::{bf16, f16};

use self::{dequantize::Dequantize, quantize::Quantize};
use super::{Routine, attention::Stored, operands::Views, page::Vector};
use crate::{
    pool::Pool,
    simd::{LANES, Simd, padded},
};

/// The codes that a vector of bytes holds.
pub(super) const VECTOR_CODES: usize = 4 * LANES;

/// Room for any row as floats, in whole cache lines.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(super) struct RowBuffer(pub [Vector; MAX_HEAD_DIM / LANES]);

pub(super) fn plan<S: Simd>(
    simd: S,
    shape: QuantizedShape,
    (dtype, strides): (Dtype, Strides),
    inverse: bool,
) -> Box<dyn Routine> {
    fn typed<S: Simd, T: Stored>(simd: S, layout: Layout, strides: Strides, inverse: bool) -> Box<dyn Routine> {
        if inverse {
            Box::new(Dequantize { simd, layout, strides, element: PhantomData::<T> })
        } else {
            Box::new(Quantize { simd, layout, strides, element: PhantomData::<T> })
        }
    }
    match dtype {
        Dtype::F32 => typed::<S, f32>(simd, Layout(shape), strides, inverse),
        Dtype::F16 => typed::<S, f16>(simd, Layout(shape), strides, inverse),
        Dtype::BF16 => typed::<S, bf16>(simd, Layout(shape), strides, inverse),
    }
}

/// The indices of a row.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub batch: usize,
    pub token: usize,
    pub head: usize,
}

impl Place {
    #[inline(always)]
    fn start(self, strides: Strides) -> usize {
        self.batch * strides.batch + self.token * strides.token + self.head * strides.head
    }
}

/// Where the codes, the scale and the mean of each row are.
#[derive(Clone, Copy)]
pub(super) struct Layout(pub QuantizedShape);

impl Layout {
    #[inline(always)]
    pub fn vectors(&self) -> usize {
        self.0.extent.dim / LANES
    }

    #[inline(always)]
    pub fn row_bytes(&self) -> usize {
        self.0.extent.dim * self.0.strategy.precision.bits() / 8
    }

    /// What makes a code unsigned.
    #[inline(always)]
    pub fn bias(&self) -> i32 {
        self.0.strategy.precision.largest() + 1
    }

    #[inline(always)]
    fn row(&self, place: Place) -> usize {
        (place.batch * self.0.extent.tokens + place.token) * self.0.extent.heads + place.head
    }

    #[inline(always)]
    fn scale(&self, place: Place) -> usize {
        match self.0.strategy.granularity {
            Granularity::Tensor => 0,
            Granularity::Row => self.row(place),
            Granularity::Block(each) => self.group(place, each),
        }
    }

    /// The number of a row's group, if a group is one head of `each` tokens.
    #[inline(always)]
    fn group(&self, place: Place, each: usize) -> usize {
        let extent = self.0.extent;
        // The usual mean is of a whole sequence, and two divisions would be much of a row's time.
        if each >= extent.tokens {
            return place.batch * extent.heads + place.head;
        }
        (place.batch * extent.tokens.div_ceil(each) + place.token / each) * extent.heads + place.head
    }

    /// The first row of such a group, and its tokens.
    #[inline(always)]
    fn members(&self, group: usize, each: usize) -> (Place, usize) {
        let extent = self.0.extent;
        let (block, blocks) = (group / extent.heads, extent.tokens.div_ceil(each));
        let first = Place { batch: block / blocks, token: block % blocks * each, head: group % extent.heads };
        (first, each.min(extent.tokens - first.token))
    }

    /// The mean of a row among `means`, which is empty if the strategy does not centre.
    #[inline(always)]
    fn mean<'a>(&self, means: &'a [Vector], place: Place) -> &'a [Vector] {
        match self.0.strategy.centring {
            Some(each) => &means[self.group(place, each) * self.vectors()..][..self.vectors()],
            None => &[],
        }
    }

    /// About the bytes that converting a token touches.
    fn token_bytes(&self) -> usize {
        self.0.extent.heads * self.0.extent.dim * size_of::<f32>()
    }

    /// Has some thread call `visit` once for each row, with room for its floats.
    fn each_row<S: Simd>(self, simd: S, pool: &mut Pool, visit: impl Fn(Place, &mut [Vector]) + Sync) {
        let extent = self.0.extent;
        pool.split(extent.batch * extent.tokens, self.token_bytes(), |items| {
            simd.vectorize(
                #[inline(always)]
                || {
                    let row = &mut RowBuffer::default().0[..self.vectors()];
                    for item in items {
                        let (batch, token) = (item / extent.tokens, item % extent.tokens);
                        for head in 0..extent.heads {
                            visit(Place { batch, token, head }, row);
                        }
                    }
                },
            );
        });
    }

    /// Some of a row's codes from vector `index` on, each as a byte with the [bias](Self::bias) added.
    #[inline(always)]
    pub fn unsigned<S: Simd>(&self, simd: S, row: &[u8], index: usize) -> S::Ints {
        let bytes = |byte: u8| i32::from_ne_bytes([byte; 4]);
        match self.0.strategy.precision {
            Precision::Int8 => {
                let codes = padded::<_, VECTOR_CODES>(&row[index * VECTOR_CODES..], 0);
                simd.xor(cast(codes), simd.splat_int(bytes(0x80)))
            }
            Precision::Int4 => {
                let fours =
                    simd.widen_u16(cast(padded::<_, { VECTOR_CODES / 2 }>(&row[index * VECTOR_CODES / 2..], 0)));
                let pairs = simd.and(simd.or(fours, simd.shift_left(fours, 8)), simd.splat_int(0x00FF_00FF));
                let codes = simd.and(simd.or(pairs, simd.shift_left(pairs, 4)), simd.splat_int(bytes(0x0F)));
                simd.xor(codes, simd.splat_int(bytes(0x08)))
            }
        }
    }
}

/// A quantized tensor, to be read.
#[derive(Clone, Copy)]
pub(super) struct Quantized<'a> {
    pub layout: Layout,
    pub codes: &'a [u8],
    scales: &'a [f32],
    zero_points: &'a [f32],
    means: &'a [Vector],
}

impl<'a> Quantized<'a> {
    /// The op's quantized tensor `index`.
    pub fn new(layout: Layout, views: Views<'a>, index: u8) -> Self {
        let role = |part| Role::Quantized(index, part);
        Self {
            layout,
            codes: views.read(role(QuantizedPart::Codes)),
            scales: views.read(role(QuantizedPart::Scales)),
            zero_points: views.read(role(QuantizedPart::ZeroPoints)),
            means: views.read(role(QuantizedPart::Means)),
        }
    }

    #[inline(always)]
    pub fn row(&self, place: Place) -> &'a [u8] {
        &self.codes[self.layout.row(place) * self.layout.row_bytes()..][..self.layout.row_bytes()]
    }

    /// The scale and the zero point of a row.
    #[inline(always)]
    pub fn grid(&self, place: Place) -> [f32; 2] {
        let index = self.layout.scale(place);
        [self.scales[index], self.zero_points.get(index).copied().unwrap_or(0.0)]
    }

    /// The mean of a row, which is empty if the strategy does not centre.
    #[inline(always)]
    pub fn mean(&self, place: Place) -> &'a [Vector] {
        self.layout.mean(self.means, place)
    }

    /// Writes what a row stands for, less its mean, and returns the sum of its codes by lane.
    #[inline(always)]
    pub fn centred<S: Simd>(&self, simd: S, place: Place, target: &mut [Vector]) -> S::Floats {
        let (row, [scale, zero_point], mut sum) = (self.row(place), self.grid(place), simd.splat(0.0));
        for (index, targets) in target.chunks_mut(VECTOR_CODES / LANES).enumerate() {
            let runs: [[u8; LANES]; VECTOR_CODES / LANES] = cast(self.layout.unsigned(simd, row, index));
            for (target, run) in targets.iter_mut().zip(runs) {
                let codes = simd.to_floats(simd.add_ints(simd.widen_u8(run), simd.splat_int(-self.layout.bias())));
                *target = simd.lanes(simd.mul(simd.sub(codes, simd.splat(zero_point)), simd.splat(scale)));
                sum = simd.add(sum, codes);
            }
        }
        sum
    }

    /// [`Self::centred`], with the mean. Any rotation stays.
    #[inline(always)]
    pub fn restored<S: Simd>(&self, simd: S, place: Place, target: &mut [Vector]) -> S::Floats {
        let sum = self.centred(simd, place, target);
        for (target, mean) in target.iter_mut().zip(self.mean(place)) {
            *target = simd.lanes(simd.add(simd.load(target), simd.load(mean)));
        }
        sum
    }
}
