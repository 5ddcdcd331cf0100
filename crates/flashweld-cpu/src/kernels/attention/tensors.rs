//! Where each row of each tensor is. Offsets, lengths and page numbers come from the device, and are not trusted.

use std::ops::Range;

use flashweld_core::{
    attention::{Attention, Corner, Extent, Keys, MAX_LENGTH, Queries, Strides, Window},
    operand::Role,
};

use super::{
    super::operands::{Target, Views},
    format::Stored,
    integer::Codes,
    pack::Rows,
    softmax::{Denominator, Part, join},
};
use crate::simd::Simd;

/// The operands of a run.
pub(super) struct Tensors<'a, T> {
    pub descriptor: &'a Attention,
    pub mask: &'a [u8],
    pub bias: &'a [T],
    pub slopes: &'a [f32],
    pub seed: &'a [u32],
    pub query_offsets: &'a [u32],
    pub key_offsets: &'a [u32],
    pub sinks: &'a [f32],
    pub queries: &'a [T],
    /// The queries and the keys, if they are quantized.
    pub codes: Option<&'a Codes<'a>>,
    keys: &'a [T],
    /// The elements of `keys` that a key takes.
    key_len: usize,
    values: &'a [T],
    key_lengths: &'a [u32],
    page_table: &'a [u32],
    output: Target<'a, T>,
    log_sum_exp: Target<'a, f32>,
    pub strides: [Strides; 5],
}

/// One sequence of the batch.
pub(super) struct Sequence {
    pub index: usize,
    pub queries: usize,
    /// The batch and token indices of its first query.
    pub first_query: [usize; 2],
    keys: usize,
    /// The token index of its first key.
    pub first_key: usize,
    /// The first query's own key.
    diagonal: isize,
    /// The keys that a query sees before and after its own.
    reach: [isize; 2],
}

/// A query of a sequence, in one head.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub query: usize,
    pub head: usize,
}

impl Sequence {
    #[inline(always)]
    pub fn own_key(&self, query: usize) -> isize {
        query as isize + self.diagonal
    }

    /// The keys from the first that the window shows the first of `queries` to the last that it shows the last.
    #[inline(always)]
    pub fn seen_by(&self, queries: Range<usize>) -> Range<usize> {
        let bounded = |key: isize| (key.max(0) as usize).min(self.keys);
        bounded(self.own_key(queries.start) - self.reach[0])..bounded(self.own_key(queries.end) + self.reach[1])
    }

    /// The keys that the window shows every one of `queries`.
    #[inline(always)]
    pub fn seen_by_all(&self, queries: Range<usize>) -> Range<usize> {
        self.seen_by(queries.end - 1..queries.start + 1)
    }

    #[inline(always)]
    pub fn start_of(&self, row: Row, strides: Strides) -> usize {
        start_of([self.first_query[0], self.first_query[1] + row.query, row.head], strides)
    }
}

#[inline(always)]
pub(super) fn start_of([batch, token, head]: [usize; 3], strides: Strides) -> usize {
    batch * strides.batch + token * strides.token + head * strides.head
}

/// The tokens of one sequence among `total` packed ones, or none if its offsets make no sense.
pub(super) fn packed_range(offsets: &[u32], sequence: usize, total: usize) -> Range<usize> {
    let [start, end] = [offsets[sequence] as usize, offsets[sequence + 1] as usize];
    if start <= end && end <= total { start..end } else { 0..0 }
}

impl<'a, T: Stored> Tensors<'a, T> {
    pub fn new(descriptor: &'a Attention, views: Views<'a>) -> Self {
        Self {
            descriptor,
            queries: views.read(Role::Input),
            codes: None,
            keys: views.read(Role::Keys),
            key_len: descriptor.qk_dim,
            values: views.read(Role::Values),
            mask: views.read(Role::Mask),
            bias: views.read(Role::Bias),
            slopes: views.read(Role::Slopes),
            seed: views.read(Role::Seeds),
            sinks: views.read(Role::Sinks),
            query_offsets: views.read(Role::QueryOffsets),
            key_offsets: views.read(Role::KeyOffsets),
            key_lengths: views.read(Role::KeyLengths),
            page_table: views.read(Role::PageTable),
            output: views.write(Role::Output),
            log_sum_exp: views.write(Role::LogSumExp),
            strides: descriptor.tensor_strides(),
        }
    }

    /// The bytes of quantized keys take the place of floats, to be located and fetched like them.
    pub fn with_codes(mut self, codes: Option<&'a Codes<'a>>) -> Self {
        if let Some(Codes { keys, .. }) = codes {
            (self.keys, self.key_len) = (bytemuck::cast_slice(keys.codes), keys.layout.row_bytes() / size_of::<T>());
            self.strides[1] = Extent { dim: self.key_len, ..keys.layout.0.extent }.token_major();
        }
        Self { codes, ..self }
    }

