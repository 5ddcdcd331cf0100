//! A sample of the table that an emulated Arm processor ends in a minute or two.

#![cfg(target_arch = "aarch64")]

use std::{env, num::NonZeroUsize};

use flashweld::{Device, InstructionSet};
use flashweld_check::{Case, cases, run};

/// The families whose references take long.
const SLOW: [&str; 5] = ["flash:", "backward:", "quantized:", "decode:", "recode:"];

fn every(step: usize, wanted: impl Fn(&str) -> bool) -> Vec<Case> {
    let is_kept = |case: &Case| wanted(case.name()) && !case.name().contains("past 2^31 elements");
    cases().into_iter().filter(is_kept).step_by(step).collect()
}

#[test]
#[ignore = "`scripts/cross test` runs it on a processor of each instruction set"]
fn a_sample_passes_on_the_best_set() {
    let best = InstructionSet::best();
    assert_eq!(env::var("EXPECTED_INSTRUCTION_SET"), Ok(format!("{best:?}")));
    let is_slow = |name: &str| SLOW.iter().any(|family| name.starts_with(family));
    let samples = match best {
        InstructionSet::Neon => [every(3, |name| !is_slow(name)), every(16, is_slow)],
        InstructionSet::NeonI8mm => [every(8, |name| !is_slow(name)), every(3, |name| name.starts_with("quantized:"))],
        _ => [every(19, |name| !is_slow(name)), every(50, is_slow)],
    };
    for sample in samples {
        let summary = run(&Device::cpu(NonZeroUsize::new(2)).unwrap(), &sample, |_, _| {});
        assert_eq!(summary.passed, sample.len().max(1), "{summary:#?}");
    }
}
