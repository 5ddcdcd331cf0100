//! The kernels, in CubeCL. Each is a function of a compile-time configuration, and names its own operands.
#![allow(missing_docs, reason = "`#[cube]` generates public items that it does not document")]
#![allow(
    clippy::manual_is_multiple_of,
    clippy::manual_div_ceil,
    clippy::collapsible_if,
    clippy::needless_range_loop,
    reason = "the suggested forms do not exist in kernels, or would mix compile-time and run-time conditions"
)]

pub mod activations;
pub mod cast;
pub mod collective;
pub mod cooperative;
pub mod copy;
pub mod decode_attention;
pub mod epilogue;
pub mod finish;
pub mod flash;
pub mod operands;
pub mod pipe;
pub mod project;
pub mod ptx;
pub mod quantized;
pub mod rows;
pub mod sample;
pub mod scan;
pub mod tiled;
pub mod turbo;
pub mod weights;

use std::fmt::Debug;

use cubecl::prelude::*;

pub type U2 = Vector<u32, Const<2>>;
pub type U4 = Vector<u32, Const<4>>;
pub type H2 = Vector<half::f16, Const<2>>;
pub type F2 = Vector<f32, Const<2>>;
pub type F4 = Vector<f32, Const<4>>;

/// The units of a cube in kernels whose units work alone.
pub const PLAIN_UNITS: usize = 256;

/// A kernel with all that is fixed at compile time. Its `Debug` form identifies it.
pub trait Program: Debug + Send + Sync + 'static {
    /// The name of its entry point.
    fn name(&self) -> &'static str;

    /// The units of a cube.
    fn units(&self) -> usize {
        PLAIN_UNITS
    }

    /// The units that a cube is given registers for.
    fn budgeted_units(&self) -> usize {
        self.units()
    }

    /// The cubes that must fit on a multiprocessor, which caps their registers.
    fn resident_cubes(&self) -> usize {
        1
    }

    /// The shared memory to reserve even if it uses less, which limits the cubes on a multiprocessor.
    fn reserved_bytes(&self) -> usize {
        0
    }

    /// Whether its cubes run in [pairs](ptx::PAIR).
    fn is_paired(&self) -> bool {
        false
    }

    /// The tensor maps that it takes before its buffers.
    fn tensor_maps(&self) -> usize {
        0
    }

    /// Emits its body.
    fn expand(&self, scope: &Scope);
}
