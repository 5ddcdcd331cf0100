//! The SIMD kernels and thread pool of flashweld. Applications use them through the `flashweld` crate.

mod device;
mod kernels;
mod lookahead;
mod memory;
mod pool;
mod simd;

use std::{fmt, num::NonZeroUsize, sync::Arc, thread};

use flashweld_core::{Error, Result, backend::Backend, require};

#[cfg(target_endian = "big")]
compile_error!("the CPU kernels read packed weights as little-endian words");

/// The most threads that a device may have.
pub const MAX_THREADS: usize = 1024;

/// The instructions that the CPU kernels use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum InstructionSet {
    /// No SIMD intrinsics.
    Plain,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 with VNNI.
    Avx512,
    /// NEON with the dot product extension.
    Neon,
    /// NEON with the dot product and I8MM extensions.
    NeonI8mm,
}

impl InstructionSet {
    /// Those that this processor has, the fastest first.
    pub fn available() -> Vec<Self> {
        let all = [Self::Avx512, Self::Avx2, Self::NeonI8mm, Self::Neon, Self::Plain];
        all.into_iter().filter(|set| set.planner().is_some()).collect()
    }

    /// The fastest that this processor has.
    pub fn best() -> Self {
        Self::available()[0]
    }

    fn planner(self) -> Option<Box<dyn kernels::Planner>> {
        match self {
            Self::Plain => Some(Box::new(simd::Plain)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Some(Box::new(simd::Avx2::detect()?)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Some(Box::new(simd::Avx512::detect()?)),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Some(Box::new(simd::Neon::<false>::detect()?)),
            #[cfg(target_arch = "aarch64")]
            Self::NeonI8mm => Some(Box::new((simd::Neon::<false>::detect()?, simd::Neon::<true>::detect()?))),
            _ => None,
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Plain => "plain",
            Self::Avx2 => "AVX2",
            Self::Avx512 => "AVX-512 VNNI",
            Self::Neon => "NEON",
            Self::NeonI8mm => "NEON I8MM",
        })
    }
}

/// Opens the CPU. `None` is a thread for each core.
pub fn open(instructions: InstructionSet, threads: Option<NonZeroUsize>) -> Result<Arc<dyn Backend>> {
    let cores = || thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
    let threads = threads.map_or_else(cores, NonZeroUsize::get);
    require!("cpu", threads <= MAX_THREADS, "there must be 1 to {MAX_THREADS} threads, not {threads}");
    let planner = instructions.planner().ok_or_else(|| Error::NoDevice {
        kind: "cpu",
        reason: format!("this processor does not have {instructions}"),
    })?;
    Ok(Arc::new(device::Cpu::new(instructions, planner, threads)?))
}
