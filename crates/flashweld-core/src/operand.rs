//! The memory that each op reads and writes, and the one place where it is checked.

use std::{ops::Index, sync::Arc};

pub use crate::role::{QuantizedPart, Role};
use crate::{
    Error, Result,
    attention::{Attention, AttentionBackward, Keys, MaskKind, Queries, quantized::QuantizedShape},
    backend::Memory,
    kv::{JOB_WORDS, KvFormat, Side},
    layout::GROUP_CODES,
    op::{Epilogue, Heads, InputForm, Op, QkvEpilogue, SCAN_OUTPUTS},
};

/// The bytes of [`Role::Counters`].
pub const COUNTER_BYTES: usize = 16384;
/// The most elements in one operand, so that GPU kernels can index with 32 bits. Weights count 16 bytes as one.
pub const MAX_ELEMENTS: usize = u32::MAX as usize;

/// A range of device memory, which it keeps alive.
#[derive(Clone)]
pub struct Span {
    /// The allocation.
    pub memory: Arc<dyn Memory>,
    /// The first byte within it.
    pub offset: usize,
    /// The length.
    pub bytes: usize,
}

impl Span {
    /// The address of the first byte, on devices that have addresses.
    pub fn address(&self) -> u64 {
        self.memory.address() + self.offset as u64
    }

    /// A part of the span.
    ///
    /// # Panics
    /// If the part is not inside it.
    pub fn part(&self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes, "bytes {offset}+{bytes} are outside a span of {}", self.bytes);
        Self { memory: self.memory.clone(), offset: self.offset + offset, bytes }
    }
}

/// The spans of one call, by role. Indexing panics on a role that the op does not have.
#[derive(Clone)]
pub struct Operands([Option<Span>; Role::COUNT]);

impl Default for Operands {
    fn default() -> Self {
        Self([const { None }; Role::COUNT])
    }
}

impl Operands {
    /// Gives a role its span.
    pub fn set(&mut self, role: Role, span: Span) {
        self.0[role.slot()] = Some(span);
    }

    /// The span of a role, if the call has one.
    pub fn get(&self, role: Role) -> Option<&Span> {
        self.0[role.slot()].as_ref()
    }
}

impl Index<Role> for Operands {
    type Output = Span;

    fn index(&self, role: Role) -> &Span {
        self.get(role).unwrap_or_else(|| panic!("the call has no `{}`", role.name()))
    }
}

/// What an op needs of one operand.
#[derive(Debug, Clone, Copy)]
pub struct Need {
    /// Which operand.
    pub role: Role,
    element_bytes: usize,
    elements: usize,
    fit: Fit,
}

/// How an operand's length compares with what is needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fit {
    Exactly,
    /// Pools and page tables are any positive multiple of it.
    Multiple,
    /// A strided tensor may end before its view does.
    AtLeast,
}

impl Need {
    fn exactly(role: Role, element_bytes: usize, elements: usize) -> Self {
        Self { role, element_bytes, elements, fit: Fit::Exactly }
    }

    fn words(role: Role, elements: usize) -> Self {
        Self::exactly(role, 4, elements)
    }

    fn repeated(self) -> Self {
        Self { fit: Fit::Multiple, ..self }
    }

    fn at_least(role: Role, element_bytes: usize, elements: usize) -> Self {
        Self { role, element_bytes, elements, fit: Fit::AtLeast }
    }

    /// The pages of a pool whose span has passed [`Need::check`].
    pub fn pages(&self, span: &Span) -> Option<usize> {
        (self.fit == Fit::Multiple).then(|| span.bytes / (self.element_bytes * self.elements))
    }

    /// Refuses a length that the op's sizes make too long to index.
    pub fn check_limit(&self, op: &'static str) -> Result<()> {
        self.within_limit(op, self.elements)
    }

    /// Checks the length of the operand.
    pub fn check(&self, op: &'static str, span: &Span) -> Result<()> {
        let (operand, expected, actual) = (self.role.name(), self.elements, span.bytes / self.element_bytes);
        match self.fit {
            Fit::Exactly if actual == expected => Ok(()),
            Fit::AtLeast if actual >= expected => Ok(()),
            Fit::Multiple if actual > 0 && actual.is_multiple_of(expected) => self.within_limit(op, actual),
            Fit::Multiple => {
                let reason = format!("has {actual} elements, but needs a positive multiple of {expected}");
                Err(Error::Operand { op, operand, reason })
            }
            Fit::Exactly | Fit::AtLeast => Err(Error::Length { op, operand, expected, actual }),
        }
    }

    fn within_limit(&self, op: &'static str, elements: usize) -> Result<()> {
        if elements > MAX_ELEMENTS {
            let reason = format!("has {elements} elements, and the limit is {MAX_ELEMENTS}");
            return Err(Error::Operand { op, operand: self.role.name(), reason });
        }
        Ok(())
    }
}

