//! How the CPU lays out one head's TurboQuant part of a page.
//!
//! A part is a matrix that attention multiplies by a vector: keys by a query, and values by their weights. The index
//! that this product sums over is the *depth*, and the other one is the *lane*, so nothing is summed across lanes. A
//! *square* is 16 lanes, 16 deep, and a *column* is all the squares of the same lanes. A part holds one column after
//! another, then each token's scale, and then the mean of keys.
//!
//! In a square, the codes of a lane make one little-endian number. It is cut into 32-bit words, and a last 16 bits if
//! the codes have an odd width. The same piece of all 16 lanes lies together, as a vector.

use std::{array::from_fn, ops::Range};

use bytemuck::{bytes_of, cast, pod_read_unaligned};
use flashweld_core::{kv::Side, op::PAGE_TOKENS, turbo::Codebook};

use super::page::Vector;
use crate::simd::{LANES, Simd};

/// The widest codes that a vector has an entry for.
const TABLE_BITS: usize = LANES.ilog2() as usize;
const MANTISSA_BITS: usize = f32::MANTISSA_DIGITS as usize - 1;
const WORD_BITS: usize = u32::BITS as usize;

/// A codebook, as kernels read it.
#[derive(Clone, Copy)]
pub(super) struct Levels {
    pub book: &'static Codebook,
    /// Each level less the zero, over and over.
    pub table: Vector,
}

impl Levels {
    pub fn new(book: &'static Codebook) -> Self {
        assert_eq!(book.is_uniform(), book.bits > TABLE_BITS);
        Self { book, table: from_fn(|code| f32::from(book.level((code % (1 << book.bits)) as u8)) - book.zero) }
    }
}

pub(super) const fn square_bytes(bits: usize) -> usize {
    LANES * LANES * bits / 8
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub bits: usize,
    pub side: Side,
    pub dim: usize,
}

impl Layout {
    /// The bytes of the f16 scales.
    #[inline]
    pub fn scales(self) -> Range<usize> {
        let start = PAGE_TOKENS * self.dim * self.bits / 8;
        start..start + 2 * PAGE_TOKENS
    }

    /// The bytes of the f16 mean, which values do not have.
    #[inline]
    pub fn mean(self) -> Range<usize> {
        let start = self.scales().end;
        start..start + if self.side == Side::Keys { 2 * self.dim } else { 0 }
    }

    /// Writes the codes of the `block`th 16 tokens and the `vector`th 16 dimensions, which are a vector a token.
    #[inline(always)]
    pub fn pack<S: Simd>(self, simd: S, part: &mut [u8], [block, vector]: [usize; 2], codes: [S::Floats; LANES]) {
        let mut words = [simd.splat_int(0); LANES * u8::BITS as usize / WORD_BITS];
        for (depth, codes) in self.turn(simd, codes).into_iter().enumerate() {
            let (index, from) = (depth * self.bits / WORD_BITS, depth * self.bits % WORD_BITS);
            words[index] = simd.or(words[index], simd.shift_left(cast(codes), from));
            if from + self.bits > WORD_BITS {
                words[index + 1] = simd.shift_right(cast(codes), WORD_BITS - from);
            }
        }
        for (bytes, word) in part[self.square(block, vector)].chunks_mut(size_of::<S::Ints>()).zip(words) {
            if bytes.len() == size_of::<S::Ints>() {
                bytes.copy_from_slice(bytes_of(&word));
            } else {
                bytes.copy_from_slice(bytes_of(&simd.unzip(word)[0]));
            }
        }
    }

    /// The [`levels`] of the codes that [`Layout::pack`] wrote.
    #[inline(always)]
    pub fn unpack<S: Simd>(
        self,
        simd: S,
        table: S::Floats,
        part: &[u8],
        [block, vector]: [usize; 2],
    ) -> [S::Floats; LANES] {
        let (square, mut unpacked) = (&part[self.square(block, vector)], [table; LANES]);
        for (depth, unpacked) in unpacked.iter_mut().enumerate() {
            *unpacked = levels(simd, self.bits, table, square, depth);
        }
        self.turn(simd, unpacked)
    }

    /// From a vector for each token to one for each depth, or back.
    #[inline(always)]
    fn turn<S: Simd>(self, simd: S, mut square: [S::Floats; LANES]) -> [S::Floats; LANES] {
        if self.side == Side::Keys {
            // Each round rotates the bits of an element's index by one, so four of them transpose.
            for _ in 0..LANES.ilog2() {
                let before = square;
                for pair in 0..LANES / 2 {
                    [square[pair], square[LANES / 2 + pair]] =
                        simd.deinterleave(before[2 * pair], before[2 * pair + 1]);
                }
            }
        }
        square
    }

    #[inline]
    fn square(self, block: usize, vector: usize) -> Range<usize> {
        let index = match self.side {
            Side::Keys => block * (self.dim / LANES) + vector,
            Side::Values => vector * (PAGE_TOKENS / LANES) + block,
        };
        index * square_bytes(self.bits)..(index + 1) * square_bytes(self.bits)
    }
}

/// The levels, less the zero, at one depth of a square.
///
/// A shift and a permute look them up in [`Levels::table`]. A grid's codes go to the top of a float's mantissa instead.
#[inline(always)]
pub(super) fn levels<S: Simd>(simd: S, bits: usize, table: S::Floats, square: &[u8], depth: usize) -> S::Floats {
    let (index, from) = (depth * bits / WORD_BITS, depth * bits % WORD_BITS);
    let (low, to) = (word(simd, bits, square, index), if bits > TABLE_BITS { MANTISSA_BITS - bits } else { 0 });
    let mut codes = if from < to { simd.shift_left(low, to - from) } else { simd.shift_right(low, from - to) };
    if from + bits > WORD_BITS {
        codes = simd.or(codes, simd.shift_left(word(simd, bits, square, index + 1), to + WORD_BITS - from));
    }
    if bits <= TABLE_BITS {
        return simd.permute(bits, table, codes);
    }
    // With the exponent of `count`, the mantissa counts in ones.
    let (count, mask) = ((1 << bits) as f32, simd.splat_int(((1 << bits) - 1) << to));
    let raised = simd.or(simd.and(codes, mask), cast(simd.splat(count)));
    simd.sub(cast(raised), simd.splat(count + (count - 1.0) / 2.0))
}

#[inline(always)]
fn word<S: Simd>(simd: S, bits: usize, square: &[u8], index: usize) -> S::Ints {
    let bytes = &square[index * size_of::<S::Ints>()..];
    if index < bits / 2 {
        pod_read_unaligned(&bytes[..size_of::<S::Ints>()])
    } else {
        simd.widen_u16(pod_read_unaligned(bytes))
    }
}
