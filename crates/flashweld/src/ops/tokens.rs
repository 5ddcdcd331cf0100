use flashweld_core::{op::Op, operand::Role};

use crate::{Device, MatrixShape, Plan, Result, Sampling, Stream, View, ViewMut, Weights, Workspace};

/// Looks up a row of a matrix for each token id. The same [`Weights`] can serve a [`crate::Matmul`], so tied
/// embeddings take memory once. An id past the last row gets NaN.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let shape = MatrixShape::new(WeightType::F32, 3, 2);
/// let rows = [[0.0f32, 0.5], [1.0, 1.5], [2.0, 2.5]];
/// let weights = Weights::new(&device, Matrix::new(shape, bytemuck::cast_slice(&rows))?)?;
/// let (ids, mut output) = (Buffer::from_slice(&device, &[2u32, 0])?, Buffer::zeros(&device, 4)?);
///
/// Embed { weights: shape, tokens: 2 }.plan(&device)?.run(&stream, &weights, ids.view(), output.view_mut())?;
/// assert_eq!(stream.to_vec(output.view())?, [2.0, 2.5, 0.0, 0.5]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Embed {
    /// The matrix, with a row for each id.
    pub weights: MatrixShape,
    /// The ids to look up.
    pub tokens: usize,
}

impl Embed {
    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        Plan::new(device, self, &Op::Embed { tokens: self.tokens, matrix: self.weights })
    }
}

impl Plan<Embed> {
    /// Writes `tokens × columns` floats.
    pub fn run(&self, stream: &Stream, weights: &Weights, ids: View<'_, u32>, output: ViewMut<'_, f32>) -> Result<()> {
        let mut binder = self.bind();
        weights.bind(&mut binder, 0, self.descriptor().weights)?;
        binder.add(Role::Tokens, ids)?.add(Role::Output, output.as_view())?.run(stream)
    }
}

/// Draws a token id from each row of logits, on the device.
///
/// A draw depends on [`Sampling::seed`] and on the row's own seed and counter, but not on where the row is. The op then
/// increments the counter, unless it is [`crate::NO_POSITION`]. With positions as the counters, a captured decode step
/// leaves its own next input. A row with any NaN or +∞, or with no logit above -∞, gives `u32::MAX`.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let logits = Buffer::from_slice(&device, &[0.1f32, 2.0, -1.0, 1.9])?;
/// let word = || Buffer::<u32>::zeros(&device, 1);
/// let (seeds, mut counters, mut ids) = (word()?, word()?, word()?);
///
/// let sampling = Sampling { temperature: 0.8, top_k: 2, ..Sampling::GREEDY };
/// let plan = Sample { tokens: 1, vocabulary: 4, sampling }.plan(&device)?;
/// let mut workspace = Workspace::new(&device, plan.workspace_bytes())?;
/// plan.run(&stream, logits.view(), seeds.view(), counters.view_mut(), ids.view_mut(), &mut workspace)?;
/// assert!(matches!(stream.to_vec(ids.view())?[..], [1 | 3]));
/// assert_eq!(stream.to_vec(counters.view())?, [1]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sample {
    /// The rows of logits.
    pub tokens: usize,
    /// The logits in a row.
    pub vocabulary: usize,
    /// How to draw.
    pub sampling: Sampling,
}

impl Sample {
    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        let Self { tokens, vocabulary, sampling } = self;
        Plan::new(device, self, &Op::Sample { tokens, vocabulary, sampling })
    }
}

impl Plan<Sample> {
    /// Writes an id, and increments a counter, for each row.
    pub fn run(
        &self,
        stream: &Stream,
        logits: View<'_, f32>,
        seeds: View<'_, u32>,
        counters: ViewMut<'_, u32>,
        ids: ViewMut<'_, u32>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        self.bind()
            .add(Role::Input, logits)?
            .add(Role::Seeds, seeds)?
            .add(Role::Positions, counters.as_view())?
            .add(Role::Tokens, ids.as_view())?
            .run_with(stream, workspace)
    }
}
