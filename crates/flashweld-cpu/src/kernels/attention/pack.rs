//! Copies queries, keys and values into the words that a [`super::product::Product`] reads.
//!
//! Strides, pages and types end here. So does whatever lies past a sequence: a block is filled up with its last row,
//! whose copies get a probability of 0.

use super::{
    Vector,
    format::{Format, Multiplier},
    product::Grid,
};
use crate::simd::{LANES, Simd, prefetch_range};

/// The keys or the values of a block, for one head.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a, T> {
    pub elements: &'a [T],
    /// Where each row starts.
    pub starts: &'a [usize],
    pub dim: usize,
}

impl<'a, T> Rows<'a, T> {
    /// `N` rows from `first` on. The last row stands in for any past it.
    #[inline(always)]
    pub fn repeating<const N: usize>(&self, first: usize) -> [&'a [T]; N] {
        let mut rows = [&[][..]; N];
        for (row, index) in rows.iter_mut().zip(first..) {
            *row = &self.elements[self.starts[index.min(self.starts.len() - 1)]..][..self.dim];
        }
        rows
    }

    /// Starts to fetch up to `count` rows from `first` on.
    #[inline(always)]
    pub fn prefetch(&self, first: usize, count: usize) {
        for &start in self.starts.iter().skip(first).take(count) {
            prefetch_range(self.elements.as_ptr().wrapping_add(start).addr(), self.dim * size_of::<T>());
        }
    }
}

#[inline(always)]
pub(super) fn query<F: Format>(format: F, query: &[F::Element], target: &mut [Vector]) {
    for (elements, target) in query.chunks(LANES * F::Multiplier::TERMS).zip(target) {
        *target = format.multiplier().simd().lanes(format.along(elements));
    }
}

/// A strip is 16 keys, with a vector for each word of a key.
pub(super) fn keys<F: Format>(format: F, [keys, upcoming]: [Rows<'_, F::Element>; 2], strips: &mut Grid<'_>) {
    let (multiplier, span) = (format.multiplier(), LANES * F::Multiplier::TERMS);
    multiplier.vectorize(
        #[inline(always)]
        move || {
            for (index, strip) in strips.runs_mut().take(keys.starts.len().div_ceil(LANES)).enumerate() {
                let (rows, squares) = (keys.repeating(index * LANES), strip.as_chunks_mut().0);
                upcoming.prefetch(index * LANES, LANES);
                for index in 0..keys.dim / span {
                    squares[index] = transposed(format, &rows, index * span, span);
                }
                if !keys.dim.is_multiple_of(span) {
                    squares[keys.dim / span] = transposed(format, &rows, keys.dim / span * span, keys.dim % span);
                }
            }
        },
    );
}

/// A strip is 16 dimensions, with a vector for each word of a row of probabilities.
pub(super) fn values<F: Format>(format: F, [values, upcoming]: [Rows<'_, F::Element>; 2], strips: &mut Grid<'_>) {
    let (multiplier, terms) = (format.multiplier(), F::Multiplier::TERMS);
    multiplier.vectorize(
        #[inline(always)]
        move || {
            let (simd, vectors, stride) = (multiplier.simd(), &mut *strips.vectors, strips.stride);
            for word in 0..values.starts.len().div_ceil(terms) {
                let [(first, first_rest), (second, second_rest)] =
                    values.repeating(word * terms).map(<[_]>::as_chunks::<LANES>);
                upcoming.prefetch(word * terms, terms);
                for (strip, (first, second)) in first.iter().zip(second).enumerate() {
                    vectors[strip * stride + word] = simd.lanes(format.across([first, second]));
                }
                if !first_rest.is_empty() {
                    vectors[first.len() * stride + word] = simd.lanes(format.across([first_rest, second_rest]));
                }
            }
        },
    );
}

/// The words of `len` elements of each row from `start` on, with a lane for each row.
#[inline(always)]
fn transposed<F: Format>(format: F, rows: &[&[F::Element]; LANES], start: usize, len: usize) -> [Vector; LANES] {
    let simd = format.multiplier().simd();
    let mut square = [simd.splat(0.0); LANES];
    for lane in 0..LANES {
        square[lane] = format.along(&rows[lane][start..][..len]);
    }
    transpose(simd, square)
}

#[inline(always)]
pub(super) fn transpose<S: Simd>(simd: S, square: [S::Floats; LANES]) -> [Vector; LANES] {
    bytemuck::cast(unshuffle(simd, unshuffle(simd, unshuffle(simd, unshuffle(simd, square)))))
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
