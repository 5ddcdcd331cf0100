//! The forward pass's softmax. It bounds the speed, so after a tile's first block it looks for no maximum: it keeps the
//! scores, and does them again if their probabilities overflow. ALiBi and masks would make that common, so they keep the maximum.

use cubecl::prelude::*;

use super::super::{
    Flash,
    dropout::drop_some,
    scores::Row,
    softmax::{Exponents, Softmax, as_operands},
    tile::Tile,
};
use crate::kernels::{
    U4,
    collective::{Reduce, across_lanes, filled},
};

/// A lane's rows of a tile, on their way through its blocks.
#[derive(CubeType)]
pub struct Progress {
    pub tile: Tile,
    pub rows: Sequence<Row>,
    pub terms: Array<f32>,
    pub softmax: Softmax,
    pub last_key: usize,
    #[cube(comptime)]
    pub config: Flash,
}

/// A block's scores, which each row's factor has yet to multiply.
#[derive(CubeType)]
pub struct Block {
    pub key: usize,
    pub scores: Array<f32>,
    pub factors: Array<f32>,
}

#[cube]
impl Progress {
    /// Makes a block's probabilities the operands of the second product, and returns their sums.
    fn weigh(&self, block: &Block, exponents: &Exponents, operands: &mut Array<U4>) -> Array<f32> {
        let config = comptime![self.config];
        let mut probabilities = Array::<f32>::new(comptime![config.lane_scores()]);
        #[unroll]
        for index in 0..comptime![config.lane_scores()] {
            probabilities[index] = block.scores[index];
        }
        let sums = exponents.exponentiate(&mut probabilities, config);
        drop_some(&mut probabilities, &self.rows, block.key, config);
        as_operands(&probabilities, operands, config);
        sums
    }

    /// Takes a block in, after the `wanted` rows have followed its maximum.
    fn add_raised(&mut self, block: &mut Block, wanted: &Array<bool>, operands: &mut Array<U4>) {
        let config = comptime![self.config];
        let exponents = self.softmax.raise(&mut block.scores, &block.factors, wanted, config);
        let sums = self.weigh(&*block, &exponents, operands);
        self.softmax.add(&sums, config);
    }

    /// Takes a block in, and says whether the outputs must be brought to new levels.
    pub fn add(&mut self, block: &mut Block, operands: &mut Array<U4>) -> bool {
        let config = comptime![self.config];
        if comptime![config.variant.alibi || config.variant.mask.is_some()] {
            self.add_at_maximum(block, operands);
            plane_any(self.softmax.has_risen(config))
        } else {
            self.add_hopefully(block, operands)
        }
    }

    pub fn add_at_maximum(&mut self, block: &mut Block, operands: &mut Array<U4>) {
        self.add_raised(block, &filled::<bool>(true, comptime![self.config.lane_rows()]), operands);
    }

    /// Tries the present levels first, and says whether any failed.
    fn add_hopefully(&mut self, block: &mut Block, operands: &mut Array<U4>) -> bool {
        let (config, rows) = comptime![(self.config, self.config.lane_rows())];
        let sums = self.weigh(&*block, &self.softmax.exponents(&block.factors, config), operands);
        let mut overflows = Array::<bool>::new(rows);
        let mut any = false;
        #[unroll]
        for row in 0..rows {
            overflows[row] = self.softmax.overflows(sums[row], row, config);
            any |= overflows[row];
        }
        let again = plane_any(any);
        if again {
            // Each row decides for itself, so that its bits do not depend on the warp's other rows.
            #[unroll]
            for row in 0..rows {
                overflows[row] = across_lanes::<u32>(u32::cast_from(overflows[row]), 1usize, 4usize, Reduce::Max) != 0;
            }
            self.add_raised(block, &overflows, operands);
        } else {
            self.softmax.add(&sums, config);
        }
        again
    }
}
