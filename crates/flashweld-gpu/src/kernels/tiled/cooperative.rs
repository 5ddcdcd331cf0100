//! The tiled projection on cooperative matrices: a cube takes some tokens by some rows, and one *split* of the columns.
//!
//! At each step it decodes 64 columns of its weights to f16 in shared memory, beside those of the staged activations, while
//! the next step's are on their way to registers. A gate row and its up row are adjacent in a tile, so that each
//! [pair](Pair) is. With several splits the sums go to the workspace, and a second launch adds them in order.

use cubecl::prelude::*;
use flashweld_core::{
    MatrixShape,
    layout::{GROUP_CODES, Layout},
    operand::Role,
};
use half::f16;

use super::config::Operand;
use crate::{
    Cooperative, Target,
    kernels::{
        F2, PLAIN_UNITS, Program, U4,
        collective::{cube_index, filled, token_and_item, unit, vector4},
        cooperative::{Panel, Sums, multiply_panels, panel_bytes, slot},
        epilogue::{Ending, Pair},
        operands::{Setting, operand, read, setting, token_count},
        weights::{RowGroup, SCALE_WORDS, fetch_row_group},
    },
};

pub const SPLITS: Setting = Setting::Own(0);
/// The columns of a step.
pub const STEP: usize = 64;
const STEP_VECTORS: usize = STEP / 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiles {
    pub matrices: [Option<MatrixShape>; 3],
    pub operand: Operand,
    pub ending: Ending,
    /// The tokens and the weight rows of a tile, and those of a slot.
    pub tile: [usize; 2],
    pub slot: [usize; 2],
    pub is_split: bool,
    pub target: Target,
}

impl Tiles {
    fn fragment(&self) -> Cooperative {
        self.target.cooperative.expect("the kernel is only planned where there are cooperative matrices")
    }

    fn shapes(&self) -> impl Iterator<Item = MatrixShape> + use<> {
        self.matrices.into_iter().flatten()
    }

    fn shape(&self, index: usize) -> MatrixShape {
        self.matrices[index].expect("the index is below the count")
    }

    /// The matrices that share a tile.
    fn sharing(&self) -> usize {
        if self.ending.gate().is_some() { 2 } else { 1 }
    }

    /// The rows that a tile has of one matrix.
    fn matrix_rows(&self) -> usize {
        self.tile[1] / self.sharing()
    }

    fn row_tiles_before(&self, index: usize) -> usize {
        self.shapes().take(index).map(|shape| shape.rows.div_ceil(self.matrix_rows())).sum()
    }

    pub fn row_tiles(&self) -> usize {
        self.row_tiles_before(self.shapes().count() / self.sharing())
    }

    pub fn steps(&self) -> usize {
        self.operand.columns.div_ceil(STEP)
    }

    fn slots(&self) -> usize {
        self.tile[0] / self.slot[0] * (self.tile[1] / self.slot[1])
    }

    /// The pairs of one token, with those that pad the tiles.
    pub fn pairs(&self) -> usize {
        self.row_tiles() * self.tile[1] / 2
    }

    /// The pairs of a fragment of every slot.
    fn exchanged(&self) -> usize {
        if self.is_split { 1 } else { self.slots() * self.fragment().rows * self.fragment().columns / 2 }
    }

    pub fn shared_bytes(&self) -> usize {
        panel_bytes(self.tile[0] + self.tile[1], STEP) + 8 * self.exchanged() + 64
    }

    /// The *items* that a unit decodes at a step, each 32 columns of a row; and the words that it holds of one.
    fn items(&self) -> usize {
        (self.tile[1] * STEP / GROUP_CODES).div_ceil(self.units())
    }

    fn item_words(&self) -> usize {
        let words = |layout: Layout| layout.groups(GROUP_CODES) * layout.code_planes() + SCALE_WORDS;
        self.shapes().map(|shape| words(shape.layout())).max().unwrap_or(0)
    }

    fn input_vectors(&self) -> usize {
        (self.tile[0] * STEP_VECTORS).div_ceil(self.units())
    }

