//! Errors as Python's exceptions.

use flashweld::Error;
use pyo3::{
    create_exception,
    exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError},
    prelude::*,
};

create_exception!(flashweld, CacheFullError, PyRuntimeError, "A KV cache has too little room for a step.");

/// An exception, which can be made without the GIL.
pub struct Failure(PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

pub fn invalid(message: impl Into<String>) -> Failure {
    Failure(PyValueError::new_err(message.into()))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Self(match error {
            Error::Descriptor { .. } | Error::Length { .. } | Error::Operand { .. } => PyValueError::new_err(message),
            Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
            Error::CacheFull { .. } => CacheFullError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<flashweld_llm::Error> for Failure {
    fn from(error: flashweld_llm::Error) -> Self {
        use flashweld_llm::Error::*;
        match error {
            Device(error) => error.into(),
            Io { .. } | NotFound { .. } => Self(PyOSError::new_err(error.to_string())),
            _ => invalid(error.to_string()),
        }
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}