    pub fn sequence(&self, index: usize) -> Sequence {
        let descriptor = self.descriptor;
        let (batch, queries) = match descriptor.queries {
            Queries::Each(queries) => (index, 0..queries),
            Queries::Packed(total) => (0, packed_range(self.query_offsets, index, total)),
        };
        let keys = match descriptor.keys {
            Keys::Each(keys) => 0..keys,
            Keys::Packed(total) => packed_range(self.key_offsets, index, total),
            Keys::Padded(_) | Keys::Paged { .. } => 0..descriptor.most_keys().min(self.key_lengths[index] as usize),
        };
        let Window { before, after } = descriptor.window;
        Sequence {
            index,
            queries: queries.len(),
            first_query: [batch, queries.start],
            keys: descriptor.mask.map_or(keys.len(), |mask| mask.covers[1].min(keys.len())),
            first_key: keys.start,
            diagonal: match descriptor.corner {
                Corner::TopLeft => 0,
                Corner::BottomRight => keys.len() as isize - queries.len() as isize,
            },
            reach: [before, after].map(|keys| keys.unwrap_or(MAX_LENGTH).min(MAX_LENGTH) as isize),
        }
    }

    #[inline(always)]
    pub fn query(&self, sequence: &Sequence, row: Row) -> &'a [T] {
        &self.queries[sequence.start_of(row, self.strides[0])..][..self.descriptor.qk_dim]
    }

    /// The number of a row among those of the whole batch.
    #[inline(always)]
    pub fn row_number(&self, sequence: &Sequence, row: Row) -> usize {
        let heads = self.descriptor.heads;
        sequence.start_of(row, Strides { batch: sequence.queries * heads, token: heads, head: 1 })
    }

    /// One head's keys, of those that [`Tensors::locate`] found.
    pub fn keys<'s>(&'s self, kv_head: usize, starts: &'s [usize]) -> Rows<'s, T> {
        Rows { elements: &self.keys[kv_head * self.strides[1].head..], starts, dim: self.key_len }
    }

    /// One head's values, likewise.
    pub fn values<'s>(&'s self, kv_head: usize, starts: &'s [usize]) -> Rows<'s, T> {
        Rows { elements: &self.values[kv_head * self.strides[2].head..], starts, dim: self.descriptor.v_dim }
    }

    /// Writes where the first head of each of `keys` starts in the keys, and in the values.
    pub fn locate(&self, sequence: &Sequence, keys: Range<usize>, mut starts: [&mut [usize]; 2]) {
        let mut done = 0;
        while done < keys.len() {
            let (key, left) = (keys.start + done, keys.len() - done);
            let (batch, token, count) = match self.descriptor.keys {
                Keys::Each(_) | Keys::Padded(_) => (sequence.index, key, left),
                Keys::Packed(_) => (0, sequence.first_key + key, left),
                Keys::Paged { pages, page_tokens, table_width } => {
                    let page = self.page_table[sequence.index * table_width + key / page_tokens] as usize;
                    (page.min(pages - 1), key % page_tokens, left.min(page_tokens - key % page_tokens))
                }
            };
            for (starts, &strides) in starts.iter_mut().zip(&self.strides[1..]) {
                let mut next = start_of([batch, token, 0], strides);
                for start in &mut starts[done..][..count] {
                    (*start, next) = (next, next.wrapping_add(strides.token));
                }
            }
            done += count;
        }
    }

    /// The chance that dropout keeps a probability.
    #[inline(always)]
    pub fn kept_share(&self) -> f32 {
        1.0 - self.descriptor.dropout.unwrap_or(0.0)
    }

    /// Writes a row's output and log-sum-exp from up to `PARTS` parts that have all its keys.
    ///
    /// # Safety
    /// No other thread writes this row.
    #[inline(always)]
    pub unsafe fn write<S: Simd, const PARTS: usize>(
        &self,
        simd: S,
        (sequence, row): (&Sequence, Row),
        parts: &[Part<'_, f32>],
    ) {
        let offset = match self.codes {
            Some(codes) if parts.iter().any(|(part, _)| part.sum != 0.0) => codes.offset(simd, sequence, row),
            _ => 0.0,
        };
        let sink =
            self.sinks.get(row.head).map_or(Denominator::ZERO, |&sink| Denominator::from_logarithm(sink - offset));
        // SAFETY: a valid descriptor's rows do not overlap, and the caller has this one to itself.
        unsafe {
            let output = self.output.part_mut(sequence.start_of(row, self.strides[3]), self.descriptor.v_dim);
            let denominator = join::<S, f32, T, PARTS>(simd, parts, sink, self.kept_share(), output);
            if self.descriptor.log_sum_exp {
                self.log_sum_exp.set(sequence.start_of(row, self.strides[4]), denominator.logarithm() + offset);
            }
        }
    }
}
