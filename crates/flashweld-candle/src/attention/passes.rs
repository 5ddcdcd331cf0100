//! Runs a checked call, forward and backward.

use candle_core::{DType, Result, Shape, Tensor};
use flashweld::{
    AttentionBackward, AttentionExtras, AttentionViews, BackwardViews, Device, Dtype, Element, GradientStrides, Plan,
    bf16, f16,
};

use super::call::{Call, Checker, Extras, Learned, strides_of};
use crate::{
    memory::{Borrowed, Fresh},
    runtime::Runtime,
};

/// The output of the forward pass, its log-sum-exp, and the output's gradient.
type Results<'a> = [&'a Tensor; 3];

/// What both passes read.
struct Operands<'a> {
    inputs: [Borrowed<'a>; 3],
    extras: Extras<Option<Borrowed<'a>>>,
}

impl<'a> Operands<'a> {
    fn new(device: &Device, Call { inputs, extras, .. }: &'a Call) -> Result<Self> {
        let borrow =
            |tensor: &'a Option<Tensor>| tensor.as_ref().map(|tensor| Borrowed::new(device, tensor)).transpose();
        Ok(Self {
            inputs: borrow_three(device, inputs.each_ref())?,
            extras: Extras {
                query_offsets: borrow(&extras.query_offsets)?,
                key_offsets: borrow(&extras.key_offsets)?,
                key_lengths: borrow(&extras.key_lengths)?,
                page_table: borrow(&extras.page_table)?,
                mask: borrow(&extras.mask)?,
                bias: borrow(&extras.bias)?,
                slopes: borrow(&extras.slopes)?,
                sinks: borrow(&extras.sinks)?,
                seed: borrow(&extras.seed)?,
            },
        })
    }

    fn extras<T: Element>(&self) -> AttentionExtras<'_, T> {
        let extras = &self.extras;
        AttentionExtras {
            query_offsets: extras.query_offsets.as_ref().map(Borrowed::view),
            key_offsets: extras.key_offsets.as_ref().map(Borrowed::view),
            key_lengths: extras.key_lengths.as_ref().map(Borrowed::view),
            page_table: extras.page_table.as_ref().map(Borrowed::view),
            mask: extras.mask.as_ref().map(Borrowed::view),
            bias: extras.bias.as_ref().map(Borrowed::view),
            slopes: extras.slopes.as_ref().map(Borrowed::view),
            sinks: extras.sinks.as_ref().map(Borrowed::view),
            seed: extras.seed.as_ref().map(Borrowed::view),
        }
    }
}

fn borrow_three<'a>(device: &Device, [first, second, third]: [&'a Tensor; 3]) -> Result<[Borrowed<'a>; 3]> {
    Ok([Borrowed::new(device, first)?, Borrowed::new(device, second)?, Borrowed::new(device, third)?])
}

impl Call {
    /// The output, and the log-sum-exp if a backward pass can follow.
    pub fn forward(&self) -> Result<(Fresh, Option<Tensor>)> {
        let run = match self.descriptor.dtype {
            Dtype::F32 => Self::forward_in::<f32>,
            Dtype::F16 => Self::forward_in::<f16>,
            Dtype::BF16 => Self::forward_in::<bf16>,
        };
        Runtime::with(self.inputs[0].device(), |runtime, device| run(self, runtime, device))
    }

    /// The gradients of the queries, keys and values, and that of one more input if it is asked for.
    pub fn backward(&self, results: Results<'_>, learned: Option<Learned>) -> Result<([Tensor; 3], Option<Tensor>)> {
        let run = match self.descriptor.dtype {
            Dtype::F32 => Self::backward_in::<f32>,
            Dtype::F16 => Self::backward_in::<f16>,
            Dtype::BF16 => Self::backward_in::<bf16>,
        };
        let [output, log_sum_exp, gradient] = results;
        let gradient = Checker(output).rows("the gradient", gradient)?;
        Runtime::with(output.device(), |runtime, device| {
            run(self, runtime, device, [output, log_sum_exp, &gradient], learned)
        })
    }

