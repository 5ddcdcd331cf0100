//! Barriers and asynchronous copies.

use cubecl::prelude::*;

use super::now;

/// Makes an 8-byte barrier whose phases each take `arrivals`. [`publish_barriers`] must follow.
#[cube]
pub fn barrier_init(barrier: u32, arrivals: u32) {
    let barrier = now::<u32>(barrier);
    let arrivals = now::<u32>(arrivals);
    gpu_asm!("mbarrier.init.shared::cta.b64 [{}], {};", in(_) barrier, in(_) arrivals);
}

#[cube]
pub fn barrier_arrive(barrier: u32) {
    let barrier = now::<u32>(barrier);
    gpu_asm!("mbarrier.arrive.shared::cta.b64 _, [{}];", in(_) barrier);
}

/// `sync_cube` for the first `units` of a cube.
#[cube]
pub fn sync_first(#[comptime] units: usize) {
    gpu_asm!("bar.sync 1, {};", const units);
}

#[cube]
pub fn sleep(#[comptime] nanoseconds: u32) {
    gpu_asm!("nanosleep.u32 {};", const nanoseconds);
}

/// Orders this unit's shared-memory writes before what the copy engine and the tensor cores do next.
#[cube]
pub fn publish_barriers() {
    gpu_asm!("fence.proxy.async.shared::cta;");
}

/// Whether the barrier has finished its phase of this parity.
#[cube]
pub fn barrier_poll(barrier: u32, parity: u32) -> bool {
    barrier_passed(barrier, parity, "test_wait")
}

/// `how` is `test_wait`, or `try_wait`, which sleeps a short while before it says no.
#[cube]
fn barrier_passed(barrier: u32, parity: u32, #[comptime] how: &str) -> bool {
    let barrier = now::<u32>(barrier);
    let parity = now::<u32>(parity);
    let passed: u32;
    gpu_asm!(
        "{{ .reg .pred p; mbarrier.{how}.parity.shared::cta.b64 p, [{b}], {parity}; selp.u32 {passed}, 1, 0, p; }}",
        how = const how,
        passed = out(_) passed,
        b = in(_) barrier,
        parity = in(_) parity
    );
    passed != 0
}

/// Waits for the barrier's phase of this parity, and traps after some seconds, so that a bug cannot hang the GPU.
#[cube]
pub fn barrier_wait(barrier: u32, parity: u32) {
    let mut attempts = 0u32;
    while !barrier_passed(barrier, parity, "try_wait") {
        attempts += 1;
        if attempts == 0x400_0000u32 {
            gpu_asm!("trap;");
        }
    }
}

/// An L2 policy for data that is read once, so that it does not displace activations, code and the KV cache.
#[cube]
fn streaming_policy() -> u64 {
    let policy: u64;
    gpu_asm!("createpolicy.fractional.L2::evict_first.b64 {}, 1.0;", out(_) policy, options(pure, nomem));
    now::<u64>(policy)
}

/// Starts a copy to shared memory, which completes the barrier's phase. All sizes are multiples of 16 bytes.
#[cube]
pub fn bulk_copy(to: u32, from: u64, bytes: u32, barrier: u32) {
    let barrier = now::<u32>(barrier);
    let bytes = now::<u32>(bytes);
    let to = now::<u32>(to);
    let from = now::<u64>(from);
    let policy = streaming_policy();
    gpu_asm!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};", in(_) barrier, in(_) bytes);
    gpu_asm!(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [{}], [{}], {}, [{}], {};",
        in(_) to,
        in(_) from,
        in(_) bytes,
        in(_) barrier,
        in(_) policy
    );
}

/// Starts to bring a range into L2.
#[cube]
pub fn bulk_prefetch(from: u64, bytes: u32) {
    let from = now::<u64>(from);
    let bytes = now::<u32>(bytes);
    gpu_asm!("cp.async.bulk.prefetch.L2.global [{}], {};", in(_) from, in(_) bytes);
}
