//! The page tables and lists of jobs that the kernels of a step read, for the layers of one window.

use std::iter::{once, repeat, repeat_n};

use flashweld_core::kv::JOB_WORDS;

use super::{
    CacheConfig, CacheStep,
    config::Route,
    ledger::{Job, Ledger, Moves, Part},
};
use crate::{Buffer, Device, NO_PAGE, PAGE_TOKENS, Result, Stream, View};

#[derive(Clone, Copy)]
pub(super) enum Table {
    /// Where tokens are written, and where decode attention finds exact pages.
    Exact,
    Coded,
    /// Flash attention's pages. A row starts at the first page that the step sees.
    Flash,
    QueryOffsets,
    KeyLengths,
    Loaded,
    Closed,
    Saved,
    Expanded,
}

const TABLES: usize = Table::Expanded as usize + 1;

/// The words of each table in one step, which are none if it has no use for it.
#[derive(Clone, Copy)]
pub(super) struct Lengths([usize; TABLES]);

pub(super) struct Tables(Vec<Buffer<u32>>);

/// Uploads words through one vector, so that a step need not allocate.
pub(super) struct Uploader<'a> {
    pub stream: &'a Stream,
    pub words: &'a mut Vec<u32>,
}

impl Lengths {
    pub fn new(config: &CacheConfig, step: CacheStep, route: Route, pool_pages: usize) -> Self {
        let (rows, batch, is_coded) = (step.rows() / route.row_tokens, route.flash_batch(), config.format.is_coded());
        let only = |is_used: bool, words: usize| if is_used { words } else { 0 };
        let closed = if route.is_staged() { route.staged_pages - 1 } else { step.sequences };
        Self([
            rows * route.width,
            only(is_coded && !route.is_flash, rows * (route.width + 1)),
            only(route.is_flash, batch * route.width),
            only(route.is_flash, batch + 1),
            only(route.is_flash, batch),
            only(route.is_staged(), JOB_WORDS),
            only(is_coded && step.tokens > 1, closed * JOB_WORDS),
            only(route.is_staged(), 2 * JOB_WORDS),
            route.expanded_pages(pool_pages) * JOB_WORDS,
        ])
    }

    pub fn jobs(self, table: Table) -> usize {
        self.0[table as usize] / JOB_WORDS
    }
}

impl Uploader<'_> {
    /// Fills the first `len` words of a buffer. [`NO_PAGE`], which is also no position, pads them.
    pub fn upload(&mut self, to: &mut Buffer<u32>, len: usize, words: impl Iterator<Item = u32>) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        self.words.clear();
        self.words.extend(padded(words, len));
        self.stream.write(to.slice_mut(0..len)?, self.words)
    }
}

impl Tables {
    pub fn empty(device: &Device) -> Result<Self> {
        (0..TABLES).map(|_| Buffer::zeros(device, 0)).collect::<Result<_>>().map(Self)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(Buffer::len).sum::<usize>() * size_of::<u32>()
    }

    /// Makes room for such steps at any length, so that tables do not move as sequences grow.
    pub fn grow(
        &mut self,
        config: &CacheConfig,
        step: CacheStep,
        route: Route,
        pool_pages: usize,
        mut grow: impl FnMut(&mut Buffer<u32>, usize) -> Result<()>,
    ) -> Result<()> {
        let widest = Route { width: config.context.div_ceil(PAGE_TOKENS), ..route };
        let Lengths(lengths) = Lengths::new(config, step, widest, pool_pages);
        self.0.iter_mut().zip(lengths).try_for_each(|(buffer, len)| grow(buffer, len))
    }

    pub fn view(&self, table: Table, lengths: Lengths) -> Result<View<'_, u32>> {
        self.0[table as usize].slice(0..lengths.0[table as usize])
    }

    /// Uploads the tables of parts that the ledger has admitted.
    pub fn upload(
        &mut self,
        uploader: &mut Uploader<'_>,
        (step, route, lengths): (CacheStep, Route, Lengths),
        ledger: &Ledger,
        parts: &[Part],
        moves: &Moves,
    ) -> Result<()> {
        let mut put = |table: Table, words: &mut dyn Iterator<Item = u32>| {
            uploader.upload(&mut self.0[table as usize], lengths.0[table as usize], words)
        };
        let width = route.width;
        let rows = || parts.iter().flat_map(|part| repeat_n(part, step.tokens / route.row_tokens));
        let exact_page = |part: &Part, page: usize| match page.checked_sub(part.pages().0) {
            staged if route.is_staged() => staged.map_or(NO_PAGE, |staged| staged as u32),
            _ => ledger.sequences[part.slot].exact[page],
        };
        let exact_row = |part: Part| padded((0..=part.pages().1).map(move |page| exact_page(&part, page)), width);
        put(Table::Exact, &mut rows().cloned().flat_map(exact_row))?;
        let coded_row = |part: &Part| padded(ledger.sequences[part.slot].coded.iter().copied(), width + 1);
        put(Table::Coded, &mut rows().flat_map(coded_row))?;
        put(Table::Loaded, &mut words(&moves.loaded))?;
        put(Table::Closed, &mut words(&moves.closed))?;
        put(Table::Saved, &mut words(&moves.saved))?;
        if !route.is_flash {
            return Ok(());
        }

        let part = &parts[0];
        let (pages, (first, last)) = (&ledger.sequences[part.slot], part.pages());
        let seen = ledger.first_seen(part.tokens.start);
        let expanded = |page: usize| (route.staged_pages + page - seen) as u32;
        put(Table::Expanded, &mut (seen..last).filter_map(|page| pages.decoding(page, expanded(page))).flatten())?;

        // The last page of each of the call's sequences.
        let own_pages = || if route.is_staged() { first..=last } else { last..=last };
        let earlier_page = |page| if route.is_staged() { expanded(page) } else { pages.exact[page] };
        let row = |own: usize| padded((seen..own).map(earlier_page).chain(once(exact_page(part, own))), width);
        put(Table::Flash, &mut own_pages().flat_map(row))?;
        let ends = || own_pages().map(|own| part.tokens.end.min((own + 1) * PAGE_TOKENS));
        let offsets = once(part.tokens.start).chain(ends()).chain(repeat(part.tokens.end));
        put(Table::QueryOffsets, &mut offsets.map(|end| (end - part.tokens.start) as u32))?;
        put(Table::KeyLengths, &mut ends().map(|end| (end - seen * PAGE_TOKENS) as u32).chain(repeat(0)))
    }
}

pub(super) fn words(jobs: &[Job]) -> impl Iterator<Item = u32> {
    jobs.iter().flatten().copied()
}

fn padded(words: impl Iterator<Item = u32>, len: usize) -> impl Iterator<Item = u32> {
    words.chain(repeat(NO_PAGE)).take(len)
}
