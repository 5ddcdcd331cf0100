//! The products on cooperative matrices, for 16-bit types.
//!
//! Nothing says which lane holds which element of such a matrix, so scores and probabilities pass through shared memory on
//! their way to and from the lanes. The tile's rows and its outputs stay in fragments. The outputs make that trip only when a
//! row's level rises, and at the end.

use cubecl::{cmma::Matrix, prelude::*};
use flashweld_core::attention::Dtype;

use super::{
    super::{
        Flash, place,
        sizes::Tensor,
        softmax::Softmax,
        tile::{Tile, lane_row},
    },
    Products,
};
use crate::{
    Cooperative,
    kernels::{
        F2, U4,
        cast::bf16_bits,
        collective::{filled, pack_halves, transpose_in_fours, unit},
        cooperative::{Panel, Sums, multiply, multiply_panels, panel_bytes, slot},
        operands::read,
    },
};

impl Flash {
    fn fragment(&self) -> Cooperative {
        self.target.cooperative.expect("the level is only planned where there are cooperative matrices")
    }

    fn slots(&self) -> usize {
        (32 * self.warps / self.fragment().plane).min(self.tile_rows() / self.fragment().rows)
    }

    fn slot_rows(&self) -> usize {
        self.tile_rows() / self.slots()
    }

    /// The columns of the tile that the keys and the values take turns in.
    fn streamed_width(&self) -> usize {
        self.width(Tensor::Queries).max(self.width(Tensor::Partner)).max(self.slice)
    }

    /// The pairs from one row of scores to the next. The padding spreads a plane's reads over the banks.
    fn score_stride(&self) -> usize {
        self.block / 2 + 4
    }

    /// The first fragment of a step of a resident tensor.
    fn resident_fragment(&self, tensor: Tensor, step: usize) -> usize {
        let earlier = if tensor == Tensor::Partner { self.width(Tensor::Queries) / self.fragment().depth } else { 0 };
        (earlier + step) * self.slot_rows() / self.fragment().rows
    }
}

pub fn shared_bytes(config: &Flash) -> usize {
    let (rows, block) = (config.tile_rows(), config.block);
    panel_bytes(block, config.streamed_width()) + panel_bytes(rows, block) + 8 * rows * config.score_stride() + 96
}

#[derive(CubeType)]
pub struct Fragments<T: Float> {
    streamed: Panel<T>,
    scores: Shared<[F2]>,
    probabilities: Panel<T>,
    /// Whether any row's level has risen at this block.
    risen: Shared<[u32]>,
    resident: Sequence<Matrix<T>>,
    outputs: Sums,
    /// What the lane's rows of outputs must be multiplied by, and whether there are any outputs yet.
    carried: Array<f32>,
    started: Array<bool>,
    #[cube(comptime)]
    config: Flash,
}

#[cube]
fn has_slot(#[comptime] config: Flash) -> bool {
    comptime![
        config.slots() * config.target.plane == 32 * config.warps && config.fragment().plane == config.target.plane
    ] || slot() < comptime![config.slots()]
}

#[cube]
fn first_row(#[comptime] config: Flash) -> usize {
    min(slot(), comptime![config.slots() - 1]) * comptime![config.slot_rows()]
}

/// Copies `columns` of a tensor's rows, from `first_dim`, to a panel. What does not exist is zeros.
#[cube]
fn stage<T: Float>(
    staged: &mut Panel<T>,
    tile: &Tile,
    first_key: usize,
    first_dim: usize,
    #[comptime] tensor: Tensor,
    #[comptime] columns: usize,
    #[comptime] config: Flash,
) {
    let rows = comptime![if tensor.is_resident() { config.tile_rows() } else { config.block }];
    let (units, vectors) = comptime![(32 * config.warps, columns / 8)];
    let mut loaded = filled::<U4>(U4::new(0u32), comptime![(rows * vectors).div_ceil(units)]);
    #[unroll]
    for round in 0..comptime![(rows * vectors).div_ceil(units)] {
        let index = comptime![round * units] + unit();
        let ((start, live), dim) =
            (tile.source_row(tensor, first_key, index / vectors, config), first_dim + index % vectors * 8);
        if live && dim < comptime![config.dims(tensor)] {
            loaded[round] = read::<U4>(comptime![tensor.role()], (start + dim) / 8);
        }
    }
    #[unroll]
    for round in 0..comptime![(rows * vectors).div_ceil(units)] {
        let index = comptime![round * units] + unit();
        if comptime![(round + 1) * units <= rows * vectors] || index < comptime![rows * vectors] {
            staged.store(index / vectors, index % vectors, loaded[round]);
        }
    }
}

