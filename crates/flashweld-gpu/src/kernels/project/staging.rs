//! A cube's activations: put in shared memory once, in the forms that its matrices multiply.
//!
//! RMSNorm costs no extra pass. The cube stages `x * weight`, whose codes are those of the normalized row, and the
//! epilogue multiplies each product by the row's factor.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::config::{Project, Staging};
use crate::kernels::{
    F2, F4, U4,
    activations::{BLOCK_LANES, BLOCK_QUADS, Coded, dot4, first_quad, inverse_rms, load_quad},
    collective::{Reduce, across_lanes, filled, unit},
    operands::{operand, read, token_count},
    ptx,
};

/// The pairs of loads that a unit has in flight.
const LOADS_IN_FLIGHT: usize = 4;

#[derive(CubeType)]
pub struct Activations {
    codes: Shared<[u32]>,
    scales: Shared<[F2]>,
    floats: Shared<[F4]>,
    /// Each plane's sum of squares, by token.
    squares: Shared<[f32]>,
    first_token: usize,
    #[cube(comptime)]
    config: Project,
}

/// Asks L2 for RMSNorm's weights. They come from DRAM, so they must not queue behind the matrices.
#[cube]
pub fn prefetch_norm(cube: usize, #[comptime] config: Project) {
    if comptime![config.has_norm() && config.columns() % 4 == 0] {
        let block = unit() * config.cubes + cube;
        if block < comptime![config.blocks()] {
            ptx::prefetch::<F4>(&operand::<F4>(Role::Norm), block * BLOCK_QUADS, config.target);
        }
    }
}

#[cube]
impl Activations {
    /// Stages the tokens of the pass that starts at `first_token`. A `sync_cube` must follow.
    pub fn stage(first_token: usize, #[comptime] config: Project) -> Activations {
        let code_blocks = comptime![config.staged_code_blocks().max(1)];
        let mut staged = Activations {
            codes: Shared::<[u32]>::new_aligned_slice(comptime![code_blocks * BLOCK_QUADS], 16usize),
            scales: Shared::<[F2]>::new_slice(code_blocks),
            floats: Shared::<[F4]>::new_slice(comptime![config.staged_float_blocks().max(1) * BLOCK_QUADS]),
            squares: Shared::<[f32]>::new_aligned_slice(comptime![config.tokens * config.parts()], 16usize),
            first_token,
            config,
        };
        if comptime![config.staging == Staging::Codes] {
            staged.copy_codes();
        } else if comptime![config.staging != Staging::Global] {
            staged.convert_floats();
        }
        staged
    }

    /// The row of the input for a token of the pass. The last pass repeats the last token to fill itself.
    fn input_row(&self, token: usize) -> usize {
        min(self.first_token + token, token_count() - 1)
    }

    fn copy_codes(&mut self) {
        let config = comptime![self.config];
        let blocks = comptime![config.blocks()];
        for block in range_stepped(unit(), blocks, comptime![config.unit_count()]) {
            #[unroll]
            for token in 0..config.tokens {
                let codes = global_codes(self.input_row(token) * blocks + block);
                self.scales[token * blocks + block] =
                    read::<F2>(Role::CodeScales, self.input_row(token) * blocks + block);
                #[unroll]
                for quad in 0..BLOCK_QUADS {
                    self.codes[(token * blocks + block) * BLOCK_QUADS + quad] = codes[quad];
                }
            }
        }
    }

