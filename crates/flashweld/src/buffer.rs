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
    device: &'a Device,
    memory: &'a Arc<dyn Memory>,
    /// In bytes.
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

/// A borrowed range of a [`Buffer`], to be written.
pub struct ViewMut<'a, T>(View<'a, T>);

impl<T: Pod> Buffer<T> {
    /// Allocates `len` zeros.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        Ok(Self::wrap(device, device.charge(bytes, || device.backend.allocate(bytes))?, len))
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
        let bytes = len * size_of::<T>();
        Ok(Self::wrap(device, device.charge(bytes, || device.backend.upload(bytes, &mut fill))?, len))
    }

    pub(crate) fn wrap(device: &Device, memory: Arc<dyn Memory>, len: usize) -> Self {
        Self { device: device.clone(), memory, len, element: PhantomData }
    }

    /// Another handle to the first `len` elements, which the borrow checker does not connect with this one.
    pub(crate) fn alias(&self, len: usize) -> Self {
        Self::wrap(&self.device, self.memory.clone(), len.min(self.len))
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
        View { device: &self.device, memory: &self.memory, offset: 0, len: self.len, element: PhantomData }
    }

    /// All of it, to be written.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.view())
    }

    /// A range of it, to be read. Ops need it to start at a multiple of [`crate::DeviceInfo::alignment`] bytes.
    pub fn slice(&self, range: Range<usize>) -> Result<View<'_, T>> {
        self.view().slice(range)
    }

    /// A range of it, to be written.
    pub fn slice_mut(&mut self, range: Range<usize>) -> Result<ViewMut<'_, T>> {
        self.slice(range).map(ViewMut)
    }
}

impl<'a, T: Pod> View<'a, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A range of it.
    pub fn slice(self, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.len {
            let reason = format!("is {range:?}, and the buffer has {} elements", self.len);
            return Err(Error::Operand { op: "slice", operand: "range", reason });
        }
        Ok(Self { offset: self.offset + range.start * size_of::<T>(), len: range.len(), ..self })
    }

    /// The same bytes, as all the whole elements of another type that they hold.
    pub fn cast<U: Pod>(self) -> View<'a, U> {
        const { assert!(size_of::<U>() > 0) };
        let Self { device, memory, offset, len, .. } = self;
        View { device, memory, offset, len: len * size_of::<T>() / size_of::<U>(), element: PhantomData }
    }

    /// The same range, to be written, for a caller that knows that no other operand overlaps it.
    pub(crate) fn assume_exclusive(self) -> ViewMut<'a, T> {
        ViewMut(self)
    }

    /// The bytes of the view, if it is on `device`.
    pub(crate) fn span_on(&self, device: &Device, op: &'static str, operand: &'static str) -> Result<Span> {
        device.require_own(self.device, op, operand)?;
        Ok(Span { memory: self.memory.clone(), offset: self.offset, bytes: self.len * size_of::<T>() })
    }
}

impl<'a, T: Pod> ViewMut<'a, T> {
    /// The same range, to be read.
    pub fn as_view(&self) -> View<'_, T> {
        self.0
    }

    /// The same range for a shorter time, after which this view can be used again.
    pub fn reborrow(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.0)
    }

    /// A range of it.
    pub fn slice(self, range: Range<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }

    /// Its elements before `middle`, and the rest.
    pub fn split_at(self, middle: usize) -> Result<[Self; 2]> {
        Ok([self.0.slice(0..middle)?, self.0.slice(middle..self.0.len)?].map(Self))
    }

    /// The same bytes, as [`View::cast`] gives them.
    pub fn cast<U: Pod>(self) -> ViewMut<'a, U> {
        ViewMut(self.0.cast())
    }
}