/// The pair of the scores' memory that holds a lane's element `index`, and the next, of subtiles `width` wide.
#[cube]
fn own_pair(#[comptime] index: usize, #[comptime] width: usize, #[comptime] config: Flash) -> usize {
    let (row, column) = comptime![place(index, width)];
    lane_row(row, config) * comptime![config.score_stride()] + comptime![column / 2] + unit() % 4
}

/// Puts `columns` of the outputs, from `first`, in the scores' memory.
#[cube]
fn show_outputs<T: Float>(this: &mut Fragments<T>, #[comptime] first: usize, #[comptime] columns: usize) {
    let (config, each) = comptime![(this.config, this.config.fragment().columns)];
    let stride = comptime![config.score_stride()];
    sync_cube();
    if has_slot(config) {
        this.outputs.store_columns(
            &mut this.scores,
            first_row(config) * stride,
            stride.runtime(),
            comptime![first / each],
            comptime![columns / each],
        );
    }
    sync_cube();
}

#[cube]
fn carry_outputs<T: Float>(this: &mut Fragments<T>) {
    let (config, each) = comptime![(this.config, this.config.fragment().columns)];
    let stride = comptime![config.score_stride()];
    #[unroll]
    for round in 0..comptime![config.slice.div_ceil(config.block)] {
        let (first, columns) = comptime![(round * config.block, config.block.min(config.slice - round * config.block))];
        show_outputs::<T>(this, first, columns);
        #[unroll]
        for pair in 0..comptime![columns / 4] {
            this.scores[own_pair(comptime![2 * pair], columns, config)] *= F2::new(this.carried[comptime![pair % 2]]);
        }
        sync_cube();
        this.outputs.load_columns(
            &this.scores,
            first_row(config) * stride,
            stride.runtime(),
            comptime![first / each],
            comptime![columns / each],
        );
    }
}

#[cube]
impl<T: Float> Products for Fragments<T> {
    fn open(tile: &Tile, #[comptime] config: Flash) -> Self {
        let (rows, shape) = comptime![(config.tile_rows(), config.fragment())];
        let mut probabilities = Panel::<T>::new(rows, config.block, shape);
        let mut resident = Sequence::<Matrix<T>>::new();
        #[unroll]
        for index in 0..2usize {
            let tensor = comptime![[Tensor::Queries, Tensor::Partner][index]];
            #[unroll]
            for step in 0..comptime![config.width(tensor) / shape.depth] {
                let column = comptime![step * shape.depth % config.block];
                if comptime![column == 0] {
                    sync_cube();
                    let first = comptime![step * shape.depth].runtime();
                    stage::<T>(&mut probabilities, tile, 0usize, first, tensor, config.block, config);
                    sync_cube();
                }
                probabilities.load_lefts(&mut resident, first_row(config), comptime![config.slot_rows()], column);
            }
        }
        Fragments::<T> {
            streamed: Panel::<T>::new(config.block, comptime![config.streamed_width()], shape),
            scores: Shared::<[F2]>::new_aligned_slice(comptime![rows * config.score_stride()], 16usize),
            probabilities,
            risen: Shared::<[u32]>::new_slice(1usize),
            resident,
            outputs: Sums::zeros(comptime![config.slot_rows()], config.slice, shape),
            carried: filled::<f32>(1.0f32, 2usize),
            started: filled::<bool>(false, 1usize),
            config,
        }
    }

