//! The main loop on Hopper: a persistent cube with one producer warp, and one or two consumer warpgroups of 64 rows.
//!
//! The producer takes items from a counter, and copies Q, K and V with the tensor memory accelerator. A consumer
//! multiplies with `wgmma`. With pipelining it starts the next block's first product together with this block's second,
//! and does the next softmax while that runs. The consumers take turns to start theirs, so that the tensor cores always
//! have one's products while another is in its softmax.

mod memory;
mod producer;

use cubecl::prelude::*;

use self::memory::Memory;
pub use self::memory::shared_bytes;
use super::{
    Flash, Storage,
    output::store_tile,
    scores::{Row, adjust, fetch_mask, lane_rows},
    sizes::Tensor,
    softmax::{Softmax, as_operands},
    tile::Tile,
};
use crate::kernels::{
    U4,
    collective::{filled, unit},
    pipe::Pipe,
    ptx::{
        self,
        warpgroup::{self, BOX_COLUMNS, ROW_BYTES, Registers, WARPGROUP},
    },
};

pub const NAME: &str = "hopper_attention";
/// The maps of Q, K and V.
pub const TENSOR_MAPS: usize = 3;
const WARPGROUP_ROWS: usize = 64;
/// How two consumers and the producer share the register file. One consumer needs no such care.
const CONSUMER_REGISTERS: usize = 232;
const PRODUCER_REGISTERS: usize = 40;
/// The first of the named barriers that pass the turn, and of those that each join one consumer's warps.
const TURNS: u32 = 1;
const CONSUMER_BARRIERS: u32 = 8;

impl Flash {
    fn consumers(&self) -> usize {
        self.warps / 4
    }

    fn takes_turns(&self) -> bool {
        self.pipelined && self.consumers() > 1
    }

    fn score_registers(&self) -> Registers {
        Registers::new("scores", self.lane_scores())
    }

    fn output_registers(&self) -> Registers {
        Registers::new("outputs", self.lane_outputs())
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
            warpgroup::shrink_registers(PRODUCER_REGISTERS);
        }
        if unit() < comptime![consumers * WARPGROUP + 32] {
            producer::produce(&memory, config, stages);
        }
    } else {
        if comptime![consumers > 1] {
            warpgroup::grow_registers(CONSUMER_REGISTERS);
        }
        warpgroup::declare(comptime![config.score_registers()]);
        warpgroup::declare(comptime![config.output_registers()]);
        let mut consumer = Consumer {
            group,
            queries: memory.pipe(Tensor::Queries, config, stages),
            keys: memory.pipe(Tensor::Keys, config, stages),
            values: memory.pipe(Tensor::Values, config, stages),
        };
        if group == comptime![consumers as u32 - 1] {
            consumer.pass_turn(config);
        }
        loop {
            consumer.queries.await_full();
            let tile = memory.receive();
            if tile.blocks == 0 {
                break;
            }
            consumer.run(&tile, config, queries_in_registers);
        }
    }
}

#[derive(CubeType)]
struct Consumer {
    group: u32,
    queries: Pipe,
    keys: Pipe,
    values: Pipe,
}

#[cube]
impl Consumer {
    fn run(&mut self, tile: &Tile, #[comptime] config: Flash, #[comptime] in_registers: bool) {
        let mut queries = filled::<U4>(U4::new(0u32), comptime![if in_registers { config.qk_steps() } else { 1 }]);
        if in_registers {
            self.load_queries(&mut queries, config);
            self.queries.release();
        }
        let mut probabilities = Array::<U4>::new(comptime![config.block / 16]);
        let mut softmax = Softmax::new(config);
        let (first, last) = (tile.first_block * config.block, (tile.first_block + tile.blocks - 1) * config.block);
        if config.pipelined {
            self.keys.await_full();
            self.start_scores(&queries, config, in_registers);
        }
        let rows = lane_rows(tile, config);
        #[unroll]
        for index in 0..comptime![config.lane_outputs()] {
            warpgroup::set(comptime![config.output_registers()], index, 0.0f32);
        }

        if config.pipelined {
            let fetched = fetch_mask(&rows, first, config);
            warpgroup::wait(0usize);
            as_operands(
                &self.take_scores(&rows, &fetched, &mut softmax, first, last, config, in_registers),
                &mut probabilities,
                config,
            );
            self.values.await_full();
            for key in range_stepped(first + config.block, last + 1, config.block) {
                let fetched = fetch_mask(&rows, key, config);
                self.keys.await_full();
                self.await_turn(config);
                self.start_scores(&queries, config, in_registers);
                self.start_outputs(&probabilities, config);
                self.pass_turn(config);
                warpgroup::wait(1usize);
                let next = self.take_scores(&rows, &fetched, &mut softmax, key, last, config, in_registers);
                // This wait's branch also keeps ptxas from moving the softmax behind the next line.
                self.values.await_following();
                warpgroup::wait(0usize);
                self.values.release();
                as_operands(&next, &mut probabilities, config);
                rescale(&softmax, config);
            }
            self.mix_values(&probabilities, tile, last, config);
        } else {
            for key in range_stepped(first, last + 1, config.block) {
                let fetched = fetch_mask(&rows, key, config);
                self.keys.await_full();
                self.start_scores(&queries, config, in_registers);
                warpgroup::wait(0usize);
                as_operands(
                    &self.take_scores(&rows, &fetched, &mut softmax, key, last, config, in_registers),
                    &mut probabilities,
                    config,
                );
                rescale(&softmax, config);
                self.mix_values(&probabilities, tile, key, config);
            }
        }
        store_tile(tile, &rows, &softmax, &warpgroup::get_all(comptime![config.output_registers()]), config);
    }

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

