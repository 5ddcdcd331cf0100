//! The tile shapes of the attention kernels: the largest that fit each level's registers and shared memory.

use flashweld_core::attention::Algorithm;

use crate::{
    Target,
    kernels::flash::{Flash, Level, Variant},
    knob,
};

/// The widest slice of values whose sums fit a lane's registers, with matrix instructions and without.
const MATRIX_SLICE: usize = 256;
const PORTABLE_SLICE: usize = 128;
/// The portable level leaves room for a second cube on a large multiprocessor.
const PORTABLE_BYTES: usize = 110 << 10;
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
        tweak: knob("TWEAK", 0),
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

/// A mask is read 32 keys at a time.
fn suits_mask(config: &Flash) -> bool {
    config.variant.mask.is_none() || config.block.is_multiple_of(32)
}

fn mma(base: Flash, subtiled: bool) -> Flash {
    let narrow = base.slice <= 128;
    let (warps, subtiles) = match (subtiled, narrow) {
        (false, _) => (4, 1),
        (true, true) => (4, 2),
        (true, false) => (8, 1),
    };
    let (warps, subtiles) = (knob("WARPS", warps), knob("SUBTILES", subtiles));
    let longest = knob("BLOCK", if base.slice <= 64 && base.variant.mask.is_none() { 128 } else { 64 });
    let with_rows = |(warps, subtiles)| [128, 64, 32].map(|block| Flash { warps, subtiles, block, ..base });
    let candidates = [(warps, subtiles), (4, 1), (2, 1)].into_iter().flat_map(with_rows);
    first_that_fits(candidates.filter(|config| config.block <= longest), usize::MAX)
}

fn hopper(base: Flash, subtiled: bool) -> Flash {
    let Flash { variant, slice, .. } = base;
    let consumers = if subtiled { knob("CONSUMERS", 2) } else { 1 };
    let stages = knob("STAGES", if base.pipelined { 2 } else { 1 });
    let registers = if consumers == 3 { 124 } else { 192 + 16 * usize::from(variant.mask.is_none()) };
    // A lane holds its outputs, a block's scores, the last block's probabilities, and perhaps its mask.
    let in_use =
        move |block: usize| slice / 2 + block / 2 + block / 4 + if variant.mask.is_some() { block / 4 } else { 0 };
    let longest = knob("BLOCK", 128);
    let candidates = (2..=longest / 16)
        .rev()
        .map(|sixteens| 16 * sixteens)
        .filter(|&block| in_use(block) <= registers || knob("FORCE", 0) == 1)
        .map(|block| {
            let queries_in_registers = knob("QREG", (in_use(block) + variant.qk_dim / 4 <= registers - 16).into()) == 1;
            Flash { level: Level::Hopper { stages, queries_in_registers }, warps: 4 * consumers, block, ..base }
        });
    first_that_fits(candidates.filter(suits_mask), usize::MAX)
}
