//! A program as a pipeline, and how it takes its buffers.

use std::{borrow::Cow, sync::Arc};

use cubecl::{future::block_on, ir::TargetProperties, wgpu::wgpu};
use cubecl_runtime::compiler::Compiler;
use cubecl_spirv::SpirvCompiler;
use flashweld_core::{Error, Result};

use super::{adapter::Adapter, metal};
use crate::kernels::{
    Program,
    operands::{Argument, define},
};

/// How a shader gets its buffers, of which the last holds the settings and the lengths.
#[derive(Clone)]
pub(super) enum Passing {
    /// Vulkan's, as addresses in push constants.
    Immediate,
    /// The same in a uniform buffer, for more addresses than those hold.
    Uniform(wgpu::BindGroupLayout),
    /// Metal's, as a binding each.
    Bound(wgpu::BindGroupLayout),
}

#[derive(Clone)]
pub(super) struct Shader {
    pub pipeline: wgpu::ComputePipeline,
    pub passing: Passing,
    pub arguments: Arc<[Argument]>,
}

impl Shader {
    pub fn compile(program: &dyn Program, adapter: &Adapter) -> Result<Self> {
        let refuse = |log| Error::Compile { kernel: program.name().into(), log };
        let (device, properties) = (&adapter.stream.device, adapter.heap.client.properties_shared());
        let most_bytes = properties.hardware.max_shared_memory_size;
        let (definition, arguments) = define(program, properties, TargetProperties::default());
        let entry = wgpu::PassthroughShaderEntryPoint {
            name: program.name().into(),
            workgroup_size: (program.units() as u32, 1, 1),
        };
        let mut source =
            wgpu::ShaderModuleDescriptorPassthrough { entry_points: Cow::Owned(vec![entry]), ..Default::default() };
        let layout_of = |count: usize, ty| {
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            let entry = |binding| wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty,
                count: None,
            };
            let entries: Vec<_> = (0..count as u32).map(entry).collect();
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
        };

        let scopes =
            [wgpu::ErrorFilter::Validation, wgpu::ErrorFilter::Internal].map(|filter| device.push_error_scope(filter));
        let translated = match &adapter.spirv {
            Some(options) => SpirvCompiler.compile(definition, options).map(|kernel| {
                source.spirv = Some(kernel.assembled_module.into());
                let passing = kernel.immediate_size.map_or_else(
                    || Passing::Uniform(layout_of(1, wgpu::BufferBindingType::Uniform)),
                    |_| Passing::Immediate,
                );
                (passing, kernel.immediate_size.unwrap_or(0), kernel.shared_size)
            }),
            None => metal::translate(definition).map(|kernel| {
                source.msl = Some(kernel.source.into());
                // Operands share buffers, and wgpu lets a launch use one in only one way.
                let layout = layout_of(arguments.len() + 1, wgpu::BufferBindingType::Storage { read_only: false });
                (Passing::Bound(layout), 0, kernel.shared_memory_size)
            }),
        };
        let built =
            translated.map_err(|error| error.to_string()).and_then(|(passing, immediate_bytes, shared_bytes)| {
                if shared_bytes > most_bytes {
                    return Err(format!("it needs {shared_bytes} bytes of shared memory, of {most_bytes}"));
                }
                // SAFETY: the module is CubeCL's, and the layout is that of the arguments which it was made for.
                let module = unsafe { device.create_shader_module_passthrough(source) };
                Ok((pipeline(device, &module, program.name(), &passing, immediate_bytes), passing))
            });
        let refusals: Vec<_> = scopes.into_iter().rev().filter_map(|scope| block_on(scope.pop())).collect();
        adapter.stream.check()?;
        let (pipeline, passing) = refusals.last().map_or(built, |error| Err(error.to_string())).map_err(refuse)?;
        Ok(Self { pipeline, passing, arguments: arguments.into() })
    }
}

fn pipeline(
    device: &wgpu::Device,
    module: &wgpu::ShaderModule,
    name: &str,
    passing: &Passing,
    immediate_bytes: usize,
) -> wgpu::ComputePipeline {
    let groups = match passing {
        Passing::Immediate => Vec::new(),
        Passing::Uniform(layout) | Passing::Bound(layout) => vec![Some(layout)],
    };
    let layout = wgpu::PipelineLayoutDescriptor {
        label: None,
        bind_group_layouts: &groups,
        immediate_size: immediate_bytes as u32,
    };
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some(name),
        layout: Some(&device.create_pipeline_layout(&layout)),
        module,
        entry_point: Some(name),
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    })
}
