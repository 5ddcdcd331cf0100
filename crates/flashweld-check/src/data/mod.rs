//! Seeded operands, each with the reference's results for it.

mod activations;
mod cache;
mod matrix;
mod qkv;
mod random;

pub use activations::{Activations, DeviceActivations};
pub use cache::{DeviceCache, HostCache};
pub use matrix::HostMatrix;
pub use qkv::{Placement, QkvOperands};
pub use random::Random;
