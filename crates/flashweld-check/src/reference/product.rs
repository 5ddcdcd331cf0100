//! A row of weights times a token, with the error that each [`Rounding`] may add.

use flashweld::{Matrix, Rounding, WeightType, bf16, f16};

use super::dequantize;
use crate::{Approx, Float, approx::SHORT_SUM_TERMS};

/// An error that is spread evenly within ±e deviates by e / √3, so this many times the root of Σe² is about seven
/// standard deviations.
const WALK_MARGIN: f64 = 4.0;
/// Matrix instructions cut their f32 sum off, by up to 2⁻²³ of it and as often as every eight terms. Those errors
/// share a sign, so they add up. This allows for a running sum of twice the typical size.
const TRUNCATION_PER_TERM: f64 = 2.0 / 8.0 / (1 << 23) as f64;
/// A token is scaled so that its largest activation has this exponent.
const PEAK_EXPONENT: i32 = 14;
/// Independent sums, which the compiler can vectorize.
const LANES: usize = 4;

/// The most that a [`Rounding`] to 16 bits changes a normal number, relative to it. The others give 0.
pub fn unit_roundoff(rounding: Rounding) -> f64 {
    match rounding {
        Rounding::None | Rounding::Q8_1 => 0.0,
        Rounding::F16 => f16::ROUNDING,
        Rounding::BF16 => bf16::ROUNDING,
        Rounding::TwoBF16 => bf16::ROUNDING.powi(2),
    }
}

/// Rounds the activations of one token to `T`, under the power of two that [`Rounding::F16`] describes.
pub fn round_token<T: Float>(token: &mut [f64]) {
    let peak = token.iter().fold(f64::from(f32::MIN_POSITIVE), |peak, value| value.abs().max(peak));
    let scale = 2f64.powi(PEAK_EXPONENT - peak.log2().floor() as i32);
    token.iter_mut().for_each(|value| *value = T::nearest((*value * scale) as f32).into() / scale);
}

/// A row of a matrix, as a kernel with some [`Rounding`] multiplies it.
pub struct WeightRow {
    weights: Vec<f64>,
    /// For each column, the sum of the squares of its roundings' largest errors, at an activation of 1.
    squared_errors: Vec<f64>,
    truncation: f64,
}

impl WeightRow {
    /// `activation_error` is the most by which the kernel's activations differ from those that [`WeightRow::times`]
    /// gets, relative to them.
    pub fn new(matrix: Matrix<'_>, row: usize, rounding: Rounding, activation_error: f64) -> Self {
        let (weight_type, bytes) = (matrix.shape().weight_type, matrix.row(row));
        let weights = dequantize(weight_type, bytes);
        let mut squared_errors = match rounding {
            Rounding::F16 => decoding_errors(weight_type, bytes, &weights),
            // The weight's rounding, the activation's, and the product that is left out.
            Rounding::TwoBF16 => {
                weights.iter().map(|weight| 3.0 * (unit_roundoff(rounding) * weight).powi(2)).collect()
            }
            _ => vec![0.0; weights.len()],
        };
        for (squared, weight) in squared_errors.iter_mut().zip(&weights) {
            *squared += (activation_error * weight).powi(2);
        }
        let truncated_products = match rounding {
            Rounding::None | Rounding::Q8_1 => 0,
            Rounding::F16 | Rounding::BF16 => weights.len(),
            Rounding::TwoBF16 => 3 * weights.len(),
        };
        let truncation = TRUNCATION_PER_TERM * truncated_products as f64;
        Self { weights, squared_errors, truncation }
    }

    /// The product with a token. The errors of the terms are taken as a random walk.
    pub fn times(&self, token: &[f64]) -> Approx {
        let mut sums = [[0.0; LANES]; 3];
        let mut add = |lane: usize, weight: f64, squared_error: f64, activation: f64| {
            let term = weight * activation;
            sums[0][lane] += term;
            sums[1][lane] += term * term;
            sums[2][lane] += squared_error * activation * activation;
        };
        let [weights, errors, token] = [&self.weights, &self.squared_errors, token].map(|all| all.as_chunks::<LANES>());
        for ((weights, errors), token) in weights.0.iter().zip(errors.0).zip(token.0) {
            (0..LANES).for_each(|lane| add(lane, weights[lane], errors[lane], token[lane]));
        }
        (0..token.1.len()).for_each(|lane| add(lane, weights.1[lane], errors.1[lane], token.1[lane]));

        let [value, squares, squared_errors]: [f64; 3] = sums.map(|lanes| lanes.iter().sum());
        Approx::summed(SHORT_SUM_TERMS.max(self.weights.len() as f64), value, squares)
            .widened(WALK_MARGIN * squared_errors.sqrt() + self.truncation * value.abs().max(squares.sqrt()))
    }
}

/// For each weight, the sum of the squares of the most that rounding its scale, its minimum and itself to f16 adds.
fn decoding_errors(weight_type: WeightType, bytes: &[u8], weights: &[f64]) -> Vec<f64> {
    if !weight_type.is_quantized() {
        // A bf16 fits in an f16, unless that is subnormal.
        let error = if weight_type == WeightType::F16 { 0.0 } else { f16::UNDERFLOW };
        return vec![error * error; weights.len()];
    }
    let error = |value: f64, underflows: f64| (f16::ROUNDING * value.abs()).max(underflows * f16::UNDERFLOW).powi(2);
    let minimums = minimums(weight_type, bytes).unwrap_or_else(|| vec![0.0; weights.len()]);
    let code = largest_two_level_code(weight_type);
    let errors = |(&weight, minimum)| error(weight, 1.0) + error(minimum, 1.0) + error(weight - minimum, code);
    weights.iter().zip(minimums).map(errors).collect()
}

