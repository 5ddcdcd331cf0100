//! Chooses the shape of the decode attention kernel.

use flashweld_core::{
    op::Heads,
    operand::{COUNTER_BYTES, Role},
};

use super::{Launch, Schedule};
use crate::{
    Target,
    kernels::{
        decode_attention::{Attend, MergeSplits, PARTS, TILE_HEADS},
        operands::Setting,
    },
};

/// Above this a warp's share of K, V and the output does not fit its registers.
const MAX_MMA_DIM: usize = 256;
/// The vectors of queries, and as many of outputs, that a lane of the portable loop can keep in registers.
const MAX_LANE_VECTORS: usize = 8;
/// More splits would cost more to merge than they gain.
const MAX_SPLITS: usize = 64;

pub(super) fn schedule(heads: Heads, tokens: usize, scale: f32, target: Target) -> Schedule {
    let mma = target.has_mma() && heads.dim <= MAX_MMA_DIM;
    let mut config = Attend { heads, cube_heads: 1, splits: 1, lanes: 32, mma, bulk: false, target };
    let mut most_heads = TILE_HEADS;
    if !mma {
        config.lanes = config.vectors().next_power_of_two().clamp(4, target.plane);
        most_heads =
            (MAX_LANE_VECTORS / config.lane_vectors()).min(target.shared_bytes / (PARTS * config.record() * 4));
    }
    config.cube_heads = heads.group().div_ceil(heads.group().div_ceil(most_heads.max(1)));

    let other_bytes = (PARTS * config.records() + TILE_HEADS * heads.dim.next_multiple_of(32)) * size_of::<f32>() + 256;
    config.bulk = mma && target.has_hopper_pipeline() && config.bulk_bytes() + other_bytes <= target.shared_bytes;

    // Lengths are known only on the device, so there are always enough splits to fill it.
    let works = tokens * config.token_cubes();
    if works <= COUNTER_BYTES / size_of::<u32>() {
        config.splits = (target.processors / works).clamp(1, MAX_SPLITS);
    }

    let mut schedule = Schedule::default();
    let partials = (config.splits > 1)
        .then(|| (Role::Scratch, schedule.reserve(works * config.splits * config.records() * size_of::<f32>())));
    let attend = Launch::new(config, target.grid(works * config.splits), tokens).with(Setting::Real, scale.to_bits());
    schedule.launches.push(attend.redirect(partials.as_slice()));
    if config.splits > 1 && !target.has_device_fence() {
        schedule.launches.push(Launch::new(MergeSplits(config), works, tokens).redirect(partials.as_slice()));
    }
    let main_loop = match (mma, target.has_mma()) {
        (true, _) => "mma.sync",
        (false, true) => "portable (the head is too wide for mma.sync)",
        (false, false) => "portable",
    };
    schedule.description = format!(
        "{main_loop} decode attention: {} heads share each read, and long contexts take {} splits",
        config.cube_heads, config.splits
    );
    schedule
}
