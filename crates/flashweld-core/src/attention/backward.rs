//! The gradients of an attention call.

use super::{Algorithm, Attention, Extent, Keys, MaskKind, OP, Strides, Switch};
use crate::{Result, operand::MAX_ELEMENTS, require};

/// The strides of each gradient of a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct GradientStrides {
    /// Those of the queries' gradient.
    pub queries: Strides,
    /// Those of the keys' gradient.
    pub keys: Strides,
    /// Those of the values' gradient.
    pub values: Strides,
    /// Those of the output's gradient.
    pub output: Strides,
}

/// From the gradient of an attention call's output to those of its queries, keys and values. The probabilities are
/// computed again from the log-sum-exp, so memory is linear in the lengths, and every run gives the same bits
/// unless it is `unordered`.
///
/// A query that sees no key, a key that no query sees, and a padded slot get zeros. Packed tokens that belong to no
/// sequence are not written.
///
/// `flashweld::Plan::attention_backward` plans it, and has an example.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AttentionBackward {
    /// The forward call, which wrote its log-sum-exp. Its keys are not paged, and its algorithm is flash. Its
    /// `subtiling` and `pipelining` apply to the work on the queries' gradient and to that on the keys' and values'.
    pub forward: Attention,
    /// The layout of the gradients. `None` is contiguous and [token-major](Extent::token_major).
    pub strides: Option<GradientStrides>,
    /// Whether the gradient of the bias is written: contiguous, in the call's type, by sequence, head, and the queries
    /// and keys that the mask covers. Where the bias broadcasts, its own gradient is the sum over those axes.
    pub bias: bool,
    /// Whether the f32 gradient of each head's sink is written.
    pub sinks: bool,
    /// Whether a GPU computes all three gradients in one kernel, where it has one for the call. That is faster on long
    /// sequences, and takes a workspace of an f32 copy of the queries.
    pub one_pass: Switch,
    /// Lets that kernel sum the queries' gradient in any order, which is faster, and changes last bits from run to run.
    pub unordered: bool,
}

impl AttentionBackward {
    /// The gradients of the queries, keys and values, all contiguous.
    pub const fn new(forward: Attention) -> Self {
        Self { forward, strides: None, bias: false, sinks: false, one_pass: Switch::Auto, unordered: false }
    }

    /// The strides of the gradients of the queries, keys, values and output.
    pub fn gradient_strides(&self) -> [Strides; 4] {
        let [queries, keys, values, output, _] = self.forward.extents();
        match self.strides {
            Some(GradientStrides { queries, keys, values, output }) => [queries, keys, values, output],
            None => [queries, keys, values, output].map(Extent::token_major),
        }
    }

    /// The elements of the bias's gradient, or 0 without one.
    pub fn bias_elements(&self) -> usize {
        let Attention { batch, heads, mask, .. } = self.forward;
        mask.filter(|_| self.bias).map_or(0, |mask| mask.covers.into_iter().fold(batch * heads, usize::saturating_mul))
    }

    /// Refuses a call that has no meaning or is past a limit.
    pub fn validate(&self) -> Result<()> {
        let forward = &self.forward;
        forward.validate()?;
        require!(OP, forward.log_sum_exp, "the backward pass needs a forward call with `log_sum_exp`");
        require!(OP, !matches!(forward.keys, Keys::Paged { .. }), "paged keys have no backward pass");
        require!(OP, forward.algorithm == Algorithm::Flash, "only flash has a backward pass");
        let has_bias = forward.mask.is_some_and(|mask| mask.kind == MaskKind::Bias);
        require!(OP, has_bias || !self.bias, "the gradient of a bias was asked for, but the call has no bias");
        require!(OP, forward.sinks || !self.sinks, "the gradient of the sinks was asked for, but the call has none");
        let keys = forward.extents()[1];
        let key_rows = (keys.batch * keys.tokens + forward.batch).saturating_mul(keys.heads);
        require!(OP, key_rows <= MAX_ELEMENTS / 16, "the backward pass takes at most 2²⁸ keys × KV heads");
        for ((name, extent), strides) in
            ["queries", "keys", "values"].into_iter().zip(forward.extents()).zip(self.gradient_strides())
        {
            require!(
                OP,
                extent.is_disjoint(strides),
                "the gradient of the {name} overlaps itself: {extent:?} with {strides:?}"
            );
        }
        Ok(())
    }
}
