use flashweld_core::{op::Op, operand::Role};

use super::{QuantizedTensor, tensor::PartViews};
use crate::{
    Device, Dtype, Element, Plan, QuantizedShape, Result, Stream, Strides, View, ViewMut, Workspace, ops::require_dtype,
};

/// Quantizes queries, keys or values as a [`crate::Strategy`] says.
///
/// ```
/// use flashweld::{
///     Buffer, DequantizeTensor, Device, Dtype, Extent, QuantizeTensor, QuantizedShape, QuantizedTensor, Strategy,
///     Workspace,
/// };
///
/// let device = Device::cpu(None)?;
/// let stream = device.stream()?;
/// let values: Vec<f32> = (0..64).map(|index| (index as f32).sin()).collect();
/// let mut floats = Buffer::from_slice(&device, &values)?;
///
/// let shape = QuantizedShape { extent: Extent { batch: 1, tokens: 4, heads: 1, dim: 16 }, strategy: Strategy::INT8 };
/// let there = QuantizeTensor::new(shape, Dtype::F32).plan(&device)?;
/// let back = DequantizeTensor::new(shape, Dtype::F32).plan(&device)?;
/// let mut workspace = Workspace::new(&device, there.workspace_bytes().max(back.workspace_bytes()))?;
/// let mut tensor = QuantizedTensor::zeros(&device, shape)?;
/// there.run(&stream, floats.view(), &mut tensor, &mut workspace)?;
/// back.run(&stream, &tensor, floats.view_mut(), &mut workspace)?;
/// assert!(stream.to_vec(floats.view())?.iter().zip(values).all(|(after, before)| (after - before).abs() < 0.02));
/// # Ok::<(), flashweld::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QuantizeTensor {
    /// The sizes and the strategy.
    pub shape: QuantizedShape,
    /// The type of the floats.
    pub dtype: Dtype,
    /// Their layout. `None` is contiguous and [token-major](crate::Extent::token_major).
    pub strides: Option<Strides>,
}

/// Writes the floats that a [`QuantizedTensor`] stands for, with any rotation undone.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// // One row of codes that were made elsewhere, with its scale.
/// let extent = Extent { batch: 1, tokens: 1, heads: 1, dim: 16 };
/// let shape = QuantizedShape { extent, strategy: Strategy { centring: None, ..Strategy::INT8 } };
/// let (codes, scales) = (Buffer::from_slice(&device, &[6; 16])?, Buffer::from_slice(&device, &[0.5])?);
/// let tensor = QuantizedTensor::from_parts(shape, QuantizedParts { codes, scales, zero_points: None, means: None })?;
/// let mut output = Buffer::<f32>::zeros(&device, 16)?;
///
/// let plan = DequantizeTensor::new(shape, Dtype::F32).plan(&device)?;
/// plan.run(&stream, &tensor, output.view_mut(), &mut Workspace::new(&device, plan.workspace_bytes())?)?;
/// assert_eq!(stream.to_vec(output.view())?, [3.0; 16]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DequantizeTensor {
    /// The sizes and the strategy.
    pub shape: QuantizedShape,
    /// The type of the floats.
    pub dtype: Dtype,
    /// Their layout. `None` is contiguous and [token-major](crate::Extent::token_major).
    pub strides: Option<Strides>,
}

impl QuantizeTensor {
    /// From contiguous floats.
    pub const fn new(shape: QuantizedShape, dtype: Dtype) -> Self {
        Self { shape, dtype, strides: None }
    }

    /// Validates the descriptor and compiles its kernels.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        Plan::new(device, self, &op(self.shape, self.dtype, self.strides, false))
    }
}

impl DequantizeTensor {
    /// To contiguous floats.
    pub const fn new(shape: QuantizedShape, dtype: Dtype) -> Self {
        Self { shape, dtype, strides: None }
    }

    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        Plan::new(device, self, &op(self.shape, self.dtype, self.strides, true))
    }
}

fn op(shape: QuantizedShape, dtype: Dtype, strides: Option<Strides>, inverse: bool) -> Op {
    Op::QuantizeTensor { shape, dtype, strides: strides.unwrap_or(shape.extent.token_major()), inverse }
}

impl Plan<QuantizeTensor> {
    /// Quantizes `input` into `output`.
    pub fn run<T: Element>(
        &self,
        stream: &Stream,
        input: View<'_, T>,
        output: &mut QuantizedTensor,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let QuantizeTensor { shape, dtype, .. } = *self.descriptor();
        let parts = output.views_as(shape, "quantize tensor", "output")?;
        self.convert(stream, (Role::Input, dtype), input, parts, workspace)
    }
}

impl Plan<DequantizeTensor> {
    /// Dequantizes `input` into `output`.
    pub fn run<T: Element>(
        &self,
        stream: &Stream,
        input: &QuantizedTensor,
        output: ViewMut<'_, T>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let DequantizeTensor { shape, dtype, .. } = *self.descriptor();
        let parts = input.views_as(shape, "dequantize tensor", "input")?;
        self.convert(stream, (Role::Output, dtype), output.as_view(), parts, workspace)
    }
}

impl<D> Plan<D> {
    /// Runs either direction. The side that is written must overlap nothing else.
    pub(super) fn convert<T: Element>(
        &self,
        stream: &Stream,
        (role, dtype): (Role, Dtype),
        floats: View<'_, T>,
        parts: PartViews<'_>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let mut binder = self.bind();
        require_dtype::<T>(&binder, dtype)?;
        parts.bind(&mut binder, 0)?;
        binder.add(role, floats)?.run_with(stream, workspace)
    }
}
