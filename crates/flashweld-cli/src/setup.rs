//! `setup cuda`: has pip fetch the compiler that the CUDA kernels need.

use std::{env, fs, process::Command};

use anstream::{eprintln, println};
use anyhow::{Context, Result, ensure};
use flashweld::{CudaWheels, Device, Quantize};

pub fn cuda() -> Result<()> {
    ensure!(
        env::var_os("FLASHWELD_CUDA_PATH").is_none_or(|path| path.is_empty()),
        "FLASHWELD_CUDA_PATH is set, so what this installs would not be used: unset it"
    );
    let wheels = flashweld::cuda_wheels(0)?;
    install(&wheels)?;
    let device = Device::cuda(0)?;
    eprintln!("device: {device}");
    Quantize { tokens: 1, width: 32 }.plan(&device)?;
    println!("NVRTC is in {}, and compiles for this GPU", wheels.folder.display());
    Ok(())
}

/// pip writes beside the folder, which is replaced only when it has succeeded.
fn install(CudaWheels { requirements, folder }: &CudaWheels) -> Result<()> {
    let parent = folder.parent().context("the folder for the wheels has no parent")?;
    let cannot_write = || format!("cannot write to {}", parent.display());
    fs::create_dir_all(parent).with_context(cannot_write)?;
    let staging = tempfile::tempdir_in(parent).with_context(cannot_write)?;
    let python = if cfg!(windows) { "python" } else { "python3" };
    eprintln!("installing {}", requirements.join(" "));
    let status = Command::new(python)
        .args(["-m", "pip", "install", "--only-binary=:all:", "--no-deps", "--no-user", "--target", "wheels"])
        .args(requirements)
        // The wheels go into no Python environment, so a rule that guards those does not apply.
        .env("PIP_REQUIRE_VIRTUALENV", "0")
        .current_dir(staging.path())
        .stdout(std::io::stderr())
        .status()
        .with_context(|| format!("this needs {python} with pip"))?;
    ensure!(status.success(), "pip could not install the wheels ({status})");
    if folder.exists() {
        fs::rename(folder, staging.path().join("replaced")).with_context(cannot_write)?;
    }
    fs::rename(staging.path().join("wheels"), folder).with_context(cannot_write)
}
