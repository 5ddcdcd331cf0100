//! How a call is cut into items of work.
//!
//! The *rows* of a KV head are its sequence's queries in each head of its group, with a query's heads side by side. A
//! *tile* is some of those rows, and an item is a tile and one *split* of the keys that it sees. Only the
//! tiles depend on the number of threads. Splits and blocks start at the same keys for any tile, so the bits do not.

use std::ops::Range;

use flashweld_core::attention::{Algorithm, Attention, Queries, Switch};

use super::{
    format::Stored,
    tensors::{Row, Sequence, Tensors, packed_range},
};
use crate::simd::LANES;

/// The rows whose scores exist at once: whole register tiles, and whole vectors of maxima.
pub(super) const SUBTILE_ROWS: usize = 48;
/// Up to this many rows, keys and values are read where they lie.
const FEW_ROWS: usize = 16;
pub(super) const MAX_BLOCK_KEYS: usize = 256;
/// Keys are split until there are this many items.
pub(super) const MAX_SPLITS: usize = 64;
/// The words of a row of probabilities. Four strips of that many values fit the first-level cache.
const BLOCK_WORDS: usize = 128;
/// A tile's queries and outputs, which stay in the second-level cache.
const TILE_BYTES: usize = 384 << 10;
/// With this many, the threads finish at about the same time.
const ITEMS_PER_THREAD: usize = 4;
/// Fewer keys than this are not worth a split.
const MIN_SPLIT_KEYS: usize = 512;

/// The sizes that a plan works in.
#[derive(Clone, Copy)]
pub(super) struct Blocking {
    pub tile_rows: usize,
    pub block_keys: usize,
    pub splits: usize,
    /// The threads that can be kept busy.
    pub workers: usize,
}

impl Blocking {
    /// For a multiplier whose words hold `terms` elements.
    pub fn new(descriptor: &Attention, terms: usize, threads: usize) -> Self {
        let Attention { batch, kv_heads, qk_dim, v_dim, .. } = *descriptor;
        let [queries, ..] = descriptor.extents();
        let rows = queries.tokens * descriptor.group();
        // Packed sequences have at least as many tiles as one sequence of all their queries, and most have one each.
        let tiles = |tile_rows: usize| (queries.batch * rows.div_ceil(tile_rows)).max(batch) * kv_heads;
        let splits = match descriptor.algorithm {
            Algorithm::Flash => (MAX_SPLITS / tiles(SUBTILE_ROWS)).min(descriptor.most_keys() / MIN_SPLIT_KEYS).max(1),
            Algorithm::Naive | Algorithm::Tiled => 1,
        };
        let fitting = (TILE_BYTES / (SUBTILE_ROWS * (qk_dim / terms + v_dim) * size_of::<f32>())).clamp(2, 16);
        let fills_threads = |count: &usize| tiles(count * SUBTILE_ROWS) * splits > (threads - 1) * ITEMS_PER_THREAD;
        let subtiles = match descriptor.subtiling {
            Switch::Off => 1,
            Switch::On => fitting,
            Switch::Auto => (2..=fitting).rfind(fills_threads).unwrap_or(1),
        };
        let tile_rows = rows.div_ceil(rows.div_ceil(subtiles * SUBTILE_ROWS)).next_multiple_of(SUBTILE_ROWS).min(rows);
        let block_keys = (BLOCK_WORDS * terms).min(descriptor.most_keys().next_multiple_of(LANES * terms));
        Self { tile_rows, block_keys, splits, workers: threads.min(tiles(tile_rows) * splits) }
    }
}

/// Some rows of one KV head of one sequence.
pub(super) struct Tile {
    pub sequence: Sequence,
    pub kv_head: usize,
    rows: Range<usize>,
    group: usize,
}

impl Tile {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether its keys and values are not worth packing. It asks the sequence, so that no bit depends on the tiles.
    pub fn has_few_rows(&self) -> bool {
        self.sequence.queries * self.group <= FEW_ROWS
    }

