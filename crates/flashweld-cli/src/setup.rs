//! `setup cuda`: has pip fetch the compiler that the CUDA kernels need.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use flashweld::{CudaWheels, Device, Quantize};

pub fn cuda() -> Result<()> {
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
        .args(["-m", "pip", "install", "--only-binary=:all:", "--no-deps", "--target", "wheels"])
        .args(requirements)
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
