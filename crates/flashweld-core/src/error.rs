/// The result of a flashweld call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a flashweld call failed.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each field's meaning is its place in the message")]
pub enum Error {
    /// A descriptor asks for something that has no meaning, or is past a stated limit.
    #[error("{op}: {reason}")]
    Descriptor { op: &'static str, reason: String },
    /// A view or slice has the wrong length.
    #[error("{op}: `{operand}` has {actual} elements, but needs {expected}")]
    Length { op: &'static str, operand: &'static str, expected: usize, actual: usize },
    /// A view, weight matrix or workspace does not suit the plan in some way other than its length.
    #[error("{op}: `{operand}` {reason}")]
    Operand { op: &'static str, operand: &'static str, reason: String },
    /// The device cannot hold an allocation.
    #[error("{device} is out of memory: {requested} bytes were asked for{}", free_note(*.free))]
    OutOfMemory { device: String, requested: usize, free: Option<usize> },
    /// A KV cache has too few pages for a step.
    #[error("the KV cache is full: the step needs a capacity of {needed} pages, and it has {capacity}")]
    CacheFull { needed: usize, capacity: usize },
    /// There is no such device, or no driver for it.
    #[error("no {kind} device: {reason}")]
    NoDevice { kind: &'static str, reason: String },
    /// The device is there, but something that it needs is not.
    #[error("{device} cannot be used: {reason}")]
    Unusable { device: String, reason: String },
    /// A kernel did not compile.
    #[error("kernel {kernel} did not compile: {log}")]
    Compile { kernel: String, log: String },
    /// The driver reported a failure.
    #[error("{call} failed: {reason}")]
    Driver { call: &'static str, reason: String },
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
