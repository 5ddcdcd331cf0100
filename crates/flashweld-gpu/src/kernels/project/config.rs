//! The shape of a projection kernel, and the sizes that follow from it.

use flashweld_core::{
    MatrixShape,
    layout::{CHUNK_GROUPS, GROUP_CODES, TILE_ROWS},
};

use crate::{
    Target,
    kernels::{epilogue::Ending, pipe::PipeShape},
};

/// The units that take one chunk together: four quads of rows times eight groups.
pub const TEAM: usize = 32;
/// The pairs that the epilogue finishes for each tile and token.
pub const TILE_PAIRS: usize = TILE_ROWS / 2;

/// Where the main loop finds the activations.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Staging {
    /// In shared memory, where the cube puts the floats, or their codes, itself.
    Floats { norm: bool },
    /// In shared memory, where the cube copies codes.
    Codes,
    /// In global memory, because they do not fit.
    Global,
}

/// A projection kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Project {
    pub matrices: [Option<MatrixShape>; 3],
    pub ending: Ending,
    pub staging: Staging,
    /// The tokens of one pass over the weights.
    pub tokens: usize,
    /// The cubes that share one pass.
    pub cubes: usize,
    /// The teams of a cube, which split the columns.
    pub teams: usize,
    /// The tiles that a cube multiplies between two epilogues.
    pub round: usize,
    /// The stages of the ring. With 0 there is none, and teams load straight to registers.
    pub stages: usize,
    /// The stages past the ring that the producer brings into L2 while the teams have not started.
    pub lookahead: usize,
    pub target: Target,
}

impl Project {
    pub fn shapes(&self) -> impl Iterator<Item = MatrixShape> + use<> {
        self.matrices.into_iter().flatten()
    }

    pub fn count(&self) -> usize {
        self.shapes().count()
    }

    pub fn shape(&self, index: usize) -> MatrixShape {
        self.matrices[index].expect("the index is below the count")
    }

    pub fn columns(&self) -> usize {
        self.shape(0).columns
    }

    /// The blocks of 32 columns, the last one padded.
    pub fn blocks(&self) -> usize {
        self.columns().div_ceil(GROUP_CODES)
    }

    pub fn chunks(&self, index: usize) -> usize {
        self.shape(index).layout().chunks(self.columns())
    }

    pub fn most_chunks(&self) -> usize {
        (0..self.count()).map(|index| self.chunks(index)).max().unwrap_or(0)
    }

    pub fn has_codes(&self) -> bool {
        self.shapes().any(|shape| shape.weight_type.is_quantized())
    }

    pub fn has_floats(&self) -> bool {
        self.shapes().any(|shape| !shape.weight_type.is_quantized())
    }

    pub fn has_norm(&self) -> bool {
        self.staging == Staging::Floats { norm: true }
    }

    /// Whether one copy of the main loop serves all the matrices.
    pub fn is_uniform(&self) -> bool {
        self.count() == 1 || self.stages > 0 && self.shapes().all(|shape| shape.layout() == self.shape(0).layout())
    }

    /// The tiles that must stay in one cube: a gate tile and its up tile.
    pub fn bundle(&self) -> usize {
        if self.ending.gate().is_some() { 2 } else { 1 }
    }

    /// The tiles of the matrices before `index`.
    pub fn tiles_before(&self, index: usize) -> usize {
        self.shapes().take(index).map(|shape| shape.tiles()).sum()
    }

    pub fn bundles(&self) -> usize {
        self.tiles_before(self.count()) / self.bundle()
    }

    /// The most tiles that a cube gets.
    pub fn cube_tiles(&self) -> usize {
        self.bundles().div_ceil(self.cubes) * self.bundle()
    }

    pub fn unit_count(&self) -> usize {
        self.teams * TEAM
    }

    /// The partial sums of one output: a plane leaves one.
    pub fn parts(&self) -> usize {
        self.unit_count() / self.target.plane
    }

    pub fn ring(&self) -> PipeShape {
        let chunk_bytes = self.shapes().map(|shape| shape.layout().chunk_bytes(CHUNK_GROUPS)).max().unwrap_or(0);
        let Self { stages, teams, target, .. } = *self;
        PipeShape {
            stages,
            stage_bytes: teams * chunk_bytes,
            copies: 1,
            reading_warps: teams,
            lanes_read: true,
            paired: false,
            target,
        }
    }

    /// The blocks of codes in shared memory.
    pub fn staged_code_blocks(&self) -> usize {
        if self.staging != Staging::Global && self.has_codes() { self.tokens * self.blocks() } else { 0 }
    }

    /// The blocks of floats in shared memory.
    pub fn staged_float_blocks(&self) -> usize {
        if self.staging != Staging::Global && self.has_floats() { self.tokens * self.blocks() } else { 0 }
    }

    /// The floats between the partial sums of two tiles or tokens. The padding spreads them over the banks.
    pub fn partial_stride(&self) -> usize {
        (self.parts() | 1) * TILE_ROWS
    }

    /// The shared memory of a cube, with room for the alignment of each array.
    pub fn shared_bytes(&self) -> usize {
        let activations = self.staged_code_blocks() * (GROUP_CODES + 8) + self.staged_float_blocks() * GROUP_CODES * 4;
        let sums = self.tokens * (self.round * self.partial_stride() + self.parts()) * 4;
        activations + sums + self.ring().bytes() + self.ring().barrier_bytes() + 384
    }
}
