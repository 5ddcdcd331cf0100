//! Which pages each sequence holds in the layers of one window, and how pages must move for a step. Nothing here
//! touches the device.
//!
//! A sequence's last page is either exact or, after a deep rollback, coded; never both. In a coded format every page
//! before it is coded, and the one just before it may still be exact too.

use std::{mem, ops::Range};

use flashweld_core::kv::JOB_WORDS;

use super::EXACT_ROLLBACK;
use crate::{NO_PAGE, PAGE_TOKENS};

pub(super) type Job = [u32; JOB_WORDS];

/// Hands out page numbers without limit, and a new one only when none is free. So a step fits a pool exactly if
/// [`Allocator::peak`] does after it.
#[derive(Clone, Default)]
pub(super) struct Allocator {
    holders: Vec<u32>,
    /// The last is given out first.
    free: Vec<u32>,
}

/// One sequence's rows of the page tables. A page that it does not hold is [`NO_PAGE`].
#[derive(Clone, Default)]
pub(super) struct Pages {
    pub exact: Vec<u32>,
    /// Empty, or the page of the first tokens and then the pages that are coded.
    pub coded: Vec<u32>,
    /// The pages at the start that the window has left behind.
    dropped: usize,
}

/// The positions that a step writes in one sequence.
#[derive(Clone)]
pub(super) struct Part {
    pub slot: usize,
    pub tokens: Range<usize>,
}

/// The pages that a step moves. The first three lists run before it, in this order.
#[derive(Default)]
pub(super) struct Moves {
    /// Coded pages that are reopened.
    pub reopened: Vec<Job>,
    /// Shared pages that are about to be written.
    pub unshared: Vec<Job>,
    /// Pages that earlier steps filled.
    pub filled: Vec<Job>,
    /// From the open page to the staging pools, before a layer's write.
    pub loaded: Vec<Job>,
    /// Pages that the step itself fills and leaves, after a layer's write.
    pub closed: Vec<Job>,
    /// From the staging pools to the last two exact pages.
    pub saved: Vec<Job>,
}

pub(super) struct Ledger {
    pub window: Option<usize>,
    is_coded: bool,
    exact: Allocator,
    coded: Allocator,
    /// By slot.
    pub sequences: Vec<Pages>,
}

/// What a step may change in a [`Ledger`].
pub(super) struct Snapshot([Allocator; 2], Vec<(usize, Pages)>);

impl Allocator {
    pub fn peak(&self) -> usize {
        self.holders.len()
    }

    pub fn used(&self) -> usize {
        self.holders.len() - self.free.len()
    }

    fn take(&mut self) -> u32 {
        let page = self.free.pop().unwrap_or_else(|| {
            self.holders.push(0);
            self.holders.len() as u32 - 1
        });
        self.holders[page as usize] = 1;
        page
    }

    fn share(&mut self, entries: &[u32]) {
        entries.iter().filter(|&&page| page != NO_PAGE).for_each(|&page| self.holders[page as usize] += 1);
    }

    fn is_shared(&self, page: u32) -> bool {
        self.holders[page as usize] > 1
    }

    fn release(&mut self, entries: &mut [u32]) {
        let pages = entries.iter_mut().rev().map(|entry| mem::replace(entry, NO_PAGE));
        for page in pages.filter(|&page| page != NO_PAGE) {
            self.holders[page as usize] -= 1;
            if self.holders[page as usize] == 0 {
                self.free.push(page);
            }
        }
    }

    fn shorten(&mut self, entries: &mut Vec<u32>, len: usize) {
        self.release(entries.get_mut(len..).unwrap_or_default());
        entries.truncate(len);
    }
}

impl Pages {
    /// The job that moves coded page `page` to `target`, if it has been coded.
    pub fn decoding(&self, page: usize, target: u32) -> Option<Job> {
        Some([*self.coded.get(page + 1)?, target, if page == 0 { self.coded[0] } else { NO_PAGE }])
    }

    fn coded_pages(&self) -> usize {
        self.coded.len().saturating_sub(1)
    }

    fn keep_coded(&mut self, pool: &mut Allocator, pages: usize) {
        pool.shorten(&mut self.coded, pages + usize::from(pages > 0));
    }

    /// Adds a coded page, and returns the job that fills it from `source`.
    fn close(&mut self, pool: &mut Allocator, source: u32) -> Job {
        let first_tokens = self.coded.is_empty().then(|| pool.take());
        let target = pool.take();
        self.coded.extend(first_tokens.into_iter().chain([target]));
        [source, target, first_tokens.unwrap_or(NO_PAGE)]
    }

    /// Frees the exact pages before the two that end with `last`.
    fn keep_two_exact(&mut self, pool: &mut Allocator, last: usize) {
        let stale = last.saturating_sub(1).min(self.exact.len());
        pool.release(&mut self.exact[..stale]);
    }
}

impl Part {
    /// The first and the last page that it writes.
    pub fn pages(&self) -> (usize, usize) {
        (self.tokens.start / PAGE_TOKENS, (self.tokens.end - 1) / PAGE_TOKENS)
    }
}

impl Ledger {
    pub fn new(window: Option<usize>, is_coded: bool, sequences: usize) -> Self {
        let (exact, coded) = Default::default();
        Self { window, is_coded, exact, coded, sequences: vec![Pages::default(); sequences] }
    }

    /// The pool that a cache's capacity counts. A coded cache has two exact pages for each sequence, which is enough.
    pub fn counted(&self) -> &Allocator {
        if self.is_coded { &self.coded } else { &self.exact }
    }

