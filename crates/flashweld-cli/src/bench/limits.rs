//! What a device can do at best, and what a piece of work asks of it.

use std::{fmt, iter::Sum, num::NonZeroUsize, ops::Add, str::FromStr, thread};

use flashweld::{DeviceKind, FIRST_TOKENS, Heads, KvFormat, PAGE_TOKENS, WeightType};

/// What an H100 reaches in bf16, and what a Zen 5 core reaches in int8.
const GPU_TFLOPS: f64 = 810.0;
const CORE_TFLOPS: f64 = 1.15;

pub const MATRIX_RATE_HELP: &str = "The device's matrix rate, which is not measured: in bf16 on a GPU, and in int8 on \
                                    the CPU [default: 810 on a GPU, as an H100; 1.15 a thread on the CPU, as Zen 5]";

/// The TFLOP/s of a device's matrix instructions.
#[derive(Clone, Copy)]
pub struct MatrixRate(pub f64);

impl MatrixRate {
    /// The rate of the one device of this kind that is known.
    pub fn assumed(kind: DeviceKind, threads: Option<NonZeroUsize>) -> Self {
        let threads = threads.or(thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
        Self(if kind == DeviceKind::Cpu { CORE_TFLOPS * threads as f64 } else { GPU_TFLOPS })
    }

    pub fn origin_of_assumed(kind: DeviceKind) -> &'static str {
        if kind == DeviceKind::Cpu { "Zen 5 cores" } else { "an H100" }
    }
}

impl FromStr for MatrixRate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rate = text.parse().ok().filter(|rate| (1e-3..=1e6).contains(rate));
        rate.map(Self).ok_or("the matrix rate must be from 0.001 to 1000000 TFLOP/s")
    }
}

/// The type in which the CPU multiplies. A GPU has one rate for all work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Factors {
    Int8,
    Bf16,
    F32,
}

impl Factors {
    pub fn of_weights(weight_type: WeightType) -> Self {
        if weight_type.is_quantized() { Self::Int8 } else { Self::F32 }
    }

    /// How many of them a vector holds, beside int8s.
    pub fn share_of_rate(self) -> f64 {
        match self {
            Self::Int8 => 1.0,
            Self::Bf16 => 0.5,
            Self::F32 => 0.25,
        }
    }
}

impl fmt::Display for Factors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The least that some work must read, and its multiplications and additions.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cost {
    pub bytes: f64,
    pub operations: f64,
}

impl Cost {
    pub fn new(bytes: usize, operations: usize) -> Self {
        Self { bytes: bytes as f64, operations: operations as f64 }
    }

    pub fn times(self, count: usize) -> Self {
        Self { bytes: self.bytes * count as f64, operations: self.operations * count as f64 }
    }

    /// The µs of reading, and those of multiplying. The longer is the work's limit.
    pub fn least_us(self, gb_per_s: f64, tflop_per_s: f64) -> [f64; 2] {
        [self.bytes / gb_per_s / 1e3, self.operations / tflop_per_s / 1e6]
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, operations: self.operations + other.operations }
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Add::add)
    }
}

/// The bytes that the last token of a sequence reads in one layer: the exact rows of its own page and of the first
/// tokens, and the pages before its own.
pub fn sequence_bytes(heads: Heads, format: KvFormat, length: usize) -> usize {
    let closed = (length - 1) / PAGE_TOKENS;
    let first = if format.is_coded() && closed > 0 { FIRST_TOKENS } else { 0 };
    let exact = (length - closed * PAGE_TOKENS + first) * format.exact().page_pair_bytes(heads) / PAGE_TOKENS;
    exact + closed * format.page_pair_bytes(heads)
}
