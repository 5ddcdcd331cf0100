//! What each op computes. The `flashweld` crate lowers its public descriptors to these, and back ends plan them.
//!
//! Activations are f32 with one token after another. [`crate::operand`] lists what each op reads and writes.

mod epilogue;
mod heads;
mod kernel;
mod projection;

pub(crate) use self::heads::{MAX_HEADS, validate_groups};
pub use self::{
    epilogue::{Activation, Epilogue, GELU_CUBIC, GELU_SLOPE, QkvEpilogue},
    heads::{Heads, MAX_HEAD_DIM},
    kernel::{MatmulKernel, Rounding, Tiling},
    projection::{InputForm, Projection},
};
use crate::{
    MatrixShape, Result,
    attention::{
        Attention, AttentionBackward, Dtype, MAX_LENGTH, Strides,
        quantized::{IntegerAttention, QuantizedShape},
        validate_scoring,
    },
    kv::{DecodeOptions, KvFormat, Recoding, validate_transform},
    layout::GROUP_CODES,
    require, require_count,
    sampling::Sampling,
};

/// The tokens of a KV-cache page.
pub const PAGE_TOKENS: usize = 64;
/// The position of a token that takes no part: it is not cached and sees no key.
pub const NO_POSITION: u32 = u32::MAX;
/// The most tokens in one call.
pub const MAX_TOKENS: usize = 1 << 20;
/// The most pages that one call recodes.
pub const MAX_JOBS: usize = 1 << 17;
/// The widest row of any op, and so the most rows or columns of a matrix.
pub(crate) const MAX_WIDTH: usize = 1 << 24;

/// An op with all its sizes.
#[derive(Debug, Clone, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "an op lives only while it is planned")]
pub enum Op {
    /// One to three matrices times one input, then an epilogue.
    Project(Projection),
    /// An epilogue alone, on products that are already in memory.
    Finish {
        /// The rows of each product.
        tokens: usize,
        /// The width of each product.
        rows: Vec<usize>,
        /// What becomes of the products.
        epilogue: Epilogue,
        /// The epsilon of an RMSNorm of each head of Q and K, before RoPE. That epilogue has no bias.
        head_norm: Option<f32>,
    },
    /// Floats to Q8_1. For each block of 32, `scale = max|x| / 127`, `code = round_ties_even(x * (1 / scale))` and
    /// `sum = scale * Σ code`. A block whose scale is below `f32::MIN_POSITIVE` becomes all zeros.
    Quantize {
        /// The rows of the input.
        tokens: usize,
        /// The elements of a row, a multiple of 32.
        width: usize,
    },
    /// `x * weight / sqrt(mean(x²) + epsilon)`.
    RmsNorm {
        /// The rows of the input.
        tokens: usize,
        /// The elements of a row.
        width: usize,
        /// What is added to the mean square.
        epsilon: f32,
        /// Whether the result is added to the output, and does not replace it.
        residual: bool,
    },
    /// Rounds each element to another type, to nearest. One of the two types is f32.
    Cast {
        /// The length of the input, and of the output.
        elements: usize,
        /// The input's type.
        from: Dtype,
        /// The output's type.
        to: Dtype,
    },
    /// Each token's query attends to cached keys `0..=position`. A token at [`NO_POSITION`] gets zeros, and one whose
    /// position is past its page table, or whose pages are not all in the pool, gets NaN.
    Attend {
        /// The tokens that have a query.
        tokens: usize,
        /// The heads of the queries and of the cache.
        heads: Heads,
        /// What the scores are multiplied by.
        scale: f32,
        /// The cache's format, and all else that shapes the call.
        options: DecodeOptions,
    },
    /// Moves pages between pools, by a list of [jobs](crate::kv::JOB_WORDS). One whose source or target is not in its
    /// pool is skipped, and a page of first tokens that is not in its pool counts as none.
    Recode {
        /// The length of the list.
        jobs: usize,
        /// The heads of a page.
        heads: Heads,
        /// How the cache codes keys and values.
        format: KvFormat,
        /// What a job does to its page.
        recoding: Recoding,
    },
    /// TurboQuant's rotation of each row, or its inverse.
    Transform {
        /// The rows of the input.
        rows: usize,
        /// The elements of a row.
        dim: usize,
        /// Whether it undoes the rotation.
        inverse: bool,
    },
    /// Attention for any number of queries.
    Attention(Attention),
    /// Its gradients.
    Backward(AttentionBackward),
    /// Attention over quantized queries and keys.
    IntegerAttention(IntegerAttention),
    /// From a strided tensor of floats to its quantized form, or back.
    QuantizeTensor {
        /// The tensor's extent, and how it is quantized.
        shape: QuantizedShape,
        /// The type of the floats.
        dtype: Dtype,
        /// The strides of the floats.
        strides: Strides,
        /// Whether it writes the floats that a quantized form stands for.
        inverse: bool,
    },
    /// Joins two partial attention outputs by their log-sum-exps. A part at -∞ adds nothing, whatever it holds.
    Merge {
        /// The type of the parts and of the output.
        dtype: Dtype,
        /// The rows of each part, with one log-sum-exp each.
        rows: usize,
        /// The elements of a row.
        dim: usize,
    },
    /// Looks up rows of a matrix as floats. A token past the last row gets NaN.
    Embed {
        /// The ids to look up.
        tokens: usize,
        /// The table's type and size.
        matrix: MatrixShape,
    },
    /// Draws a token from each row of logits, then adds one to the row's counter unless that is [`NO_POSITION`]. A
    /// row with any NaN or +∞, or with no logit above -∞, gives `u32::MAX`.
    Sample {
        /// The rows of logits.
        tokens: usize,
        /// The logits of a row.
        vocabulary: usize,
        /// How a token is drawn.
        sampling: Sampling,
    },
    /// Reads words as fast as the device can, to measure its bandwidth. The XOR of the [`SCAN_OUTPUTS`]
    /// output words is the XOR of the input.
    Scan {
        /// The 32-bit words of the input.
        words: usize,
    },
}