    /// The rows from the tile's row `first` on.
    #[inline(always)]
    pub fn rows(&self, first: usize) -> impl Iterator<Item = Row> {
        let (first, heads) = (self.rows.start + first, self.kv_head * self.group..(self.kv_head + 1) * self.group);
        let mut next = Row { query: first / self.group, head: heads.start + first % self.group };
        (first..self.rows.end).map(move |_| {
            let row = next;
            next.head += 1;
            if next.head == heads.end {
                next = Row { query: row.query + 1, head: heads.start };
            }
            row
        })
    }

    /// The queries of some of the tile's rows.
    #[inline(always)]
    pub fn queries(&self, rows: Range<usize>) -> Range<usize> {
        (self.rows.start + rows.start) / self.group..(self.rows.start + rows.end).div_ceil(self.group)
    }

    /// What the tile sees of one of `splits` equal parts of its sequence's keys. It starts at a multiple of 32.
    pub fn keys(&self, split: usize, splits: usize) -> Range<usize> {
        let [all, seen] = [0..self.sequence.queries, self.queries(0..self.len())].map(|queries| {
            let keys = self.sequence.seen_by(queries);
            keys.start - keys.start % (2 * LANES)..keys.end
        });
        let each = all.len().div_ceil(splits).next_multiple_of(2 * LANES);
        seen.start.max(all.start + split * each)..seen.end.min(all.start + (split + 1) * each)
    }
}

/// The tiles of a run. Those of a KV head are adjacent, so that its keys stay in cache, and go from the last queries
/// to the first, so that causal work ends with its smallest items.
pub(super) struct Tiles<'a, T> {
    tensors: &'a Tensors<'a, T>,
    tile_rows: usize,
    /// For each sequence of packed queries, the tiles that a KV head has up to its end.
    ends: &'a [u32],
}

impl<'a, T: Stored> Tiles<'a, T> {
    /// The length of the table that [`Tiles::new`] needs.
    pub fn table_len(descriptor: &Attention) -> usize {
        if matches!(descriptor.queries, Queries::Packed(_)) { descriptor.batch } else { 0 }
    }

    /// A packed sequence that starts inside an earlier one gets no tiles, so no two tiles have the same row.
    pub fn new(tensors: &'a Tensors<'a, T>, tile_rows: usize, table: &'a mut [u32]) -> Self {
        let (descriptor, mut tiles, mut taken) = (tensors.descriptor, 0, 0);
        for (sequence, end) in table.iter_mut().enumerate() {
            let queries = packed_range(tensors.query_offsets, sequence, descriptor.total_queries());
            if queries.start >= taken && !queries.is_empty() {
                (tiles, taken) = (tiles + (queries.len() * descriptor.group()).div_ceil(tile_rows), queries.end);
            }
            *end = tiles as u32;
        }
        Self { tensors, tile_rows, ends: table }
    }

    pub fn len(&self) -> usize {
        let descriptor = self.tensors.descriptor;
        self.before(descriptor.batch) * descriptor.kv_heads
    }

    /// The tiles that a KV head has in the sequences before this one.
    fn before(&self, sequence: usize) -> usize {
        let descriptor = self.tensors.descriptor;
        match descriptor.queries {
            Queries::Each(queries) => sequence * (queries * descriptor.group()).div_ceil(self.tile_rows),
            Queries::Packed(_) => self.ends[..sequence].last().map_or(0, |&end| end as usize),
        }
    }

    pub fn get(&self, index: usize) -> Tile {
        let descriptor = self.tensors.descriptor;
        let (kv_heads, group) = (descriptor.kv_heads, descriptor.group());
        let sequence = self.tensors.sequence(match descriptor.queries {
            Queries::Each(_) => index / (self.before(1) * kv_heads),
            Queries::Packed(_) => self.ends.partition_point(|&end| end as usize * kv_heads <= index),
        });
        let (index, rows) = (index - self.before(sequence.index) * kv_heads, sequence.queries * group);
        let tiles = rows.div_ceil(self.tile_rows);
        let first = (tiles - 1 - index % tiles) * self.tile_rows;
        Tile { sequence, kv_head: index / tiles, rows: first..rows.min(first + self.tile_rows), group }
    }
}
