use flashweld_core::{op::Op, operand::Role};

use crate::{Attention, Buffer, Device, Dtype, Element, Plan, Result, Stream, View, ViewMut, Workspace, plan::Binder};

/// What an [`Attention`] reads and writes. Each `Option` is `Some` exactly when the descriptor uses it. A strided
/// tensor's view starts at its first element, and reaches at least to its last. `I` is a view of floats, or an
/// [`crate::Operand`] for [`crate::QuantizedAttention`].
pub struct AttentionViews<'a, T, I = View<'a, T>> {
    /// The queries.
    pub queries: I,
    /// The keys.
    pub keys: I,
    /// The values.
    pub values: I,
    /// Gets the result.
    pub output: ViewMut<'a, T>,
    /// Gets the logarithm of each softmax's denominator.
    pub log_sum_exp: Option<ViewMut<'a, f32>>,
    /// The optional inputs.
    pub extras: AttentionExtras<'a, T>,
}

/// The optional inputs of an [`Attention`], which its backward pass takes too. Each is `Some` exactly when the
/// descriptor uses it.
#[derive(Clone, Copy)]
pub struct AttentionExtras<'a, T> {
    /// Where each sequence starts among packed queries, and where the last one ends.
    pub query_offsets: Option<View<'a, u32>>,
    /// The same for packed keys.
    pub key_offsets: Option<View<'a, u32>>,
    /// How many padded or paged keys each sequence has.
    pub key_lengths: Option<View<'a, u32>>,
    /// A row of page numbers for each sequence.
    pub page_table: Option<View<'a, u32>>,
    /// A [`crate::MaskKind::Boolean`] mask.
    pub mask: Option<View<'a, u8>>,
    /// A [`crate::MaskKind::Bias`] mask.
    pub bias: Option<View<'a, T>>,
    /// ALiBi's slope for each head.
    pub slopes: Option<View<'a, f32>>,
    /// The sink of each head.
    pub sinks: Option<View<'a, f32>>,
    /// The two words of dropout's seed.
    pub seed: Option<View<'a, u32>>,
}

impl<'a, T, I> AttentionViews<'a, T, I> {
    /// The views that every call has.
    pub fn new([queries, keys, values]: [I; 3], output: ViewMut<'a, T>) -> Self {
        Self { queries, keys, values, output, log_sum_exp: None, extras: AttentionExtras::NONE }
    }
}

impl<T> AttentionExtras<'_, T> {
    /// None of them.
    pub const NONE: Self = Self {
        query_offsets: None,
        key_offsets: None,
        key_lengths: None,
        page_table: None,
        mask: None,
        bias: None,
        slopes: None,
        sinks: None,
        seed: None,
    };
}

impl<T: Element> AttentionExtras<'_, T> {
    pub(crate) fn add_to<'b, 'p>(self, binder: &'b mut Binder<'p>) -> Result<&'b mut Binder<'p>> {
        binder
            .add_some(Role::QueryOffsets, self.query_offsets)?
            .add_some(Role::KeyOffsets, self.key_offsets)?
            .add_some(Role::KeyLengths, self.key_lengths)?
            .add_some(Role::PageTable, self.page_table)?
            .add_some(Role::Mask, self.mask)?
            .add_some(Role::Bias, self.bias)?
            .add_some(Role::Slopes, self.slopes)?
            .add_some(Role::Sinks, self.sinks)?
            .add_some(Role::Seeds, self.seed)
    }
}

impl Plan<Attention> {
    /// Validates the descriptor and compiles its kernels: all that any lengths could need, so that planning it again
    /// with other lengths compiles nothing, and takes microseconds. The type, the head dimensions, the
    /// options, the page size, the sign of the scale and whether strides are multiples of 8 each select a kernel.
    ///
    /// ```
    /// # use flashweld::*;
    /// # let device = Device::cpu(None)?;
    /// # let stream = device.stream()?;
    /// // Two sequences of two keys and of one, end to end, with one query each and one head of one dimension.
    /// let packed = Attention { keys: Keys::Packed(3), ..Attention::new(Dtype::F32, 2, [1, 1], 1, 1) };
    /// let offsets = Buffer::from_slice(&device, &[0u32, 2, 3])?;
    /// let (queries, keys) = (Buffer::zeros(&device, 2)?, Buffer::zeros(&device, 3)?);
    /// let (values, mut output) = (Buffer::from_slice(&device, &[2.0f32, 4.0, 7.0])?, Buffer::zeros(&device, 2)?);
    ///
    /// let plan = Plan::attention(&device, packed)?;
    /// let mut workspace = Workspace::new(&device, plan.workspace_bytes())?;
    /// let mut views = AttentionViews::new([queries.view(), keys.view(), values.view()], output.view_mut());
    /// views.extras.key_offsets = Some(offsets.view());
    /// plan.run(&stream, views, &mut workspace)?;
    /// assert_eq!(stream.to_vec(output.view())?, [3.0, 7.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn attention(device: &Device, descriptor: Attention) -> Result<Self> {
        Plan::new(device, descriptor, &Op::Attention(descriptor))
    }

    /// Attends.
    pub fn run<T: Element>(
        &self,
        stream: &Stream,
        views: AttentionViews<'_, T>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (mut binder, descriptor) = (self.bind(), self.descriptor());
        require_dtype::<T>(&binder, descriptor.dtype)?;
        binder
            .add(Role::Input, views.queries)?
            .add(Role::Keys, views.keys)?
            .add(Role::Values, views.values)?
            .add(Role::Output, views.output.as_view())?
            .add_some(Role::LogSumExp, views.log_sum_exp.as_ref().map(ViewMut::as_view))?;
        views.extras.add_to(&mut binder)?.run_with(stream, workspace)
    }
}

