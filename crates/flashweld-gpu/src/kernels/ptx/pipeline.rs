//! Barriers and asynchronous copies.

use cubecl::prelude::*;

use super::now;
use crate::{
    Target,
    kernels::{U2, U4},
};

/// Makes an 8-byte barrier whose phases each take `arrivals`. [`publish_shared()`] must follow.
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

/// One lane of the warp arrives for all of them.
#[cube]
pub fn barrier_arrive_once(barrier: u32) {
    let barrier = now::<u32>(barrier);
    gpu_asm!("{{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [{}]; }}", in(_) barrier);
}

/// Arrives, and makes the phase wait for `bytes` of copies too.
#[cube]
pub fn barrier_expect(barrier: u32, bytes: u32) {
    let barrier = now::<u32>(barrier);
    let bytes = now::<u32>(bytes);
    gpu_asm!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};", in(_) barrier, in(_) bytes);
}

/// Waits until `units` have reached named barrier `name`, from 1 to 15.
#[cube]
pub fn named_sync(name: u32, #[comptime] units: usize) {
    let name = now::<u32>(name);
    gpu_asm!("bar.sync {}, {};", in(_) name, const units);
}

/// Reaches a named barrier without waiting.
#[cube]
pub fn named_arrive(name: u32, #[comptime] units: usize) {
    let name = now::<u32>(name);
    gpu_asm!("bar.arrive {}, {};", in(_) name, const units);
}

#[cube]
pub fn sleep(#[comptime] nanoseconds: u32) {
    gpu_asm!("nanosleep.u32 {};", const nanoseconds);
}

/// Orders this unit's shared-memory writes before what the copy engine and the tensor cores do next.
#[cube]
pub fn publish_shared() {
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

/// Waits for the barrier's phase of this parity, and faults after some seconds, so that a bug cannot hang the GPU.
#[cube]
pub fn barrier_wait(barrier: u32, parity: u32, #[comptime] target: Target) {
    let sleeps = comptime![target.has_hopper_pipeline()];
    let mut attempts = 0u32;
    while !barrier_passed(barrier, parity, comptime![if sleeps { "try_wait" } else { "test_wait" }]) {
        if comptime![!sleeps] {
            sleep(32u32);
        }
        attempts += 1;
        if attempts == 0x400_0000u32 {
            // A real `trap` would make ptxas ignore the registers that `setmaxnreg` gives.
            gpu_asm!("{{ .reg .b64 null; mov.b64 null, 0; st.volatile.global.u32 [null], 0; }}");
        }
    }
}

/// An L2 policy.
#[cube]
fn cache_policy(#[comptime] eviction: &str) -> u64 {
    let policy: u64;
    gpu_asm!("createpolicy.fractional.L2::{}.b64 {}, 1.0;", const eviction, out(_) policy, options(pure, nomem));
    now::<u64>(policy)
}

/// Starts a copy to shared memory, which completes the barrier's phase. All sizes are multiples of 16 bytes. What is
/// read once leaves L2 first, so that it does not displace activations, code and the KV cache.
#[cube]
pub fn bulk_copy(to: u32, from: u64, bytes: u32, barrier: u32, read_once: bool, #[comptime] target: Target) {
    let barrier = now::<u32>(barrier);
    let bytes = now::<u32>(bytes);
    let to = now::<u32>(to);
    let from = now::<u64>(from);
    let policy = now::<u64>(select(read_once, cache_policy("evict_first"), cache_policy("evict_normal")));
    barrier_expect(barrier, bytes);
    gpu_asm!(
        "cp.async.bulk.shared::{}.global.mbarrier::complete_tx::bytes.L2::cache_hint [{}], [{}], {}, [{}], {};",
        // Consumer Blackwell makes a driver call of the cluster form, and older compilers know no other.
        const if target.cuda >= Some(120) { "cta" } else { "cluster" },
        in(_) to,
        in(_) from,
        in(_) bytes,
        in(_) barrier,
        in(_) policy
    );
}

/// Copies from shared memory, or adds it as f32s, and waits until it has been read.
#[cube]
pub fn bulk_store(to: u64, from: u32, #[comptime] bytes: usize, add: bool) {
    let (to, from) = (now::<u64>(to), now::<u32>(from));
    gpu_asm!("fence.proxy.async.global;");
    if add {
        gpu_asm!("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [{}], [{}], {};", in(_) to, in(_) from, const bytes);
    } else {
        gpu_asm!("cp.async.bulk.global.shared::cta.bulk_group [{}], [{}], {};", in(_) to, in(_) from, const bytes);
    }
    gpu_asm!("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;");
}

/// Adds one to a counter once this unit's bulk stores have landed, for [`load_acquiring()`] to see.
#[cube]
pub fn count_stores(counter: u64) {
    let counter = now::<u64>(counter);
    gpu_asm!("cp.async.bulk.wait_group 0; fence.proxy.async.global; red.release.gpu.global.add.u32 [{}], 1;", in(_) counter);
}

#[cube]
pub fn load_acquiring(address: u64) -> u32 {
    let address = now::<u64>(address);
    let value: u32;
    gpu_asm!("ld.acquire.gpu.global.u32 {}, [{}];", out(_) value, in(_) address);
    value
}

/// Starts to bring a range into L2.
#[cube]
pub fn bulk_prefetch(from: u64, bytes: u32) {
    let from = now::<u64>(from);
    let bytes = now::<u32>(bytes);
    gpu_asm!("cp.async.bulk.prefetch.L2.global [{}], {};", in(_) from, in(_) bytes);
}

/// The bytes of a tensor map.
pub const TENSOR_MAP_BYTES: usize = 128;

/// The address of a tensor map. The maps are the first parameter of the kernel called `kernel`.
#[cube]
pub fn tensor_map(#[comptime] kernel: &str, #[comptime] index: usize) -> u64 {
    let first: u64;
    gpu_asm!("{{ .reg .b64 p; mov.u64 p, {}_param_0; cvta.param.u64 {}, p; }}", const kernel, out(_) first, options(pure, nomem));
    first + comptime![(index * TENSOR_MAP_BYTES) as u64]
}

/// Starts to copy the box at `corner` of a four-dimensional tensor. What is outside the tensor becomes zeros.
#[cube]
pub fn copy_box(to: u32, map: u64, corner: U4, barrier: u32) {
    let to = now::<u32>(to);
    let map = now::<u64>(map);
    let corner = now::<U4>(corner);
    let barrier = now::<u32>(barrier);
    gpu_asm!(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}, {}], [{}];",
        in(_) to,
        in(_) map,
        in(_) corner,
        in(_) barrier
    );
}

