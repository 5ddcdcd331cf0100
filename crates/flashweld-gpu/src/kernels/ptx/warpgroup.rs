//! Hopper's asynchronous matrix instructions, which four warps issue together.

use cubecl::prelude::*;

use flashweld_core::attention::Dtype;

use super::{now, suffix};
use crate::kernels::{U2, U4, collective::vector2};

/// The units of a warpgroup.
pub const WARPGROUP: usize = 128;
/// A *box* is rows of 64 16-bit columns, with the 128-byte swizzle that both the copies and `wgmma` use.
pub const BOX_COLUMNS: usize = 64;
pub const ROW_BYTES: usize = 128;
/// The swizzle repeats every eight rows, and boxes must start where it does.
pub const SWIZZLE_BYTES: usize = 8 * ROW_BYTES;

/// Named 32-bit PTX registers. `wgmma` updates its registers after it has been issued, so they must stay out of the
/// hands of the C++ compiler, which would copy them meanwhile. Moves to and from them cost nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Registers {
    pub name: &'static str,
    pub len: usize,
}

impl Registers {
    pub const fn new(name: &'static str, len: usize) -> Self {
        Self { name, len }
    }

    fn at(&self, index: usize) -> String {
        format!("{}{index}", self.name)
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

#[cube]
pub fn get_all(#[comptime] registers: Registers) -> Array<f32> {
    let mut values = Array::<f32>::new(registers.len);
    #[unroll]
    for index in 0..registers.len {
        values[index] = get(registers, index);
    }
    values
}

#[cube]
pub fn set(#[comptime] registers: Registers, #[comptime] index: usize, value: f32) {
    let value = now::<f32>(value);
    gpu_asm!("mov.b32 {}, {};", const registers.at(index), in(_) value, options(nomem));
}

/// The descriptor of a tile of adjacent 128-byte rows, with the 128-byte swizzle. If it is read transposed, each
/// further 64 columns are `next_box` bytes on.
#[cube]
pub fn swizzled_tile(address: u32, #[comptime] next_box: usize) -> U2 {
    let start = ((address & 0x3FFFF) >> 4) | comptime![(next_box as u32 >> 4) << 16];
    vector2::<u32>(start, comptime![(SWIZZLE_BYTES as u32 >> 4) | 0x4000_0000])
}

/// The descriptor of the tile that starts `bytes` further on.
#[cube]
pub fn advance(tile: U2, #[comptime] bytes: usize) -> U2 {
    vector2::<u32>(tile.extract(0usize) + comptime![bytes as u32 >> 4], tile.extract(1usize))
}

/// What is multiplied.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Product {
    Floats(Dtype),
    /// Signed bytes, two in place of each 16-bit element. The sums are i32.
    Bytes,
}

impl Product {
    fn instruction(self, sums: Registers) -> String {
        let kind = match self {
            Self::Floats(dtype) => format!("k16.f32.{0}.{0}", suffix(dtype)),
            Self::Bytes => "k32.s32.s8.s8".into(),
        };
        format!("wgmma.mma_async.sync.aligned.m64n{}{kind} {}", 2 * sums.len, sums.list())
    }

    /// The last operands: whether to add, and for floats their signs and `transposes`.
    fn flags(self, add: bool, transposes: &str) -> String {
        if self == Self::Bytes { format!("{}", add as u32) } else { format!("{}, 1, 1, {transposes}", add as u32) }
    }
}

/// Starts `sums = a × b`, or `+=`. `a` is 64 × 16 in registers, each warp's as for `mma`. The tile `b` has a row for
/// each column of the result, or, if it is `transposed`, 16 rows.
#[cube]
pub fn multiply(
    #[comptime] sums: Registers,
    a: U4,
    b: U2,
    #[comptime] add: bool,
    #[comptime] transposed: bool,
    #[comptime] product: Product,
) {
    let a = now::<U4>(a);
    let b = now::<U2>(b);
    gpu_asm!(
        "{{ .reg .b64 b; mov.b64 b, {}; {}, {}, b, {}; }}",
        in(_) b,
        const product.instruction(sums),
        in(_) a,
        const product.flags(add, if transposed { "1" } else { "0" })
    );
}

/// The same with `a` in shared memory too, where both are `transposed` or neither is.
#[cube]
pub fn multiply_tiles(
    #[comptime] sums: Registers,
    a: U2,
    b: U2,
    #[comptime] add: bool,
    #[comptime] transposed: bool,
    #[comptime] product: Product,
) {
    let a = now::<U2>(a);
    let b = now::<U2>(b);
    gpu_asm!(
        "{{ .reg .b64 a, b; mov.b64 a, {}; mov.b64 b, {}; {}, a, b, {}; }}",
        in(_) a,
        in(_) b,
        const product.instruction(sums),
        const product.flags(add, if transposed { "1, 1" } else { "0, 0" })
    );
}

/// Gives back all but `count` of each unit's registers.
#[cube]
pub fn shrink_registers(#[comptime] count: usize) {
    gpu_asm!("setmaxnreg.dec.sync.aligned.u32 {};", const count);
}

/// Waits until each unit can have `count` registers.
#[cube]
pub fn grow_registers(#[comptime] count: usize) {
    gpu_asm!("setmaxnreg.inc.sync.aligned.u32 {};", const count);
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
