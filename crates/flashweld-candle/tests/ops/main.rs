//! The ops against candle's own, on the CPU and, with the `cuda` feature, on both kinds of CUDA stream.

/// Makes a test on each device of functions that take one.
macro_rules! on_each_device {
    ($($test:ident),* $(,)?) => {
        on_each_device!(cpu, Ok::<_, candle_core::Error>(candle_core::Device::Cpu); $($test)*);
        #[cfg(feature = "cuda")]
        on_each_device!(cuda, candle_core::Device::new_cuda(0); $($test)*);
        #[cfg(feature = "cuda")]
        on_each_device!(cuda_side_stream, candle_core::Device::new_cuda_with_stream(0); $($test)*);
    };
    ($name:ident, $device:expr; $($test:ident)*) => {
        mod $name {$(
            #[test]
            fn $test() -> candle_core::Result<()> {
                super::$test(&$device?)
            }
        )*}
    };
}

mod attention;
mod copies;
mod qmatmul;
mod reference;
mod sequences;

use candle_core::{DType, Device, Result, Shape, Tensor};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

/// Seeded data. candle cannot seed its generator on the CPU.
struct Random(Xoshiro256PlusPlus);

impl Random {
    fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    fn below(&mut self, end: usize) -> usize {
        self.0.random_range(0..end)
    }

    /// Values within ±2.
    fn tensor(&mut self, shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
        let shape = shape.into();
        let values = (0..shape.elem_count()).map(|_| self.0.random_range(-2.0f32..2.0)).collect();
        Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)
    }
}

/// A tensor in f32 on the CPU, apart from autograd.
fn host(tensor: &Tensor) -> Result<Tensor> {
    tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F32)
}

/// The error that a type allows, as a share of the largest element: eight roundings, or an f32 sum's.
fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => 8.0 / 256.0,
        DType::F16 => 8.0 / 2048.0,
        _ => 2e-5,
    }
}

fn assert_close(what: &str, actual: &Tensor, expected: &Tensor, share: f32) -> Result<()> {
    assert_eq!(actual.dims(), expected.dims(), "{what}");
    let (actual, expected) =
        (host(actual)?.flatten_all()?.to_vec1::<f32>()?, host(expected)?.flatten_all()?.to_vec1::<f32>()?);
    let limit = share * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    for (index, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= limit, "{what}: element {index} is {actual}, not {expected} ± {limit}");
    }
    Ok(())
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let message = result.err().expect("the call must be refused").to_string();
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}
