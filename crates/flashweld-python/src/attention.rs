//! Attention in floats and in integers, its gradients, and the merge.

use flashweld::{
    Attention, AttentionBackward, AttentionExtras, AttentionStrides, AttentionViews, BackwardViews, Buffer, Corner,
    Dtype, Element, GradientStrides, Keys, Mask, MaskKind, MergeAttention, QuantizedAttention, QuantizedBackward,
    Queries, Strides, View, Window, bf16, f16,
};
use pyo3::prelude::*;

use crate::{
    device::Device,
    error::{Result, invalid},
    plan::{Plan, input, optional_input, optional_output, output},
};

/// The queries, keys and values, and then the members of [`AttentionExtras`], with one place for a mask or a bias.
const INPUTS: usize = 11;

/// `flashweld._attention.Call`.
#[derive(FromPyObject)]
pub struct Call {
    dtype: String,
    batch: usize,
    queries: (bool, usize),
    keys: (String, usize, usize, usize),
    heads: [usize; 2],
    dims: [usize; 2],
    strides: [[usize; 3]; 5],
    mask: Option<(bool, [usize; 2], [usize; 4])>,
    alibi: bool,
    sinks: bool,
    log_sum_exp: bool,
    options: Options,
}

/// `flashweld._attention.Options`.
#[derive(FromPyObject)]
struct Options {
    scale: Option<f32>,
    before: Option<usize>,
    after: Option<usize>,
    top_left: bool,
    soft_cap: Option<f32>,
    dropout: Option<f32>,
    precision: Option<String>,
}

macro_rules! with_dtype {
    ($dtype:expr, $function:ident $arguments:tt) => {
        match $dtype {
            Dtype::F32 => $function::<f32> $arguments,
            Dtype::F16 => $function::<f16> $arguments,
            Dtype::BF16 => $function::<bf16> $arguments,
        }
    };
}

pub fn dtype(name: &str) -> Result<Dtype> {
    match name {
        "float32" => Ok(Dtype::F32),
        "float16" => Ok(Dtype::F16),
        "bfloat16" => Ok(Dtype::BF16),
        other => Err(invalid(format!("there are no kernels for {other}"))),
    }
}

fn strides([batch, token, head]: [usize; 3]) -> Strides {
    Strides { batch, token, head }
}

impl Call {
    fn descriptor(&self) -> Result<Attention> {
        let Options { scale, before, after, top_left, soft_cap, dropout, .. } = self.options;
        let [queries, keys, values, output, log_sum_exp] = self.strides.map(strides);
        let (ref storage, tokens, pages, table_width) = self.keys;
        let kind = |is_boolean| if is_boolean { MaskKind::Boolean } else { MaskKind::Bias };
        Ok(Attention {
            queries: if self.queries.0 { Queries::Packed(self.queries.1) } else { Queries::Each(self.queries.1) },
            keys: match storage.as_str() {
                "padded" => Keys::Padded(tokens),
                "packed" => Keys::Packed(tokens),
                "paged" => Keys::Paged { pages, page_tokens: tokens, table_width },
                _ => Keys::Each(tokens),
            },
            kv_heads: self.heads[1],
            v_dim: self.dims[1],
            strides: Some(AttentionStrides { queries, keys, values, output, log_sum_exp }),
            scale,
            window: Window { before, after },
            corner: if top_left { Corner::TopLeft } else { Corner::BottomRight },
            soft_cap,
            alibi: self.alibi,
            sinks: self.sinks,
            mask: self.mask.map(|(is_boolean, covers, strides)| Mask { kind: kind(is_boolean), covers, strides }),
            dropout,
            log_sum_exp: self.log_sum_exp,
            ..Attention::new(dtype(&self.dtype)?, self.batch, [0; 2], self.heads[0], self.dims[0])
        })
    }

    fn quantized(&self, attention: Attention) -> Result<Option<QuantizedAttention>> {
        match self.options.precision.as_deref() {
            None => Ok(None),
            Some("int8") => Ok(Some(QuantizedAttention::int8(attention))),
            Some("int4") => Ok(Some(QuantizedAttention::int4(attention))),
            Some(other) => Err(invalid(format!("`precision` must be \"int8\" or \"int4\", not {other:?}"))),
        }
    }
}

/// The views of the first [`INPUTS`] operands. `I` is a view of floats, or the operand of a quantized call.
fn inputs<'a, T: Element, I: From<View<'a, T>>>(
    attention: &Attention,
    operands: &'a [Buffer<u8>],
) -> ([I; 3], AttentionExtras<'a, T>) {
    let mask_if = |kind| attention.mask.is_some_and(|mask| mask.kind == kind).then(|| &operands[3]);
    let extras = AttentionExtras {
        mask: mask_if(MaskKind::Boolean).map(input),
        bias: mask_if(MaskKind::Bias).map(input),
        sinks: optional_input(&operands[4]),
        slopes: optional_input(&operands[5]),
        seed: optional_input(&operands[6]),
        query_offsets: optional_input(&operands[7]),
        key_offsets: optional_input(&operands[8]),
        key_lengths: optional_input(&operands[9]),
        page_table: optional_input(&operands[10]),
    };
    ([0, 1, 2].map(|index| input(&operands[index]).into()), extras)
}

