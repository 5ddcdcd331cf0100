//! Which cube multiplies what. Every warp of a cube walks through the same *segments*: a tile, and a range of its slices.
//!
//! The first tiles are those that would not fill a wave. Their slices form one sequence, of which each *sharer* takes an
//! even part. The other tiles go whole to the cubes in turn. Where cubes work in pairs, a pair counts as one.

use cubecl::prelude::*;

use super::config::Tiled;
use crate::kernels::{
    collective::cube_index,
    operands::{Setting, setting, token_count},
};

pub const SHARED_TILES: Setting = Setting::Own(0);
pub const SHARERS: Setting = Setting::Own(1);
/// A wave takes all the tokens of a few rows, but no more than this many tiles of them, so that they stay in L2.
const BAND_TILES: usize = 16;

#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Segment {
    pub tile: usize,
    pub first: usize,
    pub end: usize,
    /// The slices of this cube's shared part that come after these.
    left: usize,
    next_whole: usize,
}

/// Where a tile is.
#[derive(CubeType)]
pub struct Place {
    pub matrix: usize,
    /// The number of the cube's part among those of that matrix's rows, and the tile's among those of the tokens.
    pub row_tile: usize,
    pub token_tile: usize,
}

#[cube]
pub fn token_tiles(#[comptime] config: Tiled) -> usize {
    (token_count() + comptime![config.tokens - 1]) / config.tokens
}

/// The number of this cube's part of a tile.
#[cube]
pub fn own_part(tile: usize, #[comptime] config: Tiled) -> usize {
    tile * config.cubes + cube_index(config.target) % config.cubes
}

#[cube]
fn shared_slices(#[comptime] config: Tiled) -> usize {
    setting(SHARED_TILES) as usize * comptime![config.operand.slices()]
}

#[cube]
fn share_start(cube: usize, #[comptime] config: Tiled) -> usize {
    let sharers = setting(SHARERS) as usize;
    min(cube, sharers) * shared_slices(config) / sharers
}

/// The cube that has slice `slice` of a shared tile.
#[cube]
pub fn sharer_of(tile: usize, slice: usize, #[comptime] config: Tiled) -> usize {
    ((tile * comptime![config.operand.slices()] + slice + 1) * setting(SHARERS) as usize - 1) / shared_slices(config)
}

#[cube]
impl Segment {
    pub fn first_of_cube(#[comptime] config: Tiled) -> Segment {
        let (cube, slices) = (cube_index(config.target) / config.cubes, comptime![config.operand.slices()]);
        let start = share_start(cube, config);
        let mut segment = Segment {
            tile: 0usize,
            first: 0usize,
            end: 0usize,
            left: share_start(cube + 1, config) - start,
            next_whole: setting(SHARED_TILES) as usize + cube,
        };
        segment.enter(start / slices, start % slices, config);
        segment
    }

    fn enter(&mut self, shared_tile: usize, first: usize, #[comptime] config: Tiled) {
        let slices = comptime![config.operand.slices()];
        if self.left > 0 {
            self.tile = shared_tile;
            self.first = first;
            self.end = min(first + self.left, slices);
            self.left -= self.end - first;
        } else {
            self.tile = self.next_whole;
            self.first = 0;
            self.end = slices;
            self.next_whole += setting(Setting::Cubes) as usize / config.cubes;
        }
    }

    pub fn advance(&mut self, #[comptime] config: Tiled) {
        self.enter(self.tile + 1, 0usize, config);
    }

    pub fn exists(&self, #[comptime] config: Tiled) -> bool {
        self.tile < token_tiles(config) * comptime![config.row_tiles()]
    }

    pub fn is_whole(&self, #[comptime] config: Tiled) -> bool {
        self.end - self.first == comptime![config.operand.slices()]
    }

    pub fn place(&self, #[comptime] config: Tiled) -> Place {
        let band_tiles = comptime![BAND_TILES * config.row_tiles()];
        let (band_start, within) = (self.tile / band_tiles * BAND_TILES, self.tile % band_tiles);
        let width = min(token_tiles(config) - band_start, BAND_TILES);
        let row = within / width;
        let mut matrix = 0usize;
        let mut row_tile = row;
        #[unroll]
        for index in 1..comptime![config.tiled_matrices()] {
            if row >= comptime![config.row_tiles_before(index)] {
                matrix = index.runtime();
                row_tile = row - comptime![config.row_tiles_before(index)];
            }
        }
        Place { matrix, row_tile: own_part(row_tile, config), token_tile: band_start + within % width }
    }
}
