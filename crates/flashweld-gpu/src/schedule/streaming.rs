//! Chooses the shape of the streaming projection kernel.

use flashweld_core::{
    layout::GROUP_CODES,
    op::{InputForm, MatmulKernel, Projection, Rounding},
    operand::Role,
};

use super::{Launch, Schedule, quantize, rms_norm};
use crate::{
    Target,
    kernels::{
        activations::RmsNorm,
        epilogue::Ending,
        operands::Setting,
        project::{Project, Staging, TEAM, TILE_PAIRS},
    },
};

/// The tokens whose sums a unit keeps in registers.
const PASS_TOKENS: usize = 4;
/// Two teams give the epilogue of a gate tile and an up tile a unit for each pair.
const MIN_TEAMS: usize = 2;
/// Without a ring, loads overlap only across cubes, so a multiprocessor gets this many teams in two or more.
const DIRECT_TEAMS: usize = 32;
/// The teams of a cube. Rows of more than two chunks for each get twice as many, to stage the activations sooner.
const TEAMS: usize = 8;
/// The shared memory for partial sums, beyond those of one bundle of tiles.
const PARTIAL_BYTES: usize = 8 << 10;
/// The weights that arrive at one multiprocessor while it stages a token. The ring covers the first token.
const STAGING_BYTES: usize = 64 << 10;
const MAX_LOOKAHEAD_BYTES: usize = 128 << 10;

pub(super) fn schedule(projection: &Projection, target: Target) -> Schedule {
    let (tokens, columns) = (projection.tokens, projection.columns());
    let (staging, epsilon) = match projection.input {
        InputForm::Float => (Staging::Floats { norm: false }, None),
        InputForm::Normed { epsilon } => (Staging::Floats { norm: true }, Some(epsilon)),
        InputForm::Quantized => (Staging::Codes, None),
    };
    let config = shape(projection, staging, target)
        .or_else(|| shape(projection, Staging::Global, target))
        .expect("a kernel that stages nothing fits any device that could be opened");

    let mut schedule = Schedule::default();
    let mut redirected = Vec::new();
    if config.staging == Staging::Global && staging != Staging::Codes {
        if let Some(epsilon) = epsilon {
            let normed = schedule.reserve(tokens * columns * size_of::<f32>());
            let norm = RmsNorm { width: columns, residual: false, target };
            schedule.launches.push(rms_norm(norm, tokens, epsilon).redirect(&[(Role::Output, normed)]));
            redirected.push((Role::Input, normed));
        }
        if config.has_codes() {
            redirected.push((Role::Codes, schedule.reserve(tokens * columns)));
            redirected
                .push((Role::CodeScales, schedule.reserve(tokens * columns / GROUP_CODES * size_of::<[f32; 2]>())));
            schedule.launches.push(quantize(columns, tokens, target).redirect(&redirected));
        }
    }
    let launch =
        Launch::new(config, config.cubes * tokens.div_ceil(config.tokens), tokens).ending_with(projection.epilogue);
    schedule.launches.push(launch.with(Setting::Real, epsilon.unwrap_or(0.0).to_bits()).redirect(&redirected));
    schedule.rounding = Some(Rounding::Q8_1);
    schedule.description = describe(&config);
    schedule
}

/// The best kernel with this staging, if one fits in shared memory.
fn shape(projection: &Projection, staging: Staging, target: Target) -> Option<Project> {
    let passes = projection.tokens.div_ceil(PASS_TOKENS);
    let base = Project {
        matrices: std::array::from_fn(|index| projection.matrices.get(index).copied()),
        ending: Ending::new(projection.epilogue, projection.matrices[0].rows),
        staging,
        tokens: projection.tokens.div_ceil(passes),
        cubes: 1,
        teams: MIN_TEAMS,
        round: 1,
        stages: 0,
        lookahead: 0,
        target,
    };
    if projection.kernel != MatmulKernel::Portable && target.has_hopper_pipeline() {
        let cubes = base.bundles().min(target.processors);
        return with_ring(Project { cubes: if passes == 1 { target.grid(cubes) } else { cubes }, ..base });
    }
    // Each plane leaves partial sums, and those of eight teams in planes of 4 would not fit in 32 KB.
    let usual = TEAMS.min(target.plane);
    // Several tokens take more registers than two cubes of the largest size have.
    let teams =
        if base.tokens == 1 && base.most_chunks() > TEAMS { (2 * TEAMS).min(target.max_units / TEAM) } else { usual };
    let config =
        with_teams(Project { cubes: base.bundles().min(target.processors * DIRECT_TEAMS / teams), ..base }, teams);
    (config.shared_bytes() <= target.shared_bytes).then_some(config)
}

/// Spreads the chunks of a row over as few teams as need no more steps than `most_teams` would.
fn with_teams(mut config: Project, most_teams: usize) -> Project {
    let chunks = config.most_chunks();
    config.teams = chunks.div_ceil(chunks.div_ceil(most_teams)).max(MIN_TEAMS);
    let by_units = config.unit_count() / (TILE_PAIRS * config.tokens);
    let by_memory = PARTIAL_BYTES / (config.tokens * config.partial_stride() * size_of::<f32>());
    config.round = (by_units.min(by_memory).min(config.cube_tiles()) / config.bundle()).max(1) * config.bundle();
    config
}

/// A ring of at least two stages, within a slot if that can be, so that the next kernel fits beside it.
fn with_ring(base: Project) -> Option<Project> {
    let wide = if base.most_chunks() > 2 * TEAMS { 2 * TEAMS } else { TEAMS };
    let (slot, whole) = (base.target.slot_bytes().end, base.target.shared_bytes);
    [(slot, wide), (slot, TEAMS), (whole, wide), (whole, TEAMS)].into_iter().find_map(|(budget, most_teams)| {
        let mut config = with_teams(base, most_teams);
        let room = budget.checked_sub(config.shared_bytes())?;
        let stage = Project { stages: 1, ..config }.shared_bytes() - config.shared_bytes();
        let steps = config.cube_tiles() * config.most_chunks().div_ceil(config.teams);
        config.stages = (room / stage).min(steps);
        config.lookahead =
            (((config.tokens - 1) * STAGING_BYTES).min(MAX_LOOKAHEAD_BYTES) / stage).min(steps - config.stages);
        (config.stages >= steps.min(2)).then_some(config)
    })
}

fn describe(config: &Project) -> String {
    let weights = match config.stages {
        0 => "load weights straight to registers".into(),
        stages => format!("stream weights through {stages} stages of bulk copies"),
    };
    let activations = match config.staging {
        Staging::Global => "in global memory, as they do not fit in shared memory",
        _ => "in shared memory",
    };
    let Project { cubes, teams, tokens, .. } = config;
    format!("{cubes} cubes of {teams} teams {weights}; {tokens} tokens a pass, {activations}")
}
