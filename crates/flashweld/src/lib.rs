//! Fused, quantized transformer kernels for NVIDIA GPUs, Vulkan, Metal and CPU SIMD.
//!
//! Every op goes **descriptor → plan → run**. A descriptor such as [`Matmul`] says what to compute. Planning
//! validates it, then picks and compiles a kernel. Running takes borrowed views, allocates nothing, and can be
//! captured in a [`Graph`].
//!
//! ```
//! use flashweld::{Buffer, Device, Matmul, Matrix, MatrixShape, WeightType, Weights, Workspace};
//!
//! let device = Device::cpu(None)?;
//! let stream = device.stream()?;
//!
//! let shape = MatrixShape::new(WeightType::F32, 2, 3);
//! let rows = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0];
//! let weights = Weights::new(&device, Matrix::new(shape, bytemuck::cast_slice(&rows))?)?;
//! let input = Buffer::from_slice(&device, &[1.0f32, 0.0, -1.0])?;
//! let mut output = Buffer::zeros(&device, 2)?;
//!
//! let plan = Matmul::new(shape, 1).plan(&device)?;
//! let mut workspace = Workspace::new(&device, plan.workspace_bytes())?;
//! plan.run(&stream, &weights, input.view().into(), output.view_mut(), &mut workspace)?;
//! assert_eq!(stream.to_vec(output.view())?, [-2.0, -2.0]);
//! # Ok::<(), flashweld::Error>(())
//! ```
//!
//! A projection's kernel follows from its shape and the device, unless the user's [`TuningStore`] has a faster one.
//!
//! A [`KvCache`] keeps the keys and values of many sequences in pages, 16-bit or TurboQuant, and attends over them.
//!
//! Except in [`Attention`], activations are f32, one token after another. Each op has an example, which may leave out
//! the imports and the `device` and `stream` above.
//!
//! | op | computes |
//! |---|---|
//! | [`Matmul`] | Weights × activations, with an optional RMSNorm before it and a residual after it |
//! | [`Qkv`] | RMSNorm, the Q, K and V projections, bias, RoPE and the cache write |
//! | [`GateUp`] | RMSNorm, the gate and up projections, and SwiGLU or GeGLU |
//! | [`Attention`] | Flash attention with any masks, lengths and layouts, planned by [`Plan::attention`] |
//! | [`AttentionBackward`] | Its gradients, planned by [`Plan::attention_backward`] |
//! | [`QuantizedAttention`], [`QuantizedBackward`] | Both, over 8- or 4-bit queries, keys and values |
//! | [`QuantizeTensor`], [`DequantizeTensor`] | Floats to a [`QuantizedTensor`], and back |
//! | [`MergeAttention`] | Attention over two sets of keys, from the results over each |
//! | [`DecodeAttention`] | 1 to 16 queries a sequence over a paged cache, 16-bit or TurboQuant |
//! | [`Recode`], [`Transform`] | Pages to TurboQuant and back, and its rotation on its own |
//! | [`Quantize`] | Activations to Q8_1, which the projections also accept |
//! | [`RmsNorm`], [`Gate`], [`RopeCache`] | The parts of the fused ops, on their own |
//! | [`Cast`] | f32 to a 16-bit type and back, around [`Attention`] |
//! | [`Embed`], [`Sample`] | Token ids to activations, and logits to token ids |
//! | [`Scan`] | A plain read, to measure the device's bandwidth |

mod budget;
mod buffer;
mod cache;
mod device;
mod ops;
mod plan;
mod quantized;
mod stream;
mod tuning;
mod weights;

pub use buffer::{Buffer, View, ViewMut};
pub use cache::{AttendViews, CacheConfig, CacheMemory, CachePlan, CacheStep, EXACT_ROLLBACK, KvCache, SequenceId};
pub use device::{Device, Selection};
pub use flashweld_core::{
    Error, Matrix, MatrixShape, Result, Rope, RopePairing, WeightType,
    attention::{
        Algorithm, Attention, AttentionBackward, AttentionStrides, Corner, Dtype, Element, Extent, GradientStrides,
        Keys, Mask, MaskKind, Queries, Strides, Switch, Window,
        quantized::{Granularity, Precision, QuantizedShape, Strategy},
    },
    backend::{DeviceInfo, DeviceKind},
    kv::{DecodeOptions, FIRST_TOKENS, KvCode, KvFormat, NO_PAGE, Recoding, Side},
    op::{
        Activation, Epilogue, Heads, InputForm, MatmulKernel, NO_POSITION, PAGE_TOKENS, Projection, QkvEpilogue,
        Rounding, Tiling,
    },
    sampling::Sampling,
};
pub use flashweld_cpu::InstructionSet;
#[cfg(feature = "cuda")]
pub use flashweld_gpu::cuda::{Wheels as CudaWheels, wheels as cuda_wheels};
pub use half::{bf16, f16};
pub use ops::*;
pub use plan::{Plan, Workspace};
pub use quantized::*;
pub use stream::{Graph, Readback, Stream};
pub use tuning::TuningStore;
pub use weights::{QkvWeights, RopeFrequencies, Weights};

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct ReadmeExamples;
