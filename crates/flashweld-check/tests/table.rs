//! Runs the table of cases on each device that a machine without a GPU has.

use std::{collections::HashSet, num::NonZeroUsize};

use flashweld::{Device, InstructionSet};
use flashweld_check::{Case, Summary, cases, random_attention_cases, random_cases, random_training_cases, run};

fn passes(device: &Device, cases: &[Case]) -> Summary {
    let summary = run(device, cases, |_, _| {});
    assert!(summary.failed.is_empty(), "on {device}:\n{}", summary.failed.join("\n"));
    summary
}

fn passes_on_every_cpu(cases: &[Case]) {
    for instructions in InstructionSet::available() {
        for threads in [1, 2, 5] {
            let summary = passes(&Device::cpu_with(instructions, NonZeroUsize::new(threads)).unwrap(), cases);
            assert_eq!(summary.passed, cases.len(), "{:?}", summary.not_applicable);
        }
    }
}

#[test]
fn table_on_the_cpu() {
    passes_on_every_cpu(&cases());
}

#[test]
fn random_shapes_on_the_cpu() {
    passes_on_every_cpu(&random_cases(1, 200));
    passes_on_every_cpu(&random_attention_cases(2, 60));
    passes_on_every_cpu(&random_training_cases(4, 60));
}

#[cfg(feature = "wgpu")]
fn passes_on_vulkan(cases: &[Case]) {
    use std::io::Write;

    let device = Device::open(flashweld::DeviceKind::Vulkan, None)
        .unwrap_or_else(|error| panic!("{error}; `scripts/test` sets up a software adapter"));
    for case in passes(&device, cases).not_applicable {
        // Written past the harness's capture, so that it shows when the test passes.
        writeln!(std::io::stderr(), "not applicable on {device}: {case}").expect("stderr is open");
        assert!(case.contains("past 2^31 elements"), "only the huge pools may be too large for an adapter: {case}");
    }
}

#[cfg(feature = "wgpu")]
#[test]
fn table_on_vulkan() {
    passes_on_vulkan(&cases().into_iter().chain(random_attention_cases(3, 8)).collect::<Vec<_>>());
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "`scripts/test` runs it with other plane sizes and levels, which a process cannot change"]
fn a_sample_on_vulkan() {
    passes_on_vulkan(&cases().into_iter().step_by(11).collect::<Vec<_>>());
}

#[cfg(feature = "wgpu")]
#[test]
fn every_kernel_translates_to_metal() {
    let (device, cases) = (Device::metal_compiler(), cases());
    let failures: Vec<_> = (cases.iter())
        .filter_map(|case| case.plan(&device).err().map(|error| format!("{}: {error}", case.name())))
        .collect();
    assert!(failures.is_empty(), "{} of {} cases:\n{}", failures.len(), cases.len(), failures.join("\n"));
}

#[test]
fn names_are_unique() {
    let (cases, mut names) = (cases(), HashSet::new());
    for case in &cases {
        assert!(names.insert(case.name()), "{} is in the table twice", case.name());
    }
}
