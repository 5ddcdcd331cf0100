//! A quantized tensor to the floats that it stands for.

use std::marker::PhantomData;

use flashweld_core::{
    attention::Strides,
    operand::{Operands, Role},
    turbo,
};

use super::{Layout, Quantized, Routine, Stored, Views};
use crate::{pool::Pool, simd::Simd};

pub(super) struct Dequantize<S, T> {
    pub simd: S,
    pub layout: Layout,
    pub strides: Strides,
    pub element: PhantomData<T>,
}

impl<S: Simd, T: Stored> Routine for Dequantize<S, T> {
    fn description(&self) -> String {
        "dequantize, a token an item".into()
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { simd, layout, strides, .. } = *self;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (tensor, output) = (Quantized::new(layout, views, 0), views.write::<T>(Role::Output));
        layout.each_row(
            simd,
            pool,
            #[inline(always)]
            |place, row| {
                tensor.restored(simd, place, row);
                if layout.0.strategy.rotated {
                    turbo::transform(row.as_flattened_mut(), true);
                }
                // SAFETY: a valid op's rows do not overlap, and only this thread has this token.
                let output = unsafe { output.part_mut(place.start(strides), layout.0.extent.dim) };
                for (output, &lanes) in output.as_chunks_mut().0.iter_mut().zip(&*row) {
                    *output = T::narrow(lanes);
                }
            },
        );
    }
}
