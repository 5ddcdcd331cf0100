//! Decode attention over the paged cache, with an online softmax.
//!
//! A cube takes some *rows*, which are query heads and queries that share a KV head and so each read of it, and one *split*
//! of the keys. Its *teams* each take a block of keys at a step, and keep their own maximum, sum and output. The teams are
//! merged through shared memory. If several splits had keys, the last cube to finish merges them through the workspace,
//! or a second launch does where cubes cannot meet.
//!
//! In a coded cache, split 0 takes the exact keys and the others take the coded pages. Those cubes rotate the queries as
//! they load them, and rotate their output back as they merge their teams.

mod config;
mod matrix;
mod merge;
mod portable;
mod work;

use cubecl::prelude::*;
use flashweld_core::kv::Side;

use self::{config::Pass, work::Work};
pub use self::{
    config::{Attend, TILE_ROWS},
    merge::MergeSplits,
    work::{FIRST_EXACT_CUBE, SOFT_CAP, WINDOW},
};
use super::{
    F4, Program,
    collective::cube_index,
    operands::{Setting, real_setting, setting},
    ptx,
    turbo::rotation::{load_row, rotate},
};

impl Attend {
    /// The quads of shared memory that hold the queries.
    fn query_quads(&self) -> usize {
        if self.stages > 0 { self.tiles() * self.query_steps() * 32 } else { self.rows * self.heads.dim / 4 }
    }
}

impl Program for Attend {
    fn name(&self) -> &'static str {
        "decode_attention"
    }

    fn units(&self) -> usize {
        self.unit_count()
    }

    fn resident_cubes(&self) -> usize {
        if self.stages > 0 && self.tiles() * self.heads.dim <= 128 { 2 } else { 1 }
    }

    fn reserved_bytes(&self) -> usize {
        self.target.slot_bytes().start
    }

    fn expand(&self, scope: &Scope) {
        attend::expand(scope, *self);
    }
}

/// A lane's part of a row's query. A row that does not exist is zeros.
#[cube]
fn fetch_query(work: &Work, row: usize, #[comptime] config: Attend) -> Array<F4> {
    load_row(work.place(row), work.has_row(row), comptime![config.spread()])
}

/// Scales a query, and brings it to the basis of the pass's keys.
#[cube]
fn prepare_query(fetched: &Array<F4>, #[comptime] pass: Pass) -> Array<F4> {
    let spread = comptime![pass.config.spread()];
    let mut quads = Array::<F4>::new(comptime![spread.lane_quads()]);
    #[unroll]
    for index in 0..comptime![spread.lane_quads()] {
        quads[index] = fetched[index] * F4::new(real_setting(Setting::Real));
    }
    if comptime![pass.rotates(Side::Keys)] {
        rotate(&mut quads, comptime![!pass.coded], spread);
    }
    quads
}

#[cube]
fn attend(#[comptime] config: Attend) {
    let cube = cube_index(config.target);
    let each = comptime![config.pass(config.format.is_coded()).splits()];
    let mut index = cube / each;
    let mut split = cube % each;
    if comptime![config.format.is_coded()] {
        let first_exact = setting(FIRST_EXACT_CUBE) as usize;
        index = select(cube < first_exact, index, cube - first_exact);
        split = select(cube < first_exact, split + 1, 0usize);
    }
    let work = Work::new(index, false, config);
    let mut teams = Shared::<[F4]>::new_aligned_slice(comptime![config.teams * config.team_quads()], 128usize);
    let mut queries = Shared::<[F4]>::new_slice(comptime![config.query_quads()]);
    let barriers = Shared::<[F4]>::new_slice(comptime![(config.teams * config.stages).max(1)]);
    ptx::launch_next(config.target);
    if !work.exists() {
        ptx::hold_slot(config.target);
        terminate!();
    }
    #[unroll]
    for coded in 0..comptime![1 + config.format.is_coded() as usize] {
        let pass = comptime![config.pass(coded == 1)];
        if comptime![!config.format.is_coded()] || (split > 0) == comptime![pass.coded] {
            let active = if comptime![config.stages > 0] {
                matrix::attend(&work, &teams, &queries, &barriers, split, pass)
            } else {
                portable::attend(&work, &mut teams, &mut queries, split, pass)
            };
            sync_cube();
            merge::finish_cube(&work, &teams, split, active, pass);
            if comptime![config.splits > 1 && config.merges] {
                merge::meet(&work, active, config);
            }
        }
    }
}
