//! Floats to codes and back, by the rule of [`flashweld_core::attention::quantized::Strategy`].
//!
//! Where rows share a scale, one launch finds each row's range and a second joins those, before the codes are made.

use cubecl::prelude::*;
use flashweld_core::{
    attention::quantized::Granularity,
    operand::{QuantizedPart, Role},
};

use super::{Floats, Form, Place, Size, blocks, code_values, own_mean, size};
use crate::kernels::{
    F2, F4, Program,
    cast::store_element,
    collective::{Reduce, across_cube, across_lanes, cube_index, not_a_number, plane_results, unit, vector2},
    operands::{operand, read},
    ptx,
    turbo::rotation::{has_quad, own_quad, rotate},
};

/// What a launch over the rows writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Writes {
    Ranges,
    Codes,
    Floats,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Convert {
    pub form: Form,
    pub floats: Floats,
    pub writes: Writes,
}

impl Program for Convert {
    fn name(&self) -> &'static str {
        if self.writes == Writes::Floats { "dequantize_rows" } else { "quantize_rows" }
    }

    fn expand(&self, scope: &Scope) {
        if self.writes == Writes::Floats { dequantize::expand(scope, *self) } else { quantize::expand(scope, *self) }
    }
}

/// What stands for an element that is not finite in a range, since a maximum would drop a NaN.
const BROKEN: f32 = f32::MAX;

/// The greatest element of a row, and the greatest of their negatives.
#[cube]
fn range_of(quads: &Array<F4>, #[comptime] form: Form) -> F2 {
    let mut above = comptime![f32::MIN].runtime();
    let mut below = comptime![f32::MIN].runtime();
    #[unroll]
    for element in 0..comptime![4 * form.spread.lane_quads()] {
        let value = quads[comptime![element / 4]].extract(comptime![element % 4]);
        if has_quad(comptime![element / 4], form.spread) {
            let magnitude = u32::reinterpret(value) & 0x7FFF_FFFF;
            if form.strategy.symmetric {
                above = max(above, f32::reinterpret(min(magnitude, comptime![BROKEN.to_bits()])));
            } else {
                above = max(above, select(magnitude < 0x7F80_0000, value, BROKEN));
                below = max(below, -value);
            }
        }
    }
    let greatest = across_lanes::<f32>(above, 1usize, form.spread.lanes, Reduce::Max);
    vector2::<f32>(
        greatest,
        if form.strategy.symmetric {
            greatest
        } else {
            across_lanes::<f32>(below, 1usize, form.spread.lanes, Reduce::Max)
        },
    )
}

/// The scale and the zero point of a range.
#[cube]
fn fit(range: F2, #[comptime] form: Form) -> (f32, f32) {
    let (above, below) = (range.extract(0usize), range.extract(1usize));
    let largest = comptime![form.strategy.precision.largest() as f32];
    let wanted =
        if form.strategy.symmetric { above / largest } else { (0.5 * above + 0.5 * below) / comptime![largest + 0.5] };
    let least = max(max(above, below) * comptime![1.0f32 / 1_048_576.0], comptime![f32::MIN_POSITIVE]);
    let scale = select(above == BROKEN, not_a_number(), max(wanted, least));
    (scale, if form.strategy.symmetric { 0.0f32.runtime() } else { below / scale - comptime![largest + 1.0] })
}

#[cube]
fn store_scale(at: usize, scale: f32, zero: f32, #[comptime] form: Form) {
    let mut scales = operand::<f32>(comptime![form.role(QuantizedPart::Scales)]);
    scales[at] = scale;
    if comptime![!form.strategy.symmetric] {
        let mut zeros = operand::<f32>(comptime![form.role(QuantizedPart::ZeroPoints)]);
        zeros[at] = zero;
    }
}

#[cube]
fn quantize(#[comptime] config: Convert) {
    let (form, spread) = comptime![(config.form, config.form.spread)];
    let place = Place::of_team(form);
    ptx::take_turn(form.target);
    let (mut quads, mean) = (place.load_floats(config.floats, spread), own_mean(&place, form));
    if form.strategy.rotated {
        rotate(&mut quads, false, spread);
    }
    #[unroll]
    for own in 0..comptime![spread.lane_quads()] {
        quads[own] -= mean[own];
    }
    let writes_row = place.exists && unit() % spread.lanes == 0;
    if comptime![config.writes == Writes::Ranges] {
        let range = range_of(&quads, form);
        let mut ranges = operand::<F2>(Role::Scratch);
        if writes_row {
            ranges[place.row] = range;
        }
    } else if comptime![form.strategy.granularity == Granularity::Row] {
        let (scale, zero) = fit(range_of(&quads, form), form);
        if writes_row {
            store_scale(place.row, scale, zero, form);
        }
        store_codes(&quads, &place, scale, zero, form);
    } else {
        let (scale, zero) = place.load_scale(form);
        store_codes(&quads, &place, scale, zero, form);
    }
}

