use flashweld_core::{op::Op, operand::Role};

use crate::{Device, Dtype, Element, Plan, Result, Stream, View, ViewMut, plan::Binder};

/// The activations of a projection, in the [`crate::InputForm`] that it was planned for.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// `tokens × columns` floats, which the kernel may round: see [`Plan::rounding`].
    Float(View<'a, f32>),
    /// Floats that go through RMSNorm first.
    Normed {
        /// `tokens × columns` floats.
        input: View<'a, f32>,
        /// RMSNorm's weight for each column.
        norm: View<'a, f32>,
    },
    /// The output of [`Quantize`].
    Quantized {
        /// `tokens × columns` codes.
        codes: View<'a, i8>,
        /// The scale and the sum of each block of 32 codes.
        scales: View<'a, f32>,
    },
}

impl<'a> From<View<'a, f32>> for Input<'a> {
    fn from(input: View<'a, f32>) -> Self {
        Self::Float(input)
    }
}

impl Input<'_> {
    pub(crate) fn bind(self, binder: &mut Binder<'_>) -> Result<()> {
        match self {
            Self::Float(input) => binder.add(Role::Input, input),
            Self::Normed { input, norm } => binder.add(Role::Input, input)?.add(Role::Norm, norm),
            Self::Quantized { codes, scales } => binder.add(Role::Codes, codes)?.add(Role::CodeScales, scales),
        }
        .map(drop)
    }
}

/// Quantizes activations as Q8_1, so that several matmuls can share the work.
///
/// Each block of 32 gets `scale = max|x| / 127`, codes `round(x / scale)` and `sum = scale * Σ code`. The scale and
/// the sum are f32, so they do not overflow.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let input = Buffer::from_slice(&device, [[254.0f32, -10.0]; 16].as_flattened())?;
/// let quantize = Quantize { tokens: 1, width: 32 };
/// let (mut codes, mut scales) = (Buffer::zeros(&device, 32)?, Buffer::zeros(&device, quantize.scales_len())?);
///
/// quantize.plan(&device)?.run(&stream, input.view(), codes.view_mut(), scales.view_mut())?;
/// assert_eq!(stream.to_vec(codes.view())?[..2], [127, -5]);
/// assert_eq!(stream.to_vec(scales.view())?, [2.0, 16.0 * 244.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Quantize {
    /// The rows.
    pub tokens: usize,
    /// The length of a row, a multiple of 32.
    pub width: usize,
}

impl Quantize {
    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        Plan::new(device, self, &Op::Quantize { tokens: self.tokens, width: self.width })
    }

    /// The length of the `scales` output.
    pub const fn scales_len(&self) -> usize {
        self.tokens * (self.width / flashweld_core::layout::GROUP_CODES) * 2
    }
}

impl Plan<Quantize> {
    /// Writes a code for each input, and a scale and a sum for each block.
    pub fn run(
        &self,
        stream: &Stream,
        input: View<'_, f32>,
        codes: ViewMut<'_, i8>,
        scales: ViewMut<'_, f32>,
    ) -> Result<()> {
        self.bind()
            .add(Role::Input, input)?
            .add(Role::Codes, codes.as_view())?
            .add(Role::CodeScales, scales.as_view())?
            .run(stream)
    }
}

/// RMSNorm on its own: `x * weight / sqrt(mean(x²) + epsilon)` for each token.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let (input, norm) = (Buffer::from_slice(&device, &[4.0f32, -4.0])?, Buffer::from_slice(&device, &[1.0f32, 3.0])?);
/// let mut output = Buffer::zeros(&device, 2)?;
///
/// RmsNorm::new(1, 2, 1e-9).plan(&device)?.run(&stream, input.view(), norm.view(), output.view_mut())?;
/// assert_eq!(stream.to_vec(output.view())?, [1.0, -3.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RmsNorm {
    /// The rows.
    pub tokens: usize,
    /// The length of a row.
    pub width: usize,
    /// Added to the mean square.
    pub epsilon: f32,
    /// Whether the result is added to what the output already holds.
    pub residual: bool,
}

impl RmsNorm {
    /// A norm that overwrites its output.
    pub const fn new(tokens: usize, width: usize, epsilon: f32) -> Self {
        Self { tokens, width, epsilon, residual: false }
    }

    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        let Self { tokens, width, epsilon, residual } = self;
        Plan::new(device, self, &Op::RmsNorm { tokens, width, epsilon, residual })
    }
}

impl Plan<RmsNorm> {
    /// Normalizes `input`, with a weight in `norm` for each column.
    pub fn run(
        &self,
        stream: &Stream,
        input: View<'_, f32>,
        norm: View<'_, f32>,
        output: ViewMut<'_, f32>,
    ) -> Result<()> {
        self.bind().add(Role::Input, input)?.add(Role::Norm, norm)?.add(Role::Output, output.as_view())?.run(stream)
    }
}

/// Converts between f32 and a 16-bit type, rounding to nearest.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let (input, mut output) = (Buffer::from_slice(&device, &[1.001f32])?, Buffer::<bf16>::zeros(&device, 1)?);
///
/// let plan = Cast { elements: 1, from: Dtype::F32, to: Dtype::BF16 }.plan(&device)?;
/// plan.run(&stream, input.view(), output.view_mut())?;
/// assert_eq!(stream.to_vec(output.view())?, [bf16::ONE]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cast {
    /// The length of the input, and of the output.
    pub elements: usize,
    /// The type of the input.
    pub from: Dtype,
    /// The type of the output.
    pub to: Dtype,
}

impl Cast {
    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        Plan::new(device, self, &Op::Cast { elements: self.elements, from: self.from, to: self.to })
    }
}

impl Plan<Cast> {
    /// Converts `input` into `output`.
    pub fn run<From: Element, To: Element>(
        &self,
        stream: &Stream,
        input: View<'_, From>,
        output: ViewMut<'_, To>,
    ) -> Result<()> {
        let (mut binder, Cast { from, to, .. }) = (self.bind(), *self.descriptor());
        for (role, given, planned) in [(Role::Input, From::DTYPE, from), (Role::Output, To::DTYPE, to)] {
            if given != planned {
                return Err(binder.refuse(role, format!("is {given:?}, but the plan is for {planned:?}")));
            }
        }
        binder.add(Role::Input, input)?.add(Role::Output, output.as_view())?.run(stream)
    }
}
