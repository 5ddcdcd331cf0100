//! The levels that give a unit normal variable the least mean squared error. They are symmetric, so everything here
//! takes and gives only the positive ones, in rising order.

use std::f64::consts::TAU;

/// The normal distribution has under 10⁻¹⁵ of its mass past this.
const FAR: f64 = 8.0;
/// Lloyd's iteration ends when no level moves by more than this.
const SETTLED: f64 = 1e-6;

/// The positive half of the `2^bits` levels, each of which is the mean of the values that are nearest to it.
pub(super) fn levels(bits: usize) -> Vec<f64> {
    // Many levels are spread as the cube root of the density, which is a normal one of variance 3.
    let count = 1 << (bits - 1);
    let start = |index| 3f64.sqrt() * quantile((f64::from(index) + 0.5) / f64::from(2 * count));
    let mut levels: Vec<f64> = (0..count).map(start).collect();
    loop {
        let means: Vec<f64> = cells(&levels).iter().map(|cell| cell.moment / cell.mass).collect();
        if means.iter().zip(&levels).all(|(new, old)| (new - old).abs() < SETTLED) {
            return means;
        }
        levels = means;
    }
}

/// The mean squared error of rounding to the nearest of these levels and their negatives.
pub(super) fn distortion(levels: &[f64]) -> f64 {
    let gains =
        cells(levels).into_iter().zip(levels).map(|(cell, level)| level * (2.0 * cell.moment - level * cell.mass));
    1.0 - 2.0 * gains.sum::<f64>()
}

/// The integrals of the density, and of `x` times it, over the values that are nearest to a level.
struct Cell {
    mass: f64,
    moment: f64,
}

fn cells(levels: &[f64]) -> Vec<Cell> {
    let middles = levels.windows(2).map(|pair| pair[0].midpoint(pair[1]));
    let edges: Vec<_> = [0.0].into_iter().chain(middles).chain([FAR]).map(|x| (mass_to(x), density(x))).collect();
    edges.windows(2).map(|edges| Cell { mass: edges[1].0 - edges[0].0, moment: edges[0].1 - edges[1].1 }).collect()
}

fn density(x: f64) -> f64 {
    (-x * x / 2.0).exp() / TAU.sqrt()
}

/// The mass from 0 to `x`, as the density times `x + x³/3 + x⁵/(3·5) + …`.
fn mass_to(x: f64) -> f64 {
    let (mut sum, mut term, mut odd) = (0.0, x, 1.0);
    while sum + term != sum {
        odd += 2.0;
        (sum, term) = (sum + term, term * x * x / odd);
    }
    density(x) * sum
}

/// The inverse of [`mass_to`], by bisection.
fn quantile(mass: f64) -> f64 {
    (1..32).map(|bit| FAR / 2f64.powi(bit)).fold(0.0, |x, step| if mass_to(x + step) < mass { x + step } else { x })
}