    fn dots(this: &mut Self, _tile: &Tile, seen: &Tile, first_key: usize, #[comptime] tensor: Tensor) -> Array<f32> {
        let (config, shape) = comptime![(this.config, this.config.fragment())];
        sync_cube();
        stage::<T>(
            &mut this.streamed,
            seen,
            first_key,
            0usize,
            comptime![tensor.streamed()],
            comptime![config.width(tensor)],
            config,
        );
        if unit() == 0 {
            this.risen[0] = 0;
        }
        sync_cube();
        if has_slot(config) {
            let (sums, stride) =
                (Sums::zeros(comptime![config.slot_rows()], config.block, shape), comptime![config.score_stride()]);
            #[unroll]
            for step in 0..comptime![config.width(tensor) / shape.depth] {
                let (first, depth) = comptime![(config.resident_fragment(tensor, step), step * shape.depth)];
                multiply::<T>(&sums, &this.resident, first, &this.streamed, 0usize, depth, true);
            }
            sums.store_columns(
                &mut this.scores,
                first_row(config) * stride,
                stride.runtime(),
                0usize,
                comptime![config.block / shape.columns],
            );
        }
        sync_cube();
        let mut scores = Array::<f32>::new(comptime![config.lane_scores()]);
        #[unroll]
        for pair in 0..comptime![config.lane_scores() / 2] {
            let both = this.scores[own_pair(comptime![2 * pair], config.block, config)];
            scores[comptime![2 * pair]] = both.extract(0usize);
            scores[comptime![2 * pair + 1]] = both.extract(1usize);
        }
        scores
    }

    fn rescale(this: &mut Self, softmax: &Softmax) {
        let config = comptime![this.config];
        this.carried[0] = softmax.carry(0usize, config);
        this.carried[1] = softmax.carry(2usize, config);
        if this.started[0] && softmax.has_risen(config) {
            this.risen[0] = 1;
        }
        this.started[0] = true;
    }

    fn mix(this: &mut Self, weights: &Array<f32>, tile: &Tile, first_key: usize, #[comptime] tensor: Tensor) {
        let config = comptime![this.config];
        stage::<T>(&mut this.streamed, tile, first_key, tile.first_dim, tensor, config.slice, config);
        // Four lanes trade their pairs, so that each has eight columns of one row.
        #[unroll]
        for sixteen in 0..comptime![config.block / 16] {
            let mut words = U4::new(0u32);
            #[unroll]
            for word in 0..4usize {
                let at = comptime![8 * sixteen + 2 * word];
                let (low, high) = (weights[at], weights[comptime![at + 1]]);
                let halves = comptime![config.variant.dtype == Dtype::F16];
                words
                    .insert(word, if halves { pack_halves(low, high) } else { bf16_bits(low) | bf16_bits(high) << 16 });
            }
            let row = lane_row(0usize, config) + unit() % 2 * 8;
            this.probabilities.store(row, comptime![2 * sixteen] + unit() % 4 / 2, transpose_in_fours(words));
        }
        sync_cube();
        if comptime![!config.pass.has_partner() && !config.pass.is_transposed()] {
            if this.risen[0] != 0 {
                carry_outputs::<T>(this);
            }
        }
        if has_slot(config) {
            multiply_panels::<T>(&this.outputs, &this.probabilities, first_row(config), &this.streamed, 0usize, false);
        }
    }

    fn outputs(this: &mut Self) -> Array<f32> {
        let config = comptime![this.config];
        let mut outputs = Array::<f32>::new(comptime![config.lane_outputs()]);
        #[unroll]
        for round in 0..comptime![config.slice.div_ceil(config.block)] {
            let (first, columns) =
                comptime![(round * config.block, config.block.min(config.slice - round * config.block))];
            show_outputs::<T>(this, first, columns);
            #[unroll]
            for pair in 0..comptime![columns / 4] {
                let both = this.scores[own_pair(comptime![2 * pair], columns, config)];
                outputs[comptime![first / 2 + 2 * pair]] = both.extract(0usize);
                outputs[comptime![first / 2 + 2 * pair + 1]] = both.extract(1usize);
            }
        }
        outputs
    }
}
