//! The KV cache, on the CPU.

mod model;
mod random;
mod rig;
mod rules;
