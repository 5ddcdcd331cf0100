use std::fmt;

use crate::{Error, Result, WeightType, layout::Layout, op::MAX_WIDTH, require};

/// The type and size of a weight matrix. It maps `columns` inputs to `rows` outputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct MatrixShape {
    /// How the weights are stored.
    pub weight_type: WeightType,
    /// The outputs.
    pub rows: usize,
    /// The inputs, often called K.
    pub columns: usize,
}

impl MatrixShape {
    /// A shape. It is validated when it is used.
    pub const fn new(weight_type: WeightType, rows: usize, columns: usize) -> Self {
        Self { weight_type, rows, columns }
    }

    /// Refuses an empty or oversized matrix, and rows that are not whole blocks.
    pub fn validate(&self, op: &'static str) -> Result<()> {
        let Self { weight_type, rows, columns } = *self;
        require!(
            op,
            [rows, columns].iter().all(|extent| (1..=MAX_WIDTH).contains(extent)),
            "a matrix has 1 to {MAX_WIDTH} rows and columns, not {rows} × {columns}"
        );
        let block = weight_type.block_weights();
        require!(op, columns.is_multiple_of(block), "{weight_type} needs a multiple of {block} columns, not {columns}");
        Ok(())
    }

    /// The bytes of one row in a file.
    pub const fn row_bytes(&self) -> usize {
        self.columns / self.weight_type.block_weights() * self.weight_type.block_bytes()
    }

    /// The bytes of the matrix in a file.
    pub const fn file_bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    /// The bytes of the matrix on a device.
    pub const fn packed_bytes(&self) -> usize {
        self.tiles() * self.tile_bytes()
    }

    /// The bytes of one of its tiles on a device.
    pub const fn tile_bytes(&self) -> usize {
        self.layout().tile_bytes(self.columns)
    }

    /// The tiles of 16 rows that the matrix is packed in.
    pub const fn tiles(&self) -> usize {
        self.rows.div_ceil(crate::layout::TILE_ROWS)
    }

    /// How the matrix is packed on a device.
    pub const fn layout(&self) -> Layout {
        Layout::of(self.weight_type)
    }
}

impl fmt::Display for MatrixShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} × {}", self.weight_type, self.rows, self.columns)
    }
}

/// A weight matrix in host memory, row after row, as GGUF and safetensors files store it.
#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a> {
    shape: MatrixShape,
    bytes: &'a [u8],
}

impl<'a> Matrix<'a> {
    /// Checks that `bytes` is exactly one matrix of this shape. The bytes need no alignment.
    pub fn new(shape: MatrixShape, bytes: &'a [u8]) -> Result<Self> {
        shape.validate("matrix")?;
        let (expected, actual) = (shape.file_bytes(), bytes.len());
        if expected != actual {
            return Err(Error::Length { op: "matrix", operand: "bytes", expected, actual });
        }
        Ok(Self { shape, bytes })
    }

    /// The type and size.
    pub fn shape(&self) -> MatrixShape {
        self.shape
    }

    /// The bytes of one row.
    ///
    /// # Panics
    /// If there is no such row.
    pub fn row(&self, row: usize) -> &'a [u8] {
        &self.bytes[row * self.shape.row_bytes()..][..self.shape.row_bytes()]
    }
}
