//! What a projection does with its products before it stores them.

use super::Heads;
use crate::{Result, Rope, RowOrder, kv::KvFormat, require};

/// What a projection does with its products.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Epilogue {
    /// `output = product`.
    Store,
    /// `output += product`.
    Add,
    /// `output = activation(gate) * up`.
    Gate(Activation),
    /// Adds a bias, rotates Q and K, and stores Q, K and V.
    Qkv(QkvEpilogue),
}

/// The function applied to the gate.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x * sigmoid(x)`, which makes SwiGLU.
    Silu,
    /// GELU in its tanh form, which makes GeGLU: `x * sigmoid(GELU_SLOPE * (x + GELU_CUBIC * x³))`.
    Gelu,
}

/// `2 * sqrt(2 / π)`.
pub const GELU_SLOPE: f32 = 1.595_769_2;
/// The cubic coefficient of GELU's tanh form.
pub const GELU_CUBIC: f32 = 0.044_715;

/// What follows the Q, K and V products.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct QkvEpilogue {
    /// The shapes of Q, K and V.
    pub heads: Heads,
    /// Whether a bias is added.
    pub bias: bool,
    /// How Q and K are rotated, after the bias.
    pub rope: Option<Rope>,
    /// The format of the cache whose exact pools get K and V, or `None` for f32 outputs. A token whose position is past
    /// its page table, or whose page is not in the pool, is not cached.
    pub cache: Option<KvFormat>,
    /// The consecutive tokens that share a row of the page table: 1 when decoding, and all of them for a prompt.
    pub sequence_tokens: usize,
}

impl QkvEpilogue {
    /// The order in which the rows of matrix `index` (Q, K or V) are packed.
    pub const fn row_order(&self, index: usize) -> RowOrder {
        match self.rope {
            Some(rope) if index < 2 => rope.row_order(self.heads.dim),
            _ => RowOrder::Natural,
        }
    }
}

impl Epilogue {
    /// Checks that products of these widths suit the epilogue.
    pub fn validate(&self, op: &'static str, tokens: usize, rows: &[usize]) -> Result<()> {
        match self {
            Self::Store | Self::Add => require!(op, rows.len() == 1, "needs one matrix, not {}", rows.len()),
            Self::Gate(_) => require!(
                op,
                matches!(rows, [gate, up] if gate == up),
                "gate and up must have the same number of rows, not {rows:?}"
            ),
            Self::Qkv(QkvEpilogue { heads, rope, sequence_tokens: each, .. }) => {
                heads.validate(op)?;
                require!(
                    op,
                    *each > 0 && tokens.is_multiple_of(*each),
                    "{tokens} tokens do not make sequences of {each} each"
                );
                let widths = heads.widths();
                require!(op, rows == widths, "Q, K and V have {rows:?} rows, but {heads:?} needs {widths:?}");
                if let Some(Rope { rotary_dim, .. }) = *rope {
                    require!(
                        op,
                        (2..=heads.dim).contains(&rotary_dim) && rotary_dim.is_multiple_of(2),
                        "the rotary dimension must be even and from 2 to {}, not {rotary_dim}",
                        heads.dim
                    );
                }
            }
        }
        Ok(())
    }
}
