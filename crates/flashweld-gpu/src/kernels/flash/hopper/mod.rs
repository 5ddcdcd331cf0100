//! The main loop on Hopper: a persistent cube with one producer warp, and one to three consumer warpgroups of 64 rows.
//!
//! The producer takes items from a counter, and copies Q, K and V with the tensor memory accelerator. A consumer
//! multiplies with `wgmma`.

mod backward;
mod exchange;
mod forward;
mod memory;
mod producer;
mod progress;

use cubecl::prelude::*;

use self::memory::Memory;
pub use self::memory::shared_bytes;
use super::{Flash, Pass, Storage, sizes::Tensor, tile::Tile};
use crate::kernels::{
    U4,
    collective::unit,
    pipe::Pipe,
    ptx::{
        self,
        warpgroup::{self, BOX_COLUMNS, Product, ROW_BYTES, Registers, WARPGROUP},
    },
};

pub const NAME: &str = "hopper_attention";
/// The maps of Q, K and V, and of the partner if there is one.
pub const TENSOR_MAPS: usize = 4;
const WARPGROUP_ROWS: usize = 64;
/// The first of the named barriers that pass the turn, and of those that each join one consumer's warps.
const TURNS: u32 = 1;
const CONSUMER_BARRIERS: u32 = 8;

impl Flash {
    fn consumers(&self) -> usize {
        self.warps / 4
    }

    /// How each consumer and the producer share the register file. One consumer needs no such care.
    fn registers(&self) -> (usize, usize) {
        if self.consumers() > 2 { (160, 32) } else { (232, 40) }
    }

    /// Whether the consumers start their products in turns, which gains nothing in the other passes.
    fn takes_turns(&self) -> bool {
        self.pipelined && self.consumers() > 1 && !matches!(self.pass, Pass::Forward | Pass::All)
    }

    fn score_registers(&self) -> Registers {
        Registers::new("scores", self.lane_scores())
    }

    fn output_registers(&self) -> Registers {
        Registers::new("outputs", self.lane_outputs())
    }

    fn partner_registers(&self) -> Registers {
        Registers::new("partners", self.lane_scores())
    }

    fn second_registers(&self) -> Registers {
        Registers::new("seconds", self.width(Tensor::SecondOutput) / 2)
    }

    fn products(&self) -> Product {
        if self.variant.integer.is_some() { Product::Bytes } else { Product::Floats(self.variant.dtype) }
    }
}

#[cube]
pub fn attend(#[comptime] config: Flash, #[comptime] stages: usize, #[comptime] queries_in_registers: bool) {
    let memory = Memory::new(config, stages);
    ptx::take_turn(config.target);
    // Taken from one lane, so that the compiler knows that a warp agrees on it.
    let group = plane_broadcast(UNIT_POS_X / WARPGROUP as u32, 0u32);
    let consumers = comptime![config.consumers()];
    if group == consumers as u32 {
        if comptime![consumers > 1] {
            warpgroup::shrink_registers(comptime![config.registers().1]);
        }
        if unit() < comptime![consumers * WARPGROUP + 32] {
            producer::produce(&memory, config, stages);
        } else if comptime![config.is_one_pass()] {
            let writer = unit() % WARPGROUP / 32 - 1;
            if unit() % 32 == 0 && writer < consumers {
                memory.exchange(writer as u32, config).write();
            }
        }
    } else {
        if comptime![consumers > 1] {
            warpgroup::grow_registers(comptime![config.registers().0]);
        }
        warpgroup::declare(comptime![config.score_registers()]);
        warpgroup::declare(comptime![config.output_registers()]);
        if comptime![config.pass.has_partner()] {
            warpgroup::declare(comptime![config.partner_registers()]);
            warpgroup::declare(comptime![config.second_registers()]);
        }
        if comptime![config.is_one_pass()] {
            warpgroup::declare(exchange::PIECE_SUMS);
        }
        let mut exchange = memory.exchange(group, config);
        let mut consumer = Consumer {
            group,
            terms: memory.terms,
            queries: memory.pipe(Tensor::Queries, config, stages),
            keys: memory.pipe(Tensor::Keys, config, stages),
            values: memory.pipe(Tensor::Values, config, stages),
        };
        if group == comptime![consumers as u32 - 1] {
            consumer.pass_turn(config);
        }
        loop {
            consumer.queries.await_full();
            let tile = memory.receive(&consumer.queries);
            if tile.blocks == 0 {
                break;
            }
            if comptime![config.pass == Pass::Forward] {
                consumer.run_forward(&tile, config, stages, queries_in_registers);
            } else {
                consumer.run_backward(&tile, &mut exchange, config);
            }
        }
        if comptime![config.is_one_pass()] {
            exchange.end_writer();
        }
    }
}