    /// The first page that the query at `position` sees.
    pub fn first_seen(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window.unwrap_or(usize::MAX)) / PAGE_TOKENS
    }

    /// Whether a sequence still has the keys that a query at `position` sees.
    pub fn reaches(&self, slot: usize, position: usize) -> bool {
        self.sequences[slot].dropped <= self.first_seen(position)
    }

    pub fn fork(&mut self, parent: usize, child: usize) {
        let pages = self.sequences[parent].clone();
        self.exact.share(&pages.exact);
        self.coded.share(&pages.coded);
        self.sequences[child] = pages;
    }

    pub fn truncate(&mut self, slot: usize, len: usize) {
        let (pages, kept) = (&mut self.sequences[slot], len.div_ceil(PAGE_TOKENS));
        self.exact.shorten(&mut pages.exact, kept);
        let ends_exact = pages.exact.last().is_some_and(|&page| page != NO_PAGE);
        pages.keep_coded(&mut self.coded, kept - usize::from(ends_exact));
        pages.dropped = pages.dropped.min(kept);
    }

    /// Whether a part lies in a page that its sequence can write as it is.
    pub fn is_ready(&self, part: &Part) -> bool {
        let (first, last) = part.pages();
        let is_own = |&page: &u32| page != NO_PAGE && !self.exact.is_shared(page);
        first == last && self.sequences[part.slot].exact.get(last).is_some_and(is_own)
    }

    /// Gives the parts of a step their pages. A `staged` part is written to the staging pools, from their page 0 on.
    pub fn admit(&mut self, parts: &[Part], staged: bool) -> Moves {
        let mut moves = Moves::default();
        let last_direct = |part: &Part| if staged { part.pages().0 } else { part.pages().1 };
        // All of these go first, so that no page is both the source of a copy and the target of another.
        for part in parts.iter().filter(|_| self.is_coded) {
            self.sequences[part.slot].keep_two_exact(&mut self.exact, last_direct(part));
        }
        for part in parts {
            self.open(part.slot, part.pages().0, &mut moves);
        }
        // Coded pages are taken only now that all are freed, so a step needs no more of them than it leaves in use.
        for part in parts {
            let (pages, first) = (&mut self.sequences[part.slot], part.pages().0);
            if self.is_coded && pages.coded_pages() < first {
                moves.filled.push(pages.close(&mut self.coded, pages.exact[first - 1]));
            }
            if staged { self.stage(part, &mut moves) } else { self.extend(part, &mut moves) }
        }
        moves
    }

    /// Frees the pages that neither the window nor a rollback from `len` tokens needs.
    pub fn slide(&mut self, slot: usize, len: usize) {
        // One token more, so that the last token before a rollback can be revisited.
        let needed = self.first_seen(len.saturating_sub(EXACT_ROLLBACK + 1));
        let pages = &mut self.sequences[slot];
        if pages.dropped < needed {
            self.exact.release(&mut pages.exact[pages.dropped..needed]);
            if self.is_coded {
                self.coded.release(&mut pages.coded[pages.dropped..=needed]);
            }
            pages.dropped = needed;
        }
    }

    pub fn snapshot(&self, parts: &[Part]) -> Snapshot {
        let sequences = parts.iter().map(|part| (part.slot, self.sequences[part.slot].clone()));
        Snapshot([self.exact.clone(), self.coded.clone()], sequences.collect())
    }

    pub fn restore(&mut self, Snapshot(pools, sequences): Snapshot) {
        [self.exact, self.coded] = pools;
        sequences.into_iter().for_each(|(slot, pages)| self.sequences[slot] = pages);
    }

    /// Makes `page` a sequence's last, exact and its own.
    fn open(&mut self, slot: usize, page: usize, moves: &mut Moves) {
        let pages = &mut self.sequences[slot];
        pages.exact.resize(page + 1, NO_PAGE);
        let held = pages.exact[page];
        if held == NO_PAGE {
            pages.exact[page] = self.exact.take();
            moves.reopened.extend(pages.decoding(page, pages.exact[page]));
            pages.keep_coded(&mut self.coded, page);
        } else if self.exact.is_shared(held) {
            pages.exact[page] = self.exact.take();
            moves.unshared.push([held, pages.exact[page], NO_PAGE]);
            self.exact.release(&mut [held]);
        }
    }

    fn extend(&mut self, part: &Part, moves: &mut Moves) {
        let (pages, (first, last)) = (&mut self.sequences[part.slot], part.pages());
        for page in first..last {
            if self.is_coded {
                moves.closed.push(pages.close(&mut self.coded, pages.exact[page]));
            }
            pages.exact.push(self.exact.take());
        }
    }

    fn stage(&mut self, part: &Part, moves: &mut Moves) {
        let (pages, (first, last)) = (&mut self.sequences[part.slot], part.pages());
        let staged = |page: usize| (page - first) as u32;
        if !part.tokens.start.is_multiple_of(PAGE_TOKENS) {
            moves.loaded.push([pages.exact[first], staged(first), NO_PAGE]);
        }
        moves.closed.extend((first..last).map(|page| pages.close(&mut self.coded, staged(page))));
        pages.keep_two_exact(&mut self.exact, last);
        pages.exact.resize(last + 1, NO_PAGE);
        for page in last.saturating_sub(1).max(first)..=last {
            if page > first {
                pages.exact[page] = self.exact.take();
            }
            moves.saved.push([staged(page), pages.exact[page], NO_PAGE]);
        }
    }
}
