//! The engine, on tiny models that the tests generate.

mod answers;
mod architectures;
mod batches;
mod caches;
mod chunks;
#[path = "../common/mod.rs"]
mod common;
mod files;
mod forward;
mod generation;
mod hub;
mod memory;
mod mutations;
mod quantization;
mod quantized_files;
mod refusals;
mod text;
