//! Decodes the packed layout of [`flashweld_core::layout`]. Every kernel that reads weights goes through here.

use cubecl::prelude::*;
use flashweld_core::{
    MatrixShape,
    attention::Dtype,
    layout::{CHUNK_GROUPS, Layout, Scales, TILE_ROWS},
};
use half::f16;

use super::{
    H2, U2, U4,
    collective::{filled, pack_halves, pick, unpack_halves, unpack_pair, vector2},
    ptx,
};
use crate::Target;

/// The rows in one 16-byte load of a code plane.
pub const QUAD_ROWS: usize = 4;
/// The 16-byte loads that cover one group of a code plane.
pub const TILE_QUADS: usize = 4;
const VECTOR_BYTES: usize = 16;
/// f16's 1024, whose last place is 1, so that a byte below it reads as `1024 + byte`.
pub const BYTE_BASE: u32 = 0x6400;
/// The words that [`fetch_row_group()`] has after a group's codes: its two scales, and the chunk's.
pub const SCALE_WORDS: usize = 3;

/// One group of four consecutive rows, as it was loaded.
#[derive(CubeType)]
pub struct Fragment {
    codes: Array<U4>,
    /// For each plane, the four rows' elements in one or two words.
    scales: Array<U2>,
    chunk_scales: U4,
    #[cube(comptime)]
    layout: Layout,
    #[cube(comptime)]
    target: Target,
}

/// One group of one row. A weight is `scale * (code - zero point) + offset`, with a scale and an offset for each half.
#[derive(CubeType)]
pub struct RowGroup {
    words: Array<u32>,
    scales: Array<f32>,
    offsets: Array<f32>,
    #[cube(comptime)]
    layout: Layout,
    #[cube(comptime)]
    target: Target,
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

/// The bytes of `chunks` chunks from `first`, or of those that the row has left.
#[cube]
pub fn run_bytes(first: usize, #[comptime] chunks: usize, #[comptime] matrix: MatrixShape) -> usize {
    let layout = comptime![matrix.layout()];
    let last = min(first + chunks, comptime![layout.chunks(matrix.columns)]) - 1;
    (last - first) * comptime![layout.chunk_bytes(CHUNK_GROUPS)]
        + chunk_groups(last, matrix) * comptime![layout.chunk_scale_offset(1)]
        + comptime![layout.chunk_bytes(0)]
}

/// The elements of quad `place` of a plane of bytes or of pairs of bytes, which starts at vector `plane`.
#[cube]
fn load_narrow(packed: &[U4], plane: usize, place: usize, #[comptime] bytes: usize) -> U2 {
    let vector = packed[plane + place * bytes / 4];
    if comptime![bytes == 1] {
        U2::new(pick(vector, place % 4))
    } else {
        let low = select(place % 2 == 0, vector.extract(0usize), vector.extract(2usize));
        vector2::<u32>(low, select(place % 2 == 0, vector.extract(1usize), vector.extract(3usize)))
    }
}

/// A row's element of what [`load_narrow`] gave, in the low bits.
#[cube]
fn pick_narrow(quad: U2, row: usize, #[comptime] bytes: usize) -> u32 {
    select(row < 2, quad.extract(0usize), quad.extract(1usize)) >> (row * comptime![8 * bytes] % 32) as u32
}

#[cube]
impl Fragment {
    /// Loads from the chunk of `groups` at vector `start`. `place` is `4 * group + row / 4`.
    pub fn load(
        packed: &[U4],
        start: usize,
        groups: usize,
        place: usize,
        #[comptime] layout: Layout,
        #[comptime] target: Target,
    ) -> Fragment {
        let mut codes = Array::<U4>::new(comptime![layout.code_planes()]);
        #[unroll]
        for plane in 0..comptime![layout.code_planes()] {
            codes[plane] = packed[start + groups * comptime![layout.code_offset(1, plane) / VECTOR_BYTES] + place];
        }
        let mut scales = filled::<U2>(U2::new(0u32), 2usize);
        #[unroll]
        for plane in 0..comptime![layout.scale_planes()] {
            let at = start + groups * comptime![layout.scale_offset(1, plane) / VECTOR_BYTES];
            scales[plane] = load_narrow(packed, at, place, comptime![layout.scale_bytes()]);
        }
        let mut chunk_scales = U4::new(0u32);
        let at = start + groups * comptime![layout.chunk_scale_offset(1) / VECTOR_BYTES];
        if comptime![layout.chunk_scale_bytes() == 4] {
            chunk_scales = packed[at + place % TILE_QUADS];
        } else if comptime![layout.chunk_scale_bytes() == 2] {
            let quad = load_narrow(packed, at, place % TILE_QUADS, 2usize);
            #[unroll]
            for row in 0..QUAD_ROWS {
                chunk_scales.insert(row, pick_narrow(quad, row.runtime(), 2usize));
            }
        }
        Fragment { codes, scales, chunk_scales, layout, target }
    }

