//! The SIMD kernels and thread pool of flashweld.

use std::{num::NonZeroUsize, sync::Arc};

use flashweld_core::{Error, Result, backend::Backend};

/// The instructions that the CPU kernels use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum InstructionSet {
    /// No SIMD intrinsics.
    Plain,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 with VNNI.
    Avx512,
}

impl InstructionSet {
    /// Those that this processor has, the fastest first.
    pub fn available() -> Vec<Self> {
        vec![Self::Plain]
    }

    /// The fastest that this processor has.
    pub fn best() -> Self {
        Self::available()[0]
    }
}

/// Opens the CPU. `None` is a thread for each core.
pub fn open(_instructions: InstructionSet, _threads: Option<NonZeroUsize>) -> Result<Arc<dyn Backend>> {
    Err(Error::NoDevice { kind: "cpu", reason: "this build has no CPU kernels".into() })
}
