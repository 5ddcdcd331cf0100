//! Chooses the shape of the projection kernel.

use flashweld_core::{
    layout::GROUP_CODES,
    op::{InputForm, MatmulKernel, Projection},
    operand::Role,
};

use super::{Launch, Schedule, quantize, rms_norm};
use crate::{
    Target,
    kernels::{
        epilogue::Ending,
        operands::Setting,
        project::{Project, Staging, TEAM, TILE_PAIRS},
        rows::Naive,
    },
    knob,
};

/// The tokens whose sums a unit keeps in registers.
const PASS_TOKENS: usize = 4;
/// Two teams give the epilogue of a gate tile and an up tile a unit for each pair.
const MIN_TEAMS: usize = 2;
/// Without a ring, loads overlap only across cubes, so a multiprocessor gets several.
const DIRECT_CUBES: usize = 4;
const DIRECT_TEAMS: usize = 8;
/// The shared memory that the driver keeps for itself in each cube.
const RESERVED_SHARED_BYTES: usize = 1024;

pub(super) fn schedule(projection: &Projection, target: Target) -> Schedule {
    let (tokens, columns) = (projection.tokens, projection.columns());
    if projection.kernel == MatmulKernel::Naive {
        let matrix = projection.matrices[0];
        return Schedule::single(Launch::plain(Naive { matrix, target }, matrix.rows, tokens));
    }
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
            schedule.launches.push(rms_norm(columns, tokens, epsilon, target).redirect(&[(Role::Output, normed)]));
            redirected.push((Role::Input, normed));
        }
        if config.has_codes() {
            redirected.push((Role::Codes, schedule.reserve(tokens * columns)));
            redirected
                .push((Role::CodeScales, schedule.reserve(tokens * columns / GROUP_CODES * size_of::<[f32; 2]>())));
            schedule.launches.push(quantize(columns, tokens, target).redirect(&redirected));
        }
    }
    let launch = Launch::new(config, config.cubes * tokens.div_ceil(config.tokens), tokens);
    schedule.launches.push(launch.with(Setting::Real, epsilon.unwrap_or(0.0).to_bits()).redirect(&redirected));
    schedule.description = describe(&config);
    schedule
}

/// The best kernel with this staging, if one fits in shared memory.
fn shape(projection: &Projection, staging: Staging, target: Target) -> Option<Project> {
    let passes = projection.tokens.div_ceil(PASS_TOKENS);
    let base = Project {
        matrices: std::array::from_fn(|index| projection.matrices.get(index).copied()),
        ending: Ending { epilogue: projection.epilogue, rows: projection.matrices[0].rows },
        staging,
        tokens: projection.tokens.div_ceil(passes),
        cubes: 1,
        teams: MIN_TEAMS,
        round: 1,
        stages: 0,
        lookahead: 0,
        trigger: 0,
        resident_cubes: 1,
        target,
    };
    let chunks = (0..base.count()).map(|index| base.chunks(index)).min()?;
    if projection.kernel == MatmulKernel::Auto && target.has_hopper_pipeline() && chunks >= MIN_TEAMS {
        return with_ring(base, chunks);
    }
    let config = divide(base, chunks, DIRECT_TEAMS.min(target.max_units / TEAM), target.processors * DIRECT_CUBES);
    (config.shared_bytes() <= target.shared_bytes).then_some(config)
}

/// Spreads tiles over cubes, and chunks over as few teams as need no more steps than `most_teams` would.
fn divide(mut config: Project, chunks: usize, most_teams: usize, most_cubes: usize) -> Project {
    config.cubes = config.bundles().min(most_cubes);
    if knob("EVEN", 1) == 1 {
        config.cubes = config.bundles().div_ceil(config.bundles().div_ceil(config.cubes));
    }
    config.teams = chunks.div_ceil(chunks.div_ceil(most_teams)).max(MIN_TEAMS);
    let by_units = config.unit_count() / (TILE_PAIRS * config.tokens);
    let by_memory = knob("PARTIALS", 8192) / (config.tokens * config.partial_stride() * size_of::<f32>());
    let bundles = (by_units.min(by_memory).min(config.cube_tiles()) / config.bundle()).max(1);
    config.round = bundles * config.bundle();
    config
}

/// One cube a multiprocessor, in half of its shared memory if that can be, so that the next kernel fits beside it.
fn with_ring(base: Project, chunks: usize) -> Option<Project> {
    let target = base.target;
    let kind = if base.ending.qkv().is_some() {
        "Q"
    } else if base.ending.gate().is_some() {
        "G"
    } else if base.cube_tiles() > 2000 {
        "H"
    } else if base.columns() > base.shape(0).rows {
        "D"
    } else {
        "O"
    };
    let knob = |name: &str, default: usize| knob(&format!("{kind}_{name}"), knob(name, default));
    let half = knob("SMEM", (target.shared_bytes - RESERVED_SHARED_BYTES) / 2 / 1024) * 1024;
    let most = knob("TEAMS", 16);
    [(half, most), (half, most / 2), (target.shared_bytes, most), (target.shared_bytes, most / 2)].into_iter().find_map(
        |(budget, most_teams)| {
            let mut config = divide(base, chunks, most_teams, target.processors);
            let room = budget.checked_sub(config.shared_bytes())?;
            let stage = Project { stages: 1, ..config }.shared_bytes() - config.shared_bytes();
            let steps = config.cube_tiles()
                * (0..config.count()).map(|index| config.chunks(index)).max()?.div_ceil(config.teams);
            config.stages = (room / stage).min(steps).min(TEAM);
            config.lookahead = (knob("AHEAD", 0) * 1024 / stage).min(steps - config.stages);
            config.trigger = knob("TRIGGER", 2);
            config.resident_cubes = knob("RESIDENT", 2);
            (config.stages >= steps.min(2)).then_some(config)
        },
    )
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
