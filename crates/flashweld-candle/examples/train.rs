//! Fits a query projection through a frozen Q4_K matrix and causal attention, with candle's autograd.
//!
//!     cargo run --release -p flashweld-candle --example train

use candle_core::{
    Device, Module, Result, Tensor, Var, bail,
    quantized::{GgmlDType, QTensor},
};
use candle_nn::{AdamW, Optimizer, loss::mse};
use flashweld_candle::{QMatMul, flash_attn};

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let (tokens, width) = (64, 256);
    let matrix = || Tensor::randn(0f32, 1.0 / 16.0, (width, width), &device);
    let frozen = QMatMul::from_qtensor(QTensor::quantize(&matrix()?, GgmlDType::Q4K)?)?;

    let input = Tensor::randn(0f32, 1.0, (tokens, width), &device)?;
    let layer = |projection: &Tensor| {
        let heads = |tensor: &Tensor| tensor.reshape((1, tokens, 4, 64));
        let (q, kv) = (heads(&frozen.forward(&input.matmul(projection)?)?)?, heads(&input)?);
        flash_attn(&q, &kv, &kv, 0.125, true)
    };

    let (target, projection) = (layer(&matrix()?)?, Var::from_tensor(&matrix()?)?);
    let mut optimizer = AdamW::new_lr(vec![projection.clone()], 0.005)?;
    let mut losses = Vec::new();
    for _ in 0..40 {
        let loss = mse(&layer(&projection)?, &target)?;
        optimizer.backward_step(&loss)?;
        losses.push(loss.to_scalar::<f32>()?);
    }
    println!("the loss went from {:.4} to {:.4} on {:?}", losses[0], losses[39], device.location());
    if losses[39] < losses[0] / 2.0 { Ok(()) } else { bail!("the loss did not halve") }
}