    /// Whether a matrix is the first of its layout, whose decoding serves the others too.
    fn leads(&self, index: usize) -> bool {
        self.shapes().position(|shape| shape.layout() == self.shape(index).layout()) == Some(index)
    }
}

impl Program for Tiles {
    fn name(&self) -> &'static str {
        "cooperative_projection"
    }

    fn units(&self) -> usize {
        self.slots() * self.fragment().plane
    }

    fn expand(&self, scope: &Scope) {
        project::expand(scope, *self);
    }
}

/// The matrix of a tile of rows, and the tile's first row in it.
#[cube]
fn locate(row_tile: usize, #[comptime] config: Tiles) -> (usize, usize) {
    let mut matrix = 0usize;
    let mut within = row_tile;
    #[unroll]
    for index in 1..comptime![config.shapes().count() / config.sharing()] {
        if row_tile >= comptime![config.row_tiles_before(index)] {
            matrix = index.runtime();
            within = row_tile - comptime![config.row_tiles_before(index)];
        }
    }
    (matrix, within * comptime![config.matrix_rows()])
}

/// The pair that is the `index`-th of a tile of rows, and its token's factor.
#[cube]
fn begin_pair(wanted: bool, token: usize, row_tile: usize, index: usize, #[comptime] config: Tiles) -> (Pair, f32) {
    let (matrix, first_row) = locate(row_tile, config);
    let pair = Pair::begin(wanted, token, matrix, first_row + index * comptime![2 / config.sharing()], config.ending);
    (pair, read::<f32>(Role::Factors, min(token, token_count() - 1)))
}

/// One of a unit's items.
#[derive(CubeType)]
struct Item {
    exists: bool,
    matrix: usize,
    /// Its row in the matrix and in the tile, and which 32 columns of the step it has.
    row: usize,
    place: usize,
    part: usize,
}

#[cube]
fn own_item(row_tile: usize, #[comptime] index: usize, #[comptime] config: Tiles) -> Item {
    let (rows, parts) = comptime![(config.matrix_rows(), STEP / GROUP_CODES)];
    let (number, (matrix, first_row)) = (comptime![index * config.units()] + unit(), locate(row_tile, config));
    let side = number / comptime![rows * parts];
    Item {
        exists: comptime![(index + 1) * config.units() <= config.tile[1] * parts] || side < comptime![config.sharing()],
        matrix: matrix + side,
        row: first_row + number % rows,
        place: number % rows * comptime![config.sharing()] + side,
        part: number / rows % parts,
    }
}

/// A step's weights and activations on their way to shared memory.
#[derive(CubeType)]
struct Fetched {
    weights: Array<u32>,
    inputs: Array<U4>,
    row_tile: usize,
    first_token: usize,
    #[cube(comptime)]
    config: Tiles,
}

#[cube]
impl Fetched {
    /// Rows and tokens past the last repeat it, and so do the groups past a row's last, whose activations are zeros.
    fn fetch(&mut self, step: usize) {
        let config = comptime![self.config];
        #[unroll]
        for index in 0..comptime![config.items()] {
            let item = own_item(self.row_tile, index, config);
            #[unroll]
            for matrix in 0..comptime![config.shapes().count()] {
                let (shape, layout) = comptime![(config.shape(matrix), config.shape(matrix).layout())];
                if item.exists && (comptime![config.shapes().count() == 1] || item.matrix == matrix) {
                    let (packed, groups) =
                        (operand::<u32>(comptime![Role::Matrix(matrix as u8)]), comptime![layout.groups(GROUP_CODES)]);
                    let row = min(item.row, comptime![shape.tiles() * 16 - 1]);
                    #[unroll]
                    for own in 0..groups {
                        let wanted = (step * comptime![STEP / GROUP_CODES] + item.part) * groups + own;
                        let group = min(wanted, comptime![layout.groups(shape.columns) - 1]);
                        let first = comptime![index * config.item_words() + own * layout.code_planes()];
                        fetch_row_group(&mut self.weights, first, &packed, row, group, shape);
                    }
                }
            }
        }
        #[unroll]
        for index in 0..comptime![config.input_vectors()] {
            let number = comptime![index * config.units()] + unit();
            let token = min(self.first_token + number / STEP_VECTORS, token_count() - 1);
            let at =
                token * comptime![config.operand.padded_columns() / 8] + step * STEP_VECTORS + number % STEP_VECTORS;
            self.inputs[index] = read::<U4>(Role::Staged, at);
        }
    }

