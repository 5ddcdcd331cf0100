//! Runs the kernels on Vulkan and Metal. CubeCL opens the adapter, compiles and allocates, and wgpu does the rest.

mod adapter;
mod memory;
mod metal;
mod queue;
mod shader;
mod stream;
#[cfg(test)]
mod tests;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use flashweld_core::{
    Error, Matrix, Result, RowOrder,
    backend::{Backend, DeviceInfo, DeviceKind, Kernel, Mailbox, Memory, Queue},
    op::{MatmulKernel, Op, Projection},
    pack,
};

use self::{
    adapter::Adapter,
    memory::{Allocation, Piece},
    queue::{Posted, Submitter},
    shader::Shader,
};
pub use self::{adapter::beats_the_cpu, metal::open_metal_compiler};
use crate::{
    Target,
    kernels::copy::CopyRows,
    planned::Kernels,
    schedule::{Schedule, matmul_kernels, pieces::piece_bytes},
    staging::Staging,
};

/// Opens the best adapter of Vulkan or Metal.
pub fn open(kind: DeviceKind) -> Result<Arc<dyn Backend>> {
    let adapter = Adapter::open(kind)?;
    let (info, target) = adapter.describe(kind)?;
    let copy = Shader::compile(&CopyRows { add: false, target }, adapter)?;
    let (shaders, staging, compilations) = Default::default();
    Ok(Arc::new(Portable { adapter, info, target, copy, shaders, staging, compilations }))
}

/// A GPU behind wgpu. All its queues share one stream, so work runs in the order that it was enqueued.
struct Portable {
    adapter: &'static Adapter,
    info: DeviceInfo,
    target: Target,
    copy: Shader,
    shaders: Kernels<Shader>,
    staging: Staging,
    compilations: AtomicUsize,
}

impl Portable {
    fn out_of_memory(&self, requested: usize) -> Error {
        Error::OutOfMemory { device: self.info.to_string(), requested, free: self.free_bytes() }
    }

    /// A buffer with any contents.
    fn piece(&self, bytes: usize) -> Result<Piece> {
        if bytes > self.target.buffer_bytes {
            let (device, free) = (format!("one buffer of {}", self.info), Some(self.target.buffer_bytes));
            return Err(Error::OutOfMemory { device, requested: bytes, free });
        }
        self.adapter.stream.check()?;
        self.adapter
            .heap
            .allocate(bytes.max(1).next_multiple_of(self.info.alignment))
            .ok_or_else(|| self.out_of_memory(bytes))
    }

    fn upload_pieces(
        &self,
        bytes: usize,
        piece_bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<Arc<dyn Memory>> {
        let starts = (0..bytes.max(1)).step_by(piece_bytes);
        let pieces = starts.map(|start| self.piece(piece_bytes.min(bytes - start))).collect::<Result<Vec<_>>>()?;
        self.staging.with_zeros(bytes.next_multiple_of(size_of::<u32>()), |contents| {
            fill(&mut contents[..bytes]);
            (pieces.iter().zip(contents.chunks(piece_bytes)))
                .try_for_each(|(piece, part)| self.adapter.stream.write(piece.range(0, part.len()), part))
        })?;
        Ok(Arc::new(Allocation { pieces, piece_bytes }))
    }
}

impl Backend for Portable {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_bytes(&self) -> Option<usize> {
        self.adapter.heap.free_bytes()
    }

    fn compilations(&self) -> usize {
        self.compilations.load(Ordering::Relaxed)
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        let piece = self.piece(bytes)?;
        self.adapter.stream.clear(piece.range(0, bytes.next_multiple_of(size_of::<u32>())));
        Ok(Arc::new(Allocation { pieces: vec![piece], piece_bytes: usize::MAX }))
    }

    fn upload(&self, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<Arc<dyn Memory>> {
        self.upload_pieces(bytes, usize::MAX, fill)
    }

    fn upload_matrix(&self, matrix: Matrix<'_>, order: RowOrder) -> Result<Arc<dyn Memory>> {
        let shape = matrix.shape();
        self.upload_pieces(shape.packed_bytes(), piece_bytes(shape, self.target), &mut |bytes| {
            pack(matrix, order, bytes)
        })
    }

    unsafe fn adopt_memory(&self, _address: u64) -> Result<Arc<dyn Memory>> {
        Err(Error::Descriptor { op: "from_raw", reason: format!("{} has no addresses", self.info) })
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        let (stream, alignment, target) = (&self.adapter.stream, self.info.alignment, self.target);
        Ok(Box::new(Submitter { stream, alignment, target, copy: self.copy.clone() }))
    }

    unsafe fn adopt_queue(&self, _handle: usize) -> Result<Box<dyn Queue>> {
        Err(Error::Descriptor { op: "from_raw", reason: format!("{} has no stream handles", self.info) })
    }

    fn mailbox(&self, bytes: usize) -> Result<Option<Box<dyn Mailbox>>> {
        Ok(Some(Box::new(Posted::new(&self.adapter.stream, bytes))))
    }

    fn matmul_kernels(&self, projection: &Projection) -> Vec<MatmulKernel> {
        matmul_kernels(projection, self.target)
    }

    fn plan(&self, op: &Op) -> Result<Arc<dyn Kernel>> {
        // No cache on disk keeps shaders, so none is compiled before it is needed.
        let schedule = Schedule { spares: Vec::new(), ..Schedule::of(op, self.target)? };
        self.shaders.plan(schedule, |program| {
            self.compilations.fetch_add(1, Ordering::Relaxed);
            Shader::compile(&**program, self.adapter)
        })
    }
}
