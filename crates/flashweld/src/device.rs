use std::{fmt, num::NonZeroUsize, sync::Arc};

use flashweld_core::{
    backend::{Backend, Memory},
    op::Op,
};

use crate::{
    DeviceInfo, DeviceKind, Error, InstructionSet, MatmulKernel, Projection, Result, Stream, TuningStore,
    budget::Budget, tuning::Winners,
};

/// An open device. Clones are the same device, and buffers, plans and streams work only with their own.
#[derive(Clone)]
pub struct Device {
    pub(crate) backend: Arc<dyn Backend>,
    winners: Arc<Winners>,
    budget: Option<Arc<Budget>>,
}

/// What [`Device::auto`] chose.
#[derive(Debug)]
pub struct Selection {
    /// The fastest device that works.
    pub device: Device,
    /// Why each GPU that is present, and would have been faster, was not taken.
    pub passed_over: Vec<Error>,
}

impl Device {
    /// Opens the first that works of a CUDA GPU, a GPU through Metal on macOS or through Vulkan elsewhere, and the CPU with
    /// `threads` threads. The CPU comes before a software adapter, and before an integrated GPU without matrix instructions.
    pub fn auto(threads: Option<NonZeroUsize>) -> Result<Selection> {
        let mut passed_over = Vec::new();
        for open in [|| Self::cuda(0), Self::fast_portable] {
            match open() {
                Ok(device) => return Ok(Selection { device, passed_over }),
                Err(Error::NoDevice { .. }) => {}
                Err(error) => passed_over.push(error),
            }
        }
        Ok(Selection { device: Self::cpu(threads)?, passed_over })
    }

    fn fast_portable() -> Result<Self> {
        let kind = if cfg!(target_os = "macos") { DeviceKind::Metal } else { DeviceKind::Vulkan };
        #[cfg(feature = "wgpu")]
        if flashweld_gpu::portable::beats_the_cpu(kind)? {
            return Self::portable(kind);
        }
        Err(Error::NoDevice { kind: kind.name(), reason: "none should be faster than the CPU".into() })
    }

    /// Opens the first device of a kind. `threads` applies to the CPU.
    pub fn open(kind: DeviceKind, threads: Option<NonZeroUsize>) -> Result<Self> {
        match kind {
            DeviceKind::Cpu => Self::cpu(threads),
            DeviceKind::Cuda => Self::cuda(0),
            DeviceKind::Vulkan | DeviceKind::Metal => Self::portable(kind),
        }
    }

    /// Opens the CPU with its best instruction set. `None` is a thread for each core.
    pub fn cpu(threads: Option<NonZeroUsize>) -> Result<Self> {
        Self::cpu_with(InstructionSet::best(), threads)
    }

    /// Opens the CPU with one of [`InstructionSet::available`].
    pub fn cpu_with(instructions: InstructionSet, threads: Option<NonZeroUsize>) -> Result<Self> {
        Ok(Self::for_user(flashweld_cpu::open(instructions, threads)?))
    }

