//! `flashweld check`.

use std::{
    io::{self, Write},
    time::Instant,
};

use anstream::eprintln;
use anyhow::ensure;
use flashweld::Device;
use flashweld_check::{Failure, Summary};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases whose name contains this text. Repeat it to select more.
    #[arg(long, value_name = "TEXT")]
    filter: Vec<String>,
    /// Add this many cases with random shapes, and a fifth as many of the backward pass and of quantized attention.
    #[arg(long, value_name = "N", default_value_t = 0)]
    random: u16,
    /// List the cases that pass too, with the largest share of its tolerance that an element used.
    #[arg(long, short)]
    verbose: bool,
}

pub fn run(device: &Device, args: &Args) -> anyhow::Result<()> {
    let mut cases = flashweld_check::cases();
    cases.extend(flashweld_check::random_cases(0, args.random.into()));
    cases.extend(flashweld_check::random_training_cases(0, usize::from(args.random) / 5));
    if !args.filter.is_empty() {
        cases.retain(|case| args.filter.iter().any(|text| case.name().contains(&text.to_lowercase())));
        ensure!(!cases.is_empty(), "no case's name contains `{}`", args.filter.join("` or `"));
    }
    eprintln!("running {} cases", cases.len());

    let start = Instant::now();
    let Summary { passed, failed, not_applicable } = flashweld_check::run(device, &cases, |case, outcome| {
        let line = match outcome {
            Ok(_) if !args.verbose => return,
            Ok(share) => format!("ok    {} ({share:.2})", case.name()),
            Err(Failure::NotApplicable(reason)) => format!("n/a   {}: {reason}", case.name()),
            Err(failure) => format!("FAIL  {}: {failure}", case.name()),
        };
        // If stdout is broken, writing the summary reports it.
        _ = writeln!(io::stdout(), "{line}");
    });
    let (failed, not_applicable, seconds) = (failed.len(), not_applicable.len(), start.elapsed().as_secs_f64());
    let written =
        writeln!(io::stdout(), "{passed} passed, {failed} failed, {not_applicable} not applicable in {seconds:.1} s");
    ensure!(failed == 0, "{failed} of {} cases failed on {device}", cases.len());
    Ok(written?)
}
