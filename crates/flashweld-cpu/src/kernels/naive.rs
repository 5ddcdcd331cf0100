//! The baseline matmul.

use flashweld_core::{
    MatrixShape,
    operand::{Operands, Role},
};

use super::{Routine, operands::Views, weights::for_each_weight};
use crate::pool::Pool;

pub(super) struct Naive {
    pub matrix: MatrixShape,
    pub tokens: usize,
}

impl Routine for Naive {
    fn description(&self) -> String {
        "naive: an output at a time and a weight at a time, as asked for".into()
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { matrix, tokens } = *self;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (packed, input) = (views.read(Role::Matrix(0)), views.read::<f32>(Role::Input));
        let output = views.write(Role::Output);
        pool.split(matrix.rows, tokens * matrix.row_bytes(), |rows| {
            for row in rows {
                for (token, input) in input.chunks_exact(matrix.columns).enumerate() {
                    let mut sum = 0.0;
                    for_each_weight(matrix, packed, row, |column, weight| sum += weight * input[column]);
                    // SAFETY: only this thread has this row.
                    unsafe { output.set(token * matrix.rows + row, sum) };
                }
            }
        });
    }
}
