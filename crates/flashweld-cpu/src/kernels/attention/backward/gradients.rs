//! The operands that the backward pass has beside those of the forward pass.

use std::ops::Range;

use flashweld_core::{
    attention::{AttentionBackward, Keys, Strides},
    operand::Role,
};

use super::super::{
    super::operands::{Target, Views},
    Vector,
    format::Stored,
    softmax::NO_MAXIMUM,
    tensors::{Row, Sequence, Tensors, packed_range, start_of},
};
use crate::simd::{LANES, Simd, prefetch_range};

pub(super) struct Gradients<'a, T> {
    pub tensors: &'a Tensors<'a, T>,
    /// The sequences before any offset falls. No two of them share a token, and the others are left out.
    pub sequences: usize,
    /// The gradient of the output.
    pub incoming: &'a [T],
    /// Those of the queries, keys, values and output.
    pub strides: [Strides; 4],
    pub bias: Target<'a, T>,
    output: &'a [T],
    log_sum_exp: &'a [f32],
    /// The gradients of the queries, keys and values.
    targets: [Target<'a, T>; 3],
    sinks: Target<'a, f32>,
}

/// What all the scores of a row share.
#[derive(Clone, Copy, Default)]
pub(super) struct RowTerms {
    /// It is finite for a row that sees no key, so that its probabilities are 0.
    pub log_sum_exp: f32,
    /// The output times its gradient, which is the probabilities' mean of their own gradients.
    pub mean: f32,
}

impl<'a, T: Stored> Gradients<'a, T> {
    pub fn new(descriptor: &AttentionBackward, tensors: &'a Tensors<'a, T>, views: Views<'a>) -> Self {
        let falls = [tensors.query_offsets, tensors.key_offsets]
            .map(|offsets| offsets.windows(2).position(|pair| pair[0] > pair[1]));
        Self {
            tensors,
            sequences: falls.into_iter().flatten().min().unwrap_or(descriptor.forward.batch),
            incoming: views.read(Role::Gradient(3)),
            strides: descriptor.gradient_strides(),
            bias: views.write(Role::BiasGradient),
            output: views.read(Role::Output),
            log_sum_exp: views.read(Role::LogSumExp),
            targets: [0, 1, 2].map(|index| views.write(Role::Gradient(index))),
            sinks: views.write(Role::SinkGradient),
        }
    }

    /// Starts to fetch all that is read and written of a row. Rows lie too far apart for the processor to foresee.
    pub fn prefetch_row(&self, sequence: &Sequence, row: Row) {
        let Tensors { queries, strides, descriptor, .. } = self.tensors;
        for (elements, strides, dim) in [
            (queries.as_ptr(), strides[0], descriptor.qk_dim),
            (self.incoming.as_ptr(), self.strides[3], descriptor.v_dim),
            (self.output.as_ptr(), strides[3], descriptor.v_dim),
            (self.targets[0].address(0), self.strides[0], descriptor.qk_dim),
        ] {
            prefetch_range(elements.wrapping_add(sequence.start_of(row, strides)).addr(), dim * size_of::<T>());
        }
    }

    /// Starts to fetch the gradients of a block's keys and values.
    pub fn prefetch_block(&self, (sequence, kv_head): (&Sequence, usize), block: Range<usize>) {
        let (descriptor, (batch, slots)) = (self.tensors.descriptor, self.slots(sequence.index));
        for key in block {
            for (index, dim) in [(1, descriptor.qk_dim), (2, descriptor.v_dim)] {
                let start = start_of([batch, slots.start + key, kv_head], self.strides[index]);
                prefetch_range(self.targets[index].address(start).addr(), dim * size_of::<T>());
            }
        }
    }

    #[inline(always)]
    pub fn row_terms<S: Simd>(&self, simd: S, (sequence, row): (&Sequence, Row)) -> RowTerms {
        let ([.., output_strides, statistic_strides], dim) = (self.tensors.strides, self.tensors.descriptor.v_dim);
        let output = &self.output[sequence.start_of(row, output_strides)..][..dim];
        let incoming = &self.incoming[sequence.start_of(row, self.strides[3])..][..dim];
        let mut sum = simd.splat(0.0);
        for (output, incoming) in output.chunks(LANES).zip(incoming.chunks(LANES)) {
            sum = simd.mul_add(T::load(simd, output), T::load(simd, incoming), sum);
        }
        let log_sum_exp = self.log_sum_exp[sequence.start_of(row, statistic_strides)];
        RowTerms { log_sum_exp: if log_sum_exp < NO_MAXIMUM { NO_MAXIMUM } else { log_sum_exp }, mean: simd.sum(sum) }
    }

    /// The batch index and the tokens of a sequence's keys, with any padding.
    #[inline(always)]
    fn slots(&self, sequence: usize) -> (usize, Range<usize>) {
        match self.tensors.descriptor.keys {
            Keys::Packed(total) => (0, packed_range(self.tensors.key_offsets, sequence, total)),
            _ => (sequence, 0..self.tensors.descriptor.most_keys()),
        }
    }

