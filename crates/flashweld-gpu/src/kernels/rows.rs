//! Kernels that read a matrix one row at a time: the embedding lookup, and the naive matmul of the benchmarks.

use cubecl::prelude::*;
use flashweld_core::{
    MatrixShape,
    layout::{CHUNK_GROUPS, TILE_ROWS},
    operand::Role,
};

use super::{
    Program, U4,
    collective::{not_a_number, token_and_item},
    operands::{operand, read},
    ptx,
    weights::{Fragment, QUAD_ROWS, RowGroup, TILE_QUADS, chunk_groups, chunk_start},
};
use crate::Target;

#[cube]
fn load_row_group(row: usize, group: usize, #[comptime] matrix: MatrixShape, #[comptime] target: Target) -> RowGroup {
    let chunk = group / CHUNK_GROUPS;
    let start = chunk_start(row / TILE_ROWS, chunk, matrix);
    let place = group % CHUNK_GROUPS * TILE_QUADS + row % TILE_ROWS / QUAD_ROWS;
    let packed = operand::<U4>(comptime![Role::Matrix(0)]);
    Fragment::load(&packed, start, chunk_groups(chunk, matrix), place, comptime![matrix.layout()], target)
        .row(row % QUAD_ROWS)
}

/// Looks up a row for each token, with a unit for each group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Embed {
    /// The piece of the table that starts at `first_row`. Later pieces overwrite the NaNs that it gives their rows.
    pub matrix: MatrixShape,
    pub first_row: usize,
    pub target: Target,
}

impl Program for Embed {
    fn name(&self) -> &'static str {
        "embed"
    }

    fn expand(&self, scope: &Scope) {
        embed::expand(scope, self.matrix, self.first_row, self.target);
    }
}

#[cube]
fn embed(#[comptime] matrix: MatrixShape, #[comptime] first_row: usize, #[comptime] target: Target) {
    let (groups, width) = comptime![(matrix.layout().groups(matrix.columns), matrix.layout().group_columns())];
    let (token, group) = token_and_item(groups, target);
    ptx::take_turn(target);
    let wanted = read::<u32>(Role::Tokens, token) as usize;
    if group < groups && wanted >= first_row {
        let row = wanted - first_row;
        let weights = load_row_group(min(row, comptime![matrix.rows - 1]), group, matrix, target);
        let mut output = operand::<f32>(Role::Output);
        #[unroll]
        for column in 0..width {
            if group * width + column < matrix.columns {
                let value = select(row < matrix.rows, weights.weight(column), not_a_number());
                output[token * matrix.columns + group * width + column] = value;
            }
        }
    }
}

/// A matmul with a unit for each output.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Naive {
    pub matrix: MatrixShape,
    pub target: Target,
}

impl Program for Naive {
    fn name(&self) -> &'static str {
        "naive_matmul"
    }

    fn expand(&self, scope: &Scope) {
        naive::expand(scope, self.matrix, self.target);
    }
}

#[cube]
fn naive(#[comptime] matrix: MatrixShape, #[comptime] target: Target) {
    let (groups, width) = comptime![(matrix.layout().groups(matrix.columns), matrix.layout().group_columns())];
    let (token, row) = token_and_item(matrix.rows, target);
    ptx::take_turn(target);
    if row < matrix.rows {
        let input = operand::<f32>(Role::Input);
        let mut sum = 0.0f32;
        for group in 0..groups {
            let weights = load_row_group(row, group, matrix, target);
            let mut group_sum = 0.0f32;
            #[unroll]
            for column in 0..width {
                if group * width + column < matrix.columns {
                    group_sum =
                        fma(weights.weight(column), input[token * matrix.columns + group * width + column], group_sum);
                }
            }
            sum += group_sum;
        }
        let mut output = operand::<f32>(Role::Output);
        output[token * matrix.rows + row] = sum;
    }
}
