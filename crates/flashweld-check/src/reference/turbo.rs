//! TurboQuant's rotation, and the error that theory gives its codes.

use flashweld::{KvCode, Side, f16};
use flashweld_core::turbo::{Codebook, SIGNS, block};

use crate::{Approx, Float};

/// How many times its expected squared error a row may have, whose few elements may round badly by chance.
pub const ROW_MARGIN: f64 = 2.0;
/// The same for a page.
pub const PAGE_MARGIN: f64 = 1.1;

/// A row times the signed Hadamard matrix of each block, or times its transpose.
pub fn transform(row: &[f64], inverse: bool) -> Vec<Approx> {
    let size = block(row.len());
    let element = |to: usize| {
        let term = |from: usize| {
            let signed = if inverse { to } else { from };
            let flips = (to & from & (size - 1)).count_ones() + (SIGNS[signed / 32] >> (signed % 32) & 1);
            row[from] * if flips.is_multiple_of(2) { 1.0 } else { -1.0 } / (size as f64).sqrt()
        };
        Approx::sum((to / size * size..).take(size).map(term))
    };
    (0..row.len()).map(element).collect()
}

/// The sum of the squared differences of two rows.
pub fn squared_distance(first: impl IntoIterator<Item = f64>, second: impl IntoIterator<Item = f64>) -> f64 {
    first.into_iter().zip(second).map(|(first, second)| (first - second).powi(2)).sum()
}

/// What a TurboQuant code should lose.
pub struct Coder(&'static Codebook);

impl Coder {
    /// # Panics
    /// If the code is a 16-bit float.
    pub fn new(code: KvCode) -> Self {
        Self(Codebook::of(code).expect("the code is TurboQuant"))
    }

    /// The expected squared error of each coded row of a page, after it is decoded to f16.
    pub fn page_errors(&self, side: Side, rows: &[Vec<f64>]) -> Vec<f64> {
        let mean = |index: usize| rows.iter().map(|row| row[index]).sum::<f64>() / rows.len() as f64;
        let centre: Vec<f64> = (0..rows[0].len()).map(|at| if side == Side::Keys { mean(at) } else { 0.0 }).collect();
        let error = |row: &Vec<f64>| {
            let residual: Vec<f64> = row.iter().zip(&centre).map(|(element, mean)| element - mean).collect();
            self.squared_error(&residual) + row.iter().map(|element| (f16::ROUNDING * element).powi(2)).sum::<f64>()
        };
        rows.iter().map(error).collect()
    }

    /// The expected squared error of a row. A grid that reaches its largest element errs by a twelfth of a squared step.
    /// A table errs as Lloyd-Max levels do on normal elements, or as it does on this row if that is worse.
    pub fn squared_error(&self, row: &[f64]) -> f64 {
        let (book, len) = (self.0, row.len() as f64);
        let row: Vec<f64> = transform(row, false).iter().map(|element| element.value).collect();
        if book.is_uniform() {
            let largest = row.iter().fold(0.0, |largest, element| element.abs().max(largest));
            return len * (2.0 * largest / f64::from((1 << book.bits) - 1)).powi(2) / 12.0;
        }
        let normal_error = if book.bits == 3 { 0.03454 } else { 0.009497 };
        let squares: f64 = row.iter().map(|element| element * element).sum();
        let levels: Vec<f64> =
            (0..1 << book.bits).map(|code| f64::from(book.value(code)) * (squares / len).sqrt()).collect();
        let nearest = |element: &f64| levels.iter().map(|level| (element - level).powi(2)).fold(f64::MAX, f64::min);
        row.iter().map(nearest).sum::<f64>().max(normal_error * squares)
    }
}
