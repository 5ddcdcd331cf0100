//! Runs the kernels on Vulkan and Metal, through CubeCL's wgpu runtime.

use std::{
    any::Any,
    fmt::Display,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use cubecl::{
    Device,
    bytes::Bytes,
    device::WgpuDeviceKind,
    future::block_on,
    ir::{DeviceProperties, ElemType, TargetProperties, UIntKind},
    prelude::*,
    server::Handle,
};
use cubecl_environment::stream::StreamId;
use cubecl_runtime::{
    id::KernelId,
    kernel::{CubeKernel, KernelMetadata},
};
use flashweld_core::{
    Error, Result,
    backend::{Backend, Call, DeviceInfo, DeviceKind, Kernel, Memory, Queue},
    op::Op,
    operand::Span,
};

use crate::{
    Target,
    kernels::{
        PLAIN_UNITS, Program,
        collective::GRID_WIDTH,
        operands::{Argument, SETTINGS, define, launch_settings},
    },
    planned::{Kernels, launches},
    schedule::Schedule,
};

/// wgpu does not tell how many multiprocessors a GPU has, so grids are sized for a large one.
const ASSUMED_PROCESSORS: usize = 64;
const MIN_PLANE: usize = 4;
const MIN_SHARED_BYTES: usize = 32 * 1024;

/// Opens the best adapter of Vulkan or Metal.
pub fn open(kind: DeviceKind) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Portable::open(kind)?))
}

/// A GPU behind wgpu. All its queues share one stream of CubeCL's, so work runs in the order that it was enqueued.
pub struct Portable {
    client: SharedClient,
    info: DeviceInfo,
    target: Target,
    shaders: Kernels<Shader>,
}

/// A program in the form that CubeCL's runtime compiles and caches.
#[derive(Clone)]
struct Shader {
    program: Arc<dyn Program>,
    key: Arc<str>,
    arguments: Arc<[Argument]>,
    properties: (Arc<DeviceProperties>, Arc<TargetProperties>),
}

/// One thread at a time uses the client, and keeps it while it waits. If a wait of over a second meets another thread's
/// submission, an assertion in wgpu 30 can end CubeCL's polling thread, after which nothing completes.
#[derive(Clone)]
struct SharedClient(Arc<Mutex<Client>>);

impl SharedClient {
    fn lock(&self) -> MutexGuard<'_, Client> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Allocation(Handle);

struct Submitter {
    client: SharedClient,
    alignment: usize,
}

fn failed(call: &'static str, error: impl Display) -> Error {
    Error::Driver { call, reason: error.to_string() }
}

impl Portable {
    /// Opens the best adapter of Vulkan or Metal.
    pub fn open(kind: DeviceKind) -> Result<Self> {
        let open = if kind == DeviceKind::Metal { Device::metal_msl } else { Device::vulkan };
        let no_device = |_| Error::NoDevice { kind: kind.name(), reason: "no driver offers an adapter".into() };
        let mut client = open(WgpuDeviceKind::DefaultDevice).map_err(no_device)?.client();
        // SAFETY: with one stream for all threads, every use of a buffer is ordered after the earlier ones.
        unsafe { client.set_stream(StreamId { value: 0 }) };
        let properties = client.properties();
        let hardware = &properties.hardware;
        let target = Target {
            plane: (hardware.plane_size_min as usize).min(32),
            processors: ASSUMED_PROCESSORS,
            shared_bytes: hardware.max_shared_memory_size,
            max_units: hardware.max_units_per_cube as usize,
            cuda: None,
        };
        let info = DeviceInfo {
            kind,
            name: properties.identity.name.clone(),
            alignment: (properties.memory.alignment as usize).max(16),
            max_buffer_bytes: Some(properties.memory.max_page_size as usize),
        };
        let has_f16 = !half::f16::supported_uses(&client).is_empty();
        if target.plane < MIN_PLANE
            || target.shared_bytes < MIN_SHARED_BYTES
            || target.max_units < PLAIN_UNITS
            || !has_f16
        {
            let reason = format!(
                "the kernels need f16, planes of {MIN_PLANE}, cubes of {PLAIN_UNITS} and {MIN_SHARED_BYTES} bytes of \
                 shared memory, and it has f16: {has_f16}, {}, {} and {}",
                target.plane, target.max_units, target.shared_bytes
            );
            return Err(Error::Unusable { device: info.to_string(), reason });
        }
        Ok(Self { client: SharedClient(Arc::new(Mutex::new(client))), info, target, shaders: Kernels::default() })
    }

