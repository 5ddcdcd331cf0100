use std::{marker::PhantomData, ops::Range, sync::Arc};

use bytemuck::Pod;
use flashweld_core::{backend::Memory, operand::Span};

use crate::{Device, Error, Result};

/// An array in a device's memory. Ops take [`View`]s and [`ViewMut`]s of it, and a [`crate::Stream`] copies to and
/// from it.
pub struct Buffer<T> {
    device: Device,
    memory: Arc<dyn Memory>,
    len: usize,
    element: PhantomData<T>,
}

/// A borrowed range of a [`Buffer`], to be read.
#[derive(Clone, Copy)]
pub struct View<'a, T> {
    buffer: &'a Buffer<T>,
    start: usize,
    len: usize,
}

/// A borrowed range of a [`Buffer`], to be written.
pub struct ViewMut<'a, T>(View<'a, T>);

impl<T: Pod> Buffer<T> {
    /// Allocates `len` zeros.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        Ok(Self::wrap(device, device.backend.allocate(len.saturating_mul(size_of::<T>()))?, len))
    }

    /// Allocates a copy of `values`.
    pub fn from_slice(device: &Device, values: &[T]) -> Result<Self> {
        Self::filled(device, values.len(), |bytes| bytes.copy_from_slice(bytemuck::cast_slice(values)))
    }

    /// Wraps another framework's memory, without a copy. Dropping the buffer does not free it.
    ///
    /// # Safety
    /// `address` points to `len` elements on this device, which stay valid until the buffer, any graph that was
    /// captured with it and all work enqueued on it are gone. While a call writes them, no other operand overlaps
    /// them and nothing else uses them.
    pub unsafe fn from_raw(device: &Device, address: u64, len: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the memory.
        Ok(Self::wrap(device, unsafe { device.backend.adopt_memory(address) }?, len))
    }

    pub(crate) fn filled(device: &Device, len: usize, mut fill: impl FnMut(&mut [u8])) -> Result<Self> {
        Ok(Self::wrap(device, device.backend.upload(len * size_of::<T>(), &mut fill)?, len))
    }

    fn wrap(device: &Device, memory: Arc<dyn Memory>, len: usize) -> Self {
        Self { device: device.clone(), memory, len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of the first element, to hand to another framework. It is 0 on Vulkan and Metal.
    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    /// All of it, to be read.
    pub fn view(&self) -> View<'_, T> {
        View { buffer: self, start: 0, len: self.len }
    }

    /// All of it, to be written.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.view())
    }

    /// A range of it, to be read. Ops need it to start at a multiple of [`crate::DeviceInfo::alignment`] bytes.
    pub fn slice(&self, range: Range<usize>) -> Result<View<'_, T>> {
        if range.start > range.end || range.end > self.len {
            let reason = format!("is {range:?}, and the buffer has {} elements", self.len);
            return Err(Error::Operand { op: "slice", operand: "range", reason });
        }
        Ok(View { buffer: self, start: range.start, len: range.len() })
    }

    /// A range of it, to be written.
    pub fn slice_mut(&mut self, range: Range<usize>) -> Result<ViewMut<'_, T>> {
        self.slice(range).map(ViewMut)
    }
}

impl<T: Pod> View<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes of the view, if it is on `device`.
    pub(crate) fn span_on(&self, device: &Device, op: &'static str, operand: &'static str) -> Result<Span> {
        device.require_own(&self.buffer.device, op, operand)?;
        let (offset, bytes) = (self.start * size_of::<T>(), self.len * size_of::<T>());
        Ok(Span { memory: self.buffer.memory.clone(), offset, bytes })
    }
}

impl<T: Pod> ViewMut<'_, T> {
    /// The same range, to be read.
    pub fn as_view(&self) -> View<'_, T> {
        self.0
    }
}
