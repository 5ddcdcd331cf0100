//! Exact values with the error that f32 arithmetic may add, and their comparison with what a device computed.

use std::ops::{Add, Mul};

use flashweld::{bf16, f16};

/// The error allowed to a few f32 operations, relative to their result: about 17 roundings.
pub(crate) const FEW_ROUNDINGS: f64 = 1e-6;

/// The error allowed to an f32 sum of up to [`SHORT_SUM_TERMS`] terms, relative to its typical size. Adding that many
/// in the worst order, one by one, errs by 1.3e-6 on average, so this is some seven standard deviations.
const SHORT_SUM_ERROR: f64 = 1e-5;
pub(crate) const SHORT_SUM_TERMS: f64 = 4096.0;

/// Rounding errors are mostly far below their allowance, so errors that all come close to it are a fault.
const MEAN_SHARE: f64 = 0.25;

/// What an output should be.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Approx {
    /// The exact value. NaN asks for NaN.
    pub value: f64,
    /// How far the output may be from it.
    pub allowance: f64,
}

impl Approx {
    /// An output that the op leaves unspecified. So is any sum or product with it.
    pub const ANY: Self = Self { value: 0.0, allowance: f64::INFINITY };
    /// An output that was left out of a sample, but must have been written.
    pub const FINITE: Self = Self { value: 0.0, allowance: f64::MAX };

    /// Exactly `value`.
    pub fn exact(value: impl Into<f64>) -> Self {
        Self { value: value.into(), allowance: 0.0 }
    }

    /// `value`, to within a share of itself.
    pub fn relative(value: f64, share: f64) -> Self {
        Self { value, allowance: share * value.abs() }
    }

    /// A sum. Its typical size is that of its value or of a random walk over its terms, whichever is larger, and the
    /// error of a long sum grows with the root of its length.
    pub fn sum(terms: impl IntoIterator<Item = f64>) -> Self {
        let (count, value, squares) = terms
            .into_iter()
            .fold((0.0, 0.0, 0.0), |(count, sum, squares), term| (count + 1.0, sum + term, squares + term * term));
        Self::summed(f64::max(count, SHORT_SUM_TERMS), value, squares)
    }

    /// A sum of `count` terms, from its value and the sum of their squares.
    pub(crate) fn summed(count: f64, value: f64, squares: f64) -> Self {
        Self { value, allowance: SHORT_SUM_ERROR * (count / SHORT_SUM_TERMS).sqrt() * value.abs().max(squares.sqrt()) }
    }

    /// The same value, allowed `extra` more.
    pub fn widened(self, extra: f64) -> Self {
        Self { allowance: self.allowance + extra, ..self }
    }

    /// The share of the allowance that an output takes, when it stands for anything within `slack` of itself.
    fn share(self, actual: f64, slack: f64) -> f64 {
        if self.value.is_nan() || actual.is_nan() {
            return if self.value.is_nan() == actual.is_nan() { 0.0 } else { f64::INFINITY };
        }
        let error = (actual - self.value).abs() - slack;
        if actual == self.value || error <= 0.0 { 0.0 } else { error / self.allowance }
    }
}

impl Add for Approx {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        if self == Self::ANY || other == Self::ANY {
            return Self::ANY;
        }
        Self::relative(self.value + other.value, FEW_ROUNDINGS).widened(self.allowance + other.allowance)
    }
}

impl Mul for Approx {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        if self == Self::ANY || other == Self::ANY {
            return Self::ANY;
        }
        let inherited = self.allowance * other.value.abs() + other.allowance * self.value.abs();
        Self::relative(self.value * other.value, FEW_ROUNDINGS).widened(inherited)
    }
}

/// An element that a kernel writes.
pub trait Element: bytemuck::Pod + Into<f64> {
    /// What an output holds before the kernel runs.
    const POISON: Self;

    /// Whether it still holds [`Element::POISON`], for types in which that is no legal result.
    fn is_unwritten(self) -> bool {
        false
    }

    /// How far from it a value can be and still round to it.
    fn slack(self) -> f64 {
        0.0
    }
}

impl Element for f32 {
    // A NaN that no arithmetic makes, so that an output that should be NaN must still be written.
    const POISON: Self = Self::from_bits(0x7FC0_DEAD);

    fn is_unwritten(self) -> bool {
        self.to_bits() == Self::POISON.to_bits()
    }
}

impl Element for f16 {
    const POISON: Self = Self::NAN;

    fn slack(self) -> f64 {
        let exponent = i32::from(self.to_bits() >> 10 & 31).max(1);
        2f64.powi(exponent - 26)
    }
}

impl Element for bf16 {
    const POISON: Self = Self::NAN;

    fn slack(self) -> f64 {
        let exponent = i32::from(self.to_bits() >> 7 & 255).max(1);
        2f64.powi(exponent - 135)
    }
}

/// An element of attention's tensors.
pub trait Float: Element + flashweld::Element + Send + Sync {
    /// The most negative finite value.
    const LOWEST: Self;
    /// The most that rounding a probability to this type adds to f32's error, relative to the probability.
    const ROUNDING: f64;
    /// The most that it adds to a probability too small to be normal. A GPU flushes f32's, and may do so against a
    /// maximum that is stale by 2⁸.
    const UNDERFLOW: f64 = 256.0 * f32::MIN_POSITIVE as f64;

