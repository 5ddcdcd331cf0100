use std::cell::RefCell;

use bytemuck::Pod;
use flashweld_core::{
    backend::{Call, Mailbox, Queue, Recording},
    operand::Span,
    require,
};

use crate::{Device, Error, Result, View, ViewMut};

/// A queue of work that runs in order. On a GPU a call returns once its work is enqueued.
pub struct Stream {
    device: Device,
    queue: Box<dyn Queue>,
    captured: RefCell<Option<Vec<Call>>>,
}

/// Captured calls, which replay with one launch on CUDA and in one parallel region on the CPU. A replay reads and
/// writes the same buffers as the calls, with their contents at that time, and the graph keeps them alive.
pub struct Graph {
    // Declared first, so that it is dropped before the memory that it uses.
    recording: Option<Box<dyn Recording>>,
    calls: Vec<Call>,
    device: Device,
}

/// Brings a view to the host without waiting for work that is enqueued after it. A decode loop uses it to launch the
/// next step before it looks at the last token.
pub struct Readback<T> {
    mailbox: Option<Box<dyn Mailbox>>,
    values: Vec<T>,
    device: Device,
}

impl Stream {
    pub(crate) fn new(device: Device, queue: Box<dyn Queue>) -> Self {
        Self { device, queue, captured: RefCell::new(None) }
    }

    /// Wraps another framework's `CUstream`. 0 is the default stream.
    ///
    /// # Safety
    /// `handle` is a stream on this GPU's primary context, and outlives the result.
    pub unsafe fn from_raw(device: &Device, handle: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the handle.
        Ok(Self::new(device.clone(), unsafe { device.backend.adopt_queue(handle) }?))
    }

    /// The device that the stream runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Enqueues a copy of `values` into `target`.
    pub fn write<T: Pod>(&self, target: ViewMut<'_, T>, values: &[T]) -> Result<()> {
        let span = self.transfer("write", target.as_view(), values.len())?;
        // SAFETY: `transfer` checked the device and the length.
        unsafe { self.queue.write(&span, bytemuck::cast_slice(values)) }
    }

    /// Waits for earlier work, then copies `source` into `values`.
    pub fn read<T: Pod>(&self, source: View<'_, T>, values: &mut [T]) -> Result<()> {
        let span = self.transfer("read", source, values.len())?;
        // SAFETY: `transfer` checked the device and the length.
        unsafe { self.queue.read(&span, bytemuck::cast_slice_mut(values)) }
    }

    /// Waits for earlier work, then returns the contents of `source`.
    pub fn to_vec<T: Pod>(&self, source: View<'_, T>) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); source.len()];
        self.read(source, &mut values)?;
        Ok(values)
    }

    /// Enqueues a copy within the device.
    pub fn copy<T: Pod>(&self, source: View<'_, T>, target: ViewMut<'_, T>) -> Result<()> {
        let from = self.transfer("copy", source, source.len())?;
        let to = self.transfer("copy", target.as_view(), source.len())?;
        // SAFETY: `transfer` checked devices and lengths, and a mutable borrow overlaps no other.
        unsafe { self.queue.copy(&from, &to) }
    }

    /// Waits for all enqueued work.
    pub fn synchronize(&self) -> Result<()> {
        self.require_not_capturing("synchronize")?;
        self.queue.synchronize()
    }

    /// Records the plans that `body` runs on this stream, without running them. Copies cannot be captured.
    ///
    /// ```
    /// # use flashweld::*;
    /// # let device = Device::cpu(None)?;
    /// # let stream = device.stream()?;
    /// let plan = Cast { elements: 1, from: Dtype::F32, to: Dtype::F16 }.plan(&device)?;
    /// let (mut input, mut output) = (Buffer::<f32>::zeros(&device, 1)?, Buffer::<f16>::zeros(&device, 1)?);
    /// let graph = stream.capture(|| plan.run(&stream, input.view(), output.view_mut()))?;
    ///
    /// stream.write(input.view_mut(), &[1.0])?;
    /// stream.replay(&graph)?;
    /// assert_eq!(stream.to_vec(output.view())?, [f16::ONE]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn capture<E: From<Error>>(&self, body: impl FnOnce() -> Result<(), E>) -> Result<Graph, E> {
        self.require_not_capturing("capture")?;
        self.captured.replace(Some(Vec::new()));
        let outcome = body();
        let calls = self.captured.take().unwrap_or_default();
        outcome?;
        // SAFETY: each call was checked when it was submitted, and the graph keeps them with the recording.
        let recording = unsafe { self.queue.record(&calls) }?;
        Ok(Graph { recording, calls, device: self.device.clone() })
    }

    /// Enqueues the calls of a graph.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.device.require_own(&graph.device, "replay", "graph")?;
        match &graph.recording {
            // SAFETY: the recording is of this queue's device.
            Some(recording) if self.captured.borrow().is_none() => unsafe { self.queue.replay(&**recording) },
            // SAFETY: each call was checked when it was captured.
            _ => unsafe { self.submit(&graph.calls) },
        }
    }

    /// Runs or captures calls.
    ///
    /// # Safety
    /// The calls meet the contract of [`Queue`].
    pub(crate) unsafe fn submit(&self, calls: &[Call]) -> Result<()> {
        if let Some(captured) = &mut *self.captured.borrow_mut() {
            captured.extend_from_slice(calls);
            return Ok(());
        }
        // SAFETY: the caller's contract is the queue's.
        unsafe { self.queue.run(calls) }
    }

    fn transfer<T: Pod>(&self, op: &'static str, view: View<'_, T>, len: usize) -> Result<Span> {
        self.require_not_capturing(op)?;
        if view.len() != len {
            return Err(Error::Length { op, operand: "view", expected: len, actual: view.len() });
        }
        view.span_on(&self.device, op, "view")
    }

    pub(crate) fn is_capturing(&self) -> bool {
        self.captured.borrow().is_some()
    }

    fn require_not_capturing(&self, op: &'static str) -> Result<()> {
        require!(op, !self.is_capturing(), "the stream is capturing a graph, which can hold only plans");
        Ok(())
    }
}

impl Graph {
    /// The kernel launches of one replay.
    pub fn launches(&self) -> usize {
        self.calls.iter().map(|call| call.kernel.launches()).sum()
    }
}

impl<T: Pod> Readback<T> {
    /// Makes room for `len` elements.
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        let mailbox = device.backend.mailbox(len.saturating_mul(size_of::<T>()))?;
        Ok(Self { mailbox, values: vec![T::zeroed(); len], device: device.clone() })
    }

    /// Whether [`Readback::request`] returns before earlier work is done, so that enqueueing ahead gains time.
    pub fn is_asynchronous(&self) -> bool {
        self.mailbox.is_some()
    }

    /// Asks for the contents that `source` has after the work now on `stream`.
    pub fn request(&mut self, stream: &Stream, source: View<'_, T>) -> Result<()> {
        stream.device.require_own(&self.device, "readback", "readback")?;
        let Some(mailbox) = &mut self.mailbox else { return stream.read(source, &mut self.values) };
        let span = stream.transfer("readback", source, self.values.len())?;
        // SAFETY: the mailbox and the span are of this device, and equally long.
        unsafe { stream.queue.post(&span, &mut **mailbox) }
    }

    /// Waits for the last request, and returns its values.
    pub fn collect(&mut self) -> Result<&[T]> {
        if let Some(mailbox) = &mut self.mailbox {
            bytemuck::cast_slice_mut(&mut self.values).copy_from_slice(mailbox.collect()?);
        }
        Ok(&self.values)
    }
}
