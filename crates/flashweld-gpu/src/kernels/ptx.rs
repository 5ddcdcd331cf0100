//! Every line of inline PTX, as named primitives. Those that take a [`Target`] do nothing where it lacks them.
//! Shared-memory addresses are `u32` and global ones `u64`.

use cubecl::prelude::*;

use super::{F4, U2, U4};
use crate::Target;

/// The value that a variable holds. `gpu_asm!` would otherwise pass a mutable variable's address.
#[cube]
fn now<T: CubePrimitive>(variable: T) -> T {
    intrinsic!(|scope| variable.read_value(scope).into())
}

/// Lets the next kernel start once every cube has called this or ended.
#[cube]
pub fn launch_next(#[comptime] target: Target) {
    if comptime![target.has_hopper_pipeline()] {
        gpu_asm!("griddepcontrol.launch_dependents;");
    }
}

/// Waits until the previous kernel has ended. Before this, a kernel may use only weights, and must write nothing.
#[cube]
pub fn await_previous(#[comptime] target: Target) {
    if comptime![target.has_hopper_pipeline()] {
        gpu_asm!("griddepcontrol.wait;");
    }
}

/// The start of a kernel that has nothing to do before the previous one ends.
#[cube]
pub fn take_turn(#[comptime] target: Target) {
    launch_next(target);
    await_previous(target);
}

/// Brings an element's cache line into L2. It is safe before [`await_previous`], since L2 is coherent.
#[cube]
pub fn prefetch<T: CubePrimitive>(buffer: &[T], index: usize, #[comptime] target: Target) {
    if comptime![target.cuda.is_some()] {
        let address = global_address::<T>(buffer, index);
        gpu_asm!("prefetch.global.L2 [{}];", in(_) address);
    }
}

/// Reads a word that the previous kernel may still be writing, past L1. The result may only steer a prefetch.
#[cube]
pub fn peek(buffer: &[u32], index: usize) -> u32 {
    let address = global_address::<u32>(buffer, index);
    let value: u32;
    gpu_asm!("ld.relaxed.gpu.global.u32 {value}, [{address}];", value = out(_) value, address = in(_) address);
    value
}

#[cube]
pub fn global_address<T: CubePrimitive>(buffer: &[T], index: usize) -> u64 {
    let pointer = buffer[index..index + 1].as_ptr();
    let address: u64;
    gpu_asm!("mov.u64 {a}, {p};", a = out(_) address, p = in(_) pointer, options(pure, nomem));
    now::<u64>(address)
}

#[cube]
pub fn shared_address<T: CubePrimitive>(buffer: &[T]) -> u32 {
    let pointer = buffer.as_ptr();
    let address: u64;
    gpu_asm!("cvta.to.shared.u64 {a}, {p};", a = out(_) address, p = in(_) pointer, options(pure, nomem));
    u32::cast_from(address)
}

/// Makes an 8-byte barrier that one arrival completes. [`publish_barriers`] must follow.
#[cube]
pub fn barrier_init(barrier: u32) {
    let barrier = now::<u32>(barrier);
    gpu_asm!("mbarrier.init.shared::cta.b64 [{}], 1;", in(_) barrier);
}

/// Orders this unit's shared-memory writes before what the copy engine and the tensor cores do next.
#[cube]
pub fn publish_barriers() {
    gpu_asm!("fence.proxy.async.shared::cta;");
}

/// Whether the barrier has finished its phase of this parity. It waits a short while before it says no.
#[cube]
fn barrier_passed(barrier: u32, parity: u32) -> bool {
    let barrier = now::<u32>(barrier);
    let parity = now::<u32>(parity);
    let passed: u32;
    gpu_asm!(
        "{{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [{b}], {parity}; selp.u32 {passed}, 1, 0, p; }}",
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
    while !barrier_passed(barrier, parity) {
        attempts += 1;
        if attempts == 0x400_0000u32 {
            gpu_asm!("trap;");
        }
    }
}

/// An L2 policy for data that is read once, so that it does not displace activations, code and the KV cache.
#[cube]
pub fn streaming_policy() -> u64 {
    let policy: u64;
    gpu_asm!("createpolicy.fractional.L2::evict_first.b64 {}, 1.0;", out(_) policy, options(pure, nomem));
    policy
}

/// Starts a copy to shared memory, which completes the barrier's phase. All sizes are multiples of 16 bytes.
#[cube]
pub fn bulk_copy(to: u32, from: u64, bytes: u32, barrier: u32, policy: u64) {
    let barrier = now::<u32>(barrier);
    let bytes = now::<u32>(bytes);
    let to = now::<u32>(to);
    let from = now::<u64>(from);
    let policy = now::<u64>(policy);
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
pub fn bulk_prefetch(from: u64, bytes: u32, policy: u64) {
    let from = now::<u64>(from);
    let bytes = now::<u32>(bytes);
    let policy = now::<u64>(policy);
    gpu_asm!("cp.async.bulk.prefetch.L2.global.L2::cache_hint [{}], {}, {};", in(_) from, in(_) bytes, in(_) policy);
}

/// Adds one to a counter and returns its old value. After a `sync_cube`, it publishes what the cube wrote, and
/// acquires what cubes that counted earlier wrote. It sets the counter to zero instead if it was `last`.
#[cube]
pub fn count_arrival(counters: &[u32], index: usize, last: u32) -> u32 {
    let last = now::<u32>(last);
    let address = global_address::<u32>(counters, index);
    let old: u32;
    gpu_asm!(
        "atom.acq_rel.gpu.global.inc.u32 {old}, [{address}], {last};",
        old = out(_) old,
        address = in(_) address,
        last = in(_) last
    );
    old
}

/// `a × b + c` for a 16 × 16 f16 `a` and a 16 × 8 f16 `b`, spread over a warp.
///
/// With `lane = 4 * g + t`: the words of `a` are rows `g`, `g + 8`, `g`, `g + 8` at columns `2t`, `2t`, `2t + 8`,
/// `2t + 8`, each with the next column. The words of `b` are column `g` at rows `2t` and `2t + 8`, each with the next
/// row. `c` is rows `g` and `g + 8`, each at columns `2t` and `2t + 1`.
#[cube]
pub fn mma_f16(a: U4, b: U2, c: F4) -> F4 {
    let a = now::<U4>(a);
    let b = now::<U2>(b);
    let c = now::<F4>(c);
    let d: F4;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {d}, {a}, {b}, {c};",
        d = out(_) d,
        a = in(_) a,
        b = in(_) b,
        c = in(_) c,
        options(nomem)
    );
    d
}

/// Transposes an 8 × 8 matrix of 16-bit elements, of which lane `4 * g + t` holds row `g` at columns `2t`, `2t + 1`.
#[cube]
pub fn transpose_8x8(pair: u32) -> u32 {
    let pair = now::<u32>(pair);
    let moved: u32;
    gpu_asm!("movmatrix.sync.aligned.m8n8.trans.b16 {to}, {from};", to = out(_) moved, from = in(_) pair, options(nomem));
    moved
}

/// Picks four of the eight bytes of `low` and `high`, one by each nibble of `selector`.
#[cube]
pub fn permute_bytes(low: u32, high: u32, selector: u32) -> u32 {
    let low = now::<u32>(low);
    let high = now::<u32>(high);
    let selector = now::<u32>(selector);
    let picked: u32;
    gpu_asm!("prmt.b32 {}, {}, {}, {};", out(_) picked, in(_) low, in(_) high, in(_) selector, options(pure, nomem));
    picked
}
