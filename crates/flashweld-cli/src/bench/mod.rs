//! `flashweld bench`, and `flashweld tune`, which times in the same way.

pub mod attention;
pub mod decode;
pub mod fused;
pub mod limits;
pub mod matmul;
mod meter;
pub mod model_cost;
mod planned;
pub mod plot;
mod projections;
mod prompt;
pub mod sweep;
mod token_counts;
pub mod tune;
mod unfused;
pub mod waking;
mod workload;