/// The output words of [`Op::Scan`], whose input is a multiple of this many.
pub const SCAN_OUTPUTS: usize = 4096;

impl Op {
    /// The name that errors use.
    pub const fn name(&self) -> &'static str {
        match self {
            Self::Project(Projection { epilogue: Epilogue::Gate(_), .. }) => "gate-up",
            Self::Project(Projection { epilogue: Epilogue::Qkv(_), .. }) => "QKV",
            Self::Project(_) => "matmul",
            Self::Finish { epilogue: Epilogue::Qkv(_), .. } => "RoPE",
            Self::Finish { .. } => "gate",
            Self::Quantize { .. } => "quantize",
            Self::RmsNorm { .. } => "RMSNorm",
            Self::Cast { .. } => "cast",
            Self::Attend { .. } => "decode attention",
            Self::Recode { .. } => "recode",
            Self::Transform { .. } => "transform",
            Self::Attention(_) => "attention",
            Self::Backward(_) => "attention backward",
            Self::IntegerAttention(_) => "quantized attention",
            Self::QuantizeTensor { inverse: false, .. } => "quantize tensor",
            Self::QuantizeTensor { inverse: true, .. } => "dequantize tensor",
            Self::Merge { .. } => "merge attention",
            Self::Embed { .. } => "embed",
            Self::Sample { .. } => "sample",
            Self::Scan { .. } => "scan",
        }
    }

    /// The tokens that the op works on, or 1 for an op that counts its work otherwise.
    pub const fn tokens(&self) -> usize {
        match *self {
            Self::Project(Projection { tokens, .. })
            | Self::Finish { tokens, .. }
            | Self::Quantize { tokens, .. }
            | Self::RmsNorm { tokens, .. }
            | Self::Attend { tokens, .. }
            | Self::Embed { tokens, .. }
            | Self::Sample { tokens, .. } => tokens,
            Self::Cast { .. }
            | Self::Recode { .. }
            | Self::Transform { .. }
            | Self::Attention(_)
            | Self::Backward(_)
            | Self::IntegerAttention(_)
            | Self::QuantizeTensor { .. }
            | Self::Merge { .. }
            | Self::Scan { .. } => 1,
        }
    }

    /// Refuses an op that has no meaning or is past a limit. Back ends see only ops that pass.
    pub fn validate(&self) -> Result<()> {
        let (op, tokens) = (self.name(), self.tokens());
        require_count(op, "tokens", tokens, MAX_TOKENS)?;
        match *self {
            Self::Project(ref projection) => projection.validate(op)?,
            Self::Finish { ref rows, epilogue, head_norm, .. } => {
                epilogue.validate(op, tokens, rows)?;
                validate_width(op, rows[0])?;
                let takes_norm = matches!(epilogue, Epilogue::Qkv(QkvEpilogue { bias: false, .. }));
                require!(op, takes_norm || head_norm.is_none(), "with head norms, the projection must add the bias");
                head_norm.map_or(Ok(()), |epsilon| validate_epsilon(op, epsilon))?;
            }
            Self::Quantize { width, .. } => {
                validate_width(op, width)?;
                require!(op, width.is_multiple_of(GROUP_CODES), "the width must be a multiple of 32, not {width}");
            }
            Self::RmsNorm { width, epsilon, .. } => {
                validate_width(op, width)?;
                validate_epsilon(op, epsilon)?;
            }
            Self::Cast { elements, from, to } => {
                require!(op, elements > 0, "there must be at least one element");
                let one_is_f32 = (from == Dtype::F32) != (to == Dtype::F32);
                require!(op, one_is_f32, "converts between f32 and a 16-bit type, not from {from:?} to {to:?}");
            }
            Self::Attend { heads, scale, options, .. } => {
                options.validate(op, tokens, heads)?;
                validate_scoring(op, scale, options.soft_cap)?;
            }
            Self::Recode { jobs, heads, format, recoding } => {
                format.validate(op, heads)?;
                require_count(op, "jobs", jobs, MAX_JOBS)?;
                require!(op, format.is_coded() || recoding == Recoding::Copy, "{format} has no coded pools");
            }
            Self::Transform { rows, dim, .. } => {
                require_count(op, "rows", rows, MAX_LENGTH)?;
                validate_transform(op, dim)?;
            }
            Self::Attention(ref attention) => attention.validate()?,
            Self::Backward(ref backward) => backward.validate()?,
            Self::IntegerAttention(ref integer) => integer.validate()?,
            Self::QuantizeTensor { shape, strides, inverse, .. } => {
                shape.validate()?;
                let extent = shape.extent;
                require!(
                    op,
                    !inverse || extent.is_disjoint(strides),
                    "the output's rows overlap: {extent:?} with {strides:?}"
                );
            }
            Self::Merge { rows, dim, .. } => {
                require_count(op, "rows", rows, MAX_LENGTH)?;
                require!(
                    op,
                    (1..=MAX_HEAD_DIM).contains(&dim),
                    "a row must have 1 to {MAX_HEAD_DIM} elements, not {dim}"
                );
            }
            Self::Embed { matrix, .. } => matrix.validate(op)?,
            Self::Sample { vocabulary, sampling, .. } => {
                validate_width(op, vocabulary)?;
                sampling.validate()?;
            }
            Self::Scan { words } => require!(
                op,
                words > 0 && words.is_multiple_of(SCAN_OUTPUTS),
                "the input must be a positive multiple of {SCAN_OUTPUTS} words, not {words}"
            ),
        }
        Ok(())
    }
}

fn validate_width(op: &'static str, width: usize) -> Result<()> {
    require!(op, (1..=MAX_WIDTH).contains(&width), "a row must have 1 to {MAX_WIDTH} elements, not {width}");
    Ok(())
}

fn validate_epsilon(op: &'static str, epsilon: f32) -> Result<()> {
    require!(op, epsilon.is_normal() && epsilon > 0.0, "RMSNorm's epsilon must be positive, not {epsilon}");
    Ok(())
}
