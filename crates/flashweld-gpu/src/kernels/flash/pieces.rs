//! The f32 sums of the queries' gradient in [one pass](super::Pass::All), and the launch that rounds them.
//!
//! They are kept in *pieces* of 64 queries by 64 dimensions, each as a warpgroup holds it. A block of queries has two.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    Flash,
    gradient::store_gradient,
    scores::lane_rows,
    sizes::{Size, Tensor, size},
    tile::Tile,
};
use crate::kernels::{
    F4, Program,
    collective::{cube_index, unit},
    operands::read,
    ptx::{self, warpgroup::WARPGROUP},
};

/// Where the pieces are, and the count of the tiles that have added to each.
pub const SUMS: Role = Role::Part(0);
pub const ARRIVALS: Role = Role::Part(1);
pub const PIECE_SIDE: usize = 64;
pub const PIECE_BYTES: usize = PIECE_SIDE * PIECE_SIDE * size_of::<f32>();
/// The vectors that a unit has of a piece.
pub const PIECE_VECTORS: usize = PIECE_BYTES / 16 / WARPGROUP;

/// The queries that make two pieces at a head dimension.
pub const fn block_queries(dim: usize) -> usize {
    2 * PIECE_SIDE * PIECE_SIDE / dim
}

/// The first piece of a query's block. `lane` counts the heads of all the sequences.
#[cube]
pub fn first_piece(lane: usize, queries: usize, query: usize, #[comptime] config: Flash) -> u32 {
    let block = comptime![block_queries(config.variant.qk_dim)];
    2 * (lane * ((queries + comptime![block - 1]) / block) + query / block) as u32
}

/// How many tiles of keys visit the block at `query` before this one.
#[cube]
pub fn turn_of(tile: &Tile, query: usize, #[comptime] config: Flash) -> u32 {
    let first_key = max(query as i32 - tile.shift - size(Size::After) as i32, 0i32) as usize;
    (tile.first_query / comptime![config.tile_rows()] - first_key / comptime![config.tile_rows()]) as u32
}

/// A cube takes a piece. It is laid out like a kernel of the queries' gradient, whose tiles and slices are pieces.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RoundPieces(pub Flash);

impl Program for RoundPieces {
    fn name(&self) -> &'static str {
        "round_pieces"
    }

    fn units(&self) -> usize {
        WARPGROUP
    }

    fn expand(&self, scope: &Scope) {
        round_pieces::expand(scope, self.0);
    }
}

/// A piece that no tile visited holds anything, but its queries see no key, and so get zeros.
#[cube]
fn round_pieces(#[comptime] config: Flash) {
    let tile = Tile::new(cube_index(config.target), config);
    let within = tile.first_query % comptime![block_queries(config.variant.qk_dim)] + tile.first_dim;
    let lane = tile.batch * size(Size::Heads) + tile.first_head;
    let piece = first_piece(lane, tile.queries, tile.first_query, config) as usize + within / PIECE_SIDE;
    ptx::take_turn(config.target);
    let mut sums = Array::<f32>::new(comptime![4 * PIECE_VECTORS]);
    #[unroll]
    for vector in 0..PIECE_VECTORS {
        let four = read::<F4>(SUMS, (piece * PIECE_VECTORS + vector) * WARPGROUP + unit());
        #[unroll]
        for index in 0..4usize {
            sums[comptime![4 * vector + index]] = four.extract(index);
        }
    }
    store_gradient(&tile, &lane_rows(&tile, config), &sums, Tensor::Output, config);
}
