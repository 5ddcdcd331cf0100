//! What each op computes. The `flashweld` crate lowers its public descriptors to these, and back ends plan them.
//!
//! Activations are f32 with one token after another. [`crate::operand`] lists what each op reads and writes.

use crate::{
    MatrixShape, Result, Rope, RowOrder,
    attention::{
        Attention, AttentionBackward, Dtype, MAX_LENGTH, Strides,
        quantized::{IntegerAttention, QuantizedShape},
        validate_scoring,
    },
    kv::{DecodeOptions, KvFormat, Recoding, validate_transform},
    layout::GROUP_CODES,
    require,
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
/// The largest head dimension.
pub const MAX_HEAD_DIM: usize = 512;
/// The most heads.
pub(crate) const MAX_HEADS: usize = 1 << 12;
/// The widest row of any op, and so the most rows or columns of a matrix.
pub(crate) const MAX_WIDTH: usize = 1 << 24;

/// An op with all its sizes.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs, reason = "`tokens` and `width` are the rows and the row length of the input")]
#[allow(clippy::large_enum_variant, reason = "an op lives only while it is planned")]
pub enum Op {
    /// One to three matrices times one input, then an epilogue.
    Project(Projection),
    /// An epilogue alone, on products that are already in memory. `rows[i]` is the width of product `i`.
    /// `head_norm` is the epsilon of an RMSNorm of each head of Q and K, before RoPE. That epilogue has no bias.
    Finish { tokens: usize, rows: Vec<usize>, epilogue: Epilogue, head_norm: Option<f32> },
    /// Floats to Q8_1. For each block of 32, `scale = max|x| / 127`, `code = round_ties_even(x * (1 / scale))` and
    /// `sum = scale * Σ code`. A block whose scale is below `f32::MIN_POSITIVE` becomes all zeros.
    Quantize { tokens: usize, width: usize },
    /// `x * weight / sqrt(mean(x²) + epsilon)`, which `residual` adds to the output.
    RmsNorm { tokens: usize, width: usize, epsilon: f32, residual: bool },
    /// Rounds each element to another type, to nearest. One of the two types is f32.
    Cast { elements: usize, from: Dtype, to: Dtype },
    /// Each token's query attends to cached keys `0..=position`. A token at [`NO_POSITION`] gets zeros, and one whose
    /// position is past its page table, or whose pages are not all in the pool, gets NaN.
    Attend { tokens: usize, heads: Heads, scale: f32, options: DecodeOptions },
    /// Moves pages between pools, by a list of [jobs](crate::kv::JOB_WORDS). One whose source or target is not in its
    /// pool is skipped, and a page of first tokens that is not in its pool counts as none.
    Recode { jobs: usize, heads: Heads, format: KvFormat, recoding: Recoding },
    /// TurboQuant's rotation of each row, or its inverse.
    Transform { rows: usize, dim: usize, inverse: bool },
    /// Attention for any number of queries.
    Attention(Attention),
    /// Its gradients.
    Backward(AttentionBackward),
    /// Attention over quantized queries and keys.
    IntegerAttention(IntegerAttention),
    /// From a strided tensor of `dtype` to its quantized form, or, if `inverse`, from that to the floats that it stands for.
    QuantizeTensor { shape: QuantizedShape, dtype: Dtype, strides: Strides, inverse: bool },
    /// Joins two partial attention outputs by their log-sum-exps. A part at -∞ adds nothing, whatever it holds.
    Merge { dtype: Dtype, rows: usize, dim: usize },
    /// Looks up rows of a matrix as floats. A token past the last row gets NaN.
    Embed { tokens: usize, matrix: MatrixShape },
    /// Draws a token from each row of logits, then adds one to the row's counter unless that is [`NO_POSITION`]. A
    /// row with any NaN or +∞, or with no logit above -∞, gives `u32::MAX`.
    Sample { tokens: usize, vocabulary: usize, sampling: Sampling },
    /// Reads `words` words as fast as the device can, to measure its bandwidth. The XOR of the [`SCAN_OUTPUTS`]
    /// output words is the XOR of the input.
    Scan { words: usize },
}

/// The output words of [`Op::Scan`], whose input is a multiple of this many.
pub const SCAN_OUTPUTS: usize = 4096;

/// Matrices of equal width times the same activations, which the kernel may round as its [`Rounding`] says.
#[derive(Debug, Clone, PartialEq)]
pub struct Projection {
    /// The columns of activations.
    pub tokens: usize,
    /// One matrix, gate and up, or Q, K and V, as the epilogue needs.
    pub matrices: Vec<MatrixShape>,
    /// The form of the activations.
    pub input: InputForm,
    /// What becomes of the products.
    pub epilogue: Epilogue,
    /// Which kernel to use.
    pub kernel: MatmulKernel,
}

/// The form in which a projection gets its activations.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum InputForm {
    /// f32.
    Float,
    /// f32, which goes through RMSNorm first.
    Normed {
        /// Added to the mean square.
        epsilon: f32,
    },
    /// Q8_1 codes and scales, as the quantize op writes them. Only quantized matrices take them.
    Quantized,
}

