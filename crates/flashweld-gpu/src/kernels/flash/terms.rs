//! The floats that a launch before the main one has found for each token: in the backward pass the softmax's, and with
//! integer operands their scales and what their means add.
//!
//! They are stored in *lines* of all the batch's tokens, one for each term and head. Hopper's producer brings those of a
//! block's columns to shared memory.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    Flash, Level, Storage,
    scores::Row,
    sizes::{Size, size},
    tile::{Tile, lane_column},
};
use crate::kernels::{
    F2,
    collective::vector2,
    operands::{read, token_count},
    ptx,
};

/// A query's log-sum-exp times [`super::Variant::log_unit`], or +∞ if it sees nothing; and its output times the output's gradient.
pub const LOG_SUM: usize = 0;
pub const DELTA: usize = 1;
/// A token's scale; with zero points, what they add to each element, and the sum of its elements without the mean. A query
/// leaves its offset out of that sum.
pub const SCALE: usize = 0;
pub const OFFSET: usize = 1;
pub const SUM: usize = 2;
/// The first of a token's products with the other operand's means. A key has one for each centred block of each query head.
pub const MEANS: usize = 3;

impl Flash {
    /// The terms of each column.
    pub fn column_terms(&self) -> Vec<usize> {
        match self.variant.integer {
            Some(integer) => {
                let used = [true, integer.zero_points, integer.zero_points, integer.query_means];
                (SCALE..=MEANS).filter(|&term| used[term]).collect()
            }
            None if self.pass.is_transposed() => vec![LOG_SUM, DELTA],
            None => Vec::new(),
        }
    }
}

#[cube]
pub fn row_term(tile: &Tile, row: &Row, term: usize, #[comptime] config: Flash) -> f32 {
    read::<f32>(Role::RowTerms, (term * size(Size::Heads) + row.head) * token_count() + tile.token(row.query, config))
}

/// A term of a key, or of the sequence's last if it is past that.
#[cube]
pub fn column_term(tile: &Tile, key: usize, #[comptime] term: usize, #[comptime] config: Flash) -> f32 {
    let mut line = term * size(Size::TermHeads);
    if comptime![term == MEANS] {
        line += tile.first_head * size(Size::QueryBlocks) + tile.first_query / size(Size::CentredQueries);
    } else {
        line += tile.kv_head;
    }
    let first = if comptime![config.variant.storage == Storage::Packed] {
        tile.key_start
    } else {
        tile.batch * size(Size::Keys)
    };
    let token = min(first + min(key, max(tile.keys, 1usize) - 1), size(Size::TermTokens) - 1);
    read::<f32>(Role::ColumnTerms, line * size(Size::TermTokens) + token)
}

/// The terms of the block at `first_key`.
#[derive(CubeType)]
pub struct Columns {
    pub tile: Tile,
    pub first_key: usize,
    /// Where Hopper has them.
    pub address: u32,
}

#[cube]
impl Columns {
    pub fn in_memory(tile: &Tile, first_key: usize) -> Columns {
        Columns { tile: *tile, first_key, address: 0u32 }
    }

    /// A term of the lane's two columns among the `eight`-th eight.
    pub fn pair(&self, #[comptime] term: usize, #[comptime] eight: usize, #[comptime] config: Flash) -> F2 {
        if comptime![matches!(config.level, Level::Hopper { .. })] {
            let line =
                comptime![config.column_terms().iter().position(|&used| used == term).expect("the term is used")];
            let offset = comptime![4 * (line * config.block + 8 * eight)] + 4 * lane_column();
            F2::reinterpret(ptx::load_shared_2(self.address + offset as u32))
        } else {
            let key = self.first_key + comptime![8 * eight] + lane_column();
            vector2::<f32>(column_term(&self.tile, key, term, config), column_term(&self.tile, key + 1, term, config))
        }
    }
}
