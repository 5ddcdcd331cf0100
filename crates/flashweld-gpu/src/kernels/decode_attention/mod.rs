//! Decode attention over the paged f16 cache, with an online softmax.
//!
//! A cube takes one token, up to eight query heads of one KV head, which share each read of K and V, and one *split* of
//! the keys: blocks `split`, `split + splits`, … of 256. Its eight *parts* each take 16 consecutive keys at a step, and
//! keep their own maximum, sum and output. The parts are merged through shared memory. If several splits had keys,
//! the last cube to finish merges them through the workspace, or a second launch does where cubes cannot meet.

mod matrix;
mod merge;
mod portable;
mod rows;

use cubecl::prelude::*;
use flashweld_core::{
    op::{Heads, PAGE_TOKENS},
    operand::Role,
};

pub use self::{matrix::TILE_HEADS, merge::MergeSplits};
use super::{
    Program, U4,
    collective::{cube_index, unit},
    operands::{operand, read, token_count},
    ptx,
};
use crate::Target;

pub const PARTS: usize = 8;
/// The keys that a part takes at a step. They are in one page.
pub const PART_KEYS: usize = 16;
const STEP_KEYS: usize = PARTS * PART_KEYS;
/// A context this short stays in one cube, where a second step costs less than a merge of splits.
const BLOCK_STEPS: usize = 2;
const BLOCK_KEYS: usize = BLOCK_STEPS * STEP_KEYS;
/// The f16s in a 16-byte vector.
pub const VECTOR_HALVES: usize = 8;
/// The vectors in a cache line.
const LINE_VECTORS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Attend {
    pub heads: Heads,
    /// The query heads of a cube.
    pub cube_heads: usize,
    pub splits: usize,
    /// The units of a part.
    pub lanes: usize,
    /// Whether the main loop uses `mma.sync`.
    pub mma: bool,
    /// Whether that loop gets its rows through bulk copies.
    pub bulk: bool,
    pub target: Target,
}

impl Attend {
    /// The cubes that the query heads of a KV head are spread over.
    pub fn head_blocks(&self) -> usize {
        self.heads.group().div_ceil(self.cube_heads)
    }

    /// The cubes of a token, for each split.
    pub fn token_cubes(&self) -> usize {
        self.heads.kv * self.head_blocks()
    }

    /// The vectors of a key.
    pub fn vectors(&self) -> usize {
        self.heads.dim / VECTOR_HALVES
    }

    /// The floats of one head's partial result: the unnormalized output, the maximum, the sum, and padding.
    pub fn record(&self) -> usize {
        self.heads.dim + 4
    }

    /// The floats of a part's, or a split's, partial results.
    pub fn records(&self) -> usize {
        self.cube_heads * self.record()
    }

    pub fn unit_count(&self) -> usize {
        PARTS * self.lanes
    }
}

impl Program for Attend {
    fn name(&self) -> &'static str {
        "decode_attention"
    }

    fn units(&self) -> usize {
        self.unit_count()
    }

    fn resident_cubes(&self) -> usize {
        if self.mma && self.heads.dim <= 128 { 2 } else { 1 }
    }

    fn reserved_bytes(&self) -> usize {
        self.target.slot_bytes().start
    }

    fn expand(&self, scope: &Scope) {
        attend::expand(scope, *self);
    }
}

/// A token and a block of its heads.
#[derive(CubeType)]
pub struct Work {
    /// Its number among all of the call's.
    index: usize,
    token: usize,
    kv_head: usize,
    /// The first head, counted over all tokens, and how many there are.
    first_head: usize,
    heads: usize,
    table_width: usize,
    pool_pages: usize,
    #[cube(comptime)]
    config: Attend,
}

#[cube]
impl Work {
    fn new(index: usize, #[comptime] config: Attend) -> Work {
        let (blocks, group) = comptime![(config.head_blocks(), config.heads.group())];
        let within = index % blocks * config.cube_heads;
        Work {
            index,
            token: index / comptime![config.token_cubes()],
            kv_head: index / blocks % config.heads.kv,
            first_head: index / blocks * group + within,
            heads: min(group - within, config.cube_heads),
            table_width: operand::<u32>(Role::PageTable).len() / token_count(),
            pool_pages: operand::<U4>(Role::Keys).len() / comptime![config.heads.page_elements() / VECTOR_HALVES],
            config,
        }
    }

    /// The keys that the token sees, and whether its page table is too short for them. No position gives no keys.
    fn length(&self) -> (usize, bool) {
        let wanted = (read::<u32>(Role::Positions, self.token) + 1) as usize;
        // The cap keeps key numbers from wrapping.
        let room = min(self.table_width, comptime![(1usize << 31) / PAGE_TOKENS]) * PAGE_TOKENS;
        (min(wanted, room), wanted > room)
    }

    /// The splits that have keys. The first always takes part, to write the output.
    fn active_splits(&self, length: usize) -> usize {
        clamp((length + comptime![BLOCK_KEYS - 1]) / BLOCK_KEYS, 1usize, comptime![self.config.splits])
    }

    /// The place in the page table of a key's page, or of the last page if the key is past them all.
    fn table_entry(&self, key: usize) -> usize {
        self.token * self.table_width + min(key / PAGE_TOKENS, self.table_width - 1)
    }

