use super::{
    QuantizedAttention, QuantizedPlan,
    operands::{Operand, Routes, Slot, Totals},
};
use crate::{
    Attention, AttentionBackward, AttentionStrides, AttentionViews, BackwardViews, Device, Element, Extent, Plan,
    Result, Strategy, Stream, Workspace,
};

/// The gradients of a [`QuantizedAttention`] with respect to the values that its operands stand for. They serve as the
/// straight-through gradients of the floats that were quantized.
///
/// The operands are dequantized to the call's type for the float backward pass. That rounds them, so the log-sum-exp of
/// an integer forward pass would not normalize their scores. If the queries and the keys are both quantized, the output
/// and the log-sum-exp are therefore computed again, and those in the views are not read.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let attention = Attention { log_sum_exp: true, ..Attention::new(Dtype::F32, 1, [4, 4], 1, 16) };
/// let (ones, zeros) = (Buffer::from_slice(&device, &[1.0f32; 4 * 16])?, || Buffer::zeros(&device, 4 * 16));
/// let (output, log_sum_exp) = (zeros()?, Buffer::zeros(&device, 4)?);
/// let mut gradients = [zeros()?, zeros()?, zeros()?];
///
/// let plan = QuantizedBackward::new(QuantizedAttention::int8(attention)).plan(&device)?;
/// let mut workspace = Workspace::new(&device, plan.workspace_bytes())?;
/// let (inputs, results) = ([ones.view().into(); 3], (output.view(), log_sum_exp.view()));
/// let views = BackwardViews::new(inputs, results, ones.view(), gradients.each_mut().map(Buffer::view_mut));
/// plan.run(&stream, views, &mut workspace)?;
///
/// // Each value is a quarter of each of four outputs.
/// assert!(stream.to_vec(gradients[2].view())?.iter().all(|gradient| (gradient - 1.0).abs() < 1e-5));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct QuantizedBackward {
    /// The float call. The strides of its forward call apply to the operands that are given as floats.
    pub backward: AttentionBackward,
    /// The strategies of the forward call.
    pub strategies: [Option<Strategy>; 3],
}

impl QuantizedBackward {
    /// The gradients of the queries, keys and values, all contiguous.
    pub const fn new(forward: QuantizedAttention) -> Self {
        Self { backward: AttentionBackward::new(forward.attention), strategies: forward.strategies }
    }

    /// Validates the descriptor and compiles its kernels.
    pub fn plan(self, device: &Device) -> Result<QuantizedBackwardPlan> {
        self.backward.validate()?;
        let mut totals = Totals::default();
        let (routes, mut forward) = Routes::plan(device, self.backward.forward, self.strategies, 0, &mut totals)?;
        let mut again = None;
        if let [Some(_), Some(_), _] = self.strategies {
            let [.., outputs, statistics] = forward.extents();
            let [output, log_sum_exp] = [outputs, statistics].map(Extent::token_major);
            forward.strides = forward.strides.map(|strides| AttentionStrides { output, log_sum_exp, ..strides });
            let bytes = [outputs.span(output) * forward.dtype.bytes(), statistics.span(log_sum_exp) * 4];
            let slots = bytes.map(|bytes| totals.room.take(bytes));
            again = Some((totals.add("attend again", Plan::attention(device, forward)?), slots));
        }
        let gradients = Plan::attention_backward(device, AttentionBackward { forward, ..self.backward })?;
        let gradients = totals.add("gradients", gradients);
        Ok(QuantizedPlan { descriptor: self, routes, kernels: FloatPasses { again, gradients }, totals })
    }
}

/// A [`QuantizedBackward`] with its compiled kernels.
pub type QuantizedBackwardPlan = QuantizedPlan<QuantizedBackward, FloatPasses>;

/// What runs on the dequantized operands.
#[derive(Clone)]
pub struct FloatPasses {
    /// The forward pass, with the places of its output and its log-sum-exp.
    again: Option<(Plan<Attention>, [Slot; 2])>,
    gradients: Plan<AttentionBackward>,
}

impl QuantizedBackwardPlan {
    /// Writes the gradients. Floats that have a strategy are quantized as the forward pass did it.
    pub fn run<T: Element>(
        &self,
        stream: &Stream,
        views: BackwardViews<'_, T, Operand<'_, T>>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (mut workspace, room) = self.totals.divide(workspace)?;
        let room = room.as_view();
        let inputs = self.routes.run(stream, views.inputs, room, &mut workspace)?.map(|ready| ready.floats);
        let BackwardViews { extras, mut output, mut log_sum_exp, output_gradient, .. } = views;
        if let Some((plan, slots)) = &self.kernels.again {
            (output, log_sum_exp) = (slots[0].of(room)?.cast(), slots[1].of(room)?.cast());
            let views = AttentionViews::new(inputs, output.assume_exclusive());
            let log_sum_exp = Some(log_sum_exp.assume_exclusive());
            plan.run(stream, AttentionViews { log_sum_exp, extras, ..views }, &mut workspace)?;
        }
        let BackwardViews { gradients, bias_gradient, sink_gradient, .. } = views;
        let views = BackwardViews::new(inputs, (output, log_sum_exp), output_gradient, gradients);
        self.kernels.gradients.run(
            stream,
            BackwardViews { extras, bias_gradient, sink_gradient, ..views },
            &mut workspace,
        )
    }
}
