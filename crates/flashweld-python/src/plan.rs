//! One class for the plans of all ops.

use std::mem;

use bytemuck::Pod;
use flashweld::{Buffer, Cast, Dtype, Stream, View, ViewMut, Workspace};
use pyo3::prelude::*;

use crate::{
    casts::Staged,
    device::{Device, Queue, RESIDENT_SCRATCH},
    error::{Result, invalid},
};

/// What the GPU's allocator would give.
const STAGING_ALIGNMENT: usize = 256;

type Run = dyn Fn(&Stream, Vec<Buffer<u8>>, &mut Workspace) -> Result<()> + Send + Sync;

/// A planned op, for operands of given lengths.
#[pyclass(frozen, module = "flashweld._native")]
pub struct Plan {
    device: Device,
    /// The bytes of each input, and then of each output. An operand that is absent has none.
    lengths: Vec<usize>,
    run: Box<Run>,
    staged: Vec<Staged>,
    /// The scratch that the caller must bring.
    #[pyo3(get)]
    scratch_bytes: usize,
}

/// What a plan says of itself: its workspace's bytes, and its launches.
pub type Cost = (usize, usize);

impl Plan {
    pub fn new<const N: usize>(
        device: Device,
        lengths: Vec<usize>,
        (bytes, launches): Cost,
        run: impl Fn(&Stream, [Buffer<u8>; N], &mut Workspace) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        // Between two launches, another thread could use the stream and its scratch.
        let scratch_bytes = if bytes <= RESIDENT_SCRATCH && launches == 1 { 0 } else { bytes };
        let run = move |stream: &Stream, operands: Vec<_>, workspace: &mut Workspace| {
            run(stream, operands.try_into().map_err(|_| invalid(format!("the op has {N} operands")))?, workspace)
        };
        Self { device, lengths, run: Box::new(run), staged: Vec::new(), scratch_bytes }
    }

    /// Has an operand converted before the op if it is `to` f32, and after it if it is `from` f32.
    pub fn cast(mut self, operand: usize, from: Dtype, to: Dtype) -> Result<Self> {
        let elements = self.lengths[operand] / size_of::<u16>();
        if from != to && elements > 0 {
            // The op's own scratch comes first, even if it would have stayed with the stream.
            let offset = self.scratch_bytes.max(RESIDENT_SCRATCH).next_multiple_of(STAGING_ALIGNMENT);
            let staged = Staged::new(self.device, operand, offset, Cast { elements, from, to })?;
            self.scratch_bytes = offset + staged.place.1;
            self.staged.push(staged);
        }
        Ok(self)
    }
}

#[pymethods]
impl Plan {
    /// `addresses` are those of the operands that are present.
    fn run(&self, py: Python<'_>, queue: Queue, addresses: Vec<u64>) -> Result<()> {
        py.detach(|| {
            let own_bytes = self.staged.first().map_or(self.scratch_bytes, |staged| staged.place.0 as usize);
            let (stream, mut workspace) = self.device.enter(queue, own_bytes)?;
            let mut addresses = addresses.into_iter();
            let mut next = |bytes| if bytes == 0 { 0 } else { addresses.next().unwrap_or(0) };
            let operands = self.lengths.iter().map(|&bytes| self.device.adopt((next(bytes), bytes)));
            let (mut operands, mut results) = (operands.collect::<Result<Vec<_>>>()?, Vec::new());
            for staged in &self.staged {
                let (offset, bytes) = staged.place;
                let copy = || self.device.adopt((queue.2.map_or(0, |scratch| scratch + offset), bytes));
                let operand = mem::replace(&mut operands[staged.operand], copy()?);
                if staged.is_input() {
                    staged.convert(&stream, operand, copy()?)?;
                } else {
                    results.push((staged, operand, copy()?));
                }
            }
            (self.run)(&stream, operands, &mut workspace)?;
            results.into_iter().try_for_each(|(staged, operand, copy)| staged.convert(&stream, operand, copy))
        })
    }
}

pub fn input<T: Pod>(operand: &Buffer<u8>) -> View<'_, T> {
    operand.view().cast()
}

pub fn output<T: Pod>(operand: &mut Buffer<u8>) -> ViewMut<'_, T> {
    operand.view_mut().cast()
}

pub fn optional_input<T: Pod>(operand: &Buffer<u8>) -> Option<View<'_, T>> {
    (!operand.is_empty()).then(|| input(operand))
}

pub fn optional_output<T: Pod>(operand: &mut Buffer<u8>) -> Option<ViewMut<'_, T>> {
    (!operand.is_empty()).then(|| output(operand))
}
