//! The two products for so few rows that packing would cost more than it saves.
//!
//! Keys and values are read where they lie, a few at a time, with their dimensions in the lanes. That is bound by memory,
//! so each product fetches the rows that the next one reads.

use std::ops::Range;

use super::{
    super::with_count,
    Vector,
    format::{Floats, Format, Multiplier},
    pack::Rows,
    product::Grid,
    schedule::FEW_ROWS,
};
use crate::{
    memory::LINE,
    simd::{LANES, Reduction, Simd, prefetch},
};

/// The keys that share each load of a query.
const KEYS: usize = 4;
/// The values that share each load and store of an output.
const VALUES: usize = 8;

/// Rows that are fetched a cache line at a time between multiplications. All at once, they would stall those.
struct Ahead<T, const N: usize> {
    starts: [*const T; N],
    /// It is 0 if there are no rows.
    dim: usize,
}

impl<T, const N: usize> Ahead<T, N> {
    #[inline(always)]
    fn new(rows: &Rows<'_, T>, first: usize) -> Self {
        let mut ahead = Self { starts: [rows.elements.as_ptr(); N], dim: 0 };
        if let Some(starts) = rows.starts.get(first..first + N) {
            ahead.dim = rows.dim;
            for row in 0..N {
                ahead.starts[row] = ahead.starts[row].wrapping_add(starts[row]);
            }
        }
        ahead
    }

    /// Fetches a column of each row, if it is a whole number of lines from the first.
    #[inline(always)]
    fn fetch(&self, column: usize) {
        if column < self.dim && column.is_multiple_of(LINE / size_of::<T>()) {
            self.fetch_any(column);
        }
    }

    /// Fetches the rest from a column on, with the last line of a row that starts inside one.
    #[inline(always)]
    fn finish(&self, first: usize) {
        for strip in first / LANES..self.dim.div_ceil(LANES) {
            self.fetch(strip * LANES);
        }
        self.fetch_any(self.dim.saturating_sub(1));
    }

    #[inline(always)]
    fn fetch_any(&self, column: usize) {
        for start in self.starts {
            prefetch(start.wrapping_add(column));
        }
    }
}

