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
};
use crate::simd::{LANES, Reduction, Simd};

/// The keys that share each load of a query.
const KEYS: usize = 4;
/// The values that share each load and store of an output.
const VALUES: usize = 8;

/// Writes `scale` times the dot product of each query with each key of `strips`, which are 16 keys each.
pub(super) fn scores<F: Format>(
    format: F,
    queries: &Grid<'_>,
    [keys, upcoming]: [Rows<'_, F::Element>; 2],
    (strips, scale): (Range<usize>, f32),
    scores: &mut Grid<'_>,
) {
    let together = (<F::Multiplier as Multiplier>::Simd::REGISTERS / 2 / KEYS).max(1);
    for strip in strips {
        let mut upcoming = upcoming;
        for first in (0..queries.len()).step_by(together) {
            let (count, rows) = ((queries.len() - first).min(together), [keys, upcoming]);
            with_count!(count, score_strip::<F>(format, queries, rows, [first, strip], scale, scores));
            upcoming.starts = &[];
        }
    }
}

#[inline(always)]
fn score_strip<F: Format, const ROWS: usize>(
    format: F,
    queries: &Grid<'_>,
    [keys, upcoming]: [Rows<'_, F::Element>; 2],
    [first_row, strip]: [usize; 2],
    scale: f32,
    scores: &mut Grid<'_>,
) {
    let (multiplier, span) = (format.multiplier(), LANES * F::Multiplier::TERMS);
    multiplier.vectorize(
        #[inline(always)]
        move || {
            let (simd, whole) = (multiplier.simd(), keys.dim / span);
            let queries: [_; ROWS] =
                std::array::from_fn(|row| &queries.run(first_row + row)[..keys.dim.div_ceil(span)]);
            let mut trees = [[simd.splat(0.0); LANES]; ROWS];
            for leaf in (0..LANES).step_by(KEYS) {
                let rows = keys.repeating::<KEYS>(strip * LANES + leaf);
                upcoming.prefetch(strip * LANES + leaf, KEYS);
                let mut sums = [[simd.splat(0.0); KEYS]; ROWS];
                for index in 0..whole {
                    add_dots(format, queries, rows, index, span, &mut sums);
                }
                if whole * span < keys.dim {
                    add_dots(format, queries, rows, whole, keys.dim % span, &mut sums);
                }
                for row in 0..ROWS {
                    trees[row][leaf..][..KEYS].copy_from_slice(&sums[row]);
                }
            }
            for row in 0..ROWS {
                let dots = simd.reduce_each(Reduction::Sum, trees[row]);
                scores.run_mut(first_row + row)[strip] = simd.lanes(simd.mul(dots, simd.splat(scale)));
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
    rows: [Rows<'_, F::Element>; 2],
    (depth, corrections): (Range<usize>, &[f32]),
    outputs: &mut Grid<'_>,
) {
    let (multiplier, terms) = (format.multiplier(), F::Multiplier::TERMS);
    multiplier.vectorize(
        #[inline(always)]
        move || {
            let simd = multiplier.simd();
            for (output, &correction) in outputs.runs_mut().zip(corrections) {
                for vector in output {
                    *vector = simd.lanes(simd.mul(simd.load(vector), simd.splat(correction)));
                }
            }
            // Rounded out, the words stay within a vector, where the probabilities of hidden keys are 0.
            for word in (depth.start - depth.start % (VALUES / terms)..depth.end).step_by(VALUES / terms) {
                let values = rows[0].repeating::<VALUES>(word * terms);
                rows[1].prefetch(word * terms, VALUES);
                for strip in 0..rows[0].dim / LANES {
                    add_values(format, probabilities, values, [word, strip], LANES, outputs);
                }
                if !rows[0].dim.is_multiple_of(LANES) {
                    add_values(
                        format,
                        probabilities,
                        values,
                        [word, rows[0].dim / LANES],
                        rows[0].dim % LANES,
                        outputs,
                    );
                }
            }
        },
    );
}

/// Adds to one vector of each output, which holds `elements` of each value.
#[inline(always)]
fn add_values<F: Format>(
    format: F,
    probabilities: &Grid<'_>,
    values: [&[F::Element]; VALUES],
    [first_word, strip]: [usize; 2],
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
    for (output, weights) in outputs.runs_mut().zip(probabilities.runs()) {
        let (weights, mut sum) = (&weights.as_flattened()[first_word..][..VALUES / terms], simd.splat(0.0));
        for word in 0..VALUES / terms {
            sum = multiplier.multiply_add(simd.splat(weights[word]), words[word], sum);
        }
        output[strip] = simd.lanes(simd.add(simd.load(&output[strip]), sum));
    }
}
