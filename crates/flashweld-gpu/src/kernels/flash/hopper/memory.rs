//! The cube's shared memory: a pipe of stages for each of Q, K and V, and the tile that goes with Q.
//! A stage is a run of [boxes](BOX_COLUMNS).

use cubecl::prelude::*;

use super::{
    super::{Flash, sizes::Tensor, tile::Tile},
    exchange::{CONTROL_BYTES, Exchange},
};
use crate::kernels::{
    U4,
    collective::unit,
    pipe::{BARRIER_PAIR_BYTES, Pipe, PipeShape},
    ptx::{
        self,
        warpgroup::{BOX_COLUMNS, ROW_BYTES, SWIZZLE_BYTES},
    },
};

const TILE_WORDS: usize = 16;

impl Flash {
    /// Three consumers have no registers for Q, so the next tile's needs a stage of its own to arrive in time.
    fn query_stages(&self) -> usize {
        if self.consumers() > 2 { 2 } else { 1 }
    }

    /// Where a resident tensor starts in the queries' stage.
    pub fn resident_offset(&self, tensor: Tensor) -> usize {
        let boxes = if tensor == Tensor::Partner { self.width(Tensor::Queries).div_ceil(BOX_COLUMNS) } else { 0 };
        boxes * self.tile_rows() * ROW_BYTES
    }

    /// The bytes of the columns' terms that go with each stage of a tensor. They go with the one that is held until they are used.
    pub fn term_bytes(&self, tensor: Tensor) -> usize {
        let carrier = if self.variant.integer.is_some() { Tensor::Keys } else { Tensor::Values };
        if tensor == carrier { self.column_terms().len() * self.block * size_of::<f32>() } else { 0 }
    }

    fn all_term_bytes(&self, stages: usize) -> usize {
        stages * (self.term_bytes(Tensor::Keys) + self.term_bytes(Tensor::Values))
    }
}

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
        let boxes = |tensor| config.width(tensor).div_ceil(BOX_COLUMNS);
        let both = boxes(Tensor::Queries) + boxes(Tensor::Partner);
        let queries =
            Self { rows: config.tile_rows(), boxes: both, stages: config.query_stages(), offset: 0, first_pair: 0 };
        let keys = Self {
            rows: config.block,
            boxes: boxes(Tensor::Keys),
            stages,
            offset: queries.end(),
            first_pair: queries.stages,
        };
        let values =
            Self { boxes: boxes(Tensor::Values), offset: keys.end(), first_pair: queries.stages + stages, ..keys };
        [queries, keys, values][tensor as usize]
    }

    pub fn stage_bytes(&self) -> usize {
        self.rows * self.boxes * ROW_BYTES
    }

    fn end(&self) -> usize {
        self.offset + self.stages * self.stage_bytes()
    }
}

pub fn shared_bytes(config: &Flash, stages: usize) -> usize {
    Layout::of(Tensor::Values, config, stages).end()
        + config.exchange_bytes()
        + config.all_term_bytes(stages)
        + SWIZZLE_BYTES
}

#[derive(CubeType)]
pub struct Memory {
    stages: u32,
    barriers: u32,
    exchange: u32,
    control: u32,
    pub terms: u32,
    tile: Shared<[u32]>,
}

#[cube]
impl Memory {
    /// The whole cube calls this.
    pub fn new(#[comptime] config: Flash, #[comptime] stages: usize) -> Memory {
        let (pipes, pairs) =
            comptime![(Layout::of(Tensor::Values, &config, stages).end(), config.query_stages() + 2 * stages)];
        let bytes = comptime![pipes + config.exchange_bytes()];
        let start = ptx::shared_address::<U4>(&Shared::<[U4]>::new_aligned_slice(
            comptime![(bytes + config.all_term_bytes(stages)) / 16],
            SWIZZLE_BYTES,
        ));
        let barriers =
            ptx::shared_address::<u64>(&Shared::<[u64]>::new_slice(comptime![2 * pairs + CONTROL_BYTES / 8]));
        let memory = Memory {
            stages: start,
            barriers,
            exchange: start + comptime![pipes as u32],
            control: barriers + comptime![(pairs * BARRIER_PAIR_BYTES) as u32],
            terms: start + comptime![bytes as u32],
            tile: Shared::<[u32]>::new_aligned_slice(comptime![TILE_WORDS * config.query_stages()], 16usize),
        };
        if unit() == 0 {
            memory.pipe(Tensor::Queries, config, stages).open();
            memory.pipe(Tensor::Keys, config, stages).open();
            memory.pipe(Tensor::Values, config, stages).open();
            #[unroll]
            for group in 0..comptime![if config.is_one_pass() { config.consumers() as u32 } else { 0 }] {
                memory.exchange(group.runtime(), config).open();
            }
        }
        sync_cube();
        memory
    }

