/// The result of a flashweld call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a flashweld call failed.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A descriptor asks for something that has no meaning, or is past a stated limit.
    #[error("{op}: {reason}")]
    Descriptor {
        /// The op's name.
        op: &'static str,
        /// What is wrong.
        reason: String,
    },
    /// A view or slice has the wrong length.
    #[error("{op}: `{operand}` has {actual} elements, but needs {expected}")]
    Length {
        /// The op's name.
        op: &'static str,
        /// The operand's name.
        operand: &'static str,
        /// The elements that it needs.
        expected: usize,
        /// The elements that it has.
        actual: usize,
    },
    /// A view, weight matrix or workspace does not suit the plan in some way other than its length.
    #[error("{op}: `{operand}` {reason}")]
    Operand {
        /// The op's name.
        op: &'static str,
        /// The operand's name.
        operand: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// The device cannot hold an allocation.
    #[error("{device} is out of memory: {requested} bytes were asked for{}", free_note(*.free))]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// The bytes of the allocation.
        requested: usize,
        /// The bytes that are free, if the device can tell.
        free: Option<usize>,
    },
    /// A KV cache has too few pages for a step.
    #[error("the KV cache is full: the step needs a capacity of {needed} pages, and it has {capacity}")]
    CacheFull {
        /// The capacity, in pages, with which the step would fit.
        needed: usize,
        /// The present capacity.
        capacity: usize,
    },
    /// There is no such device, or no driver for it.
    #[error("no {kind} device: {reason}")]
    NoDevice {
        /// Its [kind](crate::backend::DeviceKind::name).
        kind: &'static str,
        /// What was looked for.
        reason: String,
    },
    /// The device is there, but something that it needs is not.
    #[error("{device} cannot be used: {reason}")]
    Unusable {
        /// The device's name.
        device: String,
        /// What it lacks.
        reason: String,
    },
    /// A kernel did not compile.
    #[error("kernel {kernel} did not compile: {log}")]
    Compile {
        /// The kernel's name.
        kernel: String,
        /// What the compiler said.
        log: String,
    },
    /// The driver reported a failure.
    #[error("{call} failed: {reason}")]
    Driver {
        /// What the driver was asked to do.
        call: &'static str,
        /// What it said.
        reason: String,
    },
}

fn free_note(free: Option<usize>) -> String {
    free.map(|bytes| format!(", and {bytes} are free")).unwrap_or_default()
}

/// Returns [`Error::Descriptor`] from the enclosing function unless the condition holds.
#[macro_export]
macro_rules! require {
    ($op:expr, $condition:expr, $($reason:tt)+) => {
        if $condition {
        } else {
            return Err($crate::Error::Descriptor { op: $op, reason: format!($($reason)+) });
        }
    };
}

/// Refuses a count of `what` that is 0 or past `limit`.
pub fn require_count(op: &'static str, what: &str, count: usize, limit: usize) -> Result<()> {
    require!(op, (1..=limit).contains(&count), "there must be 1 to {limit} {what}, not {count}");
    Ok(())
}
