//! Every line of inline PTX, as named primitives. Those that take a [`Target`] do nothing where it lacks them.
//! Shared-memory addresses are `u32` and global ones `u64`.

mod cluster;
mod pipeline;
mod warp;
pub mod warpgroup;

use cubecl::prelude::*;

pub use self::{cluster::*, pipeline::*, warp::*};
use crate::Target;

/// About how long a kernel takes to be placed. It is less than any kernel of a layer runs.
const PLACEMENT_NS: u32 = 1500;

/// PTX's name for a type.
fn suffix(dtype: flashweld_core::attention::Dtype) -> String {
    format!("{dtype:?}").to_lowercase()
}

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

/// All that a cube does which only pads its grid. It keeps its [slot](Target::slot_bytes) until the next kernel's cubes have
/// been placed, or two of those would land on its multiprocessor.
#[cube]
pub fn hold_slot(#[comptime] target: Target) {
    if comptime![target.has_hopper_pipeline()] {
        await_previous(target);
        sleep(PLACEMENT_NS);
    }
}

/// Brings an element's cache line into L2. It is safe before [`await_previous()`], since L2 is coherent.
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

/// Adds one to a counter, or sets it to zero if it was `last`, and returns its old value.
#[cube]
pub fn count(counters: &[u32], index: usize, last: u32) -> u32 {
    increment(counters, index, last, "relaxed")
}

/// [`count()`] after a `sync_cube`: it publishes what the cube wrote, and acquires what cubes that counted earlier wrote.
#[cube]
pub fn count_arrival(counters: &[u32], index: usize, last: u32) -> u32 {
    increment(counters, index, last, "acq_rel")
}

#[cube]
fn increment(counters: &[u32], index: usize, last: u32, #[comptime] order: &str) -> u32 {
    let last = now::<u32>(last);
    let address = global_address::<u32>(counters, index);
    let old: u32;
    gpu_asm!("atom.{}.gpu.global.inc.u32 {}, [{}], {};", const order, out(_) old, in(_) address, in(_) last);
    old
}
