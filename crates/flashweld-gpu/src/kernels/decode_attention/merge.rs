//! Merges partial results of the online softmax: a cube's parts, then a token's splits.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{Attend, PARTS, Work};
use crate::kernels::{
    Program,
    collective::{cube_index, filled, not_a_number, unit},
    operands::operand,
    ptx,
};

/// The maximum of no scores. It is finite, so that differences of maximums are too.
pub const NO_SCORE: f32 = f32::MIN;
/// The dimensions that a unit merges, and the partial results whose loads it has in flight.
const UNIT_DIMS: usize = 4;
const BATCH: usize = PARTS;

/// Writes a head's maximum and sum after its output, at `record`. A lost key makes the result NaN.
#[cube]
pub fn put_statistics(
    records: &mut [f32],
    record: usize,
    maximum: f32,
    sum: f32,
    lost: bool,
    #[comptime] config: Attend,
) {
    records[record + config.heads.dim] = maximum;
    records[record + config.heads.dim + 1] = select(lost, not_a_number(), sum);
}

/// Four dimensions of one head's merged, unnormalized output.
#[derive(CubeType)]
struct Merged {
    head: usize,
    dim: usize,
    values: Array<f32>,
    maximum: f32,
    sum: f32,
}

#[cube]
impl Merged {
    /// Merges item `item` of `count` partial results, which start at `start` of `records`.
    fn new(records: &[f32], start: usize, count: usize, item: usize, #[comptime] config: Attend) -> Merged {
        let dims = comptime![config.heads.dim];
        let head = item / comptime![dims / UNIT_DIMS];
        let dim = item % comptime![dims / UNIT_DIMS] * UNIT_DIMS;
        let mut values = filled::<f32>(0.0f32, UNIT_DIMS);
        let mut maximum = NO_SCORE.runtime();
        let mut sum = 0.0f32;
        for first in range_stepped(0usize, count, BATCH) {
            let mut batch_maximum = maximum;
            let mut places = Array::<usize>::new(BATCH);
            #[unroll]
            for index in 0..BATCH {
                places[index] = start
                    + min(first + index, count - 1) * comptime![config.records()]
                    + head * comptime![config.record()];
                batch_maximum = max(batch_maximum, records[places[index] + dims]);
            }
            let carried = (maximum - batch_maximum).exp();
            maximum = batch_maximum;
            sum *= carried;
            #[unroll]
            for offset in 0..UNIT_DIMS {
                values[offset] *= carried;
            }
            #[unroll]
            for index in 0..BATCH {
                let weight = select(first + index < count, (records[places[index] + dims] - maximum).exp(), 0.0f32);
                sum = fma(weight, records[places[index] + dims + 1], sum);
                #[unroll]
                for offset in 0..UNIT_DIMS {
                    values[offset] = fma(weight, records[places[index] + dim + offset], values[offset]);
                }
            }
        }
        Merged { head, dim, values, maximum, sum }
    }

    /// Writes the final result. A head that saw no key gets zeros.
    fn write_output(&self, work: &Work, #[comptime] config: Attend) {
        let mut output = operand::<f32>(Role::Output);
        let inverse = select(u32::reinterpret(self.sum) == 0, 0.0f32, 1.0 / self.sum);
        #[unroll]
        for offset in 0..UNIT_DIMS {
            output[(work.first_head + self.head) * config.heads.dim + self.dim + offset] =
                self.values[offset] * inverse;
        }
    }

    fn write_split(&self, work: &Work, split: usize, #[comptime] config: Attend) {
        let mut scratch = operand::<f32>(Role::Scratch);
        let record =
            (work.index * config.splits + split) * comptime![config.records()] + self.head * comptime![config.record()];
        #[unroll]
        for offset in 0..UNIT_DIMS {
            scratch[record + self.dim + offset] = self.values[offset];
        }
        if self.dim == 0 {
            put_statistics(&mut scratch, record, self.maximum, self.sum, false, config);
        }
    }
}

#[cube]
fn items(work: &Work, #[comptime] config: Attend) -> usize {
    work.heads * comptime![config.heads.dim / UNIT_DIMS]
}

/// Merges the cube's parts, and writes either the output or this split's share of it.
#[cube]
pub fn finish_cube(work: &Work, parts: &[f32], split: usize, active: usize, #[comptime] config: Attend) {
    for item in range_stepped(unit(), items(work, config), comptime![config.unit_count()]) {
        let merged = Merged::new(parts, 0usize, PARTS, item, config);
        if active == 1 {
            merged.write_output(work, config);
        } else if comptime![config.splits > 1] {
            merged.write_split(work, split, config);
        }
    }
    if comptime![config.splits > 1 && config.target.has_device_fence()] {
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
}

/// Merges the splits in their order, so that the result does not depend on which cube does it.
#[cube]
fn finish_splits(work: &Work, active: usize, #[comptime] config: Attend) {
    let start = work.index * comptime![config.splits * config.records()];
    for item in range_stepped(unit(), items(work, config), comptime![config.unit_count()]) {
        Merged::new(&operand::<f32>(Role::Scratch), start, active, item, config).write_output(work, config);
    }
}

/// The second launch, on a device where one cube cannot read another's results.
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
    let work = Work::new(cube_index(config.target), config);
    let (length, _) = work.length();
    if work.active_splits(length) > 1 {
        finish_splits(&work, work.active_splits(length), config);
    }
}
