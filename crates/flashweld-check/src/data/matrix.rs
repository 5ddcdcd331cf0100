use flashweld::{Device, Matrix, MatrixShape, WeightType, Weights, bf16, f16};

use super::Random;
use crate::reference::dequantize;

/// A weight matrix as a model file holds it.
pub struct HostMatrix {
    shape: MatrixShape,
    bytes: Vec<u8>,
}

impl HostMatrix {
    /// Random bytes, which cover every code, under scales that make a product about as large as its input. As in real
    /// files, the scales of wide K-quant matrices are subnormal.
    pub fn random(shape: MatrixShape, random: &mut Random) -> Self {
        let (weight_type, size) = (shape.weight_type, (shape.columns as f32).sqrt().recip());
        let mut bytes = vec![0; shape.file_bytes()];
        random.fill_chunks(&mut bytes, shape.row_bytes(), |random, _, row| {
            random.fill(row);
            for block in row.chunks_exact_mut(weight_type.block_bytes()) {
                let scale = size * random.factor();
                let minimum = scale * (1.0 + 0.2 * random.bell());
                match weight_type {
                    WeightType::F32 | WeightType::F16 | WeightType::BF16 => set_float(weight_type, block, scale),
                    WeightType::Q4_0 => set_half(block, 0, scale / 5.0),
                    WeightType::Q5_0 => set_half(block, 0, scale / 10.0),
                    WeightType::Q8_0 => set_half(block, 0, scale / 75.0),
                    WeightType::Q6_K => set_half(block, 208, scale / 1400.0),
                    WeightType::Q4_1 => set_halves(block, scale / 5.0, minimum * -1.5),
                    WeightType::Q5_1 => set_halves(block, scale / 10.0, minimum * -1.5),
                    WeightType::Q4_K => set_halves(block, scale / 250.0, minimum / 33.0),
                    WeightType::Q5_K => set_halves(block, scale / 500.0, minimum / 33.0),
                    WeightType::Q2_K => set_halves(&mut block[80..], scale / 13.0, minimum / 9.0),
                    WeightType::Q3_K => set_half(block, 108, scale / 43.0),
                    WeightType::IQ4_NL => set_half(block, 0, scale / 70.0),
                    WeightType::IQ4_XS => set_half(block, 0, scale / 1250.0),
                    WeightType::MXFP4 => block[0] = (127.0 + (scale.abs() / 3.0).log2()).round() as u8,
                }
            }
        });
        Self { shape, bytes }
    }

    /// Weights of exactly 1. Where the type has a minimum it is not zero, so the activations' sums count.
    pub fn ones(shape: MatrixShape) -> Self {
        let weight_type = shape.weight_type;
        let mut block = vec![0; weight_type.block_bytes()];
        match weight_type {
            WeightType::F32 | WeightType::F16 | WeightType::BF16 => set_float(weight_type, &mut block, 1.0),
            WeightType::Q4_0 => set_half(&mut block, 0, -1.0 / 8.0),
            WeightType::Q5_0 => set_half(&mut block, 0, -1.0 / 16.0),
            WeightType::Q4_1 | WeightType::Q5_1 => set_halves(&mut block, 0.0, 1.0),
            WeightType::Q8_0 => {
                block.fill(1);
                set_half(&mut block, 0, 1.0);
            }
            WeightType::Q4_K | WeightType::Q5_K => {
                block[8..12].fill(0x01);
                block[12..16].fill(0x10);
                set_halves(&mut block, 0.0, -1.0);
            }
            WeightType::Q6_K => {
                block[192..208].fill(1);
                set_half(&mut block, 208, -1.0 / 32.0);
            }
            WeightType::Q2_K => {
                block[..16].fill(0x10);
                set_halves(&mut block[80..], 0.0, -1.0);
            }
            WeightType::Q3_K => set_half(&mut block, 108, 1.0 / 128.0),
            WeightType::IQ4_NL => {
                block.fill(0x88);
                set_half(&mut block, 0, 1.0);
            }
            WeightType::IQ4_XS => {
                block[8..].fill(0x88);
                set_half(&mut block, 0, -1.0 / 32.0);
            }
            WeightType::MXFP4 => {
                block.fill(0x22);
                block[0] = 127;
            }
        }
        Self { shape, bytes: block.repeat(shape.file_bytes() / block.len()) }
    }

    /// The matrix, to be uploaded.
    pub fn matrix(&self) -> Matrix<'_> {
        Matrix::new(self.shape, &self.bytes).expect("the shape was validated when it was planned")
    }

    /// Repacks and uploads it.
    pub fn upload(&self, device: &Device) -> flashweld::Result<Weights> {
        Weights::new(device, self.matrix())
    }

    /// The type and size.
    pub fn shape(&self) -> MatrixShape {
        self.shape
    }

    /// The weights of a row.
    pub fn row(&self, row: usize) -> Vec<f64> {
        dequantize(self.shape.weight_type, self.matrix().row(row))
    }
}

fn set_float(weight_type: WeightType, block: &mut [u8], value: f32) {
    match weight_type {
        WeightType::F32 => block.copy_from_slice(&value.to_le_bytes()),
        WeightType::BF16 => block.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
        _ => set_half(block, 0, value),
    }
}

fn set_half(block: &mut [u8], at: usize, value: f32) {
    block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}

fn set_halves(block: &mut [u8], scale: f32, minimum: f32) {
    set_half(block, 0, scale);
    set_half(block, 2, minimum);
}
