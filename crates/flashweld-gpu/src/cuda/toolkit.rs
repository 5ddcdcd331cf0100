//! Finds NVRTC and the CUDA headers, in a toolkit or in a folder of NVIDIA's PyPI wheels.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use flashweld_core::{Error, Result};

use super::{nvrtc::Nvrtc, variable};

/// The only place to look, when it is set.
const PATH_VARIABLE: &str = "FLASHWELD_CUDA_PATH";
/// The major versions that work, the best first.
const MAJORS: [u32; 2] = [13, 12];
/// The oldest compute capability that CUDA 13 compiles for.
const CUDA_13_CAPABILITY: u32 = 75;
/// Where libraries and headers are, below a toolkit's root or a wheel's folder.
const LIBRARY_FOLDERS: [&str; 6] = ["lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu", "bin/x64", "bin"];
const INCLUDE_FOLDERS: [&str; 4] =
    ["include", "include/cccl", "targets/x86_64-linux/include", "targets/sbsa-linux/include"];
/// The folders of CUDA 12's wheels. CUDA 13's share `nvidia/cu13`.
const CUDA_12_WHEELS: [&str; 4] = ["cuda_nvrtc", "cuda_runtime", "cuda_cccl", "cuda_nvcc"];

/// See [`Wheels::search_first`].
static INTERPRETER_FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();

pub(super) struct Toolkit {
    pub nvrtc: Nvrtc,
    pub includes: Vec<PathBuf>,
}

/// The PyPI wheels that compile kernels for a GPU, and the folder in which they are then found.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wheels {
    /// What to ask pip for.
    pub requirements: Vec<String>,
    /// What to give pip as `--target`.
    pub folder: PathBuf,
}

/// The major versions whose code this driver and GPU run.
fn usable_majors(driver_major: u32, capability: u32) -> impl Iterator<Item = u32> {
    MAJORS.into_iter().filter(move |&major| major <= driver_major && (major < 13 || capability >= CUDA_13_CAPABILITY))
}

fn setup_folder(major: u32) -> Option<PathBuf> {
    Some(dirs::data_local_dir()?.join("flashweld").join(format!("cuda{major}")))
}

impl Wheels {
    /// Names the folders in which the Python that runs this process has its packages. GPUs that are opened later look
    /// there before anywhere else, unless `FLASHWELD_CUDA_PATH` is set. Only the first call counts.
    pub fn search_first(folders: Vec<PathBuf>) {
        INTERPRETER_FOLDERS.get_or_init(|| folders);
    }

    pub(super) fn for_gpu(driver_major: u32, capability: u32) -> Result<Self> {
        let unusable = |reason: &str| Error::Unusable { device: "cuda".into(), reason: reason.into() };
        let major = usable_majors(driver_major, capability)
            .next()
            .ok_or_else(|| unusable("the driver is older than CUDA 12"))?;
        let requirements = match major {
            12 => ["nvrtc", "runtime", "cccl", "nvcc"].map(|part| format!("nvidia-cuda-{part}-cu12==12.9.*")),
            _ => ["nvrtc", "runtime", "cccl", "crt"].map(|part| format!("nvidia-cuda-{part}==13.0.*")),
        };
        let folder = setup_folder(major).ok_or_else(|| unusable("there is no home folder to install into"))?;
        Ok(Self { requirements: requirements.into(), folder })
    }
}

impl Toolkit {
    /// The first toolkit that suits the driver and the GPU, or what to do about there being none.
    pub fn find(driver_major: u32, capability: u32) -> Result<Self, String> {
        let majors: Vec<_> = usable_majors(driver_major, capability).collect();
        let versions = majors.iter().map(u32::to_string).collect::<Vec<_>>().join(" or ");
        let mut failure = String::new();
        let mut look = |root: PathBuf| {
            majors.iter().find_map(|&major| match Self::load(&root, major)? {
                Ok(toolkit) => Some(toolkit),
                Err(error) => {
                    failure = format!(" (the one in {} does not load: {error})", root.display());
                    None
                }
            })
        };
        if let Some(root) = variable(PATH_VARIABLE) {
            let found = look(root.clone().into());
            return found.ok_or_else(|| {
                format!("{PATH_VARIABLE} is {root:?}, which has no NVRTC of CUDA {versions} with headers{failure}")
            });
        }
        let installed = MAJORS.into_iter().filter_map(setup_folder);
        let named = ["CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX"].into_iter().filter_map(variable).map(PathBuf::from);
        let usual = ["/usr/local/cuda", "/opt/cuda", "/usr"].map(PathBuf::from);
        let interpreter = INTERPRETER_FOLDERS.get();
        let found = (interpreter.into_iter().flatten().cloned())
            .chain(installed)
            .chain(named)
            .chain(usual)
            .chain(std::iter::once_with(python_folders).flatten())
            .find_map(&mut look);
        let remedy = match (interpreter, majors.first()) {
            (None, _) => "flashweld setup cuda",
            (Some(_), Some(13)) => "pip install 'flashweld[cuda]'",
            (Some(_), _) => "pip install 'flashweld[cuda12]'",
        };
        found.ok_or_else(|| format!("there is no NVRTC of CUDA {versions} with headers{failure}: run `{remedy}`"))
    }