    /// One of the four rows.
    pub fn row(&self, row: usize) -> RowGroup {
        let layout = comptime![self.layout];
        let mut words = Array::<u32>::new(comptime![layout.code_planes()]);
        #[unroll]
        for plane in 0..comptime![layout.code_planes()] {
            words[plane] = pick(self.codes[plane], row);
        }
        let scale = pick_narrow(self.scales[0], row, comptime![layout.scale_bytes()]);
        let minimum = pick_narrow(self.scales[1], row, comptime![layout.scale_bytes()]);
        RowGroup::new(words, scale, minimum, pick(self.chunk_scales, row), layout, comptime![self.target])
    }
}

/// Starts to read one row's group into `words`, from `first` on. Nothing waits for the reads until [`RowGroup::fetched`].
#[cube]
pub fn fetch_row_group(
    words: &mut Array<u32>,
    #[comptime] first: usize,
    packed: &[u32],
    row: usize,
    group: usize,
    #[comptime] matrix: MatrixShape,
) {
    let (layout, planes) = comptime![(matrix.layout(), matrix.layout().code_planes())];
    let groups = chunk_groups(group / CHUNK_GROUPS, matrix);
    let start = 4 * chunk_start(row / TILE_ROWS, group / CHUNK_GROUPS, matrix);
    let element = group % CHUNK_GROUPS * TILE_ROWS + row % TILE_ROWS;
    #[unroll]
    for plane in 0..planes {
        words[comptime![first + plane]] =
            packed[start + groups * comptime![layout.code_offset(1, plane) / 4] + element];
    }
    #[unroll]
    for plane in 0..comptime![layout.scale_planes()] {
        let within =
            groups * comptime![layout.scale_offset(1, plane) / 4] + element * comptime![layout.scale_bytes()] / 4;
        words[comptime![first + planes + plane]] = packed[start + within];
    }
    if comptime![layout.has_chunk_scales()] {
        let within = groups * comptime![layout.chunk_scale_offset(1) / 4]
            + row % TILE_ROWS * comptime![layout.chunk_scale_bytes()] / 4;
        words[comptime![first + planes + 2]] = packed[start + within];
    }
}

fn has(layout: Layout, kinds: &[Scales]) -> bool {
    matches!(layout, Layout::Codes { scales, .. } if kinds.contains(&scales))
}

/// Whether the halves of a group have scales of their own.
pub fn has_halves(layout: Layout) -> bool {
    has(layout, &[Scales::TwoLevelHalves, Scales::TwoLevelAffineHalves])
}

/// Whether its offsets are not all zero.
pub fn has_offsets(layout: Layout) -> bool {
    has(layout, &[Scales::Affine, Scales::TwoLevelAffine, Scales::TwoLevelAffineHalves])
}

/// What [`RowGroup::unsigned_pair`] adds to each code.
pub fn unsigned_bias(layout: Layout) -> usize {
    if layout.table().is_some() || layout.code_planes() == 8 { 128 } else { 0 }
}

fn table_word(layout: Layout, word: usize, bias: usize) -> u32 {
    let table = layout.table().expect("only layouts with a table look codes up");
    u32::from_le_bytes(std::array::from_fn(|byte| (table[4 * word + byte] as u8).wrapping_add(bias as u8)))
}

#[cube]
pub fn signed_byte(word: u32, #[comptime] byte: usize) -> i32 {
    i32::reinterpret(word << comptime![24 - 8 * byte as u32]) >> 24
}

#[cube]
impl RowGroup {
    /// Decodes the scales from the row's elements of the scale planes and of the chunk's, each in a word's low bits.
    pub fn new(
        words: Array<u32>,
        scale: u32,
        minimum: u32,
        chunk_scale: u32,
        #[comptime] layout: Layout,
        #[comptime] target: Target,
    ) -> RowGroup {
        let mut scales = filled::<f32>(1.0f32, 2usize);
        let mut offsets = filled::<f32>(0.0f32, 2usize);
        let (outer, outer_minimum) =
            (unpack_halves(chunk_scale).extract(0usize), unpack_halves(chunk_scale).extract(1usize));
        #[unroll]
        for half in 0..2usize {
            if comptime![has(layout, &[Scales::Symmetric, Scales::Affine])] {
                scales[half] = unpack_halves(scale).extract(0usize);
                if comptime![has_offsets(layout)] {
                    offsets[half] = unpack_halves(minimum).extract(0usize);
                }
            } else if comptime![has(layout, &[Scales::TwoLevel, Scales::TwoLevelHalves])] {
                scales[half] =
                    outer * f32::cast_from(signed_byte(scale, comptime![half * has_halves(layout) as usize]));
            } else if comptime![has(layout, &[Scales::TwoLevelAffine])] {
                scales[half] = outer * f32::cast_from(scale & 0xFF);
                offsets[half] = -outer_minimum * f32::cast_from((scale >> 8) & 0xFF);
            } else if comptime![has(layout, &[Scales::TwoLevelAffineHalves])] {
                scales[half] = outer * f32::cast_from((scale >> comptime![8 * half as u32]) & 0xF);
                offsets[half] = -outer_minimum * f32::cast_from((scale >> comptime![8 * half as u32 + 4]) & 0xF);
            } else if comptime![has(layout, &[Scales::Exponent])] {
                // 2^(e - 128), of which the two smallest are subnormal.
                let exponent = scale & 0xFF;
                scales[half] =
                    f32::reinterpret(select(exponent < 2, 0x20_0000u32 << (exponent & 1), (exponent - 1) << 23));
            }
        }
        RowGroup { words, scales, offsets, layout, target }
    }

