//! `flashweld._native`: plans and runs ops on memory that Python's array libraries own.
//!
//! The module is private to the package in `python/`, which keeps one contract: an address points to as many bytes as
//! it was declared with, on the call's device, and stays valid until the call's work is done. Outputs overlap nothing.

mod attention;
mod cache;
mod casts;
mod device;
mod error;
mod layouts;
mod model;
mod plan;
mod projection;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        attention::{plan_attention, plan_attention_backward, plan_merge},
        cache::{Cache, Sequence},
        device::{Device, search_for_nvrtc},
        error::CacheFullError,
        layouts::LayoutReader,
        model::Model,
        plan::Plan,
        projection::{pack, packed_bytes, plan_dequantize, plan_projection, rope_turns},
    };
    #[pymodule_export]
    const MOST_ALIGNMENT: u64 = super::layouts::MOST_ALIGNMENT;
    #[pymodule_export]
    const RESIDENT_BYTES: usize = super::device::RESIDENT_BYTES;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
