//! f32 to a 16-bit type, and back.

use bytemuck::Pod;
use flashweld_core::{
    attention::Dtype,
    operand::{Operands, Role},
};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{Routine, operands::Views};
use crate::pool::Pool;

const ITEM_ELEMENTS: usize = 4096;

struct Cast<From, To>(fn(&[From], &mut [To]));

pub(super) fn plan(from: Dtype, to: Dtype) -> Box<dyn Routine> {
    match (from, to) {
        (Dtype::F16, _) => Box::new(Cast(<[f16]>::convert_to_f32_slice)),
        (Dtype::BF16, _) => Box::new(Cast(<[bf16]>::convert_to_f32_slice)),
        (_, Dtype::F16) => Box::new(Cast(|input, output: &mut [f16]| output.convert_from_f32_slice(input))),
        _ => Box::new(Cast(|input, output: &mut [bf16]| output.convert_from_f32_slice(input))),
    }
}

impl<From: Pod + Sync, To: Pod + Send + Sync> Routine for Cast<From, To> {
    fn description(&self) -> String {
        format!("cast, {ITEM_ELEMENTS} elements an item")
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (input, output) = (views.read::<From>(Role::Input), views.write(Role::Output));
        pool.split(input.len().div_ceil(ITEM_ELEMENTS), ITEM_ELEMENTS * size_of::<f32>(), |items| {
            for start in items.map(|item| item * ITEM_ELEMENTS) {
                let input = &input[start..input.len().min(start + ITEM_ELEMENTS)];
                // SAFETY: only this thread has this item.
                self.0(input, unsafe { output.part_mut(start, input.len()) });
            }
        });
    }
}
