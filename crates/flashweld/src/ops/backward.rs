use flashweld_core::{op::Op, operand::Role};

use super::attention::require_dtype;
use crate::{AttentionBackward, AttentionExtras, Device, Element, Plan, Result, Stream, View, ViewMut, Workspace};

/// What an [`AttentionBackward`] reads and writes. Each `Option` is `Some` exactly when the descriptor uses it. `I` is a
/// view of floats, or an [`crate::Operand`] for [`crate::QuantizedBackward`].
pub struct BackwardViews<'a, T, I = View<'a, T>> {
    /// The queries, keys and values of the forward call.
    pub inputs: [I; 3],
    /// Its optional inputs, with the same seed.
    pub extras: AttentionExtras<'a, T>,
    /// The output that it wrote.
    pub output: View<'a, T>,
    /// The log-sum-exp that it wrote.
    pub log_sum_exp: View<'a, f32>,
    /// The gradient of the output.
    pub output_gradient: View<'a, T>,
    /// Get the gradients of the queries, keys and values.
    pub gradients: [ViewMut<'a, T>; 3],
    /// Gets the gradient of the bias.
    pub bias_gradient: Option<ViewMut<'a, T>>,
    /// Gets the gradient of each head's sink.
    pub sink_gradient: Option<ViewMut<'a, f32>>,
}

impl<'a, T, I> BackwardViews<'a, T, I> {
    /// The views that every call has.
    pub fn new(
        inputs: [I; 3],
        (output, log_sum_exp): (View<'a, T>, View<'a, f32>),
        output_gradient: View<'a, T>,
        gradients: [ViewMut<'a, T>; 3],
    ) -> Self {
        let extras = AttentionExtras::NONE;
        Self {
            inputs,
            extras,
            output,
            log_sum_exp,
            output_gradient,
            gradients,
            bias_gradient: None,
            sink_gradient: None,
        }
    }
}

impl Plan<AttentionBackward> {
    /// Validates the descriptor and compiles its kernels.
    ///
    /// ```
    /// use flashweld::{Attention, AttentionBackward, AttentionViews, BackwardViews, Buffer, Device, Dtype, Plan, Workspace};
    ///
    /// let device = Device::cpu(None)?;
    /// let stream = device.stream()?;
    ///
    /// // One query and two keys, with one head of one dimension.
    /// let call = Attention { log_sum_exp: true, ..Attention::new(Dtype::F32, 1, [1, 2], 1, 1) };
    /// let forward = Plan::attention(&device, call)?;
    /// let backward = Plan::attention_backward(&device, AttentionBackward::new(call))?;
    /// let mut workspace = Workspace::new(&device, forward.workspace_bytes().max(backward.workspace_bytes()))?;
    ///
    /// let upload = |values: &[f32]| Buffer::from_slice(&device, values);
    /// let inputs = [upload(&[0.0])?, upload(&[1.0, -1.0])?, upload(&[2.0, 4.0])?];
    /// let inputs = inputs.each_ref().map(Buffer::view);
    /// let (mut output, mut log_sum_exp) = (upload(&[0.0])?, upload(&[0.0])?);
    /// let views =
    ///     AttentionViews { log_sum_exp: Some(log_sum_exp.view_mut()), ..AttentionViews::new(inputs, output.view_mut()) };
    /// forward.run(&stream, views, &mut workspace)?;
    ///
    /// let (from_loss, mut gradients) = (upload(&[1.0])?, [upload(&[0.0])?, upload(&[0.0; 2])?, upload(&[0.0; 2])?]);
    /// let results = (output.view(), log_sum_exp.view());
    /// let views = BackwardViews::new(inputs, results, from_loss.view(), gradients.each_mut().map(Buffer::view_mut));
    /// backward.run(&stream, views, &mut workspace)?;
    ///
    /// // A larger query would favour the first key, whose value is the smaller.
    /// assert!((stream.to_vec(gradients[0].view())?[0] + 1.0).abs() < 1e-6);
    /// # Ok::<(), flashweld::Error>(())
    /// ```
    pub fn attention_backward(device: &Device, descriptor: AttentionBackward) -> Result<Self> {
        Plan::new(device, descriptor, &Op::Backward(descriptor))
    }

    /// Writes the gradients, over whatever their views held.
    pub fn run<T: Element>(
        &self,
        stream: &Stream,
        views: BackwardViews<'_, T>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let mut binder = self.bind();
        require_dtype::<T>(&binder, self.descriptor().forward.dtype)?;
        for (role, input) in [Role::Input, Role::Keys, Role::Values].into_iter().zip(views.inputs) {
            binder.add(role, input)?;
        }
        for (index, gradient) in (0..).zip(&views.gradients) {
            binder.add(Role::Gradient(index), gradient.as_view())?;
        }
        binder
            .add(Role::Output, views.output)?
            .add(Role::LogSumExp, views.log_sum_exp)?
            .add(Role::Gradient(3), views.output_gradient)?
            .add_some(Role::BiasGradient, views.bias_gradient.as_ref().map(ViewMut::as_view))?
            .add_some(Role::SinkGradient, views.sink_gradient.as_ref().map(ViewMut::as_view))?;
        views.extras.add_to(&mut binder)?.run_with(stream, workspace)
    }
}
