//! The scores of quantized queries and keys. Everything after them is the float kernel's.
//!
//! With `q = q' + μq` and `k = k' + μk`, where the primed parts are `scale * (code - zero_point)`,
//!
//! `q · k = q' · k' + μq · k' + q · (μk - μ₀) + q · μ₀`,
//!
//! in which `μ₀` is the mean of the keys' first block. The first term is the integer [`product`], and the second is
//! found once for each key, in the [`columns`]. The others belong to the query. The last is the same along a row and may
//! be huge, so unless a soft cap needs it, only the sink and the log-sum-exp ever meet it.

mod columns;
mod product;

use bytemuck::{Pod, Zeroable, cast};
use flashweld_core::attention::{Attention, Keys, quantized::IntegerAttention};

use self::columns::Columns;
use super::{
    Vector,
    pack::{Rows, transpose},
    product::Grid,
    tensors::{Row, Sequence},
};
use crate::{
    kernels::{
        operands::Views,
        quantized::{Layout, Place, Quantized, RowBuffer, VECTOR_CODES},
    },
    pool::Pool,
    simd::{LANES, Simd},
};

/// The sizes of a call.
#[derive(Clone, Copy)]
pub(super) struct Integer {
    attention: Attention,
    queries: Layout,
    keys: Layout,
}

/// What a packed query keeps after its codes. A float for each centred block of keys follows it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct QueryTerms {
    /// What undoes the bias of the keys' codes.
    first_sum: i32,
    /// The query's scale, times that of the scores.
    factor: f32,
    /// What multiplies the two lines of the columns that zero points need.
    zero_factors: [f32; 2],
    /// The line of the columns for the query's mean.
    line: u32,
}

const TERM_WORDS: usize = size_of::<QueryTerms>() / size_of::<f32>();

impl Integer {
    pub fn new(integer: &IntegerAttention) -> Self {
        let [queries, keys] = integer.shapes().map(Layout);
        Self { attention: integer.attention, queries, keys }
    }

    /// The vectors that a packed query has after its codes.
    pub fn query_terms(&self) -> usize {
        (TERM_WORDS + self.keys.0.centred_blocks()).div_ceil(LANES)
    }

    /// The vectors of workspace for the columns.
    pub fn workspace(&self) -> usize {
        Columns::len(self).div_ceil(LANES)
    }

    /// Fills the columns, which start at vector `start` of the workspace.
    ///
    /// # Safety
    /// Nothing else uses that part of the workspace while the result lives.
    pub unsafe fn prepare<'a, S: Simd>(
        &'a self,
        simd: S,
        views: Views<'a>,
        start: usize,
        pool: &mut Pool,
    ) -> Codes<'a> {
        let [queries, keys] = [(0, self.queries), (1, self.keys)].map(|(index, at)| Quantized::new(at, views, index));
        // SAFETY: the caller has that part to itself.
        let columns = unsafe { Columns::fill(simd, self, [queries, keys], (views, start * LANES), pool) };
        Codes { sizes: self, queries, keys, columns }
    }

    fn code_vectors(&self) -> usize {
        self.attention.qk_dim.div_ceil(VECTOR_CODES)
    }

    /// Whether the keys' means add anything to the scores that the softmax sees.
    fn has_block_terms(&self) -> bool {
        self.keys.0.centred_blocks() > usize::from(self.attention.soft_cap.is_none())
    }

    fn has_zero_points(&self) -> bool {
        !(self.queries.0.strategy.symmetric && self.keys.0.strategy.symmetric)
    }
}

/// The queries and the keys of a run.
pub(super) struct Codes<'a> {
    sizes: &'a Integer,
    queries: Quantized<'a>,
    pub keys: Quantized<'a>,
    columns: Columns<'a>,
}

