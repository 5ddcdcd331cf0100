//! Up to three matrices times any number of tokens, on NVIDIA's matrix instructions.
//!
//! A persistent cube multiplies tiles of 64 to 256 rows by 8 to 256 tokens. Two producer warps copy packed weights and
//! [staged](stage) 16-bit activations to shared memory. Each consumer warp decodes its own rows to f16 in registers, where
//! they are the left operand of `wgmma` or `mma.sync`. The sums are f32.
//!
//! Wide tiles would ask more of L2 than it can give, so on Hopper a pair of cubes takes twice the rows, and one copy of the
//! activations goes to both.

mod config;
pub mod cooperative;
mod decode;
mod multiply;
mod output;
mod producers;
pub mod stage;
pub mod work;

use cubecl::prelude::*;

pub use self::config::{Operand, STEP_COLUMNS, STRETCH_COLUMNS, Tiled};
use self::{multiply::Consumer, work::Segment};
use super::{
    Program, U4,
    collective::unit,
    pipe::Pipe,
    ptx::{
        self,
        warpgroup::{self, SWIZZLE_BYTES, WARPGROUP},
    },
};

const PRODUCER_UNITS: usize = 64;
const PRODUCER_REGISTERS: usize = 40;

impl Program for Tiled {
    fn name(&self) -> &'static str {
        match (self.ending.gate(), self.ending.qkv()) {
            (Some(_), _) => "tiled_gate_up",
            (_, Some(_)) => "tiled_qkv",
            _ => "tiled_matmul",
        }
    }

    fn units(&self) -> usize {
        self.consumer_units() + if self.moves_registers() { WARPGROUP } else { PRODUCER_UNITS }
    }

    fn budgeted_units(&self) -> usize {
        // Narrow tiles leave a quarter of the registers, so that the next call's staging can start beside them.
        if self.fragments() <= 8 { self.units().next_multiple_of(WARPGROUP) * 4 / 3 } else { self.units() }
    }

    fn reserved_bytes(&self) -> usize {
        // Two cubes must not share a multiprocessor while another has none.
        self.target.shared_bytes / 2 + SWIZZLE_BYTES
    }

    fn is_paired(&self) -> bool {
        self.cubes > 1
    }

    fn expand(&self, scope: &Scope) {
        tiled::expand(scope, *self);
    }
}

#[cube]
fn tiled(#[comptime] config: Tiled) {
    let (weight_pipe, input_pipe) = comptime![(config.weight_pipe(), config.input_pipe())];
    let memory =
        Shared::<[U4]>::new_aligned_slice(comptime![(config.shared_bytes() - SWIZZLE_BYTES) / 16], SWIZZLE_BYTES);
    let input_start = ptx::shared_address::<U4>(&memory);
    let weight_start = input_start + comptime![input_pipe.bytes() as u32];
    let input_barriers = weight_start + comptime![weight_pipe.bytes() as u32];
    let mut weights =
        Pipe::new(weight_start, input_barriers + comptime![input_pipe.barrier_bytes() as u32], weight_pipe);
    let mut inputs = Pipe::new(input_start, input_barriers, input_pipe);
    ptx::launch_next(config.target);
    if unit() == 0 {
        weights.open();
        inputs.open();
    }
    if comptime![config.cubes > 1] {
        ptx::sync_pair();
    } else {
        sync_cube();
    }

    // Taken from one lane, so that the compiler knows that a warp agrees on it.
    let warp = plane_broadcast(UNIT_POS_X / 32, 0u32) as usize;
    if warp >= config.warps {
        if comptime![config.moves_registers()] {
            warpgroup::shrink_registers(PRODUCER_REGISTERS);
        }
        if warp == config.warps {
            producers::copy_weights(&mut weights, config);
        } else if warp == config.warps + 1 {
            producers::copy_inputs(&mut inputs, config);
        }
        if comptime![!config.target.has_hopper_pipeline()] {
            ptx::commit_copies();
            ptx::wait_for_copies();
        }
    } else {
        if comptime![config.moves_registers()] {
            warpgroup::grow_registers(comptime![(512 - PRODUCER_REGISTERS) / (config.warps / 4) / 8 * 8]);
        }
        if comptime![config.target.has_wgmma()] {
            #[unroll]
            for slab in 0..config.slabs {
                warpgroup::declare(comptime![config.sum_registers(slab)]);
            }
        }
        let mut consumer = Consumer { weights, inputs, held: Pipe::new(input_start, input_barriers, input_pipe) };
        let mut segment = Segment::first_of_cube(config);
        ptx::await_previous(config.target);
        while segment.exists(config) {
            let mut sums = consumer.multiply(&segment, segment.place(config).matrix, config);
            let mut complete = segment.is_whole(config);
            if !complete {
                complete = output::join(&mut sums, segment.tile, config);
            }
            if complete {
                output::finish(&sums, &segment.place(config), config);
            }
            segment.advance(config);
        }
    }
}
