//! What a device implements. The `flashweld` crate validates everything before it reaches these traits.

use std::{any::Any, fmt, sync::Arc};

use crate::{
    Matrix, Result, RowOrder,
    op::{MatmulKernel, Op, Projection, Rounding},
    operand::{Operands, Span},
    pack,
};

/// A family of devices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DeviceKind {
    /// The host's processor.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
    /// A GPU, or a software adapter, through Vulkan.
    Vulkan,
    /// An Apple GPU.
    Metal,
}

impl DeviceKind {
    /// The lower-case name, as the command line takes it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Vulkan => "vulkan",
            Self::Metal => "metal",
        }
    }
}

/// What a device is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceInfo {
    /// Its family.
    pub kind: DeviceKind,
    /// Its name, with the instruction set or architecture that kernels use.
    pub name: String,
    /// The views that an op takes must start at a multiple of this many bytes.
    pub alignment: usize,
    /// The most bytes in one buffer, if the device has such a limit.
    pub max_buffer_bytes: Option<usize>,
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind.name(), self.name)
    }
}

/// An open device.
pub trait Backend: Send + Sync {
    /// What it is.
    fn info(&self) -> &DeviceInfo;

    /// The bytes that can still be allocated and used, if the device can tell.
    fn free_bytes(&self) -> Option<usize> {
        None
    }

    /// The kernels that it has begun to compile, because no cache on disk had them.
    fn compilations(&self) -> usize {
        0
    }

    /// Allocates zeros, ready for use on any queue. `bytes` may be 0.
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>>;

    /// Allocates what `fill` writes into a slice of `bytes` zeros, ready for use on any queue.
    fn upload(&self, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<Arc<dyn Memory>>;

    /// Packs a matrix and uploads it. A device may spread it over several buffers, and then only ops can read it.
    fn upload_matrix(&self, matrix: Matrix<'_>, order: RowOrder) -> Result<Arc<dyn Memory>> {
        self.upload(matrix.shape().packed_bytes(), &mut |bytes| pack(matrix, order, bytes))
    }

    /// Wraps memory that someone else owns.
    ///
    /// # Safety
    /// `address` is on this device, and the bytes that spans of it cover stay valid while they are in use.
    unsafe fn adopt_memory(&self, address: u64) -> Result<Arc<dyn Memory>>;

    /// Makes a queue.
    fn queue(&self) -> Result<Box<dyn Queue>>;

    /// Wraps a stream that someone else owns.
    ///
    /// # Safety
    /// `handle` is a stream of this device that outlives the queue.
    unsafe fn adopt_queue(&self, handle: usize) -> Result<Box<dyn Queue>>;

    /// Makes host memory that a queue can fill without waiting, if the device can do that.
    fn mailbox(&self, _bytes: usize) -> Result<Option<Box<dyn Mailbox>>> {
        Ok(None)
    }

    /// Chooses and compiles the kernel of a valid op. Planning the same op again is cheap.
    fn plan(&self, op: &Op) -> Result<Arc<dyn Kernel>>;

    /// The kernels that are worth timing for a valid projection, beginning with the one that `Auto` is. A device that
    /// has no choice to make gives none.
    fn matmul_kernels(&self, _projection: &Projection) -> Vec<MatmulKernel> {
        Vec::new()
    }
}

/// An allocation, which is freed when it is dropped and no work uses it.
pub trait Memory: Any + Send + Sync {
    /// The address of its first byte, or 0 on a device without addresses.
    fn address(&self) -> u64;
}

/// A planned op.
pub trait Kernel: Any + Send + Sync {
    /// Which kernel was chosen, and why.
    fn description(&self) -> String;

    /// The launches that one call makes.
    fn launches(&self) -> usize;

    /// The bytes of [`crate::operand::Role::Scratch`] that it needs.
    fn scratch_bytes(&self) -> usize;

    /// What it rounds, if it is a projection.
    fn rounding(&self) -> Rounding;
}

/// A kernel with its operands.
#[derive(Clone)]
pub struct Call {
    /// What runs.
    pub kernel: Arc<dyn Kernel>,
    /// What it runs on.
    pub operands: Operands,
}

/// Runs work in order.
///
/// # Safety
/// Each `unsafe` method here needs kernels and spans of this queue's device. A call's operands are aligned, and
/// pass the checks of [`Op::needs`], with equally long pools and enough scratch. What a call or copy writes overlaps
/// nothing else that it uses. A host slice is as long as its span.
#[allow(clippy::missing_safety_doc, reason = "the trait states the one contract of its methods")]
pub trait Queue: Send {
    /// Enqueues calls. It allocates no device memory.
    unsafe fn run(&self, calls: &[Call]) -> Result<()>;

    /// Prepares calls for [`Queue::replay`], if the device has a faster way than [`Queue::run`]. The caller
    /// keeps `calls` alive as long as the result.
    unsafe fn record(&self, _calls: &[Call]) -> Result<Option<Box<dyn Recording>>> {
        Ok(None)
    }

    /// Enqueues what [`Queue::record`] returned on any queue of this device.
    unsafe fn replay(&self, _recording: &dyn Recording) -> Result<()> {
        unreachable!("this device makes no recordings")
    }

    /// Enqueues a copy from the host. `source` may be reused at once.
    unsafe fn write(&self, target: &Span, source: &[u8]) -> Result<()>;

    /// Copies to the host, after all earlier work.
    unsafe fn read(&self, source: &Span, target: &mut [u8]) -> Result<()>;

    /// Enqueues a copy between two equally long spans.
    unsafe fn copy(&self, source: &Span, target: &Span) -> Result<()>;

    /// Enqueues a copy into an equally long [`Backend::mailbox`].
    unsafe fn post(&self, _source: &Span, _target: &mut dyn Mailbox) -> Result<()> {
        unreachable!("this device makes no mailboxes")
    }

    /// Waits for all earlier work.
    fn synchronize(&self) -> Result<()>;
}

/// Calls that are ready to be replayed.
pub trait Recording: Any + Send {}

/// Host memory that a queue fills in its own time.
pub trait Mailbox: Any + Send {
    /// Waits for the last copy into it, and for no later work.
    fn collect(&mut self) -> Result<&[u8]>;
}
