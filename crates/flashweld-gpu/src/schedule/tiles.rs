//! The tile shapes of the attention kernels: the largest that fit each level's registers and shared memory.

use flashweld_core::attention::Algorithm;

use crate::{
    Target,
    kernels::flash::{Flash, Level, Variant},
};

/// The widest slice of values whose sums fit a lane's registers, with matrix instructions and without.
const MATRIX_SLICE: usize = 256;
const PORTABLE_SLICE: usize = 128;
/// The portable level leaves room for a second cube on a large multiprocessor.
const PORTABLE_BYTES: usize = 110 << 10;
/// The registers that a `wgmma` lane has for its tiles.
const TILE_REGISTERS: usize = 192;
const MAX_BLOCK: usize = 128;
/// With 128 keys, the code that applies a mask spills.
const MAX_MASKED_BLOCK: usize = 96;
const MAX_STAGES: usize = 4;
/// The rows of the swizzle's pattern, which a copy must not start within.
const SWIZZLE_ROWS: usize = 8;

pub(super) fn shape(
    variant: Variant,
    algorithm: Algorithm,
    matrices: bool,
    subtiled: bool,
    pipelined: bool,
    target: Target,
) -> Flash {
    let slice = |widest: usize| variant.v_dim.div_ceil(variant.v_dim.div_ceil(widest)).next_multiple_of(16);
    let base = Flash {
        variant,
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
        Algorithm::Flash if matrices => {
            let whole_pieces = variant.page_tokens().is_none_or(|tokens| tokens.is_multiple_of(SWIZZLE_ROWS));
            if target.has_wgmma() && whole_pieces { hopper(base, subtiled) } else { mma(base, subtiled) }
        }
        Algorithm::Flash | Algorithm::Tiled => {
            let passes = if algorithm == Algorithm::Tiled { 2 } else { 1 };
            let base =
                Flash { warps: if subtiled { 8 } else { 4 }, slice: slice(PORTABLE_SLICE), pipelined: false, ..base };
            let chunks = (1..=variant.qk_dim).map(|count| variant.qk_dim.div_ceil(count).next_multiple_of(4));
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

fn hopper(base: Flash, subtiled: bool) -> Flash {
    let Flash { variant, slice, pipelined, .. } = base;
    let masked = variant.mask.is_some();
    // A lane holds its outputs, a block's scores, the last block's probabilities, and its mask.
    let registers = move |block: usize| slice / 2 + block / 2 + block / 4 + if masked { block / 4 } else { 0 };
    // A mask is read 32 keys at a time.
    let blocks = if masked { (32..=MAX_MASKED_BLOCK).rev().step_by(32) } else { (32..=MAX_BLOCK).rev().step_by(16) };
    let candidates = blocks.filter(|&block| registers(block) <= TILE_REGISTERS).flat_map(|block| {
        // Without pipelining, ptxas 13.0 gives the queries' registers to the probabilities, though the next block needs them.
        let queries_in_registers = pipelined && registers(block) + variant.qk_dim / 4 <= TILE_REGISTERS;
        let depths = if pipelined { 2..=MAX_STAGES } else { 1..=1 };
        let warps = if subtiled { 8 } else { 4 };
        depths.rev().map(move |stages| Flash {
            level: Level::Hopper { stages, queries_in_registers },
            warps,
            block,
            ..base
        })
    });
    first_that_fits(candidates, usize::MAX)
}
