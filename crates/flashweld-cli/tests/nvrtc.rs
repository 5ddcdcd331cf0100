//! Compiles the kernels of the table for one GPU of each hardware level. It needs NVRTC, but no GPU.
//! Ampere and consumer Blackwell run nearly the same code, so each takes half of the cases.
#![cfg(feature = "cuda")]

use flashweld::Device;

/// Every `stride`-th case of the table, from `first`.
fn compile_for(capability: u32, first: usize, stride: usize) {
    let device = Device::cuda_compiler(capability).unwrap();
    let cases = flashweld_check::cases();
    let failures: Vec<_> = (cases.iter().skip(first).step_by(stride))
        .filter_map(|case| case.plan(&device).err().map(|error| format!("{}: {error}", case.name())))
        .collect();
    assert!(failures.is_empty(), "{} of {} cases:\n{}", failures.len(), cases.len(), failures.join("\n"));
}

#[test]
fn turing() {
    compile_for(75, 0, 8);
}

#[test]
fn ampere() {
    compile_for(80, 0, 2);
}

#[test]
fn hopper() {
    compile_for(90, 0, 1);
}

#[test]
fn consumer_blackwell() {
    compile_for(120, 1, 2);
}
