//! The GPU kernels of flashweld, and their runtimes. Applications use the `flashweld` crate.
//!
//! [`kernels`] are CubeCL functions, specialized at plan time for a shape and a [`Target`]. [`schedule`] turns an op
//! into launches of them. On NVIDIA, CubeCL is only the compiler and `cuda` runs them; elsewhere `portable` runs
//! them through wgpu.

#[cfg(feature = "cuda")]
pub mod cuda;
pub mod kernels;
mod offline;
mod planned;
#[cfg(feature = "wgpu")]
pub mod portable;
pub mod schedule;
mod staging;
mod target;

pub use target::{Cooperative, Target};
