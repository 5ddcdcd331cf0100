//! A program as CUDA source.

use std::sync::Arc;

use cubecl::ir::{
    DeviceIdentity, DeviceProperties, HardwareProperties, MemoryDeviceProperties, TargetProperties, VectorSize,
};
use cubecl_cpp::{
    shared::{CompilationOptions, CppCompiler, CppSupportedFeatures},
    target::Cuda,
};
use cubecl_runtime::compiler::Compiler;
use flashweld_core::{Error, Result};

use crate::{
    Target,
    kernels::{
        Program,
        operands::{Argument, define},
        ptx::TENSOR_MAP_BYTES,
    },
};

pub(super) struct Source {
    pub text: String,
    pub arguments: Vec<Argument>,
    pub shared_bytes: usize,
}

pub(super) fn generate(program: &dyn Program, target: Target) -> Result<Source> {
    let refuse = |log| Error::Compile { kernel: program.name().into(), log };
    let (definition, arguments) = define(program, properties(target), TargetProperties::default());
    let supports_features =
        CppSupportedFeatures { grid_constants: true, fast_math: true, dp4a: true, ..Default::default() };
    let kernel = CppCompiler::<Cuda>::default()
        .compile(definition, &CompilationOptions { supports_features, ..Default::default() })
        .map_err(|error| refuse(error.to_string()))?;
    if kernel.shared_memory_size > target.shared_bytes {
        return Err(refuse(format!(
            "it needs {} bytes of shared memory, of {}",
            kernel.shared_memory_size, target.shared_bytes
        )));
    }
    let text = amend(&kernel.source, program);
    Ok(Source { text, arguments, shared_bytes: kernel.shared_memory_size.max(program.reserved_bytes()) })
}

/// Every edit that is made to what CubeCL wrote.
fn amend(source: &str, program: &dyn Program) -> String {
    let (name, units, resident_cubes) = (program.name(), program.units(), program.resident_cubes());
    let source = match program.tensor_maps() * TENSOR_MAP_BYTES {
        0 => source.to_owned(),
        // CubeCL's own tensor maps come with its barriers' headers, and with metadata in a further buffer.
        bytes => format!("struct alignas(64) TensorMaps {{ char bytes[{bytes}]; }};\n{source}")
            .replace(&format!(" {name}("), &format!(" {name}(const __grid_constant__ TensorMaps maps, ")),
    };
    source
        // With it, ptxas moves loads above the wait for the previous kernel, which is a race.
        .replace("__restrict__", "")
        // Our shuffles are made by whole warps, and asking which lanes are active costs a vote for each.
        .replace("__activemask()", "0xffffffffu")
        .replace(
            &format!("__launch_bounds__({units})"),
            &format!("__launch_bounds__({}, {resident_cubes})", program.budgeted_units()),
        )
}

/// What CubeCL's front end asks of a device.
fn properties(target: Target) -> Arc<DeviceProperties> {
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
    let identity = DeviceIdentity { name: "cuda".into(), fingerprint: "cuda".into(), physical: None };
    let memory = MemoryDeviceProperties::new(u64::MAX, super::ALIGNMENT as u64);
    let timing = cubecl::profile::TimingMethod::Device;
    let mut properties = DeviceProperties::new(Default::default(), memory, hardware, timing, identity);
    cubecl_cpp::register_supported_types(&mut properties);
    Arc::new(properties)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cuda::target_of, kernels::activations::RmsNorm};

    /// A new CubeCL that spells these differently would silently bring the race back.
    #[test]
    fn every_edit_finds_its_place() {
        let target = target_of(90, 132, 1 << 16);
        let program = RmsNorm { width: 100, target };
        let text = generate(&program, target).unwrap().text;
        assert!(!text.contains("restrict") && !text.contains("__ldg") && !text.contains("activemask"), "{text}");
        assert!(text.contains("__shfl_xor_sync(0xffffffffu"), "{text}");
        assert!(text.contains("__launch_bounds__(1024, 1)"), "{text}");
    }
}
