//! Reads a packed matrix one weight at a time, for embeddings and for the baseline matmul.

use flashweld_core::{
    MatrixShape,
    layout::{CHUNK_GROUPS, GROUP_CODES, Layout, Scales, TILE_ROWS},
};
use half::{bf16, f16};

/// Calls `visit` with each column of a row, and its weight.
#[inline(always)]
pub(super) fn for_each_weight(matrix: MatrixShape, packed: &[u8], row: usize, mut visit: impl FnMut(usize, f32)) {
    let (layout, lane) = (matrix.layout(), row % TILE_ROWS);
    let tile = &packed[row / TILE_ROWS * layout.tile_bytes(matrix.columns)..];
    let (groups, group_columns) = (layout.groups(matrix.columns), layout.group_columns());
    for group in 0..groups {
        let (chunk, within) = (group / CHUNK_GROUPS, group % CHUNK_GROUPS);
        let bytes = &tile[chunk * layout.chunk_bytes(CHUNK_GROUPS)..];
        let (count, element) = (CHUNK_GROUPS.min(groups - chunk * CHUNK_GROUPS), within * TILE_ROWS + lane);
        let word = |plane| bytes[layout.code_offset(count, plane)..].as_chunks::<4>().0[element];
        let scale = |plane| &bytes[layout.scale_offset(count, plane) + element * layout.scale_bytes()..];
        let chunk_scale = &bytes[layout.chunk_scale_offset(count) + lane * layout.chunk_scale_bytes()..];
        let halves = [0, 1].map(|half| factor_and_minimum(layout, half, scale, chunk_scale));
        let first = group * group_columns;
        for column in 0..group_columns.min(matrix.columns - first) {
            let pair = || word(column / 2).as_chunks::<2>().0[column % 2];
            let weight = match layout {
                Layout::F32 => f32::from_le_bytes(word(column)),
                Layout::F16 => widen(&pair()),
                Layout::BF16 => bf16::from_le_bytes(pair()).to_f32(),
                Layout::Codes { .. } => {
                    let (factor, minimum) = halves[column / (GROUP_CODES / 2)];
                    factor * value(layout, column, word) as f32 + minimum
                }
            };
            visit(first + column, weight);
        }
    }
}

/// The f16 that `bytes` start with.
fn widen(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// The integer that a column's code stands for.
#[inline(always)]
fn value(layout: Layout, column: usize, word: impl Fn(usize) -> [u8; 4]) -> i32 {
    let (quad, byte, low) = (column / 4, column % 4, layout.low_bits());
    let field = word(quad % low)[byte] >> (quad / low * low) & u8::MAX >> (8 - low);
    let code = (low..layout.code_planes()).fold(field, |code, bit| code | (word(bit)[byte] >> quad & 1) << bit);
    i32::from(layout.table().map_or(code as i8, |table| table[usize::from(code)])) - layout.zero_point() as i32
}

/// Those of one half of a group, from the bytes of its element of each scale plane and of its chunk scale.
#[inline(always)]
fn factor_and_minimum<'a>(layout: Layout, half: usize, scale: impl Fn(usize) -> &'a [u8], chunk: &[u8]) -> (f32, f32) {
    let Layout::Codes { scales, .. } = layout else { return (1.0, 0.0) };
    let bytes = scale(0);
    let affine = |factor: u8, minimum: u8| (widen(chunk) * f32::from(factor), -widen(&chunk[2..]) * f32::from(minimum));
    match scales {
        Scales::Symmetric => (widen(bytes), 0.0),
        Scales::Affine => (widen(bytes), widen(scale(1))),
        Scales::TwoLevelAffine => affine(bytes[0], bytes[1]),
        Scales::TwoLevelAffineHalves => affine(bytes[half] & 15, bytes[half] >> 4),
        Scales::TwoLevelHalves => (widen(chunk) * f32::from(bytes[half] as i8), 0.0),
        Scales::TwoLevel => (widen(chunk) * f32::from(bytes[0] as i8), 0.0),
        Scales::Exponent => (f64::from_bits((u64::from(bytes[0]) + 1023 - 128) << 52) as f32, 0.0),
    }
}
