//! Runs the kernels on NVIDIA GPUs. CubeCL writes CUDA source, NVRTC compiles it, and the driver launches it. Both
//! libraries are loaded at run time.

mod cache;
mod compiler;
mod driver;
mod nvrtc;
mod queue;
mod source;
mod toolkit;
mod upload;

use std::{
    env,
    ffi::OsString,
    sync::{Arc, atomic::Ordering},
};

use flashweld_core::{
    Error, Matrix, Result, RowOrder,
    backend::{Backend, DeviceInfo, DeviceKind, Kernel, Mailbox, Memory, Queue},
    op::{MatmulKernel, Op, Projection},
};

pub use self::toolkit::Wheels;
use self::{
    compiler::Compiler,
    driver::{Allocation, Context, Function},
    queue::{CudaQueue, PinnedMailbox},
    toolkit::Toolkit,
    upload::Uploader,
};
use crate::{
    Target,
    offline::Offline,
    planned::Kernels,
    schedule::{Schedule, matmul_kernels},
    staging::Staging,
};

/// Forces a lower level of hardware than the GPU has: `bulk`, `mma` or `portable`.
const LEVEL_VARIABLE: &str = "FLASHWELD_CUDA_LEVEL";
/// The oldest compute capability with the atomics and barriers that the kernels use.
const MIN_CAPABILITY: u32 = 70;
/// One that has bulk copies and dependent launch, no `wgmma`, and little shared memory, as consumer Blackwell does.
const BULK_CAPABILITY: u32 = 110;
/// Kernels use 16-byte loads.
const ALIGNMENT: usize = 16;

/// An environment variable. An empty one counts as unset, since as a path it would mean the current folder.
fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Opens a GPU.
pub fn open(ordinal: usize) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Cuda::open(ordinal)?))
}

/// Opens a device that plans ops for a compute capability (times ten), and can do nothing else.
pub fn open_offline(capability: u32) -> Result<Arc<dyn Backend>> {
    /// As many as an H100 has.
    const PROCESSORS: usize = 132;
    let name = format!("compiler for sm_{capability}");
    let toolkit =
        Toolkit::find(u32::MAX, capability).map_err(|reason| Error::Unusable { device: name.clone(), reason })?;
    let mut compiler = Compiler::new(toolkit, capability);
    compiler.strict = true;
    let info = DeviceInfo { kind: DeviceKind::Cuda, name, alignment: ALIGNMENT, max_buffer_bytes: None };
    let target = target_of(capability, PROCESSORS, least_shared_bytes(capability));
    Ok(Offline::open(info, target, move |program| compiler.compile(program, target).map(drop)))
}

/// The wheels that give a GPU its compiler.
pub fn wheels(ordinal: usize) -> Result<Wheels> {
    let context = Context::open(ordinal)?;
    Wheels::for_gpu(context.driver_major, context.capability)
}

/// An NVIDIA GPU.
pub struct Cuda {
    context: Arc<Context>,
    info: DeviceInfo,
    target: Target,
    compiler: Compiler,
    staging: Staging,
    uploader: Uploader,
    kernels: Kernels<Arc<Function>>,
}

/// What kernels may assume of a GPU of this compute capability.
fn target_of(capability: u32, processors: usize, shared_bytes: usize) -> Target {
    Target {
        plane: 32,
        processors,
        shared_bytes,
        max_units: 1024,
        cuda: Some(capability),
        cooperative: None,
        buffer_bytes: usize::MAX,
    }
}

/// The most shared memory that a cube has on the smallest GPU of this compute capability.
fn least_shared_bytes(capability: u32) -> usize {
    1024 * match capability {
        ..80 => 64,
        90..110 => 227,
        _ => 99,
    }
}

impl Cuda {
    /// Opens a GPU.
    pub fn open(ordinal: usize) -> Result<Self> {
        let context = Context::open(ordinal)?;
        let unusable = |reason| Error::Unusable { device: context.name.clone(), reason };
        let mut target = target_of(context.capability, context.processors, context.shared_bytes);
        let mut name = format!("{} (sm_{})", context.name, context.capability);
        let toolkit = Toolkit::find(context.driver_major, context.capability).map_err(unusable)?;
        let compiler = Compiler::new(toolkit, context.capability);
        if !compiler.knows_gpu() {
            // An older NVRTC lacks the forms of instructions that came after it.
            target.cuda = target.cuda.min(Some(100));
        }
        if let Some(level) = variable(LEVEL_VARIABLE) {
            let capability = match level.to_str() {
                Some("bulk") if context.capability >= 90 => BULK_CAPABILITY,
                Some("bulk" | "mma") => context.capability.min(80),
                Some("portable") => MIN_CAPABILITY,
                _ => {
                    return Err(unusable(format!(
                        "{LEVEL_VARIABLE} is {level:?}, but must be `bulk`, `mma` or `portable`"
                    )));
                }
            };
            target = target_of(capability, context.processors, least_shared_bytes(capability));
            name += &format!(", run as sm_{capability}");
        }
        let info = DeviceInfo { kind: DeviceKind::Cuda, name, alignment: ALIGNMENT, max_buffer_bytes: None };
        Ok(Self {
            context,
            info,
            target,
            compiler,
            kernels: Kernels::default(),
            staging: Staging::default(),
            uploader: Uploader::default(),
        })
    }

    /// What kernels may assume of it.
    pub fn target(&self) -> Target {
        self.target
    }

    /// Compiles and loads the kernels of a schedule.
    pub fn compile(&self, schedule: Schedule) -> Result<Arc<dyn Kernel>> {
        self.kernels.plan(schedule, |program| {
            let compiled = self.compiler.compile(&**program, self.target)?;
            Function::load(&self.context, &**program, compiled).map(Arc::new)
        })
    }
}

impl Backend for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_bytes(&self) -> Option<usize> {
        self.context.memory().ok().map(|[free, _]| free)
    }

    fn compilations(&self) -> usize {
        self.compiler.compilations.load(Ordering::Relaxed)
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        let allocation = Allocation::new(&self.context, bytes)?;
        allocation.clear(bytes)?;
        Ok(Arc::new(allocation))
    }

    fn upload(&self, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<Arc<dyn Memory>> {
        let allocation = Allocation::new(&self.context, bytes)?;
        self.staging.with_zeros(bytes, |contents| {
            fill(contents);
            allocation.fill(0, contents)
        })?;
        Ok(Arc::new(allocation))
    }

    fn upload_matrix(&self, matrix: Matrix<'_>, order: RowOrder) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(self.uploader.upload(&self.context, matrix, order)?))
    }

    unsafe fn adopt_memory(&self, address: u64) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(driver::Foreign(address)))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CudaQueue::new(&self.context, self.target)?))
    }

    unsafe fn adopt_queue(&self, handle: usize) -> Result<Box<dyn Queue>> {
        // SAFETY: the caller vouches for the handle.
        Ok(Box::new(unsafe { CudaQueue::adopt(&self.context, self.target, handle) }))
    }

    fn mailbox(&self, bytes: usize) -> Result<Option<Box<dyn Mailbox>>> {
        Ok(Some(Box::new(PinnedMailbox::new(&self.context, bytes)?)))
    }

    fn matmul_kernels(&self, projection: &Projection) -> Vec<MatmulKernel> {
        matmul_kernels(projection, self.target)
    }

    fn plan(&self, op: &Op) -> Result<Arc<dyn Kernel>> {
        self.compile(Schedule::of(op, self.target)?)
    }
}
