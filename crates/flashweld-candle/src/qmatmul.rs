//! Quantized matmul from candle's quantized tensors.

use std::{fmt, sync::Arc};

use candle_core::{
    DType, Device, Module, Result, Tensor, bail,
    quantized::{GgmlDType, QTensor},
};
use flashweld::{Embed, Matmul, Matrix, MatrixShape, WeightType, Weights};

use crate::{
    memory::{Borrowed, Fresh, readable},
    node,
    runtime::{OrCandle, Runtime, device_at},
};

/// Multiplies activations by the transpose of a quantized matrix, as `candle_core::quantized::QMatMul` does. It holds
/// the weights repacked, at about their size, so the [`QTensor`] can be dropped. Clones share them.
///
/// The activations get a gradient, for which the matrix is dequantized during the backward pass.
#[derive(Clone)]
pub struct QMatMul {
    weights: Arc<Weights>,
    device: Device,
}

impl QMatMul {
    /// Repacks a matrix of `[outputs, inputs]`, on the device that it is on.
    pub fn new(matrix: &QTensor) -> Result<Self> {
        let &[rows, columns] = matrix.shape().dims() else {
            bail!("QMatMul: the weights are {:?}, but must be [outputs, inputs]", matrix.shape());
        };
        let (shape, device) = (MatrixShape::new(weight_type(matrix.dtype())?, rows, columns), matrix.device());
        let ours = device_at(device.location())?;
        let weights = Weights::new(&ours, Matrix::new(shape, &matrix.data()?).or_candle()?).or_candle()?;
        Ok(Self { weights: Arc::new(weights), device })
    }

    /// [`QMatMul::new`], under candle's name.
    pub fn from_qtensor(matrix: QTensor) -> Result<Self> {
        Self::new(&matrix)
    }

    /// [`QMatMul::new`], under candle's name.
    pub fn from_arc(matrix: Arc<QTensor>) -> Result<Self> {
        Self::new(&matrix)
    }

    /// The row of each id, in f32. An id past the last row gets NaN.
    pub fn embedding(&self, ids: &Tensor) -> Result<Tensor> {
        let (weights, tokens) = (self.weights.shape(), ids.elem_count());
        let shape = [ids.dims(), &[weights.columns]].concat();
        if tokens == 0 {
            return Tensor::zeros(shape, DType::F32, &self.device);
        }
        let ids = ids.to_device(&self.device)?.to_dtype(DType::U32)?;
        let ids = readable(&ids, ids.is_contiguous())?;
        Runtime::with(&self.device, |runtime, device| {
            let plan = runtime.embed.get(Embed { weights, tokens }, |descriptor| descriptor.plan(device))?;
            let mut rows = Fresh::new(&self.device, device, DType::F32, shape.into(), false)?;
            let ids = Borrowed::new(device, &ids)?;
            plan.run(&runtime.stream, &self.weights, ids.view(), rows.view_mut()).or_candle()?;
            rows.into_tensor()
        })
    }

    /// The matrix, in f32.
    pub fn dequantize(&self) -> Result<Tensor> {
        self.embedding(&Tensor::arange(0, self.weights.shape().rows as u32, &self.device)?)
    }

    /// The matrix, in f16.
    pub fn dequantize_f16(&self) -> Result<Tensor> {
        self.dequantize()?.to_dtype(DType::F16)
    }
}

impl Module for QMatMul {
    /// From `[.., inputs]` to `[.., outputs]`. Contiguous f32 is read where it lies, and other floats are converted.
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let weights = self.weights.shape();
        let Some((_, leading)) = input.dims().split_last().filter(|(last, _)| **last == weights.columns) else {
            bail!("QMatMul: the input is {:?}, but its last axis must be {}", input.dims(), weights.columns);
        };
        if !input.dtype().is_float() {
            bail!("QMatMul: the input must be floats, not {:?}", input.dtype());
        }
        if input.device().location() != self.device.location() {
            bail!("QMatMul: the weights are on {:?}, and the input on {:?}", self.device, input.device());
        }
        let (tokens, shape) = (leading.iter().product(), [leading, &[weights.rows]].concat());
        if tokens == 0 {
            return Tensor::zeros(shape, input.dtype(), input.device());
        }
        let floats = input.to_dtype(DType::F32)?;
        let floats = readable(&floats, floats.is_contiguous())?;
        let output = Runtime::with(input.device(), |runtime, device| {
            let plan = runtime.matmul.get(Matmul::new(weights, tokens), |descriptor| descriptor.plan(device))?;
            let mut output = Fresh::new(input.device(), device, DType::F32, shape.into(), false)?;
            let floats = Borrowed::new(device, &floats)?;
            runtime.run(input.device(), plan.workspace_bytes(), |stream, workspace| {
                plan.run(stream, &self.weights, floats.view::<f32>().into(), output.view_mut(), workspace)
            })?;
            Ok(output)
        })?;
        let output = if floats.track_op() {
            let (matrix, shape) = (Self { device: input.device().clone(), ..self.clone() }, input.shape().clone());
            node::of_one(&floats, output, move |gradient| {
                gradient.reshape((tokens, weights.rows))?.contiguous()?.matmul(&matrix.dequantize()?)?.reshape(&shape)
            })
        } else {
            output.into_tensor()
        };
        output?.to_dtype(input.dtype())
    }
}

impl fmt::Debug for QMatMul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QMatMul({} on {:?})", self.weights.shape(), self.device)
    }
}

fn weight_type(dtype: GgmlDType) -> Result<WeightType> {
    Ok(match dtype {
        GgmlDType::F32 => WeightType::F32,
        GgmlDType::F16 => WeightType::F16,
        GgmlDType::BF16 => WeightType::BF16,
        GgmlDType::Q4_0 => WeightType::Q4_0,
        GgmlDType::Q4_1 => WeightType::Q4_1,
        GgmlDType::Q5_0 => WeightType::Q5_0,
        GgmlDType::Q5_1 => WeightType::Q5_1,
        GgmlDType::Q8_0 => WeightType::Q8_0,
        GgmlDType::Q2K => WeightType::Q2_K,
        GgmlDType::Q3K => WeightType::Q3_K,
        GgmlDType::Q4K => WeightType::Q4_K,
        GgmlDType::Q5K => WeightType::Q5_K,
        GgmlDType::Q6K => WeightType::Q6_K,
        other => bail!("QMatMul: {other:?} is a type for activations, and not for weights"),
    })
}
