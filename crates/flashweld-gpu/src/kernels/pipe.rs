//! A ring of stages in shared memory, which a producer warp fills and consumer warps read. Each stage has a barrier for
//! being full, then one for being empty.

use cubecl::prelude::*;

use super::{
    collective::{filled, unit},
    ptx,
};
use crate::Target;

pub const BARRIER_PAIR_BYTES: usize = 16;

/// The sizes of a pipe, and who arrives at its barriers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PipeShape {
    pub stages: usize,
    pub stage_bytes: usize,
    /// The bulk copies that fill a stage, or the units that do.
    pub copies: usize,
    pub reading_warps: usize,
    /// Whether each lane loads for itself, and so arrives itself. `wgmma` reads for a whole warp.
    pub lanes_read: bool,
    /// Whether the two cubes of a pair get the same stages, of which each copies half. Only `wgmma` reads such a pipe.
    pub paired: bool,
    pub target: Target,
}

impl PipeShape {
    fn releases(&self) -> usize {
        self.reading_warps * if self.lanes_read { 32 } else { 1 } * if self.paired { ptx::PAIR } else { 1 }
    }

    pub fn bytes(&self) -> usize {
        self.stages * self.stage_bytes
    }

    pub fn barrier_bytes(&self) -> usize {
        self.stages * BARRIER_PAIR_BYTES
    }
}

/// One side's place in a pipe.
#[derive(CubeType)]
pub struct Pipe {
    start: u32,
    barriers: u32,
    /// The stages that it has been through, modulo two rounds.
    count: Array<u32>,
    #[cube(comptime)]
    shape: PipeShape,
}

#[cube]
impl Pipe {
    pub fn new(start: u32, barriers: u32, #[comptime] shape: PipeShape) -> Pipe {
        Pipe { start, barriers, count: filled::<u32>(0u32, 1usize), shape }
    }

    /// Makes the barriers. One unit calls this, and a `sync_cube` or a `sync_pair` must follow.
    pub fn open(&self) {
        let shape = comptime![self.shape];
        let bulk = comptime![shape.target.has_hopper_pipeline()];
        #[unroll]
        for stage in 0..shape.stages {
            let full = self.barriers + comptime![(stage * BARRIER_PAIR_BYTES) as u32];
            ptx::barrier_init(full, comptime![if bulk { shape.copies as u32 } else { 32 }]);
            ptx::barrier_init(full + 8, comptime![shape.releases() as u32]);
        }
        if bulk {
            ptx::publish_shared();
        }
    }

    fn stage(&self, count: u32) -> u32 {
        count - self.parity(count) * comptime![self.shape.stages as u32]
    }

    fn parity(&self, count: u32) -> u32 {
        u32::cast_from(count >= comptime![self.shape.stages as u32])
    }

    fn following(&self) -> u32 {
        select(self.count[0] == comptime![2 * self.shape.stages as u32 - 1], 0u32, self.count[0] + 1)
    }

    fn barrier(&self, count: u32) -> u32 {
        self.barriers + self.stage(count) * BARRIER_PAIR_BYTES as u32
    }

    /// The stage's number.
    pub fn index(&self) -> u32 {
        self.stage(self.count[0])
    }

    /// Where the stage is in the pipe's memory.
    pub fn offset(&self) -> u32 {
        self.index() * comptime![self.shape.stage_bytes as u32]
    }

    pub fn address(&self) -> u32 {
        self.start + self.offset()
    }

    /// Whether it is in an even round. The first ends when this first says no.
    pub fn in_first_round(&self) -> bool {
        self.parity(self.count[0]) == 0
    }

    /// The barrier that the stage's copies complete.
    pub fn full(&self) -> u32 {
        self.barrier(self.count[0])
    }

    pub fn await_full(&self) {
        ptx::barrier_wait(self.full(), self.parity(self.count[0]), comptime![self.shape.target]);
    }

    /// Waits for the stage after this one.
    pub fn await_following(&self) {
        ptx::barrier_wait(self.barrier(self.following()), self.parity(self.following()), comptime![self.shape.target]);
    }

    pub fn await_empty(&self) {
        ptx::barrier_wait(self.full() + 8, self.parity(self.count[0]) ^ 1, comptime![self.shape.target]);
    }

    /// In the first round, whether the consumers have read a stage.
    pub fn has_started(&self) -> bool {
        ptx::barrier_poll(self.barriers + 8, 0u32)
    }

    /// In the first round, waits until the stage before this one is full, or the consumers have started.
    ///
    /// Weights do not depend on earlier kernels, so they are copied while those still run. With more than one stage in
    /// flight, every load and store on the critical path would wait behind them.
    pub fn await_shallow_queue(&self) {
        let mut waiting = self.count[0] > 0;
        while waiting {
            waiting = !(ptx::barrier_poll(self.barrier(self.count[0] - 1), 0u32) || self.has_started());
        }
    }

    /// Starts a copy to `offset` in the stage. One lane starts a bulk copy; before Hopper the whole warp calls this.
    pub fn copy(&self, offset: u32, from: u64, bytes: u32, read_once: bool) {
        let target = comptime![self.shape.target];
        if comptime![self.shape.paired] {
            let own = CUBE_POS_X % 2 * (bytes / 2);
            ptx::barrier_expect(self.full(), bytes);
            ptx::bulk_copy_to_both(self.address() + offset + own, from + u64::cast_from(own), bytes / 2, self.full());
        } else if comptime![target.has_hopper_pipeline()] {
            ptx::bulk_copy(self.address() + offset, from, bytes, self.full(), read_once, target);
        } else {
            let own = unit() as u32 % 32 * 16;
            let (to, from) = (self.address() + offset + own, from + u64::cast_from(own));
            // Unrolled, the copies share their address registers, and none waits for the one before it.
            #[unroll]
            for step in 0..comptime![(self.shape.stage_bytes / self.shape.copies).div_ceil(512)] {
                if own + comptime![512 * step as u32] < bytes {
                    ptx::copy_16_bytes(to + comptime![512 * step as u32], from + comptime![512 * step as u64], true);
                }
            }
        }
    }

    /// Moves on, after the last [`Pipe::copy`] to a stage.
    pub fn finish_copies(&mut self) {
        if comptime![!self.shape.target.has_hopper_pipeline()] {
            ptx::arrive_after_copies(self.full());
        }
        self.next();
    }

    /// The producer's last call. A cube must not end while the other of its pair can still arrive at its barriers.
    pub fn close(&mut self) {
        if comptime![self.shape.paired] {
            for _ in 0..self.shape.stages {
                self.await_empty();
                self.next();
            }
        }
    }

    /// Says that this warp has read the stage, and moves on.
    pub fn release(&mut self) {
        if comptime![self.shape.paired] {
            ptx::barrier_arrive_in_both(self.full() + 8);
        } else if comptime![self.shape.lanes_read] {
            ptx::barrier_arrive(self.full() + 8);
        } else {
            ptx::barrier_arrive_once(self.full() + 8);
        }
        self.next();
    }

    /// [`Pipe::release`] by a reader that is one lane.
    pub fn release_alone(&mut self) {
        ptx::barrier_arrive(self.full() + 8);
        self.next();
    }

    pub fn next(&mut self) {
        self.count[0] = self.following();
    }
}