/// Writes `scale` times the dot product of each query with each key of `strips`, which are 16 keys each.
pub(super) fn scores<F: Format>(
    format: F,
    queries: &Grid<'_>,
    [keys, upcoming]: [Rows<'_, F::Element>; 2],
    (strips, scale): (Range<usize>, f32),
    scores: &mut Grid<'_>,
) {
    let together = (<F::Multiplier as Multiplier>::Simd::REGISTERS / 2 / KEYS).max(1);
    let (mut upcoming, rows) = (upcoming, queries.len());
    for first in (0..rows).step_by(together) {
        let (count, strips) = ((rows - first).min(together), strips.clone());
        with_count!(count, score_rows::<F>(format, queries, [keys, upcoming], (first, strips), scale, scores));
        upcoming.starts = &[];
    }
}

#[inline(always)]
fn score_rows<F: Format, const ROWS: usize>(
    format: F,
    queries: &Grid<'_>,
    [keys, upcoming]: [Rows<'_, F::Element>; 2],
    (first_row, strips): (usize, Range<usize>),
    scale: f32,
    scores: &mut Grid<'_>,
) {
    let multiplier = format.multiplier();
    multiplier.vectorize(
        #[inline(always)]
        move || {
            let (simd, span, keys, upcoming) = (multiplier.simd(), LANES * F::Multiplier::TERMS, keys, upcoming);
            let (mut rows, whole) = ([&[][..]; ROWS], keys.dim / span);
            for row in 0..ROWS {
                rows[row] = &queries.run(first_row + row)[..keys.dim.div_ceil(span)];
            }
            let mut trees = [[simd.splat(0.0); LANES]; ROWS];
            for strip in strips {
                for leaf in (0..LANES / KEYS).map(|index| index * KEYS) {
                    let some_keys = keys.repeating::<KEYS>(strip * LANES + leaf);
                    let ahead = Ahead::<_, KEYS>::new(&upcoming, strip * LANES + leaf);
                    let mut sums = [[simd.splat(0.0); KEYS]; ROWS];
                    for index in 0..whole {
                        ahead.fetch(index * span);
                        add_dots(format, rows, some_keys, index, span, &mut sums);
                    }
                    ahead.finish(whole * span);
                    if whole * span < keys.dim {
                        add_dots(format, rows, some_keys, whole, keys.dim % span, &mut sums);
                    }
                    for row in 0..ROWS {
                        trees[row][leaf..][..KEYS].copy_from_slice(&sums[row]);
                    }
                }
                for row in 0..ROWS {
                    let dots = simd.reduce_each(Reduction::Sum, trees[row]);
                    scores.run_mut(first_row + row)[strip] = simd.lanes(simd.mul(dots, simd.splat(scale)));
                }
            }
        },
    );
}

/// Adds the products of one vector of words, which holds `elements` of each key.
#[inline(always)]
fn add_dots<F: Format, const ROWS: usize>(
    format: F,
    queries: [&[Vector]; ROWS],
    keys: [&[F::Element]; KEYS],
    index: usize,
    elements: usize,
    sums: &mut [[Floats<F::Multiplier>; KEYS]; ROWS],
) {
    let multiplier = format.multiplier();
    for key in 0..KEYS {
        let words = format.along(&keys[key][index * LANES * F::Multiplier::TERMS..][..elements]);
        for row in 0..ROWS {
            let query = multiplier.simd().load(&queries[row][index]);
            sums[row][key] = multiplier.multiply_add(words, query, sums[row][key]);
        }
    }
}

/// Multiplies each output by its correction, and adds the values that the words `depth` of its probabilities weigh.
pub(super) fn outputs<F: Format>(
    format: F,
    probabilities: &Grid<'_>,
    [values, upcoming]: [Rows<'_, F::Element>; 2],
    (depth, corrections): (Range<usize>, &[f32]),
    outputs: &mut Grid<'_>,
) {
    let multiplier = format.multiplier();
    multiplier.vectorize(
        #[inline(always)]
        move || {
            let (simd, terms, values, upcoming) = (multiplier.simd(), F::Multiplier::TERMS, values, upcoming);
            let (rows, whole) = (outputs.len(), values.dim / LANES);
            let mut outputs = outputs.part(0..rows);
            for (output, &correction) in outputs.runs_mut().zip(corrections) {
                for vector in output {
                    *vector = simd.lanes(simd.mul(simd.load(vector), simd.splat(correction)));
                }
            }
            let (mut weights, words) = ([[0.0; VALUES]; FEW_ROWS], VALUES / terms);
            // Rounded out, the words stay within a vector, where the probabilities of hidden keys are 0.
            for step in depth.start / words..depth.end.div_ceil(words) {
                let some_values = values.repeating::<VALUES>(step * VALUES);
                let ahead = Ahead::<_, VALUES>::new(&upcoming, step * VALUES);
                for (row, weights) in weights[..rows].iter_mut().enumerate() {
                    weights[..words].copy_from_slice(&probabilities.run(row).as_flattened()[step * words..][..words]);
                }
                for strip in 0..whole {
                    ahead.fetch(strip * LANES);
                    add_values(format, &weights[..rows], some_values, strip, LANES, &mut outputs);
                }
                ahead.finish(whole * LANES);
                if whole * LANES < values.dim {
                    add_values(format, &weights[..rows], some_values, whole, values.dim % LANES, &mut outputs);
                }
            }
        },
    );
}

/// Adds to one vector of each output, which holds `elements` of each value.
#[inline(always)]
fn add_values<F: Format>(
    format: F,
    weights: &[[f32; VALUES]],
    values: [&[F::Element]; VALUES],
    strip: usize,
    elements: usize,
    outputs: &mut Grid<'_>,
) {
    let (multiplier, terms) = (format.multiplier(), F::Multiplier::TERMS);
    let simd = multiplier.simd();
    let mut words = [simd.splat(0.0); VALUES];
    for word in 0..VALUES / terms {
        let [first, last] = [values[word * terms], values[(word + 1) * terms - 1]];
        words[word] = format.across([&first[strip * LANES..][..elements], &last[strip * LANES..][..elements]]);
    }
    for (row, weights) in weights.iter().enumerate() {
        let output = &mut outputs.vectors[row * outputs.stride + strip];
        let mut sum = simd.splat(0.0);
        for word in 0..VALUES / terms {
            sum = multiplier.multiply_add(simd.splat(weights[word]), words[word], sum);
        }
        *output = simd.lanes(simd.add(simd.load(output), sum));
    }
}
