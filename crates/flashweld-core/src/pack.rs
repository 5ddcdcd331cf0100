//! Repacks a matrix from its file's format into [`crate::layout`], without loss.

use rayon::prelude::*;

use crate::{
    Matrix,
    blocks::{Group, read_chunk},
    layout::{CHUNK_GROUPS, TILE_ROWS},
};

/// Which of a file's rows each packed row is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RowOrder {
    /// The same row.
    Natural,
    /// In each head, rows `i` and `i + rotary_dim / 2` become rows `2 * i` and `2 * i + 1`, so that the two rows
    /// that RoPE rotates together are always in one tile.
    RotaryHalves {
        /// The rows of a head.
        head_dim: usize,
        /// The rows at the start of a head that are rotated.
        rotary_dim: usize,
    },
}

impl RowOrder {
    /// The file's row that is packed as row `packed`.
    #[inline]
    pub const fn source_row(self, packed: usize) -> usize {
        match self {
            Self::RotaryHalves { head_dim, rotary_dim } if packed % head_dim < rotary_dim => {
                let within = packed % head_dim;
                packed - within + within / 2 + within % 2 * (rotary_dim / 2)
            }
            _ => packed,
        }
    }
}

/// Writes the packed form of `matrix` into `packed`, which is [`crate::MatrixShape::packed_bytes`] of zeros.
pub fn pack(matrix: Matrix<'_>, order: RowOrder, packed: &mut [u8]) {
    let shape = matrix.shape();
    let (layout, weight_type) = (shape.layout(), shape.weight_type);
    let source_chunk_bytes =
        CHUNK_GROUPS * layout.group_columns() / weight_type.block_weights() * weight_type.block_bytes();
    packed.par_chunks_exact_mut(layout.tile_bytes(shape.columns)).enumerate().for_each(|(tile, tile_bytes)| {
        let mut groups = [Group::default(); CHUNK_GROUPS];
        for row in 0..TILE_ROWS.min(shape.rows - tile * TILE_ROWS) {
            let sources = matrix.row(order.source_row(tile * TILE_ROWS + row)).chunks(source_chunk_bytes);
            let chunks = tile_bytes.chunks_mut(layout.chunk_bytes(CHUNK_GROUPS));
            for (index, (chunk, source)) in chunks.zip(sources).enumerate() {
                let count = CHUNK_GROUPS.min(layout.groups(shape.columns) - index * CHUNK_GROUPS);
                let chunk_scale = read_chunk(weight_type, source, &mut groups);
                for (position, group) in groups[..count].iter().enumerate() {
                    let element = position * TILE_ROWS + row;
                    for (plane, code) in group.codes[..layout.code_planes()].iter().enumerate() {
                        chunk[layout.code_offset(count, plane)..].as_chunks_mut().0[element] = code.to_le_bytes();
                    }
                    for (plane, scale) in group.scales[..layout.scale_planes()].iter().enumerate() {
                        put(chunk, layout.scale_offset(count, plane), element, layout.scale_bytes(), u32::from(*scale));
                    }
                }
                put(chunk, layout.chunk_scale_offset(count), row, layout.chunk_scale_bytes(), chunk_scale);
            }
        }
    });
}

/// Writes the low `size` bytes of `value` as an element of a plane.
#[inline]
fn put(chunk: &mut [u8], plane_offset: usize, element: usize, size: usize, value: u32) {
    chunk[plane_offset + element * size..]
        .iter_mut()
        .zip(value.to_le_bytes())
        .take(size)
        .for_each(|(to, from)| *to = from);
}
