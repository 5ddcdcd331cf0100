//! Seeded operands, each with the reference's results for it.

mod activations;
mod attention;
mod cache;
mod decoder;
mod matrix;
mod pools;
mod qkv;
mod quantized;
mod random;
mod scenario;

pub use activations::{Activations, DeviceActivations};
pub use attention::{DeviceAttention, HostAttention};
pub use cache::{DeviceCache, HostCache};
pub use decoder::{DecodeOperands, Decoder};
pub use matrix::HostMatrix;
pub use pools::{DevicePools, HostPools, Job, Recoder, Row, Rows, plain_rows, reversed, slot};
pub(crate) use pools::{UNUSED, widen};
pub use qkv::{Placement, QkvOperands, exact_frequencies};
pub(crate) use quantized::HostQuantized;
pub use random::Random;
pub(crate) use scenario::{Content, Layout, Scenario};
