//! Attention for any number of queries, and the merge of its partial results.
//!
//! Each thread has buffers of its own, and takes the next item of the [`schedule`] until none is left. If the keys are
//! split, a second step joins each row's splits in order, so no bit depends on which thread did what.

mod backward;
mod direct;
mod dropout;
mod format;
mod integer;
mod merge;
mod pack;
mod product;
mod schedule;
mod scores;
mod softmax;
mod tensors;
mod worker;

use std::{
    marker::PhantomData,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use flashweld_core::{
    attention::{Algorithm, Attention, AttentionBackward, Dtype, quantized::IntegerAttention},
    operand::Operands,
};
use half::{bf16, f16};

pub(super) use self::{format::Stored, scores::soft_cap};
use self::{
    format::{Format, Multiplier, Widened},
    integer::Integer,
    merge::Merge,
    schedule::{Blocking, FEW_ROWS, MAX_SPLITS, SUBTILE_ROWS, Tile, Tiles},
    softmax::Denominator,
    tensors::Tensors,
    worker::Worker,
};
use super::{
    Routine,
    operands::{Target, Views, scratch_bytes},
    page::Vector,
};
use crate::{
    pool::Pool,
    simd::{LANES, Simd},
};

/// Calls `$plan` with the fastest [`Format`] for a type, and then the other arguments.
macro_rules! with_format {
    ($simd:expr, $dtype:expr, $plan:path, $($argument:expr),*) => {
        match $dtype {
            Dtype::F32 => $plan(Widened::<_, f32>::new($simd), $($argument),*),
            Dtype::F16 => $plan(Widened::<_, f16>::new($simd), $($argument),*),
            #[cfg(target_arch = "x86_64")]
            Dtype::BF16 if let Some(pairs) = crate::simd::Avx512Bf16::detect($simd) => $plan(pairs, $($argument),*),
            Dtype::BF16 => $plan(Widened::<_, bf16>::new($simd), $($argument),*),
        }
    };
}

pub(super) fn plan<S: Simd>(simd: S, descriptor: Attention, threads: usize) -> Box<dyn Routine> {
    with_format!(simd, descriptor.dtype, Planned::boxed, descriptor, None, threads)
}

pub(super) fn plan_integer<S: Simd>(simd: S, integer: &IntegerAttention, threads: usize) -> Box<dyn Routine> {
    with_format!(simd, integer.attention.dtype, Planned::boxed, integer.attention, Some(Integer::new(integer)), threads)
}

pub(super) fn plan_backward<S: Simd>(simd: S, descriptor: AttentionBackward, threads: usize) -> Box<dyn Routine> {
    with_format!(simd, descriptor.forward.dtype, backward::plan, descriptor, threads)
}

pub(super) fn plan_merge<S: Simd>(simd: S, dtype: Dtype, rows: usize, dim: usize) -> Box<dyn Routine> {
    match dtype {
        Dtype::F32 => Box::new(Merge { simd, rows, dim, element: PhantomData::<f32> }),
        Dtype::F16 => Box::new(Merge { simd, rows, dim, element: PhantomData::<f16> }),
        Dtype::BF16 => Box::new(Merge { simd, rows, dim, element: PhantomData::<bf16> }),
    }
}

/// The workspace is what each row keeps, then each worker's buffers, then the table of [`Tiles`], then what quantized
/// keys need.
struct Planned<F> {
    format: F,
    descriptor: Attention,
    blocking: Blocking,
    integer: Option<Integer>,
}

impl<F: Format> Planned<F> {
    fn boxed(format: F, descriptor: Attention, integer: Option<Integer>, threads: usize) -> Box<dyn Routine> {
        let mut blocking = Blocking::new(&descriptor, F::Multiplier::TERMS, threads);
        blocking.query_terms = integer.map_or(0, |integer| integer.query_terms());
        Box::new(Self { format, descriptor, blocking, integer })
    }

    /// The vectors that one split of a row keeps: its output, and then its denominator.
    fn split_len(&self) -> usize {
        self.descriptor.v_dim.div_ceil(LANES) + 1
    }

    /// The vectors of what all rows keep, of one worker's buffers, and of the table.
    fn workspace(&self) -> [usize; 3] {
        let Self { descriptor, blocking, .. } = self;
        let each_row = match (descriptor.algorithm, blocking.splits) {
            (Algorithm::Naive, _) => Worker::<F>::matrix_stride(descriptor),
            (_, 1) => 0,
            (_, splits) => splits * self.split_len(),
        };
        [
            descriptor.total_queries() * descriptor.heads * each_row,
            Worker::<F>::memory_len(descriptor, *blocking),
            Tiles::<F::Element>::table_len(descriptor).div_ceil(LANES),
        ]
    }

    /// Does one item, and writes its rows or keeps their split.
    ///
    /// # Safety
    /// No other thread has this item, and none reads `kept`.
    unsafe fn attend(
        &self,
        worker: &mut Worker<'_, F>,
        tensors: &Tensors<'_, F::Element>,
        (tile, split): (&Tile, usize),
        kept: Target<'_, Vector>,
    ) {
        let (simd, splits) = (self.format.multiplier().simd(), self.blocking.splits);
        let keys = tile.keys(split, splits);
        match self.descriptor.algorithm {
            // SAFETY: the keys are not split, so no other item has these rows.
            Algorithm::Naive => unsafe { worker.naive(tile, keys, kept) },
            Algorithm::Tiled => worker.tiled(tile, keys),
            Algorithm::Flash => worker.flash(tile, keys),
        }
        simd.vectorize(
            #[inline(always)]
            || {
                for (index, row) in tile.rows(0..tile.len()).enumerate() {
                    let (denominator, values) = worker.result(index);
                    if splits == 1 {
                        // SAFETY: no other item has this row.
                        unsafe { tensors.write::<_, 1>(simd, (&tile.sequence, row), &[(denominator, values)]) };
                        continue;
                    }
                    let start = (tensors.row_number(&tile.sequence, row) * splits + split) * self.split_len();
                    // SAFETY: no other item has this split of this row.
                    let kept = unsafe { kept.part_mut(start, self.split_len()) }.as_flattened_mut();
                    kept[..values.len()].copy_from_slice(values);
                    kept[values.len()..][..2].copy_from_slice(&[denominator.maximum, denominator.sum]);
                }
            },
        );
    }

    /// Writes the rows of a tile from their splits.
    ///
    /// # Safety
    /// No other thread has this tile.
    #[inline(always)]
    unsafe fn join_splits(&self, tensors: &Tensors<'_, F::Element>, tile: &Tile, kept: &[Vector]) {
        let (simd, splits) = (self.format.multiplier().simd(), self.blocking.splits);
        let mut parts = [(Denominator::ZERO, &[][..]); MAX_SPLITS];
        for row in tile.rows(0..tile.len()) {
            let kept = &kept[tensors.row_number(&tile.sequence, row) * splits * self.split_len()..];
            for (part, kept) in parts[..splits].iter_mut().zip(kept.chunks_exact(self.split_len())) {
                let [maximum, sum, ..] = kept[kept.len() - 1];
                *part = (Denominator { maximum, sum }, kept.as_flattened());
            }
            // SAFETY: no other tile has this row.
            unsafe { tensors.write::<_, MAX_SPLITS>(simd, (&tile.sequence, row), &parts[..splits]) };
        }
    }
}

impl<F: Format> Routine for Planned<F> {
    fn description(&self) -> String {
        let Blocking { tile_rows, block_keys, splits, .. } = self.blocking;
        let algorithm = match self.descriptor.algorithm {
            Algorithm::Naive => "naive",
            Algorithm::Tiled => "tiled",
            Algorithm::Flash => "flash",
        };
        let tiles = if tile_rows <= FEW_ROWS {
            format!("{} read in place", if self.integer.is_some() { "values" } else { "keys" })
        } else {
            format!("{tile_rows} rows × {block_keys} keys, subtiles: {}", tile_rows.div_ceil(SUBTILE_ROWS))
        };
        let scores = if self.integer.is_some() { "integer scores, " } else { "" };
        format!("{algorithm}, {scores}{} products, {tiles}, splits of the keys: {splits}", F::Multiplier::NAME)
    }

    fn scratch_bytes(&self) -> usize {
        let [kept, worker, table] = self.workspace();
        let integer = self.integer.map_or(0, |integer| integer.workspace());
        scratch_bytes((kept + self.blocking.workers * worker + table + integer) * size_of::<Vector>())
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { format, ref descriptor, blocking, ref integer } = *self;
        let Blocking { tile_rows, splits, workers, .. } = blocking;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let [kept_len, worker_len, table_len] = self.workspace();
        // SAFETY: nothing else uses this part of the workspace.
        let codes = integer.as_ref().map(|integer| unsafe {
            integer.prepare(format.multiplier().simd(), views, kept_len + workers * worker_len + table_len, pool)
        });
        let (tensors, scratch) =
            (Tensors::new(descriptor, views).with_codes(codes.as_ref()), views.scratch::<Vector>());
        // SAFETY: nothing else uses this part of the workspace.
        let table = bytemuck::cast_slice_mut(unsafe { scratch.part_mut(kept_len + workers * worker_len, table_len) });
        let tiles = Tiles::new(&tensors, blocking, &mut table[..Tiles::<F::Element>::table_len(descriptor)]);
        let (items, next_item) = (tiles.len() * splits, AtomicUsize::new(0));
        let row_bytes = (descriptor.qk_dim + descriptor.v_dim) * size_of::<F::Element>();
        let rows = descriptor.total_queries() * descriptor.heads;
        let bytes = (rows + rows.div_ceil(tile_rows) * descriptor.most_keys()).saturating_mul(row_bytes);
        pool.split(workers, bytes / workers, |seats| {
            for seat in seats {
                // SAFETY: only this thread has this seat.
                let memory = unsafe { scratch.part_mut(kept_len + seat * worker_len, worker_len) };
                let mut worker = Worker::new(format, &tensors, blocking, memory);
                while let Some(item) = Some(next_item.fetch_add(1, Relaxed)).filter(|&item| item < items) {
                    // SAFETY: the counter gives out each item once.
                    unsafe { self.attend(&mut worker, &tensors, (&tiles.get(item / splits), item % splits), scratch) };
                }
            }
        });
        if splits > 1 {
            // SAFETY: every item is done, and nothing writes the workspace any more.
            let kept = unsafe { scratch.part(0, kept_len) };
            pool.split(tiles.len(), size_of_val(kept) / tiles.len().max(1), |indices| {
                for index in indices {
                    format.multiplier().simd().vectorize(
                        #[inline(always)]
                        // SAFETY: only this thread has this tile.
                        || unsafe { self.join_splits(&tensors, &tiles.get(index), kept) },
                    );
                }
            });
        }
    }
}
