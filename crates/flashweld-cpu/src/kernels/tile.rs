//! One tile of 16 rows times one to four tokens.
//!
//! A lane is a row, so nothing is ever summed across lanes. Each group of weights is unpacked once into registers,
//! and each token's activations are broadcast against it. A token's sums run in the same order in any company.

use flashweld_core::{
    MatrixShape,
    layout::{CHUNK_GROUPS, TILE_ROWS},
};

use super::{
    activations::Block,
    chunk::{Chunk, GroupScales, with_type},
    with_count,
};
use crate::simd::{Retention, Simd};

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

impl<'a> Activations<'a> {
    /// The tokens from `token` on.
    #[inline(always)]
    pub fn skip(&self, token: usize) -> Self {
        Self {
            floats: &self.floats[token * self.float_stride..],
            blocks: &self.blocks[token * self.block_stride..],
            ..*self
        }
    }

    #[inline(always)]
    pub fn floats(&self, token: usize, first: usize, count: usize) -> &'a [f32] {
        &self.floats[token * self.float_stride + first..][..count]
    }

    #[inline(always)]
    pub fn blocks(&self, token: usize, first: usize, count: usize) -> &'a [Block] {
        &self.blocks[token * self.block_stride + first..][..count]
    }
}

/// Multiplies a tile of `matrix` by the first `products.len()` tokens of `input`.
pub(super) fn multiply<S: Simd>(
    simd: S,
    matrix: &MatrixShape,
    tile: &[u8],
    input: &Activations<'_>,
    products: &mut [Rows],
) {
    with_type!(matrix.weight_type, TYPE => {
        with_count!(products.len(), multiply_as::<S, TYPE>(simd, matrix.columns, tile, input, products))
    });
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
                let chunk = Chunk::<S, TYPE>::new(simd, tile, first, groups);
                let partial: [S::Floats; TOKENS] = if const { Chunk::<S, TYPE>::LAYOUT.is_quantized() } {
                    chunk.times_blocks(input)
                } else {
                    chunk.times_floats(input)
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

impl<S: Simd, const TYPE: usize> Chunk<'_, S, TYPE> {
    #[inline(always)]
    fn times_floats<const TOKENS: usize>(&self, input: &Activations<'_>) -> [S::Floats; TOKENS] {
        let (simd, columns) = (self.simd, Self::LAYOUT.group_columns());
        let mut values = [&[][..]; TOKENS];
        for (token, values) in values.iter_mut().enumerate() {
            *values = input.floats(token, self.first * columns, self.groups * columns);
        }
        let mut sums = [simd.splat(0.0); TOKENS];
        for group in 0..self.groups {
            self.fetch_ahead(group, PREFETCH_BYTES, input.retention);
            // Each group has a chain of its own, so that one need not wait for the last.
            let mut group_sums = [simd.splat(0.0); TOKENS];
            for plane in 0..Self::LAYOUT.code_planes() {
                let weights = self.floats(plane, group);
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
    fn times_blocks<const TOKENS: usize>(&self, input: &Activations<'_>) -> [S::Floats; TOKENS] {
        let simd = self.simd;
        let mut blocks = [&[][..]; TOKENS];
        for (token, blocks) in blocks.iter_mut().enumerate() {
            *blocks = input.blocks(token, self.first, self.groups);
        }
        let chunk_scales = self.chunk_scales();
        let mut sums = [simd.splat(0.0); TOKENS];
        for group in 0..self.groups {
            self.fetch_ahead(group, PREFETCH_BYTES, input.retention);
            let mut dots = [[simd.splat_int(0); 2]; TOKENS];
            for half in 0..2 {
                let codes = self.codes(group, half);
                for token in 0..TOKENS {
                    let block = &blocks[token][group];
                    let start = Self::start(simd, block, half, dots[token][0]);
                    dots[token][half] = simd.dot(Self::BITS, start, &codes, &block.quads[half]);
                }
            }
            let scales = self.group_scales(chunk_scales, group);
            for token in 0..TOKENS {
                sums[token] = Self::add_scaled(simd, &blocks[token][group], dots[token], &scales, sums[token]);
            }
        }
        sums
    }

    /// What the dot products of a half are added to: those of the `first` half if it has the same scales, and else
    /// what takes the middle of their range from the codes.
    #[inline(always)]
    pub fn start(simd: S, block: &Block, half: usize, first: S::Ints) -> S::Ints {
        let negated = match (Self::SCALES.has_minimum(), Self::HALF_FACTORS, half) {
            (_, false, 1) => return first,
            (true, ..) => 0,
            (false, true, _) => block.negated_halves[half],
            (false, false, _) => block.negated_total,
        };
        simd.shift_left(simd.splat_int(negated), Self::BITS - 1)
    }

    /// Adds to `sums` the products of a group and a block, from the dot products of their halves.
    #[inline(always)]
    pub fn add_scaled(
        simd: S,
        block: &Block,
        [first, last]: [S::Ints; 2],
        scales: &GroupScales<S>,
        mut sums: S::Floats,
    ) -> S::Floats {
        let GroupScales { factors, minimums } = scales;
        let mut product = simd.mul(simd.to_floats(last), factors[1]);
        if Self::HALF_FACTORS {
            product = simd.mul_add(simd.to_floats(first), factors[0], product);
        }
        if Self::SCALES.has_minimum() && Self::SCALES.has_halves() {
            for half in 0..2 {
                let negated = simd.to_floats(simd.splat_int(block.negated_halves[half]));
                product = simd.mul_add(simd.sub(simd.splat(0.0), negated), minimums[half], product);
            }
        } else if Self::SCALES.has_minimum() {
            sums = simd.mul_add(minimums[0], simd.splat(block.sum), sums);
        }
        simd.mul_add(product, simd.splat(block.scale), sums)
    }
}
