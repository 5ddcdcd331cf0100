//! Seeded operands, each with the reference's results for it.

mod activations;
mod attention;
mod cache;
mod matrix;
mod qkv;
mod random;
mod scenario;

pub use activations::{Activations, DeviceActivations};
pub use attention::{DeviceAttention, HostAttention};
pub use cache::{DeviceCache, HostCache, slot};
pub use matrix::HostMatrix;
pub use qkv::{Placement, QkvOperands, exact_frequencies};
pub use random::Random;
pub(crate) use scenario::{Content, Layout, Scenario};
