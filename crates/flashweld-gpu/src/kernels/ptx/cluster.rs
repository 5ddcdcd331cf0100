//! Pairs of cubes, which Hopper runs at the same time, and which can reach each other's shared memory.

use cubecl::prelude::*;

use super::now;

/// The cubes of a pair.
pub const PAIR: usize = 2;

/// `sync_cube` for both cubes, after which each can use the barriers that the other has made.
#[cube]
pub fn sync_pair() {
    gpu_asm!("barrier.cluster.arrive; barrier.cluster.wait;");
}

/// The warp arrives once at a barrier in each cube.
#[cube]
pub fn barrier_arrive_in_both(barrier: u32) {
    let (barrier, lane) = (now::<u32>(barrier), now::<u32>(UNIT_POS_X % 32));
    gpu_asm!(
        "{{ .reg .pred p; .reg .b32 a; setp.lt.u32 p, {lane}, 2; @p mapa.shared::cluster.u32 a, {barrier}, {lane}; @p mbarrier.arrive.shared::cluster.b64 _, [a]; }}",
        lane = in(_) lane,
        barrier = in(_) barrier
    );
}

/// Starts a copy to the same place in both cubes, which counts at the same barrier of each.
#[cube]
pub fn bulk_copy_to_both(to: u32, from: u64, bytes: u32, barrier: u32) {
    let (to, from, bytes, barrier) = (now::<u32>(to), now::<u64>(from), now::<u32>(bytes), now::<u32>(barrier));
    gpu_asm!(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [{}], [{}], {}, [{}], 3;",
        in(_) to,
        in(_) from,
        in(_) bytes,
        in(_) barrier
    );
}
