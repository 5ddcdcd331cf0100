//! The launch before a tiled projection: scales each token by a power of two, rounds it to 16 bits, and writes it as the
//! tiles read it.
//!
//! On CUDA the result is a run of boxes for each tile of tokens. Elsewhere it is plain rows, with each quad's even columns
//! before its odd ones. RMSNorm costs no extra pass: `x * weight` is staged, and the
//! row's factor joins the inverse of the scale, which the epilogue multiplies by.

use cubecl::prelude::*;
use flashweld_core::{layout::GROUP_CODES, operand::Role};

use super::{
    config::{Operand, STEP_COLUMNS, STRETCH_COLUMNS, STRETCH_STEPS},
    decode::{as_terms, stretch_quad},
};
use crate::{
    Target,
    kernels::{
        F2, F4, Program, U2, U4,
        activations::{dot4, inverse_rms, load_quad},
        collective::{Reduce, across_lanes, cube_index, pack_halves, unit},
        operands::{Setting, operand, read, setting},
        ptx::{self, warpgroup::BOX_COLUMNS},
        weights::signed_byte,
    },
};

/// The tokens of a tile.
pub const TILE_TOKENS: Setting = Setting::Own(0);
/// A token's largest activation gets this exponent, the last but one of f16.
const TOP_EXPONENT: u32 = 14;
const MAX_TOKEN_CUBES: usize = 8;

/// The form of the activations.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    Floats,
    Normed,
    Codes,
}

/// A unit converts one step, or several of a very wide token. Each of a token's cubes reads all of it, to find the scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stage {
    pub operand: Operand,
    pub form: Form,
    pub units: usize,
    pub target: Target,
}

impl Stage {
    fn steps(&self) -> usize {
        self.operand.padded_columns() / STEP_COLUMNS
    }

    pub fn token_cubes(&self) -> usize {
        self.rounds().min(MAX_TOKEN_CUBES)
    }

    /// The steps that a unit would have if one cube did them all.
    fn rounds(&self) -> usize {
        self.steps().div_ceil(self.units)
    }
}

impl Program for Stage {
    fn name(&self) -> &'static str {
        "stage_activations"
    }

    fn units(&self) -> usize {
        self.units
    }

    fn resident_cubes(&self) -> usize {
        // Few registers, so that it fits beside the projections before and after it.
        if self.units <= 256 { 1280 / self.units } else { 1024 / self.units }
    }

    fn expand(&self, scope: &Scope) {
        stage::expand(scope, *self);
    }
}

/// What a unit has seen of its token.
#[derive(CubeType, CubeTypeMut)]
struct Survey {
    /// Magnitudes compare as integers, among which NaN is the largest.
    largest: u32,
    squares: f32,
}

#[cube]
impl Survey {
    fn take(&mut self, token: usize, quad: usize, #[comptime] config: Stage) -> F4 {
        let columns = config.operand.columns;
        let mut values = F4::new(0.0f32);
        if comptime![config.form == Form::Codes] {
            if quad < comptime![columns / 4] {
                let at = token * comptime![columns / 4] + quad;
                let codes = read::<u32>(Role::Codes, at);
                let scale = read::<F2>(Role::CodeScales, at / comptime![GROUP_CODES / 4]).extract(0usize);
                #[unroll]
                for byte in 0..4usize {
                    values.insert(byte, scale * f32::cast_from(signed_byte(codes, byte)));
                }
            }
        } else {
            values = load_quad(Role::Input, token, quad, columns);
        }
        if comptime![config.form == Form::Normed] {
            self.squares = dot4(values, values, self.squares);
            values *= load_quad(Role::Norm, 0usize, quad, columns);
        }
        #[unroll]
        for index in 0..4usize {
            self.largest = max(self.largest, u32::reinterpret(values.extract(index)) & 0x7FFF_FFFF);
        }
        values
    }

    fn take_step(&mut self, token: usize, step: usize, #[comptime] config: Stage) -> Array<F4> {
        let first = step / STRETCH_STEPS * comptime![STRETCH_COLUMNS / 4];
        let mut quads = Array::<F4>::new(4usize);
        #[unroll]
        for t in 0..4usize {
            let quad = if comptime![config.target.cuda.is_some()] {
                first + stretch_quad(step % STRETCH_STEPS, t.runtime(), config.operand)
            } else {
                4 * step + t
            };
            quads[t] = self.take(token, quad, config);
        }
        quads
    }

    fn across_plane(&mut self, #[comptime] plane: usize) {
        self.largest = across_lanes::<u32>(self.largest, 1usize, plane, Reduce::Max);
        self.squares = across_lanes::<f32>(self.squares, 1usize, plane, Reduce::Sum);
    }

