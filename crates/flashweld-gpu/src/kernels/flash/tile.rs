//! From the number of an item to its queries and its blocks of keys. Blocks that the window hides are left out.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    Flash, SUBTILE_ROWS, Storage,
    sizes::{Size, Tensor, row_start, size},
};
use crate::kernels::{
    collective::unit,
    operands::{read, setting},
};

/// An item of work.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Tile {
    pub batch: usize,
    pub first_head: usize,
    pub kv_head: usize,
    /// Counted from the sequence's start.
    pub first_query: usize,
    /// The sequence's first token and its length, among the queries and among the keys.
    pub query_start: usize,
    pub queries: usize,
    /// The queries that are not padding.
    pub length: usize,
    pub key_start: usize,
    pub keys: usize,
    /// The key that is query 0's own.
    pub shift: i32,
    pub first_dim: usize,
    pub split: usize,
    pub first_block: usize,
    /// It is 0 only if the item has no queries. One with no keys takes a block, and sees none of it.
    pub blocks: usize,
}

/// The first token and the length of a packed sequence, kept within the `total`.
#[cube]
fn packed_range(#[comptime] offsets: Role, batch: usize, total: usize) -> (usize, usize) {
    let start = min(read::<u32>(offsets, batch) as usize, total);
    (start, clamp(read::<u32>(offsets, batch + 1) as usize, start, total) - start)
}

/// The first of the tiles that are set aside for a packed sequence. They are enough, with at most one to spare.
#[cube]
fn first_tile(batch: usize) -> usize {
    min(read::<u32>(Role::QueryOffsets, batch) as usize, size(Size::Queries)) / size(Size::TileQueries) + batch
}

/// The packed sequence that a tile is set aside for.
#[cube]
fn sequence_of(tile: usize) -> usize {
    let mut low = 0usize;
    let mut high = size(Size::Batch);
    while high - low > 1 {
        let middle = (low + high) / 2;
        if first_tile(middle) <= tile {
            low = middle;
        } else {
            high = middle;
        }
    }
    low
}

/// The keys that a query at key `own` sees, of `keys`. The range may be empty, but is never reversed.
#[cube]
pub fn visible(own: i32, keys: usize) -> (usize, usize) {
    let end = clamp(own + size(Size::After) as i32 + 1, 0i32, keys as i32);
    (clamp(own - size(Size::Before) as i32, 0i32, end) as usize, end as usize)
}

#[cube]
impl Tile {
    /// Within a section of lanes the tiles come first that are the longest under a causal mask.
    pub fn new(item: usize, #[comptime] config: Flash) -> Tile {
        let variant = comptime![config.variant];
        let slices = comptime![config.slices()];
        let (splits, tiles) = (size(Size::Splits), size(Size::Tiles));
        let split = item / slices % splits;
        let number = item / slices / splits;
        let first_lane = number / (size(Size::Section) * tiles) * size(Size::Section);
        let lanes = min(size(Size::Section), size(Size::Lanes) - first_lane);
        let lane = first_lane + (number - first_lane * tiles) % lanes;
        let mut tile = (number - first_lane * tiles) / lanes;
        if comptime![!config.pass.is_transposed()] {
            tile = tiles - 1 - tile;
        }

        let mut batch = lane * size(Size::Pack) / size(Size::Heads);
        let first_head = lane * size(Size::Pack) % size(Size::Heads);
        let mut query_start = 0usize;
        let mut queries = size(Size::Queries);
        if variant.packed_queries {
            batch = sequence_of(tile);
            let (start, length) = packed_range(Role::QueryOffsets, batch, size(Size::Queries));
            query_start = start;
            queries = select(tile < first_tile(batch), 0usize, length);
            tile -= min(tile, first_tile(batch));
        }
        let mut key_start = 0usize;
        let mut keys = size(Size::Keys);
        if comptime![variant.storage == Storage::Packed] {
            let (start, length) = packed_range(Role::KeyOffsets, batch, size(Size::Keys));
            key_start = start;
            keys = length;
        } else if comptime![variant.storage != Storage::Each] {
            keys = min(keys, read::<u32>(Role::KeyLengths, batch) as usize);
        }

        let first_query = min(tile, queries / size(Size::TileQueries) + 1) * size(Size::TileQueries);
        let length =
            if variant.padded_queries { min(queries, read::<u32>(Role::KeyLengths, batch) as usize) } else { queries };
        let shift = (keys as i32 - length as i32) * size(Size::BottomRight) as i32;
        let (first_key, _) = visible(first_query as i32 + shift, keys);
        let (_, end_key) = visible(min(first_query + size(Size::TileQueries), queries) as i32 - 1 + shift, keys);
        let end_block = (end_key + comptime![config.block - 1]) / config.block;
        let share = (end_block - min(first_key / config.block, end_block) + splits - 1) / splits;
        let first_block = first_key / config.block + split * share;
        let sees_keys = first_block < end_block && first_query < length;
        Tile {
            batch,
            first_head,
            kv_head: first_head / size(Size::Group),
            first_query,
            query_start,
            queries,
            length,
            key_start,
            keys: select(sees_keys, keys, 0usize),
            shift,
            first_dim: item % slices * config.slice,
            split,
            first_block: select(sees_keys, first_block, 0usize),
            blocks: select(
                first_query < queries,
                select(sees_keys, min(share, end_block - first_block), 1usize),
                0usize,
            ),
        }
    }

