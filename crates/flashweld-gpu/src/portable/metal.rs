//! Metal source, and a device that only translates kernels to it, and holds them to the limits of Apple's GPUs. It needs no Mac.

use std::sync::Arc;

use cubecl::{ir::TargetProperties, prelude::KernelDefinition};
use cubecl_cpp::{
    MslCompiler,
    metal::{arch::MetalArchitecture, supported_cmma_combinations_metal},
    shared::{CompilationOptions, MslComputeKernel, register_wmma_features},
};
use cubecl_runtime::compiler::{CompilationError, Compiler};
use flashweld_core::{
    Error, Result,
    backend::{Backend, DeviceInfo, DeviceKind},
};

use super::adapter::{APPLE_UNITS, MIN_SHARED_BYTES};
use crate::{
    Cooperative, Target,
    kernels::{Program, operands::define},
    offline::{Offline, properties},
};

/// The buffers of a kernel, of which the settings and wgpu each take one.
const BINDINGS: usize = 31 - 2;
const ALIGNMENT: usize = 256;

/// Opens a device that plans ops as an M1 would, and can do nothing else.
pub fn open_metal_compiler() -> Arc<dyn Backend> {
    let target = Target {
        plane: 32,
        processors: 8,
        shared_bytes: MIN_SHARED_BYTES,
        max_units: APPLE_UNITS,
        cuda: None,
        cooperative: Some(Cooperative { rows: 8, columns: 8, depth: 8, plane: 32, bf16: false }),
        buffer_bytes: u32::MAX as usize / ALIGNMENT * ALIGNMENT,
    };
    let (kind, max_buffer_bytes) = (DeviceKind::Metal, Some(target.buffer_bytes));
    let info = DeviceInfo { kind, name: "translator".into(), alignment: ALIGNMENT, max_buffer_bytes };
    Offline::open(info, target, move |program| check(program, target))
}

pub(super) fn translate(definition: KernelDefinition) -> Result<MslComputeKernel, CompilationError> {
    let mut kernel = MslCompiler::default().compile(definition, &CompilationOptions::default())?;
    // wgpu compiles with Metal's default of fast math, which assumes that there are no infinities. Masks are -∞.
    kernel.source.insert_str(0, "#pragma METAL fp math_mode(safe)\n");
    Ok(kernel)
}

fn check(program: &dyn Program, target: Target) -> Result<()> {
    let refuse = |log| Error::Compile { kernel: program.name().into(), log };
    let mut properties = properties(target);
    register_wmma_features(supported_cmma_combinations_metal(&MetalArchitecture::Metal3), &mut properties);
    let (definition, arguments) = define(program, Arc::new(properties), TargetProperties::default());
    let kernel = translate(definition).map_err(|error| refuse(error.to_string()))?;
    let limits = [
        ("bytes of shared memory", kernel.shared_memory_size, target.shared_bytes),
        ("buffers", arguments.len(), BINDINGS),
        ("units", program.units(), target.max_units),
    ];
    match limits.into_iter().find(|(_, needed, limit)| needed > limit) {
        Some((what, needed, limit)) => Err(refuse(format!("it needs {needed} {what}, of {limit}"))),
        None => Ok(()),
    }
}
