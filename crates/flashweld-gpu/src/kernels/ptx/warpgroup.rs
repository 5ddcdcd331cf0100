//! Hopper's asynchronous matrix instructions, which four warps issue together.

use cubecl::prelude::*;

use super::now;
use crate::kernels::U4;

/// Named 32-bit PTX registers. `wgmma` updates its registers after it has been issued, so they must stay out of the
/// hands of the C++ compiler, which would copy them meanwhile. Moves to and from them cost nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Registers {
    pub name: &'static str,
    pub start: usize,
    pub len: usize,
}

impl Registers {
    pub const fn new(name: &'static str, len: usize) -> Self {
        Self { name, start: 0, len }
    }

    fn at(&self, index: usize) -> String {
        format!("{}{}", self.name, self.start + index)
    }

    fn list(&self) -> String {
        format!("{{{}}}", (0..self.len).map(|index| self.at(index)).collect::<Vec<_>>().join(","))
    }
}

/// Declares registers, before their first use.
#[cube]
pub fn declare(#[comptime] registers: Registers) {
    gpu_asm!(".reg .b32 {}<{}>;", const registers.name, const registers.len, options(nomem));
}

#[cube]
pub fn get(#[comptime] registers: Registers, #[comptime] index: usize) -> f32 {
    let value: f32;
    gpu_asm!("mov.b32 {}, {};", out(_) value, const registers.at(index), options(nomem));
    value
}

/// The descriptor of a tile in shared memory, without swizzling. It is made of blocks of 8 rows of 16 bytes, which are
/// `along_k` bytes apart within a row of blocks, and `across` bytes apart between such rows.
#[cube]
pub fn plain_tile(address: u32, #[comptime] along_k: usize, #[comptime] across: usize) -> u64 {
    u64::cast_from((address & 0x3FFFF) >> 4) | comptime![((along_k as u64 >> 4) << 16) | ((across as u64 >> 4) << 32)]
}

/// Starts `sums = a × b`, or `+=`, for 64 × 16 f16s in registers, each warp's as for `mma_f16`, and a tile `b` with 16
/// columns and a row for each column of the result.
#[cube]
pub fn multiply(#[comptime] sums: Registers, a: U4, b: u64, #[comptime] add: bool) {
    let a = now::<U4>(a);
    let b = now::<u64>(b);
    gpu_asm!(
        "wgmma.mma_async.sync.aligned.m64n{}k16.f32.f16.f16 {}, {}, {}, {}, 1, 1, 0;",
        const 2 * sums.len,
        const sums.list(),
        in(_) a,
        in(_) b,
        const add as u32
    );
}

/// Orders earlier writes of registers before the `wgmma`s that use them.
#[cube]
pub fn fence() {
    gpu_asm!("wgmma.fence.sync.aligned;");
}

/// Makes a group of the `wgmma`s that were started since the last one.
#[cube]
pub fn commit() {
    gpu_asm!("wgmma.commit_group.sync.aligned;");
}

/// Waits until at most `pending` groups are unfinished.
#[cube]
pub fn wait(#[comptime] pending: usize) {
    gpu_asm!("wgmma.wait_group.sync.aligned {};", const pending);
}
