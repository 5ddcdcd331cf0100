//! The producer warp: takes the next item, and copies its Q, K and V as the consumers make room.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    super::{
        Flash,
        sizes::{Size, Tensor, size},
        tile::Tile,
    },
    NAME,
    memory::{Layout, Memory},
};
use crate::kernels::{
    collective::{cube_index, unit, vector4},
    operands::{Setting, operand, setting},
    pipe::Pipe,
    ptx::{
        self,
        warpgroup::{BOX_COLUMNS, ROW_BYTES},
    },
};

impl Flash {
    /// The keys of one copy, which never crosses a page.
    pub fn piece(&self) -> usize {
        let divides_both =
            |rows: &usize| self.block % rows == 0 && self.variant.page_tokens().is_none_or(|page| page % rows == 0);
        (1..=self.block).rev().find(divides_both).unwrap_or(1)
    }
}

#[cube]
pub fn produce(memory: &Memory, #[comptime] config: Flash, #[comptime] stages: usize) {
    let mut queries = memory.pipe(Tensor::Queries, config, stages);
    let mut keys = memory.pipe(Tensor::Keys, config, stages);
    let mut values = memory.pipe(Tensor::Values, config, stages);
    let mut item = cube_index(config.target);
    while item < size(Size::Items) {
        let tile = Tile::new(item, config);
        if tile.blocks > 0 {
            let first = tile.first_block * config.block;
            load_block(&mut keys, &tile, first, Tensor::Keys, config, stages);
            load_queries(&mut queries, memory, &tile, config, stages);
            for key in range_stepped(first, first + tile.blocks * config.block, config.block) {
                // The pipelined consumers need the next keys before these values.
                let ahead = comptime![config.pipelined as usize * config.block];
                if key + ahead > first && key + ahead < first + tile.blocks * config.block {
                    load_block(&mut keys, &tile, key + ahead, Tensor::Keys, config, stages);
                }
                load_block(&mut values, &tile, key, Tensor::Values, config, stages);
            }
        }
        // Every item is followed by one count, so the last one leaves the counter at zero.
        let mut taken = 0u32;
        if unit() % 32 == 0 {
            taken = ptx::count(&operand::<u32>(Role::Counters), 0usize, size(Size::Items) as u32 - 1);
        }
        item = (setting(Setting::Cubes) + plane_broadcast(taken, 0u32)) as usize;
    }
    queries.await_empty();
    if unit() % 32 == 0 {
        memory.send_end();
        ptx::barrier_arrive(queries.full());
    }
}

#[cube]
fn load_queries(pipe: &mut Pipe, memory: &Memory, tile: &Tile, #[comptime] config: Flash, #[comptime] stages: usize) {
    let layout = comptime![Layout::of(Tensor::Queries, &config, stages)];
    pipe.await_empty();
    if unit() % 32 == 0 {
        memory.send(tile);
        let rows = size(Size::Pack) * size(Size::TileQueries);
        ptx::barrier_expect(pipe.full(), (rows * comptime![layout.boxes * ROW_BYTES]) as u32);
        let batch = select(config.variant.packed_queries, 0usize, tile.batch);
        copy_boxes(
            pipe.address(),
            pipe.full(),
            0usize,
            tile.first_head,
            tile.query_start + tile.first_query,
            batch,
            Tensor::Queries,
            layout,
        );
    }
    pipe.next();
}

/// Copies a block of keys or values, with a lane for each piece.
#[cube]
fn load_block(
    pipe: &mut Pipe,
    tile: &Tile,
    key: usize,
    #[comptime] tensor: Tensor,
    #[comptime] config: Flash,
    #[comptime] stages: usize,
) {
    let layout = comptime![Layout::of(tensor, &config, stages)];
    let row = unit() % 32 * comptime![config.piece()];
    let (batch, token) = tile.key_place(key + row, config);
    pipe.await_empty();
    if row == 0 {
        ptx::barrier_expect(pipe.full(), comptime![layout.stage_bytes() as u32]);
    }
    sync_plane();
    if row < config.block {
        let first_dim = select(comptime![tensor == Tensor::Values], tile.first_dim, 0usize);
        copy_boxes(
            pipe.address() + (row * ROW_BYTES) as u32,
            pipe.full(),
            first_dim,
            tile.kv_head,
            token,
            batch,
            tensor,
            layout,
        );
    }
    pipe.next();
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn copy_boxes(
    to: u32,
    barrier: u32,
    first_dim: usize,
    head: usize,
    token: usize,
    batch: usize,
    #[comptime] tensor: Tensor,
    #[comptime] layout: Layout,
) {
    let map = ptx::tensor_map(NAME, comptime![tensor as usize]);
    #[unroll]
    for index in 0..layout.boxes {
        let corner = vector4::<u32>(
            (first_dim + comptime![index * BOX_COLUMNS]) as u32,
            head as u32,
            token as u32,
            batch as u32,
        );
        ptx::copy_box(to + comptime![(index * layout.rows * ROW_BYTES) as u32], map, corner, barrier);
    }
}
