//! Reads memory and does nothing else, to measure the bandwidth. Each cube leaves the XOR of a stripe.

use cubecl::prelude::*;
use flashweld_core::{op::SCAN_OUTPUTS, operand::Role};

use super::{
    PLAIN_UNITS, Program, U4,
    collective::{cube_index, unit},
    operands::operand,
    ptx,
};
use crate::Target;

const LOADS_IN_FLIGHT: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scan {
    pub target: Target,
}

impl Program for Scan {
    fn name(&self) -> &'static str {
        "scan"
    }

    fn expand(&self, scope: &Scope) {
        scan::expand(scope, self.target);
    }
}

#[cube]
fn scan(#[comptime] target: Target) {
    let cube = cube_index(target);
    let input = operand::<U4>(Role::Input);
    let span = comptime![PLAIN_UNITS * LOADS_IN_FLIGHT];
    ptx::take_turn(target);
    let mut folded = U4::new(0u32);
    for first in range_stepped(cube * span + unit(), input.len(), comptime![SCAN_OUTPUTS * span]) {
        // The input is a whole number of spans.
        #[unroll]
        for load in 0..LOADS_IN_FLIGHT {
            folded ^= input[first + comptime![load * PLAIN_UNITS]];
        }
    }
    let mut words = Shared::<[u32]>::new_slice(PLAIN_UNITS);
    words[unit()] = folded.extract(0usize) ^ folded.extract(1usize) ^ folded.extract(2usize) ^ folded.extract(3usize);
    sync_cube();
    if unit() == 0 {
        let mut word = 0u32;
        for other in 0..PLAIN_UNITS {
            word ^= words[other];
        }
        let mut output = operand::<u32>(Role::Output);
        output[cube] = word;
    }
}
