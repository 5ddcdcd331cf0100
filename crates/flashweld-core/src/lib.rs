//! What flashweld's back ends share: weight formats, the description of each op, errors, and the interface that a
//! back end implements. Applications use the `flashweld` crate, which re-exports what they need from here.

pub mod attention;
pub mod backend;
mod blocks;
pub mod cache;
mod error;
pub mod kv;
pub mod layout;
mod matrix;
pub mod op;
pub mod operand;
mod pack;
mod rope;
pub mod sampling;
pub mod turbo;
mod weight_type;

pub use error::{Error, Result, require_count};
pub use matrix::{Matrix, MatrixShape};
pub use pack::{RowOrder, pack, pack_tiles};
pub use rope::{Rope, RopePairing, rope_turns};
pub use weight_type::WeightType;