/// What each weight would be with a scale of zero, for a type that has minimums.
fn minimums(weight_type: WeightType, bytes: &[u8]) -> Option<Vec<f64>> {
    let scale_at = match weight_type {
        WeightType::Q4_1 | WeightType::Q5_1 | WeightType::Q4_K | WeightType::Q5_K => 0,
        WeightType::Q2_K => 80,
        _ => return None,
    };
    let mut bytes = bytes.to_vec();
    bytes.chunks_exact_mut(weight_type.block_bytes()).for_each(|block| block[scale_at..][..size_of::<f16>()].fill(0));
    Some(dequantize(weight_type, &bytes))
}

/// What multiplies the error of a subnormal scale. A scale of one level is stored exactly, and has none.
fn largest_two_level_code(weight_type: WeightType) -> f64 {
    match weight_type {
        _ if weight_type.block_weights() == super::BLOCK => 0.0,
        WeightType::Q2_K | WeightType::Q3_K => 4.0,
        WeightType::Q4_K => 15.0,
        WeightType::Q5_K | WeightType::Q6_K => 32.0,
        _ => 127.0,
    }
}

#[cfg(test)]
mod tests {
    use flashweld::{InputForm, MatrixShape};

    use super::*;
    use crate::{
        approx::compare,
        data::{Activations, HostMatrix, Random},
    };

    const COLUMNS: usize = 14_336;
    const TOKENS: usize = 8;

    fn half(value: f64) -> f64 {
        f16::from_f64(value).to_f64()
    }

    /// A row as [`Rounding::F16`] decodes it. Two-level scales are read by setting each code to 1.
    fn decoded(matrix: &HostMatrix, row: usize) -> Vec<f64> {
        let (weight_type, weights) = (matrix.shape().weight_type, matrix.row(row));
        let mut bytes = matrix.matrix().row(row).to_vec();
        let minimums = minimums(weight_type, &bytes).unwrap_or_else(|| vec![0.0; COLUMNS]);
        for block in bytes.chunks_mut(weight_type.block_bytes()) {
            match weight_type {
                WeightType::Q4_K => block[16..].fill(0x11),
                WeightType::Q6_K => block[..192].copy_from_slice(&[[0x11; 64], [0x11; 64], [0xAA; 64]].concat()),
                WeightType::BF16 => return weights,
                _ => return weights.into_iter().map(half).collect(),
            }
        }
        let decode = |((weight, minimum), one): ((f64, f64), f64)| {
            let code = if one == minimum { 0.0 } else { (weight - minimum) / (one - minimum) };
            half(half(one - minimum) * code + half(minimum))
        };
        weights.into_iter().zip(minimums).zip(dequantize(weight_type, &bytes)).map(decode).collect()
    }

    /// Compares a model of a kernel, which cuts its sum off after every eight terms and whose weights `fault` changes.
    fn judge(weight_type: WeightType, fault: fn(&mut [f64])) -> Result<f64, String> {
        let rounding = if weight_type == WeightType::BF16 { Rounding::BF16 } else { Rounding::F16 };
        let random = &mut Random::new(1);
        let matrix = HostMatrix::random(MatrixShape::new(weight_type, 16, COLUMNS), random);
        let input = Activations::random(InputForm::Float, TOKENS, COLUMNS, random);
        let mut rows: Vec<_> = (0..16).map(|row| decoded(&matrix, row)).collect();
        rows.iter_mut().for_each(|row| fault(row));
        let mut output = Vec::new();
        for token in input.normed().chunks(COLUMNS) {
            let mut token: Vec<f64> = token.iter().map(|element| element.value).collect();
            (if rounding == Rounding::F16 { round_token::<f16> } else { round_token::<bf16> })(&mut token);
            let add = |sum: f64, (weights, token): (&[f64], &[f64])| {
                let sum = sum + weights.iter().zip(token).map(|(w, x)| w * x).sum::<f64>();
                f64::from_bits(sum.to_bits() & u64::MAX << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS))
            };
            output.extend(rows.iter().map(|row| row.chunks(8).zip(token.chunks(8)).fold(0.0, add) as f32));
        }
        compare(&output, &input.product(&matrix, rounding))
    }

    #[test]
    fn the_bound_passes_a_right_kernel_and_finds_one_column_or_scale_in_14336() {
        use WeightType::*;
        for weight_type in [F16, BF16, Q4_0, Q4_1, Q8_0, Q4_K, Q6_K] {
            assert_eq!(judge(weight_type, |_| {}).err(), None, "{weight_type}");
            let faults: [fn(&mut [f64]); 3] = [
                |row| row[9000] = 0.0,
                |row| row.swap(40, 41),
                |row| row[64..96].iter_mut().for_each(|weight| *weight *= 1.125),
            ];
            for (index, fault) in faults.into_iter().enumerate() {
                assert!(judge(weight_type, fault).is_err(), "{weight_type}, fault {index}");
            }
        }
    }
}
