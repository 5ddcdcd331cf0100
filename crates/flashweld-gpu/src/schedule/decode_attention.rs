//! Chooses the shape of the decode attention kernel.

use flashweld_core::{
    kv::DecodeOptions,
    op::Heads,
    operand::{COUNTER_BYTES, Role},
};

use super::{Launch, Schedule};
use crate::{
    Target,
    kernels::{
        decode_attention::{Attend, FIRST_EXACT_CUBE, MergeSplits, SOFT_CAP, TILE_ROWS, WINDOW},
        operands::Setting,
        turbo::rotation::Spread,
    },
};

const TEAMS: usize = 8;
/// The dimensions of all a warp's tiles of outputs that its registers hold with ease.
const TILE_DIMS: usize = 256;
/// The rows of a cube of the portable loop, and their dimensions together, whose outputs its registers hold.
const PORTABLE_ROWS: usize = 4;
const PORTABLE_DIMS: usize = 512;
/// Without pipes, loads overlap only across cubes, so a multiprocessor gets several small ones.
const PORTABLE_TEAMS: usize = 4;
const PORTABLE_CUBES: usize = 2;
/// More splits would cost more to merge than they gain.
const MAX_SPLITS: usize = 64;
/// From this many splits on, the short one of the exact keys has a multiprocessor to itself.
const MANY_SPLITS: usize = 8;
/// The bytes of a warp's pipe. More in flight only delays the first.
const PIPE_BYTES: usize = 8 << 10;

pub(super) fn schedule(heads: Heads, tokens: usize, scale: f32, options: DecodeOptions, target: Target) -> Schedule {
    let base = Attend {
        heads,
        queries: options.sequence_tokens,
        format: options.format,
        window: options.window.is_some(),
        soft_cap: options.soft_cap.is_some(),
        sinks: options.sinks,
        unfused: options.unfused,
        rows: 1,
        splits: 1,
        merges: false,
        teams: TEAMS,
        lanes: 32,
        stages: 0,
        target,
    };
    let mut config = if target.has_mma() { with_pipes(base) } else { portable(base) };

    // Lengths are known only on the device, so the splits are those that fill it if all sequences are long.
    let works = tokens / config.queries * config.sequence_cubes();
    let cubes = target.processors * if config.stages == 0 { PORTABLE_CUBES } else { 1 };
    config.splits = (cubes / works).clamp(1, MAX_SPLITS);
    let doubles_up = config.format.is_coded() && config.splits < MANY_SPLITS;
    config.splits += usize::from(doubles_up);
    let coded_cubes = works * (config.splits - 1);
    let first_exact = if doubles_up { target.grid(coded_cubes) } else { coded_cubes };
    config.merges = target.has_device_fence() && !config.unfused && works <= COUNTER_BYTES / size_of::<u32>();

    let mut schedule = Schedule::default();
    let record_bytes = works * config.splits * config.records() * size_of::<[f32; 4]>();
    let records = (config.splits > 1).then(|| (Role::Scratch, schedule.reserve(record_bytes)));
    let window = options.window.map_or(0, |keys| u32::try_from(keys).unwrap_or(u32::MAX));
    let complete = |launch: Launch| launch.with(WINDOW, window).redirect(records.as_slice());
    let attend = Launch::new(config, target.grid(first_exact + works), tokens)
        .with(Setting::Real, scale.to_bits())
        .with(FIRST_EXACT_CUBE, first_exact as u32);
    schedule.launches.push(complete(attend.with(SOFT_CAP, options.soft_cap.unwrap_or(0.0).to_bits())));
    if config.splits > 1 && !config.merges {
        schedule.launches.push(complete(Launch::new(MergeSplits(config), works, tokens)));
    }
    let main_loop = match config.stages {
        0 => "portable".into(),
        stages => format!("mma.sync, {} warps with {stages} stages each", config.teams),
    };
    schedule.description = format!(
        "decode attention over {} ({main_loop}): {} rows share each read, and long contexts take {} splits",
        config.format, config.rows, config.splits
    );
    schedule
}

/// Spreads the rows evenly over as few cubes as hold them.
fn with_rows(config: Attend, most: usize) -> Attend {
    Attend { rows: config.all_rows().div_ceil(config.all_rows().div_ceil(most.max(1))), ..config }
}

/// As many warps as have room for a pipe.
fn with_pipes(base: Attend) -> Attend {
    let base = with_rows(base, TILE_ROWS * (TILE_DIMS / base.heads.dim).clamp(1, 3));
    let stages = (PIPE_BYTES / base.stage_bytes()).clamp(2, 4);
    let shapes = [TEAMS, TEAMS / 2, TEAMS / 4].map(|teams| Attend { teams, stages, ..base });
    let fitting = shapes.into_iter().find(|config| config.shared_bytes() <= base.target.shared_bytes);
    fitting.expect("two warps fit every GPU that has mma.sync")
}

fn portable(base: Attend) -> Attend {
    let base = Attend { teams: PORTABLE_TEAMS, lanes: Spread::new(base.heads.dim, base.target).lanes, ..base };
    with_rows(base, (PORTABLE_DIMS / base.heads.dim).min(PORTABLE_ROWS))
}
