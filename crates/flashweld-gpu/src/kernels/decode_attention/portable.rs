//! Attention's main loop for any GPU. The lanes of a team share each key: a lane holds some quads of the queries, of the
//! key and of the output, and shuffles complete the dot products.

use cubecl::prelude::*;
use flashweld_core::{kv::Side, op::PAGE_TOKENS};

use super::{
    config::Pass,
    fetch_query,
    merge::{NO_SCORE, PROBABILITY_SCALE, statistics},
    prepare_query,
    work::{Block, Sight, Work, block_index, capped, pool, team},
};
use crate::kernels::{
    F4,
    activations::dot4,
    collective::{Reduce, across_lanes, filled, unit},
    operands::operand,
    ptx,
    turbo::{
        page::load_quad,
        rotation::{has_quad, own_quad},
    },
};

/// The keys between two rescalings of the output.
const BATCH: usize = 4;

/// A lane's quads of a batch of keys or values, from the block's key `first`. Past the block's end they are zeros.
#[cube]
fn load_batch(
    work: &Work,
    block: &Block,
    page: usize,
    first: usize,
    #[comptime] side: Side,
    #[comptime] pass: Pass,
) -> Array<F4> {
    let (spread, part) = comptime![(pass.config.spread(), pass.part(side))];
    let own = comptime![spread.lane_quads()];
    let mut batch = filled::<F4>(F4::new(0.0f32), comptime![BATCH * own]);
    #[unroll]
    for index in 0..comptime![BATCH * own] {
        let (key, quad) = (first + comptime![index / own], own_quad(comptime![index % own], spread));
        if key < block.keys && has_quad(comptime![index % own], spread) {
            let token = (block.key + key) % PAGE_TOKENS;
            if !block.is_first {
                let words = operand::<u32>(comptime![pool(side, pass.coded)]);
                batch[index] = load_quad(&words, work.part_start(page, side, pass), token, quad, part);
            } else if comptime![pass.config.format.is_coded() && !pass.coded] {
                let start = work.part_start(page, side, comptime![pass.config.pass(true)]);
                batch[index] = load_quad(&operand::<u32>(comptime![pool(side, true)]), start, token, quad, part);
            }
        }
    }
    batch
}

/// Leaves each team's records in `teams`, and returns the active splits.
#[cube]
pub fn attend(work: &Work, teams: &mut [F4], staged: &mut [F4], split: usize, #[comptime] pass: Pass) -> usize {
    let (config, spread) = comptime![(pass.config, pass.config.spread())];
    let (rows, own) = comptime![(config.rows, spread.lane_quads())];
    ptx::await_previous(config.target);
    let extent = work.extent();
    let active = extent.active_splits(config);
    if split >= active {
        terminate!();
    }
    for round in 0..comptime![rows.div_ceil(config.teams)] {
        let row = round * config.teams + team(config);
        let query = prepare_query(&fetch_query(work, row, config), pass);
        #[unroll]
        for quad in 0..own {
            if row < rows && has_quad(quad, spread) {
                staged[row * comptime![spread.quads()] + own_quad(quad, spread)] = query[quad];
            }
        }
    }
    sync_cube();
    let mut queries = Array::<F4>::new(comptime![rows * own]);
    let mut sights = Sequence::<Sight>::new();
    #[unroll]
    for row in 0..rows {
        sights.push(work.sight(row.runtime()));
        #[unroll]
        for quad in 0..own {
            let within = min(own_quad(quad, spread), comptime![spread.quads() - 1]);
            queries[comptime![row * own + quad]] = staged[comptime![row * spread.quads()] + within];
        }
    }

    let mut outputs = filled::<F4>(F4::new(0.0f32), comptime![rows * own]);
    let mut maximums = filled::<f32>(NO_SCORE, rows);
    let mut sums = filled::<f32>(0.0f32, rows);
    let mut lost = extent.lost;
    let mut step = 0usize;
    // All the teams take as many steps as the first, since they may share a plane.
    while block_index(split, 0usize, step, pass) < extent.blocks(pass) {
        let wanted = extent.block(block_index(split, team(config), step, pass), pass);
        let page = work.page(&wanted, pass);
        let missing = work.misses(&wanted, page, pass);
        let block = Block { key: wanted.key, keys: select(missing, 0usize, wanted.keys), is_first: wanted.is_first };
        lost = lost || missing;
        step += 1;
        for first in range_stepped(0usize, comptime![pass.block_keys()], BATCH) {
            let keys = load_batch(work, &block, page, first, Side::Keys, pass);
            let values = load_batch(work, &block, page, first, Side::Values, pass);
            #[unroll]
            for row in 0..rows {
                let (start, count) = sights.index(row).range(&block, pass);
                let mut scores = Array::<f32>::new(BATCH);
                let mut seen = Array::<bool>::new(BATCH);
                let mut maximum = maximums[row];
                #[unroll]
                for key in 0..BATCH {
                    let mut score = 0.0f32;
                    #[unroll]
                    for quad in 0..own {
                        score = dot4(queries[comptime![row * own + quad]], keys[comptime![key * own + quad]], score);
                    }
                    scores[key] = capped(across_lanes::<f32>(score, 1usize, config.lanes, Reduce::Sum), config);
                    seen[key] = first + key < block.keys && block.key + first + key - start < count;
                    maximum = max(maximum, select(seen[key], scores[key], NO_SCORE));
                }
                let carried = (maximums[row] - maximum).exp();
                maximums[row] = maximum;
                sums[row] *= carried;
                #[unroll]
                for key in 0..BATCH {
                    scores[key] = select(seen[key], (scores[key] - maximum).exp() * PROBABILITY_SCALE, 0.0f32);
                    sums[row] += scores[key];
                }
                #[unroll]
                for quad in 0..own {
                    let mut output = outputs[comptime![row * own + quad]] * F4::new(carried);
                    #[unroll]
                    for key in 0..BATCH {
                        output = fma(F4::new(scores[key]), values[comptime![key * own + quad]], output);
                    }
                    outputs[comptime![row * own + quad]] = output;
                }
            }
        }
    }

    #[unroll]
    for row in 0..rows {
        let record = team(config) * comptime![config.team_quads()] + comptime![row * config.record()];
        #[unroll]
        for quad in 0..own {
            if has_quad(quad, spread) {
                teams[record + own_quad(quad, spread)] = outputs[comptime![row * own + quad]];
            }
        }
        if unit() % config.lanes == 0 {
            teams[record + comptime![spread.quads()]] = statistics(maximums[row], sums[row], lost);
        }
    }
    active
}
