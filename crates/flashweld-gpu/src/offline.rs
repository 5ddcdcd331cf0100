//! A device that only compiles, so that kernels can be checked, and cached, on a machine without the GPU.

use std::sync::Arc;

use cubecl::ir::{DeviceIdentity, DeviceProperties, HardwareProperties, MemoryDeviceProperties, VectorSize};
use flashweld_core::{
    Error, Result,
    backend::{Backend, DeviceInfo, Kernel, Memory, Queue},
    op::{MatmulKernel, Op, Projection},
};

use crate::{
    Target,
    kernels::Program,
    planned::Kernels,
    schedule::{Schedule, matmul_kernels},
};

type Compile = dyn Fn(&dyn Program) -> Result<()> + Send + Sync;

pub(crate) struct Offline {
    info: DeviceInfo,
    target: Target,
    compile: Box<Compile>,
    kernels: Kernels<()>,
}

impl Offline {
    pub fn open(
        info: DeviceInfo,
        target: Target,
        compile: impl Fn(&dyn Program) -> Result<()> + Send + Sync + 'static,
    ) -> Arc<dyn Backend> {
        Arc::new(Self { info, target, compile: Box::new(compile), kernels: Kernels::default() })
    }

    fn refuse<T>(&self) -> Result<T> {
        Err(Error::Unusable { device: self.info.to_string(), reason: "it can only plan".into() })
    }
}

impl Backend for Offline {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, _bytes: usize) -> Result<Arc<dyn Memory>> {
        self.refuse()
    }

    fn upload(&self, _bytes: usize, _fill: &mut dyn FnMut(&mut [u8])) -> Result<Arc<dyn Memory>> {
        self.refuse()
    }

    unsafe fn adopt_memory(&self, _address: u64) -> Result<Arc<dyn Memory>> {
        self.refuse()
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        self.refuse()
    }

    unsafe fn adopt_queue(&self, _handle: usize) -> Result<Box<dyn Queue>> {
        self.refuse()
    }

    fn matmul_kernels(&self, projection: &Projection) -> Vec<MatmulKernel> {
        matmul_kernels(projection, self.target)
    }

    fn plan(&self, op: &Op) -> Result<Arc<dyn Kernel>> {
        self.kernels.plan(Schedule::of(op, self.target)?, |program| (self.compile)(&**program))
    }
}

/// What CubeCL's front end asks of a device that its runtimes have not opened.
pub(crate) fn properties(target: Target) -> DeviceProperties {
    let (plane, units) = (target.plane as u32, target.max_units as u32);
    let hardware = HardwareProperties {
        plane_size_min: plane,
        plane_size_max: plane,
        max_units_per_cube: units,
        max_cube_dim: (units, 1, 1),
        max_cube_count: (i32::MAX as u32, 1, 1),
        max_shared_memory_size: target.shared_bytes,
        max_bindings: u32::MAX,
        max_vector_size: VectorSize::MAX,
        load_width: 128,
        num_streaming_multiprocessors: Some(target.processors as u32),
        cube_mma_reserved_shared_memory: 0,
        last_level_cache_size: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        num_tensor_cores: None,
        vector_register_count: None,
    };
    let identity = DeviceIdentity { name: String::new(), fingerprint: String::new(), physical: None };
    let memory = MemoryDeviceProperties::new(u64::MAX, 16);
    let timing = cubecl::profile::TimingMethod::Device;
    let mut properties = DeviceProperties::new(Default::default(), memory, hardware, timing, identity);
    cubecl_cpp::register_supported_types(&mut properties);
    properties
}
