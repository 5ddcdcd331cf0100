//! Kernel arguments by name. A kernel calls [`operand()`] where it needs a buffer, and its signature is the list of
//! those that it asked for, so a shared function can use operands that its callers never mention.

use std::sync::Arc;

use cubecl::{
    ir::{
        AddressType, ContextExt, DeviceProperties, ElemType, TargetProperties, UIntKind,
        dialect::general::ReadScalarOp,
        metadata::{INFO_ALIGN, Info, Metadata, SizedInfoField},
        pliron::{r#type::TypeHandle, value::Value},
    },
    prelude::*,
};
use cubecl_core::{
    KernelExpansion, KernelIntegrator,
    frontend::{buffer_len::expand_buffer_length_native, slice::from_raw_parts},
};
use flashweld_core::operand::Role;

use super::Program;

/// The values that change without a new compile.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Setting {
    Cubes,
    Tokens,
    /// f32: RMSNorm's epsilon, attention's scale, or the temperature.
    Real,
    TopK,
    /// f32.
    TopP,
    /// f32: the logarithm of min-p.
    LogMinP,
    NoiseKey,
    /// The tokens that share a row of the page table.
    SequenceTokens,
    /// One that a family of kernels numbers for itself.
    Own(usize),
}

impl Setting {
    /// Its place among a launch's words.
    pub const fn index(self) -> usize {
        match self {
            Self::Cubes => 0,
            Self::Tokens => 1,
            Self::Real => 2,
            Self::TopK | Self::SequenceTokens => 3,
            Self::TopP => 4,
            Self::LogMinP => 5,
            Self::NoiseKey => 6,
            Self::Own(index) => 7 + index,
        }
    }
}

/// The words that a launch passes for its settings.
pub const SETTINGS: usize = 62;

/// One buffer argument of a kernel.
#[derive(Debug, Clone, Copy)]
pub struct Argument {
    pub role: Role,
    pub element_bytes: usize,
}

#[derive(Default)]
struct Declared(Vec<(Argument, TypeHandle, Value)>);

/// The buffer that plays `role`. Each type that a kernel sees it as is an argument of its own, so one that is
/// written has only one.
#[cube]
#[allow(unused_variables)]
pub fn operand<T: CubePrimitive>(#[comptime] role: Role) -> Box<[T]> {
    intrinsic!(|scope| {
        let element = T::__expand_as_type(scope);
        let declared = &scope.ctx().aux_ty::<Declared>().0;
        let buffer = match declared.iter().find(|(argument, known, _)| argument.role == role && *known == element) {
            Some(&(.., buffer)) => buffer,
            None => {
                let buffer = scope.global(declared.len(), None, element);
                let argument = Argument { role, element_bytes: T::__expand_size(scope) };
                scope.ctx_mut().aux_ty_mut::<Declared>().0.push((argument, element, buffer));
                buffer
            }
        };
        let length = expand_buffer_length_native(scope, buffer);
        from_raw_parts::<T>(scope, buffer, 0usize.into_expand(scope), length.into()).expand.into()
    })
}

/// One element of an operand.
#[cube]
pub fn read<T: CubePrimitive>(#[comptime] role: Role, index: usize) -> T {
    let buffer = operand::<T>(role);
    buffer[index]
}

/// The bits of a setting.
#[cube]
#[allow(unused_variables)]
pub fn setting(#[comptime] which: Setting) -> u32 {
    intrinsic!(|scope| {
        let word = u32::__expand_as_type(scope);
        let read = ReadScalarOp::new(scope.ctx_mut(), word, which.index());
        scope.register_with_result(&read).into()
    })
}

#[cube]
pub fn real_setting(#[comptime] which: Setting) -> f32 {
    f32::reinterpret(setting(which))
}

#[cube]
pub fn token_count() -> usize {
    setting(Setting::Tokens) as usize
}

/// Builds a program's IR. A launch passes these buffers, then the settings, then each buffer's length.
pub fn define(
    program: &dyn Program,
    device: Arc<DeviceProperties>,
    target: TargetProperties,
) -> (KernelDefinition, Vec<Argument>) {
    let settings = launch_settings(program);
    let mut builder = KernelBuilder::new(settings.clone());
    builder.runtime_properties(target);
    builder.device_properties(device);
    let scope = builder.scope;
    scope.ctx_mut().set_aux_ty(Declared::default());
    program.expand(&scope);
    let arguments: Vec<_> = scope.ctx().aux_ty::<Declared>().0.iter().map(|(argument, ..)| *argument).collect();

    let words = |count, offset| SizedInfoField { ty: ElemType::UInt(UIntKind::U32), count, offset };
    let metadata = Metadata::new(arguments.len(), 0);
    let lengths_offset = SETTINGS * size_of::<u32>();
    let info = Info {
        scalars: vec![words(SETTINGS, 0)],
        sized_meta: Some(words(metadata.static_len(), lengths_offset)),
        has_dynamic_meta: false,
        dynamic_meta_offset: lengths_offset + (metadata.static_len() * size_of::<u32>()).next_multiple_of(INFO_ALIGN),
        metadata,
    };
    (KernelIntegrator::new(KernelExpansion { scope, info }).integrate(settings), arguments)
}

/// Indices are 32 bits and unchecked: operand lengths are validated, and kernels check what they read from memory.
fn launch_settings(program: &dyn Program) -> KernelSettings {
    KernelSettings::new(*CubeDim::new_1d(program.units() as u32), ExecutionMode::Unchecked, AddressType::U32)
        .kernel_name(program.name())
}
