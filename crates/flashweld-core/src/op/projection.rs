//! The one op behind matmul, fused QKV and fused gate + up.

use super::{Epilogue, MatmulKernel, validate_epsilon};
use crate::{MatrixShape, Result, require};

/// Matrices of equal width times the same activations, which the kernel may round as its [`Rounding`](super::Rounding) says.
#[derive(Debug, Clone, PartialEq)]
pub struct Projection {
    /// The columns of activations.
    pub tokens: usize,
    /// One matrix, gate and up, or Q, K and V, as the epilogue needs.
    pub matrices: Vec<MatrixShape>,
    /// The form of the activations.
    pub input: InputForm,
    /// What becomes of the products.
    pub epilogue: Epilogue,
    /// Which kernel to use.
    pub kernel: MatmulKernel,
}

/// The form in which a projection gets its activations.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum InputForm {
    /// f32.
    Float,
    /// f32, which goes through RMSNorm first.
    Normed {
        /// Added to the mean square.
        epsilon: f32,
    },
    /// Q8_1 codes and scales, as the quantize op writes them. Only quantized matrices take them.
    Quantized,
}

impl Projection {
    /// The width of the input.
    pub fn columns(&self) -> usize {
        self.matrices[0].columns
    }

    /// The rows of each matrix.
    pub fn rows(&self) -> Vec<usize> {
        self.matrices.iter().map(|matrix| matrix.rows).collect()
    }

    pub(super) fn validate(&self, op: &'static str) -> Result<()> {
        self.epilogue.validate(op, self.tokens, &self.rows())?;
        for matrix in &self.matrices {
            matrix.validate(op)?;
            let (columns, first) = (matrix.columns, self.columns());
            require!(op, columns == first, "the matrices must be equally wide, not {first} and {columns}");
            require!(
                op,
                matrix.weight_type.is_quantized() || self.input != InputForm::Quantized,
                "{} weights take float activations, not quantized ones",
                matrix.weight_type
            );
        }
        if let InputForm::Normed { epsilon } = self.input {
            validate_epsilon(op, epsilon)?;
        }
        require!(
            op,
            self.kernel != MatmulKernel::Naive || (self.input, self.epilogue) == (InputForm::Float, Epilogue::Store),
            "the naive kernel takes float activations and fuses nothing"
        );
        Ok(())
    }
}