impl Op {
    /// Every operand of a valid op, apart from its workspace.
    pub fn needs(&self) -> Vec<Need> {
        let tokens = self.tokens();
        let floats = |role, width: usize| Need::words(role, tokens * width);
        let codes = |width| {
            vec![Need::exactly(Role::Codes, 1, tokens * width), floats(Role::CodeScales, width / GROUP_CODES * 2)]
        };
        let packed =
            |index, matrix: &crate::MatrixShape| Need::exactly(Role::Matrix(index), 16, matrix.packed_bytes() / 16);
        match *self {
            Self::Project(ref projection) => {
                let columns = projection.columns();
                let mut needs = match projection.input {
                    InputForm::Float => vec![floats(Role::Input, columns)],
                    InputForm::Normed { .. } => vec![floats(Role::Input, columns), Need::words(Role::Norm, columns)],
                    InputForm::Quantized => codes(columns),
                };
                needs.extend((0..).zip(&projection.matrices).map(|(index, matrix)| packed(index, matrix)));
                [needs, epilogue_needs(projection.epilogue, tokens, projection.matrices[0].rows)].concat()
            }
            Self::Finish { ref rows, epilogue, head_norm, .. } => {
                let mut needs = epilogue_needs(epilogue, tokens, rows[0]);
                needs.extend((0..).zip(rows).map(|(index, &width)| floats(Role::Matrix(index), width)));
                if let (Epilogue::Qkv(qkv), Some(_)) = (epilogue, head_norm) {
                    needs.push(Need::words(Role::Norm, 2 * qkv.heads.dim));
                }
                needs
            }
            Self::Quantize { width, .. } => [vec![floats(Role::Input, width)], codes(width)].concat(),
            Self::RmsNorm { width, .. } => {
                vec![floats(Role::Input, width), Need::words(Role::Norm, width), floats(Role::Output, width)]
            }
            Self::Cast { elements, from, to } => {
                vec![
                    Need::exactly(Role::Input, from.bytes(), elements),
                    Need::exactly(Role::Output, to.bytes(), elements),
                ]
            }
            Self::Attend { heads, options, .. } => {
                let (width, sequences) = (heads.widths()[0], tokens / options.sequence_tokens);
                let mut needs =
                    vec![floats(Role::Input, width), floats(Role::Output, width), floats(Role::Positions, 1)];
                needs.extend(cache_needs(options.format, heads, sequences));
                if options.format.is_coded() {
                    needs.extend(pool_needs(POOLS[1], options.format, heads));
                    needs.push(Need::words(Role::CodedTable, sequences).repeated());
                }
                needs.extend(options.sinks.then(|| Need::words(Role::Sinks, heads.query)));
                needs
            }
            Self::Recode { jobs, heads, format, recoding } => (POOLS.into_iter().zip(recoding.formats(format)))
                .flat_map(|(roles, format)| pool_needs(roles, format, heads))
                .chain([Need::words(Role::Jobs, jobs * JOB_WORDS)])
                .collect(),
            Self::Transform { rows, dim, .. } => {
                [Role::Input, Role::Output].map(|role| Need::words(role, rows * dim)).into()
            }
            Self::Attention(ref attention) => attention_needs(attention),
            Self::Backward(ref backward) => backward_needs(backward),
            Self::IntegerAttention(ref integer) => {
                let floats = attention_needs(&integer.attention).into_iter();
                let quantized = (0..).zip(integer.shapes()).flat_map(|(index, shape)| quantized_needs(index, shape));
                floats.filter(|need| !matches!(need.role, Role::Input | Role::Keys)).chain(quantized).collect()
            }
            Self::QuantizeTensor { shape, dtype, strides, inverse } => {
                let role = if inverse { Role::Output } else { Role::Input };
                quantized_needs(0, shape)
                    .chain([Need::at_least(role, dtype.bytes(), shape.extent.span(strides))])
                    .collect()
            }
            Self::Merge { dtype, rows, dim } => {
                let outputs = [Role::Part(0), Role::Part(1), Role::Output]
                    .map(|role| Need::exactly(role, dtype.bytes(), rows * dim));
                let statistics = [Role::PartLogSumExp(0), Role::PartLogSumExp(1), Role::LogSumExp]
                    .map(|role| Need::words(role, rows));
                [outputs, statistics].concat()
            }
            Self::Embed { matrix, .. } => {
                vec![packed(0, &matrix), floats(Role::Tokens, 1), floats(Role::Output, matrix.columns)]
            }
            Self::Sample { vocabulary, .. } => {
                let words = [Role::Seeds, Role::Positions, Role::Tokens].map(|role| floats(role, 1));
                [&[floats(Role::Input, vocabulary)], &words[..]].concat()
            }
            Self::Scan { words } => vec![Need::words(Role::Input, words), Need::words(Role::Output, SCAN_OUTPUTS)],
        }
    }
}