    /// What kernels may assume of it.
    pub fn target(&self) -> Target {
        self.target
    }

    /// Compiles the kernels of a schedule.
    pub fn compile(&self, schedule: Schedule) -> Result<Arc<dyn Kernel>> {
        self.shaders.plan(schedule, |program| {
            let properties = {
                let client = self.client.lock();
                (client.properties_shared(), client.target_properties_shared())
            };
            let (_, arguments) = define(&**program, properties.0.clone(), (*properties.1).clone());
            let key = format!("{program:?}").into();
            let shader = Shader { program: program.clone(), key, arguments: arguments.into(), properties };
            // CubeCL compiles at the first launch. With no cubes in its settings, a kernel ends at once.
            let unused: Vec<_> = shader.arguments.iter().map(|_| self.client.lock().empty(256)).collect();
            shader.launch(&self.client.lock(), &[0; SETTINGS], 1, unused.iter().cloned());
            let refused = |error| Error::Compile { kernel: program.name().into(), log: format!("{error}") };
            block_on(self.client.lock().sync_buffers(&unused)).map_err(refused)?;
            Ok(shader)
        })
    }
}

impl Backend for Portable {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        self.upload(bytes, &mut |_| {})
    }

    fn upload(&self, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<Arc<dyn Memory>> {
        let out_of_memory = |free| Error::OutOfMemory { device: self.info.to_string(), requested: bytes, free };
        if let Some(limit) = self.info.max_buffer_bytes.filter(|&limit| bytes > limit) {
            return Err(out_of_memory(Some(limit)));
        }
        let mut contents = vec![0; bytes.max(1).next_multiple_of(self.info.alignment)];
        fill(&mut contents[..bytes]);
        let handle = self.client.lock().create(Bytes::from_bytes_vec(contents));
        self.client.lock().check([&handle]).map_err(|_| out_of_memory(None))?;
        Ok(Arc::new(Allocation(handle)))
    }

    unsafe fn adopt_memory(&self, _address: u64) -> Result<Arc<dyn Memory>> {
        Err(Error::Descriptor { op: "from_raw", reason: format!("{} has no addresses", self.info) })
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Submitter { client: self.client.clone(), alignment: self.info.alignment }))
    }

    unsafe fn adopt_queue(&self, _handle: usize) -> Result<Box<dyn Queue>> {
        Err(Error::Descriptor { op: "from_raw", reason: format!("{} has no stream handles", self.info) })
    }

    fn plan(&self, op: &Op) -> Result<Arc<dyn Kernel>> {
        self.compile(Schedule::of(op, self.target)?)
    }
}

impl Shader {
    fn launch(&self, client: &Client, settings: &[u32; SETTINGS], cubes: u32, buffers: impl Iterator<Item = Handle>) {
        let mut launcher = KernelLauncher::new(launch_settings(&*self.program));
        settings.iter().for_each(|&bits| launcher.register_scalar(bits));
        for (argument, handle) in self.arguments.iter().zip(buffers) {
            let length = handle.size_in_used() as usize / argument.element_bytes;
            // SAFETY: the length is the handle's own.
            launcher.register_buffer(unsafe { BufferArg::from_raw_parts(handle, length) }, argument.element_bytes);
        }
        let width = GRID_WIDTH as u32;
        launcher.launch(CubeCount::Static(cubes.min(width), cubes.div_ceil(width), 1), self.clone(), client);
    }
}

