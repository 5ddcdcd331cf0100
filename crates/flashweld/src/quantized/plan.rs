use super::operands::{Routes, Totals};

/// A descriptor `D` with the kernels that prepare its operands, and those, `K`, that read them. Like a
/// [`crate::Plan`], it is immutable, and any number of threads and streams can run it.
#[derive(Clone)]
pub struct QuantizedPlan<D, K> {
    pub(super) descriptor: D,
    pub(super) routes: Routes,
    pub(super) kernels: K,
    pub(super) totals: Totals,
}

impl<D, K> QuantizedPlan<D, K> {
    /// What was planned.
    pub fn descriptor(&self) -> &D {
        &self.descriptor
    }

    /// The kernel of each step, one to a line.
    pub fn explain(&self) -> String {
        self.totals.steps.join("\n")
    }

    /// The kernel launches of a run whose operands are all given as floats.
    pub fn launches(&self) -> usize {
        self.totals.launches
    }

    /// The size of the [`crate::Workspace`] that a run needs, with room to quantize every operand that has a strategy.
    pub fn workspace_bytes(&self) -> usize {
        self.totals.workspace_bytes()
    }
}
