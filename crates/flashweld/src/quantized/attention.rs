use flashweld_core::{attention::quantized::IntegerAttention, op::Op, operand::Role};

use super::{
    QuantizedPlan,
    operands::{Operand, Routes, Totals},
};
use crate::{
    Attention, AttentionViews, Device, Element, Keys, Plan, Result, Strategy, Stream, ViewMut, Workspace,
    ops::require_dtype,
};

/// [`Attention`] over the values that quantized operands stand for.
///
/// If the queries and the keys are both quantized, their product runs on integer instructions. Quantized values, and
/// queries or keys that are quantized alone, are dequantized to the call's type first, so the product with the values is
/// always one of floats: quantizing them saves memory between calls, and no time.
///
/// ```
/// use flashweld::{Attention, AttentionViews, Buffer, Device, Dtype, QuantizedAttention, Workspace};
///
/// let device = Device::cpu(None)?;
/// let stream = device.stream()?;
/// let attention = Attention::new(Dtype::F32, 1, [8, 8], 1, 16);
/// let input = Buffer::from_slice(&device, &[0.5f32; 8 * 16])?;
/// let mut output = Buffer::zeros(&device, 8 * 16)?;
///
/// let plan = QuantizedAttention::int8(attention).plan(&device)?;
/// let views = AttentionViews::new([input.view().into(); 3], output.view_mut());
/// plan.run(&stream, views, &mut Workspace::new(&device, plan.workspace_bytes())?)?;
/// assert_eq!(stream.to_vec(output.view())?, [0.5; 8 * 16]);
/// # Ok::<(), flashweld::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct QuantizedAttention {
    /// What is computed. Its strides apply to the operands that are given as floats.
    pub attention: Attention,
    /// How the queries, the keys and the values are quantized. `None` leaves one as floats.
    pub strategies: [Option<Strategy>; 3],
}

impl QuantizedAttention {
    /// Queries and keys in [`Strategy::INT8_PAIR`], and float values. Packed keys get a scale each, which no two sequences share.
    pub const fn int8(attention: Attention) -> Self {
        let [queries, keys] = Strategy::INT8_PAIR;
        let keys = if matches!(attention.keys, Keys::Packed(_)) { Strategy::INT8 } else { keys };
        Self { attention, strategies: [Some(queries), Some(keys), None] }
    }

    /// Queries and keys in [`Strategy::INT4`], and float values.
    pub const fn int4(attention: Attention) -> Self {
        Self { attention, strategies: [Some(Strategy::INT4), Some(Strategy::INT4), None] }
    }

    /// The strategies of the queries and the keys, if their product is one of integers.
    fn integer_strategies(&self) -> Option<[Strategy; 2]> {
        Some([self.strategies[0]?, self.strategies[1]?])
    }

    /// Validates the descriptor and compiles its kernels.
    pub fn plan(self, device: &Device) -> Result<QuantizedAttentionPlan> {
        let (integer, mut totals) = (self.integer_strategies(), Totals::default());
        let coded = integer.map_or(0, |strategies| strategies.len());
        let (routes, attention) = Routes::plan(device, self.attention, self.strategies, coded, &mut totals)?;
        let op = match integer {
            Some(strategies) => Op::IntegerAttention(IntegerAttention { attention, strategies }),
            None => Op::Attention(attention),
        };
        let kernels = totals.add("attend", Plan::new(device, (), &op)?);
        Ok(QuantizedPlan { descriptor: self, routes, kernels, totals })
    }
}

/// A [`QuantizedAttention`] with its compiled kernels.
pub type QuantizedAttentionPlan = QuantizedPlan<QuantizedAttention, Plan<()>>;

impl QuantizedAttentionPlan {
    /// Quantizes the operands that need it, and attends.
    pub fn run<T: Element>(
        &self,
        stream: &Stream,
        views: AttentionViews<'_, T, Operand<'_, T>>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (mut workspace, room) = self.totals.divide(workspace)?;
        let operands = [views.queries, views.keys, views.values];
        let ready = self.routes.run(stream, operands, room.as_view(), &mut workspace)?;
        let mut binder = self.kernels.bind();
        require_dtype::<T>(&binder, self.descriptor.attention.dtype)?;
        for ((index, role), ready) in (0..).zip([Role::Input, Role::Keys, Role::Values]).zip(ready) {
            match ready.codes {
                Some(codes) => codes.bind(&mut binder, index)?,
                None => _ = binder.add(role, ready.floats)?,
            }
        }
        binder
            .add(Role::Output, views.output.as_view())?
            .add_some(Role::LogSumExp, views.log_sum_exp.as_ref().map(ViewMut::as_view))?;
        views.extras.add_to(&mut binder)?.run_with(stream, &mut workspace)
    }
}
