//! The cube's shared memory: a pipe of stages for each of Q, K and V, and the tile that goes with Q.
//!
//! A stage is a run of *boxes*: all its rows by 64 columns, with the 128-byte swizzle that both the copies and `wgmma` use.

use cubecl::prelude::*;

use super::super::{Flash, sizes::Tensor, tile::Tile};
use crate::kernels::{
    U4,
    collective::{filled, unit},
    ptx,
};

/// The columns of a box, and their bytes.
pub const BOX_COLUMNS: usize = 64;
pub const ROW_BYTES: usize = 128;
/// The swizzle repeats every eight rows, and boxes must start where it does.
const ALIGNMENT: usize = 8 * ROW_BYTES;
const TILE_WORDS: usize = 16;
/// A stage has a barrier for being full, then one for being empty.
const BARRIER_PAIR_BYTES: usize = 16;
/// Every unit reads Q and the tile itself, and so arrives itself. `wgmma` reads the other stages for a whole warp.
const QUERY_PAIR: usize = 0;

/// Where a pipe is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Layout {
    pub rows: usize,
    pub boxes: usize,
    stages: usize,
    offset: usize,
    first_pair: usize,
}

impl Layout {
    pub fn of(tensor: Tensor, config: &Flash, stages: usize) -> Self {
        let boxes = config.variant.qk_dim.div_ceil(BOX_COLUMNS);
        let queries = Self { rows: config.tile_rows(), boxes, stages: 1, offset: 0, first_pair: QUERY_PAIR };
        let keys = Self { rows: config.block, boxes, stages, offset: queries.end(), first_pair: 1 };
        let boxes = config.slice.div_ceil(BOX_COLUMNS);
        [queries, keys, Self { boxes, offset: keys.end(), first_pair: 1 + stages, ..keys }][tensor as usize]
    }

    pub fn stage_bytes(&self) -> usize {
        self.rows * self.boxes * ROW_BYTES
    }

    fn end(&self) -> usize {
        self.offset + self.stages * self.stage_bytes()
    }
}

pub fn shared_bytes(config: &Flash, stages: usize) -> usize {
    Layout::of(Tensor::Values, config, stages).end() + ALIGNMENT
}

#[derive(CubeType)]
pub struct Memory {
    stages: u32,
    barriers: u32,
    tile: Shared<[u32]>,
}

#[cube]
impl Memory {
    /// The whole cube calls this.
    pub fn new(#[comptime] config: Flash, #[comptime] stages: usize) -> Memory {
        let (bytes, pairs) = comptime![(Layout::of(Tensor::Values, &config, stages).end(), 1 + 2 * stages)];
        let start = ptx::shared_address::<U4>(&Shared::<[U4]>::new_aligned_slice(comptime![bytes / 16], ALIGNMENT));
        let barriers = ptx::shared_address::<u64>(&Shared::<[u64]>::new_slice(comptime![2 * pairs]));
        if unit() == 0 {
            #[unroll]
            for pair in 0..pairs {
                ptx::barrier_init(barriers + comptime![(pair * BARRIER_PAIR_BYTES) as u32], 1u32);
                ptx::barrier_init(
                    barriers + comptime![(pair * BARRIER_PAIR_BYTES + 8) as u32],
                    comptime![config.warps as u32 * if pair == QUERY_PAIR { 32 } else { 1 }],
                );
            }
            ptx::publish_shared();
        }
        sync_cube();
        Memory { stages: start, barriers, tile: Shared::<[u32]>::new_aligned_slice(TILE_WORDS, 16usize) }
    }