    /// From what [`fetch_row_group()`] read.
    pub fn fetched(
        fetched: &Array<u32>,
        #[comptime] first: usize,
        row: usize,
        #[comptime] layout: Layout,
        #[comptime] target: Target,
    ) -> RowGroup {
        let planes = comptime![layout.code_planes()];
        let mut words = Array::<u32>::new(planes);
        #[unroll]
        for plane in 0..planes {
            words[plane] = fetched[comptime![first + plane]];
        }
        let mut scales = filled::<u32>(0u32, SCALE_WORDS);
        #[unroll]
        for index in 0..comptime![if layout.is_quantized() { SCALE_WORDS } else { 0 }] {
            let bytes = comptime![if index < 2 { layout.scale_bytes() } else { layout.chunk_scale_bytes() }];
            scales[index] = fetched[comptime![first + planes + index]] >> (row * comptime![8 * bytes] % 32) as u32;
        }
        RowGroup::new(words, scales[0], scales[1], scales[2], layout, target)
    }

    pub fn scale(&self, #[comptime] half: usize) -> f32 {
        self.scales[half]
    }

    pub fn offset(&self, #[comptime] half: usize) -> f32 {
        self.offsets[half]
    }

    /// The stored bits of columns `4 * quad..4 * quad + 4`, a byte each.
    fn fields(&self, #[comptime] quad: usize) -> u32 {
        let (bits, low) = comptime![(self.layout.code_planes(), self.layout.low_bits())];
        let mask = comptime![0x0101_0101u32 * ((1u32 << low) - 1)];
        let mut fields = (self.words[comptime![quad % low]] >> comptime![(quad / low * low) as u32]) & mask;
        #[unroll]
        for bit in low..bits {
            let moved = (self.words[bit] << comptime![bit.saturating_sub(quad) as u32])
                >> comptime![quad.saturating_sub(bit) as u32];
            fields |= moved & comptime![0x0101_0101u32 << bit];
        }
        fields
    }

    /// Looks up the four nibbles in one half of a word. A byte permute has only eight entries, so it takes three.
    fn look_up_nibbles(&self, #[comptime] plane: usize, #[comptime] half: usize, #[comptime] bias: usize) -> u32 {
        let table = comptime![[0, 1, 2, 3].map(|word| table_word(self.layout, word, bias))];
        let (word, shift) = (self.words[plane], comptime![16 * half as u32]);
        let low_bits = (word & 0x7777_7777u32) >> shift;
        let first = ptx::permute_bytes(ptx::in_register(comptime![table[0]]), comptime![table[1]], low_bits);
        let second = ptx::permute_bytes(ptx::in_register(comptime![table[2]]), comptime![table[3]], low_bits);
        ptx::permute_bytes(first, second, (((word >> 1) & 0x4444_4444u32) | 0x3210_3210u32) >> shift)
    }

