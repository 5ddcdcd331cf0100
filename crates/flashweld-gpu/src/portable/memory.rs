//! Buffers, from CubeCL's pools. On Vulkan those have the device addresses that its shaders take.

use std::{
    any::Any,
    sync::{Mutex, MutexGuard, PoisonError},
};

use cubecl::{
    prelude::Client,
    wgpu::{AutoCompiler, WgpuResource, WgpuServer, wgpu},
};
use cubecl_server::{memory_management::MemoryAllocationMode, storage::ManagedResource};
use flashweld_core::{backend::Memory, operand::Span};

/// From this size on an allocation is a buffer of its own. A pool's pages are as large as the largest that it has held, and stay.
const DEDICATED_BYTES: usize = 4 << 20;

pub(super) struct Heap {
    pub client: Client,
    used: Mutex<usize>,
}

/// A part of a pool's buffer. Another may get it while work still uses it, since all work is in one order.
pub(super) struct Piece {
    resource: ManagedResource<WgpuResource>,
    /// Declared last, so that it is dropped once the resource is free.
    _share: Share,
}

struct Share {
    heap: &'static Heap,
    bytes: usize,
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
        Self { client, used: Mutex::new(0) }
    }

    fn used(&self) -> MutexGuard<'_, usize> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It leaves out what other processes hold, which no driver tells.
    pub fn free_bytes(&self) -> Option<usize> {
        let total = self.client.properties().memory.max_memory()?;
        Some((total as usize).saturating_sub(*self.used()))
    }

    pub fn allocate(&'static self, bytes: usize) -> Option<Piece> {
        if self.free_bytes().is_some_and(|free| bytes > free) {
            return None;
        }
        let mut used = self.used();
        // SAFETY: the lock keeps other allocations out until the mode is reset.
        let set_mode = |mode| (bytes >= DEDICATED_BYTES).then(|| unsafe { self.client.allocation_mode(mode) });
        set_mode(MemoryAllocationMode::Dedicated);
        let resource = self.client.get_resource::<WgpuServer<AutoCompiler>>(self.client.empty(bytes));
        set_mode(MemoryAllocationMode::Auto);
        let piece = Piece { resource: resource.ok()?, _share: Share { heap: self, bytes } };
        *used += bytes;
        Some(piece)
    }
}

impl Piece {
    pub fn range(&self, start: usize, bytes: usize) -> Range<'_> {
        let WgpuResource { buffer, address, offset, .. } = self.resource.resource();
        let offset = offset + start as u64;
        Range { buffer, offset, bytes, address: address.map_or(0, u64::from) + offset }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        *self.heap.used() -= self.bytes;
        if self.bytes >= DEDICATED_BYTES {
            // It fails only on a device that is lost.
            self.heap.client.memory_cleanup().ok();
        }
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

    pub fn part(self, start: usize, bytes: usize) -> Self {
        Self { offset: self.offset + start as u64, address: self.address + start as u64, bytes, ..self }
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
