//! [flashweld]'s kernels as candle ops, on the CPU and, with the `cuda` feature, on CUDA.
//!
//! | in place of | use |
//! |---|---|
//! | `candle_flash_attn::flash_attn` and its variants | [`flash_attn`] and the others of the same names |
//! | `candle_nn::ops::sdpa` | [`sdpa`] |
//! | `candle_core::quantized::QMatMul` | [`QMatMul`] |
//!
//! [`attention()`] takes any combination of [`AttentionOptions`]. The ops read tensors where they lie, run on candle's
//! stream, and have backward passes.
//!
//! ```
//! use candle_core::{Device, Var};
//!
//! // [batch, token, head, dim], with two query heads for each KV head.
//! let q = Var::randn(0f32, 1.0, (1, 16, 4, 64), &Device::Cpu)?;
//! let kv = Var::randn(0f32, 1.0, (1, 16, 2, 64), &Device::Cpu)?;
//! let output = flashweld_candle::flash_attn(&q, &kv, &kv, 0.125, true)?;
//! let gradients = output.sqr()?.sum_all()?.backward()?;
//! assert_eq!(gradients.get(&kv).map(|gradient| gradient.dims()), Some(kv.dims()));
//! # Ok::<(), candle_core::Error>(())
//! ```

mod attention;
mod compat;
#[cfg(feature = "cuda")]
mod cuda;
mod memory;
mod node;
mod qmatmul;
mod runtime;

pub use attention::{AttentionOptions, Dropout, Sequences, attention};
pub use compat::*;
pub use flashweld::{Corner, Window};
pub use qmatmul::QMatMul;
