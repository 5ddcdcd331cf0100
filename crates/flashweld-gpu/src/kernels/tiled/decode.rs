//! From packed weights in shared memory to the left operand of a matrix instruction.
//!
//! Lane `4 * g + t` holds two rows, which are a [pair](crate::kernels::epilogue::Pair) of the epilogue. Of each stretch
//! it holds 32 columns, and gives a quad of them to each step. The activations are staged in the same order.

use cubecl::prelude::*;
use flashweld_core::{
    MatrixShape,
    attention::Dtype,
    layout::{CHUNK_GROUPS, Layout, TILE_ROWS},
};

use super::config::{Operand, STRETCH_COLUMNS, Tiled};
use crate::kernels::{
    F4, U2,
    collective::{filled, unit, unpack_pair, vector2},
    ptx,
    weights::{BYTE_BASE, RowGroup, chunk_groups, has_offsets, unsigned_bias},
};

/// Which of its eight quads a lane gives to a step. This order uses up one word of nibbles after another.
#[cube]
fn lane_quad(step: usize) -> usize {
    step / 2 + step % 2 * 4
}

/// The quad of a stretch that lane `t` gives to a step. A lane has a whole group of codes. Without codes, neighbours
/// have neighbouring groups of floats, which spreads them over the banks.
#[cube]
pub fn stretch_quad(step: usize, t: usize, #[comptime] operand: Operand) -> usize {
    let quad = lane_quad(step);
    if operand.has_codes {
        8 * t + quad
    } else if comptime![operand.terms > 1] {
        4 * step + t
    } else {
        quad / 2 * 8 + 2 * t + quad % 2
    }
}

/// Where one of a lane's rows is in a stage.
#[derive(CubeType)]
pub struct Source {
    strip: u32,
    row: usize,
    slice: usize,
    #[cube(comptime)]
    matrix: MatrixShape,
    #[cube(comptime)]
    config: Tiled,
}

#[cube]
impl Source {
    /// Row `side` of the lane's pair in a slab.
    pub fn new(
        stage: u32,
        slice: usize,
        #[comptime] slab: usize,
        #[comptime] side: usize,
        #[comptime] matrix: MatrixShape,
        #[comptime] config: Tiled,
    ) -> Source {
        let (own, g) = (unit() / 32 * config.slabs + slab, unit() % 32 / 4);
        let gated = comptime![config.is_gated()];
        let strip = if gated { own / 2 * 2 + side } else { own };
        let row = if gated { own % 2 * 8 + g } else { 2 * g + side };
        Source { strip: stage + (strip * comptime![config.strip_bytes()]) as u32, row, slice, matrix, config }
    }

    /// Starts to read a group of the slice.
    fn group(&self, group: usize) -> Reader {
        let layout = comptime![self.matrix.layout()];
        let chunks = comptime![self.config.slice_chunks(layout)];
        let groups = chunk_groups(self.slice * chunks + group / CHUNK_GROUPS, self.matrix);
        let all = comptime![layout.groups(self.matrix.columns)];
        Reader {
            chunk: self.strip + (group / CHUNK_GROUPS * comptime![layout.chunk_bytes(CHUNK_GROUPS)]) as u32,
            groups,
            element: group % CHUNK_GROUPS * TILE_ROWS + self.row,
            inside: comptime![all % (chunks * CHUNK_GROUPS) == 0]
                || self.slice * comptime![chunks * CHUNK_GROUPS] + group < all,
        }
    }

    /// Loads the lane's group of codes of a stretch. Floats need no decoding, and are loaded step by step.
    pub fn load(self, #[comptime] stretch: usize) -> Row {
        let layout = comptime![self.matrix.layout()];
        let mut words = filled::<u32>(0u32, comptime![layout.code_planes()]);
        let mut scales = filled::<u32>(0u32, 2usize);
        let mut chunk_scale = 0u32;
        if comptime![layout.is_quantized()] {
            let reader = self.group(comptime![4 * stretch] + unit() % 4);
            #[unroll]
            for plane in 0..comptime![layout.code_planes()] {
                words[plane] = reader.load(comptime![layout.code_offset(1, plane)], reader.element, 4usize);
            }
            #[unroll]
            for plane in 0..comptime![layout.scale_planes()] {
                scales[plane] = reader.load(
                    comptime![layout.scale_offset(1, plane)],
                    reader.element,
                    comptime![layout.scale_bytes()],
                );
            }
            if comptime![layout.chunk_scale_bytes() > 0] {
                chunk_scale = reader.load(
                    comptime![layout.chunk_scale_offset(1)],
                    self.row,
                    comptime![layout.chunk_scale_bytes()],
                );
            }
        }
        let group = RowGroup::new(words, scales[0], scales[1], chunk_scale, layout, comptime![self.config.target]);
        Row { group, source: self, stretch }
    }
}