    /// The codes of columns `4 * quad..4 * quad + 4`, each a signed byte.
    pub fn codes(&self, #[comptime] quad: usize) -> u32 {
        let layout = comptime![self.layout];
        if comptime![layout.table().is_none()] {
            self.fields(quad)
        } else if comptime![self.target.cuda.is_some()] {
            let plane = comptime![quad % 4];
            let (low, high) =
                (self.look_up_nibbles(plane, 0usize, 0usize), self.look_up_nibbles(plane, 1usize, 0usize));
            ptx::permute_bytes(low, high, comptime![0x6420u32 + 0x1111 * (quad / 4) as u32])
        } else {
            let mut table = U4::new(0u32);
            #[unroll]
            for word in 0..4usize {
                table.insert(word, comptime![table_word(layout, word, 0)].runtime());
            }
            let mut codes = 0u32;
            #[unroll]
            for byte in 0..4u32 {
                let index = (self.fields(quad) >> comptime![8 * byte]) & 0xF;
                codes |= ((pick(table, index as usize / 4) >> (index % 4 * 8)) & 0xFF) << comptime![8 * byte];
            }
            codes
        }
    }

    /// Two of a quad's codes plus the [`unsigned_bias`], in the low bytes of two halves whose high bytes are `high`.
    /// It needs CUDA.
    pub fn unsigned_pair(&self, #[comptime] quad: usize, #[comptime] pair: usize, #[comptime] high: u32) -> u32 {
        let bias = comptime![unsigned_bias(self.layout)];
        if comptime![self.layout.table().is_some()] {
            let selector = comptime![0x4240u32 + 0x0101 * (quad / 4) as u32];
            ptx::permute_bytes(self.look_up_nibbles(comptime![quad % 4], pair, bias), ptx::in_register(high), selector)
        } else {
            let selector = comptime![0x4140u32 + 0x0202 * pair as u32];
            ptx::permute_bytes(
                self.fields(quad) ^ comptime![0x0101_0101u32 * bias as u32],
                ptx::in_register(high),
                selector,
            )
        }
    }

    /// A quad's weights as f16s: the even columns, and then the odd ones. It needs no byte permute.
    pub fn interleaved_halves(&self, #[comptime] quad: usize) -> U2 {
        let layout = comptime![self.layout];
        let mut pairs = U2::new(0u32);
        #[unroll]
        for odd in 0..2usize {
            if comptime![layout.is_quantized()] {
                let bias = comptime![unsigned_bias(layout)];
                let bytes = (self.codes(quad) >> comptime![8 * odd as u32]) & 0x00FF_00FFu32;
                let based = H2::reinterpret(bytes ^ comptime![(BYTE_BASE + bias as u32) * 0x1_0001]);
                let codes = based - H2::new(f16::new(comptime![(1024 + bias + layout.zero_point()) as f64]));
                let scale = H2::new(f16::cast_from(self.scale(comptime![quad / 4])));
                let weights = if comptime![has_offsets(layout)] {
                    fma(codes, scale, H2::new(f16::cast_from(self.offset(comptime![quad / 4]))))
                } else {
                    codes * scale
                };
                pairs.insert(odd, u32::reinterpret(weights));
            } else {
                let column = comptime![4 * quad + odd];
                pairs.insert(odd, pack_halves(self.weight(column), self.weight(comptime![column + 2])));
            }
        }
        pairs
    }

    /// The weight at a column of the group.
    pub fn weight(&self, #[comptime] column: usize) -> f32 {
        let layout = comptime![self.layout];
        if comptime![layout == Layout::F32] {
            f32::reinterpret(self.words[column])
        } else if comptime![!layout.is_quantized()] {
            let dtype = comptime![if layout == Layout::F16 { Dtype::F16 } else { Dtype::BF16 }];
            unpack_pair(self.words[comptime![column / 2]], dtype).extract(comptime![column % 2])
        } else {
            let code = signed_byte(self.codes(comptime![column / 4]), comptime![column % 4]);
            let half = comptime![column / 16];
            fma(self.scale(half), f32::cast_from(code - comptime![layout.zero_point() as i32]), self.offset(half))
        }
    }
}
