//! Buffers, from CubeCL's pools. On Vulkan those have the device addresses that its shaders take.

use std::{
    any::Any,
    sync::atomic::{AtomicUsize, Ordering},
};

use cubecl::{
    prelude::Client,
    wgpu::{AutoCompiler, WgpuResource, WgpuServer, wgpu},
};
use cubecl_server::storage::ManagedResource;
use flashweld_core::{backend::Memory, operand::Span};

pub(super) struct Heap {
    pub client: Client,
    used: AtomicUsize,
}

/// A part of a pool's buffer. Another may get it while work still uses it, since all work is in one order.
pub(super) struct Piece {
    resource: ManagedResource<WgpuResource>,
    heap: &'static Heap,
}

/// Bytes of a buffer.
#[derive(Clone, Copy)]
pub(super) struct Range<'a> {
    pub buffer: &'a wgpu::Buffer,
    pub offset: u64,
    pub bytes: usize,
    /// It means something only on Vulkan.
    pub address: u64,
}

/// One buffer, or those of a matrix in [pieces](crate::schedule::pieces).
pub(super) struct Allocation {
    pub pieces: Vec<Piece>,
    pub piece_bytes: usize,
}

impl Heap {
    pub fn new(client: Client) -> Self {
        Self { client, used: AtomicUsize::new(0) }
    }

    /// It leaves out what other processes hold, which no driver tells.
    pub fn free_bytes(&self) -> Option<usize> {
        let total = self.client.properties().memory.max_memory()?;
        Some((total as usize).saturating_sub(self.used.load(Ordering::Relaxed)))
    }

    pub fn allocate(&'static self, bytes: usize) -> Option<Piece> {
        if self.free_bytes().is_some_and(|free| bytes > free) {
            return None;
        }
        let reserve = || self.client.get_resource::<WgpuServer<AutoCompiler>>(self.client.empty(bytes)).ok();
        let resource = reserve().or_else(|| self.client.memory_cleanup().ok().and_then(|()| reserve()))?;
        self.used.fetch_add(resource.resource().size as usize, Ordering::Relaxed);
        Some(Piece { resource, heap: self })
    }
}

impl Piece {
    pub fn range(&self, start: usize, bytes: usize) -> Range<'_> {
        let WgpuResource { buffer, address, offset, .. } = self.resource.resource();
        let offset = offset + start as u64;
        Range { buffer, offset, bytes, address: address.map_or(0, u64::from) + offset }
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.heap.used.fetch_sub(self.resource.resource().size as usize, Ordering::Relaxed);
    }
}

impl Memory for Allocation {
    fn address(&self) -> u64 {
        0
    }
}

impl<'a> Range<'a> {
    /// The bytes of a span, which are within one piece.
    pub fn of(span: &'a Span) -> Self {
        let Allocation { pieces, piece_bytes } =
            (&*span.memory as &dyn Any).downcast_ref().expect("the span is of this device");
        pieces[span.offset / piece_bytes].range(span.offset % piece_bytes, span.bytes)
    }

    /// The smallest range around it that starts at a multiple of `alignment` and is whole words, and its offset in that.
    pub fn widened(self, alignment: usize) -> (Self, usize) {
        let within = self.offset % alignment as u64;
        let bytes = (within as usize + self.bytes).next_multiple_of(size_of::<u32>());
        (
            Self { offset: self.offset - within, address: self.address.wrapping_sub(within), bytes, ..self },
            within as usize,
        )
    }
}
