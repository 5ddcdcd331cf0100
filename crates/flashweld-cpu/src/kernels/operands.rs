//! Typed views of a call's memory.

use std::{marker::PhantomData, slice};

use bytemuck::Pod;
use flashweld_core::{
    op::PAGE_TOKENS,
    operand::{Operands, Role},
};

use crate::memory::{LINE, pointer};

/// The operands of one run. A role that the call lacks is an empty array.
#[derive(Clone, Copy)]
pub(super) struct Views<'a>(&'a Operands);

/// An array of which threads write different parts.
#[derive(Clone, Copy)]
pub(super) struct Target<'a, T> {
    start: *mut T,
    len: usize,
    memory: PhantomData<&'a [T]>,
}

// SAFETY: a `Target` reaches its elements only through methods whose callers rule out races.
unsafe impl<T: Send + Sync> Sync for Target<'_, T> {}

impl<'a> Views<'a> {
    /// # Safety
    /// The operands meet the contract of [`super::Routine::run`], and no role is both read and written through these
    /// views.
    pub unsafe fn new(operands: &'a Operands) -> Self {
        Self(operands)
    }

    pub fn read<T: Pod>(self, role: Role) -> &'a [T] {
        let view = self.write::<T>(role);
        // SAFETY: nothing writes a role that is read.
        unsafe { view.part(0, view.len) }
    }

    pub fn write<T: Pod>(self, role: Role) -> Target<'a, T> {
        self.aligned(role, align_of::<T>())
    }

    /// The workspace from its first whole cache line, for a routine that asked for [`scratch_bytes`].
    pub fn scratch<T: Pod>(self) -> Target<'a, T> {
        self.aligned(Role::Scratch, LINE)
    }

    fn aligned<T>(self, role: Role, alignment: usize) -> Target<'a, T> {
        let (address, bytes) = self.0.get(role).map_or((alignment as u64, 0), |span| (span.address(), span.bytes));
        let start = address.next_multiple_of(alignment as u64);
        let len = bytes.saturating_sub((start - address) as usize) / size_of::<T>();
        Target { start: pointer(start), len, memory: PhantomData }
    }
}

/// The workspace that holds `bytes` from a cache line on, wherever it starts.
pub(super) const fn scratch_bytes(bytes: usize) -> usize {
    bytes + LINE
}

impl<'a, T: Pod> Target<'a, T> {
    pub fn len(self) -> usize {
        self.len
    }

    /// Where an element would be, for a prefetch.
    #[inline(always)]
    pub fn address(self, index: usize) -> *const T {
        self.start.wrapping_add(index)
    }

    /// # Safety
    /// Nothing writes these elements while the result lives.
    #[inline(always)]
    pub unsafe fn part(self, start: usize, len: usize) -> &'a [T] {
        // SAFETY: the range is inside the array, and the caller rules out writes.
        unsafe { slice::from_raw_parts(self.checked(start, len), len) }
    }

    /// # Safety
    /// Nothing else uses these elements while the result lives.
    #[inline(always)]
    pub unsafe fn part_mut(self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: the range is inside the array, and the caller rules out other uses.
        unsafe { slice::from_raw_parts_mut(self.checked(start, len), len) }
    }

    /// # Safety
    /// Nothing else uses this element meanwhile.
    #[inline(always)]
    pub unsafe fn set(self, index: usize, value: T) {
        // SAFETY: the element is inside the array, and the caller rules out other uses.
        unsafe { self.checked(index, 1).write(value) }
    }

    #[inline(always)]
    fn checked(self, start: usize, len: usize) -> *mut T {
        assert!(start <= self.len && len <= self.len - start, "a kernel reached past the end of an operand");
        self.start.wrapping_add(start)
    }
}

/// Where each token is in a paged cache. Its contents come from the device, and are not trusted.
#[derive(Clone, Copy)]
pub(super) struct PageTable<'a> {
    entries: &'a [u32],
    row_len: usize,
    sequence_tokens: usize,
    pool_pages: usize,
}

impl<'a> PageTable<'a> {
    pub fn new(views: Views<'a>, tokens: usize, sequence_tokens: usize, pool_pages: usize) -> Self {
        Self::of(views.read(Role::PageTable), tokens, sequence_tokens, pool_pages)
    }

    pub fn of(entries: &'a [u32], tokens: usize, sequence_tokens: usize, pool_pages: usize) -> Self {
        Self { entries, row_len: entries.len() / (tokens / sequence_tokens), sequence_tokens, pool_pages }
    }

    /// The entries of a token's row up to that of `position`, if the row is so long.
    #[inline]
    pub fn pages(&self, token: usize, position: u32) -> Option<&'a [u32]> {
        self.entries[token / self.sequence_tokens * self.row_len..][..self.row_len]
            .get(..=position as usize / PAGE_TOKENS)
    }

    /// Whether a row has an entry for this position.
    #[inline]
    pub fn reaches(&self, position: u32) -> bool {
        position as usize / PAGE_TOKENS < self.row_len
    }

    /// An entry of a sequence's row, if the row is so long and the pool has that page.
    #[inline]
    pub fn page(&self, sequence: usize, entry: usize) -> Option<usize> {
        let page = *self.entries[sequence * self.row_len..][..self.row_len].get(entry)?;
        self.holds(page).then_some(page as usize)
    }

    /// Whether the pool has this page.
    #[inline]
    pub fn holds(&self, page: u32) -> bool {
        (page as usize) < self.pool_pages
    }
}
