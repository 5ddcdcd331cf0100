//! The main loop from sm_80: `cp.async` into shared memory, `ldmatrix` out of it, and `mma.sync`.
//!
//! A warp has one or two subtiles, which share each load of K and V. With pipelining, a block's values arrive during
//! its first product, and the next block's keys during its softmax and second product.

mod backward;

use cubecl::prelude::*;

use super::{
    Flash, Pass, SUBTILE_ROWS,
    dropout::drop_some,
    integer::{fetch_scales, restore, row_terms},
    output::store_tile,
    scores::{adjust, fetch_mask, lane_rows},
    sizes::Tensor,
    softmax::{Softmax, as_operands},
    terms::Columns,
    tile::Tile,
};
use crate::kernels::{
    F4, U4,
    collective::{cube_index, filled, unit, vector2, vector4},
    operands::operand,
    ptx,
};

/// One of the tiles in shared memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Staged {
    rows: usize,
    /// The 16-byte vectors of a row, with zeros past the head's dimension.
    vectors: usize,
    /// Its first byte.
    offset: usize,
}

impl Staged {
    fn of(tensor: Tensor, config: &Flash) -> Self {
        let before = match tensor {
            Tensor::Partner => Some(Tensor::Queries),
            Tensor::Keys => Some(if config.pass.has_partner() { Tensor::Partner } else { Tensor::Queries }),
            Tensor::Values => Some(Tensor::Keys),
            _ => None,
        };
        Self {
            rows: if tensor.is_resident() { config.tile_rows() } else { config.block },
            vectors: config.width(tensor) / 8,
            offset: before.map_or(0, |before| Self::of(before, config).end()),
        }
    }

    /// The bytes of a block's keys and values.
    fn block_bytes(config: &Flash) -> usize {
        Self::of(Tensor::Values, config).end() - Self::of(Tensor::Keys, config).offset
    }

    /// One more vector puts eight rows in eight different groups of banks.
    fn row_bytes(&self) -> usize {
        16 * (self.vectors + 1)
    }

    fn end(&self) -> usize {
        self.offset + self.rows * self.row_bytes()
    }
}

pub fn shared_bytes(config: &Flash) -> usize {
    let second_stage = config.pass != Pass::Forward && config.pipelined;
    Staged::of(Tensor::Values, config).end() + usize::from(second_stage) * Staged::block_bytes(config)
}

/// Starts to copy the tile's queries, or the block at `first_key`. Rows that do not exist become zeros.
///
/// Eight lanes share a row, so that a lane finds few rows and copies several vectors of each.
#[cube]
fn stage(base: u32, tile: &Tile, first_key: usize, #[comptime] tensor: Tensor, #[comptime] config: Flash) {
    let (staged, dims, sweep) = comptime![(Staged::of(tensor, &config), config.dims(tensor), 4 * config.warps)];
    let first_vector =
        unit() % 8 + if comptime![config.is_sliced(tensor)] { tile.first_dim / 8 } else { 0usize.runtime() };
    let to = base + (comptime![staged.offset] + unit() / 8 * comptime![staged.row_bytes()] + unit() % 8 * 16) as u32;
    #[unroll]
    for round in 0..comptime![staged.rows.div_ceil(sweep)] {
        let row = unit() / 8 + comptime![round * sweep];
        let (start, live) = tile.source_row(tensor, first_key, row, config);
        let from = ptx::global_address::<u16>(&operand::<u16>(comptime![tensor.role()]), start + 8 * first_vector);
        #[unroll]
        for group in 0..comptime![staged.vectors.div_ceil(8)] {
            let in_row =
                comptime![8 * group + 8 <= staged.vectors] || unit() % 8 + comptime![8 * group] < staged.vectors;
            if in_row && (comptime![staged.rows % sweep == 0] || row < staged.rows) {
                let in_head = comptime![dims % (8 * staged.vectors) == 0]
                    || first_vector + comptime![8 * group] < comptime![dims / 8];
                let offset = comptime![(round * sweep * staged.row_bytes() + 128 * group) as u32];
                ptx::copy_16_bytes(to + offset, from + comptime![128 * group as u64], live && in_head);
            }
        }
    }
    ptx::commit_copies();
}

/// Waits for the cube's copies. After it, nobody still reads what was read before it.
#[cube]
fn await_copies() {
    ptx::wait_for_copies();
    sync_cube();
}

/// `sums[first..first + 8] += a × b`, for the 16 columns of `b`. Sums of `integers` are the bits of the floats.
#[cube]
fn multiply(
    sums: &mut Array<f32>,
    a: U4,
    b: U4,
    #[comptime] first: usize,
    #[comptime] integers: bool,
    #[comptime] config: Flash,
) {
    #[unroll]
    for half in 0..2usize {
        let at = comptime![first + 4 * half];
        let before =
            vector4::<f32>(sums[at], sums[comptime![at + 1]], sums[comptime![at + 2]], sums[comptime![at + 3]]);
        let columns = vector2::<u32>(b.extract(comptime![2 * half]), b.extract(comptime![2 * half + 1]));
        let after = if integers {
            F4::reinterpret(ptx::mma_bytes(a, columns, U4::reinterpret(before)))
        } else {
            ptx::mma(a, columns, before, config.variant.dtype)
        };
        #[unroll]
        for index in 0..4usize {
            sums[comptime![at + index]] = after.extract(index);
        }
    }
}

