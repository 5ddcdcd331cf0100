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
pub fn matmul(stream: &Stream, weights: &Weights, input: View<'_, f32>) -> Result<Buffer<f32>> {
    let (device, shape) = (stream.device(), weights.shape());
    let tokens = input.len().div_ceil(shape.columns);
    let plan = Matmul::new(shape, tokens).plan(device)?;
    let mut output = Buffer::zeros(device, tokens * shape.rows)?;
    plan.run(stream, weights, input.into(), output.view_mut(), &mut Workspace::new(device, plan.workspace_bytes())?)?;
    Ok(output)
}
