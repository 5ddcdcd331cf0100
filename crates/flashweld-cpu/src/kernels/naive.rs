//! Reads a packed matrix one weight at a time: the baseline matmul, and how embeddings are looked up.

use flashweld_core::{
    MatrixShape,
    layout::{CHUNK_GROUPS, GROUP_CODES, Layout, Scales, TILE_ROWS},
    operand::{Operands, Role},
};
use half::{bf16, f16};

use super::{Routine, operands::Views};
use crate::pool::Pool;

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
        let short = |plane| bytes[layout.scale_offset(count, plane)..].as_chunks::<2>().0[element];
        let chunk_scale = || bytes[layout.chunk_scale_offset(count)..].as_chunks::<4>().0[lane];
        let (factors, minimum) = group_scales(layout, short, chunk_scale);
        let first = group * group_columns;
        for column in 0..group_columns.min(matrix.columns - first) {
            let pair = || word(column / 2).as_chunks::<2>().0[column % 2];
            let weight = match layout {
                Layout::F32 => f32::from_le_bytes(word(column)),
                Layout::F16 => widen(pair()),
                Layout::BF16 => bf16::from_le_bytes(pair()).to_f32(),
                Layout::Codes { bits, .. } => {
                    let code = code(bits, column, word) - layout.zero_point() as i32;
                    factors[column / (GROUP_CODES / 2)] * code as f32 + minimum
                }
            };
            visit(first + column, weight);
        }
    }
}

fn widen(bytes: [u8; 2]) -> f32 {
    f16::from_le_bytes(bytes).to_f32()
}

#[inline(always)]
fn code(bits: usize, column: usize, word: impl Fn(usize) -> [u8; 4]) -> i32 {
    let (quad, byte) = (column / 4, column % 4);
    if bits == 8 {
        return i32::from(word(quad)[byte] as i8);
    }
    let nibble = word(quad % 4)[byte] >> (quad / 4 * 4) & 0xF;
    i32::from((4..bits).fold(nibble, |code, bit| code | (word(bit)[byte] >> quad & 1) << bit))
}

/// The factor of each half of a group, and its minimum.
#[inline(always)]
fn group_scales(
    layout: Layout,
    short: impl Fn(usize) -> [u8; 2],
    chunk_scale: impl Fn() -> [u8; 4],
) -> ([f32; 2], f32) {
    let Layout::Codes { scales, .. } = layout else { return ([1.0; 2], 0.0) };
    match scales {
        Scales::Symmetric => ([widen(short(0)); 2], 0.0),
        Scales::Affine => ([widen(short(0)); 2], widen(short(1))),
        Scales::TwoLevelAffine => {
            let ([scale, minimum], [d, dmin]) = (short(0).map(f32::from), bytemuck::cast(chunk_scale()));
            ([widen(d) * scale; 2], -widen(dmin) * minimum)
        }
        Scales::TwoLevelHalves => {
            (short(0).map(|scale| f32::from_le_bytes(chunk_scale()) * f32::from(scale as i8)), 0.0)
        }
    }
}

pub(super) struct Naive {
    pub matrix: MatrixShape,
    pub tokens: usize,
}

impl Routine for Naive {
    fn description(&self) -> String {
        "naive: an output at a time and a weight at a time, as asked for".into()
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { matrix, tokens } = *self;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (packed, input) = (views.read(Role::Matrix(0)), views.read::<f32>(Role::Input));
        let output = views.write(Role::Output);
        pool.split(matrix.rows, tokens * matrix.row_bytes(), |rows| {
            for row in rows {
                for (token, input) in input.chunks_exact(matrix.columns).enumerate() {
                    let mut sum = 0.0;
                    for_each_weight(matrix, packed, row, |column, weight| sum += weight * input[column]);
                    // SAFETY: only this thread has this row.
                    unsafe { output.set(token * matrix.rows + row, sum) };
                }
            }
        });
    }
}