    /// Opens a CUDA GPU on its primary context, which PyTorch and candle also use.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        return Ok(Self::for_user(flashweld_gpu::cuda::open(ordinal)?));
        #[cfg(not(feature = "cuda"))]
        Err(Error::NoDevice { kind: "cuda", reason: format!("GPU {ordinal} needs a build with the `cuda` feature") })
    }

    /// A device that plans ops for a CUDA compute capability (90 for sm_90), and does nothing else. It needs NVRTC but
    /// no GPU, so it can show that kernels compile.
    #[cfg(feature = "cuda")]
    pub fn cuda_compiler(capability: u32) -> Result<Self> {
        Ok(Self::new(flashweld_gpu::cuda::open_offline(capability)?))
    }

    /// The same for Metal: it translates each kernel to Metal source, and refuses one that is past the limits of Apple's
    /// GPUs. It needs no Mac.
    #[cfg(feature = "wgpu")]
    pub fn metal_compiler() -> Self {
        Self::new(flashweld_gpu::portable::open_metal_compiler())
    }

    fn portable(kind: DeviceKind) -> Result<Self> {
        #[cfg(feature = "wgpu")]
        return Ok(Self::for_user(flashweld_gpu::portable::open(kind)?));
        #[cfg(not(feature = "wgpu"))]
        Err(Error::NoDevice { kind: kind.name(), reason: "it needs a build with the `wgpu` feature".into() })
    }

    pub(crate) fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, winners: Arc::default(), budget: None }
    }

    fn for_user(backend: Arc<dyn Backend>) -> Self {
        let device = Self::new(backend);
        TuningStore::for_user(device.info()).map(|store| device.tuned_by(&store)).unwrap_or(device)
    }

    /// The same device, on which [`MatmulKernel::Auto`] follows what `store` holds now. A device is opened with the
    /// user's store.
    pub fn tuned_by(&self, store: &TuningStore) -> Self {
        Self { winners: Arc::new(store.read()), ..self.clone() }
    }

    /// The same device, on which no store changes what [`MatmulKernel::Auto`] is.
    pub fn untuned(&self) -> Self {
        Self { winners: Arc::default(), ..self.clone() }
    }

    /// The same device, through which at most `bytes` are allocated at a time, in place of any earlier limit. What a
    /// driver takes for itself does not count.
    ///
    /// ```
    /// # use flashweld::{Buffer, Device, Error};
    /// let device = Device::cpu(None)?.limited_to(1000);
    /// let first = Buffer::<f32>::zeros(&device, 200)?;
    /// assert!(matches!(Buffer::<f32>::zeros(&device, 200), Err(Error::OutOfMemory { free: Some(200), .. })));
    /// drop(first);
    /// assert_eq!(device.free_bytes(), Some(1000));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn limited_to(&self, bytes: usize) -> Self {
        Self { budget: Some(Arc::new(Budget::new(bytes))), ..self.clone() }
    }

    /// Makes an allocation of `bytes`, if any limit allows it.
    pub(crate) fn charge(
        &self,
        bytes: usize,
        allocate: impl FnOnce() -> Result<Arc<dyn Memory>>,
    ) -> Result<Arc<dyn Memory>> {
        match &self.budget {
            Some(budget) => budget.charge(self, bytes, allocate),
            None => allocate(),
        }
    }

    /// The stored winner for a valid projection that leaves the choice open, if the device still offers it.
    pub(crate) fn winner(&self, projection: &Projection) -> Option<MatmulKernel> {
        let winner = self.winners.get(projection).filter(|_| projection.kernel == MatmulKernel::Auto)?;
        self.backend.matmul_kernels(projection).contains(&winner).then_some(winner)
    }

    /// What the device is.
    pub fn info(&self) -> &DeviceInfo {
        self.backend.info()
    }

    /// The bytes that can still be allocated and used, if the device can tell. The CPU counts free swap too.
    pub fn free_bytes(&self) -> Option<usize> {
        self.backend.free_bytes().into_iter().chain(self.budget.as_deref().map(Budget::free_bytes)).min()
    }

    /// The kernels that it has begun to compile, because no cache on disk had them. Another thread can watch this, to
    /// say why a first run is slow.
    pub fn compilations(&self) -> usize {
        self.backend.compilations()
    }

    /// The kernels that are worth timing for a [`crate::Matmul`], [`crate::Qkv`] or [`crate::GateUp`], whichever kernel
    /// it names. The first is the untuned default. A device that has no choice to make gives none.
    pub fn matmul_kernels(&self, descriptor: impl Into<Projection>) -> Result<Vec<MatmulKernel>> {
        let projection = Projection { kernel: MatmulKernel::Auto, ..descriptor.into() };
        Op::Project(projection.clone()).validate()?;
        Ok(self.backend.matmul_kernels(&projection))
    }

    /// Makes a stream.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream::new(self.clone(), self.backend.queue()?))
    }

    /// Refuses an operand that belongs to another device.
    pub(crate) fn require_own(&self, other: &Self, op: &'static str, operand: &'static str) -> Result<()> {
        if self != other {
            let reason = format!("belongs to another `Device` ({other}) than the call ({self})");
            return Err(Error::Operand { op, operand, reason });
        }
        Ok(())
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.backend, &other.backend)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
