use flashweld_core::{
    op::{Epilogue, Op, Projection},
    operand::Role,
};

use crate::{
    Activation, Device, Input, InputForm, MatmulKernel, MatrixShape, Plan, Result, Stream, View, ViewMut, Weights,
    Workspace,
};

/// The first half of a gated feed-forward layer in one launch: `activation(gate × input) * (up × input)`.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let shape = MatrixShape::new(WeightType::F32, 1, 2);
/// let row = |weights: [f32; 2]| Weights::new(&device, Matrix::new(shape, bytemuck::cast_slice(&weights))?);
/// let (gate, up) = (row([1.0, 0.0])?, row([0.0, 1.0])?);
/// let (input, mut output) = (Buffer::from_slice(&device, &[1.0f32, 3.0])?, Buffer::zeros(&device, 1)?);
///
/// let plan = GateUp::new([shape; 2], 1).plan(&device)?;
/// let mut workspace = Workspace::new(&device, plan.workspace_bytes())?;
/// plan.run(&stream, [&gate, &up], input.view().into(), output.view_mut(), &mut workspace)?;
/// let silu_of_one = 1.0 / (1.0 + f32::exp(-1.0));
/// assert!((stream.to_vec(output.view())?[0] - silu_of_one * 3.0).abs() < 1e-5);
/// # Ok::<(), Error>(())
/// ```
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
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let (gate, up) = (Buffer::from_slice(&device, &[0.0f32, 20.0])?, Buffer::from_slice(&device, &[3.0f32; 2])?);
/// let mut output = Buffer::zeros(&device, 2)?;
///
/// let plan = Gate { tokens: 1, width: 2, activation: Activation::Gelu }.plan(&device)?;
/// plan.run(&stream, [gate.view(), up.view()], output.view_mut())?;
/// assert_eq!(stream.to_vec(output.view())?, [0.0, 60.0]);
/// # Ok::<(), Error>(())
/// ```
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
