//! Products of tiles in shared memory, on the cooperative matrices of Vulkan and Metal.
//!
//! A kernel cannot choose its plane size. So it deals its sums to as many *slots* as it has planes of the largest size, and
//! with smaller planes those past the slots only help to load.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};

use super::{F2, U4, collective::vector2};
use crate::Cooperative;

/// Four 16-bit elements.
type Quad<T> = Vector<T, Const<4>>;

/// The quads from one row of a panel to the next. The padding spreads the rows over the banks.
const fn row_quads(width: usize) -> usize {
    width / 4 + 2
}

pub const fn panel_bytes(rows: usize, width: usize) -> usize {
    8 * rows * row_quads(width)
}

/// An operand in shared memory.
#[derive(CubeType)]
pub struct Panel<T: Float> {
    quads: Shared<[Quad<T>]>,
    #[cube(comptime)]
    width: usize,
    #[cube(comptime)]
    shape: Cooperative,
}

#[cube]
impl<T: Float> Panel<T> {
    pub fn new(#[comptime] rows: usize, #[comptime] width: usize, #[comptime] shape: Cooperative) -> Panel<T> {
        Panel::<T> {
            quads: Shared::<[Quad<T>]>::new_aligned_slice(comptime![rows * row_quads(width)], 16usize),
            width,
            shape,
        }
    }

    /// Puts eight elements in it, as the `vector`-th eight of a row.
    pub fn store(&mut self, row: usize, vector: usize, words: U4) {
        let at = row * comptime![row_quads(self.width)] + 2 * vector;
        self.quads[at] = Quad::<T>::reinterpret(vector2::<u32>(words.extract(0usize), words.extract(1usize)));
        self.quads[at + 1] = Quad::<T>::reinterpret(vector2::<u32>(words.extract(2usize), words.extract(3usize)));
    }

    /// The fragment whose corner is at a row and a column.
    fn load(
        &self,
        row: usize,
        column: usize,
        #[comptime] ident: MatrixIdent,
        #[comptime] layout: MatrixLayout,
    ) -> Matrix<T> {
        let (stride, mut fragment) =
            (comptime![row_quads(self.width)], zeros::<T>(ident, layout, comptime![self.shape]));
        cmma::load(
            &mut fragment,
            &self.quads[row * stride + column / 4..self.quads.len()],
            comptime![4 * stride as u32],
        );
        fragment
    }

    /// Adds the left operands of `rows` from `first_row`, at a column.
    pub fn load_lefts(
        &self,
        lefts: &mut Sequence<Matrix<T>>,
        first_row: usize,
        #[comptime] rows: usize,
        #[comptime] column: usize,
    ) {
        #[unroll]
        for down in 0..comptime![rows / self.shape.rows] {
            lefts.push(self.load(
                first_row + comptime![down * self.shape.rows],
                column.runtime(),
                MatrixIdent::A,
                MatrixLayout::RowMajor,
            ));
        }
    }
}

#[cube]
pub fn slot() -> usize {
    PLANE_POS as usize
}

#[cube]
fn zeros<T: Float>(
    #[comptime] ident: MatrixIdent,
    #[comptime] layout: MatrixLayout,
    #[comptime] shape: Cooperative,
) -> Matrix<T> {
    Matrix::<T>::from_value(ident, shape.rows, shape.columns, shape.depth, layout, T::from_int(0))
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
    pub fn store(
        &self,
        pairs: &mut [F2],
        start: usize,
        stride: usize,
        #[comptime] down: usize,
        #[comptime] across: usize,
    ) {
        let (fragment, end) = (self.fragments.index(comptime![down * self.across + across]), pairs.len());
        cmma::store(&mut pairs[start..end], fragment, 2 * stride as u32, MatrixLayout::RowMajor);
    }

    /// The inverse of [`Sums::store`].
    pub fn load(
        &mut self,
        pairs: &[F2],
        start: usize,
        stride: usize,
        #[comptime] down: usize,
        #[comptime] across: usize,
    ) {
        let fragment = self.fragments.index_mut(comptime![down * self.across + across]);
        cmma::load_with_layout(fragment, &pairs[start..pairs.len()], 2 * stride as u32, MatrixLayout::RowMajor);
    }

    /// Writes `count` columns of fragments, from the `first`-th, with their corner at pair `start`.
    pub fn store_columns(
        &self,
        pairs: &mut [F2],
        start: usize,
        stride: usize,
        #[comptime] first: usize,
        #[comptime] count: usize,
    ) {
        #[unroll]
        for index in 0..comptime![self.down * count] {
            let (down, across) = comptime![(index / count, index % count)];
            self.store(pairs, start + self.offset(stride, down, across), stride, down, comptime![first + across]);
        }
    }

    /// The inverse of [`Sums::store_columns`].
    pub fn load_columns(
        &mut self,
        pairs: &[F2],
        start: usize,
        stride: usize,
        #[comptime] first: usize,
        #[comptime] count: usize,
    ) {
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

/// The step of `sums += left × right` that starts at `depth`, with the left fragments from `first_left`. The sums' columns are
/// the right operand's from `first_column`, or its rows if it is `transposed`.
#[cube]
pub fn multiply<T: Float>(
    sums: &Sums,
    lefts: &Sequence<Matrix<T>>,
    #[comptime] first_left: usize,
    right: &Panel<T>,
    first_column: usize,
    #[comptime] depth: usize,
    #[comptime] transposed: bool,
) {
    #[unroll]
    for across in 0..comptime![sums.across] {
        let column = first_column + comptime![across * sums.shape.columns];
        let layout = comptime![if transposed { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor }];
        let fragment =
            right.load(select(transposed, column, depth), select(transposed, depth, column), MatrixIdent::B, layout);
        #[unroll]
        for down in 0..comptime![sums.down] {
            let sum = sums.fragments.index(comptime![down * sums.across + across]);
            cmma::execute(lefts.index(comptime![first_left + down]), &fragment, sum, sum);
        }
    }
}

/// All the steps, for the left operand's rows from `first_row`.
#[cube]
pub fn multiply_panels<T: Float>(
    sums: &Sums,
    left: &Panel<T>,
    first_row: usize,
    right: &Panel<T>,
    first_column: usize,
    #[comptime] transposed: bool,
) {
    let shape = comptime![sums.shape];
    #[unroll]
    for step in 0..comptime![left.width / shape.depth] {
        let mut lefts = Sequence::<Matrix<T>>::new();
        left.load_lefts(&mut lefts, first_row, comptime![sums.down * shape.rows], comptime![step * shape.depth]);
        multiply::<T>(sums, &lefts, 0usize, right, first_column, comptime![step * shape.depth], transposed);
    }
}
