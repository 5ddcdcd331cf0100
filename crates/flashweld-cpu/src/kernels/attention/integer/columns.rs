//! What the scores need of each key besides its codes, in *lines* with a float for each key of one head.

use flashweld_core::{
    attention::{Extent, Keys, Queries},
    operand::Role,
};

use super::{Integer, Layout, Place, Quantized, RowBuffer, Views};
use crate::{
    pool::Pool,
    simd::{LANES, Reduction, Simd, prefetch_range},
};

/// The line of the scales.
pub(super) const SCALES: usize = 0;
/// The lines of the scale times the zero point, and of the scale times the sum of the codes.
pub(super) const ZERO_LINES: [usize; 2] = [1, 2];
/// From here on there is a line for each block and head of the queries, of its mean's scaled product with the key. If
/// queries have no means there is one line of zeros.
const MEANS: usize = 3;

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
        tensors: [Quantized<'_>; 2],
        (views, start): (Views<'a>, usize),
        pool: &mut Pool,
    ) -> Self {
        let (extent, memory) = (sizes.keys.0.extent, views.scratch::<f32>());
        let columns = Self { floats: &[], extent, lines: Self::lines(sizes) };
        let (runs, offsets) = (extent.tokens.div_ceil(LANES), views.read::<u32>(Role::KeyOffsets));
        pool.split(extent.batch * runs, LANES * extent.heads * extent.dim * columns.lines, |items| {
            simd.vectorize(
                #[inline(always)]
                || {
                    let mut rows = [RowBuffer::default(); LANES];
                    for item in items {
                        let (batch, mut token) = (item / runs, item % runs * LANES);
                        let end = extent.tokens.min(token + LANES);
                        while token < end {
                            let (sequence, sequence_end) = queries_of(sizes, offsets, batch, token);
                            let count = sequence_end.min(end) - token;
                            for head in 0..extent.heads {
                                let first = Place { batch, token, head };
                                let run = Run { simd, sizes, tensors, first, count };
                                run.each_line(
                                    sequence,
                                    &mut rows,
                                    #[inline(always)]
                                    |line, floats| {
                                        // SAFETY: only this thread has these keys.
                                        simd.store(floats, unsafe {
                                            memory.part_mut(start + columns.index(line, first), count)
                                        });
                                    },
                                );
                            }
                            token += count;
                        }
                    }
                },
            );
        });
        // SAFETY: every key is done, and the memory is not written again.
        Self { floats: unsafe { memory.part(start, Self::len(sizes)) }, ..columns }
    }
}

/// The batch entry of the queries that read a key, and a later key up to which that stays the same.
#[inline(always)]
fn queries_of(sizes: &Integer, key_offsets: &[u32], batch: usize, token: usize) -> (usize, usize) {
    match (sizes.attention.queries, sizes.attention.keys) {
        (Queries::Packed(_), _) => (0, usize::MAX),
        (_, Keys::Packed(_)) => {
            let starts = &key_offsets[1..sizes.attention.batch];
            let sequence = starts.partition_point(|&start| start as usize <= token);
            (sequence, starts.get(sequence).map_or(usize::MAX, |&end| (end as usize).max(token + 1)))
        }
        _ => (batch, usize::MAX),
    }
}

/// Up to 16 consecutive keys of one head.
struct Run<'a, S> {
    simd: S,
    sizes: &'a Integer,
    tensors: [Quantized<'a>; 2],
    first: Place,
    count: usize,
}

impl<S: Simd> Run<'_, S> {
    /// Calls `store` with the part of each line, for the queries of batch entry `batch`.
    #[inline(always)]
    fn each_line(&self, batch: usize, rows: &mut [RowBuffer; LANES], store: impl Fn(usize, S::Floats)) {
        let Self { simd, sizes, tensors: [ref queries, ref keys], first, count } = *self;
        let (vectors, centring, group) =
            (sizes.keys.vectors(), sizes.queries.0.strategy.centring, sizes.attention.group());
        let (mut scales, mut zero_points, mut sums) = ([0.0; LANES], [0.0; LANES], [simd.splat(0.0); LANES]);
        for lane in 0..count {
            let key = Place { token: first.token + lane, ..first };
            [scales[lane], zero_points[lane]] = keys.grid(key);
            if centring.is_some() || sizes.has_zero_points() {
                // A head's rows are too far apart for the processor to see what the next item reads.
                let (row, heads) = (keys.row(key), sizes.attention.kv_heads);
                prefetch_range(row.as_ptr().addr() + LANES * heads * row.len(), row.len());
                sums[lane] = keys.centred(simd, key, &mut rows[lane].0[..vectors]);
            }
        }
        store(SCALES, simd.load(&scales));
        if sizes.has_zero_points() {
            store(ZERO_LINES[0], simd.mul(simd.load(&scales), simd.load(&zero_points)));
            store(ZERO_LINES[1], simd.mul(simd.load(&scales), simd.reduce_each(Reduction::Sum, sums)));
        }
        let Some(each) = centring else { return store(MEANS, simd.splat(0.0)) };
        let scale = simd.splat(sizes.attention.score_scale());
        for block in 0..sizes.queries.0.centred_blocks() {
            for member in 0..group {
                let mut sums = [simd.splat(0.0); LANES];
                let mean = queries.mean(Place { batch, token: block * each, head: first.head * group + member });
                for (index, mean) in mean.iter().enumerate() {
                    for lane in 0..LANES {
                        sums[lane] = simd.mul_add(simd.load(&rows[lane].0[index]), simd.load(mean), sums[lane]);
                    }
                }
                store(MEANS + block * group + member, simd.mul(simd.reduce_each(Reduction::Sum, sums), scale));
            }
        }
    }
}
