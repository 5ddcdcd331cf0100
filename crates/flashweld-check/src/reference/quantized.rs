//! The rule of a [`flashweld::Strategy`]. Each step starts from what the device found in the one before, so that a
//! rounding cannot move a code.

use super::transform;
use crate::{Approx, Float, approx::FEW_ROUNDINGS, data::HostQuantized};

/// A scale is at least this share of the largest element that it serves.
const LEAST_SHARE: f64 = 1.0 / (1 << 20) as f64;

/// What quantizing some rows should give.
pub(crate) struct Quantizing<'a> {
    found: &'a HostQuantized,
    /// After the rotation.
    rows: Vec<Vec<Approx>>,
}

impl<'a> Quantizing<'a> {
    pub fn new(found: &'a HostQuantized, rows: impl Iterator<Item = Vec<f64>>) -> Self {
        let rotate = |row: Vec<f64>| match found.shape.strategy.rotated {
            true => transform(&row, false).into_iter().map(|element| element.widened(f32::UNDERFLOW)).collect(),
            false => row.into_iter().map(Approx::exact).collect(),
        };
        Self { found, rows: rows.map(rotate).collect() }
    }

    pub fn means(&self) -> Vec<Approx> {
        let mut blocks = vec![Vec::new(); self.found.means.len()];
        for (row, elements) in self.rows.iter().enumerate() {
            for (dim, &element) in elements.iter().enumerate() {
                self.found.mean_index(row, dim).into_iter().for_each(|index| blocks[index].push(element));
            }
        }
        let mean = |terms: &Vec<Approx>| {
            let inherited = terms.iter().map(|term| term.allowance).sum();
            let sum = Approx::sum(terms.iter().map(|term| term.value)).widened(inherited);
            (sum * Approx::exact((terms.len() as f64).recip())).widened(f32::UNDERFLOW)
        };
        blocks.iter().map(mean).collect()
    }

    /// Each element of a row less its mean, with its code.
    fn centred(&self, row: usize) -> impl Iterator<Item = (Approx, f64)> {
        let centre = |(&element, [code, mean]): (&Approx, [f64; 2])| {
            (if mean == 0.0 { element } else { (element + Approx::exact(-mean)).widened(f32::UNDERFLOW) }, code)
        };
        self.rows[row].iter().zip(self.found.elements(row)).map(centre)
    }

    /// The scales and the zero points.
    pub fn grids(&self) -> [Vec<Approx>; 2] {
        let mut groups = vec![[f64::INFINITY, f64::NEG_INFINITY, 0.0]; self.found.scales.len()];
        for row in 0..self.rows.len() {
            let [least, greatest, error] = &mut groups[self.found.group(row)];
            for (Approx { value, allowance }, _) in self.centred(row) {
                (*least, *greatest, *error) = (least.min(value), greatest.max(value), error.max(allowance));
            }
        }
        let strategy = self.found.shape.strategy;
        let largest = f64::from(strategy.precision.largest());
        let scale = |&[least, greatest, error]: &[f64; 3]| {
            let size = greatest.max(-least);
            let step = if strategy.symmetric { size / largest } else { (greatest - least) / (2.0 * largest + 1.0) };
            let raised = step.max(LEAST_SHARE * size).max(f32::MIN_POSITIVE.into());
            Approx::relative(raised, FEW_ROUNDINGS).widened(error / largest)
        };
        let zero_point = |(&[least, _, error], &scale): (&[f64; 3], &f32)| {
            let steps = Approx::exact(-least).widened(error + f32::UNDERFLOW) * Approx::exact(f64::from(scale).recip());
            steps + Approx::relative(-largest - 1.0, FEW_ROUNDINGS)
        };
        let zero_points = groups.iter().zip(&self.found.scales).map(zero_point).take(self.found.zero_points.len());
        [groups.iter().map(scale).collect(), zero_points.collect()]
    }

    /// The row and the dimension of the first code that is not the nearest, with the code and what it should be near.
    pub fn wrong_code(&self) -> Option<([usize; 2], [f64; 2])> {
        let in_row = |row: usize| {
            let [scale, zero] = self.found.grid(row);
            self.centred(row).enumerate().find_map(|(dim, (element, code))| {
                let steps = element.value / scale;
                // Dividing by a power of two is exact, so a tie is one on any device.
                let is_right = if element.allowance == 0.0 && zero == 0.0 && scale.log2().fract() == 0.0 {
                    code == steps.round_ties_even()
                } else {
                    let error = element.allowance / scale + FEW_ROUNDINGS * (steps.abs() + zero.abs());
                    (code - steps - zero).abs() <= 0.5 + error
                };
                (!is_right).then_some(([row, dim], [code, steps + zero]))
            })
        };
        (0..self.rows.len()).find_map(in_row)
    }
}

/// The floats that a row stands for.
pub(crate) fn dequantized(tensor: &HostQuantized, row: usize) -> Vec<Approx> {
    let (values, errors): (Vec<f64>, Vec<f64>) =
        tensor.decode(row).map(|[value, size]| (value, FEW_ROUNDINGS * size + f32::UNDERFLOW)).unzip();
    if !tensor.shape.strategy.rotated {
        return values.into_iter().zip(errors).map(|(value, error)| Approx::exact(value).widened(error)).collect();
    }
    let inherited = errors.into_iter().fold(0.0, f64::max);
    transform(&values, true).into_iter().map(|element| element.widened(inherited)).collect()
}
