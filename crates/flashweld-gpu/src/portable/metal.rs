//! Metal source, and a device that only translates kernels to it, and holds them to the limits of Apple's GPUs. It needs no Mac.

use std::sync::Arc;

use cubecl::{ir::TargetProperties, prelude::KernelDefinition};
use cubecl_cpp::{
    MslCompiler,
    shared::{CompilationOptions, MslComputeKernel},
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
        cooperative: Some(Cooperative { rows: 8, columns: 8, depth: 8, plane: 32, bf16: true }),
        buffer_bytes: u32::MAX as usize / ALIGNMENT * ALIGNMENT,
    };
    let (kind, max_buffer_bytes) = (DeviceKind::Metal, Some(target.buffer_bytes));
    let info = DeviceInfo { kind, name: "translator".into(), alignment: ALIGNMENT, max_buffer_bytes };
    Offline::open(info, target, move |program| check(program, target))
}

pub(super) fn translate(definition: KernelDefinition) -> Result<MslComputeKernel, CompilationError> {
    MslCompiler::default().compile(definition, &CompilationOptions::default())
}

fn check(program: &dyn Program, target: Target) -> Result<()> {
    let refuse = |log| Error::Compile { kernel: program.name().into(), log };
    let (definition, arguments) = define(program, properties(target), TargetProperties::default());
    let kernel = translate(definition).map_err(|error| refuse(error.to_string()))?;
    if let Ok(dir) = std::env::var("FW_DUMP") {
        std::fs::write(format!("{dir}/{}-{}.metal", program.name(), kernel.source.len()), &kernel.source).unwrap();
    }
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