    fn across_cube(&mut self, #[comptime] units: usize, #[comptime] plane: usize) {
        let planes = comptime![units / plane];
        let mut largest = Shared::<[u32]>::new_slice(planes);
        let mut squares = Shared::<[f32]>::new_slice(planes);
        self.across_plane(plane);
        if unit() % plane == 0 {
            largest[unit() / plane] = self.largest;
            squares[unit() / plane] = self.squares;
        }
        sync_cube();
        self.squares = 0.0;
        #[unroll]
        for round in 0..comptime![planes.div_ceil(plane)] {
            let other = comptime![round * plane] + unit() % plane;
            self.largest = max(self.largest, largest[other % planes]);
            self.squares += select(other < planes, squares[other % planes], 0.0f32);
        }
        self.across_plane(plane);
    }
}

#[cube]
fn stage(#[comptime] config: Stage) {
    let cubes = comptime![config.token_cubes()];
    let (token, part) = (cube_index(config.target) / cubes, cube_index(config.target) % cubes);
    let step = part * config.units + unit();
    ptx::launch_next(config.target);
    if comptime![config.form == Form::Normed && config.operand.columns % 4 == 0] {
        if token == 0 && step * STEP_COLUMNS < config.operand.columns {
            ptx::prefetch::<F4>(&operand::<F4>(Role::Norm), 4 * step, config.target);
        }
    }
    ptx::await_previous(config.target);

    let mut survey = Survey { largest: 0u32, squares: 0.0f32 };
    let quads = survey.take_step(token, step, config);
    let rounds = comptime![config.rounds()];
    #[unroll(rounds <= MAX_TOKEN_CUBES)]
    for other in 1..rounds {
        #[unroll]
        for index in 0..4usize {
            survey.take(token, ((part + other) % rounds * 4 + index) * config.units + unit(), config);
        }
    }
    survey.across_cube(config.units, config.target.plane);

    // The floor keeps both the scale and its inverse normal.
    let exponent = max(survey.largest >> 23, comptime![TOP_EXPONENT + 2]);
    let scale = f32::reinterpret((comptime![254 + TOP_EXPONENT] - exponent) << 23);
    if step < comptime![config.steps()] {
        store_step(&quads, scale, token, step, config);
    }
    if step == 0 {
        let mut factor = f32::reinterpret((exponent - TOP_EXPONENT) << 23);
        if comptime![config.form == Form::Normed] {
            factor *= inverse_rms(survey.squares, config.operand.columns);
        }
        let mut factors = operand::<f32>(Role::Factors);
        factors[token] = factor;
    }
    if comptime![rounds > cubes] {
        let stride = comptime![cubes * config.units];
        for later in range_stepped(step + stride, comptime![config.steps()], stride) {
            store_step(&survey.take_step(token, later, config), scale, token, later, config);
        }
    }
}

#[cube]
fn store_step(quads: &Array<F4>, scale: f32, token: usize, step: usize, #[comptime] config: Stage) {
    if comptime![config.target.cuda.is_some()] {
        store_in_boxes(quads, scale, token, step, config);
    } else {
        let mut staged = operand::<U4>(Role::Staged);
        #[unroll]
        for half in 0..2usize {
            let mut words = U4::new(0u32);
            #[unroll]
            for word in 0..4usize {
                let (quad, odd) = (quads[comptime![2 * half + word / 2]] * F4::new(scale), comptime![word % 2]);
                words.insert(word, pack_halves(quad.extract(odd), quad.extract(comptime![odd + 2])));
            }
            staged[2 * (token * comptime![config.steps()] + step) + half] = words;
        }
    }
}

/// A step is two vectors: the first pair of each lane's quad, then the second.
#[cube]
fn store_in_boxes(quads: &Array<F4>, scale: f32, token: usize, step: usize, #[comptime] config: Stage) {
    let (box_steps, tile_tokens) = (comptime![BOX_COLUMNS / STEP_COLUMNS], setting(TILE_TOKENS) as usize);
    let terms = comptime![config.operand.terms];
    let first_box = (token / tile_tokens * comptime![config.steps() / box_steps] + step / box_steps) * terms;
    let mut rounded = Sequence::<Array<U2>>::new();
    #[unroll]
    for t in 0..4usize {
        rounded.push(as_terms(quads[t] * F4::new(scale), config.operand));
    }
    let mut staged = operand::<U4>(Role::Staged);
    #[unroll]
    for index in 0..comptime![2 * terms] {
        let (term, pair) = comptime![(index / 2, index % 2)];
        let mut words = U4::new(0u32);
        #[unroll]
        for t in 0..4usize {
            words.insert(t, rounded.index(t)[term].extract(pair));
        }
        let row = (first_box + term) * tile_tokens + token % tile_tokens;
        staged[8 * row + ((step % box_steps * 2 + pair) ^ (token % 8))] = words;
    }
}
