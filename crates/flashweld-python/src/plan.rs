//! One class for the plans of all ops.

use bytemuck::Pod;
use flashweld::{Buffer, Stream, View, ViewMut, Workspace};
use pyo3::prelude::*;

use crate::{
    device::{Device, Queue, RESIDENT_SCRATCH},
    error::{Result, invalid},
};

type Run = dyn Fn(&Stream, Vec<Buffer<u8>>, &mut Workspace) -> Result<()> + Send + Sync;

/// A planned op, for operands of given lengths.
#[pyclass(frozen, module = "flashweld._native")]
pub struct Plan {
    device: Device,
    /// The bytes of each input, and then of each output. An operand that is absent has none.
    lengths: Vec<usize>,
    run: Box<Run>,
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
        Self { device, lengths, run: Box::new(run), scratch_bytes }
    }
}

#[pymethods]
impl Plan {
    /// `addresses` are those of the operands that are present.
    fn run(&self, py: Python<'_>, queue: Queue, addresses: Vec<u64>) -> Result<()> {
        py.detach(|| {
            let (stream, mut workspace) = self.device.enter(queue, self.scratch_bytes)?;
            let mut addresses = addresses.into_iter();
            let mut next = |bytes| if bytes == 0 { 0 } else { addresses.next().unwrap_or(0) };
            let operands = self.lengths.iter().map(|&bytes| self.device.adopt((next(bytes), bytes)));
            (self.run)(&stream, operands.collect::<Result<_>>()?, &mut workspace)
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