    fn convert_floats(&mut self) {
        let config = comptime![self.config];
        let (columns, units) = comptime![(config.columns(), config.unit_count())];
        let items = comptime![config.blocks() * BLOCK_LANES];
        let batch =
            comptime![(LOADS_IN_FLIGHT / (config.tokens + config.has_norm() as usize)).clamp(1, items.div_ceil(units))];
        let mut squares = filled::<f32>(0.0f32, config.tokens);
        for start in range_stepped(0usize, items, comptime![batch * units]) {
            let mut values = Array::<F4>::new(comptime![batch * config.tokens * 2]);
            let mut weights = filled::<F4>(F4::new(1.0f32), comptime![batch * 2]);
            #[unroll]
            for load in 0..comptime![batch * 2] {
                let quad = first_quad(start + comptime![load / 2 * units] + unit()) + comptime![load % 2 * BLOCK_LANES];
                #[unroll]
                for token in 0..config.tokens {
                    values[comptime![token * batch * 2 + load]] =
                        load_quad(Role::Input, self.input_row(token), quad, columns);
                }
                if comptime![config.has_norm()] {
                    weights[load] = load_quad(Role::Norm, 0usize, quad, columns);
                }
            }
            #[unroll]
            for step in 0..batch {
                let item = start + comptime![step * units] + unit();
                #[unroll]
                for token in 0..config.tokens {
                    let low = values[comptime![(token * batch + step) * 2]];
                    let high = values[comptime![(token * batch + step) * 2 + 1]];
                    squares[token] = dot4(low, low, dot4(high, high, squares[token]));
                    let quad = comptime![token * config.blocks() * BLOCK_QUADS] + first_quad(item);
                    self.put(low * weights[2 * step], high * weights[2 * step + 1], quad, item < items);
                }
            }
        }
        if comptime![config.has_norm()] {
            #[unroll]
            for token in 0..config.tokens {
                let sum = across_lanes::<f32>(squares[token], 1usize, config.target.plane, Reduce::Sum);
                if unit() % config.target.plane == 0 {
                    self.squares[comptime![token * config.parts()] + unit() / config.target.plane] = sum;
                }
            }
        }
    }

    fn put(&mut self, low: F4, high: F4, quad: usize, inside: bool) {
        if comptime![self.config.has_codes()] {
            let coded = Coded::new(low, high);
            if inside {
                coded.store(&mut self.codes, &mut self.scales, quad);
            }
        }
        if comptime![self.config.has_floats()] {
            if inside {
                self.floats[quad] = low;
                self.floats[quad + BLOCK_LANES] = high;
            }
        }
    }

    /// A block's eight words of codes, and its scale and sum.
    pub fn coded_block(&self, #[comptime] token: usize, block: usize) -> (Array<u32>, F2) {
        let blocks = comptime![self.config.blocks()];
        if comptime![self.config.staging == Staging::Global] {
            let at = self.input_row(token) * blocks + block;
            (global_codes(at), read::<F2>(Role::CodeScales, at))
        } else {
            let at = comptime![token * blocks] + block;
            let mut codes = Array::<u32>::new(BLOCK_QUADS);
            #[unroll]
            for quad in 0..BLOCK_QUADS {
                codes[quad] = self.codes[at * BLOCK_QUADS + quad];
            }
            (codes, self.scales[at])
        }
    }

    /// The floats from column `4 * quad`.
    pub fn float_quad(&self, #[comptime] token: usize, quad: usize) -> F4 {
        if comptime![self.config.staging == Staging::Global] {
            load_quad(Role::Input, self.input_row(token), quad, comptime![self.config.columns()])
        } else {
            self.floats[comptime![token * self.config.blocks() * BLOCK_QUADS] + quad]
        }
    }

    /// What a token's products must still be multiplied by.
    pub fn factor(&self, token: usize) -> f32 {
        let mut factor = 1.0f32;
        if comptime![self.config.has_norm()] {
            let parts = comptime![self.config.parts()];
            let mut squares = 0.0f32;
            #[unroll]
            for part in 0..parts {
                squares += self.squares[token * parts + part];
            }
            factor = inverse_rms(squares, comptime![self.config.columns()]);
        }
        factor
    }
}

#[cube]
fn global_codes(block: usize) -> Array<u32> {
    let mut codes = Array::<u32>::new(BLOCK_QUADS);
    #[unroll]
    for half in 0..2usize {
        let words = read::<U4>(Role::Codes, 2 * block + half);
        #[unroll]
        for word in 0..4usize {
            codes[4 * half + word] = words.extract(word);
        }
    }
    codes
}
