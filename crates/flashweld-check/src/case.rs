//! A case of the table, and the running of many.

use std::{
    num::NonZeroUsize,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Mutex,
    thread,
};

use flashweld::Device;
use flashweld_core::sampling::mix;

use crate::Rig;

/// Why a case did not pass.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// A call returned an error.
    #[error(transparent)]
    Call(#[from] flashweld::Error),
    /// A result differs from the reference.
    #[error("{0}")]
    Mismatch(String),
    /// A limit of the device rules the case out.
    #[error("{0}")]
    NotApplicable(String),
}

impl Failure {
    /// Rewrites the message of a wrong result, to say where it arose.
    pub(crate) fn within(self, describe: impl FnOnce(String) -> String) -> Self {
        if let Self::Mismatch(fault) = self { Self::Mismatch(describe(fault)) } else { self }
    }
}

/// The largest share of its allowance that an element used, or why the case did not pass.
pub type Outcome = Result<f64, Failure>;

type Body = Box<dyn FnOnce(&mut Rig) -> Result<(), Failure>>;
type Planner = Box<dyn Fn(&Device) -> flashweld::Result<Body> + Send + Sync>;

/// Some plans, and a test of them.
pub struct Case {
    name: String,
    planner: Planner,
}

impl Case {
    /// A case that hands what `plan` returns to `body`.
    pub(crate) fn new<P: 'static>(
        name: impl Into<String>,
        plan: impl Fn(&Device) -> flashweld::Result<P> + Send + Sync + 'static,
        body: impl Fn(&mut Rig, &P) -> Result<(), Failure> + Clone + Send + Sync + 'static,
    ) -> Self {
        let planner = move |device: &Device| {
            let (plans, body) = (plan(device)?, body.clone());
            Ok(Box::new(move |rig: &mut Rig| body(rig, &plans)) as Body)
        };
        Self { name: name.into(), planner: Box::new(planner) }
    }

    /// The op, then what sets the case apart.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Compiles the case's kernels. It allocates nothing on the device, and makes no stream.
    pub fn plan(&self, device: &Device) -> flashweld::Result<()> {
        (self.planner)(&device.untuned()).map(drop)
    }

    /// Runs the case on a stream of its own, with data that depends only on its name, and whatever a tuning store holds.
    pub fn run(&self, device: &Device) -> Outcome {
        let body = (self.planner)(&device.untuned())?;
        let mut rig = Rig::new(device, seed_of(&self.name))?;
        body(&mut rig)?;
        Ok(rig.worst_share())
    }
}

pub(crate) fn seed_of(name: &str) -> u64 {
    name.bytes().fold(0, |hash, byte| mix(hash ^ u32::from(byte))).into()
}

/// What became of the cases of a run.
#[derive(Debug, Default)]
pub struct Summary {
    /// How many passed.
    pub passed: usize,
    /// The name and the fault of each that failed.
    pub failed: Vec<String>,
    /// The name of each that the device cannot run, and the reason.
    pub not_applicable: Vec<String>,
}

/// Runs cases on all cores, and calls `report` as each one ends.
pub fn run(device: &Device, cases: &[Case], report: impl Fn(&Case, &Outcome) + Sync) -> Summary {
    let (queue, summary) = (Mutex::new(cases.iter()), Mutex::new(Summary::default()));
    let next = || queue.lock().expect("taking a case does not panic").next();
    let work = || {
        while let Some(case) = next() {
            let outcome = catch_unwind(AssertUnwindSafe(|| case.run(device)))
                .unwrap_or_else(|_| Err(Failure::Mismatch("it panicked".into())));
            report(case, &outcome);
            let mut summary = summary.lock().expect("counting does not panic");
            match outcome {
                Ok(_) => summary.passed += 1,
                Err(Failure::NotApplicable(reason)) => summary.not_applicable.push(format!("{}: {reason}", case.name)),
                Err(failure) => summary.failed.push(format!("{}: {failure}", case.name)),
            }
        }
    };
    // Not rayon's threads: one that waited for a matrix to be packed would start another case inside the upload.
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, NonZeroUsize::get) {
            scope.spawn(work);
        }
    });
    summary.into_inner().expect("counting does not panic")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Approx;

    #[test]
    fn every_outcome_is_counted() {
        let case = |name, body: fn(&mut Rig, &()) -> Result<(), Failure>| Case::new(name, |_| Ok(()), body);
        let cases = [
            case("right", |rig, ()| rig.expect("output", &rig.upload(&[1f32])?, &[Approx::exact(1)])),
            case("silent", |rig, ()| rig.expect("output", &rig.output::<f32>(1)?, &[Approx::exact(1)])),
            case("broken", |_, ()| panic!("on purpose")),
            case("large", |_, ()| Err(Failure::NotApplicable("no room".into()))),
        ];
        let mut summary = run(&Device::cpu(None).unwrap(), &cases, |_, _| {});
        summary.failed.sort();
        assert_eq!((summary.passed, summary.not_applicable), (1, vec!["large: no room".to_owned()]));
        assert_eq!(summary.failed[0], "broken: it panicked");
        assert!(summary.failed[1].starts_with("silent: output: 1 of 1 are wrong; [0] is unwritten"));
    }
}
