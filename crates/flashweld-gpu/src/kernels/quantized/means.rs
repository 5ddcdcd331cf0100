//! The mean of each centred block, in a fixed order: one launch sums each *step* of tokens, and a second the steps.

use cubecl::prelude::*;
use flashweld_core::{
    attention::quantized::CENTRED_STEP,
    operand::{QuantizedPart, Role},
};

use super::{Floats, Form, Place, Size, blocks, size};
use crate::kernels::{
    F4, Program,
    collective::{cube_index, filled, unit},
    operands::{operand, read},
    ptx,
    turbo::rotation::{has_quad, own_quad, rotate},
};

/// The floats of shared memory through which a cube's teams add their sums.
const SHARED_FLOATS: usize = 4096;

/// A cube takes one head of one step if it has `floats`, and otherwise of one block.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Means {
    pub form: Form,
    pub floats: Option<Floats>,
}

impl Means {
    fn teams(&self) -> usize {
        (SHARED_FLOATS / self.form.spread.dim.next_power_of_two()).min(16)
    }
}

impl Program for Means {
    fn name(&self) -> &'static str {
        "block_means"
    }

    fn units(&self) -> usize {
        self.teams() * self.form.spread.lanes
    }

    fn expand(&self, scope: &Scope) {
        means::expand(scope, *self);
    }
}

#[cube]
fn means(#[comptime] config: Means) {
    let (form, spread, teams) = comptime![(config.form, config.form.spread, config.teams())];
    let (cube, team, own) = (cube_index(form.target), unit() / spread.lanes, comptime![spread.lane_quads()]);
    let (tokens, heads) = (size(Size::Tokens), size(Size::Heads));
    let steps = (tokens + comptime![CENTRED_STEP - 1]) / CENTRED_STEP;
    let mut sums = filled::<F4>(F4::new(0.0f32), own);
    let mut factor = 1.0f32;
    ptx::take_turn(form.target);
    if comptime![config.floats.is_some()] {
        let (batch, first) = (cube / heads / steps, cube / heads % steps * CENTRED_STEP + team);
        #[unroll(own <= 4)]
        for round in 0..comptime![CENTRED_STEP / teams] {
            let (token, head) = (min(first + round * teams, tokens - 1), cube % heads);
            let row = Place { exists: true, row: 0usize, batch, token, head }
                .load_floats(comptime![config.floats.unwrap()], spread);
            #[unroll]
            for index in 0..own {
                sums[index] += select(first + round * teams < tokens, row[index], F4::new(0.0f32));
            }
        }
    } else {
        let (batch, first) = (
            cube / heads / blocks(Size::CentredTokens),
            cube / heads % blocks(Size::CentredTokens) * size(Size::CentredTokens),
        );
        let count = min(size(Size::CentredTokens), tokens - first);
        factor = 1.0 / f32::cast_from(count);
        for step in range_stepped(
            first / CENTRED_STEP + team,
            (first + count + comptime![CENTRED_STEP - 1]) / CENTRED_STEP,
            teams,
        ) {
            let start = ((batch * steps + step) * heads + cube % heads) * comptime![spread.quads()];
            #[unroll]
            for index in 0..own {
                sums[index] +=
                    read::<F4>(Role::Scratch, start + min(own_quad(index, spread), comptime![spread.quads() - 1]));
            }
        }
    }

    let mut shared = Shared::<[F4]>::new_slice(comptime![teams * own * spread.lanes]);
    #[unroll]
    for index in 0..own {
        shared[team * comptime![own * spread.lanes] + own_quad(index, spread)] = sums[index];
    }
    sync_cube();
    #[unroll]
    for index in 0..own {
        let mut total = F4::new(0.0f32);
        #[unroll]
        for other in 0..teams {
            total += shared[comptime![other * own * spread.lanes] + own_quad(index, spread)];
        }
        sums[index] = total * F4::new(factor);
    }
    if comptime![config.floats.is_none() && form.strategy.rotated] {
        rotate(&mut sums, false, spread);
    }
    let mut output =
        operand::<F4>(comptime![if config.floats.is_some() { Role::Scratch } else { form.role(QuantizedPart::Means) }]);
    #[unroll]
    for index in 0..own {
        if team == 0 && has_quad(index, spread) {
            output[cube * comptime![spread.quads()] + own_quad(index, spread)] = sums[index];
        }
    }
}