/// Starts to copy 16 bytes to shared memory, or to write zeros there without reading.
#[cube]
pub fn copy_16_bytes(to: u32, from: u64, read: bool) {
    let to = now::<u32>(to);
    let from = now::<u64>(from);
    let bytes = now::<u32>(select(read, 16u32, 0u32));
    gpu_asm!("cp.async.cg.shared.global.L2::128B [{}], [{}], 16, {};", in(_) to, in(_) from, in(_) bytes);
}

/// Arrives at a barrier once this unit's 16-byte copies are done.
#[cube]
pub fn arrive_after_copies(barrier: u32) {
    let barrier = now::<u32>(barrier);
    gpu_asm!("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{}];", in(_) barrier);
}

#[cube]
pub fn commit_copies() {
    gpu_asm!("cp.async.commit_group;");
}

/// Waits for this unit's committed copies.
#[cube]
pub fn wait_for_copies() {
    gpu_asm!("cp.async.wait_group 0;");
}

#[cube]
pub fn clear_16_bytes(address: u32) {
    let address = now::<u32>(address);
    gpu_asm!("st.shared.v4.u32 [{}], {{0, 0, 0, 0}};", in(_) address);
}

/// A load that is started where it is written.
#[cube]
pub fn load_16_bytes(address: u64) -> U4 {
    let address = now::<u64>(address);
    let words: U4;
    gpu_asm!("ld.global.L1::no_allocate.v4.u32 {}, [{}];", out(_) words, in(_) address);
    words
}

#[cube]
pub fn load_8_bytes(address: u64) -> U2 {
    let address = now::<u64>(address);
    let words: U2;
    gpu_asm!("ld.global.v2.u32 {}, [{}];", out(_) words, in(_) address);
    words
}

/// An unsigned element of shared memory.
#[cube]
pub fn load_shared(address: u32, #[comptime] bytes: usize) -> u32 {
    let address = now::<u32>(address);
    let value: u32;
    gpu_asm!("ld.shared.u{} {}, [{}];", const 8 * bytes, out(_) value, in(_) address);
    value
}

#[cube]
pub fn load_shared_2(address: u32) -> U2 {
    let address = now::<u32>(address);
    let words: U2;
    gpu_asm!("ld.shared.v2.u32 {}, [{}];", out(_) words, in(_) address);
    words
}

#[cube]
pub fn load_shared_4(address: u32) -> U4 {
    let address = now::<u32>(address);
    let words: U4;
    gpu_asm!("ld.shared.v4.u32 {}, [{}];", out(_) words, in(_) address);
    words
}

/// `shape` is PTX's name for `T`.
#[cube]
pub fn store_shared<T: CubePrimitive>(address: u32, value: T, #[comptime] shape: &str) {
    let (address, value) = (now::<u32>(address), now::<T>(value));
    gpu_asm!("st.shared.{} [{}], {};", const shape, in(_) address, in(_) value);
}
