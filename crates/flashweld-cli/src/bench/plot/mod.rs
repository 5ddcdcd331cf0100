//! `--plot`: a benchmark's results against the limits of its device.

mod bars;
mod file;
pub mod svg;

use std::{
    cell::{Cell, RefCell},
    path::PathBuf,
};

use anyhow::Result;
use flashweld::{Device, DeviceKind};

pub use self::file::SvgFile;
use self::{bars::Bar, svg::COLOURS};
use super::{
    limits::{Cost, Factors, MATRIX_RATE_HELP, MatrixRate},
    meter::read_limit,
};
use crate::device;

#[derive(clap::Args)]
#[group(id = "plotting")]
pub struct Options {
    /// Draw each result against the device's limit.
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    #[arg(long, value_name = "TFLOP/S", requires = "plot", help = MATRIX_RATE_HELP)]
    matrix_rate: Option<MatrixRate>,
}

/// One timed piece of work.
pub struct Row {
    pub label: String,
    pub seconds: f64,
    pub cost: Cost,
    pub factors: Factors,
    pub figure: Figure,
}

/// How a time is shown.
pub enum Figure {
    Microseconds,
    /// So much of something was done, whose rate has this unit.
    Rate(f64, &'static str),
}

/// The device of a benchmark, and its results so far.
pub struct Chart {
    pub device: Device,
    read_limit: Cell<Option<f64>>,
    rows: RefCell<Vec<Row>>,
}

impl Options {
    /// Opens the device and runs `bench` on it. If that succeeds and a plot was asked for, draws what it added.
    pub fn run(&self, device: &device::Options, title: &str, bench: impl FnOnce(&Chart) -> Result<()>) -> Result<()> {
        let file = self.plot.as_deref().map(SvgFile::check).transpose()?;
        let chart = Chart { device: device.open()?, read_limit: Cell::new(None), rows: RefCell::default() };
        bench(&chart)?;
        let Some(file) = file else { return Ok(()) };

        let (kind, rows) = (chart.device.info().kind, chart.rows.take());
        let reads = rows.iter().any(|row| row.cost.bytes > 0.0);
        let limits = Limits {
            kind,
            gb_per_s: if reads { chart.read_limit()? / 1e9 } else { f64::INFINITY },
            matrix_rate: self.matrix_rate.unwrap_or(MatrixRate::assumed(kind, device.threads)),
            is_assumed: self.matrix_rate.is_none(),
        };
        let bars: Vec<Bar> = rows.into_iter().map(|row| limits.bar(row)).collect();
        file.write(&bars::svg(&format!("flashweld bench {title}"), &chart.device.to_string(), &bars))
    }
}

impl Chart {
    pub fn add(&self, row: Row) {
        self.rows.borrow_mut().push(row);
    }

    /// The bytes a second that the device reads, which are measured once.
    pub fn read_limit(&self) -> Result<f64> {
        let limit = self.read_limit.get().map_or_else(|| read_limit(&self.device), Ok)?;
        self.read_limit.set(Some(limit));
        Ok(limit)
    }
}

struct Limits {
    kind: DeviceKind,
    gb_per_s: f64,
    matrix_rate: MatrixRate,
    is_assumed: bool,
}

impl Limits {
    fn bar(&self, Row { label, seconds, cost, factors, figure }: Row) -> Bar {
        let (share_of_rate, in_type) = match self.kind {
            DeviceKind::Cpu => (factors.share_of_rate(), factors),
            _ => (1.0, Factors::Bf16),
        };
        let (gb_per_s, tflop_per_s) = (self.gb_per_s, self.matrix_rate.0 * share_of_rate);
        let [reading, multiplying] = cost.least_us(gb_per_s, tflop_per_s);
        let limit = if reading >= multiplying {
            (format!("Limit: reading at {} GB/s, measured in this run", rounded(gb_per_s)), COLOURS[0])
        } else {
            let (rate, known) = (rounded(tflop_per_s), MatrixRate::origin_of_assumed(self.kind));
            let origin = if self.is_assumed { format!("assumed from {known}; see") } else { "taken from".into() };
            let limit =
                format!("Limit: multiplying {in_type} at {rate} TFLOP/s, not measured but {origin} --matrix-rate");
            (limit, COLOURS[1 + in_type as usize])
        };
        let [us, least_us] = [seconds * 1e6, reading.max(multiplying)];
        let figures = match figure {
            Figure::Microseconds => format!("{} µs, limit {}", rounded(us), rounded(least_us)),
            Figure::Rate(amount, unit) => {
                format!("{} {unit}, limit {}", rounded(amount / seconds), rounded(amount * 1e6 / least_us))
            }
        };
        Bar { label, percent: 100.0 * least_us / us, figures, limit }
    }
}

/// With at least three digits.
fn rounded(figure: f64) -> String {
    format!("{figure:.*}", (2.0 - figure.log10().floor()).clamp(0.0, 9.0) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bar(kind: DeviceKind, cost: Cost, figure: Figure) -> Bar {
        let limits = Limits { kind, gb_per_s: 10.0, matrix_rate: MatrixRate(2.0), is_assumed: true };
        limits.bar(Row { label: String::new(), seconds: 0.5, cost, factors: Factors::F32, figure })
    }

    #[test]
    fn the_limit_is_the_longer_of_reading_and_multiplying() {
        let cost = Cost { bytes: 1e9, operations: 1e11 };
        let reading = bar(DeviceKind::Cuda, cost, Figure::Rate(4.0, "tokens/s"));
        assert_eq!((reading.percent, reading.figures.as_str()), (20.0, "8.00 tokens/s, limit 40.0"));
        assert!(reading.limit.0.contains("10.0 GB/s, measured"), "{:?}", reading.limit);

        let multiplying = bar(DeviceKind::Cpu, cost, Figure::Microseconds);
        assert_eq!((multiplying.percent, multiplying.figures.as_str()), (40.0, "500000 µs, limit 200000"));
        assert!(multiplying.limit.0.contains("f32 at 0.500 TFLOP/s, not measured"), "{:?}", multiplying.limit);
    }
}
