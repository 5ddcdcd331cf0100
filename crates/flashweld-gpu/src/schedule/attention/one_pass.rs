//! The backward pass in one kernel, which has five matrix products in place of seven.

use flashweld_core::attention::{Algorithm, AttentionBackward, Dtype, Switch, Window};

use super::{
    super::{Launch, Schedule, clear},
    Packing, Problem, seen_keys,
    tiles::shape,
};
use crate::{
    Target,
    kernels::flash::{
        Flash, Level, Pass, Storage,
        pieces::{ARRIVALS, PIECE_BYTES, PIECE_SIDE, RoundPieces, SUMS, block_queries},
        sizes::Size,
    },
};

/// The scores of a query from which the products that are saved outweigh writing and reading its sums.
const LEAST_SCORES: usize = 1024;
/// A tile follows the one before it by a few microseconds, so a wave takes only this many of one head.
const WAVE_TILES: usize = 24;

pub(super) struct OnePass<'a> {
    over_queries: &'a Problem,
    over_keys: Problem,
    config: Flash,
    unordered: bool,
}

impl<'a> OnePass<'a> {
    /// There is a kernel for plain calls on Hopper whose blocks are two pieces.
    pub fn of(
        backward: &AttentionBackward,
        over_queries: &'a Problem,
        over_keys: Problem,
        target: Target,
    ) -> Option<Self> {
        let (forward, variant) = (&backward.forward, over_queries.variant);
        let allowed = ![backward.one_pass, forward.subtiling, forward.pipelining].contains(&Switch::Off);
        let whole = !variant.packed_queries && variant.storage == Storage::Each;
        let plain = !(variant.soft_cap || variant.alibi || variant.dropout || variant.mask.is_some());
        let fits = variant.qk_dim == variant.v_dim && [PIECE_SIDE, 2 * PIECE_SIDE].contains(&variant.qk_dim);
        (allowed && whole && plain && fits && target.has_wgmma() && over_queries.obstacle.is_none()).then(|| {
            let config = shape(over_keys.variant, Pass::All, Algorithm::Flash, true, true, true, target);
            assert_eq!((config.warps, config.block), (8, block_queries(variant.qk_dim)));
            Self { over_queries, over_keys, config, unordered: backward.unordered }
        })
    }

    /// Whether it is faster than two passes.
    pub fn pays(&self) -> bool {
        let forward = &self.over_queries.attention;
        let scores = seen_keys(forward, 0) / if forward.window == Window::FULL { 1 } else { 2 };
        let whole_blocks = forward.extents()[0].tokens >= 4 * self.config.block;
        whole_blocks
            && scores >= LEAST_SCORES
            && Packing::of(&self.over_keys.attention, &self.config).count() >= self.config.target.processors
    }

    pub fn add(mut self, schedule: &mut Schedule) -> String {
        let (forward, target) = (&self.over_queries.attention, self.config.target);
        let pieces = 2 * forward.batch * forward.heads * forward.extents()[0].tokens.div_ceil(self.config.block);
        let places =
            [(ARRIVALS, schedule.reserve(pieces * size_of::<u32>())), (SUMS, schedule.reserve(pieces * PIECE_BYTES))];
        schedule.launches.push(clear(ARRIVALS, Dtype::F32, pieces, target).redirect(&places));

        let tiling = Packing::of(&self.over_keys.attention, &self.config);
        self.over_keys.attention.subtiling = Switch::On;
        self.over_keys.redirected.extend(places);
        self.over_keys.least_section = if self.unordered { 1 } else { target.processors.div_ceil(WAVE_TILES) };
        self.over_keys.sizes.push((Size::OrderedTurns, if self.unordered { 1 } else { tiling.tiles }));
        let description = self.over_keys.add(schedule, Pass::All, target);

        let variant = self.over_queries.variant;
        let rounding =
            Flash { variant, pass: Pass::Queries, level: Level::Mma, warps: 4, slice: PIECE_SIDE, ..self.config };
        let tiling = Packing::with_rows(forward, PIECE_SIDE, 1);
        let launch = Launch::new(RoundPieces(rounding), tiling.count() * rounding.slices(), forward.total_queries());
        schedule
            .launches
            .push(self.over_queries.describe(launch, &tiling).with(Size::Splits.setting(), 1).redirect(&places));
        format!("One pass, in {} order: {description}", if self.unordered { "any" } else { "a fixed" })
    }
}