    /// The tile as one of its [`folded_heads`] sees it.
    pub fn for_head(&self, index: usize, #[comptime] config: Flash) -> Tile {
        let (transposed, head) =
            (comptime![config.pass.is_transposed()], self.first_head * folded_heads(config) + index);
        Tile {
            batch: self.batch,
            first_head: head,
            kv_head: if transposed { head } else { self.kv_head },
            first_query: self.first_query,
            query_start: self.query_start,
            queries: self.queries,
            length: self.length,
            key_start: self.key_start,
            keys: self.keys,
            shift: self.shift,
            first_dim: self.first_dim,
            split: self.split,
            first_block: self.first_block,
            blocks: self.blocks,
        }
    }

    /// The first key of the `index`-th block from the end. Under a causal mask, all the transposed tiles start together there.
    pub fn block_from_end(&self, index: usize, #[comptime] config: Flash) -> usize {
        (self.first_block + self.blocks - 1 - index) * config.block
    }

    /// The query and the head of a row of the tile, and whether there is such a query.
    pub fn locate(&self, row: usize) -> (usize, usize, bool) {
        let within = row / size(Size::Pack);
        let live = within < size(Size::TileQueries) && self.first_query + within < self.queries;
        (select(live, self.first_query + within, self.first_query), self.first_head + row % size(Size::Pack), live)
    }

    /// The end of the keys that the rows up to `row` see.
    pub fn end_key(&self, row: usize) -> usize {
        let (_, end) = visible((self.first_query + row / size(Size::Pack)) as i32 + self.shift, self.keys);
        end
    }

    /// Where a query's row starts in the queries, the output or the log-sum-exp.
    pub fn query_row(&self, #[comptime] tensor: Tensor, query: usize, head: usize) -> usize {
        row_start(tensor, self.batch, self.query_start + query, head)
    }

    /// A query's number in the whole batch.
    pub fn token(&self, query: usize, #[comptime] config: Flash) -> usize {
        select(config.variant.packed_queries, self.query_start, self.batch * size(Size::Queries)) + query
    }

    /// Where row `row` of the tile's queries, or of the block at `first_key`, starts, and whether it exists.
    pub fn source_row(
        &self,
        #[comptime] tensor: Tensor,
        first_key: usize,
        row: usize,
        #[comptime] config: Flash,
    ) -> (usize, bool) {
        if comptime![tensor.is_resident()] {
            let (query, head, live) = self.locate(row);
            (self.query_row(tensor, query, head), live)
        } else {
            (self.key_row(tensor, first_key + row, config), first_key + row < self.keys)
        }
    }

    /// The index along the batch axis, which is the page if there are pages, and the token of a key.
    pub fn key_place(&self, key: usize, #[comptime] config: Flash) -> (usize, usize) {
        if comptime![config.variant.page_tokens().is_some()] {
            let page_tokens = comptime![config.variant.page_tokens().unwrap()];
            let width = size(Size::Keys) / page_tokens;
            let page = read::<u32>(Role::PageTable, self.batch * width + min(key / page_tokens, width - 1));
            (min(page, setting(comptime![Size::Pages.setting()]) - 1) as usize, key % page_tokens)
        } else {
            (select(comptime![config.variant.storage == Storage::Packed], 0usize, self.batch), self.key_start + key)
        }
    }

    /// Where a key's row starts in the keys or the values.
    pub fn key_row(&self, #[comptime] tensor: Tensor, key: usize, #[comptime] config: Flash) -> usize {
        let (batch, token) = self.key_place(key, config);
        row_start(tensor, batch, token, self.kv_head)
    }
}

/// The heads whose blocks a tile goes through. Keys get gradients from all the query heads of their group.
#[cube]
pub fn folded_heads(#[comptime] config: Flash) -> usize {
    if comptime![config.pass.is_transposed()] { size(Size::Fold) } else { 1usize.runtime() }
}

/// The row of the tile that is this lane's `index`-th.
#[cube]
pub fn lane_row(#[comptime] index: usize, #[comptime] config: Flash) -> usize {
    unit() / 32 * comptime![config.subtiles * SUBTILE_ROWS] + unit() % 32 / 4 + comptime![8 * index]
}

/// The first of this lane's two columns in every eight.
#[cube]
pub fn lane_column() -> usize {
    unit() % 4 * 2
}