    pub fn pipe(&self, #[comptime] tensor: Tensor, #[comptime] config: Flash, #[comptime] stages: usize) -> Pipe {
        let layout = comptime![Layout::of(tensor, &config, stages)];
        let shape = comptime![PipeShape {
            stages: layout.stages,
            stage_bytes: layout.stage_bytes(),
            copies: 1,
            reading_warps: config.warps,
            // Every unit reads Q, the tile and the terms itself.
            lanes_read: tensor == Tensor::Queries || config.term_bytes(tensor) > 0,
            paired: false,
            target: config.target,
        }];
        let barriers = self.barriers + comptime![(layout.first_pair * BARRIER_PAIR_BYTES) as u32];
        Pipe::new(self.stages + comptime![layout.offset as u32], barriers, shape)
    }

    pub fn exchange(&self, group: u32, #[comptime] config: Flash) -> Exchange {
        Exchange::new(self.exchange, self.control, group, config)
    }

    /// Leaves a tile for the consumers. One unit calls this, while Q's stage is empty.
    pub fn send(&self, queries: &Pipe, tile: &Tile) {
        let (mut words, at) = (self.tile.clone(), queries.index() as usize * TILE_WORDS);
        words[at] = tile.batch as u32;
        words[at + 1] = tile.first_head as u32;
        words[at + 2] = tile.first_query as u32;
        words[at + 3] = tile.query_start as u32;
        words[at + 4] = tile.queries as u32;
        words[at + 5] = tile.keys as u32;
        words[at + 6] = u32::reinterpret(tile.shift);
        words[at + 7] = tile.first_dim as u32;
        words[at + 8] = tile.split as u32;
        words[at + 9] = tile.first_block as u32;
        words[at + 10] = tile.blocks as u32;
        words[at + 11] = tile.length as u32;
        words[at + 12] = tile.kv_head as u32;
        words[at + 13] = tile.key_start as u32;
    }

    /// Leaves a tile of no blocks, which ends the consumers.
    pub fn send_end(&self, queries: &Pipe) {
        let (mut words, at) = (self.tile.clone(), queries.index() as usize * TILE_WORDS);
        words[at + 10] = 0;
    }

    /// The tile of the Q that has arrived. What steers the loop is taken from
    /// one lane, so that the compiler keeps the loop's state in uniform registers.
    pub fn receive(&self, queries: &Pipe) -> Tile {
        let at = queries.index() as usize * TILE_WORDS;
        Tile {
            batch: self.tile[at] as usize,
            first_head: self.tile[at + 1] as usize,
            kv_head: self.tile[at + 12] as usize,
            first_query: self.tile[at + 2] as usize,
            query_start: self.tile[at + 3] as usize,
            queries: self.tile[at + 4] as usize,
            length: self.tile[at + 11] as usize,
            key_start: self.tile[at + 13] as usize,
            keys: plane_broadcast(self.tile[at + 5], 0u32) as usize,
            shift: i32::reinterpret(self.tile[at + 6]),
            first_dim: self.tile[at + 7] as usize,
            split: self.tile[at + 8] as usize,
            first_block: plane_broadcast(self.tile[at + 9], 0u32) as usize,
            blocks: plane_broadcast(self.tile[at + 10], 0u32) as usize,
        }
    }
}
