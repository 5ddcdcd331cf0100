//! What the scores need of each key besides its codes, in *lines* with a float for each key of one head.

use flashweld_core::{
    attention::{Extent, Keys, Queries},
    operand::Role,
};

use super::{Integer, Layout, Place, Quantized, RowBuffer, Views, dot};
use crate::{
    pool::Pool,
    simd::{LANES, Simd},
};

/// The line of the scales.
pub(super) const SCALES: usize = 0;
/// The lines of the scale times the zero point, and of the scale times the sum of the codes.
pub(super) const ZERO_LINES: [usize; 2] = [1, 2];
/// From here on there is a line for each block and head of the queries, of its mean's scaled product with the key. If
/// queries have no means there is one line of zeros.
const MEANS: usize = 3;
const ITEM_KEYS: usize = 4 * LANES;

/// The lines of each head of each batch entry, and then a spare vector.
pub(super) struct Columns<'a> {
    floats: &'a [f32],
    extent: Extent,
    lines: usize,
}

impl<'a> Columns<'a> {
    fn lines(sizes: &Integer) -> usize {
        MEANS + (sizes.queries.0.centred_blocks() * sizes.attention.group()).max(1)
    }

    /// The floats.
    pub fn len(sizes: &Integer) -> usize {
        sizes.keys.0.rows() * Self::lines(sizes) + LANES
    }

    /// The line for the mean of a query.
    #[inline(always)]
    pub fn mean_line(sizes: &Integer, query: Place) -> usize {
        let (Layout(shape), group) = (sizes.queries, sizes.attention.group());
        MEANS + shape.strategy.centring.map_or(0, |each| query.token / each * group + query.head % group)
    }

    /// A line from one key on. It goes on past its last key with anything.
    #[inline(always)]
    pub fn line(&self, line: usize, key: Place) -> &'a [f32] {
        &self.floats[self.index(line, key)..]
    }

    #[inline(always)]
    fn index(&self, line: usize, key: Place) -> usize {
        ((key.batch * self.extent.heads + key.head) * self.lines + line) * self.extent.tokens + key.token
    }

    /// # Safety
    /// Nothing else uses the workspace from float `start` on while the result lives.
    pub unsafe fn fill<S: Simd>(
        simd: S,
        sizes: &Integer,
        [queries, keys]: [Quantized<'_>; 2],
        (views, start): (Views<'a>, usize),
        pool: &mut Pool,
    ) -> Self {
        let (attention, extent, memory) = (&sizes.attention, sizes.keys.0.extent, views.scratch::<f32>());
        let columns = Self { floats: &[], extent, lines: Self::lines(sizes) };
        let (group, scale, runs) = (attention.group(), attention.score_scale(), extent.tokens.div_ceil(ITEM_KEYS));
        let (centring, offsets) = (sizes.queries.0.strategy.centring, views.read::<u32>(Role::KeyOffsets));
        let query_batch = |key: Place| match (attention.queries, attention.keys) {
            (Queries::Packed(_), _) => 0,
            (_, Keys::Packed(_)) => offsets[1..attention.batch].partition_point(|&start| start as usize <= key.token),
            _ => key.batch,
        };
        pool.split(extent.batch * runs, ITEM_KEYS * extent.heads * extent.dim * columns.lines, |items| {
            simd.vectorize(
                #[inline(always)]
                || {
                    let row = &mut RowBuffer::default()[..sizes.keys.vectors()];
                    for item in items {
                        let (batch, first) = (item / runs, item % runs * ITEM_KEYS);
                        for head in 0..extent.heads {
                            for token in first..extent.tokens.min(first + ITEM_KEYS) {
                                let key = Place { batch, token, head };
                                // SAFETY: only this thread has this key.
                                let set = |line, value| unsafe { memory.set(start + columns.index(line, key), value) };
                                let ([step, zero_point], sum) = (keys.grid(key), keys.centred(simd, key, row));
                                set(SCALES, step);
                                if sizes.has_zero_points() {
                                    set(ZERO_LINES[0], step * zero_point);
                                    set(ZERO_LINES[1], step * simd.sum(sum));
                                }
                                let Some(each) = centring else {
                                    set(MEANS, 0.0);
                                    continue;
                                };
                                let batch = query_batch(key);
                                for block in 0..sizes.queries.0.centred_blocks() {
                                    for member in 0..group {
                                        let query = Place { batch, token: block * each, head: head * group + member };
                                        set(
                                            MEANS + block * group + member,
                                            scale * dot(simd, row, queries.mean(query)),
                                        );
                                    }
                                }
                            }
                        }
                    }
                },
            );
        });
        // SAFETY: every key is done, and the memory is not written again.
        Self { floats: unsafe { memory.part(start, Self::len(sizes)) }, ..columns }
    }
}
