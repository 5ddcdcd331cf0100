//! How the CPU lays out one head's TurboQuant part of a page.
//!
//! A part is a matrix that attention multiplies by a vector: keys by a query, and values by their weights. The index
//! that this product sums over is the *depth*, and the other one is the *lane*, so nothing is summed across lanes. A
//! *square* is 16 lanes, 16 deep, and a *column* is all the squares of the same lanes. A part holds one column after
//! another, then each token's scale, and then the mean of keys.
//!
//! In a square, the codes of a lane make one little-endian number. It is cut into 32-bit words, and a last 16 bits if
//! the codes have an odd width. The same piece of all 16 lanes lies together, as a vector.

use std::ops::Range;

use flashweld_core::{kv::Side, op::PAGE_TOKENS};

use crate::simd::LANES;

/// A code for each of 16 tokens and 16 dimensions.
pub(super) type Square = [[u8; LANES]; LANES];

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

    /// Writes the square of the `block`th 16 tokens and the `vector`th 16 dimensions.
    pub fn pack(self, part: &mut [u8], [block, vector]: [usize; 2], codes: &Square) {
        let square = &mut part[self.square(block, vector)];
        for lane in 0..LANES {
            let mut number = 0u128;
            for depth in (0..LANES).rev() {
                let [token, element] = self.token_and_element(lane, depth);
                number = number << self.bits | u128::from(codes[token][element]);
            }
            for (half, bytes) in number.to_le_bytes().as_chunks::<2>().0[..self.bits].iter().enumerate() {
                square[self.half_word(lane, half)..][..2].copy_from_slice(bytes);
            }
        }
    }

    /// Reads what [`Layout::pack`] wrote.
    pub fn unpack(self, part: &[u8], [block, vector]: [usize; 2]) -> Square {
        let (square, mut codes) = (&part[self.square(block, vector)], Square::default());
        for lane in 0..LANES {
            let mut halves = [[0; 2]; 8];
            for (half, bytes) in halves[..self.bits].iter_mut().enumerate() {
                bytes.copy_from_slice(&square[self.half_word(lane, half)..][..2]);
            }
            let mut number = u128::from_le_bytes(bytemuck::cast(halves));
            for depth in 0..LANES {
                let [token, element] = self.token_and_element(lane, depth);
                (codes[token][element], number) = (number as u8 & u8::MAX >> (8 - self.bits), number >> self.bits);
            }
        }
        codes
    }

    fn token_and_element(self, lane: usize, depth: usize) -> [usize; 2] {
        if self.side == Side::Keys { [lane, depth] } else { [depth, lane] }
    }

    fn square(self, block: usize, vector: usize) -> Range<usize> {
        let index = match self.side {
            Side::Keys => block * (self.dim / LANES) + vector,
            Side::Values => vector * (PAGE_TOKENS / LANES) + block,
        };
        index * square_bytes(self.bits)..(index + 1) * square_bytes(self.bits)
    }

    /// Where in a square the `half`th 16 bits of a lane are.
    fn half_word(self, lane: usize, half: usize) -> usize {
        let word_bytes = if half / 2 < self.bits / 2 { 4 } else { 2 };
        half / 2 * size_of::<[u32; LANES]>() + lane * word_bytes + half % 2 * 2
    }
}
