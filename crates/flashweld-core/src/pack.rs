//! Repacks a matrix from its file's format into [`crate::layout`], without loss.

use rayon::prelude::*;

use crate::{
    Matrix, WeightType,
    blocks::{Group, read_chunk_scale, read_group},
    layout::{CHUNK_GROUPS, Layout, TILE_ROWS},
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
    let tiles = packed.par_chunks_exact_mut(matrix.shape().tile_bytes());
    tiles.enumerate().for_each(|(tile, bytes)| pack_tiles(matrix, order, tile, bytes));
}

/// The same for as many tiles from `first` on as `packed` holds, on the calling thread.
pub fn pack_tiles(matrix: Matrix<'_>, order: RowOrder, first: usize, packed: &mut [u8]) {
    macro_rules! packers {
        ($($index:literal)*) => { [$(pack_tile::<$index>),*] };
    }
    type Packer = fn(Matrix<'_>, RowOrder, usize, &mut [u8]);
    const PACKERS: [Packer; WeightType::ALL.len()] = packers!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

    let shape = matrix.shape();
    let index = WeightType::ALL.iter().position(|&each| each == shape.weight_type).expect("`ALL` has every type");
    let tiles = packed.chunks_exact_mut(shape.tile_bytes());
    (first..).zip(tiles).for_each(|(tile, bytes)| PACKERS[index](matrix, order, tile, bytes));
}

/// Packs a tile of type `TYPE` of [`WeightType::ALL`]. With the type a constant, so are the offsets in a whole chunk.
fn pack_tile<const TYPE: usize>(matrix: Matrix<'_>, order: RowOrder, tile: usize, packed: &mut [u8]) {
    let (shape, weight_type, layout) =
        (matrix.shape(), WeightType::ALL[TYPE], const { Layout::of(WeightType::ALL[TYPE]) });
    let source_bytes = CHUNK_GROUPS * layout.group_columns() / weight_type.block_weights() * weight_type.block_bytes();
    let (chunk_bytes, whole) = (layout.chunk_bytes(CHUNK_GROUPS), shape.row_bytes() / source_bytes);
    let (chunks, last_chunk) = packed.split_at_mut(whole * chunk_bytes);
    let rows = TILE_ROWS.min(shape.rows - tile * TILE_ROWS);
    let mut sources = [&[][..]; TILE_ROWS];
    (0..rows).for_each(|row| sources[row] = matrix.row(order.source_row(tile * TILE_ROWS + row)));
    // A chunk stays in the first-level cache while its rows are written, which a wide tile would not.
    for (index, chunk) in chunks.chunks_exact_mut(chunk_bytes).enumerate() {
        for (row, source) in sources.iter().enumerate().take(rows) {
            pack_row(weight_type, layout, &source[index * source_bytes..][..source_bytes], CHUNK_GROUPS, row, chunk);
        }
    }
    let rest = layout.groups(shape.columns) - whole * CHUNK_GROUPS;
    for (row, source) in sources.iter().enumerate().take(rows).filter(|_| rest > 0) {
        pack_row(weight_type, layout, &source[whole * source_bytes..], rest, row, last_chunk);
    }
}

/// Writes one row's part of a chunk of `count` groups.
#[inline(always)]
fn pack_row(weight_type: WeightType, layout: Layout, source: &[u8], count: usize, row: usize, chunk: &mut [u8]) {
    // Knowing this, the compiler drops the checks of bounds.
    assert!(row < TILE_ROWS);
    // Written out, each group's shifts and offsets are constants.
    macro_rules! groups {
        ($($position:literal)*) => {$(
            if $position < count {
                put_group(layout, read_group(weight_type, source, $position), count, $position * TILE_ROWS + row, chunk);
            }
        )*};
    }
    const { assert!(CHUNK_GROUPS == 8) };
    groups!(0 1 2 3 4 5 6 7);
    put(
        chunk,
        layout.chunk_scale_offset(count),
        row,
        layout.chunk_scale_bytes(),
        read_chunk_scale(weight_type, source),
    );
}

#[inline(always)]
fn put_group(layout: Layout, group: Group, count: usize, element: usize, chunk: &mut [u8]) {
    for (plane, &code) in group.codes[..layout.code_planes()].iter().enumerate() {
        put(chunk, layout.code_offset(count, plane), element, size_of::<u32>(), code);
    }
    for (plane, &scale) in group.scales[..layout.scale_planes()].iter().enumerate() {
        put(chunk, layout.scale_offset(count, plane), element, layout.scale_bytes(), scale.into());
    }
}

/// Writes the low `size` bytes of `value` as an element of a plane.
#[inline(always)]
fn put(chunk: &mut [u8], plane_offset: usize, element: usize, size: usize, value: u32) {
    chunk[plane_offset + element * size..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
}
