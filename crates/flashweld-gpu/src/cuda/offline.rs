//! A device that only compiles, so that kernels can be checked, and cached, on a machine without the GPU.

use std::sync::Arc;

use flashweld_core::{
    Error, Result,
    backend::{Backend, DeviceInfo, DeviceKind, Kernel, Memory, Queue},
    op::{MatmulKernel, Op, Projection},
};

use super::{ALIGNMENT, compiler::Compiler, least_shared_bytes, target_of, toolkit::Toolkit};
use crate::{
    Target,
    planned::Kernels,
    schedule::{Schedule, matmul_kernels},
};

/// As many as an H100 has.
const PROCESSORS: usize = 132;

struct Offline {
    info: DeviceInfo,
    target: Target,
    compiler: Compiler,
    kernels: Kernels<()>,
}

/// Opens a device that plans ops for a compute capability (times ten), and can do nothing else.
pub fn open_offline(capability: u32) -> Result<Arc<dyn Backend>> {
    let name = format!("compiler for sm_{capability}");
    let toolkit =
        Toolkit::find(u32::MAX, capability).map_err(|reason| Error::Unusable { device: name.clone(), reason })?;
    let mut compiler = Compiler::new(toolkit, capability);
    compiler.strict = true;
    Ok(Arc::new(Offline {
        info: DeviceInfo { kind: DeviceKind::Cuda, name, alignment: ALIGNMENT, max_buffer_bytes: None },
        target: target_of(capability, PROCESSORS, least_shared_bytes(capability)),
        compiler,
        kernels: Kernels::default(),
    }))
}

impl Offline {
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
        let compile =
            |program: &Arc<dyn crate::kernels::Program>| self.compiler.compile(&**program, self.target).map(drop);
        self.kernels.plan(Schedule::of(op, self.target)?, compile)
    }
}
