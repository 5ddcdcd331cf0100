//! Tensors of one head that are slices of one buffer's tokens, whose last starts at element 2³¹.

use std::ops::Range;

use flashweld::{Buffer, Result, Strides, View, f16};

use crate::{Failure, Guarded, Rig};

pub(super) const TOKENS: usize = 2049;
pub(super) const DIM: usize = 64;
pub(super) const STRIDES: Strides = Strides { batch: 0, token: 1 << 20, head: DIM };
/// The elements from one slice of a token to the next, which keep any device's alignment.
const SLICE: usize = 256;

/// A buffer with room for some slices.
pub(super) struct Spread(pub Buffer<f16>);

impl Spread {
    pub fn zeros(rig: &Rig, slices: usize) -> std::result::Result<Self, Failure> {
        let len = (TOKENS - 1) * STRIDES.token + slices * SLICE;
        rig.require_room(len * size_of::<f16>())?;
        Ok(Self(Buffer::zeros(rig.device(), len)?))
    }

    /// Copies contiguous tensors to a slice each.
    pub fn scatter<'a>(&mut self, rig: &Rig, tensors: impl IntoIterator<Item = &'a Guarded<f16>>) -> Result<()> {
        for (slice, tensor) in tensors.into_iter().enumerate() {
            for [from, to] in rows(slice) {
                rig.stream.copy(tensor.part(from)?, self.0.slice_mut(to)?)?;
            }
        }
        Ok(())
    }

    /// Copies the first slice to a contiguous tensor.
    pub fn gather(&self, rig: &Rig, tensor: &mut Guarded<f16>) -> Result<()> {
        rows(0).try_for_each(|[to, from]| rig.stream.copy(self.0.slice(from)?, tensor.part_mut(to)?))
    }

    pub fn slice(&self, index: usize) -> Result<View<'_, f16>> {
        self.0.slice(index * SLICE..self.0.len())
    }
}

/// The elements of each token in a contiguous tensor, and in a slice.
fn rows(slice: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
    (0..TOKENS).map(move |token| [token * DIM, token * STRIDES.token + slice * SLICE].map(|start| start..start + DIM))
}
