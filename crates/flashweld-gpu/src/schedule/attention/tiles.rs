//! The tile shapes of the attention kernels: the largest that fit each level's registers and shared memory.

use flashweld_core::attention::Algorithm;

use crate::{
    Target,
    kernels::flash::{Flash, KeyMeans, Level, Pass, Variant, sizes::Tensor},
    kernels::ptx::warpgroup::BOX_COLUMNS,
};

/// The widest slice of values whose sums fit a lane's registers, with matrix instructions and without.
const MATRIX_SLICE: usize = 256;
const PORTABLE_SLICE: usize = 128;
/// The portable level leaves room for a second cube on a large multiprocessor.
const PORTABLE_BYTES: usize = 110 << 10;
/// The registers that a `wgmma` lane has for its tiles.
const TILE_REGISTERS: usize = 192;
/// The same when there are three consumers.
const THIRD_REGISTERS: usize = 128;
/// The same with `mma.sync`, which also loads its operands to registers.
const MMA_REGISTERS: usize = 168;
const MAX_BLOCK: usize = 128;
/// With 128 keys, the code that applies a mask spills.
const MAX_MASKED_BLOCK: usize = 96;
const MAX_STAGES: usize = 4;
/// The rows of the swizzle's pattern, which a copy must not start within.
const SWIZZLE_ROWS: usize = 8;

pub(super) fn shape(
    variant: Variant,
    pass: Pass,
    algorithm: Algorithm,
    matrices: bool,
    subtiled: bool,
    pipelined: bool,
    target: Target,
) -> Flash {
    let dims = if pass.has_partner() { variant.qk_dim } else { variant.v_dim };
    // A slice of the keys in shared memory starts with a box.
    let step = if pass.has_partner() && dims > MATRIX_SLICE { BOX_COLUMNS } else { 16 };
    let slice = |widest: usize| dims.div_ceil(dims.div_ceil(widest)).next_multiple_of(step);
    let base = Flash {
        variant,
        pass,
        level: Level::Mma,
        warps: 4,
        subtiles: 1,
        block: 16,
        slice: slice(MATRIX_SLICE),
        pipelined,
        target,
    };
    match algorithm {
        Algorithm::Naive => Flash { level: Level::Naive, slice: variant.v_dim, pipelined: false, ..base },
        Algorithm::Flash if matrices && target.cooperative.is_some() => {
            let base = Flash { level: Level::Cooperative, slice: slice(PORTABLE_SLICE), pipelined: false, ..base };
            let with_rows = |warps| [32, 16].map(|block| Flash { warps, block, ..base });
            first_that_fits([if subtiled { 8 } else { 4 }, 4].into_iter().flat_map(with_rows), usize::MAX)
        }
        Algorithm::Flash if matrices => {
            let whole_pieces = variant.page_tokens().is_none_or(|tokens| tokens.is_multiple_of(SWIZZLE_ROWS));
            match (target.has_wgmma() && whole_pieces, pass == Pass::Forward) {
                (true, true) => hopper(base, 1 + usize::from(subtiled)),
                (true, false) => hopper_backward(base, subtiled),
                (false, true) => mma(base, subtiled),
                (false, false) => mma_backward(base, subtiled),
            }
        }
        Algorithm::Flash | Algorithm::Tiled => {
            let passes = if algorithm == Algorithm::Tiled { 2 } else { 1 };
            let base =
                Flash { warps: if subtiled { 8 } else { 4 }, slice: slice(PORTABLE_SLICE), pipelined: false, ..base };
            let longest = if pass.has_partner() { variant.qk_dim.max(variant.v_dim) } else { variant.qk_dim };
            let chunks = (1..=longest).map(|count| longest.div_ceil(count).next_multiple_of(4));
            first_that_fits(
                chunks.map(|chunk| Flash { level: Level::Portable { chunk, passes }, ..base }),
                PORTABLE_BYTES,
            )
        }
    }
}

fn first_that_fits(mut candidates: impl Iterator<Item = Flash>, most_bytes: usize) -> Flash {
    candidates
        .find(|config| config.shared_bytes() <= config.target.shared_bytes.min(most_bytes))
        .expect("the smallest tile of each level fits every device of that level")
}

fn mma(base: Flash, subtiled: bool) -> Flash {
    let wanted = match (subtiled, base.slice <= 128) {
        (false, _) => (4, 1),
        (true, true) => (4, 2),
        (true, false) => (8, 1),
    };
    let longest = if base.slice <= 64 && base.variant.mask.is_none() { MAX_BLOCK } else { 64 };
    let with_rows = |(warps, subtiles)| [longest, 64, 32].map(|block| Flash { warps, subtiles, block, ..base });
    first_that_fits([wanted, (4, 1), (2, 1)].into_iter().flat_map(with_rows), usize::MAX)
}

