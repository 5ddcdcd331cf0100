//! What each code stands for, and how a row finds its codes.

use std::sync::LazyLock;

use half::f16;

use super::{lloyd_max, to_f16};
use crate::kv::KvCode;

/// The middle of a table's levels, which have seven bits.
const TABLE_ZERO: f64 = 63.5;
/// The last level of a uniform grid, in scales: about the largest magnitude in a normal row.
const GRID_REACH: f32 = 2.75;
/// The trials of a codebook.
const TRIALS: usize = 8;

/// The size of a row that its [trials](Codebook::trials) are factors of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Anchor {
    /// The root of its mean square.
    Rms,
    /// Its largest magnitude.
    Largest,
}

/// The meaning of one TurboQuant code: an element is `scale * unit * (level(code) - zero)`, where `scale` is its row's
/// f16, and is about the row's rms. Levels rise with their codes, and are symmetric about `zero`.
#[derive(Debug, Clone, PartialEq)]
pub struct Codebook {
    /// The bits of a code.
    pub bits: usize,
    /// The level that would stand for 0, which is half way between two integers.
    pub zero: f32,
    /// What one step of the levels is worth, in scales.
    pub unit: f32,
    levels: Vec<u8>,
    thresholds: Vec<f32>,
    trials: [f32; TRIALS],
}

impl Codebook {
    /// The least that an anchor counts as, so that a row of zeros can be divided by it.
    pub const LEAST_ANCHOR: f32 = 1e-12;

    /// The codebook of a code, unless that is a 16-bit float.
    pub fn of(code: KvCode) -> Option<&'static Self> {
        static BOOKS: LazyLock<[Codebook; 5]> = LazyLock::new(|| {
            [
                Codebook::table(3, [0.78, 1.22]),
                Codebook::table(4, [0.78, 1.22]),
                Codebook::grid(5, [0.89, 1.03]),
                Codebook::grid(6, [0.95, 1.02]),
                Codebook::grid(8, [0.99, 1.025]),
            ]
        });
        BOOKS.iter().find(|book| book.bits == code.bits())
    }

    /// Lloyd-Max levels in seven bits, at the unit for which that rounding costs least.
    fn table(bits: usize, trials: [f32; 2]) -> Self {
        let exact = lloyd_max::levels(bits);
        let rounded = |unit: f64| Vec::from_iter(exact.iter().map(|level| (level / unit).floor() + 0.5));
        let distortion = |unit| lloyd_max::distortion(&Vec::from_iter(rounded(unit).iter().map(|level| level * unit)));
        let units = (0..128).map(|eighths| exact[exact.len() - 1] / (TABLE_ZERO - f64::from(eighths) / 8.0));
        let unit = units.min_by(|&a, &b| distortion(a).total_cmp(&distortion(b))).expect("there are units");
        let above = rounded(unit);
        let levels = above.iter().rev().map(|level| -level).chain(above.iter().copied());
        Self::new(levels.map(|level| (TABLE_ZERO + level) as u8).collect(), unit as f32, trials)
    }

    /// Even steps. A trial of 1 puts a row's largest magnitude on the last level.
    fn grid(bits: usize, trials: [f32; 2]) -> Self {
        let last = u8::MAX >> (8 - bits);
        Self::new((0..=last).collect(), 2.0 * GRID_REACH / f32::from(last), trials.map(|trial| trial / GRID_REACH))
    }

    fn new(levels: Vec<u8>, unit: f32, [least, most]: [f32; 2]) -> Self {
        let middle = |low: u8, high: u8| f32::from(low).midpoint(high.into());
        let zero = middle(levels[0], levels[levels.len() - 1]);
        let thresholds = levels.windows(2).map(|pair| unit * (middle(pair[0], pair[1]) - zero)).collect();
        let trials = std::array::from_fn(|trial| least + (most - least) * trial as f32 / (TRIALS - 1) as f32);
        Self { bits: levels.len().ilog2() as usize, zero, unit, levels, thresholds, trials }
    }

    /// Whether each code is its own level. Otherwise levels are from 0 to 127, and there are at most 16.
    #[inline]
    pub fn is_uniform(&self) -> bool {
        self.bits > 4
    }

    /// The level of a code.
    ///
    /// # Panics
    /// If the code has too many bits.
    #[inline]
    pub fn level(&self, code: u8) -> u8 {
        self.levels[usize::from(code)]
    }

    /// What a code stands for at a scale of 1.
    #[inline]
    pub fn value(&self, code: u8) -> f32 {
        self.unit * (f32::from(self.level(code)) - self.zero)
    }

    /// The middles between neighbouring [values](Self::value). The nearest code to `y` is the count of those below it,
    /// which in a uniform grid is `y / unit + zero`, rounded and clamped.
    pub fn thresholds(&self) -> &[f32] {
        &self.thresholds
    }

    /// What the trials are factors of.
    #[inline]
    pub fn anchor(&self) -> Anchor {
        if self.is_uniform() { Anchor::Largest } else { Anchor::Rms }
    }

    /// The factors to try: at most eight.
    pub fn trials(&self) -> &[f32] {
        &self.trials
    }

    /// Codes a transformed row `x`, and returns its scale.
    ///
    /// Each trial takes the codes nearest to `x / (trial * max(anchor, LEAST_ANCHOR))`. With `c` for their
    /// [values](Self::value), the first trial with the greatest `(x·c)² / (c·c)` wins. The scale is
    /// `sqrt((x·x) / (c·c))`, which keeps the row's norm, rounded by [`to_f16`].
    pub fn encode(&self, row: &[f32], codes: &mut [u8]) -> f16 {
        let square = row.iter().map(|x| x * x).sum::<f32>();
        let anchor = match self.anchor() {
            Anchor::Rms => (square / row.len() as f32).sqrt(),
            Anchor::Largest => row.iter().map(|x| x.abs()).fold(0.0, f32::max),
        };
        let nearest = |x: f32, step: f32| self.thresholds.partition_point(|&threshold| threshold < x / step) as u8;
        let (mut best_fit, mut best_step, mut best_energy) = (-1.0, 1.0, f64::NAN);
        for step in self.trials.map(|trial| trial * anchor.max(Self::LEAST_ANCHOR)) {
            let pairs = row.iter().map(|&x| (f64::from(x), f64::from(self.value(nearest(x, step)))));
            let (dot, energy) = pairs.fold((0.0, 0.0), |(dot, energy), (x, c)| (dot + x * c, energy + c * c));
            if dot * dot / energy > best_fit {
                (best_fit, best_step, best_energy) = (dot * dot / energy, step, energy);
            }
        }
        codes.iter_mut().zip(row).for_each(|(code, &x)| *code = nearest(x, best_step));
        to_f16((square / best_energy as f32).sqrt())
    }
}
