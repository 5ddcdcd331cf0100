//! Up to three matrices times up to four tokens, with everything before and after fused in.
//!
//! The tiles of all the matrices form one sequence of *slots*, of which each cube takes an even share. The cube's
//! *teams* of 32 units split the columns: team `t` takes chunks `t`, `t + teams`, … of each tile, and each of its units
//! one group of four rows. A plane sums its units' results by shuffles, and leaves them in shared memory. After a
//! *round* of tiles, a unit for each pair of outputs adds them in a fixed order and runs the epilogue.

mod config;
mod dot;
mod ring;
mod staging;

use cubecl::prelude::*;
use flashweld_core::{layout::TILE_ROWS, operand::Role};

pub use self::config::{Project, Staging, TEAM, TILE_PAIRS};
use self::{
    dot::accumulate,
    ring::{open_ring, produce, ring_memory},
    staging::{Activations, prefetch_norm},
};
use super::{
    Program, U4,
    collective::{Reduce, across_lanes, cube_index, filled, unit},
    epilogue::Pair,
    operands::operand,
    pipe::Pipe,
    ptx,
    weights::{QUAD_ROWS, TILE_QUADS, chunk_start},
};

impl Program for Project {
    fn name(&self) -> &'static str {
        match (self.ending.gate(), self.ending.qkv()) {
            (Some(_), _) => "gate_up",
            (_, Some(_)) => "qkv",
            _ => "matmul",
        }
    }

    fn units(&self) -> usize {
        self.unit_count() + if self.stages > 0 { TEAM } else { 0 }
    }

    fn resident_cubes(&self) -> usize {
        // Two fit on a multiprocessor. Small ones also leave the registers that attention needs beside them.
        if self.stages > 0 && self.teams <= 8 && self.tokens <= 2 { 3 } else { 2 }
    }

    fn reserved_bytes(&self) -> usize {
        if self.stages > 0 { self.target.slot_bytes().start } else { 0 }
    }

    fn expand(&self, scope: &Scope) {
        project::expand(scope, *self);
    }
}

/// The matrix and the tile of a slot. Gate and up tiles alternate; other matrices follow each other.
#[cube]
fn locate(slot: usize, #[comptime] config: Project) -> (usize, usize) {
    let mut matrix = 0usize;
    let mut tile = slot;
    if comptime![config.bundle() == 2] {
        matrix = slot % 2;
        tile = slot / 2;
    } else {
        #[unroll]
        for index in 1..comptime![config.count()] {
            if slot >= comptime![config.tiles_before(index)] {
                matrix = index.runtime();
                tile = slot - comptime![config.tiles_before(index)];
            }
        }
    }
    (matrix, tile)
}

/// The first slot of a cube.
#[cube]
fn first_slot(cube: usize, #[comptime] config: Project) -> usize {
    let (each, extra) = comptime![(config.bundles() / config.cubes, config.bundles() % config.cubes)];
    (cube * each + min(cube, extra)) * comptime![config.bundle()]
}

#[cube]
fn project(#[comptime] config: Project) {
    let index = cube_index(config.target);
    let cube = index % config.cubes;
    let first_token = index / config.cubes * config.tokens;
    let start = first_slot(cube, config);
    let end = first_slot(cube + 1, config);
    let team = unit() / TEAM;

    ptx::launch_next(config.target);
    prefetch_norm(cube, config);
    let stages = ring_memory(config);
    let mut ring = open_ring(&stages, config);
    if comptime![config.stages > 0] {
        if team == config.teams {
            if unit() % TEAM == 0 {
                produce(&mut ring, start, end, config);
            }
            terminate!();
        }
    }
    ptx::await_previous(config.target);

    let mut partials = Shared::<[f32]>::new_slice(comptime![config.round * config.tokens * config.partial_stride()]);
    if comptime![config.cube_tiles() <= config.round] {
        // Short kernels are on the critical path, so the epilogue's reads overlap the staging.
        let pair = begin_pair(start, end, first_token, config);
        let activations = Activations::stage(first_token, config);
        run_round(&pair, &activations, &mut ring, &stages, &mut partials, team, start, end, config);
    } else {
        let activations = Activations::stage(first_token, config);
        for first in range_stepped(start, end, config.round) {
            let last = min(first + config.round, end);
            let pair = begin_pair(first, last, first_token, config);
            run_round(&pair, &activations, &mut ring, &stages, &mut partials, team, first, last, config);
        }
    }
}

/// The slot within the round, the token within the pass and the row within the tile of this unit's pair.
#[cube]
fn own_pair(#[comptime] config: Project) -> (usize, usize, usize) {
    let pairs = comptime![TILE_PAIRS * config.bundle()];
    let slot = unit() / comptime![pairs * config.tokens] * comptime![config.bundle()];
    (slot, unit() / pairs % config.tokens, unit() % pairs * comptime![TILE_ROWS / pairs])
}

