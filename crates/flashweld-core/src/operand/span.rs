//! The memory of one call.

use std::{ops::Index, sync::Arc};

use super::Role;
use crate::backend::Memory;

/// A range of device memory, which it keeps alive.
#[derive(Clone)]
pub struct Span {
    /// The allocation.
    pub memory: Arc<dyn Memory>,
    /// The first byte within it.
    pub offset: usize,
    /// The length.
    pub bytes: usize,
}

impl Span {
    /// The address of the first byte, on devices that have addresses.
    pub fn address(&self) -> u64 {
        self.memory.address() + self.offset as u64
    }

    /// A part of the span.
    ///
    /// # Panics
    /// If the part is not inside it.
    pub fn part(&self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes, "bytes {offset}+{bytes} are outside a span of {}", self.bytes);
        Self { memory: self.memory.clone(), offset: self.offset + offset, bytes }
    }
}

/// The spans of one call, by role. Indexing panics on a role that the op does not have.
#[derive(Clone)]
pub struct Operands([Option<Span>; Role::COUNT]);

impl Default for Operands {
    fn default() -> Self {
        Self([const { None }; Role::COUNT])
    }
}

impl Operands {
    /// Gives a role its span.
    pub fn set(&mut self, role: Role, span: Span) {
        self.0[role.slot()] = Some(span);
    }

    /// The span of a role, if the call has one.
    pub fn get(&self, role: Role) -> Option<&Span> {
        self.0[role.slot()].as_ref()
    }
}

impl Index<Role> for Operands {
    type Output = Span;

    fn index(&self, role: Role) -> &Span {
        self.get(role).unwrap_or_else(|| panic!("the call has no `{}`", role.name()))
    }
}
