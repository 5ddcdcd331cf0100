//! One tile of 16 rows times one to four tokens.
//!
//! A lane is a row, so nothing is ever summed across lanes. Each group of weights is unpacked once into registers,
//! and each token's activations are broadcast against it. A token's sums run in the same order in any company.

use std::marker::PhantomData;

use bytemuck::{Pod, cast};
use flashweld_core::{
    MatrixShape, WeightType,
    layout::{CHUNK_GROUPS, Layout, Scales, TILE_ROWS},
};

use super::{activations::Block, with_count};
use crate::{
    memory::LINE,
    simd::{LANES, Retention, Simd},
};

/// The most tokens that share one pass over a tile.
pub(super) const TILE_TOKENS: usize = 4;
/// How far ahead of its reads a thread fetches: about what memory delivers to one core within its latency.
pub(super) const PREFETCH_BYTES: usize = 6912;

/// A value for each row of a tile.
pub(super) type Rows = [f32; TILE_ROWS];

/// The activations of consecutive tokens, in the forms that the matrices of a projection take.
#[derive(Clone, Copy)]
pub(super) struct Activations<'a> {
    /// Padded with zeros to whole groups.
    pub floats: &'a [f32],
    pub blocks: &'a [Block],
    /// The elements from one token to the next, in each form.
    pub float_stride: usize,
    pub block_stride: usize,
    /// How to fetch the weights that multiply them.
    pub retention: Retention,
}

/// Multiplies a tile of `matrix` by the first `products.len()` tokens of `input`.
pub(super) fn multiply<S: Simd>(
    simd: S,
    matrix: &MatrixShape,
    tile: &[u8],
    input: &Activations<'_>,
    products: &mut [Rows],
) {
    macro_rules! dispatch {
        ($($name:ident)*) => {
            match matrix.weight_type {
                $(WeightType::$name => with_count!(
                    products.len(),
                    multiply_as::<S, { WeightType::$name as usize }>(simd, matrix.columns, tile, input, products)
                ),)*
            }
        };
    }
    dispatch!(F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K);
}

#[inline(never)]
fn multiply_as<S: Simd, const TYPE: usize, const TOKENS: usize>(
    simd: S,
    columns: usize,
    tile: &[u8],
    input: &Activations<'_>,
    products: &mut [Rows],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let groups = Chunk::<S, TYPE>::LAYOUT.groups(columns);
            let mut sums = [simd.splat(0.0); TOKENS];
            for first in (0..groups).step_by(CHUNK_GROUPS) {
                let chunk = Chunk::<S, TYPE>::new(simd, tile, first, CHUNK_GROUPS.min(groups - first));
                let partial: [S::Floats; TOKENS] = match Chunk::<S, TYPE>::LAYOUT {
                    Layout::Codes { bits, scales } => chunk.times_blocks(bits, scales, input),
                    _ => chunk.times_floats(input),
                };
                add_each(simd, &mut sums, &partial);
            }
            for token in 0..TOKENS {
                products[token] = simd.lanes(sums[token]);
            }
        },
    );
}

#[inline(always)]
fn add_each<S: Simd, const TOKENS: usize>(simd: S, sums: &mut [S::Floats; TOKENS], terms: &[S::Floats; TOKENS]) {
    for token in 0..TOKENS {
        sums[token] = simd.add(sums[token], terms[token]);
    }
}

/// Up to eight groups of a tile whose type is `WeightType::ALL[TYPE]`.
struct Chunk<'a, S, const TYPE: usize> {
    simd: S,
    start: *const u8,
    first: usize,
    groups: usize,
    tile: PhantomData<&'a [u8]>,
}

/// What turns a group's codes into weights: `factor * (code - zero_point) + minimum`.
struct GroupScales<S: Simd> {
    /// One for each half of the group.
    factors: [S::Floats; 2],
    minimum: S::Floats,
}

impl<'a, S: Simd, const TYPE: usize> Chunk<'a, S, TYPE> {
    const LAYOUT: Layout = Layout::of(WeightType::ALL[TYPE]);
    const BYTES: usize = Self::LAYOUT.chunk_bytes(CHUNK_GROUPS);

    #[inline(always)]
    fn new(simd: S, tile: &'a [u8], first: usize, groups: usize) -> Self {
        const { assert!(WeightType::ALL[TYPE] as usize == TYPE) };
        let bytes = &tile[first / CHUNK_GROUPS * Self::BYTES..][..Self::LAYOUT.chunk_bytes(groups)];
        Self { simd, start: bytes.as_ptr(), first, groups, tile: PhantomData }
    }