    /// Leaves a tile for the consumers. One unit calls this, while Q's stage is empty.
    pub fn send(&self, tile: &Tile) {
        let mut words = self.tile.clone();
        words[0] = tile.batch as u32;
        words[1] = tile.first_head as u32;
        words[2] = tile.first_query as u32;
        words[3] = tile.query_start as u32;
        words[4] = tile.queries as u32;
        words[5] = tile.keys as u32;
        words[6] = u32::reinterpret(tile.shift);
        words[7] = tile.first_dim as u32;
        words[8] = tile.split as u32;
        words[9] = tile.first_block as u32;
        words[10] = tile.blocks as u32;
    }

    /// Leaves a tile of no blocks, which ends the consumers.
    pub fn send_end(&self) {
        let mut words = self.tile.clone();
        words[10] = 0;
    }

    /// The tile of the Q that has arrived, without what only the producer needs. What steers the loop is taken from
    /// one lane, so that the compiler keeps the loop's state in uniform registers.
    pub fn receive(&self) -> Tile {
        Tile {
            batch: self.tile[0] as usize,
            first_head: self.tile[1] as usize,
            kv_head: 0usize,
            first_query: self.tile[2] as usize,
            query_start: self.tile[3] as usize,
            queries: self.tile[4] as usize,
            key_start: 0usize,
            keys: plane_broadcast(self.tile[5], 0u32) as usize,
            shift: i32::reinterpret(self.tile[6]),
            first_dim: self.tile[7] as usize,
            split: self.tile[8] as usize,
            first_block: plane_broadcast(self.tile[9], 0u32) as usize,
            blocks: plane_broadcast(self.tile[10], 0u32) as usize,
        }
    }
}

/// One side's place in a pipe.
#[derive(CubeType)]
pub struct Pipe {
    start: u32,
    barriers: u32,
    /// The stages that it has been through, modulo two rounds.
    count: Array<u32>,
    #[cube(comptime)]
    layout: Layout,
}

#[cube]
impl Pipe {
    pub fn new(
        memory: &Memory,
        #[comptime] tensor: Tensor,
        #[comptime] config: Flash,
        #[comptime] stages: usize,
    ) -> Pipe {
        let layout = comptime![Layout::of(tensor, &config, stages)];
        Pipe {
            start: memory.stages + comptime![layout.offset as u32],
            barriers: memory.barriers + comptime![(layout.first_pair * BARRIER_PAIR_BYTES) as u32],
            count: filled::<u32>(0u32, 1usize),
            layout,
        }
    }

    fn stage(&self, count: u32) -> u32 {
        count - self.parity(count) * comptime![self.layout.stages as u32]
    }

    fn parity(&self, count: u32) -> u32 {
        u32::cast_from(count >= comptime![self.layout.stages as u32])
    }

    fn following(&self) -> u32 {
        select(self.count[0] == comptime![2 * self.layout.stages as u32 - 1], 0u32, self.count[0] + 1)
    }

    fn barrier(&self, count: u32) -> u32 {
        self.barriers + self.stage(count) * BARRIER_PAIR_BYTES as u32
    }

    pub fn address(&self) -> u32 {
        self.start + self.stage(self.count[0]) * comptime![self.layout.stage_bytes() as u32]
    }

    /// The barrier that the stage's copies complete.
    pub fn full(&self) -> u32 {
        self.barrier(self.count[0])
    }

    pub fn await_full(&self) {
        ptx::barrier_wait(self.full(), self.parity(self.count[0]));
    }

    /// Waits for the stage after this one.
    pub fn await_following(&self) {
        ptx::barrier_wait(self.barrier(self.following()), self.parity(self.following()));
    }

    pub fn await_empty(&self) {
        ptx::barrier_wait(self.full() + 8, self.parity(self.count[0]) ^ 1);
    }

    /// Says that this warp has read the stage, and moves on.
    pub fn release(&mut self) {
        if comptime![self.layout.first_pair == QUERY_PAIR] {
            ptx::barrier_arrive(self.full() + 8);
        } else {
            ptx::barrier_arrive_once(self.full() + 8);
        }
        self.next();
    }

    pub fn next(&mut self) {
        self.count[0] = self.following();
    }
}
