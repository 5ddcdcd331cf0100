//! `flashweld bench`.

pub mod attention;
pub mod fused;
pub mod matmul;
mod meter;
mod unfused;