/// One row's group in a chunk of `groups`. A group that is past the end of its row reads as zeros.
#[derive(CubeType)]
struct Reader {
    chunk: u32,
    groups: usize,
    element: usize,
    inside: bool,
}

#[cube]
impl Reader {
    /// An element of the plane that would be at `offset` in a chunk of one group.
    fn load(&self, #[comptime] offset: usize, element: usize, #[comptime] bytes: usize) -> u32 {
        let mut value = 0u32;
        if self.inside {
            value = ptx::load_shared(self.chunk + (self.groups * offset + element * bytes) as u32, bytes);
        }
        value
    }
}

/// A lane's part of one row and stretch.
#[derive(CubeType)]
pub struct Row {
    group: RowGroup,
    source: Source,
    #[cube(comptime)]
    stretch: usize,
}

#[cube]
impl Row {
    /// The four weights of a step, as two pairs for each term.
    pub fn weights(&self, #[comptime] step: usize) -> Array<U2> {
        let (layout, operand) = comptime![(self.source.matrix.layout(), self.source.config.operand)];
        let mut terms = Array::<U2>::new(operand.terms);
        if comptime![layout.is_quantized()] {
            let quad = comptime![lane_quad(step)];
            terms[0] = vector2::<u32>(self.decode(quad, 0usize, layout), self.decode(quad, 1usize, layout));
        } else {
            let quad =
                comptime![self.stretch * STRETCH_COLUMNS / 4] + stretch_quad(step.runtime(), unit() % 4, operand);
            let reader = self.source.group(quad / comptime![layout.group_columns() / 4]);
            if comptime![layout == Layout::F32] {
                let mut floats = F4::new(0.0f32);
                #[unroll]
                for plane in 0..4usize {
                    let bits = reader.load(comptime![layout.code_offset(1, plane)], reader.element, 4usize);
                    floats.insert(plane, f32::reinterpret(bits));
                }
                let rounded = as_terms(floats, operand);
                terms[0] = rounded[0];
                terms[1] = rounded[1];
            } else {
                let first = comptime![lane_quad(step) % 2 * 2];
                let low = reader.load(comptime![layout.code_offset(1, first)], reader.element, 4usize);
                let high = reader.load(comptime![layout.code_offset(1, first + 1)], reader.element, 4usize);
                terms[0] = vector2::<u32>(as_dtype(low, layout, operand.dtype), as_dtype(high, layout, operand.dtype));
            }
        }
        terms
    }

    fn decode(&self, #[comptime] quad: usize, #[comptime] pair: usize, #[comptime] layout: Layout) -> u32 {
        let zero = comptime![BYTE_BASE + (unsigned_bias(layout) + layout.zero_point()) as u32];
        let codes = ptx::on_halves(
            "sub",
            self.group.unsigned_pair(quad, pair, comptime![BYTE_BASE >> 8]),
            comptime![zero * 0x1_0001],
        );
        let scales = ptx::both_halves(self.group.scale(comptime![quad / 4]));
        if comptime![has_offsets(layout)] {
            ptx::fma_halves(codes, scales, ptx::both_halves(self.group.offset(comptime![quad / 4])))
        } else {
            ptx::on_halves("mul", codes, scales)
        }
    }
}

/// A BF16 matrix that is fused with others is rounded to f16, as they are.
#[cube]
fn as_dtype(pair: u32, #[comptime] layout: Layout, #[comptime] dtype: Dtype) -> u32 {
    if comptime![layout == Layout::BF16 && dtype == Dtype::F16] {
        let both = unpack_pair(pair, Dtype::BF16);
        ptx::pack_pair(both.extract(0usize), both.extract(1usize), dtype)
    } else {
        pair
    }
}

/// Rounds a quad to two pairs for each term. A later term is what the earlier ones left.
#[cube]
pub fn as_terms(quad: F4, #[comptime] operand: Operand) -> Array<U2> {
    let mut terms = Array::<U2>::new(operand.terms);
    let mut rest = quad;
    #[unroll]
    for term in 0..operand.terms {
        let mut pairs = U2::new(0u32);
        #[unroll]
        for pair in 0..2usize {
            let (low, high) = (rest.extract(comptime![2 * pair]), rest.extract(comptime![2 * pair + 1]));
            let word = ptx::pack_pair(low, high, operand.dtype);
            let rounded = unpack_pair(word, operand.dtype);
            pairs.insert(pair, word);
            rest.insert(comptime![2 * pair], low - rounded.extract(0usize));
            rest.insert(comptime![2 * pair + 1], high - rounded.extract(1usize));
        }
        terms[term] = pairs;
    }
    terms
}
