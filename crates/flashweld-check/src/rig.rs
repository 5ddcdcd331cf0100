//! Device memory set up so that a kernel's stray reads, stray writes and missing writes show.

use std::{cell::Cell, ops::Range};

use bytemuck::Pod;
use flashweld::{Buffer, Device, Stream, View, ViewMut, Workspace};

use crate::{
    Approx, Failure,
    approx::{Element, compare},
    data::Random,
};

/// It is NaN in every float type, and a page or token that does not exist.
const GUARD_BYTE: u8 = 0xFF;
const BACK_GUARD_BYTES: usize = 1024;
const INSIDE: &str = "a guarded view lies inside its buffer";

/// A stream and a source of random data, with the means to upload operands and to judge results.
pub struct Rig {
    /// Where the work runs.
    pub stream: Stream,
    /// Where the data comes from.
    pub random: Random,
    front_guard_bytes: usize,
    worst_share: Cell<f64>,
}

/// An operand between two guards of 0xFF bytes.
pub struct Guarded<T> {
    buffer: Buffer<T>,
    start: usize,
    skipped: usize,
    len: usize,
}

impl Rig {
    /// A rig whose views are no better aligned than the device demands.
    pub fn new(device: &Device, seed: u64) -> Result<Self, Failure> {
        Ok(Self { front_guard_bytes: device.info().alignment.max(size_of::<u32>()), ..Self::aligned(device, seed)? })
    }

    /// A rig for benchmarks, whose views start where their buffers do.
    pub fn aligned(device: &Device, seed: u64) -> Result<Self, Failure> {
        let (stream, random) = (device.stream()?, Random::new(seed));
        Ok(Self { stream, random, front_guard_bytes: 0, worst_share: Cell::new(0.0) })
    }

    /// The device under test.
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// Uploads an operand.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Guarded<T>, Failure> {
        self.upload_after(0, values)
    }

    /// Uploads an operand that starts with `skipped` zeros, which the host never touches.
    pub fn upload_after<T: Pod>(&self, skipped: usize, values: &[T]) -> Result<Guarded<T>, Failure> {
        let (front, back) = (guard::<T>(self.front_guard_bytes), guard::<T>(BACK_GUARD_BYTES));
        let (start, len) = (front.len(), skipped + values.len());
        let total = start + len + back.len();
        self.require_room(total * size_of::<T>())?;
        let mut buffer = Buffer::zeros(self.device(), total)?;
        for (at, part) in [(0, &front[..]), (start + skipped, values), (start + len, &back[..])] {
            if !part.is_empty() {
                self.stream.write(buffer.slice_mut(at..at + part.len())?, part)?;
            }
        }
        Ok(Guarded { buffer, start, skipped, len })
    }

    /// A copy of an operand in other memory.
    pub fn duplicate<T: Pod>(&self, operand: &Guarded<T>) -> Result<Guarded<T>, Failure> {
        let mut buffer = Buffer::zeros(self.device(), operand.buffer.len())?;
        self.stream.copy(operand.buffer.view(), buffer.view_mut())?;
        Ok(Guarded { buffer, ..*operand })
    }

    /// Rules the case out if the device has no buffers this large.
    pub(crate) fn require_room(&self, bytes: usize) -> Result<(), Failure> {
        match self.device().info().max_buffer_bytes.filter(|&limit| bytes > limit) {
            Some(limit) => {
                Err(Failure::NotApplicable(format!("it needs a buffer of {bytes} bytes, and the limit is {limit}")))
            }
            None => Ok(()),
        }
    }

    /// Makes a poisoned output.
    pub fn output<T: Element>(&self, len: usize) -> Result<Guarded<T>, Failure> {
        self.upload(&vec![T::POISON; len])
    }

    /// Makes a dirty workspace.
    pub fn workspace(&self, bytes: usize) -> Result<Workspace, Failure> {
        Ok(Workspace::from_buffer(self.device(), Buffer::from_slice(self.device(), &vec![GUARD_BYTE; bytes])?)?)
    }

    /// Returns the elements after the skipped ones, if the guards are intact.
    pub fn download<T: Pod>(&self, name: &str, operand: &Guarded<T>) -> Result<Vec<T>, Failure> {
        let Guarded { ref buffer, start, skipped, len } = *operand;
        let front = if start == 0 { Vec::new() } else { self.stream.to_vec(buffer.slice(0..start)?)? };
        let mut values = self.stream.to_vec(buffer.slice(start + skipped..buffer.len())?)?;
        let back = values.split_off(len - skipped);
        for (side, guard) in [("before", front), ("after", back)] {
            if let Some(byte) = bytemuck::cast_slice::<T, u8>(&guard).iter().position(|&byte| byte != GUARD_BYTE) {
                return Err(Failure::Mismatch(format!("{name}: byte {byte} of the guard {side} it was overwritten")));
            }
        }
        Ok(values)
    }

    /// Checks an output and its guards.
    pub fn expect<T: Element>(&self, name: &str, output: &Guarded<T>, expected: &[Approx]) -> Result<(), Failure> {
        self.expect_values(name, &self.download(name, output)?, expected)
    }

    /// Checks elements that are already on the host.
    pub fn expect_values<T: Element>(&self, name: &str, values: &[T], expected: &[Approx]) -> Result<(), Failure> {
        let share = compare(values, expected).map_err(|message| Failure::Mismatch(format!("{name}: {message}")))?;
        self.worst_share.set(self.worst_share.get().max(share));
        Ok(())
    }

    /// Checks a measure of error.
    pub fn expect_at_most(&self, name: &str, value: f64, limit: f64) -> Result<(), Failure> {
        if value.is_nan() || value > limit {
            return Err(Failure::Mismatch(format!("{name} is {value:.3e}, and the limit is {limit:.3e}")));
        }
        self.worst_share.set(self.worst_share.get().max(value / limit));
        Ok(())
    }

    /// The largest share of its allowance that any checked element has used.
    pub fn worst_share(&self) -> f64 {
        self.worst_share.get()
    }
}

impl<T: Pod> Guarded<T> {
    /// The operand, to be read.
    pub fn view(&self) -> View<'_, T> {
        self.buffer.slice(self.start..self.start + self.len).expect(INSIDE)
    }

    /// The operand, to be written.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.buffer.slice_mut(self.start..self.start + self.len).expect(INSIDE)
    }

    /// A range of the operand, to be read.
    pub fn part(&self, range: Range<usize>) -> flashweld::Result<View<'_, T>> {
        self.buffer.slice(self.start + range.start..self.start + range.end)
    }

    /// A range of the operand, to be written.
    pub fn part_mut(&mut self, range: Range<usize>) -> flashweld::Result<ViewMut<'_, T>> {
        self.buffer.slice_mut(self.start + range.start..self.start + range.end)
    }
}

fn guard<T: Pod>(bytes: usize) -> Vec<T> {
    bytemuck::pod_collect_to_vec(&vec![GUARD_BYTE; bytes])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_beside_an_operand_is_found() {
        let rig = Rig::new(&Device::cpu(None).unwrap(), 0).unwrap();
        for (side, offset) in [("before", -1), ("after", 3)] {
            let mut operand = rig.upload(&[1u32, 2, 3]).unwrap();
            assert_eq!(rig.download("operand", &operand).unwrap(), [1, 2, 3]);
            let stray = operand.start.strict_add_signed(offset);
            rig.stream.write(operand.buffer.slice_mut(stray..stray + 1).unwrap(), &[0]).unwrap();
            assert!(rig.download("operand", &operand).unwrap_err().to_string().contains(side));
        }
    }
}