#[cube]
fn begin_pair(first: usize, end: usize, first_token: usize, #[comptime] config: Project) -> Pair {
    let (slot, token, row) = own_pair(config);
    let (matrix, tile) = locate(first + slot, config);
    Pair::begin(first + slot < end, first_token + token, matrix, tile * TILE_ROWS + row, config.ending)
}

/// Multiplies slots `first..end`, and finishes their pairs.
#[cube]
#[allow(clippy::too_many_arguments)]
fn run_round(
    pair: &Pair,
    activations: &Activations,
    ring: &mut Pipe,
    stages: &[U4],
    partials: &mut [f32],
    team: usize,
    first: usize,
    end: usize,
    #[comptime] config: Project,
) {
    let stride = comptime![config.partial_stride()];
    let page = pair.find_page();
    sync_teams(config);
    for slot in first..end {
        let sums = multiply_tile(slot, team, activations, ring, stages, config);
        #[unroll]
        for token in 0..config.tokens {
            leave_partials(&sums, partials, ((slot - first) * config.tokens + token) * stride, token, config);
        }
    }
    sync_teams(config);
    let (slot, token, row) = own_pair(config);
    if first + slot < end {
        let at = (slot * config.tokens + token) * stride + row;
        let to_second = comptime![if config.bundle() == 2 { config.tokens * stride } else { 1 }];
        let mut first_sum = 0.0f32;
        let mut second_sum = 0.0f32;
        #[unroll]
        for part in 0..comptime![config.parts()] {
            first_sum += partials[at + comptime![part * TILE_ROWS]];
            second_sum += partials[at + comptime![part * TILE_ROWS + to_second]];
        }
        let factor = activations.factor(token);
        pair.finish(first_sum * factor, second_sum * factor, page);
    }
}

/// `sync_cube` without the producer.
#[cube]
fn sync_teams(#[comptime] config: Project) {
    if comptime![config.stages > 0] {
        ptx::named_sync(1u32, comptime![config.unit_count()]);
    } else {
        sync_cube();
    }
}

/// This unit's sums over its team's chunks of a tile, by token and row.
#[cube]
fn multiply_tile(
    slot: usize,
    team: usize,
    activations: &Activations,
    ring: &mut Pipe,
    stages: &[U4],
    #[comptime] config: Project,
) -> Array<f32> {
    let (matrix, tile) = locate(slot, config);
    let mut sums = filled::<f32>(0.0f32, comptime![config.tokens * QUAD_ROWS]);
    #[unroll]
    for index in 0..comptime![if config.is_uniform() { 1 } else { config.count() }] {
        let shape = comptime![config.shape(index)];
        if matrix == index || comptime![config.is_uniform()] {
            let chunks = comptime![config.chunks(index)];
            if comptime![config.stages > 0] {
                for first in range_stepped(0usize, chunks, config.teams) {
                    ring.await_full();
                    let start = ring.offset() as usize / 16 + chunk_start(0usize, team, shape);
                    if comptime![chunks % config.teams == 0] || first + team < chunks {
                        accumulate(&mut sums, stages, start, first + team, activations, shape, config);
                    }
                    ring.release();
                }
            } else {
                let packed = operand::<U4>(comptime![Role::Matrix(index as u8)]);
                for chunk in range_stepped(team, chunks, config.teams) {
                    let start = chunk_start(tile, chunk, shape);
                    accumulate(&mut sums, &packed, start, chunk, activations, shape, config);
                }
            }
        }
    }
    sums
}

/// Sums one token's four rows over the groups that a plane holds, and writes the plane's 16 sums from `at`.
///
/// While a lane has several rows, it trades half of them with its partner, which takes four shuffles, not twelve.
#[cube]
fn leave_partials(
    sums: &Array<f32>,
    partials: &mut [f32],
    at: usize,
    #[comptime] token: usize,
    #[comptime] config: Project,
) {
    let plane = comptime![config.target.plane];
    let trades = comptime![(plane / TILE_QUADS).ilog2().min(2) as usize];
    let mut rows = Array::<f32>::new(QUAD_ROWS);
    #[unroll]
    for row in 0..QUAD_ROWS {
        rows[row] = sums[comptime![token * QUAD_ROWS + row]];
    }
    let mut first_row = unit() % TILE_QUADS * QUAD_ROWS;
    #[unroll]
    for trade in 0..trades {
        let (kept, partner) = comptime![(QUAD_ROWS >> (trade + 1), TILE_QUADS << trade)];
        let upper = unit() & partner != 0;
        #[unroll]
        for row in 0..kept {
            let given = select(upper, rows[row], rows[row + kept]);
            rows[row] =
                select(upper, rows[row + kept], rows[row]) + plane_shuffle_xor(given, comptime![partner as u32]);
        }
        first_row += select(upper, kept, 0usize);
    }
    let distinct = comptime![TILE_QUADS << trades];
    #[unroll]
    for row in 0..comptime![QUAD_ROWS >> trades] {
        let sum = across_lanes::<f32>(rows[row], distinct, plane, Reduce::Sum);
        if unit() % plane < distinct {
            partials[at + unit() / plane * TILE_ROWS + first_row + row] = sum;
        }
    }
}
