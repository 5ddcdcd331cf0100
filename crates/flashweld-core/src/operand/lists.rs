//! The operands of each op.

use super::{Need, POOLS, QuantizedPart, Role};
use crate::{
    attention::{Attention, AttentionBackward, Keys, MaskKind, Queries, quantized::QuantizedShape},
    kv::{JOB_WORDS, KvFormat, Side},
    layout::GROUP_CODES,
    op::{Epilogue, Heads, InputForm, Op, QkvEpilogue, SCAN_OUTPUTS},
};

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

/// Pools count two bytes as an element.
fn pool_needs(roles: [Role; 2], format: KvFormat, heads: Heads) -> [Need; 2] {
    Side::BOTH.map(|side| Need::exactly(roles[side as usize], 2, format.page_bytes(side, heads) / 2).repeated())
}

fn cache_needs(format: KvFormat, heads: Heads, sequences: usize) -> [Need; 3] {
    let [keys, values] = pool_needs(POOLS[0], format.exact(), heads);
    [keys, values, Need::words(Role::PageTable, sequences).repeated()]
}