    fn stage(&self, weights: &mut Panel<f16>, inputs: &mut Panel<f16>) {
        let config = comptime![self.config];
        #[unroll]
        for index in 0..comptime![config.items()] {
            let item = own_item(self.row_tile, index, config);
            #[unroll]
            for matrix in 0..comptime![config.shapes().count()] {
                if comptime![config.leads(matrix)] {
                    let alike = comptime![
                        (config.shapes().enumerate())
                            .map(|(other, shape)| u32::from(shape.layout() == config.shape(matrix).layout()) << other)
                            .sum::<u32>()
                    ];
                    let all = comptime![alike.count_ones() as usize == config.shapes().count()];
                    if item.exists && (all || (alike.runtime() >> item.matrix as u32) & 1 != 0) {
                        self.decode(weights, &item, index, comptime![config.shape(matrix).layout()]);
                    }
                }
            }
        }
        #[unroll]
        for index in 0..comptime![config.input_vectors()] {
            let number = comptime![index * config.units()] + unit();
            if comptime![(index + 1) * config.units() <= config.tile[0] * STEP_VECTORS]
                || number < comptime![config.tile[0] * STEP_VECTORS]
            {
                inputs.store(number / STEP_VECTORS, number % STEP_VECTORS, self.inputs[index]);
            }
        }
    }

    fn decode(&self, weights: &mut Panel<f16>, item: &Item, #[comptime] index: usize, #[comptime] layout: Layout) {
        let (config, vectors) = comptime![(self.config, layout.group_columns() / 8)];
        #[unroll]
        for own in 0..comptime![layout.groups(GROUP_CODES)] {
            let first = comptime![index * config.item_words() + own * layout.code_planes()];
            let group = RowGroup::fetched(&self.weights, first, item.row, layout, config.target);
            #[unroll]
            for vector in 0..vectors {
                let (low, high) = (
                    group.interleaved_halves(comptime![2 * vector]),
                    group.interleaved_halves(comptime![2 * vector + 1]),
                );
                let words = vector4::<u32>(
                    low.extract(0usize),
                    low.extract(1usize),
                    high.extract(0usize),
                    high.extract(1usize),
                );
                weights.store(item.place, 4 * item.part + comptime![own * vectors + vector], words);
            }
        }
    }
}

/// The first token and the first row of a slot, within its tile.
#[cube]
fn corner(slot: usize, #[comptime] config: Tiles) -> (usize, usize) {
    let across = comptime![config.tile[1] / config.slot[1]];
    (slot / across * comptime![config.slot[0]], slot % across * comptime![config.slot[1]])
}

#[cube]
fn project(#[comptime] config: Tiles) {
    let (tokens, rows) = comptime![(config.tile[0], config.tile[1])];
    let (cube, token_tiles) = (cube_index(config.target), (token_count() + comptime![tokens - 1]) / tokens);
    let (first_token, row_tile) = (cube % token_tiles * tokens, cube / token_tiles % comptime![config.row_tiles()]);
    let (split, steps) = (cube / token_tiles / comptime![config.row_tiles()], comptime![config.steps()]);
    let (first, end) = (split * steps / setting(SPLITS) as usize, (split + 1) * steps / setting(SPLITS) as usize);

    let mut weights = Panel::<f16>::new(rows, STEP, comptime![config.fragment()]);
    let mut inputs = Panel::<f16>::new(tokens, STEP, comptime![config.fragment()]);
    let mut fetched = Fetched {
        weights: filled::<u32>(0u32, comptime![config.items() * config.item_words()]),
        inputs: Array::<U4>::new(comptime![config.input_vectors()]),
        row_tile,
        first_token,
        config,
    };
    let sums = Sums::zeros(comptime![config.slot[0]], comptime![config.slot[1]], comptime![config.fragment()]);
    let (has_slot, (token, row)) = (has_slot(config), corner(slot(), config));
    fetched.fetch(first);
    for step in first..end {
        fetched.stage(&mut weights, &mut inputs);
        sync_cube();
        fetched.fetch(min(step + 1, end - 1));
        if has_slot {
            multiply_panels::<f16>(&sums, &inputs, token, &weights, row, true);
        }
        sync_cube();
    }

    if !config.is_split {
        finish(&sums, first_token, row_tile, config);
    } else if has_slot {
        let stride = comptime![config.pairs()];
        let start = (split * token_tiles * tokens + first_token + token) * stride + (row_tile * rows + row) / 2;
        let across = comptime![config.slot[1] / config.fragment().columns];
        sums.store_columns(&mut operand::<F2>(Role::Scratch), start, stride.runtime(), 0usize, across);
    }
}

