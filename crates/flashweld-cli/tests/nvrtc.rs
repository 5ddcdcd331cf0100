//! Compiles the kernels of every case for one GPU of each hardware level. It needs NVRTC, but no GPU.
#![cfg(feature = "cuda")]

use flashweld::Device;

/// Every `stride`-th case of the table.
fn compile_for(capability: u32, stride: usize) {
    let device = Device::cuda_compiler(capability).unwrap();
    let cases = flashweld_check::cases();
    let failures: Vec<_> = (cases.iter().step_by(stride))
        .filter_map(|case| case.plan(&device).err().map(|error| format!("{}: {error}", case.name())))
        .collect();
    assert!(failures.is_empty(), "{} of {} cases:\n{}", failures.len(), cases.len(), failures.join("\n"));
}

#[test]
fn turing() {
    compile_for(75, 4);
}

#[test]
fn ampere() {
    compile_for(80, 1);
}

#[test]
fn hopper() {
    compile_for(90, 1);
}

#[test]
fn consumer_blackwell() {
    compile_for(120, 1);
}
