//! Dropout, a vector of keys at a time.

use flashweld_core::attention::dropout::{keeps, row_word, threshold};

use super::tensors::{Row, Sequence, Tensors};
use crate::simd::{LANES, Simd};

/// Which keys one row keeps.
#[derive(Clone, Copy)]
pub(super) struct Dropout {
    row_word: u32,
    threshold: u32,
    first_key: u32,
}

impl Dropout {
    /// For the keys from `first_key` on, if the call has dropout.
    #[inline(always)]
    pub fn of<T>(tensors: &Tensors<'_, T>, (sequence, row): (&Sequence, Row), first_key: usize) -> Option<Self> {
        let (chance, &seed) = (tensors.descriptor.dropout?, tensors.seed.first_chunk()?);
        Some(Self {
            row_word: row_word(seed, sequence.index as u32, row.head as u32, row.query as u32),
            threshold: threshold(chance),
            first_key: first_key as u32,
        })
    }

    /// Zeroes the lanes of vector `column` whose keys are dropped.
    #[inline(always)]
    pub fn apply<S: Simd>(self, simd: S, column: usize, values: S::Floats) -> S::Floats {
        let (mut kept, first) = ([0i32; LANES], self.first_key + (column * LANES) as u32);
        for lane in 0..LANES {
            kept[lane] = -i32::from(keeps(self.row_word, first + lane as u32, self.threshold));
        }
        bytemuck::cast(simd.and(bytemuck::cast(values), bytemuck::cast(kept)))
    }
}
