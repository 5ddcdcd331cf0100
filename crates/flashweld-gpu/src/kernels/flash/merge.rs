//! Joins attention over parts of the keys by the parts' log-sum-exps. A unit takes one element.

use cubecl::prelude::*;
use flashweld_core::{attention::Dtype, operand::Role};

use super::{
    Variant,
    output::{first_record, store_log_sum_exp},
    sizes::{Size, Tensor, row_start, size},
    softmax::Denominator,
};
use crate::{
    Target,
    kernels::{
        PLAIN_UNITS, Program,
        cast::{load_element, store_element},
        collective::{cube_index, minus_infinity, unit},
        operands::{operand, read, token_count},
        ptx,
    },
};

/// A weighted mean of parts.
#[derive(CubeType, CubeTypeMut)]
struct Blend {
    denominator: Denominator,
    total: f32,
}

#[cube]
impl Blend {
    /// `level` is the largest of the parts'.
    fn new(level: f32) -> Blend {
        Blend { denominator: Denominator { level, sum: 0.0f32 }, total: 0.0f32 }
    }

    fn add(&mut self, value: f32, level: f32, sum: f32) {
        // By its bits, so that a NaN counts as present on every device.
        let present = u32::reinterpret(sum) != 0;
        let weight = sum * (level - self.denominator.level).exp();
        self.denominator.sum += select(present, weight, 0.0f32);
        self.total += select(present, weight * value, 0.0f32);
    }

    fn mean(&self) -> f32 {
        select(self.denominator.sum == 0.0, 0.0f32, self.total / self.denominator.sum)
    }
}

/// The public op, for two parts. Its rows are the launch's tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct MergeParts {
    pub dtype: Dtype,
    pub dim: usize,
    pub target: Target,
}

impl Program for MergeParts {
    fn name(&self) -> &'static str {
        "merge_parts"
    }

    fn expand(&self, scope: &Scope) {
        merge_parts::expand(scope, *self);
    }
}

/// The sum that goes with a log-sum-exp as a level.
#[cube]
fn sum_of(log_sum_exp: f32, #[comptime] target: Target) -> f32 {
    f32::cast_from(u32::reinterpret(log_sum_exp) != u32::reinterpret(minus_infinity(target)))
}

#[cube]
fn merge_parts(#[comptime] config: MergeParts) {
    let at = cube_index(config.target) * PLAIN_UNITS + unit();
    let row = at / config.dim;
    ptx::take_turn(config.target);
    if row < token_count() {
        let first = read::<f32>(comptime![Role::PartLogSumExp(0)], row);
        let second = read::<f32>(comptime![Role::PartLogSumExp(1)], row);
        let mut blend = Blend::new(max(first, second));
        blend.add(load_element(comptime![Role::Part(0)], at, config.dtype), first, sum_of(first, config.target));
        blend.add(load_element(comptime![Role::Part(1)], at, config.dtype), second, sum_of(second, config.target));
        store_element(Role::Output, at, blend.mean(), config.dtype);
        if at % config.dim == 0 {
            let mut statistics = operand::<f32>(Role::LogSumExp);
            statistics[row] = blend.denominator.logarithm(config.target);
        }
    }
}

/// The second launch of a call whose keys were split. The launch's tokens are the queries of the whole batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct MergeRecords {
    pub variant: Variant,
    pub target: Target,
}

impl Program for MergeRecords {
    fn name(&self) -> &'static str {
        "merge_records"
    }

    fn expand(&self, scope: &Scope) {
        merge_records::expand(scope, self.variant, self.target);
    }
}

#[cube]
fn merge_records(#[comptime] variant: Variant, #[comptime] target: Target) {
    let at = cube_index(target) * PLAIN_UNITS + unit();
    let (dim, head, token) =
        (at % variant.v_dim, at / variant.v_dim % size(Size::Heads), at / variant.v_dim / size(Size::Heads));
    ptx::take_turn(target);
    let mut live = token < token_count();
    if variant.packed_queries {
        let (first, end) =
            (read::<u32>(Role::QueryOffsets, 0usize), read::<u32>(Role::QueryOffsets, size(Size::Batch)));
        live = live && token >= first as usize && token < end as usize;
    }
    if live {
        let first = first_record(token, head, variant);
        let mut top = minus_infinity(target);
        for split in 0..size(Size::Splits) {
            top = max(top, read::<f32>(Role::Scratch, first + split * comptime![variant.record()] + variant.v_dim));
        }
        let mut blend = Blend::new(top);
        for split in 0..size(Size::Splits) {
            let record = first + split * comptime![variant.record()];
            blend.add(
                read::<f32>(Role::Scratch, record + dim),
                read::<f32>(Role::Scratch, record + variant.v_dim),
                read::<f32>(Role::Scratch, record + variant.v_dim + 1),
            );
        }
        let (batch, query) = (token / size(Size::Queries), token % size(Size::Queries));
        store_element(Role::Output, row_start(Tensor::Output, batch, query, head) + dim, blend.mean(), variant.dtype);
        if dim == 0 {
            store_log_sum_exp(row_start(Tensor::LogSumExp, batch, query, head), &blend.denominator, variant, target);
        }
    }
}
