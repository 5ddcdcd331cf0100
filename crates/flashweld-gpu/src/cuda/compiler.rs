//! From a program to an image that the driver can load, through the disk cache.

use std::sync::atomic::{AtomicUsize, Ordering};

use flashweld_core::{Error, Result};

use super::{
    cache::Cache,
    source::{self, Source},
    toolkit::Toolkit,
};
use crate::{Target, kernels::Program};

/// What ptxas says when it serializes `wgmma`s or ignores `setmaxnreg`.
const SLOW_PATH_REMARK: &str = "Potential Performance Loss";

pub(super) struct Compiler {
    toolkit: Toolkit,
    /// NVRTC's name for the GPU.
    architecture: String,
    cache: Option<Cache>,
    /// Whether a kernel that ptxas has slowed down is an error.
    pub strict: bool,
    /// The kernels that the cache did not have.
    pub compilations: AtomicUsize,
}

pub(super) struct Compiled {
    pub source: Source,
    /// A cubin, or PTX that ends with a zero byte.
    pub image: Vec<u8>,
}

impl Compiler {
    pub fn new(toolkit: Toolkit, capability: u32) -> Self {
        let known = toolkit.nvrtc.architectures();
        let architecture = match known.iter().filter(|&&older| older <= capability).max() {
            Some(90) if capability == 90 => "sm_90a".into(),
            // The driver compiles PTX for a GPU that is newer than NVRTC.
            Some(&older) if older < capability => format!("compute_{older}"),
            _ => format!("sm_{capability}"),
        };
        Self { toolkit, architecture, cache: Cache::for_user(), strict: false, compilations: AtomicUsize::new(0) }
    }

    /// Whether NVRTC makes the GPU's own code, not PTX for the driver to finish.
    pub fn knows_gpu(&self) -> bool {
        self.architecture.starts_with("sm_")
    }

    pub fn compile(&self, program: &dyn Program, target: Target) -> Result<Compiled> {
        let source = source::generate(program, target)?;
        let mut options = vec![format!("--gpu-architecture={}", self.architecture), "--prec-div=false".into()];
        let key = format!("{:?} {options:?}\n{}", self.toolkit.nvrtc.version(), source.text);
        if let Some(image) = self.cache.as_ref().and_then(|cache| cache.get(&key)) {
            return Ok(Compiled { source, image });
        }
        self.compilations.fetch_add(1, Ordering::Relaxed);
        options.extend(self.toolkit.includes.iter().map(|folder| format!("--include-path={}", folder.display())));
        let refuse = |log| Error::Compile { kernel: program.name().into(), log };
        let (image, remarks) = self.toolkit.nvrtc.compile(&source.text, &options, self.knows_gpu()).map_err(refuse)?;
        if let Some(remark) = remarks.lines().find(|line| self.strict && line.contains(SLOW_PATH_REMARK)) {
            return Err(refuse(remark.into()));
        }
        if let Some(cache) = &self.cache {
            // A cache that cannot be written costs only the time of compiling again.
            cache.put(&key, &image).ok();
        }
        Ok(Compiled { source, image })
    }
}