/// The kernel of a matmul.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MatmulKernel {
    /// The fastest that the device has.
    #[default]
    Auto,
    /// The kernel for a few tokens, which streams the weights once for every four. On the CPU it is `Auto`.
    Streaming,
    /// The kernel on a GPU's matrix instructions. A tiling that the device does not offer is refused.
    Tiled(Tiling),
    /// The kernel that needs no special hardware, which GPUs older than NVIDIA's Hopper get. On the CPU it is `Auto`.
    Portable,
    /// A baseline for benchmarks: one thread an output, one weight at a time, with activations left as floats.
    Naive,
}

/// How [`MatmulKernel::Tiled`] divides its work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The weight rows of a tile.
    pub rows: usize,
    /// The tokens of a tile.
    pub tokens: usize,
    /// The multiprocessors that divide among them the columns of the tiles that do not fill a wave.
    pub sharers: usize,
}

/// What a projection's kernel rounds before it multiplies. Sums are always f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Rounding {
    /// Nothing.
    None,
    /// Quantized matrices multiply the Q8_1 form of the activations, and float matrices the floats.
    Q8_1,
    /// Each token is scaled by a power of two, which puts its largest activation in [2¹⁴, 2¹⁵), and is rounded to f16.
    /// A group's scale and minimum are rounded to f16, and so is each weight that is made of them. So they must
    /// be within ±65,504.
    F16,
    /// The same scaling, with activations rounded to bf16. All the matrices are BF16, and stay exact.
    BF16,
}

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

/// The heads of grouped-query attention. Query head `h` reads KV head `h / (query / kv)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Heads {
    /// The query heads, a multiple of `kv`.
    pub query: usize,
    /// The key and value heads.
    pub kv: usize,
    /// The elements of a head: even, and at most 512.
    pub dim: usize,
}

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

impl Heads {
    /// The query heads that share a KV head.
    pub const fn group(&self) -> usize {
        self.query / self.kv
    }

    /// The elements of Q, K and V for one token.
    pub const fn widths(&self) -> [usize; 3] {
        [self.query * self.dim, self.kv * self.dim, self.kv * self.dim]
    }

    /// The elements of one page of keys, or of values.
    pub const fn page_elements(&self) -> usize {
        self.kv * PAGE_TOKENS * self.dim
    }

    /// Refuses head counts and dimensions that no kernel takes.
    pub fn validate(&self, op: &'static str) -> Result<()> {
        let Self { query, kv, dim } = *self;
        require!(op, (1..=MAX_HEADS).contains(&query), "there must be 1 to {MAX_HEADS} query heads, not {query}");
        validate_groups(op, query, kv)?;
        require!(
            op,
            (2..=MAX_HEAD_DIM).contains(&dim) && dim.is_multiple_of(2),
            "the head dimension must be even and from 2 to {MAX_HEAD_DIM}, not {dim}"
        );
        Ok(())
    }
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

impl Projection {
    /// The width of the input.
    pub fn columns(&self) -> usize {
        self.matrices[0].columns
    }

    /// The rows of each matrix.
    pub fn rows(&self) -> Vec<usize> {
        self.matrices.iter().map(|matrix| matrix.rows).collect()
    }

    fn validate(&self, op: &'static str) -> Result<()> {
        self.epilogue.validate(op, self.tokens, &self.rows())?;
        for matrix in &self.matrices {
            matrix.validate(op)?;
            let (columns, first) = (matrix.columns, self.columns());
            require!(op, columns == first, "the matrices must be equally wide, not {first} and {columns}");
            require!(
                op,
                matrix.weight_type.is_quantized() || self.input != InputForm::Quantized,
                "{} weights take float activations, not quantized ones",
                matrix.weight_type
            );
        }
        if let InputForm::Normed { epsilon } = self.input {
            validate_epsilon(op, epsilon)?;
        }
        require!(
            op,
            self.kernel != MatmulKernel::Naive || (self.input, self.epilogue) == (InputForm::Float, Epilogue::Store),
            "the naive kernel takes float activations and fuses nothing"
        );
        Ok(())
    }
}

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
        require!(op, (1..=MAX_TOKENS).contains(&tokens), "there must be 1 to {MAX_TOKENS} tokens, not {tokens}");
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
                require!(op, (1..=MAX_JOBS).contains(&jobs), "there must be 1 to {MAX_JOBS} jobs, not {jobs}");
                require!(op, format.is_coded() || recoding == Recoding::Copy, "{format} has no coded pools");
            }
            Self::Transform { rows, dim, .. } => {
                require!(op, (1..=MAX_LENGTH).contains(&rows), "there must be 1 to {MAX_LENGTH} rows, not {rows}");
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
                require!(op, (1..=MAX_LENGTH).contains(&rows), "there must be 1 to {MAX_LENGTH} rows, not {rows}");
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

pub(crate) fn validate_groups(op: &'static str, query: usize, kv: usize) -> Result<()> {
    require!(op, kv > 0 && query.is_multiple_of(kv), "{query} query heads do not divide among {kv} KV heads");
    Ok(())
}

fn validate_width(op: &'static str, width: usize) -> Result<()> {
    require!(op, (1..=MAX_WIDTH).contains(&width), "a row must have 1 to {MAX_WIDTH} elements, not {width}");
    Ok(())
}

fn validate_epsilon(op: &'static str, epsilon: f32) -> Result<()> {
    require!(op, epsilon.is_normal() && epsilon > 0.0, "RMSNorm's epsilon must be positive, not {epsilon}");
    Ok(())
}
