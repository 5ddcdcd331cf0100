use flashweld_core::{
    op::{Epilogue, Op, Projection},
    operand::Role,
};

use crate::{
    Buffer, Device, Input, InputForm, MatmulKernel, MatrixShape, Plan, Result, Stream, View, ViewMut, Weights,
    Workspace,
};

/// Weights times activations: `output[token][row] = Σ weights[row][column] * input[token][column]`.
///
/// [`Plan::rounding`] says what the kernel rounds. Sums are f32, and a call gives the same bits every time.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// // One Q8_0 block: a scale of 0.5, and 32 codes of 2.
/// let block = [&f16::from_f32(0.5).to_le_bytes()[..], &[2; 32]].concat();
/// let shape = MatrixShape::new(WeightType::Q8_0, 1, 32);
/// let weights = Weights::new(&device, Matrix::new(shape, &block)?)?;
/// let input = Buffer::from_slice(&device, &[127.0f32; 32])?;
/// let mut output = Buffer::from_slice(&device, &[1.0f32])?;
///
/// let plan = Matmul { residual: true, ..Matmul::new(shape, 1) }.plan(&device)?;
/// let mut workspace = Workspace::new(&device, plan.workspace_bytes())?;
/// plan.run(&stream, &weights, input.view().into(), output.view_mut(), &mut workspace)?;
/// assert_eq!(stream.to_vec(output.view())?, [1.0 + 32.0 * 127.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Matmul {
    /// The matrix.
    pub weights: MatrixShape,
    /// The columns of activations.
    pub tokens: usize,
    /// The form of the activations.
    pub input: InputForm,
    /// Whether the product is added to what the output already holds.
    pub residual: bool,
    /// Which kernel to use.
    pub kernel: MatmulKernel,
}

impl Matmul {
    /// A plain product with float activations.
    pub const fn new(weights: MatrixShape, tokens: usize) -> Self {
        Self { weights, tokens, input: InputForm::Float, residual: false, kernel: MatmulKernel::Auto }
    }

    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        Plan::new(device, self, &Op::Project(self.into()))
    }
}

impl From<Matmul> for Projection {
    fn from(Matmul { weights, tokens, input, residual, kernel }: Matmul) -> Self {
        let epilogue = if residual { Epilogue::Add } else { Epilogue::Store };
        Self { tokens, matrices: vec![weights], input, epilogue, kernel }
    }
}

impl Plan<Matmul> {
    /// Writes, or adds to, `tokens × rows` outputs.
    pub fn run(
        &self,
        stream: &Stream,
        weights: &Weights,
        input: Input<'_>,
        output: ViewMut<'_, f32>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let mut binder = self.bind();
        weights.bind(&mut binder, 0, self.descriptor().weights)?;
        input.bind(&mut binder)?;
        binder.add(Role::Output, output.as_view())?.run_with(stream, workspace)
    }
}

/// Plans and runs a [`Matmul`] of as many tokens as `input` holds, into a new buffer.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let shape = MatrixShape::new(WeightType::F32, 1, 2);
/// let weights = Weights::new(&device, Matrix::new(shape, bytemuck::cast_slice(&[10.0f32, 1.0]))?)?;
/// let two_tokens = Buffer::from_slice(&device, &[1.0f32, 2.0, 3.0, 4.0])?;
///
/// let output = matmul(&stream, &weights, two_tokens.view())?;
/// assert_eq!(stream.to_vec(output.view())?, [12.0, 34.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn matmul(stream: &Stream, weights: &Weights, input: View<'_, f32>) -> Result<Buffer<f32>> {
    let (device, shape) = (stream.device(), weights.shape());
    let tokens = input.len().div_ceil(shape.columns);
    let plan = Matmul::new(shape, tokens).plan(device)?;
    let mut output = Buffer::zeros(device, tokens * shape.rows)?;
    plan.run(stream, weights, input.into(), output.view_mut(), &mut Workspace::new(device, plan.workspace_bytes())?)?;
    Ok(output)
}
