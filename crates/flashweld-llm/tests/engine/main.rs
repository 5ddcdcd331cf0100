//! The engine, on tiny models that the tests generate.

mod answers;
mod batches;
mod caches;
mod chunks;
#[path = "../common/mod.rs"]
mod common;
mod files;
mod forward;
mod generation;
mod hub;
mod quantization;
mod refusals;
mod text;
