//! Quantizes a model while it loads, or into a file, with llama.cpp's choice of a type for each matrix.

mod blocks;
mod file;
mod k_blocks;
mod metadata;
mod output;

use std::{fmt, num::NonZeroUsize, str::FromStr};

pub use file::{Quantized, quantize_model};
use flashweld::{Buffer, Device, Embed, Matrix, MatrixShape, WeightType, Weights, bf16, f16};
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::{
    Config, Error, Result,
    error::ensure,
    part::{LayerPart, Part},
};

/// Each mix's name, its usual type, and its `general.file_type`.
const MIXES: [(&str, WeightType, u32); 8] = [
    ("q4_0", WeightType::Q4_0, 2),
    ("q4_1", WeightType::Q4_1, 3),
    ("q5_0", WeightType::Q5_0, 8),
    ("q5_1", WeightType::Q5_1, 9),
    ("q8_0", WeightType::Q8_0, 7),
    ("q4_k_m", WeightType::Q4_K, 15),
    ("q5_k_m", WeightType::Q5_K, 17),
    ("q6_k", WeightType::Q6_K, 18),
];
/// The layers of the 70B models, whose V matrices are so small a part that more bits for them cost nothing.
const LAYERS_OF_70B: usize = 80;
/// About the weights that one task converts, whose floats then stay in a core's cache.
const TASK_WEIGHTS: usize = 1 << 15;

/// A mix of weight types, by llama.cpp's name for it, such as `q4_0` or `q4_k_m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Quantization {
    name: &'static str,
    base: WeightType,
    file_type: u32,
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = MIXES.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(text));
        known.map(|(name, base, file_type)| Self { name, base, file_type }).ok_or_else(|| {
            Error::Request(format!("`{text}` is not one of the types {}", MIXES.map(|mix| mix.0).join(", ")))
        })
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

impl Quantization {
    /// The type for a matrix whose rows suit any.
    fn wanted(self, part: Part, config: &Config) -> WeightType {
        use WeightType::*;
        let (layers, edge) = (config.layers, config.layers / 8);
        let sensitive = |layer| !(edge..7 * layers / 8).contains(&layer) || (layer - edge) % 3 == 2;
        let is_70b = layers == LAYERS_OF_70B && config.heads.kv < config.heads.query;
        match (part, self.base) {
            (_, Q8_0) => Q8_0,
            (Part::Output, _) => Q6_K,
            (Part::Embedding, _) if config.tied => Q6_K,
            (Part::Layer(layer, LayerPart::Value | LayerPart::Down), Q4_K | Q5_K) if sensitive(layer) => Q6_K,
            (Part::Layer(_, LayerPart::Value), Q4_K) if is_70b => Q5_K,
            (_, base) => base,
        }
    }

    /// The type for a matrix that is stored as `stored`.
    pub(crate) fn matrix_type(self, part: Part, stored: MatrixShape, config: &Config) -> WeightType {
        use WeightType::*;
        let wanted = self.wanted(part, config);
        let with_short_blocks = match wanted {
            Q4_K => Q5_0,
            Q5_K => Q5_1,
            Q6_K => Q8_0,
            short => short,
        };
        let fits = |weight_type: &WeightType| stored.columns.is_multiple_of(weight_type.block_weights());
        let bytes = |weight_type| MatrixShape { weight_type, ..stored }.row_bytes();
        // A type that is no smaller than the stored one could only lose accuracy.
        let chosen = [wanted, with_short_blocks].into_iter().find(fits);
        chosen.filter(|&chosen| bytes(chosen) < stored.row_bytes()).unwrap_or(stored.weight_type)
    }
}

/// Converts a matrix of any type to the bytes of a quantized one, as ggml's reference quantizers round, on all cores.
pub fn quantize(source: Matrix<'_>, weight_type: WeightType) -> Result<Vec<u8>> {
    let encode: fn(&[f32], &mut [u8]) = match weight_type {
        WeightType::F16 => |weight, bytes| _ = blocks::put_half(bytes, 0, weight[0]),
        WeightType::Q4_0 => blocks::symmetric::<4>,
        WeightType::Q5_0 => blocks::symmetric::<5>,
        WeightType::Q4_1 => blocks::affine::<4>,
        WeightType::Q5_1 => blocks::affine::<5>,
        WeightType::Q8_0 => blocks::q8_0,
        WeightType::Q4_K => k_blocks::affine::<4>,
        WeightType::Q5_K => k_blocks::affine::<5>,
        WeightType::Q6_K => k_blocks::q6_k,
        other => return Err(Error::Request(format!("weights cannot be quantized to {other}"))),
    };
    let shape = MatrixShape { weight_type, ..source.shape() };
    shape.validate("quantize")?;
    let (mut bytes, task_rows) = (vec![0; shape.file_bytes()], TASK_WEIGHTS.div_ceil(shape.columns));
    bytes.par_chunks_mut(task_rows * shape.row_bytes()).enumerate().try_for_each(|(task, blocks)| {
        let rows = blocks.len() / shape.row_bytes();
        let stored = (0..rows).map(|row| source.row(task * task_rows + row)).collect::<Vec<_>>().concat();
        let floats = to_floats(Matrix::new(MatrixShape { rows, ..source.shape() }, &stored)?)?;
        // Rounding would turn a NaN into an ordinary code, and hide the damage.
        ensure!(
            floats.iter().fold(true, |finite, weight| finite & weight.is_finite()),
            Error::Request(format!("a {} matrix has weights that are not finite", source.shape()))
        );
        let blocks = blocks.chunks_exact_mut(weight_type.block_bytes());
        floats.chunks_exact(weight_type.block_weights()).zip(blocks).for_each(|(floats, block)| encode(floats, block));
        Ok(())
    })?;
    Ok(bytes)
}

/// The weights of a matrix of any type, row after row.
pub fn to_floats(matrix: Matrix<'_>) -> Result<Vec<f32>> {
    fn read<const N: usize, T>(matrix: Matrix<'_>, convert: impl Fn([u8; N]) -> T) -> Vec<T> {
        let mut floats = Vec::with_capacity(matrix.shape().rows * matrix.shape().columns);
        for row in 0..matrix.shape().rows {
            floats.extend(matrix.row(row).as_chunks().0.iter().map(|&bytes| convert(bytes)));
        }
        floats
    }
    match matrix.shape().weight_type {
        WeightType::F32 => Ok(read(matrix, f32::from_le_bytes)),
        // A slice is converted with vectors.
        WeightType::F16 => Ok(read(matrix, f16::from_le_bytes).to_f32_vec()),
        WeightType::BF16 => Ok(read(matrix, |bytes| bf16::from_le_bytes(bytes).to_f32())),
        _ => look_up_all_rows(matrix),
    }
}

/// [`Embed`] already decodes every block format.
fn look_up_all_rows(matrix: Matrix<'_>) -> Result<Vec<f32>> {
    let (device, shape) = (Device::cpu(Some(NonZeroUsize::MIN))?, matrix.shape());
    let ids = Buffer::from_slice(&device, &(0..shape.rows as u32).collect::<Vec<_>>())?;
    let (stream, mut floats) = (device.stream()?, Buffer::zeros(&device, shape.rows * shape.columns)?);
    let plan = Embed { weights: shape, tokens: shape.rows }.plan(&device)?;
    plan.run(&stream, &Weights::new(&device, matrix)?, ids.view(), floats.view_mut())?;
    Ok(stream.to_vec(floats.view())?)
}
