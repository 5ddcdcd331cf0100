//! Hopper's weight pipeline: a producer warp fills a [`Pipe`] with bulk copies. A stage is one chunk for each team, which
//! is one contiguous range of a tile. It is filled while earlier kernels still run, so that DRAM stays busy across the
//! gaps between launches.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{config::Project, locate};
use crate::kernels::{
    U4,
    collective::unit,
    operands::operand,
    pipe::Pipe,
    ptx,
    weights::{chunk_start, run_bytes},
};

/// A prefetch does not say when it is done, so each is given about the time of a DRAM access.
const LOOKAHEAD_PAUSE_NS: u32 = 600;

/// A place in the cube's sequence of stages.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Cursor {
    slot: usize,
    chunk: usize,
}

#[cube]
pub fn ring_memory(#[comptime] config: Project) -> Shared<[U4]> {
    Shared::<[U4]>::new_aligned_slice(comptime![(config.ring().bytes() / 16).max(1)], 128usize)
}

/// The whole cube calls this. With no stages it does nothing, and the ring must not be used.
#[cube]
pub fn open_ring(memory: &[U4], #[comptime] config: Project) -> Pipe {
    if comptime![config.stages > 0] {
        let barriers = ptx::shared_address::<u64>(&Shared::<[u64]>::new_slice(comptime![2 * config.stages]));
        let ring = Pipe::new(ptx::shared_address::<U4>(memory), barriers, comptime![config.ring()]);
        if unit() == config.unit_count() {
            ring.open();
        }
        sync_cube();
        ring
    } else {
        Pipe::new(0u32, 0u32, comptime![config.ring()])
    }
}

/// Streams slots `start..end`. One unit calls this.
#[cube]
pub fn produce(ring: &mut Pipe, start: usize, end: usize, #[comptime] config: Project) {
    let mut cursor = Cursor { slot: start, chunk: 0usize };
    while cursor.slot < end && ring.in_first_round() {
        let (address, bytes) = cursor.advance(config);
        ring.await_shallow_queue();
        ring.copy(0u32, address, bytes, true);
        ring.finish_copies();
    }
    let mut further = cursor;
    for _ in 0..config.lookahead {
        ptx::sleep(LOOKAHEAD_PAUSE_NS);
        if further.slot >= end || ring.has_started() {
            break;
        }
        let (address, bytes) = further.advance(config);
        ptx::bulk_prefetch(address, bytes);
    }
    // The waits below are bounded, so they must not include the previous kernel, however long that takes.
    ptx::await_previous(config.target);
    while cursor.slot < end {
        let (address, bytes) = cursor.advance(config);
        ring.await_empty();
        ring.copy(0u32, address, bytes, true);
        ring.finish_copies();
    }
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
