//! A warp's keys and values, on their way through a pipe of its own.
//!
//! A block is copied in *pieces*, the keys' and then the values': 16 tokens of 16-bit rows, or some runs of codes. Each
//! piece that has been read is replaced by the next that is not yet on its way, so the order is known at compile time.

use cubecl::prelude::*;
use flashweld_core::{kv::Side, op::PAGE_TOKENS};

use super::super::{
    config::{Attend, Pass, TILE_KEYS},
    work::{Block, Extent, Work, block_index, pool, team},
};
use crate::kernels::{
    collective::unit,
    operands::operand,
    pipe::{Pipe, PipeShape},
    ptx,
};

impl Pass {
    pub fn pieces(&self, side: Side) -> usize {
        let part = self.part(side);
        if part.code.is_coded() { part.code.bits().div_ceil(4).min(part.runs()) } else { self.block_keys() / TILE_KEYS }
    }

    fn all_pieces(&self) -> usize {
        self.pieces(Side::Keys) + self.pieces(Side::Values)
    }

    /// The first run of a piece of codes.
    pub fn first_run(&self, side: Side, piece: usize) -> usize {
        self.part(side).runs() * piece / self.pieces(side)
    }

    /// The word of its block at which a piece starts. The first piece of codes has the scales too.
    pub fn piece_start(&self, side: Side, piece: usize) -> usize {
        let part = self.part(side);
        match (part.code.is_coded(), piece) {
            (false, _) | (_, 0) => piece * TILE_KEYS * part.dim / 2,
            (true, _) => part.run_start(self.first_run(side, piece)),
        }
    }

    fn piece_bytes(&self, side: Side, piece: usize) -> usize {
        4 * (self.piece_start(side, piece + 1) - self.piece_start(side, piece))
    }

    /// The blocks whose pages a warp holds: one more than its pipe reaches into.
    fn known_blocks(&self) -> usize {
        (self.all_pieces() - 1 + self.config.stages) / self.all_pieces() + 2
    }
}

impl Attend {
    pub fn stage_bytes(&self) -> usize {
        let largest =
            |pass: Pass, side| (0..pass.pieces(side)).map(|piece| pass.piece_bytes(side, piece)).max().unwrap_or(0);
        let passes = [self.pass(false), self.pass(self.format.is_coded())];
        passes.into_iter().flat_map(|pass| Side::BOTH.map(|side| largest(pass, side))).max().unwrap_or(0)
    }

    fn pipe(&self) -> PipeShape {
        let Self { stages, target, .. } = *self;
        PipeShape {
            stages,
            stage_bytes: self.stage_bytes(),
            copies: 1,
            reading_warps: 1,
            lanes_read: true,
            paired: false,
            target,
        }
    }
}

/// The address and the bytes of a piece. A page outside its pool reads page 0.
#[cube]
fn source(work: &Work, block: &Block, page: usize, #[comptime] number: usize, #[comptime] pass: Pass) -> (u64, u32) {
    let key_pieces = comptime![pass.pieces(Side::Keys)];
    let (side, piece) =
        comptime![if number < key_pieces { (Side::Keys, number) } else { (Side::Values, number - key_pieces) }];
    let page = select(work.misses(block, page, pass), 0usize, page);
    let words = operand::<u32>(comptime![pool(side, pass.coded)]);
    let start = work.part_start(page, side, pass);
    if comptime![pass.coded] {
        let address = ptx::global_address::<u32>(&words, start + comptime![pass.piece_start(side, piece)]);
        (address, comptime![pass.piece_bytes(side, piece) as u32].runtime())
    } else {
        let row_words = comptime![pass.config.heads.dim / 2];
        let mut address = ptx::global_address::<u32>(&words, start + block.key % PAGE_TOKENS * row_words);
        if comptime![pass.config.format.is_coded()] {
            let start = work.part_start(page, side, comptime![pass.config.pass(true)]);
            address = select(
                block.is_first,
                ptx::global_address::<u32>(&operand::<u32>(comptime![pool(side, true)]), start),
                address,
            );
        }
        (address, (4 * block.keys * row_words) as u32)
    }
}

