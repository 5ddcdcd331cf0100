//! Decodes the packed layout of [`flashweld_core::layout`]. Every kernel that reads weights goes through here.

use cubecl::prelude::*;
use flashweld_core::{
    MatrixShape,
    layout::{CHUNK_GROUPS, Layout, Scales},
};

use super::{
    F2, U4,
    collective::{filled, unpack_halves},
};

/// The rows in one 16-byte load of a code plane.
pub const QUAD_ROWS: usize = 4;
/// The 16-byte loads that cover one group of a code plane.
pub const TILE_QUADS: usize = 4;
const VECTOR_BYTES: usize = 16;

/// One group of four consecutive rows, as it was loaded.
#[derive(CubeType)]
pub struct Fragment {
    codes: Array<U4>,
    /// For each plane, two words of two rows each.
    scales: Array<u32>,
    chunk_scales: U4,
    #[cube(comptime)]
    layout: Layout,
}

/// One group of one row. A weight is `scale * code + offset`, with a scale for each half of the group.
#[derive(CubeType)]
pub struct RowGroup {
    words: Array<u32>,
    pub low_scale: f32,
    pub high_scale: f32,
    /// It is 0 for [`Scales::TwoLevelHalves`], whose zero point the user takes from the codes.
    pub offset: f32,
    #[cube(comptime)]
    layout: Layout,
}

/// The groups in a chunk of a row.
#[cube]
pub fn chunk_groups(chunk: usize, #[comptime] matrix: MatrixShape) -> usize {
    let groups = comptime![matrix.layout().groups(matrix.columns)];
    if comptime![groups % CHUNK_GROUPS == 0] {
        CHUNK_GROUPS.runtime()
    } else {
        select(chunk == comptime![groups / CHUNK_GROUPS], comptime![groups % CHUNK_GROUPS], CHUNK_GROUPS)
    }
}

/// Where a chunk starts in its matrix, in 16-byte vectors.
#[cube]
pub fn chunk_start(tile: usize, chunk: usize, #[comptime] matrix: MatrixShape) -> usize {
    tile * comptime![matrix.layout().tile_bytes(matrix.columns) / VECTOR_BYTES]
        + chunk * comptime![matrix.layout().chunk_bytes(CHUNK_GROUPS) / VECTOR_BYTES]
}

#[cube]
pub fn chunk_bytes(chunk: usize, #[comptime] matrix: MatrixShape) -> usize {
    let layout = comptime![matrix.layout()];
    chunk_groups(chunk, matrix) * comptime![layout.chunk_scale_offset(1)] + comptime![layout.chunk_bytes(0)]
}

/// An element that is known at run time, without the indexing that would move registers to memory.
#[cube]
fn pick(vector: U4, index: usize) -> u32 {
    let low = select(index % 2 == 0, vector.extract(0usize), vector.extract(1usize));
    select(index < 2, low, select(index % 2 == 0, vector.extract(2usize), vector.extract(3usize)))
}

#[cube]
impl Fragment {
    /// Loads from the chunk of `groups` at vector `start`. `place` is `4 * group + row / 4`.
    pub fn load(packed: &[U4], start: usize, groups: usize, place: usize, #[comptime] layout: Layout) -> Fragment {
        let mut codes = Array::<U4>::new(comptime![layout.code_planes()]);
        #[unroll]
        for plane in 0..comptime![layout.code_planes()] {
            codes[plane] = packed[start + groups * comptime![layout.code_offset(1, plane) / VECTOR_BYTES] + place];
        }
        let mut scales = filled::<u32>(0u32, 4usize);
        #[unroll]
        for plane in 0..comptime![layout.scale_planes()] {
            let eight = packed[start + groups * comptime![layout.scale_offset(1, plane) / VECTOR_BYTES] + place / 2];
            scales[2 * plane] = select(place % 2 == 0, eight.extract(0usize), eight.extract(2usize));
            scales[2 * plane + 1] = select(place % 2 == 0, eight.extract(1usize), eight.extract(3usize));
        }
        let mut chunk_scales = U4::new(0u32);
        if comptime![layout.has_chunk_scales()] {
            let plane = groups * comptime![layout.chunk_scale_offset(1) / VECTOR_BYTES];
            chunk_scales = packed[start + plane + place % TILE_QUADS];
        }
        Fragment { codes, scales, chunk_scales, layout }
    }

