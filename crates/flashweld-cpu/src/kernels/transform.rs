//! TurboQuant's rotation, as [`flashweld_core::turbo::transform`] defines it.

use std::array::from_fn;

use bytemuck::cast;
use flashweld_core::{
    op::MAX_HEAD_DIM,
    operand::{Operands, Role},
    turbo::{block, sign},
};

use super::{
    Routine,
    operands::{Target, Views},
    page::Vector,
};
use crate::{
    pool::Pool,
    simd::{LANES, Simd, Words},
};

static SIGNS: [Vector; MAX_HEAD_DIM / LANES] = {
    let (mut signs, mut index) = ([[0.0; LANES]; MAX_HEAD_DIM / LANES], 0);
    while index < MAX_HEAD_DIM {
        signs[index / LANES][index % LANES] = sign(index);
        index += 1;
    }
    signs
};

pub(super) struct Transform<S> {
    pub simd: S,
    pub dim: usize,
    pub inverse: bool,
}

impl<S: Simd> Transform<S> {
    /// Transforms `input` into `output`, which is equally long.
    ///
    /// # Safety
    /// Nothing else uses `output` meanwhile.
    pub unsafe fn apply(&self, input: &[f32], output: Target<'_, f32>, pool: &mut Pool) {
        pool.split(input.len() / self.dim, 2 * self.dim * size_of::<f32>(), |rows| {
            for start in rows.map(|row| row * self.dim) {
                // SAFETY: only this thread has this row.
                let row = unsafe { output.part_mut(start, self.dim) };
                row.copy_from_slice(&input[start..][..self.dim]);
                transform_row(self.simd, row, self.inverse);
            }
        });
    }
}

/// Transforms a whole number of vectors.
#[inline(never)]
pub(super) fn transform_row<S: Simd>(simd: S, row: &mut [f32], inverse: bool) {
    let (block, row) = (block(row.len()), row.as_chunks_mut().0);
    simd.vectorize(
        #[inline(always)]
        || {
            let factor = simd.splat((block as f32).sqrt().recip());
            for (vector, signs) in row.iter_mut().zip(&SIGNS) {
                let x = simd.mul(simd.load(vector), factor);
                let x = if inverse { x } else { simd.mul(x, simd.load(signs)) };
                *vector = simd.lanes(butterflies(
                    simd,
                    8,
                    butterflies(simd, 4, butterflies(simd, 2, butterflies(simd, 1, x))),
                ));
            }
            for gap in (0..(block / LANES).ilog2()).map(|stage| 1 << stage) {
                for low in (0..row.len() / 2).map(|pair| pair + (pair & !(gap - 1))) {
                    let (x, y) = (simd.load(&row[low]), simd.load(&row[low + gap]));
                    (row[low], row[low + gap]) = (simd.lanes(simd.add(x, y)), simd.lanes(simd.sub(x, y)));
                }
            }
            if inverse {
                for (vector, signs) in row.iter_mut().zip(&SIGNS) {
                    *vector = simd.lanes(simd.mul(simd.load(vector), simd.load(signs)));
                }
            }
        },
    );
}

/// The sum and the difference of the lanes that are `gap` apart.
#[inline(always)]
fn butterflies<S: Simd>(simd: S, gap: usize, x: S::Floats) -> S::Floats {
    let (partners, signs): (Words, Vector) =
        (from_fn(|lane| (lane ^ gap) as i32), from_fn(|lane| if lane & gap == 0 { 1.0 } else { -1.0 }));
    simd.mul_add(x, simd.load(&signs), simd.permute(4, x, cast(partners)))
}

impl<S: Simd> Routine for Transform<S> {
    fn description(&self) -> String {
        "sign flips and a fast Walsh-Hadamard transform, a row an item".into()
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        // SAFETY: the caller vouches for the operands.
        unsafe {
            let views = Views::new(operands);
            self.apply(views.read(Role::Input), views.write(Role::Output), pool);
        }
    }
}
