use flashweld_core::{
    op::{Epilogue, Op, Projection},
    operand::Role,
};

use crate::{
    Activation, Device, Input, InputForm, MatmulKernel, MatrixShape, Plan, Result, Stream, View, ViewMut, Weights,
    Workspace,
};

/// The first half of a gated feed-forward layer in one launch: `activation(gate × input) * (up × input)`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct GateUp {
    /// The gate and up matrices. They have one size, and each its own type.
    pub weights: [MatrixShape; 2],
    /// The columns of activations.
    pub tokens: usize,
    /// The form of the activations.
    pub input: InputForm,
    /// SiLU for SwiGLU, or GELU for GeGLU.
    pub activation: Activation,
    /// Which kernel to use.
    pub kernel: MatmulKernel,
}

impl GateUp {
    /// SwiGLU of float activations.
    pub const fn new(weights: [MatrixShape; 2], tokens: usize) -> Self {
        Self { weights, tokens, input: InputForm::Float, activation: Activation::Silu, kernel: MatmulKernel::Auto }
    }

    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        Plan::new(device, self, &Op::Project(self.into()))
    }
}

impl From<GateUp> for Projection {
    fn from(GateUp { weights, tokens, input, activation, kernel }: GateUp) -> Self {
        Self { tokens, matrices: weights.into(), input, epilogue: Epilogue::Gate(activation), kernel }
    }
}

impl Plan<GateUp> {
    /// Writes `tokens × rows` outputs.
    pub fn run(
        &self,
        stream: &Stream,
        [gate, up]: [&Weights; 2],
        input: Input<'_>,
        output: ViewMut<'_, f32>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let mut binder = self.bind();
        gate.bind(&mut binder, 0, self.descriptor().weights[0])?;
        up.bind(&mut binder, 1, self.descriptor().weights[1])?;
        input.bind(&mut binder)?;
        binder.add(Role::Output, output.as_view())?.run_with(stream, workspace)
    }
}

/// The last step of [`GateUp`] on its own: `activation(gate) * up`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gate {
    /// The rows.
    pub tokens: usize,
    /// The length of a row.
    pub width: usize,
    /// The function applied to the gate.
    pub activation: Activation,
}

impl Gate {
    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        let Self { tokens, width, activation } = self;
        Plan::new(
            device,
            self,
            &Op::Finish { tokens, rows: vec![width; 2], epilogue: Epilogue::Gate(activation), head_norm: None },
        )
    }
}

impl Plan<Gate> {
    /// Combines two equally long inputs.
    pub fn run(&self, stream: &Stream, [gate, up]: [View<'_, f32>; 2], output: ViewMut<'_, f32>) -> Result<()> {
        self.bind()
            .add(Role::Matrix(0), gate)?
            .add(Role::Matrix(1), up)?
            .add(Role::Output, output.as_view())?
            .run(stream)
    }
}
