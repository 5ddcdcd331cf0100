//! A program in the form that CubeCL's runtime compiles and launches.

use std::sync::Arc;

use cubecl::{
    ir::{DeviceProperties, ElemType, TargetProperties, UIntKind},
    prelude::*,
    server::Handle,
};
use cubecl_runtime::{
    id::KernelId,
    kernel::{CubeKernel, KernelMetadata},
};
use flashweld_core::{Error, Result};

use super::adapter::Adapter;
use crate::{
    kernels::{
        Program,
        collective::GRID_WIDTH,
        operands::{Argument, SETTINGS, define, launch_settings},
    },
    schedule::Launch,
};

#[derive(Clone)]
pub(super) struct Shader {
    program: Arc<dyn Program>,
    key: Arc<str>,
    pub arguments: Arc<[Argument]>,
    properties: (Arc<DeviceProperties>, Arc<TargetProperties>),
}

impl Shader {
    pub fn compile(program: &Arc<dyn Program>, adapter: &Adapter) -> Result<Self> {
        let properties = {
            let client = adapter.lock();
            (client.properties_shared(), client.target_properties_shared())
        };
        let (_, arguments) = define(&**program, properties.0.clone(), (*properties.1).clone());
        let shader = Self { program: program.clone(), key: format!("{program:?}").into(), arguments: arguments.into(), properties };
        // CubeCL compiles at the first launch. With no cubes in its settings, a kernel ends at once.
        let client = adapter.lock();
        let unused: Vec<_> = shader.arguments.iter().map(|_| client.empty(256)).collect();
        shader.launch_with(&client, &[0; SETTINGS], 1, unused.iter().cloned());
        client.check(&unused).map_err(|error| Error::Compile { kernel: program.name().into(), log: error.to_string() })?;
        Ok(shader)
    }

    /// `buffers` are in the order of the arguments.
    pub fn launch(&self, client: &Client, launch: &Launch, buffers: impl IntoIterator<Item = Handle>) {
        self.launch_with(client, &launch.settings, launch.cubes(), buffers);
    }

    fn launch_with(&self, client: &Client, settings: &[u32; SETTINGS], cubes: u32, buffers: impl IntoIterator<Item = Handle>) {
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
