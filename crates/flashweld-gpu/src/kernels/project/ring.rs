//! Hopper's weight pipeline: each team has its own ring of stages in shared memory, which bulk copies fill.
//!
//! Weights do not depend on the previous kernel, so the ring is filled while that one still runs, and DRAM stays
//! busy across the gap between two launches. A team refills a stage as soon as it has read it, and never waits for
//! another team.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{
    config::{BARRIER_BYTES, Project, TEAM},
    locate,
};
use crate::kernels::{
    U4,
    collective::unit,
    operands::operand,
    ptx,
    weights::{chunk_bytes, chunk_start},
};

/// A place in a team's sequence of chunks.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Cursor {
    slot: usize,
    chunk: usize,
}

#[derive(CubeType, CubeTypeMut)]
pub struct Ring {
    /// The shared addresses of the team's first stage and first barrier.
    stages: u32,
    barriers: u32,
    /// The next chunk to ask for, and the end of the cube's slots.
    ahead: Cursor,
    end: usize,
    team: usize,
    /// The next stage to read, and the parity of its phase.
    stage: u32,
    parity: u32,
}

/// The shared memory of all the teams' stages.
#[cube]
pub fn ring_memory(#[comptime] config: Project) -> Shared<[U4]> {
    Shared::<[U4]>::new_aligned_slice(
        comptime![(config.teams * config.stages * config.stage_bytes() / 16).max(1)],
        128usize,
    )
}

#[cube]
impl Ring {
    /// Makes a team's ring for slots `start..end`. With no stages it does nothing, and must not be used.
    pub fn new(memory: &[U4], team: usize, start: usize, end: usize, #[comptime] config: Project) -> Ring {
        let mut stages = 0u32;
        let mut barriers = 0u32;
        if comptime![config.stages > 0] {
            let words = Shared::<[u64]>::new_slice(comptime![config.teams * config.stages]);
            stages =
                ptx::shared_address::<U4>(memory) + (team * comptime![config.stages * config.stage_bytes()]) as u32;
            barriers = ptx::shared_address::<u64>(&words) + (team * comptime![config.stages * BARRIER_BYTES]) as u32;
        }
        Ring { stages, barriers, ahead: Cursor { slot: start, chunk: team }, end, team, stage: 0u32, parity: 0u32 }
    }

    /// Fills every stage.
    pub fn start(&mut self, #[comptime] config: Project) {
        if unit() % TEAM == 0 {
            #[unroll]
            for stage in 0..config.stages {
                ptx::barrier_init(self.barriers + comptime![(stage * BARRIER_BYTES) as u32]);
            }
            ptx::publish_barriers();
        }
        sync_plane();
        for stage in 0..comptime![config.stages as u32] {
            self.request(stage, config);
        }
        let mut further = self.ahead;
        for _ in 0..config.lookahead {
            if further.slot < self.end {
                let (address, bytes) = further.advance(self.team, config);
                if unit() % TEAM == 0 {
                    ptx::bulk_prefetch(address, bytes, ptx::streaming_policy());
                }
            }
        }
    }

    /// Waits for the team's next chunk, and returns where it starts in the ring's memory, in vectors.
    pub fn acquire(&self, #[comptime] config: Project) -> usize {
        ptx::barrier_wait(self.barriers + self.stage * comptime![BARRIER_BYTES as u32], self.parity);
        (self.team * config.stages + self.stage as usize) * comptime![config.stage_bytes() / 16]
    }

    /// Refills the stage that the team has just read.
    pub fn release(&mut self, #[comptime] config: Project) {
        sync_plane();
        self.request(self.stage, config);
        self.stage += 1;
        if self.stage == comptime![config.stages as u32] {
            self.stage = 0;
            self.parity ^= 1;
        }
    }

    /// Asks for the next chunk. After the last one the next kernel may start, so that its weights queue up behind.
    fn request(&mut self, stage: u32, #[comptime] config: Project) {
        if self.ahead.slot < self.end {
            let (address, bytes) = self.ahead.advance(self.team, config);
            if unit() % TEAM == 0 {
                ptx::bulk_copy(
                    self.stages + stage * comptime![config.stage_bytes() as u32],
                    address,
                    bytes,
                    self.barriers + stage * comptime![BARRIER_BYTES as u32],
                    ptx::streaming_policy(),
                );
            }
            if comptime![config.trigger >= 2] {
                if self.ahead.slot + comptime![config.trigger - 2] >= self.end {
                    ptx::launch_next(config.target);
                }
            }
        }
    }
}

#[cube]
impl Cursor {
    /// Returns the address and the bytes of the chunk here, and moves on. Every team has a chunk in every tile.
    fn advance(&mut self, team: usize, #[comptime] config: Project) -> (u64, u32) {
        let (matrix, tile) = locate(self.slot, config);
        let mut address = 0u64;
        let mut bytes = 0usize;
        let mut chunks = 0usize;
        #[unroll]
        for index in 0..comptime![config.count()] {
            let shape = comptime![config.shape(index)];
            if matrix == index || comptime![index == 0] {
                let packed = operand::<U4>(comptime![Role::Matrix(index as u8)]);
                address = ptx::global_address::<U4>(&packed, chunk_start(tile, self.chunk, shape));
                bytes = chunk_bytes(self.chunk, shape);
                chunks = comptime![config.chunks(index)].runtime();
            }
        }
        self.chunk += config.teams;
        if self.chunk >= chunks {
            self.chunk = team;
            self.slot += 1;
        }
        (address, bytes as u32)
    }
}