/// A subtiled kernel with a third consumer, whose products hide more of the softmax, if that leaves it enough registers.
pub(super) fn with_third_consumer(subtiled: Flash) -> Option<Flash> {
    let Variant { mask, dropout, soft_cap, alibi, integer, qk_dim, v_dim, .. } = subtiled.variant;
    let plain = mask.is_none() && !(dropout || soft_cap || alibi) && (integer.is_none() || subtiled.defers_factors());
    let is_hopper = matches!(subtiled.level, Level::Hopper { .. }) && subtiled.pass == Pass::Forward;
    (is_hopper && subtiled.pipelined && plain && qk_dim.max(v_dim) <= 128).then(|| hopper(subtiled, 3))
}

fn hopper(base: Flash, consumers: usize) -> Flash {
    let Flash { variant, slice, pipelined, .. } = base;
    let most_registers = if consumers > 2 { THIRD_REGISTERS } else { TILE_REGISTERS };
    let masked = variant.mask.is_some();
    // A lane holds its outputs, a block's scores, the last block's probabilities, and its mask.
    let registers = move |block: usize| slice / 2 + block / 2 + block / 4 + if masked { block / 4 } else { 0 };
    // A mask is read 32 keys at a time.
    let blocks = if masked { (32..=MAX_MASKED_BLOCK).rev().step_by(32) } else { (32..=MAX_BLOCK).rev().step_by(16) };
    // No block may have keys with two means, or two scales where it takes one.
    let aligned = variant.integer.is_some_and(|integer| integer.block_scales || integer.key_means == KeyMeans::Scores);
    let candidates = blocks
        .filter(|&block| registers(block) <= most_registers && (block.is_power_of_two() || !aligned))
        .flat_map(|block| {
            // Without pipelining, ptxas 13.0 gives the queries' registers to the probabilities, though the next block needs them.
            let queries_in_registers = pipelined
                && consumers <= 2
                && variant.integer.is_none_or(|integer| integer.block_scales)
                && registers(block) + variant.qk_dim / 4 <= TILE_REGISTERS;
            let depths = if pipelined { consumers.max(2)..=MAX_STAGES } else { 1..=1 };
            depths.rev().map(move |stages| Flash {
                level: Level::Hopper { stages, queries_in_registers },
                warps: 4 * consumers,
                block,
                ..base
            })
        });
    first_that_fits(candidates, usize::MAX)
}

/// The registers of a lane's gradients, of a block's two products, and of what its options keep beside them.
fn backward_registers(config: &Flash) -> usize {
    let Variant { soft_cap, dropout, mask, .. } = config.variant;
    let second = if config.pass.has_second_output() { config.width(Tensor::SecondOutput) } else { 0 };
    let quarters = if config.pass.has_partner() { 4 } else { 3 }
        + 2 * usize::from(soft_cap)
        + usize::from(dropout || mask.is_some());
    (config.slice + second) / 2 + config.block * quarters / 4
}

fn mma_backward(base: Flash, subtiled: bool) -> Flash {
    let depths = if base.pipelined { &[true, false][..] } else { &[false] };
    let candidates = [if subtiled { 8 } else { 4 }, 4, 2].into_iter().flat_map(|warps| {
        [64, 32, 16]
            .into_iter()
            .flat_map(move |block| depths.iter().map(move |&pipelined| Flash { warps, block, pipelined, ..base }))
    });
    first_that_fits(
        candidates.filter(|config| config.block == 16 || backward_registers(config) <= MMA_REGISTERS),
        usize::MAX,
    )
}

fn hopper_backward(base: Flash, subtiled: bool) -> Flash {
    let depths = if base.pipelined { 2..=MAX_STAGES } else { 1..=1 };
    let candidates = [if subtiled { 8 } else { 4 }, 4].into_iter().flat_map(|warps| {
        let depths = depths.clone();
        (16..=MAX_BLOCK).rev().step_by(16).flat_map(move |block| {
            let level = |stages| Level::Hopper { stages, queries_in_registers: false };
            depths.clone().rev().map(move |stages| Flash { level: level(stages), warps, block, ..base })
        })
    });
    first_that_fits(candidates.filter(|config| backward_registers(config) <= TILE_REGISTERS), usize::MAX)
}