    fn page(&self, key: usize) -> usize {
        read::<u32>(Role::PageTable, self.table_entry(key)) as usize
    }

    /// The first vector of a key, or a value, in its pool.
    fn row_start(&self, page: usize, key: usize) -> usize {
        ((page * comptime![self.config.heads.kv] + self.kv_head) * PAGE_TOKENS + key % PAGE_TOKENS)
            * comptime![self.config.vectors()]
    }

    /// Asks L2 for the part's keys and values from `key`.
    fn prefetch(&self, page: usize, key: usize, length: usize) {
        let config = comptime![self.config];
        if key < length && page < self.pool_pages {
            let vectors = comptime![PART_KEYS * config.vectors()];
            for vector in
                range_stepped(unit() % config.lanes * LINE_VECTORS, vectors, comptime![config.lanes * LINE_VECTORS])
            {
                ptx::prefetch::<U4>(&operand::<U4>(Role::Keys), self.row_start(page, key) + vector, config.target);
                ptx::prefetch::<U4>(&operand::<U4>(Role::Values), self.row_start(page, key) + vector, config.target);
            }
        }
    }
}

/// A part's walk over its keys. It looks pages up two steps ahead, and prefetches one step ahead.
#[derive(CubeType, CubeTypeMut)]
pub struct Walk {
    /// The first key of the cube's step, and the end of the token's.
    step_key: usize,
    length: usize,
    page: usize,
    next_page: usize,
    /// Whether a key was outside the page table or the pool.
    lost: bool,
}

/// The first key of the step after the one at `key`.
#[cube]
fn following(key: usize, #[comptime] config: Attend) -> usize {
    key + STEP_KEYS + select((key + STEP_KEYS) % BLOCK_KEYS == 0, comptime![(config.splits - 1) * BLOCK_KEYS], 0usize)
}

#[cube]
fn part_offset(#[comptime] config: Attend) -> usize {
    unit() / config.lanes * PART_KEYS
}

#[cube]
impl Walk {
    fn new(work: &Work, split: usize, #[comptime] config: Attend) -> Walk {
        let step_key = split * BLOCK_KEYS;
        let page = work.page(step_key + part_offset(config));
        let next_page = work.page(following(step_key, config) + part_offset(config));
        let (length, lost) = work.length();
        Walk { step_key, length, page, next_page, lost }
    }

    /// Whether the cube has another step. All its parts agree.
    fn continues(&self) -> bool {
        self.step_key < self.length
    }

    /// Takes a step. Returns the first vector of the part's rows in either pool, and how many of them to use.
    fn step(&mut self, work: &Work, #[comptime] config: Attend) -> (usize, usize) {
        let key = self.step_key + part_offset(config);
        let start = work.row_start(self.page, key);
        let missing = key < self.length && self.page >= work.pool_pages;
        let rows = select(key < self.length && !missing, min(self.length - key, PART_KEYS), 0usize);
        self.lost = self.lost || missing;
        self.step_key = following(self.step_key, config);
        self.page = self.next_page;
        self.next_page = work.page(following(self.step_key, config) + part_offset(config));
        work.prefetch(self.page, self.step_key + part_offset(config), self.length);
        (start, rows)
    }
}

/// One vector of a row of a pool. Outside the rows in use, which may hold NaN, it is zeros.
#[cube]
fn load_vector(pool: &[U4], start: usize, row: usize, rows: usize, vector: usize, #[comptime] config: Attend) -> U4 {
    let mut halves = U4::new(0u32);
    if row < rows && vector < comptime![config.vectors()] {
        halves = pool[start + row * comptime![config.vectors()] + vector];
    }
    halves
}

#[cube]
fn attend(#[comptime] config: Attend) {
    let cube = cube_index(config.target);
    let split = cube % config.splits;
    let work = Work::new(cube / config.splits, config);
    ptx::launch_next(config.target);
    if comptime![config.target.has_hopper_pipeline()] {
        if work.token >= token_count() {
            // This cube only holds its multiprocessor's slot.
            ptx::await_previous(config.target);
            terminate!();
        }
        // All but the newest rows are already in the cache, so they can be on their way during the QKV kernel.
        let length = (ptx::peek(&operand::<u32>(Role::Positions), work.token) + 1) as usize;
        #[unroll]
        for step in 0..BLOCK_STEPS {
            let key = split * BLOCK_KEYS + comptime![step * STEP_KEYS] + part_offset(config);
            work.prefetch(ptx::peek(&operand::<u32>(Role::PageTable), work.table_entry(key)) as usize, key, length);
        }
    }
    ptx::await_previous(config.target);

    let mut walk = Walk::new(&work, split, config);
    let mut parts = Shared::<[f32]>::new_aligned_slice(comptime![PARTS * config.records()], 16usize);
    if config.mma {
        matrix::attend(&work, &mut walk, &mut parts, split, config);
    } else {
        portable::attend(&work, &mut walk, &mut parts, split, config);
    }
    sync_cube();
    merge::finish_cube(&work, &parts, split, work.active_splits(walk.length), config);
}

/// Ends a cube whose split has no keys. It comes after the queries' loads, so that they do not wait for the length.
#[cube]
fn leave_if_idle(work: &Work, length: usize, split: usize) {
    if split >= work.active_splits(length) {
        terminate!();
    }
}
