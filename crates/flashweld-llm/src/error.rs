use std::path::{Path, PathBuf};

/// The result of an engine call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an engine call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device, or one of its ops, failed.
    #[error(transparent)]
    Device(#[from] flashweld::Error),
    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system reported.
        cause: std::io::Error,
    },
    /// A file is damaged, or contradicts itself.
    #[error("{}: {reason}", path.display())]
    Malformed {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it, in one line.
        reason: String,
    },
    /// A model needs something that the engine does not implement.
    #[error("{}: {feature} is not supported: {remedy}", path.display())]
    Unsupported {
        /// The model's file, folder or name.
        path: PathBuf,
        /// What the model needs.
        feature: String,
        /// What to do instead.
        remedy: &'static str,
    },
    /// The weights or the cache do not fit in the device's memory.
    #[error("{what} would take {:.2} GiB, and {device} has {:.2} GiB free: {remedy}", gibibytes(*needed), gibibytes(*free))]
    TooLarge {
        /// What does not fit.
        what: &'static str,
        /// The bytes that it would take.
        needed: usize,
        /// The device's name.
        device: String,
        /// The bytes that the device has free.
        free: usize,
        /// How to need less.
        remedy: &'static str,
    },
    /// A name is neither a local path nor a model that could be downloaded.
    #[error("`{name}` is not a file or folder here, and {reason}")]
    NotFound {
        /// The name as it was given.
        name: String,
        /// Why it was not downloaded.
        reason: String,
    },
    /// The tokenizer failed.
    #[error("{0}")]
    Text(String),
    /// The chat template refused a conversation, or is damaged.
    #[error("the model's chat template failed: {0}")]
    Template(String),
    /// The caller asked for something that has no meaning, or is past a limit.
    #[error("{0}")]
    Request(String),
    /// A sequence would outgrow the context.
    #[error("{needed} tokens do not fit in a context of {context}: use fewer, or a larger context")]
    ContextFull {
        /// The tokens that the sequence would have.
        needed: usize,
        /// The most that it may have.
        context: usize,
    },
    /// A logit was NaN or +∞.
    #[error("the model's logits are not numbers: its weights are probably damaged, so download it again")]
    NotFinite,
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        |cause| Self::Io { path: path.into(), cause }
    }

    pub(crate) fn malformed(path: &Path, reason: impl ToString) -> Self {
        Self::Malformed { path: path.into(), reason: one_line(reason) }
    }

    /// A malformed file for which the reason gives no remedy.
    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Malformed { path: path.into(), reason: one_line(reason) + "; download or convert it again" }
    }

    pub(crate) fn unsupported(path: &Path, feature: impl ToString) -> Self {
        Self::unsupported_but(path, feature, "use another model")
    }

    pub(crate) fn unsupported_but(path: &Path, feature: impl ToString, remedy: &'static str) -> Self {
        Self::Unsupported { path: path.into(), feature: one_line(feature), remedy }
    }
}

fn gibibytes(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}

/// A reason may quote a file, which can hold any amount of anything.
pub(crate) fn one_line(reason: impl ToString) -> String {
    const KEPT_AT_EACH_END: usize = 200;
    let printable = |each: char| if each.is_control() { char::REPLACEMENT_CHARACTER } else { each };
    let mut reason: Vec<char> = reason.to_string().chars().map(printable).collect();
    if reason.len() > 2 * KEPT_AT_EACH_END {
        reason.splice(KEPT_AT_EACH_END..reason.len() - KEPT_AT_EACH_END, ['…']);
    }
    reason.into_iter().collect()
}

/// Returns `$error` from the enclosing function unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $error:expr) => {
        if $condition {
        } else {
            return Err($error);
        }
    };
}
pub(crate) use ensure;