fn forward_views<'a, T: Element, I: From<View<'a, T>>>(
    attention: &Attention,
    [operands @ .., result, log_sum_exp]: &'a mut [Buffer<u8>; INPUTS + 2],
) -> AttentionViews<'a, T, I> {
    let (inputs, extras) = inputs(attention, operands);
    AttentionViews { log_sum_exp: optional_output(log_sum_exp), extras, ..AttentionViews::new(inputs, output(result)) }
}

fn backward_views<'a, T: Element, I: From<View<'a, T>>>(
    attention: &Attention,
    operands: &'a mut [Buffer<u8>; INPUTS + 8],
) -> BackwardViews<'a, T, I> {
    let [upstream, result, log_sum_exp, operands @ .., queries, keys, values, bias, sinks] = operands;
    let ((inputs, extras), gradients) = (inputs(attention, operands), [queries, keys, values].map(output));
    let views = BackwardViews::new(inputs, (input(result), input(log_sum_exp)), input(upstream), gradients);
    BackwardViews { extras, bias_gradient: optional_output(bias), sink_gradient: optional_output(sinks), ..views }
}

/// Makes a [`Plan`] of a float or a quantized plan, which have the same methods but no trait.
macro_rules! erase {
    ($device:expr, $lengths:expr, $plan:expr, $views:ident($attention:expr)) => {{
        let (plan, attention) = ($plan, $attention);
        let cost = (plan.workspace_bytes(), plan.launches());
        Plan::new($device, $lengths, cost, move |stream, mut operands, workspace| {
            Ok(plan.run::<T>(stream, $views(&attention, &mut operands), workspace)?)
        })
    }};
}

#[pyfunction]
pub fn plan_attention(py: Python<'_>, device: Device, lengths: Vec<usize>, call: Call) -> Result<Plan> {
    fn plan<T: Element>(device: Device, lengths: Vec<usize>, call: &Call, attention: Attention) -> Result<Plan> {
        Ok(match call.quantized(attention)? {
            Some(quantized) => erase!(device, lengths, quantized.plan(device.get())?, forward_views(attention)),
            None => {
                erase!(device, lengths, flashweld::Plan::attention(device.get(), attention)?, forward_views(attention))
            }
        })
    }
    let attention = call.descriptor()?;
    py.detach(|| with_dtype!(attention.dtype, plan(device, lengths, &call, attention)))
}

/// `gradient_strides` are those of the queries', keys', values' and output's, and `wanted` says whether the bias and the
/// sinks get one.
#[pyfunction]
pub fn plan_attention_backward(
    py: Python<'_>,
    device: Device,
    lengths: Vec<usize>,
    call: Call,
    gradient_strides: [[usize; 3]; 4],
    wanted: [bool; 2],
) -> Result<Plan> {
    fn plan<T: Element>(device: Device, lengths: Vec<usize>, call: &Call, backward: AttentionBackward) -> Result<Plan> {
        Ok(match call.quantized(backward.forward)? {
            Some(QuantizedAttention { strategies, .. }) => {
                let plan = QuantizedBackward { backward, strategies }.plan(device.get())?;
                erase!(device, lengths, plan, backward_views(backward.forward))
            }
            None => {
                let plan = flashweld::Plan::attention_backward(device.get(), backward)?;
                erase!(device, lengths, plan, backward_views(backward.forward))
            }
        })
    }
    let ([queries, keys, values, output], [bias, sinks]) = (gradient_strides.map(strides), wanted);
    let strides = Some(GradientStrides { queries, keys, values, output });
    let backward = AttentionBackward { strides, bias, sinks, ..AttentionBackward::new(call.descriptor()?) };
    py.detach(|| with_dtype!(backward.forward.dtype, plan(device, lengths, &call, backward)))
}

#[pyfunction]
pub fn plan_merge(
    py: Python<'_>,
    device: Device,
    lengths: Vec<usize>,
    dtype: &str,
    rows: usize,
    dim: usize,
) -> Result<Plan> {
    fn plan<T: Element>(device: Device, lengths: Vec<usize>, merge: MergeAttention) -> Result<Plan> {
        let plan = merge.plan(device.get())?;
        Ok(Plan::new(
            device,
            lengths,
            (0, 1),
            move |stream, [first, first_sum, second, second_sum, mut all, mut sum], _| {
                let parts = [(input(&first), input(&first_sum)), (input(&second), input(&second_sum))];
                Ok(plan.run::<T>(stream, parts, output(&mut all), output(&mut sum))?)
            },
        ))
    }
    let merge = MergeAttention { dtype: self::dtype(dtype)?, rows, dim };
    py.detach(|| with_dtype!(merge.dtype, plan(device, lengths, merge)))
}