    /// The nearest value.
    fn nearest(value: f32) -> Self;
}

impl Float for f32 {
    const LOWEST: Self = Self::MIN;
    const ROUNDING: f64 = 0.0;

    fn nearest(value: f32) -> Self {
        value
    }
}

impl Float for f16 {
    const LOWEST: Self = Self::MIN;
    const ROUNDING: f64 = 1.0 / (1 << 11) as f64;
    const UNDERFLOW: f64 = 1.0 / (1 << 25) as f64;

    fn nearest(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Float for bf16 {
    const LOWEST: Self = Self::MIN;
    const ROUNDING: f64 = 1.0 / (1 << 8) as f64;

    fn nearest(value: f32) -> Self {
        Self::from_f32(value)
    }
}

/// Calls a function that is generic over one [`Float`] with the type of a [`flashweld::Dtype`].
#[macro_export]
macro_rules! with_dtype {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            flashweld::Dtype::F32 => $function::<f32>($($argument),*),
            flashweld::Dtype::F16 => $function::<flashweld::f16>($($argument),*),
            flashweld::Dtype::BF16 => $function::<flashweld::bf16>($($argument),*),
        }
    };
}

impl Element for i8 {
    const POISON: Self = Self::MIN;
}

impl Element for u32 {
    const POISON: Self = 0xDEAD_BEEF;
}

/// Checks the worst element and the norm of the error, and returns the largest share of an allowance that was used.
pub(crate) fn compare<T: Element>(actual: &[T], expected: &[Approx]) -> Result<f64, String> {
    if actual.len() != expected.len() {
        return Err(format!("{} elements were compared with {}", actual.len(), expected.len()));
    }
    let (mut worst, mut worst_index, mut wrong, mut squares, mut inexact) = (0.0, 0, 0, 0.0, 0.0);
    for (index, (&got, &want)) in actual.iter().zip(expected).enumerate().filter(|(_, (_, want))| **want != Approx::ANY)
    {
        let share = if got.is_unwritten() { f64::INFINITY } else { want.share(got.into(), got.slack()) };
        if share > worst {
            (worst, worst_index) = (share, index);
        }
        wrong += usize::from(share > 1.0);
        squares += share * share;
        inexact += f64::from(want.allowance > 0.0 && want != Approx::FINITE);
    }
    if wrong > 0 {
        let (got, Approx { value, allowance }) = (actual[worst_index], expected[worst_index]);
        let got = if got.is_unwritten() { "unwritten".into() } else { format!("{:.7e}", got.into()) };
        let count = actual.len();
        return Err(format!(
            "{wrong} of {count} are wrong; [{worst_index}] is {got}, not {value:.7e} ± {allowance:.1e}"
        ));
    }
    // The mean of a few errors can be as large as the worst one.
    let (mean, limit) = (f64::sqrt(squares / inexact), MEAN_SHARE + f64::sqrt(inexact).recip());
    if mean > limit {
        return Err(format!("the root-mean-square error is {mean:.2} of the allowance, and the limit is {limit:.2}"));
    }
    Ok(worst)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bad_element_fails() {
        let expected = [Approx::relative(1.0, 1e-5); 1000];
        assert_eq!(compare(&[1.0f32; 1000], &expected), Ok(0.0));
        for bad in [1.0001, f32::NAN, f32::INFINITY, f32::POISON] {
            let mut actual = [1.0f32; 1000];
            actual[700] = bad;
            assert!(compare(&actual, &expected).unwrap_err().contains("[700]"), "{bad}");
        }
    }

    #[test]
    fn a_small_bias_in_every_element_fails() {
        let message = compare(&[1.000_006f32; 1000], &[Approx::relative(1.0, 1e-5); 1000]).unwrap_err();
        assert!(message.contains("root-mean-square"), "{message}");
    }

    #[test]
    fn an_expected_nan_must_be_written() {
        let nan = [Approx::exact(f64::NAN)];
        assert!(compare(&[f32::NAN], &nan).is_ok());
        assert!(compare(&[f32::POISON], &nan).is_err());
        assert!(compare(&[0.0f32], &nan).is_err());
    }

    #[test]
    fn halves_must_be_rounded_to_nearest() {
        let expected = [Approx::relative(1.0007, 1e-5)];
        assert!(compare(&[f16::from_f64(1.0007)], &expected).is_ok());
        assert!(compare(&[f16::ONE], &expected).is_err());
        let expected = [Approx::relative(1.005, 1e-5)];
        assert!(compare(&[bf16::from_f64(1.005)], &expected).is_ok());
        assert!(compare(&[bf16::ONE], &expected).is_err());
    }

    #[test]
    fn infinities_and_unsampled_elements_hide_no_bias() {
        let mut expected = vec![Approx::relative(1.0, 1e-5); 100];
        expected.extend([Approx::FINITE; 9000].into_iter().chain([Approx::exact(f64::NEG_INFINITY)]));
        let ending = |value: f32, last: f32| [vec![value; 9100], vec![last]].concat();
        assert!(compare(&ending(1.0, f32::NEG_INFINITY), &expected).is_ok());
        assert!(compare(&ending(1.0, f32::MIN), &expected).is_err());
        assert!(compare(&ending(1.000_006, f32::NEG_INFINITY), &expected).is_err());
        assert!(compare(&[f16::INFINITY], &[Approx::FINITE]).is_err());
    }
}
