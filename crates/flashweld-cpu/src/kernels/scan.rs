//! Reads memory as fast as the cores can. An item XORs one part of the input into one vector of the output.

use flashweld_core::{
    op::SCAN_OUTPUTS,
    operand::{Operands, Role},
};

use super::{Routine, operands::Views, tile::PREFETCH_BYTES};
use crate::{
    pool::Pool,
    simd::{LANES, Simd, prefetch},
};

pub(super) struct Scan<S> {
    pub simd: S,
}

#[inline(always)]
fn fold<S: Simd>(simd: S, lines: &[[u32; LANES]]) -> [u32; LANES] {
    let mut folded = simd.splat_int(0);
    for line in lines {
        prefetch(line.as_ptr().wrapping_byte_add(PREFETCH_BYTES));
        folded = simd.xor(folded, bytemuck::cast(*line));
    }
    bytemuck::cast(folded)
}

impl<S: Simd> Routine for Scan<S> {
    fn description(&self) -> String {
        "scan, one prefetched stream a thread".into()
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        const PARTS: usize = SCAN_OUTPUTS / LANES;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (input, output) = (views.read::<[u32; LANES]>(Role::Input), views.write(Role::Output));
        let (simd, part_len) = (self.simd, input.len() / PARTS);
        pool.split(PARTS, size_of_val(input) / PARTS, |parts| {
            for part in parts {
                let folded = simd.vectorize(
                    #[inline(always)]
                    || fold(simd, &input[part * part_len..][..part_len]),
                );
                // SAFETY: only this thread has this part.
                unsafe { output.set(part, folded) };
            }
        });
    }
}
