//! Packs weights into Python's arrays, and plans the ops that read them.

use std::{borrow::Cow, ptr, slice};

use flashweld::{
    Activation, Buffer, Dtype, Embed, GateUp, Heads, Input, InputForm, KvOutput, Matmul, Matrix, MatrixShape, Qkv,
    QkvEpilogue, QkvViews, QkvWeights, Rope, RopeFrequencies, RopePairing, Weights,
};
use pyo3::prelude::*;

use crate::{
    attention::dtype,
    device::{Device, Memory, in_parallel},
    error::{Result, invalid},
    plan::{Plan, input, optional_input, output},
};

/// The places of a projection's outputs among its operands.
const OUTPUTS: [usize; 3] = [8, 9, 10];

/// A matrix's type, rows and columns.
type Shape = (String, usize, usize);

/// `flashweld._projection.Options`. One matrix is a matmul, two are gate and up, and three are Q, K and V.
#[derive(FromPyObject)]
pub struct Options {
    weight_types: String,
    rows: usize,
    kv_rows: usize,
    columns: usize,
    epsilon: Option<f32>,
    gelu: bool,
    head_dim: usize,
    rotary_dim: usize,
    interleaved: bool,
}

fn shape((weight_type, rows, columns): &Shape) -> Result<MatrixShape> {
    let shape = MatrixShape::new(weight_type.parse()?, *rows, *columns);
    shape.validate("weights")?;
    Ok(shape)
}

impl Options {
    fn shapes(&self) -> Result<Vec<MatrixShape>> {
        let types = self.weight_types.split(',').zip([self.rows, self.kv_rows, self.kv_rows]);
        types.map(|(name, rows)| shape(&(name.into(), rows, self.columns))).collect()
    }

    fn epilogue(&self, bias: bool) -> QkvEpilogue {
        let Self { head_dim: dim, rotary_dim, .. } = *self;
        let pairing = if self.interleaved { RopePairing::Adjacent } else { RopePairing::Halves };
        let heads = Heads { query: self.rows / dim.max(1), kv: self.kv_rows / dim.max(1), dim };
        let rope = (rotary_dim > 0).then_some(Rope { pairing, rotary_dim });
        QkvEpilogue { heads, bias, rope, cache: None, sequence_tokens: 1 }
    }
}

#[pyfunction]
pub fn packed_bytes(options: Options) -> Result<Vec<usize>> {
    Ok(options.shapes()?.iter().map(MatrixShape::packed_bytes).collect())
}

#[pyfunction]
pub fn rope_turns(radians_per_position: Vec<f64>) -> Result<Vec<u32>> {
    Ok(RopeFrequencies::turns(&radians_per_position)?)
}

/// Packs matrices in host memory, after quantizing those that are not stored in the type that `options` gives them.
#[pyfunction]
pub fn pack(py: Python<'_>, options: Options, sources: Vec<(Shape, Memory)>, targets: Vec<Memory>) -> Result<()> {
    in_parallel(py, || {
        let shapes = options.shapes()?;
        let convert = |((stored, (address, bytes)), wanted): (&(Shape, Memory), &MatrixShape)| {
            let stored = shape(stored)?;
            // SAFETY: the package keeps the contract of this crate.
            let bytes = unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(*address as usize), *bytes) };
            if stored.weight_type == wanted.weight_type {
                return Ok(Cow::Borrowed(bytes));
            }
            Ok(Cow::Owned(flashweld_llm::quantize(Matrix::new(stored, bytes)?, wanted.weight_type)?))
        };
        let files: Vec<_> = sources.iter().zip(&shapes).map(convert).collect::<Result<_>>()?;
        let matrices = shapes.iter().zip(&files).map(|(&shape, bytes)| Matrix::new(shape, bytes));
        let matrices: Vec<_> = matrices.collect::<flashweld::Result<_>>()?;
        let mut targets: Vec<&mut [u8]> = (targets.iter())
            // SAFETY: as above, and so the targets overlap nothing.
            .map(|&(at, bytes)| unsafe {
                slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(at as usize), bytes)
            })
            .collect();
        Ok(match (&matrices[..], &mut targets[..]) {
            (&[q, k, v], [to_q, to_k, to_v]) => {
                QkvWeights::pack([q, k, v], &options.epilogue(false), [to_q, to_k, to_v])
            }
            _ => matrices.iter().zip(targets).try_for_each(|(&matrix, target)| Weights::pack(matrix, target)),
        }?)
    })
}

fn activations<'a>(floats: &'a Buffer<u8>, norm: &'a Buffer<u8>) -> Input<'a> {
    optional_input(norm).map_or(Input::Float(input(floats)), |norm| Input::Normed { input: input(floats), norm })
}