#[derive(CubeType)]
struct Consumer {
    group: u32,
    terms: u32,
    queries: Pipe,
    keys: Pipe,
    values: Pipe,
}

#[cube]
impl Consumer {
    fn await_turn(&self, #[comptime] config: Flash) {
        if comptime![config.takes_turns()] {
            ptx::named_sync(TURNS + self.group, comptime![2 * WARPGROUP]);
        }
    }

    fn pass_turn(&self, #[comptime] config: Flash) {
        if comptime![config.takes_turns()] {
            ptx::named_arrive(
                TURNS + (self.group + 1) % comptime![config.consumers() as u32],
                comptime![2 * WARPGROUP],
            );
        }
    }

    /// Where the terms are that go with a pipe's stage.
    fn terms_address(&self, pipe: &Pipe, #[comptime] config: Flash) -> u32 {
        self.terms
            + pipe.index() * comptime![(config.term_bytes(Tensor::Keys) + config.term_bytes(Tensor::Values)) as u32]
    }

    /// Starts a resident tensor times the block of what it is multiplied by, as a group of its own.
    fn start_dots(&self, #[comptime] tensor: Tensor, #[comptime] config: Flash) {
        let of_queries = comptime![tensor == Tensor::Queries];
        let sums = comptime![if of_queries { config.score_registers() } else { config.partner_registers() }];
        let rows = self.group * comptime![(WARPGROUP_ROWS * ROW_BYTES) as u32];
        let left = warpgroup::swizzled_tile(
            self.queries.address() + comptime![config.resident_offset(tensor) as u32] + rows,
            16usize,
        );
        let right =
            warpgroup::swizzled_tile(if of_queries { self.keys.address() } else { self.values.address() }, 16usize);
        warpgroup::fence();
        #[unroll]
        for step in 0..comptime![config.width(tensor) / 16] {
            let a = warpgroup::advance(left, comptime![step_bytes(step, config.tile_rows())]);
            let b = warpgroup::advance(right, comptime![step_bytes(step, config.block)]);
            warpgroup::multiply_tiles(sums, a, b, comptime![step > 0], false, comptime![config.products()]);
        }
        warpgroup::commit();
    }

    /// Clears the rows of the values' stage, and perhaps the keys', that are past the sequence. They may be NaN, which a
    /// probability of zero would not remove.
    fn clear_tail(&self, tile: &Tile, key: usize, #[comptime] keys_too: bool, #[comptime] config: Flash) {
        if comptime![config.variant.storage != Storage::Each] {
            if key + config.block > tile.keys {
                clear_rows(self.values.address(), tile.keys - key, Tensor::Values, config);
                if keys_too {
                    clear_rows(self.keys.address(), tile.keys - key, Tensor::Keys, config);
                }
                ptx::publish_shared();
                ptx::named_sync(CONSUMER_BARRIERS + self.group, WARPGROUP);
            }
        }
    }
}

#[cube]
fn clear_rows(stage: u32, first_row: usize, #[comptime] tensor: Tensor, #[comptime] config: Flash) {
    let vectors = comptime![ROW_BYTES / 16];
    for vector in range_stepped(first_row * vectors + unit() % WARPGROUP, comptime![config.block * vectors], WARPGROUP)
    {
        #[unroll]
        for part in 0..comptime![config.width(tensor).div_ceil(BOX_COLUMNS)] {
            ptx::clear_16_bytes(stage + (16 * vector + comptime![part * config.block * ROW_BYTES]) as u32);
        }
    }
}

/// The bytes from the start of a stage of `rows` to its `step`-th 16 columns.
fn step_bytes(step: usize, rows: usize) -> usize {
    step / 4 * rows * ROW_BYTES + step % 4 * 32
}

#[cube]
fn clear_sums(#[comptime] sums: Registers) {
    #[unroll]
    for index in 0..sums.len {
        warpgroup::set(sums, index, 0.0f32);
    }
}

/// Starts `sums += weights × block`, for the block at `address`.
#[cube]
fn start_mixing(#[comptime] sums: Registers, weights: &Array<U4>, address: u32, #[comptime] config: Flash) {
    let right = warpgroup::swizzled_tile(address, comptime![config.block * ROW_BYTES]);
    #[unroll]
    for step in 0..comptime![config.block / 16] {
        let b = warpgroup::advance(right, comptime![16 * step * ROW_BYTES]);
        warpgroup::multiply(sums, weights[step], b, true, true, comptime![Product::Floats(config.variant.dtype)]);
    }
}
