//! Attention's operands as 8- or 4-bit integers.

use super::{Algorithm, Attention, Extent, Keys, MAX_LENGTH, Queries};
use crate::{Result, kv::validate_transform, op::MAX_HEADS, require};

const OP: &str = "quantized attention";
/// A block that is centred is a multiple of this many tokens, so that no tile of a kernel has two means.
pub const CENTRED_STEP: usize = 128;
/// The most centred blocks in a sequence. Attention keeps a float for each token and each block of the other operand.
pub const MAX_CENTRED_BLOCKS: usize = 128;

/// The width of a code, which is signed. Two 4-bit codes share a byte, the first in its low bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Precision {
    /// From -128 to 127.
    Int8,
    /// From -8 to 7.
    Int4,
}

impl Precision {
    /// The bits of a code.
    #[inline]
    pub const fn bits(self) -> usize {
        if matches!(self, Self::Int8) { 8 } else { 4 }
    }

    /// The largest code. The smallest is one below its negative.
    #[inline]
    pub const fn largest(self) -> i32 {
        (1 << (self.bits() - 1)) - 1
    }
}

/// The elements that share a scale and a zero point.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Granularity {
    /// All of them.
    Tensor,
    /// One head of one token.
    Row,
    /// One head of this many consecutive tokens.
    Block(usize),
}

/// How a tensor is quantized. An element is `scale * (code - zero_point) + mean`, before any rotation is undone.
///
/// Quantizing rotates each row, takes each block's mean and subtracts it, and finds the least and the greatest of the
/// elements that share a scale. Symmetric: `scale = max|x| / largest`, with no zero point. Asymmetric: the least becomes
/// the smallest code and the greatest the largest, and the zero point is any real number. Codes round to the nearest
/// even. A scale below `f32::MIN_POSITIVE`, or under 2⁻²⁰ of `max|x|`, is raised to that.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Strategy {
    /// The width of a code.
    pub precision: Precision,
    /// What shares a scale.
    pub granularity: Granularity,
    /// Whether the zero point is 0.
    pub symmetric: bool,
    /// The consecutive tokens of a head that share a mean vector: a multiple of [`CENTRED_STEP`], which may be more than
    /// there are. `None` keeps no means.
    pub centring: Option<usize>,
    /// Whether rows are rotated by [`crate::turbo::transform`], which spreads outliers. Queries and keys must agree.
    pub rotated: bool,
}

impl Strategy {
    /// A centred block that holds any sequence.
    pub const WHOLE_SEQUENCE: usize = MAX_LENGTH;
    /// 8 bits for any operand: symmetric, with a scale for each row, and centred as a whole.
    pub const INT8: Self = Self {
        precision: Precision::Int8,
        granularity: Granularity::Row,
        symmetric: true,
        centring: Some(Self::WHOLE_SEQUENCE),
        rotated: false,
    };
    /// The default for 8-bit queries and keys, which is the fastest on a GPU: a row's scores with a block of keys need one
    /// factor and nothing added.
    pub const INT8_PAIR: [Self; 2] =
        [Self { centring: None, ..Self::INT8 }, Self { granularity: Granularity::Block(CENTRED_STEP), ..Self::INT8 }];
    /// The default for 4 bits, which also needs the rotation and zero points.
    pub const INT4: Self = Self { precision: Precision::Int4, symmetric: false, rotated: true, ..Self::INT8 };
}

/// A tensor's sizes with its strategy. Blocks count along the token axis, which in a packed tensor is all the sequences.
///
/// Everything is contiguous. Codes are by batch, token, head and dimension. Scales and zero points are f32, by batch,
/// token or block, and head, unless there is only one. Means are f32, by batch, block, head and dimension.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct QuantizedShape {
    /// The sizes. The dimension is a multiple of 16.
    pub extent: Extent,
    /// How it is quantized.
    pub strategy: Strategy,
}

impl QuantizedShape {
    /// The rows: a head of a token each.
    pub const fn rows(&self) -> usize {
        self.extent.batch.saturating_mul(self.extent.tokens).saturating_mul(self.extent.heads)
    }