/// Asks L2 for a warp's first blocks. All but the newest rows are already in the cache, so they can be on their way while
/// the previous kernel runs.
#[cube]
pub fn prefetch(index: usize, split: usize, #[comptime] pass: Pass) {
    let work = Work::new(index, true, pass.config);
    let extent = work.extent();
    #[unroll]
    for step in 0..comptime![if pass.coded { 1usize } else { 2 }] {
        let block = extent.block(block_index(split, team(), step.runtime(), pass), pass);
        let page = work.page(&block, pass);
        if block.keys > 0 && unit() % 32 == 0 {
            #[unroll]
            for number in 0..comptime![pass.all_pieces()] {
                let (address, bytes) = source(&work, &block, page, number, pass);
                ptx::bulk_prefetch(address, bytes);
            }
        }
    }
}

#[derive(CubeType)]
pub struct Stream {
    filling: Pipe,
    reading: Pipe,
    split: usize,
    team: usize,
    /// The step that is being read, then the pages of the blocks from there.
    state: Array<usize>,
    #[cube(comptime)]
    pass: Pass,
}

#[cube]
impl Stream {
    /// Makes the warp's pipe, in the memory of all the teams and of their barriers.
    pub fn new(teams: u32, barriers: u32, split: usize, #[comptime] pass: Pass) -> Stream {
        let shape = comptime![pass.config.pipe()];
        // Taken from one lane, so that the compiler knows that a warp agrees on it.
        let own = plane_broadcast(UNIT_POS_X / 32, 0u32);
        let start = teams + own * comptime![16 * pass.config.team_quads() as u32];
        let barriers = barriers + own * comptime![shape.barrier_bytes() as u32];
        let filling = Pipe::new(start, barriers, shape);
        if unit() % 32 == 0 {
            filling.open();
        }
        sync_plane();
        let state = Array::<usize>::new(comptime![1 + pass.known_blocks()]);
        Stream { filling, reading: Pipe::new(start, barriers, shape), split, team: own as usize, state, pass }
    }

    /// The block that is `ahead` steps after the one being read.
    pub fn block(&self, extent: &Extent, #[comptime] ahead: usize) -> Block {
        let pass = comptime![self.pass];
        extent.block(block_index(self.split, self.team, self.state[0] + ahead, pass), pass)
    }

    pub fn page(&self) -> usize {
        self.state[1]
    }

    pub fn find_pages(&mut self, work: &Work, extent: &Extent) {
        self.state[0] = 0;
        #[unroll]
        for ahead in 0..comptime![self.pass.known_blocks()] {
            self.state[comptime![1 + ahead]] = work.page(&self.block(extent, ahead), comptime![self.pass]);
        }
    }

    pub fn start(&mut self, work: &Work, extent: &Extent) {
        #[unroll]
        for number in 0..comptime![self.pass.config.stages] {
            self.request(work, extent, number);
        }
    }

    /// Asks for a piece, counted from the first of the block that is being read.
    fn request(&mut self, work: &Work, extent: &Extent, #[comptime] number: usize) {
        let pass = comptime![self.pass];
        let (ahead, within) = comptime![(number / pass.all_pieces(), number % pass.all_pieces())];
        let block = self.block(extent, ahead);
        if block.keys > 0 {
            if unit() % 32 == 0 || comptime![!pass.config.target.has_hopper_pipeline()] {
                let (address, bytes) = source(work, &block, self.state[comptime![1 + ahead]], within, pass);
                // Other cubes read the same keys for their own rows.
                self.filling.copy(0u32, address, bytes, comptime![pass.config.row_blocks() == 1]);
            }
            self.filling.finish_copies();
        }
    }

    /// Waits for the next piece, and returns its address.
    pub fn arrive(&self) -> u32 {
        self.reading.await_full();
        self.address()
    }

    pub fn address(&self) -> u32 {
        self.reading.address()
    }

    /// Says that the warp has read a piece.
    pub fn release(&mut self, work: &Work, extent: &Extent, #[comptime] side: Side, #[comptime] piece: usize) {
        let pass = comptime![self.pass];
        self.reading.next();
        sync_plane();
        self.request(work, extent, comptime![side as usize * pass.pieces(Side::Keys) + piece + pass.config.stages]);
    }

    pub fn next_block(&mut self, work: &Work, extent: &Extent) {
        let known = comptime![self.pass.known_blocks()];
        self.state[0] += 1;
        #[unroll]
        for ahead in 1..known {
            self.state[ahead] = self.state[comptime![ahead + 1]];
        }
        self.state[known] = work.page(&self.block(extent, comptime![known - 1]), comptime![self.pass]);
    }
}