/// The address that a lane gives `ldmatrix` for the first 16 × 16 elements of a tile. The four 8 × 8 matrices go down
/// first, or across first.
#[cube]
fn lane_address(base: u32, first_row: usize, #[comptime] staged: Staged, #[comptime] down_first: bool) -> u32 {
    let (first, second) = (unit() / 8 % 2, unit() / 16 % 2);
    let (down, across) = if down_first { (first, second) } else { (second, first) };
    base + (comptime![staged.offset]
        + (first_row + unit() % 8 + 8 * down) * comptime![staged.row_bytes()]
        + 16 * across) as u32
}

/// A resident tensor at `base` times the block of what it is multiplied by, in the stage at `own`.
#[cube]
fn dots(base: u32, own: u32, #[comptime] tensor: Tensor, #[comptime] config: Flash) -> Array<f32> {
    let (resident, streamed) = comptime![(Staged::of(tensor, &config), Staged::of(tensor.streamed(), &config))];
    let left_address = lane_address(base, unit() / 32 * comptime![config.subtiles * SUBTILE_ROWS], resident, true);
    let right_address = lane_address(own, 0usize, streamed, false);
    let mut sums = filled::<f32>(0.0f32, comptime![config.lane_scores()]);
    #[unroll]
    for step in 0..comptime![resident.vectors / 2] {
        let mut left = Array::<U4>::new(config.subtiles);
        #[unroll]
        for subtile in 0..config.subtiles {
            left[subtile] = ptx::load_matrices(left_address + comptime![offset(&resident, subtile, step)], false);
        }
        #[unroll]
        for sixteen in 0..comptime![config.block / 16] {
            let right = ptx::load_matrices(right_address + comptime![offset(&streamed, sixteen, step)], false);
            #[unroll]
            for subtile in 0..config.subtiles {
                let first = comptime![subtile * config.block / 2 + 8 * sixteen];
                multiply(&mut sums, left[subtile], right, first, comptime![config.variant.integer.is_some()], config);
            }
        }
    }
    sums
}

/// `sums += weights × block`, for `width` columns of a streamed tensor in the stage at `own`.
#[cube]
fn mix(
    sums: &mut Array<f32>,
    weights: &Array<f32>,
    own: u32,
    #[comptime] tensor: Tensor,
    #[comptime] width: usize,
    #[comptime] config: Flash,
) {
    let staged = comptime![Staged::of(tensor, &config)];
    let address = lane_address(own, 0usize, staged, true);
    let mut operands = Array::<U4>::new(comptime![config.lane_scores() / 8]);
    as_operands(weights, &mut operands, config);
    #[unroll]
    for step in 0..comptime![config.block / 16] {
        #[unroll]
        for sixteen in 0..comptime![width / 16] {
            let right = ptx::load_matrices(address + comptime![offset(&staged, step, sixteen)], true);
            #[unroll]
            for subtile in 0..config.subtiles {
                let left = operands[comptime![subtile * config.block / 16 + step]];
                multiply(sums, left, right, comptime![subtile * width / 2 + 8 * sixteen], false, config);
            }
        }
    }
}

#[cube]
pub fn attend(#[comptime] config: Flash) {
    let item = cube_index(config.target);
    ptx::take_turn(config.target);
    let tile = Tile::new(item, config);
    if tile.blocks == 0 {
        terminate!();
    }
    let base =
        ptx::shared_address::<U4>(&Shared::<[U4]>::new_aligned_slice(comptime![shared_bytes(&config) / 16], 128usize));
    if comptime![config.pass == Pass::Forward] {
        forward(base, &tile, config);
    } else {
        backward::run(base, &tile, config);
    }
}

#[cube]
fn forward(base: u32, tile: &Tile, #[comptime] config: Flash) {
    stage(base, tile, 0usize, Tensor::Queries, config);
    stage(base, tile, tile.first_block * config.block, Tensor::Keys, config);
    let rows = lane_rows(tile, config);
    let terms = row_terms(tile, &rows, config);
    let mut softmax = Softmax::new(config);
    let mut outputs = filled::<f32>(0.0f32, comptime![config.lane_outputs()]);
    let end = (tile.first_block + tile.blocks) * config.block;
    for first_key in range_stepped(tile.first_block * config.block, end, config.block) {
        await_copies();
        stage(base, tile, first_key, Tensor::Values, config);
        if comptime![!config.pipelined] {
            await_copies();
        }
        let fetched = fetch_mask(&rows, first_key, config);
        let mut scores = dots(base, base, Tensor::Queries, config);
        await_copies();
        if first_key + config.block < end {
            stage(base, tile, first_key + config.block, Tensor::Keys, config);
        }
        if comptime![!config.pipelined] {
            await_copies();
        }

        let columns = Columns::in_memory(tile, first_key);
        let factors = restore(&mut scores, &rows, &terms, &fetch_scales(&columns, config), &columns, config);
        adjust(&mut scores, &rows, &fetched, first_key, config);
        softmax.step(&mut scores, &factors, config);
        softmax.rescale(&mut outputs, config);
        drop_some(&mut scores, &rows, first_key, config);
        mix(&mut outputs, &scores, base, Tensor::Values, config.slice, config);
    }
    store_tile(tile, &rows, &softmax, &outputs, config);
}

/// The bytes from a tile's start to its 16 × 16 elements that are `down` and `across`.
fn offset(staged: &Staged, down: usize, across: usize) -> u32 {
    (16 * down * staged.row_bytes() + 32 * across) as u32
}
