//! Runs the kernels on Vulkan and Metal, through CubeCL's wgpu runtime.

mod adapter;
mod metal;
mod queue;
mod shader;

use std::sync::Arc;

use cubecl::{bytes::Bytes, server::Handle};
use flashweld_core::{
    Error, MatrixShape, Result,
    attention::Dtype,
    backend::{Backend, DeviceInfo, DeviceKind, Kernel, Mailbox, Memory, Queue},
    op::{MatmulKernel, Op, Projection},
    operand::Role,
};

pub use self::{adapter::beats_the_cpu, metal::open_metal_compiler};
use self::{
    adapter::Adapter,
    queue::{Allocation, Posted, Submitter},
    shader::Shader,
};
use crate::{
    Target,
    kernels::{Program, copy::CopyRows},
    planned::Kernels,
    schedule::{Schedule, clear, matmul_kernels, pieces::piece_bytes},
};

/// Opens the best adapter of Vulkan or Metal.
pub fn open(kind: DeviceKind) -> Result<Arc<dyn Backend>> {
    let adapter = Adapter::open(kind)?;
    let (info, target) = adapter.describe(kind)?;
    let copy = Shader::compile(&(Arc::new(CopyRows { add: false, target }) as Arc<dyn Program>), adapter)?;
    let clear = Shader::compile(&clear(Role::Output, Dtype::F32, 0, target).program, adapter)?;
    Ok(Arc::new(Portable { adapter, info, target, copy, clear, shaders: Kernels::default() }))
}

/// A GPU behind wgpu. All its queues share one stream of CubeCL's, so work runs in the order that it was enqueued.
struct Portable {
    adapter: &'static Adapter,
    info: DeviceInfo,
    target: Target,
    copy: Shader,
    clear: Shader,
    shaders: Kernels<Shader>,
}

impl Portable {
    fn out_of_memory(&self, requested: usize) -> Error {
        Error::OutOfMemory { device: self.info.to_string(), requested, free: None }
    }

    /// The bytes of a buffer that holds so many.
    fn padded(&self, bytes: usize) -> Result<usize> {
        let limit = self.target.buffer_bytes;
        if bytes > limit {
            let reason = format!("{bytes} bytes were asked for, and one buffer of {} holds {limit}", self.info);
            return Err(Error::Descriptor { op: "allocate", reason });
        }
        Ok(bytes.max(1).next_multiple_of(self.info.alignment))
    }

    fn create(&self, mut contents: Vec<u8>) -> Result<Handle> {
        let bytes = contents.len();
        contents.resize(self.padded(bytes)?, 0);
        let client = self.adapter.lock();
        let handle = client.create(Bytes::from_bytes_vec(contents));
        client.check([&handle]).map_err(|_| self.out_of_memory(bytes))?;
        // Otherwise the host's copies of a whole model would wait for the first submission.
        client.flush().map_err(|error| adapter::failed("uploading", error))?;
        Ok(handle)
    }

    fn filled(&self, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<Vec<u8>> {
        let mut contents = bytemuck::try_zeroed_vec(bytes + self.info.alignment).map_err(|()| self.out_of_memory(bytes))?;
        contents.truncate(bytes);
        fill(&mut contents);
        Ok(contents)
    }
}

impl Backend for Portable {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        let (padded, client) = (self.padded(bytes)?, self.adapter.lock());
        let handle = client.empty(padded);
        self.clear.launch(&client, &clear(Role::Output, Dtype::F32, padded / 4, self.target), [handle.clone()]);
        client.check([&handle]).map_err(|_| self.out_of_memory(bytes))?;
        Ok(Arc::new(Allocation::whole(handle)))
    }

    fn upload(&self, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<Arc<dyn Memory>> {
        self.padded(bytes)?;
        Ok(Arc::new(Allocation::whole(self.create(self.filled(bytes, fill)?)?)))
    }

    fn upload_matrix(&self, shape: MatrixShape, fill: &mut dyn FnMut(&mut [u8])) -> Result<Arc<dyn Memory>> {
        let (bytes, piece_bytes) = (shape.packed_bytes(), piece_bytes(shape, self.target));
        if bytes == piece_bytes {
            return self.upload(bytes, fill);
        }
        let contents = self.filled(bytes, fill)?;
        let pieces = contents.chunks(piece_bytes).map(|piece| self.create(piece.to_vec())).collect::<Result<_>>()?;
        Ok(Arc::new(Allocation { pieces, piece_bytes }))
    }

    unsafe fn adopt_memory(&self, _address: u64) -> Result<Arc<dyn Memory>> {
        Err(Error::Descriptor { op: "from_raw", reason: format!("{} has no addresses", self.info) })
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        let (adapter, alignment, target) = (self.adapter, self.info.alignment, self.target);
        Ok(Box::new(Submitter { adapter, alignment, target, copy: self.copy.clone(), heavy: Default::default() }))
    }

    unsafe fn adopt_queue(&self, _handle: usize) -> Result<Box<dyn Queue>> {
        Err(Error::Descriptor { op: "from_raw", reason: format!("{} has no stream handles", self.info) })
    }

    fn mailbox(&self, bytes: usize) -> Result<Option<Box<dyn Mailbox>>> {
        Ok(Some(Box::new(Posted::new(self.adapter, bytes))))
    }

    fn matmul_kernels(&self, projection: &Projection) -> Vec<MatmulKernel> {
        matmul_kernels(projection, self.target)
    }

    fn plan(&self, op: &Op) -> Result<Arc<dyn Kernel>> {
        // A driver compiles one shader at a time for us, so none is compiled before it is needed.
        let schedule = Schedule { spares: Vec::new(), ..Schedule::of(op, self.target)? };
        self.shaders.plan(schedule, |program| Shader::compile(program, self.adapter))
    }
}
