//! What a cube attends to: its rows of queries, their keys, and where those are.

use cubecl::prelude::*;
use flashweld_core::{
    kv::{FIRST_TOKENS, Side},
    op::PAGE_TOKENS,
    operand::Role,
};

use super::config::{Attend, Pass, TEAM, TILE_KEYS};
use crate::kernels::{
    collective::{tanh_of, unit},
    operands::{Setting, operand, real_setting, setting, token_count},
    ptx,
};

pub const WINDOW: Setting = Setting::Own(0);
/// f32.
pub const SOFT_CAP: Setting = Setting::Own(1);
/// In a coded cache the cubes of the exact keys come after the others.
pub const FIRST_EXACT_CUBE: Setting = Setting::Own(2);

pub fn pool(side: Side, coded: bool) -> Role {
    flashweld_core::operand::POOLS[coded as usize][side as usize]
}

/// A KV head of a sequence, and a block of its rows.
#[derive(CubeType)]
pub struct Work {
    /// Its number among all of the call's.
    pub index: usize,
    pub sequence: usize,
    kv_head: usize,
    first_row: usize,
    /// Whether the previous kernel may still be running. What is read then may only steer a prefetch.
    #[cube(comptime)]
    early: bool,
    #[cube(comptime)]
    config: Attend,
}

/// The keys that any query of a sequence sees.
#[derive(CubeType)]
pub struct Extent {
    coded_start: usize,
    coded_end: usize,
    /// Where the exact keys start, apart from the first tokens.
    exact_start: usize,
    end: usize,
    /// Whether a position is past its page table.
    pub lost: bool,
}

/// The keys of a team's step.
#[derive(CubeType)]
pub struct Block {
    pub key: usize,
    /// It is 0 past the last block.
    pub keys: usize,
    /// Whether these are the first tokens of a coded cache, whose exact rows are in its coded pools.
    pub is_first: bool,
}

#[cube]
impl Work {
    pub fn new(index: usize, #[comptime] early: bool, #[comptime] config: Attend) -> Work {
        let blocks = comptime![config.row_blocks()];
        Work {
            index,
            sequence: index / comptime![config.sequence_cubes()],
            kv_head: index / blocks % config.heads.kv,
            first_row: index % blocks * config.rows,
            early,
            config,
        }
    }

    pub fn exists(&self) -> bool {
        self.sequence < self.sequences()
    }

    fn sequences(&self) -> usize {
        token_count() / comptime![self.config.queries]
    }

    fn word(&self, #[comptime] role: Role, index: usize) -> usize {
        let words = operand::<u32>(role);
        (if comptime![self.early] { ptx::peek(&words, index) } else { words[index] }) as usize
    }

    pub fn has_row(&self, row: usize) -> bool {
        row < comptime![self.config.rows] && self.first_row + row < comptime![self.config.all_rows()]
    }

    fn token(&self, row: usize) -> usize {
        let config = comptime![self.config];
        self.sequence * config.queries
            + min((self.first_row + row) / comptime![config.heads.group()], comptime![config.queries - 1])
    }

    pub fn head(&self, row: usize) -> usize {
        let group = comptime![self.config.heads.group()];
        self.kv_head * group + (self.first_row + row) % group
    }

    /// A row's number in the queries and in the output.
    pub fn place(&self, row: usize) -> usize {
        self.token(row) * comptime![self.config.heads.query] + self.head(row)
    }

    fn table_width(&self, #[comptime] role: Role) -> usize {
        operand::<u32>(role).len() / self.sequences()
    }

    /// The keys that the page tables have room for. The cap keeps key numbers from wrapping.
    fn room(&self) -> usize {
        let mut pages = min(self.table_width(Role::PageTable), comptime![(1usize << 31) / PAGE_TOKENS]);
        if comptime![self.config.format.is_coded()] {
            pages = min(pages, self.table_width(Role::CodedTable));
        }
        pages * PAGE_TOKENS
    }

    /// A token's position plus one, which is 0 if it has none.
    fn wanted(&self, token: usize) -> usize {
        (self.word(Role::Positions, token) as u32 + 1) as usize
    }

    fn window_start(&self, end: usize) -> usize {
        if comptime![self.config.window] { end - min(end, setting(WINDOW) as usize) } else { 0usize.runtime() }
    }

    /// The start of the page of the query whose keys end at `end`, if the cache is coded.
    fn open_page(&self, end: usize) -> usize {
        if comptime![self.config.format.is_coded()] {
            (max(end, 1usize) - 1) / PAGE_TOKENS * PAGE_TOKENS
        } else {
            0usize.runtime()
        }
    }

    pub fn extent(&self) -> Extent {
        let mut coded_start = 0x8000_0000usize;
        let mut coded_end = 0usize;
        let mut exact_start = 0x8000_0000usize;
        let mut most = 0usize;
        #[unroll]
        for query in 0..comptime![self.config.queries] {
            let wanted = self.wanted(self.sequence * comptime![self.config.queries] + query);
            let sight = self.sight_to(wanted);
            let sees_codes = sight.start < sight.open_page;
            coded_start = select(sees_codes, min(coded_start, sight.start), coded_start);
            coded_end = select(sees_codes, max(coded_end, sight.open_page), coded_end);
            exact_start = select(wanted > 0, min(exact_start, max(sight.start, sight.open_page)), exact_start);
            most = max(most, wanted);
        }
        let end = min(most, self.room());
        // Without a window the starts are known, so the first pages can be looked up beside the positions.
        let windowed = comptime![self.config.window];
        Extent {
            coded_start: if windowed { min(coded_start, coded_end) } else { 0usize.runtime() },
            coded_end,
            exact_start: if comptime![windowed || self.config.format.is_coded()] {
                min(exact_start, end)
            } else {
                0usize.runtime()
            },
            end,
            lost: most > end,
        }
    }

