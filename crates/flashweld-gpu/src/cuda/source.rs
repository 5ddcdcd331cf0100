//! A program as CUDA source.

use cubecl::ir::TargetProperties;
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
        ptx::{PAIR, TENSOR_MAP_BYTES},
    },
    offline::properties,
};

pub(super) struct Source {
    pub text: String,
    pub arguments: Vec<Argument>,
    pub shared_bytes: usize,
}

/// A program's buffers, which are known long before its source is.
pub(super) fn arguments(program: &dyn Program, target: Target) -> Vec<Argument> {
    define(program, properties(target).into(), TargetProperties::default()).1
}

pub(super) fn generate(program: &dyn Program, target: Target) -> Result<Source> {
    let refuse = |log| Error::Compile { kernel: program.name().into(), log };
    let (definition, arguments) = define(program, properties(target).into(), TargetProperties::default());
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
    let cluster = if program.is_paired() { format!(" __cluster_dims__({PAIR}, 1, 1)") } else { String::new() };
    source
        // With it, ptxas moves loads above the wait for the previous kernel, which is a race.
        .replace("__restrict__", "")
        // Our shuffles are made by whole warps, and asking which lanes are active costs a vote for each.
        .replace("__activemask()", "0xffffffffu")
        .replace(
            &format!("__launch_bounds__({units})"),
            &format!("__launch_bounds__({}, {resident_cubes}){cluster}", program.budgeted_units()),
        )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cuda::target_of, kernels::activations::RmsNorm};

    /// A new CubeCL that spells these differently would silently bring the race back.
    #[test]
    fn every_edit_finds_its_place() {
        let target = target_of(90, 132, 1 << 16);
        let program = RmsNorm { width: 100, residual: false, target };
        let text = generate(&program, target).unwrap().text;
        assert!(!text.contains("restrict") && !text.contains("__ldg") && !text.contains("activemask"), "{text}");
        assert!(text.contains("__shfl_xor_sync(0xffffffffu"), "{text}");
        assert!(text.contains("__launch_bounds__(1024, 1)"), "{text}");
    }
}
