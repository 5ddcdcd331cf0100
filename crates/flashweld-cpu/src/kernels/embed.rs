//! Looks up rows of a packed matrix as floats.

use flashweld_core::{
    MatrixShape,
    operand::{Operands, Role},
};

use super::{Routine, operands::Views, weights::for_each_weight};
use crate::pool::Pool;

pub(super) struct Embed {
    pub tokens: usize,
    pub matrix: MatrixShape,
}

impl Routine for Embed {
    fn description(&self) -> String {
        "embedding look-up, a token an item".into()
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { tokens, matrix } = *self;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (packed, ids) = (views.read(Role::Matrix(0)), views.read::<u32>(Role::Tokens));
        let output = views.write(Role::Output);
        pool.split(tokens, matrix.layout().tile_bytes(matrix.columns), |tokens| {
            for token in tokens {
                // SAFETY: only this thread has this token.
                let output = unsafe { output.part_mut(token * matrix.columns, matrix.columns) };
                match ids[token] as usize {
                    row if row < matrix.rows => for_each_weight(matrix, packed, row, |at, weight| output[at] = weight),
                    _ => output.fill(f32::NAN),
                }
            }
        });
    }
}
