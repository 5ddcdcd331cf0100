//! The memory that each op reads and writes, and the one place where it is checked.

mod lists;
mod need;
mod role;
mod span;

pub use self::{
    need::Need,
    role::{QuantizedPart, Role},
    span::{Operands, Span},
};

/// The bytes of [`Role::Counters`].
pub const COUNTER_BYTES: usize = 16384;
/// The most elements in one operand, so that GPU kernels can index with 32 bits. Weights count 16 bytes as one.
pub const MAX_ELEMENTS: usize = u32::MAX as usize;
/// The pairs of pools, which must each have the same number of pages. The caller checks that.
pub const POOLS: [[Role; 2]; 2] = [[Role::Keys, Role::Values], [Role::OtherKeys, Role::OtherValues]];
