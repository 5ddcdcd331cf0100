//! The lines that a check of a model prints, and its exit status.

use std::io::{self, Write, stdout};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;

use crate::progress::spinner;

/// A closed pipe must not hide a failure, so it is reported last.
pub struct Verdicts {
    failures: usize,
    written: io::Result<()>,
    spinner: ProgressBar,
}

impl Verdicts {
    pub fn start() -> Self {
        Self { failures: 0, written: Ok(()), spinner: spinner("checking") }
    }

    pub fn add(&mut self, passed: bool, finding: String) {
        self.failures += usize::from(!passed);
        self.written =
            self.spinner.suspend(|| writeln!(stdout(), "{} {finding}", if passed { "ok  " } else { "FAIL" }));
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.failures == 0, "{} of the model's checks failed", self.failures);
        Ok(self.written?)
    }
}
