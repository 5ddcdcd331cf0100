//! Copies queries, keys and values into the words that a [`super::product::Product`] reads.
//!
//! Strides, pages and types end here. So does whatever lies past a sequence: a block is filled up with zeros.

use super::{
    Vector,
    format::{Format, Multiplier},
    product::Grid,
};
use crate::simd::{LANES, Simd};

/// The keys or the values of a block, for one head.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a, T> {
    pub elements: &'a [T],
    /// Where each row starts.
    pub starts: &'a [usize],
    pub dim: usize,
}

impl<'a, T> Rows<'a, T> {
    /// A row, or nothing past the last.
    #[inline(always)]
    pub fn get(&self, index: usize) -> &'a [T] {
        match self.starts.get(index) {
            Some(&start) => &self.elements[start..][..self.dim],
            None => &[],
        }
    }
}

#[inline(always)]
fn from<T>(row: &[T], column: usize) -> &[T] {
    row.get(column..).unwrap_or_default()
}

#[inline(always)]
pub(super) fn query<F: Format>(format: F, query: &[F::Element], target: &mut [Vector]) {
    for (elements, target) in query.chunks(LANES * F::Multiplier::TERMS).zip(target) {
        *target = format.multiplier().simd().lanes(format.along(elements));
    }
}

/// A strip is 16 keys, with a vector for each word of a key.
pub(super) fn keys<F: Format>(format: F, keys: Rows<'_, F::Element>, strips: &mut Grid<'_>) {
    let (multiplier, span) = (format.multiplier(), LANES * F::Multiplier::TERMS);
    let simd = multiplier.simd();
    multiplier.vectorize(
        #[inline(always)]
        || {
            for strip in 0..keys.starts.len().div_ceil(LANES) {
                // Lanes past the last key repeat it. Their scores are hidden.
                let mut rows = [&[][..]; LANES];
                for lane in 0..LANES {
                    rows[lane] = keys.get((strip * LANES + lane).min(keys.starts.len() - 1));
                }
                let squares = &mut strips.run_mut(strip).as_chunks_mut::<LANES>().0[..keys.dim.div_ceil(span)];
                for (index, target) in squares.iter_mut().enumerate() {
                    let mut square = [simd.splat(0.0); LANES];
                    for lane in 0..LANES {
                        square[lane] = format.along(&rows[lane][index * span..]);
                    }
                    *target = bytemuck::cast::<[_; LANES], _>(transpose(simd, square));
                }
            }
        },
    );
}

/// A strip is 16 dimensions, with a vector for each word of a row of probabilities.
pub(super) fn values<F: Format>(format: F, values: Rows<'_, F::Element>, strips: &mut Grid<'_>) {
    let (multiplier, terms) = (format.multiplier(), F::Multiplier::TERMS);
    multiplier.vectorize(
        #[inline(always)]
        || {
            for word in 0..values.starts.len().div_ceil(terms) {
                let [first, last] = [values.get(word * terms), values.get((word + 1) * terms - 1)];
                for strip in 0..values.dim.div_ceil(LANES) {
                    let words = format.across([from(first, strip * LANES), from(last, strip * LANES)]);
                    strips.vectors[strip * strips.stride + word] = multiplier.simd().lanes(words);
                }
            }
        },
    );
}

#[inline(always)]
fn transpose<S: Simd>(simd: S, square: [S::Floats; LANES]) -> [S::Floats; LANES] {
    unshuffle(simd, unshuffle(simd, unshuffle(simd, unshuffle(simd, square))))
}

/// Moves the even elements of a square in front of the odd ones, which rotates the bits of their indices by one.
#[inline(always)]
fn unshuffle<S: Simd>(simd: S, square: [S::Floats; LANES]) -> [S::Floats; LANES] {
    let mut result = square;
    for pair in 0..LANES / 2 {
        [result[pair], result[pair + LANES / 2]] = simd.deinterleave(square[2 * pair], square[2 * pair + 1]);
    }
    result
}
