//! `flashweld bench`.

pub mod attention;
mod attention_cells;
pub mod decode;
pub mod fused;
pub mod matmul;
mod meter;
mod planned;
mod projections;
mod prompt;
mod unfused;
mod workload;
