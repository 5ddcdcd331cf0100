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
pub(super) const FEW_ROWS: usize = 12;
/// Few rows take their keys in blocks of this many, which stay in cache for all the KV heads of a tile.
pub(super) const FEW_ROWS_BLOCK_KEYS: usize = 64;
/// Memory is fastest in runs this long, so few rows take several KV heads if a token's heads lie side by side.
const RUN_BYTES: usize = 2 << 10;
const MAX_TILE_HEADS: usize = 16;
pub(super) const MAX_BLOCK_KEYS: usize = 2 * BLOCK_WORDS;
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
    /// The most rows that a tile has of one KV head.
    pub tile_rows: usize,
    /// The KV heads of a tile with few rows.
    pub tile_heads: usize,
    pub block_keys: usize,
    pub splits: usize,
    /// The threads that can be kept busy.
    pub workers: usize,
    /// The vectors that a packed query keeps after its words.
    pub query_terms: usize,
}

impl Blocking {
    /// For a multiplier whose words hold `terms` elements.
    pub fn new(descriptor: &Attention, terms: usize, threads: usize) -> Self {
        let Attention { batch, kv_heads, qk_dim, v_dim, .. } = *descriptor;
        let ([queries, ..], [_, key_strides, ..]) = (descriptor.extents(), descriptor.tensor_strides());
        let rows = queries.tokens * descriptor.group();
        // Packed sequences have at least as many tiles as one sequence of all their queries, and most have one each.
        let tiles = |tile_rows: usize| (queries.batch * rows.div_ceil(tile_rows)).max(batch) * kv_heads;
        let splits = match descriptor.algorithm {
            Algorithm::Flash => (MAX_SPLITS / tiles(SUBTILE_ROWS)).min(descriptor.most_keys() / MIN_SPLIT_KEYS).max(1),
            Algorithm::Naive | Algorithm::Tiled => 1,
        };
        let fill_threads = |tiles: usize| tiles * splits > (threads - 1) * ITEMS_PER_THREAD;
        let fitting = (TILE_BYTES / (SUBTILE_ROWS * (qk_dim / terms + v_dim) * size_of::<f32>())).clamp(2, 16);
        let subtiles = match descriptor.subtiling {
            Switch::Off => 1,
            Switch::On => fitting,
            Switch::Auto => (2..=fitting).rfind(|count| fill_threads(tiles(count * SUBTILE_ROWS))).unwrap_or(1),
        };
        let tile_rows = rows.div_ceil(rows.div_ceil(subtiles * SUBTILE_ROWS)).next_multiple_of(SUBTILE_ROWS).min(rows);
        let adjacent =
            if key_strides.head < key_strides.token { RUN_BYTES / (qk_dim * descriptor.dtype.bytes()) } else { 1 };
        let tile_heads = (2..=adjacent.min(MAX_TILE_HEADS))
            .rfind(|&heads| kv_heads.is_multiple_of(heads) && fill_threads(batch * kv_heads / heads))
            .unwrap_or(1);
        let block_keys = (BLOCK_WORDS * terms).min(descriptor.most_keys().next_multiple_of(LANES * terms));
        Self {
            tile_rows,
            tile_heads,
            block_keys,
            splits,
            workers: threads.min(tiles(tile_rows) * splits),
            query_terms: 0,
        }
    }

    /// The most rows of a tile, over all its KV heads.
    pub fn most_rows(&self) -> usize {
        self.tile_rows.max(self.tile_heads * self.tile_rows.min(FEW_ROWS))
    }

    /// For a sequence with this many rows to a KV head: the KV heads of a tile, and the tiles that their rows make.
    fn cut(&self, rows: usize) -> [usize; 2] {
        [if rows <= FEW_ROWS { self.tile_heads } else { 1 }, rows.div_ceil(self.tile_rows)]
    }

    /// The tiles of a sequence.
    fn tiles(&self, descriptor: &Attention, queries: usize) -> usize {
        let [heads, tiles] = self.cut(queries * descriptor.group());
        descriptor.kv_heads / heads * tiles
    }
}

/// The same rows of some KV heads of one sequence, numbered head by head.
pub(super) struct Tile {
    pub sequence: Sequence,
    pub kv_heads: Range<usize>,
    rows: Range<usize>,
    group: usize,
}

impl Tile {
    pub fn len(&self) -> usize {
        self.kv_heads.len() * self.rows.len()
    }

    /// Whether its keys and values are not worth packing. It asks the sequence, so that no bit depends on the tiles.
    pub fn has_few_rows(&self) -> bool {
        self.sequence.queries * self.group <= FEW_ROWS
    }

