//! The check of one operand.

use super::{MAX_ELEMENTS, Role, Span};
use crate::{Error, Result};

/// What an op needs of one operand.
#[derive(Debug, Clone, Copy)]
pub struct Need {
    /// Which operand.
    pub role: Role,
    element_bytes: usize,
    pub(super) elements: usize,
    fit: Fit,
}

/// How an operand's length compares with what is needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fit {
    Exactly,
    /// Pools and page tables are any positive multiple of it.
    Multiple,
    /// A strided tensor may end before its view does.
    AtLeast,
}

impl Need {
    pub(super) fn exactly(role: Role, element_bytes: usize, elements: usize) -> Self {
        Self { role, element_bytes, elements, fit: Fit::Exactly }
    }

    pub(super) fn words(role: Role, elements: usize) -> Self {
        Self::exactly(role, 4, elements)
    }

    pub(super) fn repeated(self) -> Self {
        Self { fit: Fit::Multiple, ..self }
    }

    pub(super) fn at_least(role: Role, element_bytes: usize, elements: usize) -> Self {
        Self { role, element_bytes, elements, fit: Fit::AtLeast }
    }

    /// The pages of a pool whose span has passed [`Need::check`].
    pub fn pages(&self, span: &Span) -> Option<usize> {
        (self.fit == Fit::Multiple).then(|| span.bytes / (self.element_bytes * self.elements))
    }

    /// Refuses a length that the op's sizes make too long to index.
    pub fn check_limit(&self, op: &'static str) -> Result<()> {
        self.within_limit(op, self.elements)
    }

    /// Checks the length of the operand.
    pub fn check(&self, op: &'static str, span: &Span) -> Result<()> {
        let (operand, expected, actual) = (self.role.name(), self.elements, span.bytes / self.element_bytes);
        match self.fit {
            Fit::Exactly if actual == expected => Ok(()),
            Fit::AtLeast if actual >= expected => Ok(()),
            Fit::Multiple if actual > 0 && actual.is_multiple_of(expected) => self.within_limit(op, actual),
            Fit::Multiple => {
                let reason = format!("has {actual} elements, but needs a positive multiple of {expected}");
                Err(Error::Operand { op, operand, reason })
            }
            Fit::Exactly | Fit::AtLeast => Err(Error::Length { op, operand, expected, actual }),
        }
    }

    fn within_limit(&self, op: &'static str, elements: usize) -> Result<()> {
        if elements > MAX_ELEMENTS {
            let reason = format!("has {elements} elements, and the limit is {MAX_ELEMENTS}");
            return Err(Error::Operand { op, operand: self.role.name(), reason });
        }
        Ok(())
    }
}
