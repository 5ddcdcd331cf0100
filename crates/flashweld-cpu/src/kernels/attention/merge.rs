//! Joins two partial outputs by their log-sum-exps.

use std::marker::PhantomData;

use flashweld_core::operand::{Operands, Role};

use super::{
    super::{Routine, operands::Views},
    format::Stored,
    softmax::{Denominator, join},
};
use crate::{pool::Pool, simd::Simd};

pub(super) struct Merge<S, T> {
    pub simd: S,
    pub rows: usize,
    pub dim: usize,
    pub element: PhantomData<T>,
}

impl<S: Simd, T: Stored> Routine for Merge<S, T> {
    fn description(&self) -> String {
        "a row at a time".into()
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { simd, rows, dim, .. } = *self;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let parts = [0, 1].map(|part| (views.read(Role::PartLogSumExp(part)), views.read::<T>(Role::Part(part))));
        let (output, log_sum_exp) = (views.write::<T>(Role::Output), views.write(Role::LogSumExp));
        pool.split(rows, 3 * dim * size_of::<T>(), |rows| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for row in rows {
                        let parts = parts.map(|(logarithms, values)| {
                            (Denominator::from_logarithm(logarithms[row]), &values[row * dim..][..dim])
                        });
                        // SAFETY: only this thread has this row.
                        unsafe {
                            let whole = join::<S, T, T, 2>(
                                simd,
                                &parts,
                                Denominator::ZERO,
                                1.0,
                                output.part_mut(row * dim, dim),
                            );
                            log_sum_exp.set(row, whole.logarithm());
                        }
                    }
                },
            );
        });
    }
}