    /// The number of a key among those of all the sequences and KV heads. Those of one head are consecutive.
    #[inline(always)]
    pub fn key_number(&self, sequence: &Sequence, kv_head: usize, key: usize) -> usize {
        let (batch, slots) = self.slots(sequence.index);
        (batch * slots.len() + slots.start) * self.tensors.descriptor.kv_heads + kv_head * slots.len() + key
    }

    /// Writes zeros for the keys and values of a KV head that are padding, or outside every window.
    ///
    /// # Safety
    /// No other thread writes this head of this sequence.
    pub unsafe fn clear_unseen(&self, sequence: usize, kv_head: usize) {
        let (descriptor, (batch, slots)) = (self.tensors.descriptor, self.slots(sequence));
        let sequence = self.tensors.sequence(sequence);
        let seen = if sequence.queries == 0 { 0..0 } else { sequence.seen_by(0..sequence.queries) };
        for key in (0..seen.start).chain(seen.end..slots.len()) {
            for (index, dim) in [(1, descriptor.qk_dim), (2, descriptor.v_dim)] {
                let start = start_of([batch, slots.start + key, kv_head], self.strides[index]);
                // SAFETY: a valid descriptor's rows do not overlap, and the caller has this one to itself.
                bytemuck::fill_zeroes(unsafe { self.targets[index].part_mut(start, dim) });
            }
        }
    }

    /// Writes a query's gradient, from that of its scores times the keys.
    ///
    /// # Safety
    /// No other thread writes this row.
    #[inline(always)]
    pub unsafe fn write_query<S: Simd>(&self, simd: S, (sequence, row): (&Sequence, Row), sums: &[Vector]) {
        let descriptor = self.tensors.descriptor;
        // SAFETY: a valid descriptor's rows do not overlap, and the caller has this one to itself.
        let target = unsafe { self.targets[0].part_mut(sequence.start_of(row, self.strides[0]), descriptor.qk_dim) };
        store(simd, sums.as_flattened(), descriptor.score_scale(), target);
    }

    /// Writes the gradients of a block's keys, likewise, and of its values.
    ///
    /// # Safety
    /// No other thread writes these keys of this head.
    #[inline(always)]
    pub unsafe fn write_block<S: Simd>(
        &self,
        simd: S,
        (sequence, kv_head): (&Sequence, usize),
        first_key: usize,
        [keys, values]: [&[Vector]; 2],
    ) {
        let (descriptor, (batch, slots)) = (self.tensors.descriptor, self.slots(sequence.index));
        for (index, sums, dim, factor) in
            [(1, keys, descriptor.qk_dim, descriptor.score_scale()), (2, values, descriptor.v_dim, 1.0)]
        {
            for (token, sums) in (slots.start + first_key..).zip(sums.chunks_exact(dim.div_ceil(LANES))) {
                let start = start_of([batch, token, kv_head], self.strides[index]);
                // SAFETY: a valid descriptor's rows do not overlap, and the caller has this one to itself.
                store(simd, sums.as_flattened(), factor, unsafe { self.targets[index].part_mut(start, dim) });
            }
        }
    }

    /// Writes the gradient of a row's bias for `keys`, if it is asked for and the bias covers the row.
    ///
    /// # Safety
    /// No other thread writes this row.
    #[inline(always)]
    pub unsafe fn write_bias<S: Simd>(
        &self,
        simd: S,
        (sequence, row): (&Sequence, Row),
        keys: Range<usize>,
        gradients: &[f32],
    ) {
        let descriptor = self.tensors.descriptor;
        if let Some(mask) = descriptor.mask.filter(|mask| self.bias.len() > 0 && row.query < mask.covers[0]) {
            let number = (sequence.index * descriptor.heads + row.head) * mask.covers[0] + row.query;
            // SAFETY: the caller has the row to itself.
            store(simd, gradients, 1.0, unsafe {
                self.bias.part_mut(number * mask.covers[1] + keys.start, keys.len())
            });
        }
    }

    /// Writes the gradient of a head's sink, which is a score whose value is 0.
    ///
    /// # Safety
    /// No other thread has this head.
    #[inline(always)]
    pub unsafe fn write_sink<S: Simd>(&self, simd: S, head: usize) {
        let (sink, mut total) = (self.tensors.sinks[head], 0.0);
        for sequence in (0..self.sequences).map(|index| self.tensors.sequence(index)) {
            for query in 0..sequence.queries {
                let RowTerms { log_sum_exp, mean } = self.row_terms(simd, (&sequence, Row { query, head }));
                total -= f64::from((sink - log_sum_exp).exp() * mean);
            }
        }
        // SAFETY: the caller has the head to itself.
        unsafe { self.sinks.set(head, total as f32) };
    }
}

/// Fills `target` with `factor` times the first of `values`.
#[inline(always)]
fn store<S: Simd, T: Stored>(simd: S, values: &[f32], factor: f32, target: &mut [T]) {
    let (whole, rest) = target.as_chunks_mut();
    for (target, values) in whole.iter_mut().zip(values.as_chunks().0) {
        *target = T::narrow(simd.lanes(simd.mul(simd.load(values), simd.splat(factor))));
    }
    if !rest.is_empty() {
        let values = simd.load_padded(&values[whole.len() * LANES..], 0.0);
        rest.copy_from_slice(&T::narrow(simd.lanes(simd.mul(values, simd.splat(factor))))[..rest.len()]);
    }
}
