//! Products of tiles in shared memory, on the cooperative matrices of Vulkan and Metal.
//!
//! A kernel cannot choose its plane size. So it deals its sums to as many *slots* as it has planes of the largest size, and
//! with smaller planes those past the slots only help to load.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};

use super::F2;
use crate::Cooperative;

/// Four 16-bit elements.
pub type Quad<T> = Vector<T, Const<4>>;

/// The quads from one row of a tile to the next. The padding spreads the rows over the banks.
pub const fn row_quads(columns: usize) -> usize {
    columns / 4 + 2
}

#[cube]
pub fn slot() -> usize {
    PLANE_POS as usize
}

#[cube]
fn zeros<T: Float>(#[comptime] ident: MatrixIdent, #[comptime] layout: MatrixLayout, #[comptime] shape: Cooperative) -> Matrix<T> {
    Matrix::<T>::from_value(ident, shape.rows, shape.columns, shape.depth, layout, T::new(0.0f32))
}

/// A fragment of a left operand, whose corner is at a row and a column of a tile that is `width` wide.
#[cube]
pub fn load_left<T: Float>(
    tile: &[Quad<T>],
    row: usize,
    #[comptime] column: usize,
    #[comptime] width: usize,
    #[comptime] shape: Cooperative,
) -> Matrix<T> {
    let (stride, mut fragment) = (comptime![row_quads(width)], zeros::<T>(MatrixIdent::A, MatrixLayout::RowMajor, shape));
    cmma::load(&mut fragment, &tile[row * stride + comptime![column / 4]..tile.len()], comptime![4 * stride as u32]);
    fragment
}

/// Where a right operand is in its tile.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Right {
    pub width: usize,
    /// Whether the tile has a row for each column of the sums.
    pub transposed: bool,
    /// The depth at which the step starts.
    pub depth: usize,
}

/// A slot's sums.
#[derive(CubeType)]
pub struct Sums {
    fragments: Sequence<Matrix<f32>>,
    #[cube(comptime)]
    down: usize,
    #[cube(comptime)]
    across: usize,
    #[cube(comptime)]
    shape: Cooperative,
}

#[cube]
impl Sums {
    pub fn zeros(#[comptime] rows: usize, #[comptime] columns: usize, #[comptime] shape: Cooperative) -> Sums {
        let (down, across) = comptime![(rows / shape.rows, columns / shape.columns)];
        let mut fragments = Sequence::<Matrix<f32>>::new();
        #[unroll]
        for _ in 0..comptime![down * across] {
            fragments.push(zeros::<f32>(MatrixIdent::Accumulator, MatrixLayout::Undefined, shape));
        }
        Sums { fragments, down, across, shape }
    }

    /// Writes the fragment at `down` and `across` to rows of `stride` pairs, with its corner at pair `start`.
    pub fn store(&self, pairs: &mut [F2], start: usize, stride: usize, #[comptime] down: usize, #[comptime] across: usize) {
        let (fragment, end) = (self.fragments.index(comptime![down * self.across + across]), pairs.len());
        cmma::store(&mut pairs[start..end], fragment, 2 * stride as u32, MatrixLayout::RowMajor);
    }

    /// The inverse of [`Sums::store`].
    pub fn load(&mut self, pairs: &[F2], start: usize, stride: usize, #[comptime] down: usize, #[comptime] across: usize) {
        let fragment = self.fragments.index_mut(comptime![down * self.across + across]);
        cmma::load_with_layout(fragment, &pairs[start..pairs.len()], 2 * stride as u32, MatrixLayout::RowMajor);
    }

    /// Writes `count` columns of fragments, from the `first`-th, with their corner at pair `start`.
    pub fn store_columns(&self, pairs: &mut [F2], start: usize, stride: usize, #[comptime] first: usize, #[comptime] count: usize) {
        #[unroll]
        for index in 0..comptime![self.down * count] {
            let (down, across) = comptime![(index / count, index % count)];
            self.store(pairs, start + self.offset(stride, down, across), stride, down, comptime![first + across]);
        }
    }

    /// The inverse of [`Sums::store_columns`].
    pub fn load_columns(&mut self, pairs: &[F2], start: usize, stride: usize, #[comptime] first: usize, #[comptime] count: usize) {
        #[unroll]
        for index in 0..comptime![self.down * count] {
            let (down, across) = comptime![(index / count, index % count)];
            let at = start + self.offset(stride, down, across);
            self.load(pairs, at, stride, down, comptime![first + across]);
        }
    }

    fn offset(&self, stride: usize, #[comptime] down: usize, #[comptime] across: usize) -> usize {
        comptime![down * self.shape.rows] * stride + comptime![across * self.shape.columns / 2]
    }
}

/// One step of `sums += left × right`. The left fragments are those from `first_left`, and the columns those from `first_column`.
#[cube]
pub fn multiply<T: Float>(
    sums: &Sums,
    lefts: &Sequence<Matrix<T>>,
    #[comptime] first_left: usize,
    tile: &[Quad<T>],
    first_column: usize,
    #[comptime] right: Right,
) {
    let (shape, stride) = comptime![(sums.shape, row_quads(right.width))];
    #[unroll]
    for across in 0..comptime![sums.across] {
        let column = first_column + comptime![across * shape.columns];
        let start = if right.transposed { column * stride + comptime![right.depth / 4] } else { comptime![right.depth * stride] + column / 4 };
        let layout = comptime![if right.transposed { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor }];
        let mut fragment = zeros::<T>(MatrixIdent::B, layout, shape);
        cmma::load(&mut fragment, &tile[start..tile.len()], comptime![4 * stride as u32]);
        #[unroll]
        for down in 0..comptime![sums.down] {
            let sum = sums.fragments.index(comptime![down * sums.across + across]);
            cmma::execute(lefts.index(comptime![first_left + down]), &fragment, sum, sum);
        }
    }
}

/// `sums += left × right` over a whole `depth`, for the left tile's rows from `first_row`.
#[cube]
pub fn multiply_tiles<T: Float>(
    sums: &Sums,
    left: &[Quad<T>],
    first_row: usize,
    tile: &[Quad<T>],
    first_column: usize,
    #[comptime] depth: usize,
    #[comptime] right: Right,
) {
    let shape = comptime![sums.shape];
    #[unroll]
    for step in 0..comptime![depth / shape.depth] {
        let mut lefts = Sequence::<Matrix<T>>::new();
        #[unroll]
        for down in 0..comptime![sums.down] {
            lefts.push(load_left::<T>(left, first_row + comptime![down * shape.rows], comptime![step * shape.depth], depth, shape));
        }
        multiply::<T>(sums, &lefts, 0usize, tile, first_column, comptime![Right { depth: step * shape.depth, ..right }]);
    }
}

/// Puts eight elements in a tile, as its `vector`-th eight of a row.
#[cube]
pub fn store_vector<T: Float>(tile: &mut [Quad<T>], row: usize, vector: usize, words: super::U4, #[comptime] width: usize) {
    #[unroll]
    for half in 0..2usize {
        let pair = super::collective::vector2::<u32>(words.extract(comptime![2 * half]), words.extract(comptime![2 * half + 1]));
        tile[row * comptime![row_quads(width)] + 2 * vector + half] = Quad::<T>::reinterpret(pair);
    }
}
