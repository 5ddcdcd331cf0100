//! Merges partial results of the online softmax: a cube's teams, then a work's splits. A team merges a row at a time.

use cubecl::prelude::*;
use flashweld_core::{kv::Side, operand::Role};

use super::{
    config::{Attend, Pass},
    work::{Work, team},
};
use crate::kernels::{
    F4, Program,
    collective::{cube_index, filled, not_a_number, unit, vector4},
    operands::{operand, read},
    ptx,
    turbo::rotation::{has_quad, own_quad, rotate, store_row},
};

/// The maximum of no scores. It is finite, so that differences of maximums are too.
pub const NO_SCORE: f32 = f32::MIN;
/// Sums and outputs are scaled by this, so that small probabilities do not vanish in f16.
pub const PROBABILITY_SCALE: f32 = 16384.0;
/// The quads of partial results whose loads a lane has in flight.
const LOADS_IN_FLIGHT: usize = 16;

/// The last quad of a record. A lost key makes the result NaN.
#[cube]
pub fn statistics(maximum: f32, sum: f32, lost: bool) -> F4 {
    vector4::<f32>(maximum, select(lost, not_a_number(), sum), 0.0f32, 0.0f32)
}

/// A lane's part of one row's merged, unnormalized output.
#[derive(CubeType)]
struct Merged {
    quads: Array<F4>,
    maximum: f32,
    sum: f32,
}

#[cube]
impl Merged {
    /// Merges `count` records, of at most `most`, which are `stride` apart from `start`.
    fn new(
        records: &[F4],
        start: usize,
        count: usize,
        #[comptime] most: usize,
        #[comptime] stride: usize,
        #[comptime] config: Attend,
    ) -> Merged {
        let spread = comptime![config.spread()];
        let (own, batch) = comptime![(spread.lane_quads(), (LOADS_IN_FLIGHT / spread.lane_quads()).clamp(1, most))];
        let mut quads = filled::<F4>(F4::new(0.0f32), own);
        let mut maximum = NO_SCORE.runtime();
        let mut sum = 0.0f32;
        for first in range_stepped(0usize, count, batch) {
            let mut statistics = Array::<F4>::new(batch);
            let mut loaded = Array::<F4>::new(comptime![batch * own]);
            let mut batch_maximum = maximum;
            #[unroll]
            for index in 0..batch {
                let record = start + min(first + index, count - 1) * stride;
                statistics[index] = records[record + comptime![spread.quads()]];
                batch_maximum = max(batch_maximum, statistics[index].extract(0usize));
                #[unroll]
                for quad in 0..own {
                    loaded[comptime![index * own + quad]] =
                        records[record + min(own_quad(quad, spread), comptime![spread.quads() - 1])];
                }
            }
            let carried = (maximum - batch_maximum).exp();
            maximum = batch_maximum;
            sum *= carried;
            #[unroll]
            for quad in 0..own {
                quads[quad] *= F4::new(carried);
            }
            #[unroll]
            for index in 0..batch {
                let weight = select(first + index < count, (statistics[index].extract(0usize) - maximum).exp(), 0.0f32);
                sum = fma(weight, statistics[index].extract(1usize), sum);
                #[unroll]
                for quad in 0..own {
                    quads[quad] = fma(F4::new(weight), loaded[comptime![index * own + quad]], quads[quad]);
                }
            }
        }
        Merged { quads, maximum, sum }
    }

    /// Writes the final result. A row that saw no key gets zeros.
    fn write_output(&self, work: &Work, row: usize, #[comptime] config: Attend) {
        let mut sum = self.sum;
        if config.sinks {
            sum += PROBABILITY_SCALE * (read::<f32>(Role::Sinks, work.head(row)) - self.maximum).exp();
        }
        // CUDA's fast division gives 0 for a huge divisor, as it should here.
        let inverse = select(u32::reinterpret(self.sum) == 0, 0.0f32, 1.0 / sum);
        store_row(&self.quads, inverse, work.place(row), comptime![config.spread()]);
    }

    fn write_record(&self, record: usize, #[comptime] config: Attend) {
        let spread = comptime![config.spread()];
        let mut scratch = operand::<F4>(Role::Scratch);
        #[unroll]
        for quad in 0..comptime![spread.lane_quads()] {
            if has_quad(quad, spread) {
                scratch[record + own_quad(quad, spread)] = self.quads[quad];
            }
        }
        if unit() % config.lanes == 0 {
            scratch[record + comptime![spread.quads()]] = statistics(self.maximum, self.sum, false);
        }
    }
}

#[cube]
fn record_of(work: &Work, split: usize, row: usize, #[comptime] config: Attend) -> usize {
    ((work.index * config.splits + split) * config.rows + row) * comptime![config.record()]
}

/// Merges the cube's teams, and writes either the output or this split's share of it.
#[cube]
pub fn finish_cube(work: &Work, teams: &[F4], split: usize, active: usize, #[comptime] pass: Pass) {
    let config = comptime![pass.config];
    // Teams may share a plane, whose shuffles they must all take part in.
    for round in 0..comptime![config.rows.div_ceil(config.teams)] {
        let row = round * config.teams + team();
        let start = min(row, comptime![config.rows - 1]) * comptime![config.record()];
        let mut merged =
            Merged::new(teams, start, config.teams.runtime(), config.teams, comptime![config.team_quads()], config);
        if comptime![pass.rotates(Side::Values)] {
            rotate(&mut merged.quads, pass.coded, comptime![config.spread()]);
        }
        if work.has_row(row) {
            if active == 1 {
                merged.write_output(work, row, config);
            } else if comptime![config.splits > 1] {
                merged.write_record(record_of(work, split, row, config), config);
            }
        }
    }
}

/// The last of a work's cubes to get here merges the splits.
#[cube]
pub fn meet(work: &Work, active: usize, #[comptime] config: Attend) {
    if active > 1 {
        let mut earlier = Shared::<[u32]>::new_slice(1usize);
        sync_cube();
        if unit() == 0 {
            earlier[0] = ptx::count_arrival(&operand::<u32>(Role::Counters), work.index, active as u32 - 1);
        }
        sync_cube();
        if earlier[0] as usize == active - 1 {
            finish_splits(work, active, config);
        }
    }
}

/// Merges the splits in their order, so that the result does not depend on which cube does it.
#[cube]
fn finish_splits(work: &Work, active: usize, #[comptime] config: Attend) {
    let scratch = operand::<F4>(Role::Scratch);
    for row in range_stepped(team(), config.rows, config.teams) {
        if work.has_row(row) {
            let start = record_of(work, 0usize, row, config);
            Merged::new(&scratch, start, active, config.splits, comptime![config.records()], config)
                .write_output(work, row, config);
        }
    }
}

/// The second launch, where cubes do not meet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct MergeSplits(pub Attend);

impl Program for MergeSplits {
    fn name(&self) -> &'static str {
        "merge_splits"
    }

    fn units(&self) -> usize {
        self.0.unit_count()
    }

    fn expand(&self, scope: &Scope) {
        merge_splits::expand(scope, self.0);
    }
}

#[cube]
fn merge_splits(#[comptime] config: Attend) {
    let work = Work::new(cube_index(config.target), false, config);
    ptx::take_turn(config.target);
    let active = work.extent().active_splits(config);
    if active > 1 {
        finish_splits(&work, active, config);
    }
}