    fn load(root: &Path, major: u32) -> Option<Result<Self, libloading::Error>> {
        let (library, builtins, includes) = locate(root, major)?;
        Some(Nvrtc::load(&library, builtins.as_deref()).map(|nvrtc| Self { nvrtc, includes }))
    }
}

/// NVRTC, its built-in functions and the folders of headers, if `root` has this version as a toolkit or as wheels.
fn locate(root: &Path, major: u32) -> Option<(PathBuf, Option<PathBuf>, Vec<PathBuf>)> {
    let wheels = match major {
        12 => CUDA_12_WHEELS.iter().map(|wheel| root.join("nvidia").join(wheel)).collect(),
        _ => vec![root.join(format!("nvidia/cu{major}"))],
    };
    [vec![root.to_owned()], wheels].into_iter().find_map(|parts| {
        let below = |folders: &[&str]| -> Vec<PathBuf> {
            parts
                .iter()
                .flat_map(|part| folders.iter().map(|folder| part.join(folder)))
                .filter(|path| path.is_dir())
                .collect()
        };
        let (name, builtins_prefix) = if cfg!(windows) {
            (format!("nvrtc64_{major}0_0.dll"), format!("nvrtc-builtins64_{major}"))
        } else {
            (format!("libnvrtc.so.{major}"), format!("libnvrtc-builtins.so.{major}."))
        };
        let folder = below(&LIBRARY_FOLDERS).into_iter().find(|folder| folder.join(&name).is_file())?;
        let mut files = fs::read_dir(&folder).ok()?.flatten();
        let builtins = files.find(|file| file.file_name().to_string_lossy().starts_with(&builtins_prefix));
        let includes = below(&INCLUDE_FOLDERS);
        let has_headers = includes.iter().any(|folder| folder.join("cuda_fp16.h").is_file());
        has_headers.then(|| (folder.join(name), builtins.map(|file| file.path()), includes))
    })
}

/// Where the `python3` on the path has its packages, such as the wheels that came with PyTorch.
fn python_folders() -> Vec<PathBuf> {
    // `-I` keeps the current folder from supplying a module.
    let script = "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\\n')";
    let listing = Command::new("python3").args(["-I", "-c", script]).output().map(|output| output.stdout);
    String::from_utf8_lossy(&listing.unwrap_or_default()).lines().map(PathBuf::from).collect()
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn tree(files: &[&str]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for file in files.iter().map(|file| root.path().join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        root
    }

    #[test]
    fn toolkits_and_wheels_are_found_by_version() {
        for (major, library, header) in [
            (12, "lib64/libnvrtc.so.12", "include/cuda_fp16.h"),
            (12, "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "nvidia/cuda_runtime/include/cuda_fp16.h"),
            (13, "nvidia/cu13/lib/libnvrtc.so.13", "nvidia/cu13/include/cuda_fp16.h"),
        ] {
            let root = tree(&[library, header]);
            let (found, _, includes) = locate(root.path(), major).unwrap();
            assert_eq!(found, root.path().join(library));
            assert_eq!(includes, [root.path().join(header).parent().unwrap()]);
            assert!(locate(root.path(), 25 - major).is_none());
            assert!(locate(tree(&[library]).path(), major).is_none(), "a library without headers is of no use");
        }
    }

    #[test]
    fn wheels_suit_the_driver_and_the_gpu() {
        let first =
            |driver, capability| Wheels::for_gpu(driver, capability).map(|wheels| wheels.requirements[0].clone());
        assert_eq!(first(13, 90).unwrap(), "nvidia-cuda-nvrtc==13.0.*");
        assert_eq!(first(12, 90).unwrap(), "nvidia-cuda-nvrtc-cu12==12.9.*");
        assert_eq!(first(13, 70).unwrap(), "nvidia-cuda-nvrtc-cu12==12.9.*");
        assert!(first(11, 90).is_err());
    }
}
