//! One tile of 16 rows times a few tokens.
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
};
use crate::simd::{Retention, Simd, Words};

/// The most tokens that share one pass over a tile, with any instruction set.
pub(super) const TILE_TOKENS: usize = 8;
/// How far ahead of its reads a thread fetches: about what memory delivers to one core within its latency.
pub(super) const PREFETCH_BYTES: usize = 6912;

/// The tokens whose sums fit in this set's registers.
pub(super) const fn most_tokens<S: Simd>() -> usize {
    if S::REGISTERS >= 4 * TILE_TOKENS { TILE_TOKENS } else { 3 }
}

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
    macro_rules! with_tokens {
        ($type:ident; $($count:literal)*) => {
            match products.len() {
                $($count if const { $count <= most_tokens::<S>() } => {
                    multiply_as::<S, $type, $count>(simd, matrix.columns, tile, input, products)
                })*
                count => unreachable!("{count} tokens do not fit in registers"),
            }
        };
    }
    with_type!(matrix.weight_type, TYPE => with_tokens!(TYPE; 1 2 3 4 5 6 7 8));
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
            // Few tokens would wait for one chain of products, so each half has its own.
            let (zeros, apart) = ([[simd.splat_int(0)]; TOKENS], TOKENS <= 4 && !Self::HALF_FACTORS);
            let first = self.dots(group, 0, &blocks, zeros);
            let last = self.dots(group, 1, &blocks, if apart { zeros } else { first });
            let scales = self.group_scales(chunk_scales, group);
            for token in 0..TOKENS {
                let ([first], [last]) = (first[token], last[token]);
                let dots = [first, if apart { simd.add_ints(first, last) } else { last }];
                sums[token] = Self::add_scaled(simd, &blocks[token][group], dots, &scales, sums[token]);
            }
        }
        sums
    }

    #[inline(always)]
    fn dots<const TOKENS: usize>(
        &self,
        group: usize,
        half: usize,
        blocks: &[&[Block]; TOKENS],
        first: [[S::Ints; 1]; TOKENS],
    ) -> [[S::Ints; 1]; TOKENS] {
        Self::half_dots(self.simd, [&bytemuck::cast(self.codes(group, half))], blocks, [group, half], first)
    }

    /// The dot products of a half of a group, for the `codes` of some tiles and the `blocks` of some tokens. Where
    /// both halves have one factor, those of the second are added to `dots`.
    #[inline(always)]
    pub fn half_dots<const TILES: usize, const TOKENS: usize>(
        simd: S,
        codes: [&[Words; 4]; TILES],
        blocks: &[&[Block]; TOKENS],
        [group, half]: [usize; 2],
        mut dots: [[S::Ints; TILES]; TOKENS],
    ) -> [[S::Ints; TILES]; TOKENS] {
        let mut quads = [&[0; 4]; TOKENS];
        for token in 0..TOKENS {
            let block = &blocks[token][group];
            quads[token] = &block.quads[half];
            if half == 0 || Self::HALF_FACTORS {
                // Starting from this takes the middle of their range from the codes.
                let negated = if Self::HALF_FACTORS { block.negated_halves[half] } else { block.negated_total };
                let negated = if Self::SCALES.has_minimum() || Self::SIGNED { 0 } else { negated };
                dots[token] = [simd.shift_left(simd.splat_int(negated), Self::BITS - 1); TILES];
            }
        }
        if Self::SIGNED {
            simd.signed_dots(&mut dots, codes, quads);
        } else {
            simd.dots(Self::BITS, &mut dots, codes, quads);
        }
        dots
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
        for part in 0..Self::MINIMUMS {
            sums = simd.mul_add(minimums[part], simd.splat(block.sums[part]), sums);
        }
        simd.mul_add(product, simd.splat(block.scale), sums)
    }
}
