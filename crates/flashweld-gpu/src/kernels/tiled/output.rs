//! What becomes of a segment's sums: they meet those of the tile's other segments, and go through the epilogue.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    config::{FRAGMENT_TOKENS, Tiled},
    work::{Place, own_part, sharer_of},
};
use crate::kernels::{
    F2, F4,
    collective::{cube_index, unit},
    epilogue::Pair,
    operands::{operand, read},
    ptx,
};

/// The loads of partial sums that a lane has in flight, if a tile has that many.
const LOADS_IN_FLIGHT: usize = 16;
/// The fragments that go through the epilogue together: enough to overlap their reads, and few enough for the registers.
const BLOCK_FRAGMENTS: usize = 4;

/// Leaves a warp's sums over a part of a shared tile. The warp that is last to do so gets the whole sums, added in the
/// order of the columns whoever was last, and `true`.
#[cube]
pub fn join(sums: &mut Array<F4>, tile: usize, #[comptime] config: Tiled) -> bool {
    let (fragments, units) = comptime![(config.fragments(), config.consumer_units())];
    let mut partials = operand::<F4>(Role::Scratch);
    // From one segment to the next, the cube or the tile rises, so their sum numbers the segments.
    let own = own_part(cube_index(config.target) / config.cubes + tile, config) * comptime![fragments * units] + unit();
    #[unroll]
    for fragment in 0..fragments {
        partials[own + comptime![fragment * units]] = sums[fragment];
    }
    let first = sharer_of(tile, 0usize, config);
    let last = sharer_of(tile, comptime![config.operand.slices() - 1], config);
    sync_plane();
    let mut arrived = 0u32;
    if unit() % 32 == 0 {
        let counter = own_part(tile, config) * config.warps + unit() / 32;
        arrived = ptx::count_arrival(&operand::<u32>(Role::Counters), counter, (last - first) as u32);
    }
    sync_plane();
    let is_last = plane_broadcast(arrived, 0u32) as usize == last - first;
    if is_last {
        #[unroll]
        for fragment in 0..fragments {
            sums[fragment] = F4::new(0.0f32);
        }
        let together = comptime![(LOADS_IN_FLIGHT / fragments).clamp(1, 8)];
        for start in range_stepped(first, last + 1, together) {
            #[unroll]
            for part in 0..together {
                let at = own_part(min(start + part, last) + tile, config) * comptime![fragments * units] + unit();
                #[unroll]
                for fragment in 0..fragments {
                    let loaded = partials[at + comptime![fragment * units]];
                    sums[fragment] += select(comptime![part == 0] || start + part <= last, loaded, F4::new(0.0f32));
                }
            }
        }
    }
    is_last
}

/// Runs the epilogue. The loop over blocks stays rolled, which keeps the code short.
#[cube]
pub fn finish(sums: &Array<F4>, place: &Place, #[comptime] config: Tiled) {
    let size = comptime![config.fragments().min(BLOCK_FRAGMENTS)];
    for block in 0..comptime![config.fragments() / size] {
        let mut fragments = Array::<F4>::new(size);
        #[unroll]
        for candidate in 0..comptime![config.fragments() / size] {
            if block == candidate || comptime![candidate == 0] {
                #[unroll]
                for index in 0..size {
                    fragments[index] = sums[comptime![candidate * size + index]];
                }
            }
        }
        let first_token = place.token_tile * config.tokens + block * comptime![size / config.slabs * FRAGMENT_TOKENS];
        finish_block(&fragments, first_token + unit() % 4 * 2, place, size, config);
    }
}

#[cube]
fn finish_block(
    fragments: &Array<F4>,
    first_token: usize,
    place: &Place,
    #[comptime] size: usize,
    #[comptime] config: Tiled,
) {
    let lane_rows = comptime![if config.is_gated() { 1usize } else { 2 }];
    let mut pairs = Sequence::<Pair>::new();
    let mut factors = Array::<F2>::new(size);
    #[unroll]
    for index in 0..size {
        let token = first_token + comptime![index / config.slabs * FRAGMENT_TOKENS];
        let strip = unit() / 32 * config.slabs + comptime![index % config.slabs];
        let row = place.row_tile * comptime![config.output_rows()] + (8 * strip + unit() % 32 / 4) * lane_rows;
        factors[index] = read::<F2>(Role::Factors, token / 2);
        pairs.push(Pair::begin(true, token, place.matrix, row, config.ending));
        pairs.push(Pair::begin(true, token + 1, place.matrix, row, config.ending));
    }
    let mut pages = Array::<u32>::new(comptime![2 * size]);
    let mut results = Array::<F2>::new(comptime![2 * size]);
    #[unroll]
    for index in 0..comptime![2 * size] {
        pages[index] = pairs.index(index).find_page();
    }
    #[unroll]
    for index in 0..comptime![2 * size] {
        let (fragment, token) = (fragments[comptime![index / 2]], comptime![index % 2]);
        let factor = factors[comptime![index / 2]].extract(token);
        let (first, second) = (fragment.extract(token), fragment.extract(comptime![token + 2]));
        results[index] = pairs.index(index).results(first * factor, second * factor);
    }
    // One branch on the matrix serves the whole block.
    #[unroll]
    for matrix in 0..comptime![config.tiled_matrices()] {
        if place.matrix == matrix {
            #[unroll]
            for index in 0..comptime![2 * size] {
                pairs.index(index).write(results[index], pages[index]);
            }
        }
    }
}