impl Codes<'_> {
    #[inline(always)]
    fn query_place(sequence: &Sequence, row: Row) -> Place {
        Place { batch: sequence.first_query[0], token: sequence.first_query[1] + row.query, head: row.head }
    }

    #[inline(always)]
    fn key_place(&self, sequence: &Sequence, head: usize, key: usize) -> Place {
        let batch = if matches!(self.sizes.attention.keys, Keys::Packed(_)) { 0 } else { sequence.index };
        Place { batch, token: sequence.first_key + key, head }
    }

    /// The mean of one block of the keys that a row reads.
    #[inline(always)]
    fn key_mean(&self, sequence: &Sequence, row: Row, block: usize) -> &[Vector] {
        let first = self.key_place(sequence, row.head / self.sizes.attention.group(), 0);
        self.keys.mean(Place { token: block * self.keys.layout.0.strategy.centring.unwrap_or(0), ..first })
    }

    /// What all the scores of a row lack.
    #[inline(always)]
    pub fn offset<S: Simd>(&self, simd: S, sequence: &Sequence, row: Row) -> f32 {
        let attention = &self.sizes.attention;
        if attention.soft_cap.is_some() || !(attention.sinks || attention.log_sum_exp) {
            return 0.0;
        }
        let query = &mut RowBuffer::default().0[..self.queries.layout.vectors()];
        self.queries.restored(simd, Self::query_place(sequence, row), query);
        attention.score_scale() * dot(simd, query, self.key_mean(sequence, row, 0))
    }

    /// Writes a query's codes as signed bytes, and then its terms.
    pub fn pack_query<S: Simd>(&self, simd: S, sequence: &Sequence, row: Row, target: &mut [Vector]) {
        simd.vectorize(
            #[inline(always)]
            || {
                let (sizes, layout, place) = (self.sizes, self.queries.layout, Self::query_place(sequence, row));
                let (codes, rest) = target.split_at_mut(sizes.code_vectors());
                let [to_top, sign] = [0x80 - layout.bias(), 0x80].map(|byte| byte.wrapping_mul(0x0101_0101));
                for (index, codes) in codes.iter_mut().enumerate() {
                    let unsigned = layout.unsigned(simd, self.queries.row(place), index);
                    *codes = cast(simd.xor(simd.add_ints(unsigned, simd.splat_int(to_top)), simd.splat_int(sign)));
                }
                let query = &mut RowBuffer::default().0[..layout.vectors()];
                let sum = simd.sum(self.queries.restored(simd, place, query));
                let (scale, [step, zero_point]) = (sizes.attention.score_scale(), self.queries.grid(place));
                let (terms, blocks) = rest.as_flattened_mut().split_at_mut(TERM_WORDS);
                let factor = scale * step;
                *bytemuck::from_bytes_mut(bytemuck::cast_slice_mut(terms)) = QueryTerms {
                    first_sum: -sizes.keys.bias() * sum as i32,
                    factor,
                    zero_factors: [factor * (sizes.attention.qk_dim as f32 * zero_point - sum), -factor * zero_point],
                    line: Columns::mean_line(sizes, place) as u32,
                };
                if sizes.has_block_terms() {
                    let first = if sizes.attention.soft_cap.is_some() { &[] } else { self.key_mean(sequence, row, 0) };
                    let change = &mut RowBuffer::default().0[..layout.vectors()];
                    for (block, term) in blocks[..sizes.keys.0.centred_blocks()].iter_mut().enumerate() {
                        for (index, mean) in self.key_mean(sequence, row, block).iter().enumerate() {
                            let first = first.get(index).unwrap_or(&[0.0; LANES]);
                            change[index] = simd.lanes(simd.sub(simd.load(mean), simd.load(first)));
                        }
                        *term = scale * dot(simd, query, change);
                    }
                }
            },
        );
    }

    /// A strip is 16 keys, with a vector for every four of their unsigned codes.
    pub fn pack_keys<S: Simd, T: Pod>(&self, simd: S, [keys, upcoming]: [Rows<'_, T>; 2], strips: &mut Grid<'_>) {
        let (layout, vectors) = (self.keys.layout, self.sizes.code_vectors());
        simd.vectorize(
            #[inline(always)]
            move || {
                for (index, strip) in strips.runs_mut().take(keys.starts.len().div_ceil(LANES)).enumerate() {
                    let rows = keys.repeating::<LANES>(index * LANES);
                    upcoming.prefetch(index * LANES, LANES);
                    for (index, target) in strip.as_chunks_mut().0[..vectors].iter_mut().enumerate() {
                        let mut square = [simd.splat(0.0); LANES];
                        for lane in 0..LANES {
                            square[lane] = cast(layout.unsigned(simd, bytemuck::cast_slice(rows[lane]), index));
                        }
                        *target = transpose(simd, square);
                    }
                }
            },
        );
    }
}

/// It is 0 if either is empty.
#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[Vector], b: &[Vector]) -> f32 {
    let mut sum = simd.splat(0.0);
    for (a, b) in a.iter().zip(b) {
        sum = simd.mul_add(simd.load(a), simd.load(b), sum);
    }
    simd.sum(sum)
}
