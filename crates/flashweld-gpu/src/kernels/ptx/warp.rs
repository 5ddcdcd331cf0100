//! A warp's matrix instructions, from sm_80, and the arithmetic around them.

use cubecl::prelude::*;

use flashweld_core::attention::Dtype;

use super::{now, suffix};
use crate::kernels::{
    F4, U2, U4,
    operands::{Setting, setting},
};

/// `a × b + c` for a 16 × 16 `a` and a 16 × 8 `b` of a 16-bit type, spread over a warp.
///
/// With `lane = 4 * g + t`: the words of `a` are rows `g`, `g + 8`, `g`, `g + 8` at columns `2t`, `2t`, `2t + 8`,
/// `2t + 8`, each with the next column. The words of `b` are column `g` at rows `2t` and `2t + 8`, each with the next
/// row. `c` is rows `g` and `g + 8`, each at columns `2t` and `2t + 1`.
#[cube]
pub fn mma(a: U4, b: U2, c: F4, #[comptime] dtype: Dtype) -> F4 {
    let a = now::<U4>(a);
    let b = now::<U2>(b);
    let c = now::<F4>(c);
    let d: F4;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.{t}.{t}.f32 {d}, {a}, {b}, {c};",
        t = const suffix(dtype),
        d = out(_) d,
        a = in(_) a,
        b = in(_) b,
        c = in(_) c,
        options(nomem)
    );
    d
}

/// The same for signed bytes, of which a word holds four, with sums in i32.
#[cube]
pub fn mma_bytes(a: U4, b: U2, c: U4) -> U4 {
    let (a, b, c) = (now::<U4>(a), now::<U2>(b), now::<U4>(c));
    let d: U4;
    gpu_asm!("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {}, {}, {}, {};", out(_) d, in(_) a, in(_) b, in(_) c, options(nomem));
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

/// A constant that stays in a register. A byte permute takes only one immediate, and ptxas would make the other anew
/// for every use, unless it believes that lanes differ in it.
#[cube]
pub fn in_register(#[comptime] constant: u32) -> u32 {
    constant + (UNIT_POS_X & (setting(Setting::Cubes) >> 31))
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

/// Loads four 8 × 8 matrices of 16-bit elements. Lanes `8i..8i + 8` give the addresses of matrix `i`'s rows.
#[cube]
pub fn load_matrices(address: u32, #[comptime] transposed: bool) -> U4 {
    let address = now::<u32>(address);
    let words: U4;
    gpu_asm!(
        "ldmatrix.sync.aligned.m8n8.x4{}.shared.b16 {}, [{}];",
        const if transposed { ".trans" } else { "" },
        out(_) words,
        in(_) address
    );
    words
}

/// The inverse of [`load_matrices()`], from sm_90.
#[cube]
pub fn store_matrices(address: u32, words: U4) {
    let (address, words) = (now::<u32>(address), now::<U4>(words));
    gpu_asm!("stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {};", in(_) address, in(_) words);
}

/// Rounds two floats to a 16-bit type.
#[cube]
pub fn pack_pair(low: f32, high: f32, #[comptime] dtype: Dtype) -> u32 {
    let low = now::<f32>(low);
    let high = now::<f32>(high);
    let pair: u32;
    gpu_asm!("cvt.rn.{}x2.f32 {}, {}, {};", const suffix(dtype), out(_) pair, in(_) high, in(_) low, options(nomem));
    pair
}

/// A float as both halves of a pair of f16s.
#[cube]
pub fn both_halves(value: f32) -> u32 {
    let value = now::<f32>(value);
    let pair: u32;
    gpu_asm!("cvt.rn.f16x2.f32 {0}, {1}, {1};", out(_) pair, in(_) value, options(pure, nomem));
    pair
}

/// `sub` or `mul` on pairs of f16s.
#[cube]
pub fn on_halves(#[comptime] operation: &str, a: u32, b: u32) -> u32 {
    let (a, b) = (now::<u32>(a), now::<u32>(b));
    let result: u32;
    gpu_asm!("{}.rn.f16x2 {}, {}, {};", const operation, out(_) result, in(_) a, in(_) b, options(pure, nomem));
    result
}

/// `a * b + c` on pairs of f16s.
#[cube]
pub fn fma_halves(a: u32, b: u32, c: u32) -> u32 {
    let (a, b, c) = (now::<u32>(a), now::<u32>(b), now::<u32>(c));
    let result: u32;
    gpu_asm!("fma.rn.f16x2 {}, {}, {}, {};", out(_) result, in(_) a, in(_) b, in(_) c, options(pure, nomem));
    result
}

/// `2^x` to two units in the last place. It is not `pure`, so that it stays between the `wgmma`s that it was put between.
#[cube]
pub fn fast_exp2(x: f32) -> f32 {
    let x = now::<f32>(x);
    let result: f32;
    gpu_asm!("ex2.approx.ftz.f32 {}, {};", out(_) result, in(_) x, options(nomem));
    result
}

/// `tanh` in one instruction, with at least the accuracy of f16.
#[cube]
pub fn fast_tanh(x: f32) -> f32 {
    let x = now::<f32>(x);
    let result: f32;
    gpu_asm!("tanh.approx.f32 {}, {};", out(_) result, in(_) x, options(pure, nomem));
    result
}

/// The largest of the warp's values.
#[cube]
pub fn warp_maximum(value: u32) -> u32 {
    let value = now::<u32>(value);
    let largest: u32;
    gpu_asm!("redux.sync.max.u32 {}, {}, 0xffffffff;", out(_) largest, in(_) value, options(nomem));
    largest
}