/// Every projection has these inputs and three outputs, with no bytes in those that it has no use for: the activations,
/// three matrices, RMSNorm's weight, the bias, RoPE's turns and the positions. `dtypes` are those of the activations and
/// of the outputs.
#[pyfunction]
pub fn plan_projection(
    py: Python<'_>,
    device: Device,
    lengths: Vec<usize>,
    options: Options,
    tokens: usize,
    bias: bool,
    dtypes: [String; 2],
) -> Result<Plan> {
    py.detach(|| {
        let plan = plan_in_f32(device, lengths, options, tokens, bias)?.cast(0, dtype(&dtypes[0])?, Dtype::F32)?;
        OUTPUTS.into_iter().try_fold(plan, |plan, output| plan.cast(output, Dtype::F32, dtype(&dtypes[1])?))
    })
}

fn plan_in_f32(device: Device, lengths: Vec<usize>, options: Options, tokens: usize, bias: bool) -> Result<Plan> {
    type Operands = [Buffer<u8>; 11];
    let form = options.epsilon.map_or(InputForm::Float, |epsilon| InputForm::Normed { epsilon });
    match options.shapes()?[..] {
        [shape] => {
            let plan = Matmul { input: form, ..Matmul::new(shape, tokens) }.plan(device.get())?;
            let cost = (plan.workspace_bytes(), plan.launches());
            Ok(Plan::new(device, lengths, cost, move |stream, operands: Operands, workspace| {
                let [floats, packed, _, _, norm, .., mut result, _, _] = operands;
                let weights = Weights::from_packed(shape, packed)?;
                Ok(plan.run(stream, &weights, activations(&floats, &norm), output(&mut result), workspace)?)
            }))
        }
        [gate_shape, up_shape] => {
            let activation = if options.gelu { Activation::Gelu } else { Activation::Silu };
            let plan = GateUp { input: form, activation, ..GateUp::new([gate_shape, up_shape], tokens) };
            let plan = plan.plan(device.get())?;
            let cost = (plan.workspace_bytes(), plan.launches());
            Ok(Plan::new(device, lengths, cost, move |stream, operands: Operands, workspace| {
                let [floats, gate, up, _, norm, .., mut result, _, _] = operands;
                let weights = [Weights::from_packed(gate_shape, gate)?, Weights::from_packed(up_shape, up)?];
                Ok(plan.run(stream, weights.each_ref(), activations(&floats, &norm), output(&mut result), workspace)?)
            }))
        }
        [q, k, v] => {
            plan_qkv(device, lengths, Qkv { input: form, ..Qkv::new([q, k, v], tokens, options.epilogue(bias)) })
        }
        _ => Err(invalid("a projection has one to three matrices")),
    }
}

fn plan_qkv(device: Device, lengths: Vec<usize>, qkv: Qkv) -> Result<Plan> {
    let plan = qkv.plan(device.get())?;
    Ok(Plan::new(device, lengths, (plan.workspace_bytes(), plan.launches()), move |stream, operands, workspace| {
        let [floats, q, k, v, norm, bias, turns, positions, mut queries, mut keys, mut values] = operands;
        let wrap = |index: usize, packed| Weights::from_packed(qkv.weights[index], packed);
        let weights = QkvWeights::from_packed([wrap(0, q)?, wrap(1, k)?, wrap(2, v)?], &qkv.epilogue);
        let frequencies = RopeFrequencies::from_turns(device.adopt((turns.address(), turns.len()))?);
        let views = QkvViews {
            bias: optional_input(&bias),
            frequencies: qkv.epilogue.rope.map(|_| &frequencies),
            positions: optional_input(&positions),
            queries: output(&mut queries),
            kv: KvOutput::Floats { keys: output(&mut keys), values: output(&mut values) },
        };
        Ok(plan.run(stream, &weights, activations(&floats, &norm), views, workspace)?)
    }))
}

/// Looks up `tokens` rows of a packed matrix as floats.
#[pyfunction]
pub fn plan_dequantize(
    py: Python<'_>,
    device: Device,
    lengths: Vec<usize>,
    matrix: Shape,
    tokens: usize,
) -> Result<Plan> {
    let weights = shape(&matrix)?;
    let plan = py.detach(|| Embed { weights, tokens }.plan(device.get()))?;
    Ok(Plan::new(device, lengths, (0, 1), move |stream, [packed, rows, mut floats], _| {
        Ok(plan.run(stream, &Weights::from_packed(weights, packed)?, input(&rows), output(&mut floats))?)
    }))
}