    pub fn learned_gradient(&self, results: Results<'_>, learned: Learned) -> Result<Tensor> {
        Ok(self.backward(results, Some(learned))?.1.expect("the gradient was asked for"))
    }

    fn fresh(&self, device: &Device, dtype: DType, shape: impl Into<Shape>) -> Result<Fresh> {
        Fresh::new(self.inputs[0].device(), device, dtype, shape.into(), self.is_packed())
    }

    fn forward_in<T: Element>(&self, runtime: &mut Runtime, device: &Device) -> Result<(Fresh, Option<Tensor>)> {
        let plan = runtime.forward.get(self.descriptor, |descriptor| Plan::attention(device, descriptor))?;
        let mut output = self.fresh(device, self.inputs[0].dtype(), self.output_shape())?;
        let rows = self.descriptor.total_queries() * self.descriptor.heads;
        let mut log_sum_exp = self.descriptor.log_sum_exp.then(|| self.fresh(device, DType::F32, rows)).transpose()?;
        let operands = Operands::new(device, self)?;
        let views = AttentionViews {
            log_sum_exp: log_sum_exp.as_mut().map(Fresh::view_mut),
            extras: operands.extras::<T>(),
            ..AttentionViews::new(operands.inputs.each_ref().map(Borrowed::view), output.view_mut())
        };
        runtime.run(self.inputs[0].device(), plan.workspace_bytes(), |stream, workspace| {
            plan.run(stream, views, workspace)
        })?;
        Ok((output, log_sum_exp.map(Fresh::into_tensor).transpose()?))
    }

    fn backward_in<T: Element>(
        &self,
        runtime: &mut Runtime,
        device: &Device,
        results: Results<'_>,
        learned: Option<Learned>,
    ) -> Result<([Tensor; 3], Option<Tensor>)> {
        let contiguous = AttentionBackward::new(self.descriptor);
        let [queries, keys, values, _] = contiguous.gradient_strides();
        let descriptor = AttentionBackward {
            strides: Some(GradientStrides { queries, keys, values, output: strides_of(results[2]) }),
            bias: learned == Some(Learned::Bias),
            sinks: learned == Some(Learned::Sinks),
            ..contiguous
        };
        let plan = runtime.backward.get(descriptor, |descriptor| Plan::attention_backward(device, descriptor))?;
        let like = |tensor: &Tensor| self.fresh(device, tensor.dtype(), tensor.shape());
        let mut gradients = [like(&self.inputs[0])?, like(&self.inputs[1])?, like(&self.inputs[2])?];
        let mut bias = self.extras.bias.as_ref().filter(|_| descriptor.bias).map(like).transpose()?;
        let mut sinks = self.extras.sinks.as_ref().filter(|_| descriptor.sinks).map(like).transpose()?;
        let (operands, [output, log_sum_exp, gradient]) =
            (Operands::new(device, self)?, borrow_three(device, results)?);
        let views = BackwardViews {
            inputs: operands.inputs.each_ref().map(Borrowed::view),
            extras: operands.extras::<T>(),
            output: output.view(),
            log_sum_exp: log_sum_exp.view(),
            output_gradient: gradient.view(),
            gradients: gradients.each_mut().map(Fresh::view_mut),
            bias_gradient: bias.as_mut().map(Fresh::view_mut),
            sink_gradient: sinks.as_mut().map(Fresh::view_mut),
        };
        runtime.run(self.inputs[0].device(), plan.workspace_bytes(), |stream, workspace| {
            plan.run(stream, views, workspace)
        })?;
        let [queries, keys, values] = gradients.map(Fresh::into_tensor);
        Ok(([queries?, keys?, values?], bias.or(sinks).map(Fresh::into_tensor).transpose()?))
    }
}
