//! Attention's backward pass, in one sweep of five products.
//!
//! An item is a tile of rows, as in the forward pass. It has its queries' gradient to itself. The gradients of a block
//! of keys and values are summed over the tiles that see it, which take [`turns`]. The tiles follow from the shape
//! alone, so no bit depends on the threads.

mod gradients;
mod scores;
mod turns;
mod worker;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use flashweld_core::{
    attention::{Attention, AttentionBackward, Switch},
    operand::Operands,
};

use self::{gradients::Gradients, turns::Turns, worker::Worker};
use super::{
    super::operands::{Views, scratch_bytes},
    Routine, Vector,
    format::{Format, Multiplier},
    schedule::{Blocking, Tiles},
    tensors::Tensors,
};
use crate::{
    pool::Pool,
    simd::{LANES, Simd},
};

/// The rows whose scores exist at once. They are also the depth of the products that make the keys' and values' gradients.
const SUBTILE_ROWS: usize = 96;
const MAX_SUBTILES: usize = 4;
const MAX_BLOCK_KEYS: usize = 128;
/// Tiles shrink until there are this many, to keep threads busy.
const MIN_TILES: usize = 12;

pub(super) fn plan<F: Format>(format: F, descriptor: AttentionBackward, threads: usize) -> Box<dyn Routine> {
    let Attention { batch, kv_heads, subtiling, .. } = descriptor.forward;
    let queries = descriptor.forward.extents()[0];
    let rows = queries.tokens * descriptor.forward.group();
    let tiles = |tile_rows: usize| (queries.batch * rows.div_ceil(tile_rows)).max(batch) * kv_heads;
    let subtiles = match subtiling {
        Switch::Off => 1,
        Switch::On => MAX_SUBTILES,
        Switch::Auto => (2..=MAX_SUBTILES).rfind(|count| tiles(count * SUBTILE_ROWS) >= MIN_TILES).unwrap_or(1),
    };
    let tile_rows = rows.div_ceil(rows.div_ceil(subtiles * SUBTILE_ROWS)).next_multiple_of(SUBTILE_ROWS).min(rows);
    let block_keys = MAX_BLOCK_KEYS.min(descriptor.forward.most_keys().next_multiple_of(LANES * F::Multiplier::TERMS));
    let workers = threads.min(tiles(tile_rows));
    let blocking = Blocking { tile_rows, tile_heads: 1, block_keys, splits: 1, workers, query_terms: 0 };
    Box::new(Planned { format, descriptor, blocking })
}

struct Planned<F> {
    format: F,
    descriptor: AttentionBackward,
    blocking: Blocking,
}

impl<F: Format> Planned<F> {
    /// The parts of the workspace, in vectors: that of the [`Turns`], the table of [`Tiles`], and one worker's buffers.
    fn workspace(&self) -> [usize; 3] {
        let forward = &self.descriptor.forward;
        [
            Turns::memory_len(forward, self.blocking),
            Tiles::<F::Element>::table_len(forward).div_ceil(LANES),
            Worker::<F>::memory_len(forward, self.blocking),
        ]
    }

    /// Writes what no tile does: zeros where nothing is seen, and the sinks' gradient.
    ///
    /// # Safety
    /// Nothing else uses the gradients meanwhile.
    unsafe fn write_rest(&self, gradients: &Gradients<'_, F::Element>, pool: &mut Pool) {
        let (forward, simd) = (&self.descriptor.forward, self.format.multiplier().simd());
        let bytes = |dim: usize, tokens: usize| dim * tokens * size_of::<F::Element>();
        let [queries, keys, ..] = forward.extents();
        let key_bytes = bytes(forward.qk_dim + forward.v_dim, keys.batch * keys.tokens / forward.batch);
        pool.split(gradients.sequences * forward.kv_heads, key_bytes, |items| {
            // SAFETY: each item is a different KV head of a different sequence.
            items.for_each(|item| unsafe { gradients.clear_unseen(item / forward.kv_heads, item % forward.kv_heads) });
        });
        if let Some(mask) = forward.mask.filter(|_| self.descriptor.bias) {
            let (keys, elements) = (mask.covers[1], self.descriptor.bias_elements());
            pool.split(forward.batch * forward.heads, bytes(keys, mask.covers[0]), |items| {
                let each = elements / (forward.batch * forward.heads);
                // SAFETY: each item is a different part.
                items.for_each(|item| bytemuck::fill_zeroes(unsafe { gradients.bias.part_mut(item * each, each) }));
            });
        }
        if self.descriptor.sinks {
            pool.split(forward.heads, bytes(2 * forward.v_dim, queries.batch * queries.tokens), |heads| {
                for head in heads {
                    simd.vectorize(
                        #[inline(always)]
                        // SAFETY: only this thread has this head.
                        || unsafe { gradients.write_sink(simd, head) },
                    );
                }
            });
        }
    }
}

impl<F: Format> Routine for Planned<F> {
    fn description(&self) -> String {
        let Blocking { tile_rows, block_keys, .. } = self.blocking;
        let (products, subtiles) = (F::Multiplier::NAME, tile_rows.div_ceil(SUBTILE_ROWS));
        format!("backward in one pass, {products} products, {tile_rows} rows × {block_keys} keys, subtiles: {subtiles}")
    }

    fn scratch_bytes(&self) -> usize {
        let [turns, table, worker] = self.workspace();
        scratch_bytes((turns + table + self.blocking.workers * worker) * size_of::<Vector>())
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { format, ref descriptor, blocking } = *self;
        let forward = &descriptor.forward;
        // SAFETY: the caller vouches for the operands, and nothing here writes the forward call's.
        let views = unsafe { Views::new(operands) };
        let (tensors, scratch) = (Tensors::new(forward, views), views.scratch::<Vector>());
        let gradients = Gradients::new(descriptor, &tensors, views);
        // SAFETY: no tile has started.
        unsafe { self.write_rest(&gradients, pool) };

        let [turns_len, table_len, worker_len] = self.workspace();
        // SAFETY: nothing else uses this part of the workspace.
        let table = bytemuck::cast_slice_mut(unsafe { scratch.part_mut(turns_len, table_len) });
        let tiles = Tiles::new(&tensors, blocking, &mut table[..Tiles::<F::Element>::table_len(forward)]);
        // SAFETY: nothing else uses the start of the workspace.
        let turns = unsafe { Turns::new(forward, blocking, scratch) };
        let (items, next_item) = (tiles.before(gradients.sequences), AtomicUsize::new(0));
        let row_bytes = 2 * (forward.qk_dim + forward.v_dim) * size_of::<F::Element>();
        let bytes = (forward.total_queries() * forward.heads + items * forward.most_keys()).saturating_mul(row_bytes);
        pool.split(blocking.workers, bytes / blocking.workers, |seats| {
            for seat in seats {
                // SAFETY: only this thread has this seat.
                let memory = unsafe { scratch.part_mut(turns_len + table_len + seat * worker_len, worker_len) };
                let mut worker = Worker::new(format, &gradients, blocking, memory);
                while let Some(item) = Some(next_item.fetch_add(1, Relaxed)).filter(|&item| item < items) {
                    // SAFETY: the counter gives out each item once, and in order.
                    unsafe { worker.run(&tiles.get(item), &turns.of(&tiles, item)) };
                }
            }
        });
    }
}
