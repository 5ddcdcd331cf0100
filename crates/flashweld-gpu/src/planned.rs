//! A runtime's compiled kernels. `K` is whatever it launches.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock, PoisonError},
    thread,
};

use flashweld_core::{
    Result,
    backend::{Call, Kernel},
    op::Rounding,
};

use crate::{
    kernels::Program,
    schedule::{Launch, Schedule},
};

/// Compiles each program once, however many threads plan it at the same time.
pub(crate) struct Kernels<K>(Mutex<HashMap<String, Slot<K>>>);

type Slot<K> = Arc<OnceLock<Result<K>>>;

/// A schedule with a kernel for each launch.
struct Planned<K> {
    schedule: Schedule,
    kernels: Vec<K>,
}

impl<K> Default for Kernels<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Send + Sync + 'static> Kernels<K> {
    pub fn plan(
        &self,
        schedule: Schedule,
        compile: impl Fn(&Arc<dyn Program>) -> Result<K> + Sync,
    ) -> Result<Arc<dyn Kernel>> {
        let slot = |program: &Arc<dyn Program>| {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(format!("{program:?}")).or_default().clone()
        };
        let programs = schedule.launches.iter().map(|launch| &launch.program).chain(&schedule.spares);
        let slots: Vec<_> = programs.map(|program| (slot(program), program)).collect();
        thread::scope(|scope| {
            for (slot, program) in slots.iter().filter(|(slot, _)| slot.get().is_none()) {
                scope.spawn(|| slot.get_or_init(|| compile(program)));
            }
        });
        // A failure may pass, as a lack of memory does, so the next plan tries again.
        for (_, program) in slots.iter().filter(|(slot, _)| slot.wait().is_err()) {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&format!("{program:?}"));
        }
        let mut kernels = slots.iter().map(|(slot, _)| slot.wait().clone()).collect::<Result<Vec<_>>>()?;
        kernels.truncate(schedule.launches.len());
        Ok(Arc::new(Planned { schedule, kernels }))
    }
}

/// The launches of a call that was planned by a `Kernels<K>`.
pub(crate) fn launches<K: 'static>(call: &Call) -> impl Iterator<Item = (&Launch, &K)> {
    let planned: &Planned<K> = (&*call.kernel as &dyn Any).downcast_ref().expect("the kernel is of this device");
    planned.schedule.launches.iter().zip(&planned.kernels)
}

impl<K: Send + Sync + 'static> Kernel for Planned<K> {
    fn description(&self) -> String {
        self.schedule.description.clone()
    }

    fn launches(&self) -> usize {
        self.kernels.len()
    }

    fn scratch_bytes(&self) -> usize {
        self.schedule.scratch_bytes
    }

    fn rounding(&self) -> Rounding {
        self.schedule.rounding.unwrap_or(Rounding::None)
    }
}
