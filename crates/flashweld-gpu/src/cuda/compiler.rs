//! From a program to an image that the driver can load, through the disk cache.

use std::sync::atomic::{AtomicUsize, Ordering};

use flashweld_core::{Error, Result};
use xxhash_rust::xxh3::xxh3_128;

use super::{
    cache::Cache,
    source::{self, Source},
    toolkit::Toolkit,
};
use crate::{
    Target,
    kernels::{Program, operands::Argument},
};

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
    pub arguments: Vec<Argument>,
    pub shared_bytes: usize,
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
        let mut options = vec![format!("--gpu-architecture={}", self.architecture), "--prec-div=false".into()];
        let setup = format!("{:?} {options:?}", self.toolkit.nvrtc.version());
        // Generating a kernel's source takes longer than loading it. So this build also leaves a note of what it came to.
        let note_key = buildid::build_id().map(|build| format!("{setup} {build:?} {program:?}"));
        let cached = |key: &str| self.cache.as_ref()?.get(key);
        let noted = || {
            let note = String::from_utf8(cached(note_key.as_ref()?)?).ok()?;
            let (shared_bytes, key) = note.split_once(' ')?;
            let (image, shared_bytes) = (cached(key)?, shared_bytes.parse().ok()?);
            Some(Compiled { arguments: source::arguments(program, target), shared_bytes, image })
        };
        if let Some(compiled) = noted() {
            return Ok(compiled);
        }

        let Source { text, arguments, shared_bytes } = source::generate(program, target)?;
        let key = format!("{setup} {:032x}", xxh3_128(text.as_bytes()));
        // A cache that cannot be written costs only the time of compiling again.
        let keep = |key: &str, contents: &[u8]| self.cache.as_ref().map(|cache| cache.put(key, contents));
        let image = match cached(&key) {
            Some(image) => image,
            None => {
                options
                    .extend(self.toolkit.includes.iter().map(|folder| format!("--include-path={}", folder.display())));
                self.run_nvrtc(program, &text, &options).inspect(|image| _ = keep(&key, image))?
            }
        };
        if let Some(note_key) = note_key {
            keep(&note_key, format!("{shared_bytes} {key}").as_bytes());
        }
        Ok(Compiled { arguments, shared_bytes, image })
    }

    fn run_nvrtc(&self, program: &dyn Program, text: &str, options: &[String]) -> Result<Vec<u8>> {
        self.compilations.fetch_add(1, Ordering::Relaxed);
        let refuse = |log| Error::Compile { kernel: program.name().into(), log };
        let (image, remarks) = self.toolkit.nvrtc.compile(text, options, self.knows_gpu()).map_err(refuse)?;
        if let Some(remark) = remarks.lines().find(|line| self.strict && line.contains(SLOW_PATH_REMARK)) {
            return Err(refuse(remark.into()));
        }
        Ok(image)
    }
}