    /// The rows of each subtile of the tile's KV head `index`.
    pub fn subtiles(&self, index: usize) -> impl Iterator<Item = Range<usize>> {
        let (start, end) = (index * self.rows.len(), (index + 1) * self.rows.len());
        (start..end).step_by(SUBTILE_ROWS).map(move |first| first..end.min(first + SUBTILE_ROWS))
    }

    /// The KV head of one of the tile's rows.
    #[inline(always)]
    pub fn kv_head(&self, row: usize) -> usize {
        self.kv_heads.start + row / self.rows.len()
    }

    /// What some of the tile's rows are.
    #[inline(always)]
    pub fn rows(&self, rows: Range<usize>) -> impl Iterator<Item = Row> {
        let (mut kv_head, mut at) = (self.kv_head(rows.start), self.place(rows.start));
        rows.map(move |_| {
            let row = Row { query: at / self.group, head: kv_head * self.group + at % self.group };
            (kv_head, at) = if at + 1 == self.rows.end { (kv_head + 1, self.rows.start) } else { (kv_head, at + 1) };
            row
        })
    }

    /// The queries of some of the tile's rows, which have one KV head.
    #[inline(always)]
    pub fn queries(&self, rows: Range<usize>) -> Range<usize> {
        let first = self.place(rows.start);
        first / self.group..(first + rows.len()).div_ceil(self.group)
    }

    /// The place of one of the tile's rows among all those of its KV head.
    #[inline(always)]
    fn place(&self, row: usize) -> usize {
        self.rows.start + row % self.rows.len()
    }

    /// The keys that any of its rows sees.
    pub fn seen(&self) -> Range<usize> {
        self.sequence.seen_by(self.queries(0..self.rows.len()))
    }

    /// What the tile sees of one of `splits` equal parts of its sequence's keys. It starts at a multiple of 32.
    pub fn keys(&self, split: usize, splits: usize) -> Range<usize> {
        let [all, seen] = [self.sequence.seen_by(0..self.sequence.queries), self.seen()]
            .map(|keys| keys.start - keys.start % (2 * LANES)..keys.end);
        let each = all.len().div_ceil(splits).next_multiple_of(2 * LANES);
        seen.start.max(all.start + split * each)..seen.end.min(all.start + (split + 1) * each)
    }
}

/// The tiles of a run. Those of a KV head are adjacent, so that its keys stay in cache, and go from the last queries
/// to the first, so that causal work ends with its smallest items.
pub(super) struct Tiles<'a, T> {
    tensors: &'a Tensors<'a, T>,
    blocking: Blocking,
    /// For each sequence of packed queries, the tiles up to its end.
    ends: &'a [u32],
}

impl<'a, T: Stored> Tiles<'a, T> {
    /// The length of the table that [`Tiles::new`] needs.
    pub fn table_len(descriptor: &Attention) -> usize {
        if matches!(descriptor.queries, Queries::Packed(_)) { descriptor.batch } else { 0 }
    }

    /// A packed sequence that starts inside an earlier one gets no tiles, so no two tiles have the same row.
    pub fn new(tensors: &'a Tensors<'a, T>, blocking: Blocking, table: &'a mut [u32]) -> Self {
        let (descriptor, mut tiles, mut taken) = (tensors.descriptor, 0, 0);
        for (sequence, end) in table.iter_mut().enumerate() {
            let queries = packed_range(tensors.query_offsets, sequence, descriptor.total_queries());
            if queries.start >= taken && !queries.is_empty() {
                (tiles, taken) = (tiles + blocking.tiles(descriptor, queries.len()), queries.end);
            }
            *end = tiles as u32;
        }
        Self { tensors, blocking, ends: table }
    }

    pub fn len(&self) -> usize {
        self.before(self.tensors.descriptor.batch)
    }

    /// The tiles of the sequences before this one.
    pub fn before(&self, sequence: usize) -> usize {
        match self.tensors.descriptor.queries {
            Queries::Each(queries) => sequence * self.blocking.tiles(self.tensors.descriptor, queries),
            Queries::Packed(_) => self.ends[..sequence].last().map_or(0, |&end| end as usize),
        }
    }

    pub fn get(&self, index: usize) -> Tile {
        let (group, tile_rows) = (self.tensors.descriptor.group(), self.blocking.tile_rows);
        let sequence = self.tensors.sequence(match self.tensors.descriptor.queries {
            Queries::Each(_) => index / self.before(1),
            Queries::Packed(_) => self.ends.partition_point(|&end| end as usize <= index),
        });
        let (index, rows) = (index - self.before(sequence.index), sequence.queries * group);
        let [heads, tiles] = self.blocking.cut(rows);
        let (first_head, first_row) = (index / tiles * heads, (tiles - 1 - index % tiles) * tile_rows);
        Tile {
            sequence,
            kv_heads: first_head..first_head + heads,
            rows: first_row..rows.min(first_row + tile_rows),
            group,
        }
    }
}