#[cube]
fn store_codes(quads: &Array<F4>, place: &Place, scale: f32, zero: f32, #[comptime] form: Form) {
    let (bits, largest) = comptime![(form.strategy.precision.bits() as u32, form.strategy.precision.largest() as f32)];
    let (inverse, mut codes) = (1.0 / scale, operand::<u32>(comptime![form.role(QuantizedPart::Codes)]));
    #[unroll]
    for own in 0..comptime![form.spread.lane_quads()] {
        let mut word = 0u32;
        #[unroll]
        for element in 0..4usize {
            let code = min(max(fma(quads[own].extract(element), inverse, zero), comptime![-largest - 1.0]), largest);
            // Adding 1.5 × 2²³ rounds to the nearest even integer, and leaves it in the low bits.
            word |= (u32::reinterpret(code + 12_582_912.0f32) & comptime![(1u32 << bits) - 1])
                << comptime![bits * element as u32];
        }
        if comptime![form.is_narrow()] {
            word |= plane_shuffle_xor(word, 1u32) << 16;
        }
        let (at, shared) =
            (place.row * comptime![form.spread.quads()] + own_quad(own, form.spread), comptime![8 / bits as usize]);
        if place.exists && has_quad(own, form.spread) && at % shared == 0 {
            codes[at / shared] = word;
        }
    }
}

#[cube]
fn dequantize(#[comptime] config: Convert) {
    let (form, spread) = comptime![(config.form, config.form.spread)];
    let place = Place::of_team(form);
    ptx::take_turn(form.target);
    let ((scale, zero), mut quads) = (place.load_scale(form), own_mean(&place, form));
    #[unroll]
    for own in 0..comptime![spread.lane_quads()] {
        if has_quad(own, spread) {
            let codes = code_values(place.load_codes(own_quad(own, spread), form));
            quads[own] = fma(codes - F4::new(zero), F4::new(scale), quads[own]);
        }
    }
    if form.strategy.rotated {
        rotate(&mut quads, true, spread);
    }
    #[unroll]
    for element in 0..comptime![4 * spread.lane_quads()] {
        let own = comptime![element / 4];
        if place.exists && has_quad(own, spread) {
            let at = place.float_start() + 4 * own_quad(own, spread) + comptime![element % 4];
            store_element(Role::Output, at, quads[own].extract(comptime![element % 4]), config.floats.dtype);
        }
    }
}

/// A cube joins the ranges of the rows that share a scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct JoinRanges(pub Form);

impl Program for JoinRanges {
    fn name(&self) -> &'static str {
        "join_ranges"
    }

    fn units(&self) -> usize {
        self.0.target.row_units()
    }

    fn expand(&self, scope: &Scope) {
        join_ranges::expand(scope, self.0);
    }
}

#[cube]
fn join_ranges(#[comptime] form: Form) {
    let cube = cube_index(form.target);
    let mut first = 0usize;
    let mut count = size(Size::Rows);
    let mut stride = 1usize;
    if comptime![form.strategy.granularity != Granularity::Tensor] {
        stride = size(Size::Heads);
        let (batch, token) = (
            cube / stride / blocks(Size::ScaledTokens),
            cube / stride % blocks(Size::ScaledTokens) * size(Size::ScaledTokens),
        );
        first = (batch * size(Size::Tokens) + token) * stride + cube % stride;
        count = min(size(Size::ScaledTokens), size(Size::Tokens) - token);
    }
    ptx::take_turn(form.target);
    let mut range = F2::new(comptime![f32::MIN]);
    for index in range_stepped(unit(), count, comptime![form.target.row_units()]) {
        range = max(range, read::<F2>(Role::Scratch, first + index * stride));
    }
    let mut planes = plane_results(form.target);
    let above = across_cube(range.extract(0usize), &mut planes, Reduce::Max, form.target);
    let below = across_cube(range.extract(1usize), &mut planes, Reduce::Max, form.target);
    let (scale, zero) = fit(vector2::<f32>(above, below), form);
    if unit() == 0 {
        store_scale(cube, scale, zero, form);
    }
}