    /// Element `index` of the plane at `offset`. Callers name only planes of the layout and groups of the chunk.
    #[inline(always)]
    fn read<T: Pod>(&self, offset: usize, index: usize) -> T {
        debug_assert!(offset + (index + 1) * size_of::<T>() <= Self::LAYOUT.chunk_bytes(self.groups));
        // SAFETY: `new` checked that the tile holds every plane of `groups` groups.
        unsafe { self.start.add(offset).cast::<T>().add(index).read_unaligned() }
    }

    #[inline(always)]
    fn code_plane(&self, plane: usize, group: usize) -> S::Ints {
        self.read(Self::LAYOUT.code_offset(self.groups, plane), group)
    }

    #[inline(always)]
    fn scale_plane(&self, plane: usize, group: usize) -> [u16; LANES] {
        self.read(Self::LAYOUT.scale_offset(self.groups, plane), group)
    }

    /// Fetches one group's worth of the bytes ahead, in address order.
    #[inline(always)]
    fn fetch_ahead(&self, group: usize, retention: Retention) {
        let share = Self::BYTES / CHUNK_GROUPS;
        for line in 0..share.div_ceil(LINE) {
            retention.prefetch(self.start.wrapping_add(PREFETCH_BYTES + group * share + line * LINE));
        }
    }

    #[inline(always)]
    fn times_floats<const TOKENS: usize>(&self, input: &Activations<'_>) -> [S::Floats; TOKENS] {
        let (simd, columns) = (self.simd, Self::LAYOUT.group_columns());
        let mut values = [&[][..]; TOKENS];
        for (token, values) in values.iter_mut().enumerate() {
            *values = &input.floats[token * input.float_stride + self.first * columns..][..self.groups * columns];
        }
        let mut sums = [simd.splat(0.0); TOKENS];
        for group in 0..self.groups {
            self.fetch_ahead(group, input.retention);
            // Each group has a chain of its own, so that one need not wait for the last.
            let mut group_sums = [simd.splat(0.0); TOKENS];
            for plane in 0..Self::LAYOUT.code_planes() {
                let words = self.code_plane(plane, group);
                let weights: [S::Floats; 2] = match Self::LAYOUT {
                    Layout::F16 => self.f16_pair(words),
                    Layout::BF16 => cast([simd.shift_left(words, 16), simd.and(words, simd.splat_int(!0xFFFF))]),
                    _ => cast([words; 2]),
                };
                let per_word = columns / Self::LAYOUT.code_planes();
                for token in 0..TOKENS {
                    let values = &values[token][group * columns..][..columns];
                    for part in 0..per_word {
                        let value = simd.splat(values[plane * per_word + part]);
                        group_sums[token] = simd.mul_add(weights[part], value, group_sums[token]);
                    }
                }
            }
            add_each(simd, &mut sums, &group_sums);
        }
        sums
    }

    #[inline(always)]
    fn f16_pair(&self, words: S::Ints) -> [S::Floats; 2] {
        let [low, high] = self.simd.unzip(words);
        [self.simd.widen_f16(cast(low)), self.simd.widen_f16(cast(high))]
    }

    #[inline(always)]
    fn times_blocks<const TOKENS: usize>(
        &self,
        bits: usize,
        scales: Scales,
        input: &Activations<'_>,
    ) -> [S::Floats; TOKENS] {
        let simd = self.simd;
        let mut blocks = [&[][..]; TOKENS];
        for (token, blocks) in blocks.iter_mut().enumerate() {
            *blocks = &input.blocks[token * input.block_stride + self.first..][..self.groups];
        }
        let has_minimum = matches!(scales, Scales::Affine | Scales::TwoLevelAffine);
        let chunk_scales = self.chunk_scales(scales);
        let mut sums = [simd.splat(0.0); TOKENS];
        for group in 0..self.groups {
            self.fetch_ahead(group, input.retention);
            let mut dots = [[simd.splat_int(0); 2]; TOKENS];
            for half in 0..2 {
                let codes = self.unsigned_codes(bits, group, half);
                for token in 0..TOKENS {
                    let block = &blocks[token][group];
                    // Codes without a minimum stand for zero at the middle of their range.
                    let start = match (scales, half) {
                        (Scales::TwoLevelHalves, _) => simd.splat_int(block.negated_halves[half] << (bits - 1)),
                        (Scales::Symmetric, 0) => simd.splat_int(block.negated_total << (bits - 1)),
                        (_, 0) => simd.splat_int(0),
                        _ => dots[token][0],
                    };
                    dots[token][half] = simd.dot(bits, start, &codes, &block.quads[half]);
                }
            }
            let GroupScales { factors, minimum } = self.group_scales(scales, chunk_scales, group);
            for token in 0..TOKENS {
                let (block, [first, last]) = (&blocks[token][group], dots[token]);
                let product = if scales == Scales::TwoLevelHalves {
                    simd.mul_add(simd.to_floats(first), factors[0], simd.mul(simd.to_floats(last), factors[1]))
                } else {
                    simd.mul(simd.to_floats(last), factors[0])
                };
                sums[token] = simd.mul_add(product, simd.splat(block.scale), sums[token]);
                if has_minimum {
                    sums[token] = simd.mul_add(minimum, simd.splat(block.sum), sums[token]);
                }
            }
        }
        sums
    }

