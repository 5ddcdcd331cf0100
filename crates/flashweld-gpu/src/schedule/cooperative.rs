//! Chooses the tiles of a projection on cooperative matrices.

use flashweld_core::{
    Error, Result,
    attention::Dtype,
    layout::Layout,
    op::{MatmulKernel, Projection, Rounding, Tiling},
    operand::Role,
};

use super::{Launch, Schedule, tiled::add_staging};
use crate::{
    Target,
    kernels::{
        Program,
        epilogue::Ending,
        tiled::{
            Operand,
            cooperative::{JoinSplits, SPLITS, Tiles},
        },
    },
};

/// Up to here two passes of the streaming kernel take no longer than the launches around the tiles.
const STREAMING_TOKENS: usize = 8;
/// The tokens and the rows of each tile, the best for its tokens first, with those of its slots.
const SHAPES: [([usize; 2], [usize; 2]); 7] = [
    ([128, 128], [64, 32]),
    ([64, 64], [32, 32]),
    ([64, 128], [32, 32]),
    ([32, 128], [32, 16]),
    ([32, 64], [32, 16]),
    ([16, 128], [16, 16]),
    ([16, 64], [16, 16]),
];
/// A shorter split costs more to start and to join than it gains.
const LEAST_STEPS: usize = 4;
const MAX_SPLITS: usize = 16;

/// The kernels that are worth timing, beginning with the default. A tiling's `sharers` are the splits of the columns.
pub(super) fn kernels(projection: &Projection, target: Target) -> Vec<MatmulKernel> {
    let tokens = projection.tokens;
    let widest = tokens.next_power_of_two().clamp(16, 128);
    let shapes = SHAPES.into_iter().filter(|(tile, _)| (widest.min(64)..=widest).contains(&tile[0]));
    let configs =
        shapes.filter_map(|([tokens, rows], _)| configure(projection, Tiling { rows, tokens, sharers: 1 }, target));
    let tilings = configs.flat_map(|config| {
        let tiles = config.row_tiles() * tokens.div_ceil(config.tile[0]);
        // Small tiles wait for memory, which more cubes hide.
        let cubes = target.processors * if config.tile[0] < 128 { 2 } else { 1 };
        let most = (config.steps() / LEAST_STEPS).clamp(1, MAX_SPLITS);
        let mut splits = [cubes, 2 * cubes, 4 * cubes].map(|cubes| (cubes / tiles).clamp(1, most)).to_vec();
        splits.dedup();
        splits.into_iter().map(move |sharers| Tiling { rows: config.tile[1], tokens: config.tile[0], sharers })
    });
    let mut kernels: Vec<_> = tilings.map(MatmulKernel::Tiled).collect();
    if !kernels.is_empty() && tokens <= 2 * STREAMING_TOKENS {
        kernels.insert(usize::from(tokens > STREAMING_TOKENS), MatmulKernel::Streaming);
    }
    kernels
}

fn configure(projection: &Projection, tiling: Tiling, target: Target) -> Option<Tiles> {
    let (tile, slot) = SHAPES.into_iter().find(|(tile, _)| *tile == [tiling.tokens, tiling.rows])?;
    let base = Tiles {
        matrices: std::array::from_fn(|index| projection.matrices.get(index).copied()),
        operand: Operand { dtype: Dtype::F16, ..Operand::of(&projection.matrices) },
        ending: Ending::new(projection.epilogue, projection.matrices[0].rows),
        tile,
        slot,
        is_split: tiling.sharers > 1,
        target,
    };
    let exact = projection.matrices.iter().any(|matrix| matrix.layout() == Layout::F32);
    let fits = base.shared_bytes() <= target.shared_bytes && base.units() <= target.max_units;
    (!exact && fits && (1..=base.steps().min(MAX_SPLITS)).contains(&tiling.sharers)).then_some(base)
}

pub(super) fn schedule(projection: &Projection, tiling: Tiling, target: Target) -> Result<Schedule> {
    let config = configure(projection, tiling, target).ok_or_else(|| Error::Descriptor {
        op: "matmul",
        reason: format!("this GPU has no kernel with {tiling:?} for these matrices"),
    })?;
    let (tokens, splits) = (projection.tokens, tiling.sharers);
    let mut schedule = Schedule { rounding: Some(Rounding::F16), ..Schedule::default() };
    let mut scratch = add_staging(&mut schedule, projection, config.operand, 1, target);
    if config.is_split {
        let pairs = splits * tokens.next_multiple_of(tiling.tokens) * config.pairs();
        scratch.push((Role::Scratch, schedule.reserve(pairs * size_of::<[f32; 2]>())));
    }
    let complete =
        |launch: Launch| launch.with(SPLITS, splits as u32).ending_with(projection.epilogue).redirect(&scratch);
    let tiles = config.row_tiles() * tokens.div_ceil(tiling.tokens);
    schedule.launches.push(complete(Launch::new(config, tiles * splits, tokens)));
    schedule
        .launches
        .extend(config.is_split.then(|| complete(Launch::plain(JoinSplits(config), config.pairs(), tokens))));
    schedule.description = format!(
        "cooperative matrices on {tiles} tiles of {} rows × {} tokens, with {splits} splits of the columns",
        tiling.rows, tiling.tokens
    );
    Ok(schedule)
}
