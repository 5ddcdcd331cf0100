//! The shape of a decode attention kernel, and the sizes that follow from it.

use flashweld_core::{
    kv::{KvFormat, Side},
    op::{Heads, PAGE_TOKENS},
};

use crate::{
    Target,
    kernels::turbo::{page::Part, rotation::Spread},
};

/// The units of a team.
pub const TEAM: usize = 32;
/// The keys of a matrix instruction, and of a block of exact keys.
pub const TILE_KEYS: usize = 16;
/// The rows of queries in a matrix instruction.
pub const TILE_ROWS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Attend {
    pub heads: Heads,
    /// The queries of a sequence.
    pub queries: usize,
    pub format: KvFormat,
    pub window: bool,
    pub soft_cap: bool,
    pub sinks: bool,
    pub unfused: bool,
    /// The rows of a cube. A row is one query head of one query.
    pub rows: usize,
    pub splits: usize,
    /// Whether the last cube to finish merges the splits. Otherwise a second launch does.
    pub merges: bool,
    /// The teams of a cube, which each take keys of their own.
    pub teams: usize,
    /// The lanes that a row is spread over. If they are fewer than a team, its other planes repeat their work.
    pub lanes: usize,
    /// The stages of each team's pipe in the `mma.sync` loop. The portable loop has none.
    pub stages: usize,
    pub target: Target,
}

/// The keys that a cube takes: the exact ones or the coded ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pass {
    pub coded: bool,
    pub config: Attend,
}

impl Attend {
    pub fn pass(self, coded: bool) -> Pass {
        Pass { coded, config: self }
    }

    /// The rows that share a KV head of a sequence.
    pub fn all_rows(&self) -> usize {
        self.queries * self.heads.group()
    }

    /// The cubes that those are spread over.
    pub fn row_blocks(&self) -> usize {
        self.all_rows().div_ceil(self.rows)
    }

    /// The cubes of a sequence, for each split.
    pub fn sequence_cubes(&self) -> usize {
        self.heads.kv * self.row_blocks()
    }

    /// How a team holds a row.
    pub fn spread(&self) -> Spread {
        Spread { dim: self.heads.dim, lanes: self.lanes }
    }

    /// The quads of one row's partial result: the unnormalized output, then the maximum and the sum.
    pub fn record(&self) -> usize {
        self.heads.dim / 4 + 1
    }

    /// The quads of a team's, or a split's, partial results.
    pub fn records(&self) -> usize {
        self.rows * self.record()
    }

    /// The quads of a team's shared memory. Its records take the place of its pipe.
    pub fn team_quads(&self) -> usize {
        self.records().max(self.stages * self.stage_bytes() / 16)
    }

    pub fn unit_count(&self) -> usize {
        self.teams * TEAM
    }

    pub fn shared_bytes(&self) -> usize {
        16 * (self.teams * (self.team_quads() + self.stages) + self.query_quads())
            + 256
            + if self.stages == 0 { 2 * self.portable_bytes() } else { 0 }
    }
}

impl Pass {
    pub fn part(&self, side: Side) -> Part {
        let part = Part { code: self.config.format.code(side), side, dim: self.config.heads.dim };
        if self.coded { part } else { part.exact() }
    }

    /// The keys of a *block*, which a team takes at a step.
    pub fn block_keys(&self) -> usize {
        if self.coded { PAGE_TOKENS } else { TILE_KEYS }
    }

    /// The splits that share its blocks. In a coded cache split 0 has all the exact ones.
    pub fn splits(&self) -> usize {
        match (self.coded, self.config.format.is_coded()) {
            (true, _) => self.config.splits - 1,
            (false, true) => 1,
            (false, false) => self.config.splits,
        }
    }

    /// The consecutive blocks that go to one split. Two steps of exact keys cost less than a merge of splits, while
    /// pages take long enough to be spread thinly.
    pub fn dealt(&self) -> usize {
        if self.coded { self.config.teams / 2 } else { 2 * self.config.teams }
    }

    /// Whether this pass's cubes change the basis of a side. They end in the same one as the other pass's.
    pub fn rotates(&self, side: Side) -> bool {
        self.config.format.code(side).is_coded() && self.coded != self.config.unfused
    }
}