    fn load_queries(&self, queries: &mut Array<U4>, #[comptime] config: Flash) {
        let row = UNIT_POS_X / 32 * 16 + UNIT_POS_X % 16;
        #[unroll]
        for step in 0..comptime![config.qk_steps()] {
            let vector = (comptime![step as u32 % 4 * 2] + UNIT_POS_X / 16 % 2) ^ (row % 8);
            let start = self.queries.address() + comptime![(step / 4 * config.tile_rows() * ROW_BYTES) as u32];
            queries[step] = ptx::load_matrices(start + row * ROW_BYTES as u32 + 16 * vector, false);
        }
    }

    /// Starts `Q × Kᵀ`.
    fn start_scores(&self, queries: &Array<U4>, #[comptime] config: Flash, #[comptime] in_registers: bool) {
        let (sums, dtype) = comptime![(config.score_registers(), config.variant.dtype)];
        let left = warpgroup::swizzled_tile(
            self.queries.address() + self.group * comptime![(WARPGROUP_ROWS * ROW_BYTES) as u32],
            16usize,
        );
        let right = warpgroup::swizzled_tile(self.keys.address(), 16usize);
        warpgroup::fence();
        #[unroll]
        for step in 0..comptime![config.qk_steps()] {
            let b = warpgroup::advance(right, comptime![step / 4 * config.block * ROW_BYTES + step % 4 * 32]);
            if in_registers {
                warpgroup::multiply(sums, queries[step], b, comptime![step > 0], false, dtype);
            } else {
                let a = warpgroup::advance(left, comptime![step / 4 * config.tile_rows() * ROW_BYTES + step % 4 * 32]);
                warpgroup::multiply_tiles(sums, a, b, comptime![step > 0], dtype);
            }
        }
        warpgroup::commit();
    }

    /// Frees what the finished first product read, and returns its probabilities.
    #[allow(clippy::too_many_arguments)]
    fn take_scores(
        &mut self,
        rows: &Sequence<Row>,
        fetched: &Array<U4>,
        softmax: &mut Softmax,
        key: usize,
        last_key: usize,
        #[comptime] config: Flash,
        #[comptime] in_registers: bool,
    ) -> Array<f32> {
        self.keys.release();
        if comptime![!in_registers] {
            if key == last_key {
                self.queries.release();
            }
        }
        let mut scores = warpgroup::get_all(comptime![config.score_registers()]);
        adjust(&mut scores, rows, fetched, key, config);
        softmax.step(&mut scores, config);
        scores
    }

    /// Starts `O += P × V`.
    fn start_outputs(&self, probabilities: &Array<U4>, #[comptime] config: Flash) {
        let right = warpgroup::swizzled_tile(self.values.address(), comptime![config.block * ROW_BYTES]);
        warpgroup::fence();
        #[unroll]
        for step in 0..comptime![config.block / 16] {
            let b = warpgroup::advance(right, comptime![16 * step * ROW_BYTES]);
            warpgroup::multiply(
                comptime![config.output_registers()],
                probabilities[step],
                b,
                true,
                true,
                config.variant.dtype,
            );
        }
        warpgroup::commit();
    }

    /// The whole second product, of a block that may reach past its sequence. What lies there may be NaN, which a
    /// probability of zero would not remove, so it is cleared.
    fn mix_values(&mut self, probabilities: &Array<U4>, tile: &Tile, key: usize, #[comptime] config: Flash) {
        self.values.await_full();
        if comptime![config.variant.storage != Storage::Each] {
            if key + config.block > tile.keys {
                let vectors = comptime![ROW_BYTES / 16];
                for vector in range_stepped(
                    (tile.keys - key) * vectors + unit() % WARPGROUP,
                    comptime![config.block * vectors],
                    WARPGROUP,
                ) {
                    #[unroll]
                    for part in 0..comptime![config.slice.div_ceil(BOX_COLUMNS)] {
                        ptx::clear_16_bytes(
                            self.values.address() + (16 * vector + comptime![part * config.block * ROW_BYTES]) as u32,
                        );
                    }
                }
                ptx::publish_shared();
                ptx::named_sync(CONSUMER_BARRIERS + self.group, WARPGROUP);
            }
        }
        self.start_outputs(probabilities, config);
        warpgroup::wait(0usize);
        self.values.release();
    }
}

#[cube]
fn rescale(softmax: &Softmax, #[comptime] config: Flash) {
    let outputs = comptime![config.output_registers()];
    if plane_any(softmax.has_risen(config)) {
        #[unroll]
        for index in 0..outputs.len {
            warpgroup::set(outputs, index, warpgroup::get(outputs, index) * softmax.carry(index, config));
        }
    }
}
