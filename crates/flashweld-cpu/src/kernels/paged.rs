//! Which keys each query of decode attention sees, and where they are.

use std::ops::Range;

use flashweld_core::{
    kv::{DecodeOptions, FIRST_TOKENS, KvFormat, Side},
    op::{Heads, NO_POSITION, PAGE_TOKENS},
    operand::{POOLS, Role},
};

use super::{
    operands::{PageTable, Views},
    page::{Coding, Page, Part},
};
use crate::simd::prefetch_range;

/// Keys that are stored alike.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stretch {
    /// All of a 16-bit cache. In a coded one, those between the other two stretches.
    Bulk,
    /// The first tokens of a coded cache, once their page is closed.
    First,
    /// The query's own page of a coded cache.
    Open,
}

/// What a plan knows of its cache.
pub(super) struct Shape {
    pub tokens: usize,
    pub heads: Heads,
    pub options: DecodeOptions,
    /// [`Heads::group`], whose division is too slow to do for each page.
    pub group: usize,
    /// Those of the exact rows, and of the format itself.
    codings: [[Coding; 2]; 2],
}

/// The cache of one run. Its positions and tables come from the device, and are not trusted.
#[derive(Clone, Copy)]
pub(super) struct Cache<'a> {
    shape: &'a Shape,
    pub positions: &'a [u32],
    exact: Pools<'a>,
    /// The coded pools, or the exact ones again.
    bulk: Pools<'a>,
}

#[derive(Clone, Copy)]
struct Pools<'a> {
    bytes: [&'a [u8]; 2],
    part_bytes: [usize; 2],
    table: PageTable<'a>,
}

impl Shape {
    pub fn new(tokens: usize, heads: Heads, options: DecodeOptions) -> Self {
        let codings =
            [options.format.exact(), options.format].map(|format| [format.keys, format.values].map(Coding::new));
        Self { tokens, heads, options, group: heads.group(), codings }
    }

    pub fn cache<'a>(&'a self, views: Views<'a>) -> Cache<'a> {
        let pools = |roles: [Role; 2], table: Role, format: KvFormat| {
            let bytes = roles.map(|role| views.read(role));
            let pages = bytes[0].len() / format.page_bytes(Side::Keys, self.heads);
            let table = PageTable::of(views.read(table), self.tokens, self.options.sequence_tokens, pages);
            Pools {
                bytes,
                part_bytes: Side::BOTH.map(|side| format.code(side).part_bytes(side, self.heads.dim)),
                table,
            }
        };
        let format = self.options.format;
        let exact = pools(POOLS[0], Role::PageTable, format.exact());
        let bulk = if format.is_coded() { pools(POOLS[1], Role::CodedTable, format) } else { exact };
        Cache { shape: self, positions: views.read(Role::Positions), exact, bulk }
    }

    /// The tokens of a sequence.
    #[inline(always)]
    pub fn tokens_of(&self, sequence: usize) -> Range<usize> {
        sequence * self.options.sequence_tokens..(sequence + 1) * self.options.sequence_tokens
    }
}

impl<'a> Cache<'a> {
    /// Whether a token takes part, and is within its row of the table.
    #[inline(always)]
    pub fn sees_keys(&self, token: usize) -> bool {
        let position = self.positions[token];
        position != NO_POSITION && self.exact.table.reaches(position)
    }

    /// The positions in a stretch that a token sees.
    #[inline(always)]
    pub fn keys(&self, token: usize, stretch: Stretch) -> Range<usize> {
        if !self.sees_keys(token) {
            return 0..0;
        }
        let (options, position) = (&self.shape.options, self.positions[token] as usize);
        let (open, end) = (position - position % PAGE_TOKENS, position + 1);
        let stored = match stretch {
            Stretch::Bulk if !options.format.is_coded() => 0..end,
            Stretch::Bulk => FIRST_TOKENS..open,
            Stretch::First => 0..FIRST_TOKENS.min(open),
            Stretch::Open => open..end,
        };
        stored.start.max(options.window.map_or(0, |window| end.saturating_sub(window)))..stored.end
    }

    /// From the first to the last page of a stretch that any token of a sequence sees.
    #[inline(always)]
    pub fn pages(&self, sequence: usize, stretch: Stretch) -> Range<usize> {
        let seen =
            self.shape.tokens_of(sequence).map(|token| self.keys(token, stretch)).filter(|keys| !keys.is_empty());
        let hull = seen.reduce(|hull, keys| hull.start.min(keys.start)..hull.end.max(keys.end)).unwrap_or_default();
        hull.start / PAGE_TOKENS..hull.end.div_ceil(PAGE_TOKENS)
    }

    /// The number, among all parts of its pools, of a KV head's part of a sequence's page. The pools may lack it.
    #[inline(always)]
    pub fn locate(&self, sequence: usize, stretch: Stretch, page: usize, kv_head: usize) -> Option<usize> {
        let entry = page + usize::from(stretch == Stretch::Bulk && self.shape.options.format.is_coded());
        Some(self.pools(stretch).table.page(sequence, entry)? * self.shape.heads.kv + kv_head)
    }

    /// Some slots of a located part. `next` is the part that will probably be read after it.
    #[inline(always)]
    pub fn page(&self, stretch: Stretch, part: usize, next: usize, slots: Range<usize>) -> Page<'a> {
        let (Pools { bytes, part_bytes, .. }, shape) = (self.pools(stretch), self.shape);
        let address = |side: usize, part: usize| bytes[side].as_ptr().wrapping_add(part * part_bytes[side]);
        // 16-bit parts are too large to fetch a whole page ahead, so each side fetches the other.
        let ahead = match self.is_plain(stretch) {
            true => [address(1, part), address(0, next)],
            false => [address(0, next), address(1, next)],
        };
        let [keys, values] = [0, 1].map(|side| Part {
            coding: &shape.codings[usize::from(stretch == Stretch::Bulk)][side],
            bytes: &bytes[side][part * part_bytes[side]..][..part_bytes[side]],
            ahead: ahead[side],
        });
        Page { keys, values, slots, dim: shape.heads.dim }
    }

    /// Starts to fetch what of a page the one before it would have fetched.
    pub fn fetch(&self, stretch: Stretch, Page { keys, values, slots, dim }: &Page<'_>) {
        if self.is_plain(stretch) {
            return prefetch_range(keys.bytes.as_ptr().addr(), slots.end * dim * size_of::<u16>());
        }
        for part in [keys, values] {
            prefetch_range(part.bytes.as_ptr().addr(), part.bytes.len());
        }
    }

    /// Whether both sides are 16-bit rows.
    #[inline(always)]
    pub fn is_plain(&self, stretch: Stretch) -> bool {
        stretch != Stretch::Bulk || !self.shape.options.format.is_coded()
    }

    #[inline(always)]
    fn pools(&self, stretch: Stretch) -> &Pools<'a> {
        if stretch == Stretch::Open { &self.exact } else { &self.bulk }
    }
}
