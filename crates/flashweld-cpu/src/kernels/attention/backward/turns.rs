//! The order in which the tiles of a KV head add to the gradients of a block of keys and values.
//!
//! Those that see a block are consecutive items. The first leaves its share in the workspace, each later one waits for
//! the one before it and adds its own, and the last takes the total. Items start in order, so the one that is waited for
//! is always under way.

use std::{
    ops::Range,
    slice,
    sync::atomic::{
        AtomicU32,
        Ordering::{Acquire, Release},
    },
};

use flashweld_core::attention::Attention;

use super::super::{
    super::operands::Target,
    Vector,
    format::Stored,
    schedule::{Blocking, Tile, Tiles},
};
use crate::{
    pool::wait_for,
    simd::{LANES, Simd},
};

pub(super) struct Turns<'a> {
    /// For each key of each KV head, its gradient and its value's so far.
    sums: Target<'a, Vector>,
    /// For each item, the key up to which it has added its share.
    progress: &'a [AtomicU32],
}

/// One item's place in the order.
pub(super) struct Turn<'a> {
    turns: &'a Turns<'a>,
    item: usize,
    /// What the items before and after it see, if they have its KV head.
    neighbours: [Range<usize>; 2],
}

/// The vectors of [`Turns::sums`], and the most items. If no head has two tiles, neither is needed.
fn sizes(descriptor: &Attention, blocking: Blocking) -> [usize; 2] {
    let ([queries, keys, values, ..], group) = (descriptor.extents(), descriptor.group());
    if queries.tokens * group <= blocking.tile_rows {
        return [0, 0];
    }
    [
        keys.batch * keys.tokens * keys.heads * (keys.dim.div_ceil(LANES) + values.dim.div_ceil(LANES)),
        (descriptor.total_queries() * group / blocking.tile_rows + descriptor.batch) * keys.heads,
    ]
}

impl<'a> Turns<'a> {
    /// The vectors of workspace that they need.
    pub fn memory_len(descriptor: &Attention, blocking: Blocking) -> usize {
        let [sums, items] = sizes(descriptor, blocking);
        sums + items.div_ceil(LANES)
    }

    /// # Safety
    /// Nothing else uses the first [`Turns::memory_len`] vectors of `memory`.
    pub unsafe fn new(descriptor: &Attention, blocking: Blocking, memory: Target<'a, Vector>) -> Self {
        let [sums, items] = sizes(descriptor, blocking);
        // SAFETY: the caller gives this memory up, and a lane has the size and the alignment of an `AtomicU32`.
        let progress = unsafe {
            let lanes = memory.part_mut(sums, items.div_ceil(LANES)).as_flattened_mut();
            lanes.fill(0.0);
            slice::from_raw_parts(lanes.as_mut_ptr().cast(), items)
        };
        Self { sums: memory, progress }
    }

    pub fn of<T: Stored>(&self, tiles: &Tiles<'_, T>, item: usize) -> Turn<'_> {
        let head = |tile: &Tile| (tile.sequence.index, tile.kv_heads.start);
        let own = head(&tiles.get(item));
        let neighbours = [item.checked_sub(1), Some(item + 1).filter(|&next| next < tiles.len())].map(|neighbour| {
            neighbour.map(|item| tiles.get(item)).filter(|tile| head(tile) == own).map_or(0..0, |tile| tile.seen())
        });
        Turn { turns: self, item, neighbours }
    }
}

impl Turn<'_> {
    /// Whether the item is the first to see a block, and whether it is the last.
    #[inline(always)]
    pub fn ends(&self, block: &Range<usize>) -> [bool; 2] {
        self.neighbours.each_ref().map(|seen| seen.start.max(block.start) >= seen.end.min(block.end))
    }

    /// Passes on the item's `share` of a block, whose first key has this number among those of all the KV heads. For the
    /// last item it returns true, and `share` is then the total.
    ///
    /// # Safety
    /// Every item calls this for each block that it sees, in ascending order, and no two blocks have the same numbers.
    #[inline(always)]
    pub unsafe fn pass<S: Simd>(
        &self,
        simd: S,
        block: &Range<usize>,
        number: usize,
        share: [&mut [Vector]; 2],
    ) -> bool {
        let Turns { sums, progress } = self.turns;
        let [is_first, is_last] = self.ends(block);
        if is_first && is_last {
            return true;
        }
        if !is_first {
            wait_for(|| progress[self.item - 1].load(Acquire) as usize >= block.end);
        }
        let len = share[0].len() + share[1].len();
        // SAFETY: the item before is done with this block, and the one after waits for the store below.
        let (keys, values) = unsafe { sums.part_mut(number * (len / block.len()), len) }.split_at_mut(share[0].len());
        for (sums, share) in [keys, values].into_iter().zip(share) {
            if is_first {
                sums.copy_from_slice(share);
                continue;
            }
            let (total, other) = if is_last { (share, sums) } else { (sums, share) };
            for (total, other) in total.iter_mut().zip(other) {
                *total = simd.lanes(simd.add(simd.load(total), simd.load(other)));
            }
        }
        progress[self.item].store(block.end as u32, Release);
        is_last
    }
}
