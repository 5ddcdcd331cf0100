//! The shape of a tiled projection, and the sizes that follow from it.

use flashweld_core::{
    MatrixShape,
    attention::Dtype,
    layout::{CHUNK_GROUPS, GROUP_CODES, Layout, TILE_ROWS},
};

use crate::{
    Target,
    kernels::{
        epilogue::Ending,
        pipe::PipeShape,
        ptx::warpgroup::{BOX_COLUMNS, ROW_BYTES, Registers, SWIZZLE_BYTES},
    },
};

/// The columns of one matrix instruction.
pub const STEP_COLUMNS: usize = 16;
/// The columns that four lanes hold at once, a group each.
pub const STRETCH_COLUMNS: usize = 4 * GROUP_CODES;
pub const STRETCH_STEPS: usize = STRETCH_COLUMNS / STEP_COLUMNS;
/// The tokens of one fragment of sums.
pub const FRAGMENT_TOKENS: usize = 8;

/// What the matrices ask of the staged activations.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Operand {
    pub columns: usize,
    pub dtype: Dtype,
    /// Whether any matrix is quantized.
    pub has_codes: bool,
    /// The 16-bit terms whose sum is an activation, or a weight: two for F32 matrices. Each has boxes of its own, in turns.
    pub terms: usize,
}

impl Operand {
    pub fn of(matrices: &[MatrixShape]) -> Self {
        let all = |layout| matrices.iter().all(|matrix| matrix.layout() == layout);
        Self {
            columns: matrices[0].columns,
            dtype: if all(Layout::BF16) || all(Layout::F32) { Dtype::BF16 } else { Dtype::F16 },
            has_codes: matrices.iter().any(|matrix| matrix.layout().is_quantized()),
            terms: 1 + usize::from(all(Layout::F32)),
        }
    }

    /// The columns of a *slice*, which is a stage of weights and the unit in which cubes divide the columns.
    pub fn slice_columns(&self) -> usize {
        if self.has_codes { CHUNK_GROUPS * GROUP_CODES } else { STRETCH_COLUMNS }
    }

    pub fn slices(&self) -> usize {
        self.columns.div_ceil(self.slice_columns())
    }

    pub fn padded_columns(&self) -> usize {
        self.slices() * self.slice_columns()
    }
}

/// A tiled projection kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiled {
    pub matrices: [Option<MatrixShape>; 3],
    pub operand: Operand,
    pub ending: Ending,
    /// The consumer warps.
    pub warps: usize,
    /// The sets of 16 rows that each multiplies.
    pub slabs: usize,
    /// The tokens of a tile.
    pub tokens: usize,
    /// The steps that are decoded, and then multiplied, together.
    pub batch: usize,
    pub weight_stages: usize,
    pub input_stages: usize,
    /// The columns of a stage of activations.
    pub input_columns: usize,
    /// The cubes that take a tile together: one, or a pair, which divides its rows and shares its activations.
    pub cubes: usize,
    pub target: Target,
}

impl Tiled {
    pub fn shapes(&self) -> impl Iterator<Item = MatrixShape> + use<> {
        self.matrices.into_iter().flatten()
    }

    pub fn shape(&self, index: usize) -> MatrixShape {
        self.matrices[index].expect("the index is below the count")
    }

    pub fn is_gated(&self) -> bool {
        self.ending.gate().is_some()
    }

    /// The matrices that have tiles of their own. Up shares the gate's.
    pub fn tiled_matrices(&self) -> usize {
        if self.is_gated() { 1 } else { self.shapes().count() }
    }

    /// The first matrix that is decoded like matrix `index`, whose copy of the main loop serves both.
    pub fn decoded_like(&self, index: usize) -> usize {
        self.shapes().position(|shape| shape.layout() == self.shape(index).layout()).unwrap_or(index)
    }

    /// The packed tiles, of 16 rows each, in a stage.
    pub fn strips(&self) -> usize {
        self.warps * self.slabs
    }

    /// The rows that a cube has of one matrix.
    pub fn output_rows(&self) -> usize {
        self.strips() * TILE_ROWS / if self.is_gated() { 2 } else { 1 }
    }

    /// The tiles that one set of tokens has in the matrices before `index`.
    pub fn row_tiles_before(&self, index: usize) -> usize {
        self.shapes().take(index).map(|shape| shape.rows.div_ceil(self.cubes * self.output_rows())).sum()
    }

    pub fn row_tiles(&self) -> usize {
        self.row_tiles_before(self.tiled_matrices())
    }

    /// The chunks of a layout in a slice.
    pub fn slice_chunks(&self, layout: Layout) -> usize {
        layout.chunks(self.operand.slice_columns())
    }

    pub fn strip_bytes(&self) -> usize {
        let bytes = |layout: Layout| self.slice_chunks(layout) * layout.chunk_bytes(CHUNK_GROUPS);
        self.shapes().map(|shape| bytes(shape.layout())).max().unwrap_or(0)
    }

    pub fn weight_pipe(&self) -> PipeShape {
        PipeShape {
            stages: self.weight_stages,
            stage_bytes: self.strips() * self.strip_bytes(),
            copies: self.strips(),
            reading_warps: self.warps,
            lanes_read: true,
            paired: false,
            target: self.target,
        }
    }

    pub fn input_pipe(&self) -> PipeShape {
        PipeShape {
            stages: self.input_stages,
            stage_bytes: self.input_columns / BOX_COLUMNS * self.operand.terms * self.box_bytes(),
            copies: 1,
            lanes_read: !self.target.has_wgmma(),
            paired: self.cubes > 1,
            ..self.weight_pipe()
        }
    }

    pub fn box_bytes(&self) -> usize {
        self.tokens * ROW_BYTES
    }

    /// Where the box with a column's term starts in a stage of activations.
    pub fn box_offset(&self, column: usize, term: usize) -> usize {
        (column / BOX_COLUMNS * self.operand.terms + term) * self.box_bytes()
    }

    /// The terms of the weights and of the activations that are multiplied. That of the two small ones is left out.
    pub fn products(&self) -> &'static [(usize, usize)] {
        if self.operand.terms == 1 { &[(0, 0)] } else { &[(1, 0), (0, 1), (0, 0)] }
    }

    /// The shared memory of a cube, with room for its alignment.
    pub fn shared_bytes(&self) -> usize {
        [self.weight_pipe(), self.input_pipe()].iter().map(|pipe| pipe.bytes() + pipe.barrier_bytes()).sum::<usize>()
            + SWIZZLE_BYTES
    }

    /// The fragments of sums that a lane holds, four floats each. Slabs alternate.
    pub fn fragments(&self) -> usize {
        self.slabs * self.tokens / FRAGMENT_TOKENS
    }

    pub fn sum_registers(&self, slab: usize) -> Registers {
        Registers::new(["low_sums", "high_sums"][slab], self.tokens / 2)
    }

    pub fn consumer_units(&self) -> usize {
        32 * self.warps
    }

    /// Whether the consumers need the registers of the producers' warpgroup.
    pub fn moves_registers(&self) -> bool {
        self.target.has_wgmma() && self.warps > 4 && 4 * self.fragments() * self.warps > 64 * 8
    }
}