    /// The bytes of the codes.
    pub const fn code_bytes(&self) -> usize {
        self.rows() * self.extent.dim * self.strategy.precision.bits() / 8
    }

    /// The scales.
    pub const fn scales(&self) -> usize {
        let Extent { batch, tokens, heads, .. } = self.extent;
        match self.strategy.granularity {
            Granularity::Tensor => 1,
            Granularity::Row => self.rows(),
            Granularity::Block(each) => batch * tokens.div_ceil(each) * heads,
        }
    }

    /// The zero points.
    pub const fn zero_points(&self) -> usize {
        if self.strategy.symmetric { 0 } else { self.scales() }
    }

    /// The centred blocks of one head of one batch entry, or 0.
    #[inline]
    pub const fn centred_blocks(&self) -> usize {
        match self.strategy.centring {
            Some(each) => self.extent.tokens.div_ceil(each),
            None => 0,
        }
    }

    /// The elements of the means.
    pub const fn means(&self) -> usize {
        self.extent.batch * self.centred_blocks() * self.extent.heads * self.extent.dim
    }

    /// Refuses a shape that has no meaning or is past a limit.
    pub fn validate(&self) -> Result<()> {
        let Self { extent, strategy } = *self;
        require!(OP, (1..=MAX_LENGTH).contains(&self.rows()), "a tensor must have 1 to {MAX_LENGTH} rows: {extent:?}");
        require!(OP, extent.heads <= MAX_HEADS, "there must be at most {MAX_HEADS} heads, not {}", extent.heads);
        validate_transform(OP, extent.dim)?;
        require!(OP, strategy.granularity != Granularity::Block(0), "a block must have at least one token");
        if let Some(each) = strategy.centring {
            require!(
                OP,
                each > 0 && each.is_multiple_of(CENTRED_STEP),
                "a centred block must be a positive multiple of {CENTRED_STEP} tokens, not {each}"
            );
            let blocks = self.centred_blocks();
            require!(
                OP,
                blocks <= MAX_CENTRED_BLOCKS,
                "{blocks} centred blocks are more than the limit of {MAX_CENTRED_BLOCKS}"
            );
        }
        Ok(())
    }
}

/// Attention whose queries and keys are quantized, and whose values and output are floats. The products of the codes are
/// integers, and the scales, zero points and means are applied to them in f32, so the scores are those of the operands
/// that the codes stand for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct IntegerAttention {
    /// Everything else. The strides of its queries and keys are not used.
    pub attention: Attention,
    /// The strategies of the queries and of the keys.
    pub strategies: [Strategy; 2],
}

impl IntegerAttention {
    /// The queries and the keys.
    pub fn shapes(&self) -> [QuantizedShape; 2] {
        [0, 1].map(|index| QuantizedShape { extent: self.attention.extents()[index], strategy: self.strategies[index] })
    }

    /// Refuses a call that has no meaning or is past a limit.
    pub fn validate(&self) -> Result<()> {
        let (attention, [queries, keys]) = (&self.attention, self.shapes());
        attention.validate()?;
        require!(OP, attention.algorithm == Algorithm::Flash, "only flash takes quantized operands");
        validate_dense(attention.keys)?;
        queries.validate()?;
        keys.validate()?;
        require!(
            OP,
            queries.strategy.rotated == keys.strategy.rotated,
            "queries and keys must both be rotated, or neither"
        );
        let packed = matches!(attention.queries, Queries::Packed(_)) || matches!(attention.keys, Keys::Packed(_));
        require!(
            OP,
            !packed || queries.centred_blocks().max(keys.centred_blocks()) <= 1,
            "packed tensors are centred as a whole, so their centred block must hold all their tokens"
        );
        Ok(())
    }
}

/// Refuses a layout in which keys and values cannot be quantized.
pub fn validate_dense(keys: Keys) -> Result<()> {
    require!(
        OP,
        matches!(keys, Keys::Each(_) | Keys::Packed(_)),
        "quantized keys and values cannot be padded or paged, since unused slots would set their scales: pack them"
    );
    Ok(())
}
