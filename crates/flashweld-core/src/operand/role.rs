//! The names of an op's operands.

/// What an operand is to its op.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    /// Activations, queries or logits, or the words to scan.
    Input,
    /// Q8_1 codes: i8, by token and column.
    Codes,
    /// Q8_1 scale and sum: two f32s, by token and block.
    CodeScales,
    /// RMSNorm's f32 weight. For head norms it is that of a head of Q and then that of K, in natural order.
    Norm,
    /// Packed matrix 0, 1 or 2. For [`crate::op::Op::Finish`] it is that matrix's f32 product, by token and natural row.
    Matrix(u8),
    /// The f32 biases of Q, K and V end to end, in natural row order, or attention's bias.
    Bias,
    /// [`crate::rope_turns`] of each rotated pair.
    Turns,
    /// A u32 for each token: its position, or the counter of its draw.
    Positions,
    /// u32 page numbers: an equally long row for each token, or for each sequence.
    PageTable,
    /// u32 token ids.
    Tokens,
    /// A u32 for each row of logits, which selects its noise.
    Seeds,
    /// Results, or Q, or the words of a scan.
    Output,
    /// The keys, or their pool.
    Keys,
    /// The values, or their pool.
    Values,
    /// A second pool of keys: the coded one beside the exact one, or the target of recoding.
    OtherKeys,
    /// The same for values.
    OtherValues,
    /// The page table of the coded pools.
    CodedTable,
    /// The u32 page numbers of each job of recoding.
    Jobs,
    /// The f32 logarithm of each softmax's denominator.
    LogSumExp,
    /// The u32 start of each sequence's packed queries, and the end of the last.
    QueryOffsets,
    /// The same for packed keys.
    KeyOffsets,
    /// The u32 length of each sequence's padded or paged keys.
    KeyLengths,
    /// The bytes of a boolean mask.
    Mask,
    /// ALiBi's f32 slope for each head.
    Slopes,
    /// The f32 sink of each head.
    Sinks,
    /// Partial output 0 or 1.
    Part(u8),
    /// Its f32 log-sum-exp.
    PartLogSumExp(u8),
    /// Activations as a kernel's first launch leaves them for its second, in the scratch memory.
    Staged,
    /// The f32 that each staged token's products must be multiplied by.
    Factors,
    /// The gradient of the queries, keys, values or output: 0 to 3.
    Gradient(u8),
    /// The gradient of the bias.
    BiasGradient,
    /// The f32 gradient of each sink.
    SinkGradient,
    /// A part of quantized tensor 0 or 1.
    Quantized(u8, QuantizedPart),
    /// What a kernel's first launches find for each query, in the scratch memory.
    RowTerms,
    /// The same for each key.
    ColumnTerms,
    /// Bytes with any content, as many as the kernel asked for.
    Scratch,
    /// u32s that are zero before a launch, and that it leaves zero.
    Counters,
}

/// The arrays of a quantized tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum QuantizedPart {
    /// The signed codes.
    Codes,
    /// The f32 scales.
    Scales,
    /// The f32 zero point of each scale.
    ZeroPoints,
    /// The f32 mean of each centred block.
    Means,
}

impl Role {
    pub(crate) const COUNT: usize = 51;

    pub(crate) const fn slot(self) -> usize {
        match self {
            Self::Matrix(index) => index as usize,
            Self::Input => 3,
            Self::Codes => 4,
            Self::CodeScales => 5,
            Self::Norm => 6,
            Self::Bias => 7,
            Self::Turns => 8,
            Self::Positions => 9,
            Self::PageTable => 10,
            Self::Tokens => 11,
            Self::Output => 12,
            Self::Keys => 13,
            Self::Values => 14,
            Self::Scratch => 15,
            Self::Counters => 16,
            Self::LogSumExp => 17,
            Self::QueryOffsets => 18,
            Self::KeyOffsets => 19,
            Self::KeyLengths => 20,
            Self::Mask => 21,
            Self::Slopes => 22,
            Self::Sinks => 23,
            Self::Part(index) => 24 + index as usize,
            Self::PartLogSumExp(index) => 26 + index as usize,
            Self::Staged => 28,
            Self::Factors => 29,
            Self::Seeds => 30,
            Self::OtherKeys => 31,
            Self::OtherValues => 32,
            Self::CodedTable => 33,
            Self::Jobs => 34,
            Self::Gradient(index) => 35 + index as usize,
            Self::BiasGradient => 39,
            Self::SinkGradient => 40,
            Self::Quantized(index, part) => 41 + 4 * index as usize + part as usize,
            Self::RowTerms => 49,
            Self::ColumnTerms => 50,
        }
    }

    /// The name that errors use.
    pub const fn name(self) -> &'static str {
        const NAMES: [&str; Role::COUNT] = [
            "first matrix",
            "second matrix",
            "third matrix",
            "input",
            "codes",
            "scales",
            "norm",
            "bias",
            "frequencies",
            "positions",
            "page_table",
            "tokens",
            "output",
            "keys",
            "values",
            "workspace",
            "workspace counters",
            "log_sum_exp",
            "query_offsets",
            "key_offsets",
            "key_lengths",
            "mask",
            "slopes",
            "sinks",
            "first part",
            "second part",
            "first part's log-sum-exp",
            "second part's log-sum-exp",
            "staged activations",
            "staged factors",
            "seeds",
            "coded or target keys",
            "coded or target values",
            "coded page_table",
            "jobs",
            "gradient of the queries",
            "gradient of the keys",
            "gradient of the values",
            "gradient of the output",
            "gradient of the bias",
            "gradient of the sinks",
            "codes",
            "scales",
            "zero points",
            "means",
            "keys' codes",
            "keys' scales",
            "keys' zero points",
            "keys' means",
            "row terms",
            "column terms",
        ];
        NAMES[self.slot()]
    }
}
