//! A warp's keys and values for one step of the `mma.sync` loop.
//!
//! L1 has room for few loads in flight beside a large shared memory. So Hopper brings the rows into shared memory
//! with bulk copies, and starts the next step's as soon as these are in registers. Other GPUs load them directly.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{Attend, PART_KEYS, PARTS, load_vector};
use crate::kernels::{U4, collective::unit, operands::operand, ptx};

impl Attend {
    /// The vectors of one part's keys, or of its values, in shared memory.
    fn staged_vectors(&self) -> usize {
        if self.bulk { PART_KEYS * self.vectors() } else { 0 }
    }

    /// The bytes that bulk copies would need.
    pub fn bulk_bytes(&self) -> usize {
        2 * PARTS * PART_KEYS * self.vectors() * 16
    }
}

#[derive(CubeType)]
pub struct Rows {
    /// For each part its keys, then its values.
    staged: Shared<[U4]>,
    barrier: u32,
}

#[cube]
impl Rows {
    pub fn new(#[comptime] config: Attend) -> Rows {
        let staged =
            Shared::<[U4]>::new_aligned_slice(comptime![(2 * PARTS * config.staged_vectors()).max(1)], 128usize);
        let mut barrier = 0u32;
        if config.bulk {
            barrier = ptx::shared_address::<u64>(&Shared::<[u64]>::new_slice(PARTS)) + UNIT_POS_X / 32 * 8;
            if unit() % 32 == 0 {
                ptx::barrier_init(barrier, 2u32);
                ptx::publish_shared();
            }
        }
        Rows { staged, barrier }
    }

    /// Asks for `rows` rows from vector `start` of the pools. The warp has finished with the last ones.
    pub fn request(&self, start: usize, rows: usize, #[comptime] config: Attend) {
        if config.bulk {
            sync_plane();
            if unit() % 32 == 0 && rows > 0 {
                #[unroll]
                for pool in 0..2usize {
                    let from =
                        ptx::global_address::<U4>(&operand::<U4>(comptime![[Role::Keys, Role::Values][pool]]), start);
                    let to = ptx::shared_address::<U4>(&self.staged) + 16 * first_vector(pool, config) as u32;
                    ptx::bulk_copy(
                        to,
                        from,
                        (rows * comptime![16 * config.vectors()]) as u32,
                        self.barrier,
                        true,
                        config.target,
                    );
                }
            }
        }
    }

    /// Waits for the rows of the request that follows `earlier` ones with rows.
    pub fn arrive(&self, earlier: u32, #[comptime] config: Attend) {
        if config.bulk {
            ptx::barrier_wait(self.barrier, earlier % 2, config.target);
        }
    }

    /// One vector of a row. Outside the rows in use it is zeros.
    pub fn vector(
        &self,
        #[comptime] role: Role,
        start: usize,
        row: usize,
        rows: usize,
        vector: usize,
        #[comptime] config: Attend,
    ) -> U4 {
        if config.bulk {
            load_vector(
                &self.staged,
                first_vector(comptime![(role == Role::Values) as usize], config),
                row,
                rows,
                vector,
                config,
            )
        } else {
            load_vector(&operand::<U4>(role), start, row, rows, vector, config)
        }
    }
}

#[cube]
fn first_vector(#[comptime] pool: usize, #[comptime] config: Attend) -> usize {
    (unit() / 32 * 2 + pool) * comptime![config.staged_vectors()]
}
