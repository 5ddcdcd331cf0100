//! The producer warp: takes the next item, and copies its Q, K and V as the consumers make room.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    super::{
        Flash, Pass,
        sizes::{Size, Tensor, size},
        terms::column_term,
        tile::{Tile, folded_heads},
    },
    NAME, TENSOR_MAPS,
    memory::{Layout, Memory},
};
use crate::kernels::{
    U4,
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
    // In one pass a tile waits for earlier ones, which must not belong to a cube that has not been placed.
    let assigned = if comptime![config.is_one_pass()] { 0u32.runtime() } else { setting(Setting::Cubes) };
    let mut item = if comptime![config.is_one_pass()] { take_item(assigned) } else { cube_index(config.target) };
    while item < size(Size::Items) {
        let tile = Tile::new(item, config);
        if comptime![config.is_one_pass()] {
            for index in 0..tile.blocks {
                for head in 0..folded_heads(config) {
                    let (seen, key) = (tile.for_head(head, config), tile.block_from_end(index, config));
                    load_block(&mut keys, memory, &seen, key, Tensor::Keys, config, stages);
                    load_block(&mut values, memory, &seen, key, Tensor::Values, config, stages);
                    if index + head == 0 {
                        load_queries(&mut queries, memory, &tile, config, stages);
                    }
                }
            }
        } else if tile.blocks > 0 {
            let (first, end) = (tile.first_block * config.block, (tile.first_block + tile.blocks) * config.block);
            // The pipelined forward pass needs the next keys before these values.
            let ahead = comptime![usize::from(config.pipelined && config.pass == Pass::Forward) * config.block];
            for head in 0..folded_heads(config) {
                let seen = tile.for_head(head, config);
                load_block(&mut keys, memory, &seen, first, Tensor::Keys, config, stages);
                if head == 0 {
                    load_queries(&mut queries, memory, &tile, config, stages);
                }
                for key in range_stepped(first, end, config.block) {
                    if key + ahead > first && key + ahead < end {
                        load_block(&mut keys, memory, &seen, key + ahead, Tensor::Keys, config, stages);
                    }
                    load_block(&mut values, memory, &seen, key, Tensor::Values, config, stages);
                }
            }
        }
        item = take_item(assigned);
    }
    queries.await_empty();
    if unit() % 32 == 0 {
        memory.send_end(&queries);
        ptx::barrier_arrive(queries.full());
    }
}

/// The next item after the `assigned` ones. Each cube takes one that does not exist, and the last leaves the counter at zero.
#[cube]
fn take_item(assigned: u32) -> usize {
    let counts = size(Size::Items) as u32 + setting(Setting::Cubes) - assigned;
    let mut taken = 0u32;
    if unit() % 32 == 0 {
        taken = ptx::count(&operand::<u32>(Role::Counters), 0usize, counts - 1);
    }
    (assigned + plane_broadcast(taken, 0u32)) as usize
}

#[cube]
fn load_queries(pipe: &mut Pipe, memory: &Memory, tile: &Tile, #[comptime] config: Flash, #[comptime] stages: usize) {
    let layout = comptime![Layout::of(Tensor::Queries, &config, stages)];
    pipe.await_empty();
    if unit() % 32 == 0 {
        memory.send(&*pipe, tile);
        let rows = size(Size::Pack) * size(Size::TileQueries);
        ptx::barrier_expect(pipe.full(), (rows * comptime![layout.boxes * ROW_BYTES]) as u32);
        let batch = select(config.variant.packed_queries, 0usize, tile.batch);
        #[unroll]
        for index in 0..comptime![1 + config.pass.has_partner() as usize] {
            let tensor = comptime![[Tensor::Queries, Tensor::Partner][index]];
            let corner = corner(0usize, tile.first_head, tile.query_start + tile.first_query, batch);
            copy_boxes(
                pipe.address() + comptime![config.resident_offset(tensor) as u32],
                pipe.full(),
                corner,
                tensor,
                config,
            );
        }
    }
    pipe.next();
}

/// Copies a block of keys or values, with a lane for each piece.
#[cube]
fn load_block(
    pipe: &mut Pipe,
    memory: &Memory,
    tile: &Tile,
    key: usize,
    #[comptime] tensor: Tensor,
    #[comptime] config: Flash,
    #[comptime] stages: usize,
) {
    let (term_bytes, rounds) = comptime![(config.term_bytes(tensor), config.block.div_ceil(32))];
    let count = comptime![if term_bytes > 0 { config.column_terms().len() * rounds } else { 0 }];
    let row = unit() % 32 * comptime![config.piece()];
    let (batch, token) = tile.key_place(key + row, config);
    let mut terms = Array::<f32>::new(comptime![count.max(1)]);
    #[unroll]
    for index in 0..count {
        let term = comptime![config.column_terms()[index / rounds]];
        terms[index] = column_term(tile, key + comptime![index % rounds * 32] + unit() % 32, term, config);
    }
    pipe.await_empty();
    if comptime![count > 0] {
        #[unroll]
        for index in 0..count {
            let column = comptime![index % rounds * 32] + unit() % 32;
            if column < config.block {
                let offset = 4 * (comptime![index / rounds * config.block] + column) as u32;
                ptx::store_shared::<f32>(
                    memory.terms + pipe.index() * comptime![term_bytes as u32] + offset,
                    terms[index],
                    "f32",
                );
            }
        }
        sync_plane();
    }
    if row == 0 {
        ptx::barrier_expect(pipe.full(), comptime![Layout::of(tensor, &config, stages).stage_bytes() as u32]);
    }
    sync_plane();
    if row < config.block {
        let corner =
            corner(select(comptime![config.is_sliced(tensor)], tile.first_dim, 0usize), tile.kv_head, token, batch);
        copy_boxes(pipe.address() + (row * ROW_BYTES) as u32, pipe.full(), corner, tensor, config);
    }
    pipe.next();
}

#[cube]
fn corner(dim: usize, head: usize, token: usize, batch: usize) -> U4 {
    vector4::<u32>(dim as u32, head as u32, token as u32, batch as u32)
}

#[cube]
fn copy_boxes(to: u32, barrier: u32, corner: U4, #[comptime] tensor: Tensor, #[comptime] config: Flash) {
    let map = ptx::tensor_map(NAME, comptime![(tensor as usize).min(TENSOR_MAPS - 1)]);
    let rows = comptime![if tensor.is_resident() { config.tile_rows() } else { config.block }];
    #[unroll]
    for index in 0..comptime![config.width(tensor).div_ceil(BOX_COLUMNS)] {
        let across = vector4::<u32>(comptime![(index * BOX_COLUMNS) as u32], 0u32, 0u32, 0u32);
        ptx::copy_box(to + comptime![(index * rows * ROW_BYTES) as u32], map, corner + across, barrier);
    }
}