    /// The four quads of one half of a group, a code to a byte. Signed 8-bit codes are offset by 128.
    #[inline(always)]
    fn unsigned_codes(&self, bits: usize, group: usize, half: usize) -> [S::Ints; 4] {
        let simd = self.simd;
        let mut codes = [simd.splat_int(0); 4];
        for (index, code) in codes.iter_mut().enumerate() {
            let quad = 4 * half + index;
            if bits == 8 {
                *code = simd.xor(self.code_plane(quad, group), self.each_byte(0x80));
                continue;
            }
            *code = simd.and(simd.shift_right(self.code_plane(index, group), 4 * half), self.each_byte(0xF));
            if bits > 4 {
                let (plane, at) = self.high_bits(bits, group, quad);
                let moved = if at < 4 { simd.shift_left(plane, 4 - at) } else { simd.shift_right(plane, at - 4) };
                *code = simd.or(*code, simd.and(moved, self.each_byte((1 << bits) - 16)));
            }
        }
        codes
    }

    /// Bytes that hold a quad's bits above the fourth side by side, and the place of the first.
    #[inline(always)]
    fn high_bits(&self, bits: usize, group: usize, quad: usize) -> (S::Ints, usize) {
        let (simd, fifth) = (self.simd, self.code_plane(4, group));
        if bits == 5 {
            return (fifth, quad);
        }
        // The even quads share one interleaving of the two planes, and the odd quads another.
        let (fifth, sixth) =
            (simd.shift_right(fifth, quad % 2), simd.shift_left(self.code_plane(5, group), 1 - quad % 2));
        (simd.or(simd.and(fifth, self.each_byte(0x55)), simd.and(sixth, self.each_byte(0xAA))), quad - quad % 2)
    }

    #[inline(always)]
    fn each_byte(&self, byte: u8) -> S::Ints {
        self.simd.splat_int(i32::from_le_bytes([byte; 4]))
    }

    /// What multiplies the groups' scales, and what multiplies their minimums.
    #[inline(always)]
    fn chunk_scales(&self, scales: Scales) -> [S::Floats; 2] {
        let (simd, offset) = (self.simd, Self::LAYOUT.chunk_scale_offset(self.groups));
        match scales {
            Scales::TwoLevelAffine => {
                let [scale, minimum] = self.f16_pair(self.read(offset, 0));
                [scale, simd.sub(simd.splat(0.0), minimum)]
            }
            Scales::TwoLevelHalves => [self.read(offset, 0); 2],
            Scales::Symmetric | Scales::Affine => [simd.splat(1.0); 2],
        }
    }

    #[inline(always)]
    fn group_scales(&self, scales: Scales, chunk_scales: [S::Floats; 2], group: usize) -> GroupScales<S> {
        let (simd, words) = (self.simd, self.scale_plane(0, group));
        let zero = simd.splat(0.0);
        match scales {
            Scales::Symmetric => GroupScales { factors: [simd.widen_f16(cast(words)); 2], minimum: zero },
            Scales::Affine => GroupScales {
                factors: [simd.widen_f16(cast(words)); 2],
                minimum: simd.widen_f16(cast(self.scale_plane(1, group))),
            },
            Scales::TwoLevelAffine => {
                let words = simd.widen_u16(words);
                let (scale, minimum) = (simd.and(words, simd.splat_int(0xFF)), simd.shift_right(words, 8));
                GroupScales {
                    factors: [simd.mul(simd.to_floats(scale), chunk_scales[0]); 2],
                    minimum: simd.mul(simd.to_floats(minimum), chunk_scales[1]),
                }
            }
            Scales::TwoLevelHalves => {
                let (words, mut factors) = (simd.widen_u16(words), chunk_scales);
                for (half, factor) in factors.iter_mut().enumerate() {
                    let scale = simd.shift_right_signed(simd.shift_left(words, 24 - 8 * half), 24);
                    *factor = simd.mul(simd.to_floats(scale), *factor);
                }
                GroupScales { factors, minimum: zero }
            }
        }
    }
}