/// Plans and runs an [`Attention`] that needs only queries, keys and values, into a new buffer.
///
/// ```
/// use flashweld::{Attention, Buffer, Device, Dtype, Window, attention};
///
/// let device = Device::cpu(None)?;
/// let stream = device.stream()?;
/// let zeros = Buffer::from_slice(&device, &[0.0f32; 2])?;
/// let values = Buffer::from_slice(&device, &[2.0f32, 4.0])?;
///
/// // One sequence of two tokens, with one head of one dimension.
/// let causal = Attention { window: Window::CAUSAL, ..Attention::new(Dtype::F32, 1, [2, 2], 1, 1) };
/// let output = attention(&stream, causal, [zeros.view(), zeros.view(), values.view()])?;
/// assert_eq!(stream.to_vec(output.view())?, [2.0, 3.0]);
/// # Ok::<(), flashweld::Error>(())
/// ```
pub fn attention<T: Element>(stream: &Stream, descriptor: Attention, inputs: [View<'_, T>; 3]) -> Result<Buffer<T>> {
    let device = stream.device();
    let plan = Plan::attention(device, descriptor)?;
    let mut output = Buffer::zeros(device, descriptor.extents()[3].span(descriptor.tensor_strides()[3]))?;
    plan.run(
        stream,
        AttentionViews::new(inputs, output.view_mut()),
        &mut Workspace::new(device, plan.workspace_bytes())?,
    )?;
    Ok(output)
}

pub(crate) fn require_dtype<T: Element>(binder: &Binder<'_>, dtype: Dtype) -> Result<()> {
    if T::DTYPE != dtype {
        return Err(binder.refuse(Role::Output, format!("is {:?}, but the plan is for {dtype:?}", T::DTYPE)));
    }
    Ok(())
}

/// Joins the attention of the same queries over two sets of keys into their attention over both, by the log-sum-exps.
/// A part whose log-sum-exp is -∞ adds nothing, whatever its output holds.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// // One part gave 2 with a denominator of 1, and the other 6 with a denominator of 3.
/// let one = |value: f32| Buffer::from_slice(&device, &[value]);
/// let parts = [(one(2.0)?, one(f32::ln(1.0))?), (one(6.0)?, one(f32::ln(3.0))?)];
/// let (mut output, mut log_sum_exp) = (one(0.0)?, one(0.0)?);
///
/// let plan = MergeAttention { dtype: Dtype::F32, rows: 1, dim: 1 }.plan(&device)?;
/// let parts = parts.each_ref().map(|(output, log_sum_exp)| (output.view(), log_sum_exp.view()));
/// plan.run(&stream, parts, output.view_mut(), log_sum_exp.view_mut())?;
/// assert!((stream.to_vec(output.view())?[0] - 5.0).abs() < 1e-5);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MergeAttention {
    /// The type of the outputs.
    pub dtype: Dtype,
    /// The queries times the heads, in any order that all the operands share.
    pub rows: usize,
    /// The elements of a row.
    pub dim: usize,
}

impl MergeAttention {
    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        Plan::new(device, self, &Op::Merge { dtype: self.dtype, rows: self.rows, dim: self.dim })
    }
}

impl Plan<MergeAttention> {
    /// Each part, and the result, is a contiguous output with its log-sum-exp.
    pub fn run<T: Element>(
        &self,
        stream: &Stream,
        parts: [(View<'_, T>, View<'_, f32>); 2],
        output: ViewMut<'_, T>,
        log_sum_exp: ViewMut<'_, f32>,
    ) -> Result<()> {
        let mut binder = self.bind();
        require_dtype::<T>(&binder, self.descriptor().dtype)?;
        for (index, (part, statistic)) in (0..).zip(parts) {
            binder.add(Role::Part(index), part)?.add(Role::PartLogSumExp(index), statistic)?;
        }
        binder.add(Role::Output, output.as_view())?.add(Role::LogSumExp, log_sum_exp.as_view())?.run(stream)
    }
}
