use flashweld::{Activation, Input, InputForm};
use rayon::prelude::*;

use super::{HostMatrix, Random};
use crate::{
    Approx, Failure, Guarded, Rig,
    reference::{self, BLOCK, QuantizedBlock},
};

/// The size of each token in turn. The second is small enough for RMSNorm's epsilon to matter.
const TOKEN_SIZES: [f32; 5] = [1.0, 0.004, 30.0, 0.3, 4.0];

/// The input of a projection.
pub struct Activations {
    form: InputForm,
    columns: usize,
    values: Vec<f32>,
    norm: Vec<f32>,
}

/// [`Activations`] on a device.
pub struct DeviceActivations {
    /// The floats.
    pub values: Guarded<f32>,
    /// RMSNorm's weights.
    pub norm: Guarded<f32>,
    form: InputForm,
    quantized: Option<(Guarded<i8>, Guarded<f32>)>,
}

impl Activations {
    /// Random activations, with another size in each token and block. What gets quantized lies well off every
    /// rounding tie, so that any right kernel finds the reference's codes, whenever it applies the norm's factor.
    pub fn random(form: InputForm, tokens: usize, columns: usize, random: &mut Random) -> Self {
        let normed = matches!(form, InputForm::Normed { .. });
        let norm: Vec<f32> = (0..columns).map(|_| if normed { random.factor() } else { 1.0 }).collect();
        let mut values = vec![0.0; tokens * columns];
        random.fill_chunks(&mut values, columns, |random, token, row| {
            for (block, norm) in row.chunks_mut(BLOCK).zip(norm.chunks(BLOCK)) {
                let step = TOKEN_SIZES[token % TOKEN_SIZES.len()] * random.factor() / 40.0;
                let peak = random.within(0..block.len());
                for (index, (value, weight)) in block.iter_mut().zip(norm).enumerate() {
                    let near_code = (40.0 * random.bell()).round() + 0.3 * random.factor();
                    *value = step * if index == peak { 127.0 } else { near_code } / weight;
                }
            }
        });
        Self { form, columns, values, norm }
    }

    /// Given floats.
    pub fn floats(columns: usize, values: Vec<f32>) -> Self {
        Self { form: InputForm::Float, columns, values, norm: vec![1.0; columns] }
    }

    /// Uploads them.
    pub fn upload(&self, rig: &Rig) -> Result<DeviceActivations, Failure> {
        let mut quantized = None;
        if self.form == InputForm::Quantized {
            let blocks = self.quantized();
            let codes: Vec<i8> = blocks.iter().flat_map(|block| block.codes).collect();
            let scales: Vec<f32> = blocks.iter().flat_map(|block| [block.scale as f32, block.sum() as f32]).collect();
            quantized = Some((rig.upload(&codes)?, rig.upload(&scales)?));
        }
        let (values, norm) = (rig.upload(&self.values)?, rig.upload(&self.norm)?);
        Ok(DeviceActivations { values, norm, form: self.form, quantized })
    }

    /// The floats, after the norm if there is one.
    pub fn normed(&self) -> Vec<Approx> {
        match self.form {
            InputForm::Normed { epsilon } => {
                self.values.chunks(self.columns).flat_map(|row| reference::rms_norm(row, &self.norm, epsilon)).collect()
            }
            _ => self.values.iter().copied().map(Approx::exact).collect(),
        }
    }

    /// The Q8_1 form of [`Activations::normed`].
    pub fn quantized(&self) -> Vec<QuantizedBlock> {
        reference::quantize(&self.exact())
    }

    /// The product with a matrix, by token and row. Only every `stride`th row and the last one are worked out.
    pub fn product(&self, matrix: &HostMatrix, stride: usize) -> Vec<Approx> {
        if !matrix.shape().weight_type.is_quantized() {
            return self.float_product(matrix, stride);
        }
        multiply(matrix, &self.quantized().into_iter().flat_map(QuantizedBlock::values).collect::<Vec<_>>(), stride)
    }

    /// [`Activations::product`] without quantizing the activations, as the naive kernel computes it.
    pub fn float_product(&self, matrix: &HostMatrix, stride: usize) -> Vec<Approx> {
        multiply(matrix, &self.exact(), stride)
    }

    /// `activation(gate × input) * (up × input)`, for the rows that [`Activations::product`] works out.
    pub fn gated(&self, activation: Activation, matrices: [&HostMatrix; 2], stride: usize) -> Vec<Approx> {
        let [gates, ups] = matrices.map(|matrix| self.product(matrix, stride));
        let gated = |(gate, up)| if gate == Approx::ANY { gate } else { reference::gate(activation, gate, up) };
        gates.into_iter().zip(ups).map(gated).collect()
    }

    fn exact(&self) -> Vec<f64> {
        self.normed().iter().map(|element| element.value).collect()
    }
}

impl DeviceActivations {
    /// The input, in the form that it was made for.
    pub fn input(&self) -> Input<'_> {
        match (&self.quantized, self.form) {
            (Some((codes, scales)), _) => Input::Quantized { codes: codes.view(), scales: scales.view() },
            (None, InputForm::Normed { .. }) => Input::Normed { input: self.values.view(), norm: self.norm.view() },
            (None, _) => Input::Float(self.values.view()),
        }
    }
}

fn multiply(matrix: &HostMatrix, inputs: &[f64], stride: usize) -> Vec<Approx> {
    let (rows, columns) = (matrix.shape().rows, matrix.shape().columns);
    let row_products = |row: usize| -> Option<Vec<Approx>> {
        let weights = (row.is_multiple_of(stride) || row == rows - 1).then(|| matrix.row(row))?;
        Some(inputs.chunks(columns).map(|input| Approx::sum(weights.iter().zip(input).map(|(w, x)| w * x))).collect())
    };
    let by_row: Vec<_> = (0..rows).into_par_iter().map(row_products).collect();
    let by_token = |token| by_row.iter().map(move |row| row.as_ref().map_or(Approx::ANY, |row: &Vec<_>| row[token]));
    (0..inputs.len() / columns).flat_map(by_token).collect()
}