    /// Decodes the scales of one of the four rows.
    pub fn row(&self, row: usize) -> RowGroup {
        let layout = comptime![self.layout];
        let mut words = Array::<u32>::new(comptime![layout.code_planes()]);
        #[unroll]
        for plane in 0..comptime![layout.code_planes()] {
            words[plane] = pick(self.codes[plane], row);
        }
        let pair = select(row < 2, self.scales[0], self.scales[1]);
        let bits = select(row % 2 == 0, pair, pair >> 16);
        let chunk_scale = pick(self.chunk_scales, row);

        let mut low_scale = 1.0f32;
        let mut high_scale = 1.0f32;
        let mut offset = 0.0f32;
        if comptime![has(layout, Scales::TwoLevelHalves)] {
            let scale = f32::reinterpret(chunk_scale);
            low_scale = scale * f32::cast_from(signed_byte(bits, 0usize));
            high_scale = scale * f32::cast_from(signed_byte(bits, 1usize));
        } else if comptime![layout.is_quantized()] {
            if comptime![has(layout, Scales::TwoLevelAffine)] {
                let both = unpack_halves(chunk_scale);
                low_scale = both.extract(0usize) * f32::cast_from(bits & 0xFF);
                offset = -both.extract(1usize) * f32::cast_from((bits >> 8) & 0xFF);
            } else if comptime![has(layout, Scales::Affine)] {
                low_scale = half_of(unpack_halves(pair), row);
                offset = half_of(unpack_halves(select(row < 2, self.scales[2], self.scales[3])), row);
            } else {
                low_scale = half_of(unpack_halves(pair), row);
                offset = low_scale * comptime![-(layout.zero_point() as f32)];
            }
            high_scale = low_scale;
        }
        RowGroup { words, low_scale, high_scale, offset, layout }
    }
}

/// Whether a layout has this kind of scales.
pub fn has(layout: Layout, kind: Scales) -> bool {
    matches!(layout, Layout::Codes { scales, .. } if scales == kind)
}

#[cube]
fn half_of(pair: F2, row: usize) -> f32 {
    select(row % 2 == 0, pair.extract(0usize), pair.extract(1usize))
}

#[cube]
fn signed_byte(word: u32, #[comptime] byte: usize) -> i32 {
    i32::reinterpret(word << comptime![24 - 8 * byte as u32]) >> 24
}

#[cube]
impl RowGroup {
    /// The codes of columns `4 * quad..4 * quad + 4`, each a signed byte.
    pub fn codes(&self, #[comptime] quad: usize) -> u32 {
        let bits = comptime![self.layout.code_planes()];
        if comptime![bits == 8] {
            self.words[quad]
        } else {
            let mut codes = (self.words[comptime![quad % 4]] >> comptime![4 * (quad / 4) as u32]) & 0x0F0F_0F0F;
            #[unroll]
            for bit in 4..bits {
                let moved = (self.words[bit] << comptime![bit.saturating_sub(quad) as u32])
                    >> comptime![quad.saturating_sub(bit) as u32];
                codes |= moved & comptime![0x0101_0101u32 << bit];
            }
            codes
        }
    }

    /// The weight at a column of the group.
    pub fn weight(&self, #[comptime] column: usize) -> f32 {
        let layout = comptime![self.layout];
        if comptime![layout == Layout::F32] {
            f32::reinterpret(self.words[column])
        } else if comptime![layout == Layout::F16] {
            unpack_halves(self.words[comptime![column / 2]]).extract(comptime![column % 2])
        } else if comptime![layout == Layout::BF16] {
            f32::reinterpret(
                (self.words[comptime![column / 2]] << comptime![16 - 16 * (column % 2) as u32]) & 0xFFFF_0000u32,
            )
        } else {
            let code = signed_byte(self.codes(comptime![column / 4]), comptime![column % 4]);
            if comptime![has(layout, Scales::TwoLevelHalves)] {
                let scale = if comptime![column < 16] { self.low_scale } else { self.high_scale };
                scale * f32::cast_from(code - comptime![layout.zero_point() as i32])
            } else {
                fma(self.low_scale, f32::cast_from(code), self.offset)
            }
        }
    }
}
