//! From a program to an image that the driver can load, through the disk cache.

use flashweld_core::{Error, Result};

use super::{
    cache::Cache,
    source::{self, Source},
    toolkit::Toolkit,
};
use crate::{Target, kernels::Program};

pub(super) struct Compiler {
    toolkit: Toolkit,
    /// NVRTC's name for the GPU.
    architecture: String,
    cache: Option<Cache>,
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
        Self { toolkit, architecture, cache: Cache::for_user() }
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
        options.extend(self.toolkit.includes.iter().map(|folder| format!("--include-path={}", folder.display())));
        let image = self
            .toolkit
            .nvrtc
            .compile(&source.text, &options, self.knows_gpu())
            .map_err(|log| Error::Compile { kernel: program.name().into(), log })?;
        if let Some(folder) = std::env::var_os("FW_DUMP") {
            let hash = source.text.bytes().fold(0u32, |h, b| h.wrapping_mul(31).wrapping_add(b as u32));
            let path = std::path::Path::new(&folder).join(format!("{}-{hash:08x}", program.name()));
            std::fs::write(path.with_extension("cubin"), &image).unwrap();
            std::fs::write(path.with_extension("cu"), format!("// {program:?}\n{}", source.text)).unwrap();
        }
        if let Some(cache) = &self.cache {
            // A cache that cannot be written costs only the time of compiling again.
            cache.put(&key, &image).ok();
        }
        Ok(Compiled { source, image })
    }
}