fn attention_needs(attention: &Attention) -> Vec<Need> {
    let Attention { batch, heads, .. } = *attention;
    let (bytes, extents, strides) = (attention.dtype.bytes(), attention.extents(), attention.tensor_strides());
    let tensor = |index: usize, role, bytes| Need::at_least(role, bytes, extents[index].span(strides[index]));
    let roles = [Role::Input, Role::Keys, Role::Values, Role::Output];
    let mut needs: Vec<_> = roles.into_iter().enumerate().map(|(index, role)| tensor(index, role, bytes)).collect();
    needs.extend(attention.log_sum_exp.then(|| tensor(4, Role::LogSumExp, 4)));
    needs.extend(matches!(attention.queries, Queries::Packed(_)).then(|| Need::words(Role::QueryOffsets, batch + 1)));
    match attention.keys {
        Keys::Each(_) => {}
        Keys::Padded(_) => needs.push(Need::words(Role::KeyLengths, batch)),
        Keys::Packed(_) => needs.push(Need::words(Role::KeyOffsets, batch + 1)),
        Keys::Paged { table_width, .. } => {
            needs.extend([Need::words(Role::KeyLengths, batch), Need::words(Role::PageTable, batch * table_width)]);
        }
    }
    needs.extend(attention.mask.map(|mask| match mask.kind {
        MaskKind::Boolean => Need::at_least(Role::Mask, 1, attention.mask_span(&mask)),
        MaskKind::Bias => Need::at_least(Role::Bias, bytes, attention.mask_span(&mask)),
    }));
    needs.extend(attention.alibi.then(|| Need::words(Role::Slopes, heads)));
    needs.extend(attention.sinks.then(|| Need::words(Role::Sinks, heads)));
    needs.extend(attention.dropout.map(|_| Need::words(Role::Seeds, 2)));
    needs
}

fn backward_needs(backward: &AttentionBackward) -> Vec<Need> {
    let forward = &backward.forward;
    let (bytes, mut needs) = (forward.dtype.bytes(), attention_needs(forward));
    let gradients = (0..).zip(forward.extents()).zip(backward.gradient_strides());
    needs.extend(
        gradients.map(|((index, extent), strides)| Need::at_least(Role::Gradient(index), bytes, extent.span(strides))),
    );
    needs.extend(backward.bias.then(|| Need::exactly(Role::BiasGradient, bytes, backward.bias_elements())));
    needs.extend(backward.sinks.then(|| Need::words(Role::SinkGradient, forward.heads)));
    needs
}

fn quantized_needs(index: u8, shape: QuantizedShape) -> impl Iterator<Item = Need> {
    let role = |part| Role::Quantized(index, part);
    let needs = [
        Need::exactly(role(QuantizedPart::Codes), 1, shape.code_bytes()),
        Need::words(role(QuantizedPart::Scales), shape.scales()),
        Need::words(role(QuantizedPart::ZeroPoints), shape.zero_points()),
        Need::words(role(QuantizedPart::Means), shape.means()),
    ];
    needs.into_iter().filter(|need| need.elements > 0)
}

fn epilogue_needs(epilogue: Epilogue, tokens: usize, rows: usize) -> Vec<Need> {
    let mut needs = vec![Need::words(Role::Output, tokens * rows)];
    if let Epilogue::Qkv(QkvEpilogue { heads, bias, rope, cache, sequence_tokens }) = epilogue {
        needs.extend(bias.then(|| Need::words(Role::Bias, heads.widths().iter().sum())));
        needs.extend(rope.map(|rope| Need::words(Role::Turns, rope.rotary_dim / 2)));
        needs.extend((cache.is_some() || rope.is_some()).then(|| Need::words(Role::Positions, tokens)));
        if let Some(format) = cache {
            needs.extend(cache_needs(format, heads, tokens / sequence_tokens));
        } else {
            needs.extend([Role::Keys, Role::Values].map(|role| Need::words(role, tokens * heads.widths()[1])));
        }
    }
    needs
}

/// The pairs of pools, which must each have the same number of pages. The caller checks that.
pub const POOLS: [[Role; 2]; 2] = [[Role::Keys, Role::Values], [Role::OtherKeys, Role::OtherValues]];

/// Pools count two bytes as an element.
fn pool_needs(roles: [Role; 2], format: KvFormat, heads: Heads) -> [Need; 2] {
    Side::BOTH.map(|side| Need::exactly(roles[side as usize], 2, format.page_bytes(side, heads) / 2).repeated())
}

fn cache_needs(format: KvFormat, heads: Heads, sequences: usize) -> [Need; 3] {
    let [keys, values] = pool_needs(POOLS[0], format.exact(), heads);
    [keys, values, Need::words(Role::PageTable, sequences).repeated()]
}
