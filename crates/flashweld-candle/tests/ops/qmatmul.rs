use std::sync::Arc;

use candle_core::{
    DType, Device, Module, Result, Tensor, Var,
    quantized::{self, GgmlDType, QTensor},
};
use flashweld_candle::QMatMul;

use crate::{Random, assert_close, assert_refused, host, tolerance};

on_each_device!(
    float_types,
    types_of_32,
    small_k_types,
    large_k_types,
    shared_matrix_in_f16,
    any_input,
    input_gets_a_gradient,
    bad_calls_name_their_cause
);

const ROWS: usize = 50;
const COLUMNS: usize = 512;
/// Activations are rounded to 8 bits: each by up to 1/254 of its block's largest. candle rounds them too, in other blocks.
const ROUNDED: f32 = 0.012;

/// Our op, and candle's tensor on the CPU.
fn matrix(dtype: GgmlDType, device: &Device) -> Result<(QMatMul, QTensor)> {
    let floats = Random::new(5).tensor((ROWS, COLUMNS), DType::F32, &Device::Cpu)?;
    Ok((QMatMul::from_qtensor(QTensor::quantize_onto(&floats, dtype, device)?)?, QTensor::quantize(&floats, dtype)?))
}

fn check_types(types: &[GgmlDType], device: &Device) -> Result<()> {
    for &dtype in types {
        let (ours, matrix) = matrix(dtype, device)?;
        let floats = matrix.dequantize(&Device::Cpu)?;
        assert_close(&format!("{dtype:?} dequantized"), &ours.dequantize()?, &floats, 1e-6)?;
        let theirs = quantized::QMatMul::from_qtensor(matrix)?;
        for tokens in [1, 37] {
            let (input, what) =
                (Random::new(6).tensor((tokens, COLUMNS), DType::F32, device)?, format!("{dtype:?} × {tokens}"));
            let output = ours.forward(&input)?;
            assert_close(&what, &output, &host(&input)?.matmul(&floats.t()?)?, ROUNDED)?;
            assert_close(&what, &output, &theirs.forward(&host(&input)?)?, 2.0 * ROUNDED)?;
        }
    }
    Ok(())
}

fn shared_matrix_in_f16(device: &Device) -> Result<()> {
    let floats = Random::new(5).tensor((ROWS, COLUMNS), DType::F32, &Device::Cpu)?;
    let shared = Arc::new(QTensor::quantize_onto(&floats, GgmlDType::Q8_0, device)?);
    let halves = QMatMul::from_arc(shared.clone())?.dequantize_f16()?;
    assert_eq!((halves.dtype(), Arc::strong_count(&shared)), (DType::F16, 1));
    assert_close("in f16", &halves, &shared.dequantize(&Device::Cpu)?, tolerance(DType::F16))
}

fn float_types(device: &Device) -> Result<()> {
    check_types(&[GgmlDType::F32, GgmlDType::F16, GgmlDType::BF16], device)
}

fn types_of_32(device: &Device) -> Result<()> {
    check_types(&[GgmlDType::Q4_0, GgmlDType::Q4_1, GgmlDType::Q5_0, GgmlDType::Q5_1, GgmlDType::Q8_0], device)
}

fn small_k_types(device: &Device) -> Result<()> {
    check_types(&[GgmlDType::Q2K, GgmlDType::Q3K, GgmlDType::Q4K], device)
}

fn large_k_types(device: &Device) -> Result<()> {
    check_types(&[GgmlDType::Q5K, GgmlDType::Q6K], device)
}

fn any_input(device: &Device) -> Result<()> {
    let (ours, matrix) = matrix(GgmlDType::Q4_0, device)?;
    let floats = matrix.dequantize(&Device::Cpu)?;
    let values = Random::new(8).tensor((2, 3, COLUMNS), DType::F32, device)?;
    for (what, input) in [
        ("batched", values.clone()),
        ("a vector", values.get(1)?.get(2)?),
        ("transposed", values.transpose(0, 1)?),
        ("unaligned", values.flatten_all()?.narrow(0, 1, COLUMNS)?),
        ("f16", values.to_dtype(DType::F16)?),
        ("bf16", values.to_dtype(DType::BF16)?),
    ] {
        let output = ours.forward(&input)?;
        assert_eq!(output.dtype(), input.dtype());
        let shape = [&input.dims()[..input.rank() - 1], &[ROWS]].concat();
        let expected = host(&input)?.reshape(((), COLUMNS))?.matmul(&floats.t()?)?.reshape(shape)?;
        assert_close(what, &output, &expected, ROUNDED + tolerance(input.dtype()) / 8.0)?;
    }
    assert_eq!(ours.forward(&values.narrow(1, 0, 0)?)?.dims(), [2, 0, ROWS]);
    let ids = Tensor::new(&[[49u32, 0], [7, 7]], &Device::Cpu)?;
    assert_close("embedding", &ours.embedding(&ids)?, &matrix.embedding(&ids)?, 1e-6)
}

fn input_gets_a_gradient(device: &Device) -> Result<()> {
    let ((ours, matrix), mut random) = (matrix(GgmlDType::Q4_0, device)?, Random::new(9));
    let input = Var::from_tensor(&random.tensor((2, 3, COLUMNS), DType::F32, device)?)?;
    let weights = random.tensor((2, 3, ROWS), DType::F32, device)?;
    let gradients = (ours.forward(&input)? * &weights)?.backward()?;
    let expected = host(&weights)?.broadcast_matmul(&matrix.dequantize(&Device::Cpu)?)?;
    assert_close("gradient", gradients.get(&input).expect("a gradient"), &expected, tolerance(DType::F32))
}

fn bad_calls_name_their_cause(device: &Device) -> Result<()> {
    let (ours, _) = matrix(GgmlDType::Q8_0, device)?;
    assert_refused(ours.forward(&Tensor::zeros((2, 256), DType::F32, device)?), "last axis must be 512");
    assert_refused(ours.forward(&Tensor::zeros((), DType::F32, device)?), "last axis must be 512");
    assert_refused(ours.forward(&Tensor::zeros(COLUMNS, DType::U32, device)?), "must be floats");
    assert_refused(matrix(GgmlDType::Q8K, &Device::Cpu), "Q8K");
    let experts = QTensor::quantize(&Tensor::zeros((2, 2, 32), DType::F32, &Device::Cpu)?, GgmlDType::Q4_0)?;
    assert_refused(QMatMul::new(&experts), "[outputs, inputs]");
    if device.is_cuda() {
        assert_refused(ours.forward(&Tensor::zeros(COLUMNS, DType::F32, &Device::Cpu)?), "the input on Cpu");
    }
    Ok(())
}
