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
#[test]
fn table_on_vulkan() {
    use std::io::Write;

    let device = Device::open(flashweld::DeviceKind::Vulkan, None)
        .unwrap_or_else(|error| panic!("{error}; `scripts/test` sets up a software adapter"));
    let cases: Vec<Case> = cases().into_iter().chain(random_attention_cases(3, 8)).collect();
    for case in passes(&device, &cases).not_applicable {
        // Written past the harness's capture, so that it shows when the test passes.
        writeln!(std::io::stderr(), "not applicable on {device}: {case}").unwrap();
        assert!(case.contains("past 2^31 elements"), "only the huge pools may be too large for an adapter: {case}");
    }
}

/// Samples of the table that an emulator ends in a minute or two. `scripts/cross test` runs each on its own processor.
#[cfg(target_arch = "aarch64")]
mod emulated {
    use super::*;

    /// The families whose references take long.
    const SLOW: [&str; 5] = ["flash:", "backward:", "quantized:", "decode:", "recode:"];

    fn every(step: usize, wanted: impl Fn(&str) -> bool) -> Vec<Case> {
        let is_kept = |case: &Case| wanted(case.name()) && !case.name().contains("past 2^31 elements");
        cases().into_iter().filter(is_kept).step_by(step).collect()
    }

    fn is_slow(name: &str) -> bool {
        SLOW.iter().any(|family| name.starts_with(family))
    }

    fn passes_with(instructions: InstructionSet, cases: &[Case]) {
        assert_eq!(InstructionSet::best(), instructions);
        let summary = passes(&Device::cpu(NonZeroUsize::new(2)).unwrap(), cases);
        assert_eq!(summary.passed, cases.len().max(1), "{:?}", summary.not_applicable);
    }

    #[test]
    #[ignore = "it needs a processor whose best set this is"]
    fn neon() {
        passes_with(InstructionSet::Neon, &every(3, |name| !is_slow(name)));
        passes_with(InstructionSet::Neon, &every(16, is_slow));
    }

    #[test]
    #[ignore = "it needs a processor whose best set this is"]
    fn neon_i8mm() {
        passes_with(InstructionSet::NeonI8mm, &every(8, |name| !is_slow(name)));
        passes_with(InstructionSet::NeonI8mm, &every(3, |name| name.starts_with("quantized:")));
    }

    #[test]
    #[ignore = "it needs a processor whose best set this is"]
    fn plain() {
        passes_with(InstructionSet::Plain, &every(19, |name| !is_slow(name)));
        passes_with(InstructionSet::Plain, &every(50, is_slow));
    }
}

#[test]
fn names_are_unique() {
    let (cases, mut names) = (cases(), HashSet::new());
    for case in &cases {
        assert!(names.insert(case.name()), "{} is in the table twice", case.name());
    }
}
