//! Writes a tile's results: to the output, or, where the keys are split, to records in the workspace.

use cubecl::prelude::*;
use flashweld_core::{attention::Dtype, operand::Role};

use super::{
    Flash, Variant,
    scores::Row,
    sizes::{Size, Tensor, size},
    softmax::{Denominator, Softmax, close_row},
    tile::{Tile, lane_column},
};
use crate::Target;
use crate::kernels::{
    U4,
    cast::store_element,
    collective::{Reduce, across_lanes, transpose_in_fours, unit},
    operands::operand,
    ptx,
};

impl Variant {
    /// The floats of a row's result over one split: its output, then the level and the sum of its denominator.
    pub fn record(&self) -> usize {
        self.v_dim + 2
    }
}

/// The first record of a head of a token, which is counted over the whole batch.
#[cube]
pub fn first_record(token: usize, head: usize, #[comptime] variant: Variant) -> usize {
    (token * size(Size::Heads) + head) * size(Size::Splits) * comptime![variant.record()]
}

#[cube]
pub fn store_log_sum_exp(
    at: usize,
    denominator: &Denominator,
    #[comptime] variant: Variant,
    #[comptime] target: Target,
) {
    if variant.log_sum_exp {
        let mut buffer = operand::<f32>(Role::LogSumExp);
        buffer[at] = denominator.logarithm(target);
    }
}

/// Normalizes and writes a lane's outputs.
#[cube]
pub fn store_tile(
    tile: &Tile,
    rows: &Sequence<Row>,
    softmax: &Softmax,
    outputs: &Array<f32>,
    #[comptime] config: Flash,
) {
    let variant = comptime![config.variant];
    #[unroll]
    for index in 0..comptime![config.lane_rows()] {
        let row = rows.index(index);
        let sum = across_lanes::<f32>(softmax.sums[index], 1usize, 4usize, Reduce::Sum);
        let (factor, denominator) = close_row(tile, row, softmax.levels[index], sum, config);
        let values = row_values(outputs, factor, sum == 0.0, index, config.slice);
        let writes_statistic = row.live && tile.first_dim + lane_column() == 0;
        if size(Size::Splits) > 1 {
            let token = tile.token(row.query, config);
            let record = first_record(token, row.head, variant) + tile.split * comptime![variant.record()];
            store_elements(
                Role::Scratch,
                record,
                tile,
                row.live,
                &values,
                comptime![Dtype::F32],
                Tensor::Output,
                config,
            );
            if writes_statistic {
                let mut scratch = operand::<f32>(Role::Scratch);
                scratch[record + variant.v_dim] = denominator.level;
                scratch[record + variant.v_dim + 1] = denominator.sum;
            }
        } else {
            store_row(tile, row, &values, Tensor::Output, config);
            if writes_statistic {
                store_log_sum_exp(
                    tile.query_row(Tensor::LogSumExp, row.query, row.head),
                    &denominator,
                    variant,
                    config.target,
                );
            }
        }
    }
}

/// A lane's columns of its `index`-th row, times `factor`. A row that sees nothing gets zeros, even if what it was
/// multiplied with is not finite.
#[cube]
pub fn row_values(
    sums: &Array<f32>,
    factor: f32,
    empty: bool,
    #[comptime] index: usize,
    #[comptime] width: usize,
) -> Array<f32> {
    let mut values = Array::<f32>::new(comptime![width / 4]);
    #[unroll]
    for own in 0..comptime![width / 4] {
        values[own] = sums[comptime![index / 2 * width / 2 + own / 2 * 4 + index % 2 * 2 + own % 2]] * factor;
    }
    if empty {
        #[unroll]
        for own in 0..comptime![width / 4] {
            values[own] = 0.0;
        }
    }
    values
}

#[cube]
pub fn store_row(tile: &Tile, row: &Row, values: &Array<f32>, #[comptime] tensor: Tensor, #[comptime] config: Flash) {
    let start = tile.query_row(tensor, row.query, row.head);
    if comptime![config.has_matrices()] {
        store_vectors(start, tile, row.live, values, tensor, config);
    } else {
        store_elements(comptime![tensor.role()], start, tile, row.live, values, config.variant.dtype, tensor, config);
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn store_elements(
    #[comptime] role: Role,
    start: usize,
    tile: &Tile,
    live: bool,
    values: &Array<f32>,
    #[comptime] dtype: Dtype,
    #[comptime] tensor: Tensor,
    #[comptime] config: Flash,
) {
    let (width, dims) = comptime![(config.width(tensor), config.dims(tensor))];
    if live {
        #[unroll]
        for own in 0..comptime![width / 4] {
            let dim = tile.first_dim + lane_column() + comptime![own / 2 * 8 + own % 2];
            if comptime![dims % width == 0] || dim < dims {
                store_element(role, start + dim, values[own], dtype);
            }
        }
    }
}

/// Four lanes trade their columns, so that each writes 16 bytes.
#[cube]
fn store_vectors(
    start: usize,
    tile: &Tile,
    live: bool,
    values: &Array<f32>,
    #[comptime] tensor: Tensor,
    #[comptime] config: Flash,
) {
    let (width, dims) = comptime![(config.width(tensor), config.dims(tensor))];
    let mut output = operand::<U4>(comptime![tensor.role()]);
    #[unroll]
    for group in 0..comptime![width.div_ceil(32)] {
        let mut words = U4::new(0u32);
        #[unroll]
        for word in 0..comptime![((width - 32 * group) / 8).min(4)] {
            let at = comptime![8 * group + 2 * word];
            words.insert(word, ptx::pack_pair(values[at], values[comptime![at + 1]], config.variant.dtype));
        }
        let vector = transpose_in_fours(words);
        let within = comptime![32 * group] + unit() % 4 * 8;
        if live && within < width && tile.first_dim + within < dims {
            output[(start + tile.first_dim) / 8 + within / 8] = vector;
        }
    }
}
