//! The results of a sweep, and the two conditions that they should meet.

use serde::{Deserialize, Serialize};

use crate::bench::limits::{Cost, Factors};

/// No token count should take more than this many times as long as a larger one.
pub const MOST_SLOWDOWN: f64 = 1.1;
/// No type should get less than this part of the baseline type's share of its limit.
pub const LEAST_RELATIVE_SHARE: f64 = 0.75;
pub const BASELINE_TYPE: &str = "Q4_0";

/// One layer in one type, at rising token counts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Series {
    pub device: String,
    pub model: String,
    pub op: String,
    #[serde(rename = "type")]
    pub weight_type: String,
    pub rows: usize,
    pub columns: usize,
    pub bytes: usize,
    pub limit_gb_per_s: f64,
    /// The device's matrix rate, whatever the type.
    pub limit_tflop_per_s: f64,
    /// Whether it is a float type on the CPU, which has only a part of that rate.
    #[serde(default)]
    pub in_f32: bool,
    /// Each token count, with its µs.
    pub us: Vec<(usize, f64)>,
}

/// A token count beside the fastest of the larger ones.
#[derive(Debug, PartialEq, Serialize)]
pub struct Step {
    pub series: String,
    pub tokens: usize,
    pub larger: usize,
    pub slowdown: f64,
}

/// A cell's share of its limit, as a part of the baseline type's.
#[derive(Debug, PartialEq, Serialize)]
pub struct RelativeShare {
    pub series: String,
    pub tokens: usize,
    pub relative_share: f64,
}

impl Series {
    pub fn name(&self) -> String {
        format!("{} {} {}", self.model, self.op, self.weight_type)
    }

    pub fn layer(&self) -> (&str, &str) {
        (&self.model, &self.op)
    }

    /// Whether its figures are positive, and its token counts rise.
    pub fn is_sound(&self) -> bool {
        let cells = self.us.iter().flat_map(|&(tokens, us)| [tokens as f64, us]);
        let mut figures = cells.chain([self.limit_gb_per_s, self.limit_tflop_per_s]);
        !self.us.is_empty() && self.us.is_sorted_by(|a, b| a.0 < b.0) && figures.all(|figure| figure > 0.0)
    }

    /// The µs of reading the weights or of multiplying, whichever takes longer.
    pub fn limit_us(&self, tokens: usize) -> f64 {
        let operations = 2.0 * self.rows as f64 * self.columns as f64 * tokens as f64;
        let tflop_per_s = self.limit_tflop_per_s * if self.in_f32 { Factors::F32.share_of_rate() } else { 1.0 };
        let cost = Cost { bytes: self.bytes as f64, operations };
        let [reading, multiplying] = cost.least_us(self.limit_gb_per_s, tflop_per_s);
        reading.max(multiplying)
    }

    /// Each token count, with the share of the limit that it reaches.
    pub fn shares(&self) -> impl Iterator<Item = (usize, f64)> {
        self.us.iter().map(|&(tokens, us)| (tokens, self.limit_us(tokens) / us))
    }

    /// One for each token count but the last.
    pub fn steps(&self) -> Vec<Step> {
        let step = |(index, &(tokens, us)): (usize, &(usize, f64))| {
            let &(larger, fastest) = self.us[index + 1..].iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
            Some(Step { series: self.name(), tokens, larger, slowdown: us / fastest })
        };
        self.us.iter().enumerate().filter_map(step).collect()
    }

    /// One for each token count that the baseline type has for this layer in `all`. The baseline itself has none.
    pub fn relative_shares(&self, all: &[Self]) -> Vec<RelativeShare> {
        let baseline = all.iter().find(|other| other.layer() == self.layer() && other.weight_type == BASELINE_TYPE);
        let Some(baseline) = baseline.filter(|_| self.weight_type != BASELINE_TYPE) else { return Vec::new() };
        let relative = |(tokens, share): (usize, f64)| {
            let (_, baseline) = baseline.shares().find(|cell| cell.0 == tokens)?;
            Some(RelativeShare { series: self.name(), tokens, relative_share: share / baseline })
        };
        self.shares().filter_map(relative).collect()
    }
}

impl Step {
    pub fn misses(&self) -> bool {
        self.slowdown > MOST_SLOWDOWN
    }
}

impl RelativeShare {
    pub fn misses(&self) -> bool {
        self.relative_share < LEAST_RELATIVE_SHARE
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Reading takes a µs for each 1,000 bytes, and multiplying takes one for each token.
    pub fn series(weight_type: &str, bytes: usize, us: &[(usize, f64)]) -> Series {
        let [device, model, op, weight_type] = ["gpu", "model", "down", weight_type].map(String::from);
        let (limit_gb_per_s, limit_tflop_per_s, us) = (1.0, 2.0, us.to_vec());
        Series {
            device,
            model,
            op,
            weight_type,
            rows: 1000,
            columns: 1000,
            bytes,
            limit_gb_per_s,
            limit_tflop_per_s,
            in_f32: false,
            us,
        }
    }

    #[test]
    fn a_count_is_compared_with_every_larger_one() {
        let steps = series("Q4_0", 1, &[(1, 10.0), (2, 15.0), (3, 13.0), (8, 12.0), (9, 30.0)]).steps();
        let misses: Vec<_> = steps.iter().filter(|step| step.misses()).collect();
        assert_eq!(steps.len(), 4);
        assert_eq!(misses, [&Step { series: "model down Q4_0".into(), tokens: 2, larger: 8, slowdown: 1.25 }]);
    }

    #[test]
    fn f32_has_a_quarter_of_the_matrix_rate_and_all_the_bandwidth() {
        let floats = Series { in_f32: true, ..series("F16", 10_000, &[]) };
        assert_eq!([1, 100].map(|tokens| floats.limit_us(tokens)), [10.0, 400.0]);
    }

    #[test]
    fn each_type_has_its_own_limit() {
        let all = [
            Series { op: "qkv".into(), ..series("Q4_0", 1, &[(1, 1.0), (100, 1.0)]) },
            series("Q4_0", 10_000, &[(1, 20.0), (100, 200.0)]),
            series("Q8_0", 20_000, &[(1, 40.0), (7, 40.0), (100, 400.0)]),
        ];
        let cell = |cell: RelativeShare| (cell.tokens, cell.relative_share, cell.misses());
        assert_eq!(
            Vec::from_iter(all[2].relative_shares(&all).into_iter().map(cell)),
            [(1, 1.0, false), (100, 0.5, true)]
        );
        assert!(all[1].relative_shares(&all).is_empty() && all[2].relative_shares(&all[2..]).is_empty());
    }
}