    fn sight_to(&self, wanted: usize) -> Sight {
        let end = min(wanted, self.room());
        Sight { start: self.window_start(end), open_page: self.open_page(end), end }
    }

    pub fn sight(&self, row: usize) -> Sight {
        self.sight_to(self.wanted(self.token(row)))
    }

    /// The entry of the page tables for a block, which may be past the last.
    pub fn page(&self, block: &Block, #[comptime] pass: Pass) -> usize {
        let mut page = 0usize;
        if comptime![pass.coded] {
            page = self.entry(Role::CodedTable, block.key / PAGE_TOKENS + 1);
        } else {
            if comptime![pass.config.format.is_coded()] {
                page = self.entry(Role::CodedTable, 0usize);
            }
            page = select(block.is_first, page, self.entry(Role::PageTable, block.key / PAGE_TOKENS));
        }
        page
    }

    fn entry(&self, #[comptime] table: Role, index: usize) -> usize {
        let width = self.table_width(table);
        self.word(table, self.sequence * width + min(index, width - 1))
    }

    /// Whether a block has keys, and its page is not in its pool.
    pub fn misses(&self, block: &Block, page: usize, #[comptime] pass: Pass) -> bool {
        let mut pages = self.pool_pages(pass);
        if comptime![pass.config.format.is_coded()] {
            pages = select(block.is_first, self.pool_pages(comptime![pass.config.pass(true)]), pages);
        }
        block.keys > 0 && page >= pages
    }

    fn pool_pages(&self, #[comptime] pass: Pass) -> usize {
        operand::<u32>(comptime![pool(Side::Keys, pass.coded)]).len()
            / comptime![pass.config.heads.kv * pass.part(Side::Keys).words()]
    }

    /// The word at which this head's part of a page starts, in the pool of a pass.
    pub fn part_start(&self, page: usize, #[comptime] side: Side, #[comptime] pass: Pass) -> usize {
        (page * comptime![pass.config.heads.kv] + self.kv_head) * comptime![pass.part(side).words()]
    }
}

#[cube]
impl Extent {
    fn first_blocks(&self, #[comptime] pass: Pass) -> usize {
        usize::cast_from(
            comptime![pass.config.format.is_coded()] && self.coded_start < FIRST_TOKENS && self.coded_end > 0,
        )
    }

    pub fn blocks(&self, #[comptime] pass: Pass) -> usize {
        if comptime![pass.coded] {
            self.coded_end / PAGE_TOKENS - self.coded_start / PAGE_TOKENS
        } else {
            self.first_blocks(pass) + (self.end + comptime![TILE_KEYS - 1]) / TILE_KEYS - self.exact_start / TILE_KEYS
        }
    }

    pub fn block(&self, index: usize, #[comptime] pass: Pass) -> Block {
        let exists = index < self.blocks(pass);
        if comptime![pass.coded] {
            let key = (self.coded_start / PAGE_TOKENS + index) * PAGE_TOKENS;
            Block { key, keys: select(exists, PAGE_TOKENS, 0usize), is_first: false }
        } else {
            let is_first = index < self.first_blocks(pass);
            let key =
                select(is_first, 0usize, (self.exact_start / TILE_KEYS + index - self.first_blocks(pass)) * TILE_KEYS);
            let keys = select(is_first, FIRST_TOKENS, min(self.end - key, TILE_KEYS));
            Block { key, keys: select(exists, keys, 0usize), is_first }
        }
    }

    /// The splits that have keys. The first always takes part, to write the output.
    pub fn active_splits(&self, #[comptime] config: Attend) -> usize {
        let pass = comptime![config.pass(config.format.is_coded())];
        let dealt = comptime![pass.dealt()];
        let active = min((self.blocks(pass) + comptime![dealt - 1]) / dealt, comptime![pass.splits()]);
        if comptime![pass.coded] { active + 1 } else { max(active, 1usize) }
    }
}

/// The block that a team takes at a step.
#[cube]
pub fn block_index(split: usize, team: usize, step: usize, #[comptime] pass: Pass) -> usize {
    let (dealt, own) = (comptime![pass.dealt()], step * pass.config.teams + team);
    (own / dealt * comptime![pass.splits()] + split - comptime![pass.coded as usize]) * dealt + own % dealt
}

#[cube]
pub fn team() -> usize {
    unit() / TEAM
}

/// The keys that one row sees.
#[derive(CubeType)]
pub struct Sight {
    start: usize,
    open_page: usize,
    end: usize,
}

#[cube]
impl Sight {
    /// The first key that it sees in the form that a block holds, and how many.
    pub fn range(&self, block: &Block, #[comptime] pass: Pass) -> (usize, usize) {
        let mut start = max(self.start, FIRST_TOKENS);
        let mut end = self.open_page;
        if comptime![!pass.coded] {
            start = select(block.is_first, self.start, max(self.start, self.open_page));
            end = select(block.is_first, min(self.open_page, FIRST_TOKENS), self.end);
        }
        (start, end - min(start, end))
    }
}

#[cube]
pub fn capped(score: f32, #[comptime] config: Attend) -> f32 {
    if config.soft_cap { real_setting(SOFT_CAP) * tanh_of(score / real_setting(SOFT_CAP)) } else { score }
}