#[cube]
fn has_slot(#[comptime] config: Tiles) -> bool {
    comptime![config.fragment().plane == config.target.plane] || slot() < comptime![config.slots()]
}

/// Runs the epilogue on one fragment of every slot at a time. The loop stays rolled, which keeps the code short.
#[cube]
fn finish(sums: &Sums, first_token: usize, row_tile: usize, #[comptime] config: Tiles) {
    let shape = comptime![config.fragment()];
    let (down, across) = comptime![(config.slot[0] / shape.rows, config.slot[1] / shape.columns)];
    let (width, size) = comptime![(shape.columns / 2, shape.rows * shape.columns / 2)];
    let own = comptime![config.exchanged().div_ceil(config.units())];
    let mut exchange = Shared::<[F2]>::new_aligned_slice(comptime![config.exchanged()], 16usize);
    for fragment in 0..comptime![down * across] {
        let mut pairs = Sequence::<Pair>::new();
        let mut factors = Array::<f32>::new(own);
        #[unroll]
        for index in 0..own {
            let at = comptime![index * config.units()] + unit();
            let (slot_token, slot_row) = corner(at / size, config);
            let token = first_token + slot_token + fragment / across * shape.rows + at % size / width;
            let place = slot_row / 2 + fragment % across * width + at % width;
            let (pair, factor) = begin_pair(at < comptime![config.exchanged()], token, row_tile, place, config);
            pairs.push(pair);
            factors[index] = factor;
        }
        sync_cube();
        #[unroll]
        for candidate in 0..comptime![down * across] {
            if fragment == candidate && has_slot(config) {
                sums.store(
                    &mut exchange,
                    slot() * size,
                    width.runtime(),
                    comptime![candidate / across],
                    comptime![candidate % across],
                );
            }
        }
        sync_cube();
        let mut pages = Array::<u32>::new(own);
        #[unroll]
        for index in 0..own {
            pages[index] = pairs.index(index).find_page();
        }
        #[unroll]
        for index in 0..own {
            let both = exchange[(comptime![index * config.units()] + unit()) % comptime![config.exchanged()]]
                * F2::new(factors[index]);
            pairs.index(index).finish(both.extract(0usize), both.extract(1usize), pages[index]);
        }
    }
}

/// Adds the splits' sums, and runs the epilogue, with a unit for each pair.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct JoinSplits(pub Tiles);

impl Program for JoinSplits {
    fn name(&self) -> &'static str {
        "join_splits"
    }

    fn units(&self) -> usize {
        PLAIN_UNITS
    }

    fn expand(&self, scope: &Scope) {
        join_splits::expand(scope, self.0);
    }
}

#[cube]
fn join_splits(#[comptime] config: Tiles) {
    let (pairs, tile_pairs, tokens) = comptime![(config.pairs(), config.tile[1] / 2, config.tile[0])];
    let (token, item) = token_and_item(pairs, config.target);
    if item < pairs {
        let (pair, factor) = begin_pair(true, token, item / tile_pairs, item % tile_pairs, config);
        let (page, padded) = (pair.find_page(), (token_count() + comptime![tokens - 1]) / tokens * tokens);
        let mut both = F2::new(0.0f32);
        for split in 0..setting(SPLITS) as usize {
            both += read::<F2>(Role::Scratch, (split * padded + token) * pairs + item);
        }
        pair.finish(both.extract(0usize) * factor, both.extract(1usize) * factor, page);
    }
}
