//! A warp's matrix instructions, from sm_80.

use cubecl::prelude::*;

use super::now;
use crate::kernels::{F4, U2, U4};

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
