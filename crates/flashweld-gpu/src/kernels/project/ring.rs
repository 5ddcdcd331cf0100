//! Hopper's weight pipeline: a producer warp fills a ring of stages in shared memory with bulk copies. A stage is one
//! chunk for each team, which is one contiguous range of a tile.
//!
//! Weights do not depend on earlier kernels, so the ring is filled while those still run, and DRAM stays busy across
//! the gaps between launches. Until the teams start, the producer keeps only one stage in flight: a deeper queue
//! would make every load and store on the critical path wait behind it.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    config::{BARRIER_BYTES, Project},
    locate,
};
use crate::kernels::{
    U4,
    collective::unit,
    operands::operand,
    ptx,
    weights::{chunk_start, run_bytes},
};

/// A prefetch does not say when it is done, so each is given about the time of a DRAM access.
const LOOKAHEAD_PAUSE_NS: u32 = 600;

/// The ring's memory, and a place in it.
#[derive(CubeType, CubeTypeMut)]
pub struct Ring {
    /// The shared addresses of the first stage and of the first barrier.
    stages: u32,
    barriers: u32,
    stage: u32,
    parity: u32,
}

/// A place in the cube's sequence of stages.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Cursor {
    slot: usize,
    chunk: usize,
}

#[cube]
pub fn ring_memory(#[comptime] config: Project) -> Shared<[U4]> {
    Shared::<[U4]>::new_aligned_slice(comptime![(config.stages * config.stage_bytes() / 16).max(1)], 128usize)
}

#[cube]
impl Ring {
    /// The whole cube calls this. With no stages it does nothing, and the ring must not be used.
    pub fn new(memory: &[U4], #[comptime] config: Project) -> Ring {
        let mut ring = Ring { stages: 0u32, barriers: 0u32, stage: 0u32, parity: 0u32 };
        if comptime![config.stages > 0] {
            let barriers = Shared::<[u64]>::new_slice(comptime![2 * config.stages]);
            ring.stages = ptx::shared_address::<U4>(memory);
            ring.barriers = ptx::shared_address::<u64>(&barriers);
            if unit() == config.unit_count() {
                #[unroll]
                for stage in 0..comptime![config.stages as u32] {
                    ptx::barrier_init(full(ring.barriers, stage), 1u32);
                    ptx::barrier_init(empty(ring.barriers, stage), comptime![config.unit_count() as u32]);
                }
                ptx::publish_shared();
            }
            sync_cube();
        }
        ring
    }

    fn next(&mut self, #[comptime] config: Project) {
        self.stage += 1;
        if self.stage == comptime![config.stages as u32] {
            self.stage = 0;
            self.parity ^= 1;
        }
    }

    /// Streams slots `start..end`. One unit calls this.
    pub fn produce(&mut self, start: usize, end: usize, #[comptime] config: Project) {
        let mut cursor = Cursor { slot: start, chunk: 0usize };
        let started = empty(self.barriers, 0u32);
        while cursor.slot < end && self.parity == 0 {
            let (address, bytes) = cursor.advance(config);
            if self.stage > 0 {
                let previous = full(self.barriers, self.stage - 1);
                let mut waiting = true;
                while waiting {
                    waiting = !(ptx::barrier_poll(previous, 0u32) || ptx::barrier_poll(started, 0u32));
                }
            }
            self.fill(address, bytes, config);
        }
        let mut further = cursor;
        for _ in 0..config.lookahead {
            ptx::sleep(LOOKAHEAD_PAUSE_NS);
            if further.slot >= end || ptx::barrier_poll(started, 0u32) {
                break;
            }
            let (address, bytes) = further.advance(config);
            ptx::bulk_prefetch(address, bytes);
        }
        // The waits below are bounded, so they must not include the previous kernel, however long that takes.
        ptx::await_previous(config.target);
        while cursor.slot < end {
            let (address, bytes) = cursor.advance(config);
            ptx::barrier_wait(empty(self.barriers, self.stage), self.parity ^ 1, config.target);
            self.fill(address, bytes, config);
        }
    }

    fn fill(&mut self, address: u64, bytes: u32, #[comptime] config: Project) {
        let to = self.stages + self.stage * comptime![config.stage_bytes() as u32];
        ptx::bulk_copy(to, address, bytes, full(self.barriers, self.stage), true, config.target);
        self.next(config);
    }

    /// Waits for the next stage, and returns where it starts in the ring's memory, in vectors.
    pub fn acquire(&self, #[comptime] config: Project) -> usize {
        ptx::barrier_wait(full(self.barriers, self.stage), self.parity, config.target);
        self.stage as usize * comptime![config.stage_bytes() / 16]
    }

    /// Says that this unit has read the stage.
    pub fn release(&mut self, #[comptime] config: Project) {
        ptx::barrier_arrive(empty(self.barriers, self.stage));
        self.next(config);
    }
}

/// The barrier that a stage's copy completes.
#[cube]
fn full(barriers: u32, stage: u32) -> u32 {
    barriers + stage * comptime![2 * BARRIER_BYTES as u32]
}

/// The barrier that the teams complete when they have read a stage.
#[cube]
fn empty(barriers: u32, stage: u32) -> u32 {
    full(barriers, stage) + comptime![BARRIER_BYTES as u32]
}

#[cube]
impl Cursor {
    /// Returns the address and the bytes of the stage here, and moves on.
    fn advance(&mut self, #[comptime] config: Project) -> (u64, u32) {
        let (matrix, tile) = locate(self.slot, config);
        let mut address = 0u64;
        let mut bytes = 0usize;
        let mut chunks = 0usize;
        #[unroll]
        for index in 0..comptime![config.count()] {
            let shape = comptime![config.shape(index)];
            if matrix == index || comptime![index == 0] {
                let packed = operand::<U4>(comptime![Role::Matrix(index as u8)]);
                chunks = comptime![config.chunks(index)].runtime();
                address = ptx::global_address::<U4>(&packed, chunk_start(tile, self.chunk, shape));
                bytes = run_bytes(self.chunk, config.teams, shape);
            }
        }
        self.chunk += config.teams;
        if self.chunk >= chunks {
            self.chunk = 0;
            self.slot += 1;
        }
        (address, bytes as u32)
    }
}
