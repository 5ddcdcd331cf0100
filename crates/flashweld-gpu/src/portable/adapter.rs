//! Finds an adapter, and what the kernels may assume of it.

use std::{env, sync::OnceLock};

use cubecl::{
    WgpuCompilationOptions,
    ir::{DeviceProperties, ElemType, FloatKind},
    prelude::*,
    wgpu::{self as runtime, MemoryConfiguration, RuntimeOptions, WgpuBackend, WgpuDevice, WgpuRuntime, wgpu},
};
use cubecl_environment::stream::StreamId;
use cubecl_server::runtime::Runtime;
use flashweld_core::{
    Error, Result,
    backend::{DeviceInfo, DeviceKind},
};

use super::{
    memory::Heap,
    stream::{RECORDS_BYTES, Stream},
};
use crate::{Cooperative, Target, kernels::PLAIN_UNITS};

/// `portable` leaves cooperative matrices unused, and `metal` gives any adapter the limits of an Apple GPU.
const LEVEL_VARIABLE: &str = "FLASHWELD_WGPU_LEVEL";
/// Lowers the limit on one buffer.
const BUFFER_VARIABLE: &str = "FLASHWELD_WGPU_BUFFER_BYTES";
/// Where a driver does not tell how many multiprocessors a GPU has, grids are sized for a large one.
const ASSUMED_PROCESSORS: usize = 64;
const MIN_PLANE: usize = 4;
const MAX_PLANE: usize = 64;
pub(super) const MIN_SHARED_BYTES: usize = 32 * 1024;
/// Metal allows a kernel that uses many registers fewer units than the device reports.
pub(super) const APPLE_UNITS: usize = 256;
/// The push constants that every Vulkan driver has. Using no more gives all of them the same shaders.
const IMMEDIATE_BYTES: usize = 128;

/// An adapter, which a process opens once.
pub(super) struct Adapter {
    pub heap: &'static Heap,
    pub stream: Stream,
    /// On Vulkan, what shaders are compiled for.
    pub spirv: Option<WgpuCompilationOptions>,
    kind: wgpu::DeviceType,
}

/// Whether the best adapter is one that should be preferred to the CPU's kernels: any GPU of Apple's, a discrete one, or
/// an integrated one with matrix instructions. A software adapter never is.
pub fn beats_the_cpu(kind: DeviceKind) -> Result<bool> {
    let any_gpu = [runtime::WgpuDeviceKind::DiscreteGpu(0), runtime::WgpuDeviceKind::IntegratedGpu(0)];
    let is_present =
        |adapter| WgpuRuntime::<runtime::AutoCompiler>::description(&WgpuDevice::new(adapter).on(api(kind))).is_some();
    if !any_gpu.into_iter().any(is_present) {
        return Ok(false);
    }
    let adapter = Adapter::open(kind)?;
    let has_matrices = cooperative(kind, adapter.heap.client.properties()).is_some();
    Ok(adapter.kind == wgpu::DeviceType::DiscreteGpu || adapter.kind == wgpu::DeviceType::IntegratedGpu && has_matrices)
}

fn api(kind: DeviceKind) -> WgpuBackend {
    if kind == DeviceKind::Metal { WgpuBackend::Metal } else { WgpuBackend::Vulkan }
}