impl KernelMetadata for Shader {
    fn name(&self) -> &'static str {
        self.program.name()
    }

    fn id(&self) -> KernelId {
        let settings = launch_settings(&*self.program);
        KernelId::new::<Self>().info(self.key.clone()).cube_dim(settings.cube_dim).mode(settings.execution_mode)
    }

    fn address_type(&self) -> ElemType {
        ElemType::UInt(UIntKind::U32)
    }
}

impl CubeKernel for Shader {
    fn define(&self) -> KernelDefinition {
        define(&*self.program, self.properties.0.clone(), (*self.properties.1).clone()).0
    }
}

impl Memory for Allocation {
    fn address(&self) -> u64 {
        0
    }
}

/// Bytes `start..end` of the allocation that a span is in.
fn handle_of(span: &Span, start: usize, end: usize) -> Handle {
    let Allocation(whole) = (&*span.memory as &dyn Any).downcast_ref().expect("the span is of this device");
    whole.clone().offset_start(start as u64).offset_end(whole.size_in_used() - end as u64)
}

impl Submitter {
    /// The smallest aligned range around a span, and the span's offset in it. wgpu copies only such ranges.
    fn around(&self, span: &Span) -> (Handle, usize) {
        let within = span.offset % self.alignment;
        (handle_of(span, span.offset - within, (span.offset + span.bytes).next_multiple_of(self.alignment)), within)
    }

    fn fetch(&self, handle: Handle) -> Result<Bytes> {
        self.client.lock().read_one(handle).map_err(|error| failed("reading a buffer", error))
    }
}

impl Queue for Submitter {
    unsafe fn run(&self, calls: &[Call]) -> Result<()> {
        for call in calls {
            for (launch, shader) in launches::<Shader>(call) {
                let spans = shader.arguments.iter().map(|argument| launch.span(argument.role, &call.operands));
                let buffers = spans.map(|span| handle_of(&span, span.offset, span.offset + span.bytes));
                shader.launch(&self.client.lock(), &launch.settings, launch.cubes(), buffers);
            }
        }
        Ok(())
    }

    unsafe fn write(&self, target: &Span, source: &[u8]) -> Result<()> {
        if source.is_empty() {
            return Ok(());
        }
        let word = cubecl::wgpu::wgpu::COPY_BUFFER_ALIGNMENT as usize;
        if target.offset.is_multiple_of(word) && target.bytes.is_multiple_of(word) {
            let handle = handle_of(target, target.offset, target.offset + target.bytes);
            self.client.lock().write(&handle, Bytes::from_bytes_vec(source.to_vec()));
        } else {
            let (handle, within) = self.around(target);
            let mut contents = self.fetch(handle.clone())?.to_vec();
            contents[within..][..source.len()].copy_from_slice(source);
            self.client.lock().write(&handle, Bytes::from_bytes_vec(contents));
        }
        Ok(())
    }

    unsafe fn read(&self, source: &Span, target: &mut [u8]) -> Result<()> {
        if !target.is_empty() {
            let (handle, within) = self.around(source);
            target.copy_from_slice(&self.fetch(handle)?[within..][..source.bytes]);
        }
        Ok(())
    }

    unsafe fn copy(&self, source: &Span, target: &Span) -> Result<()> {
        // CubeCL has no copy within a device, so it goes through the host.
        let mut contents = vec![0; source.bytes];
        // SAFETY: the caller's contract covers both spans, and `contents` is as long as each.
        unsafe {
            self.read(source, &mut contents)?;
            self.write(target, &contents)
        }
    }

    fn synchronize(&self) -> Result<()> {
        block_on(self.client.lock().sync()).map_err(|error| failed("synchronizing", error))
    }
}
