//! `flashweld bench`, and `flashweld tune`, which times in the same way.

pub mod attention;
mod attention_cells;
mod attention_modes;
mod attention_runs;
pub mod decode;
pub mod fused;
pub mod matmul;
mod meter;
mod planned;
mod projections;
mod prompt;
mod recode;
mod step;
pub mod sweep;
mod token_counts;
pub mod tune;
mod unfused;
mod workload;