impl Adapter {
    pub fn open(kind: DeviceKind) -> Result<&'static Self> {
        static OPENED: [OnceLock<Result<Adapter>>; 2] = [const { OnceLock::new() }; 2];
        OPENED[usize::from(kind == DeviceKind::Metal)].get_or_init(|| Self::new(kind)).as_ref().map_err(Clone::clone)
    }

    fn new(kind: DeviceKind) -> Result<Self> {
        let device = WgpuDevice::default().on(api(kind));
        let options = RuntimeOptions { tasks_max: 1, memory_config: MemoryConfiguration::default() };
        let setup = runtime::try_init_setup::<runtime::AutoGraphicsApi>(&device, options).map_err(|error| {
            Error::NoDevice { kind: kind.name(), reason: format!("no driver offers an adapter ({error})") }
        })?;
        let mut client = WgpuRuntime::<runtime::AutoCompiler>::client(&device);
        // SAFETY: it only allocates, and with one stream all threads share one pool.
        unsafe { client.set_stream(StreamId { value: 0 }) };
        let info = setup.adapter.get_info();
        let spirv = (kind == DeviceKind::Vulkan).then(|| {
            let mut options = WgpuCompilationOptions::default();
            #[cfg(not(target_os = "macos"))]
            runtime::vulkan::register_vulkan_features(&setup.adapter, &mut client.properties().clone(), &mut options);
            options.vulkan.push_constant_size = IMMEDIATE_BYTES;
            options
        });
        let heap: &Heap = Box::leak(Box::new(Heap::new(client)));
        let records = heap.allocate(RECORDS_BYTES).ok_or(Error::OutOfMemory {
            device: info.name,
            requested: RECORDS_BYTES,
            free: None,
        })?;
        let stream = Stream::new(setup.device, setup.queue, records, info.device_type == wgpu::DeviceType::Cpu);
        Ok(Self { heap, stream, spirv, kind: info.device_type })
    }

    pub fn describe(&self, kind: DeviceKind) -> Result<(DeviceInfo, Target)> {
        let client = &self.heap.client;
        let (properties, hardware) = (client.properties(), &client.properties().hardware);
        let unusable =
            |reason| Error::Unusable { device: format!("{}: {}", kind.name(), properties.identity.name), reason };
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let cooperative = match variable(LEVEL_VARIABLE).as_deref() {
            None => cooperative(kind, properties),
            Some("metal") => cooperative(kind, properties).map(|own| Cooperative { plane: own.plane.max(32), ..own }),
            Some("portable") => None,
            Some(level) => {
                return Err(unusable(format!("{LEVEL_VARIABLE} is {level:?}, but must be `metal` or `portable`")));
            }
        };
        let lowered = variable(BUFFER_VARIABLE).map_or(Ok(usize::MAX), |bytes| bytes.parse());
        let lowered = lowered.map_err(|error| unusable(format!("{BUFFER_VARIABLE} is no number: {error}")))?;
        let alignment = (properties.memory.alignment as usize).max(16);
        // Kernels index a buffer's words in 32 bits.
        let buffer_bytes =
            (properties.memory.max_page_size as usize).min(lowered).min(4 * u32::MAX as usize) / alignment * alignment;
        let is_apple = kind == DeviceKind::Metal || variable(LEVEL_VARIABLE).as_deref() == Some("metal");
        let [most_bytes, most_units] = if is_apple { [MIN_SHARED_BYTES, APPLE_UNITS] } else { [usize::MAX; 2] };
        let target = Target {
            plane: (hardware.plane_size_min as usize).min(32),
            processors: hardware.num_streaming_multiprocessors.map_or(ASSUMED_PROCESSORS, |count| count as usize),
            shared_bytes: hardware.max_shared_memory_size.min(most_bytes),
            max_units: most_units.min(hardware.max_units_per_cube as usize),
            cuda: None,
            cooperative,
            buffer_bytes,
        };
        let has_f16 = !half::f16::supported_uses(client).is_empty();
        if client.name().contains("wgsl") {
            return Err(unusable(
                "its driver is too old: the kernels need Vulkan 1.2 with buffer addresses, or Metal 3.2".into(),
            ));
        }
        if target.plane < MIN_PLANE
            || target.shared_bytes < MIN_SHARED_BYTES
            || target.max_units < PLAIN_UNITS
            || !has_f16
        {
            return Err(unusable(format!(
                "the kernels need f16, planes of {MIN_PLANE}, cubes of {PLAIN_UNITS} and {MIN_SHARED_BYTES} bytes of \
                 shared memory, and it has f16: {has_f16}, {}, {} and {}",
                target.plane, target.max_units, target.shared_bytes
            )));
        }
        let name = properties.identity.name.clone();
        Ok((DeviceInfo { kind, name, alignment, max_buffer_bytes: Some(buffer_bytes) }, target))
    }
}

/// The largest fragments that the kernels can use.
fn cooperative(api: DeviceKind, properties: &DeviceProperties) -> Option<Cooperative> {
    let shapes = |kind| {
        let (operand, sum) = (ElemType::Float(kind), ElemType::Float(FloatKind::F32));
        let configs = properties.features.matmul.cmma.iter();
        let matching =
            configs.filter(move |config| (config.a_type, config.b_type, config.cd_type) == (operand, operand, sum));
        matching.map(|config| [config.m, config.n, config.k].map(|size| size as usize))
    };
    let usable = shapes(FloatKind::F16).filter(|shape| shape.iter().all(|size| [8, 16].contains(size)));
    let best @ [rows, columns, depth] = usable.max_by_key(|shape| shape.iter().product::<usize>())?;
    let (plane, bf16) =
        (properties.hardware.plane_size_max as usize, shapes(FloatKind::BF16).any(|shape| shape == best));
    // CubeCL reports them for the GPUs of Intel Macs too, which have none, and whose planes vary.
    let is_real = api != DeviceKind::Metal || (properties.hardware.plane_size_min, plane) == (32, 32);
    (is_real && plane <= MAX_PLANE).then_some(Cooperative { rows, columns, depth, plane, bf16 })
}
