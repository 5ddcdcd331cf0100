use flashweld::{Input, InputForm, Rounding, bf16, f16};
use rayon::prelude::*;

use super::{HostMatrix, Random};
use crate::{
    Approx, Failure, Guarded, Rig,
    reference::{self, BLOCK, QuantizedBlock, WeightRow},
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
    columns: usize,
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

    /// Multiplies one token by a factor.
    pub fn scale_token(&mut self, token: usize, factor: f32) {
        self.values[token * self.columns..][..self.columns].iter_mut().for_each(|value| *value *= factor);
    }

    /// Some of the tokens.
    pub fn select(&self, tokens: &[usize]) -> Self {
        let values = tokens.iter().flat_map(|token| &self.values[token * self.columns..][..self.columns]);
        Self { values: values.copied().collect(), norm: self.norm.clone(), ..*self }
    }

    /// The same activations, for a projection that gets them from the norm and quantize ops.
    pub fn prequantized(&self) -> Self {
        let values = self.exact().into_iter().map(|value| value as f32).collect();
        Self { form: InputForm::Quantized, ..Self::floats(self.columns, values) }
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
        Ok(DeviceActivations { values, norm, form: self.form, columns: self.columns, quantized })
    }

    /// The floats, after the norm if there is one.
    pub fn normed(&self) -> Vec<Approx> {
        match self.form {
            InputForm::Normed { epsilon } => {
                let token = |row| reference::rms_norm(row, &self.norm, epsilon);
                self.values.par_chunks(self.columns).flat_map_iter(token).collect()
            }
            _ => self.values.iter().copied().map(Approx::exact).collect(),
        }
    }

    /// The Q8_1 form of [`Activations::normed`].
    pub fn quantized(&self) -> Vec<QuantizedBlock> {
        reference::quantize(&self.exact())
    }

    /// The product with a matrix, by token and row, as a kernel with this rounding may give it.
    pub fn product(&self, matrix: &HostMatrix, rounding: Rounding) -> Vec<Approx> {
        self.sampled_product(matrix, rounding, &(0..matrix.shape().rows).collect::<Vec<_>>())
    }

    /// [`Activations::product`] with only some rows of the matrix.
    pub fn sampled_product(&self, matrix: &HostMatrix, rounding: Rounding, rows: &[usize]) -> Vec<Approx> {
        let (inputs, error) = self.rounded(rounding, matrix.shape().weight_type.is_quantized());
        let row_products = |&row: &usize| -> Vec<Approx> {
            let row = WeightRow::new(matrix.matrix(), row, rounding, error);
            inputs.chunks(self.columns).map(|token| row.times(token)).collect()
        };
        let by_row: Vec<_> = rows.par_iter().map(row_products).collect();
        (0..inputs.len() / self.columns).flat_map(|token| by_row.iter().map(move |row| row[token])).collect()
    }

    /// What a kernel multiplies, and the relative error within which that is known.
    fn rounded(&self, rounding: Rounding, quantized_weights: bool) -> (Vec<f64>, f64) {
        let mut values = if self.form == InputForm::Quantized {
            let block = |block: QuantizedBlock| block.codes.map(|code| f64::from(block.scale as f32) * f64::from(code));
            self.quantized().into_iter().flat_map(block).collect()
        } else if rounding == Rounding::Q8_1 && quantized_weights {
            self.quantized().into_iter().flat_map(QuantizedBlock::values).collect()
        } else {
            self.exact()
        };
        match (self.form, rounding) {
            // A kernel may apply the norm's factor before or after it rounds.
            (InputForm::Normed { .. }, _) => return (values, reference::unit_roundoff(rounding)),
            (_, Rounding::F16) => values.chunks_mut(self.columns).for_each(reference::round_token::<f16>),
            (_, Rounding::BF16) => values.chunks_mut(self.columns).for_each(reference::round_token::<bf16>),
            (_, Rounding::None | Rounding::Q8_1 | Rounding::TwoBF16) => {}
        }
        (values, 0.0)
    }

    fn exact(&self) -> Vec<f64> {
        self.normed().iter().map(|element| element.value).collect()
    }
}

impl DeviceActivations {
    /// The input, in the form that it was made for.
    pub fn input(&self) -> Input<'_> {
        self.first(self.values.view().len() / self.columns).expect("it holds all of its tokens")
    }

    /// The first tokens of the input.
    pub fn first(&self, tokens: usize) -> flashweld::Result<Input<'_>> {
        let len = tokens * self.columns;
        let input = self.values.part(0..len)?;
        Ok(match (&self.quantized, self.form) {
            (Some((codes, scales)), _) => {
                Input::Quantized { codes: codes.part(0..len)?, scales: scales.part(0..len / BLOCK * 2)? }
            }
            (None, InputForm::Normed { .. }) => Input::Normed { input, norm: self.norm.view() },
            (None, _) => Input::Float(input),
        })
    }
}
