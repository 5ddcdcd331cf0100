//! A consumer of the forward pass. With pipelining it starts the next block's first product together with this block's
//! second, and does the next softmax while the other consumers' products run.

use cubecl::prelude::*;

use super::{
    super::{
        Flash,
        integer::{fetch_scales, restore, row_terms},
        output::store_tile,
        scores::{adjust, fetch_mask, lane_rows},
        sizes::Tensor,
        softmax::Softmax,
        terms::Columns,
        tile::Tile,
    },
    Consumer, ConsumerExpand, WARPGROUP_ROWS, clear_sums,
    progress::{Block, Progress},
    start_mixing, step_bytes,
};
use crate::kernels::{
    U4,
    collective::filled,
    ptx::{
        self,
        warpgroup::{self, ROW_BYTES},
    },
};

#[cube]
impl Consumer {
    pub fn run_forward(
        &mut self,
        tile: &Tile,
        #[comptime] config: Flash,
        #[comptime] stages: usize,
        #[comptime] in_registers: bool,
    ) {
        let mut queries = filled::<U4>(U4::new(0u32), comptime![if in_registers { config.qk_steps() } else { 1 }]);
        if in_registers {
            self.load_queries(&mut queries, config);
            self.queries.release();
        }
        let blocks = self.own_blocks(tile, config);
        let (first, last) = (tile.first_block * config.block, (tile.first_block + blocks - 1) * config.block);
        self.keys.await_full();
        self.start_scores(&queries, config, in_registers);
        let rows = lane_rows(tile, config);
        let (terms, fetched) = (row_terms(tile, &rows, config), fetch_mask(&rows, first, config));
        let mut progress = Progress { tile: *tile, rows, terms, softmax: Softmax::new(config), last_key: last, config };
        clear_sums(comptime![config.output_registers()]);

        let mut probabilities = Array::<U4>::new(comptime![config.block / 16]);
        let mut block = self.take_scores(&progress, &fetched, first, in_registers);
        progress.add_at_maximum(&mut block, &mut probabilities);
        // With stages to spare the next ones have arrived, and asking for them costs nothing while the products run.
        let asks_ahead = comptime![config.pipelined && stages > 2];
        if asks_ahead {
            if first < last {
                self.keys.await_full();
            }
            self.values.await_full();
        }
        for key in range_stepped(first + config.block, last + 1, config.block) {
            let fetched = fetch_mask(&progress.rows, key, config);
            if !config.pipelined {
                self.mix_values(&probabilities, tile, key - config.block, config);
                self.keys.await_full();
            } else if !asks_ahead {
                self.keys.await_full();
                self.values.await_full();
            }
            self.start_scores(&queries, config, in_registers);
            if config.pipelined {
                self.start_outputs(&probabilities, config);
            }
            if asks_ahead {
                if key < last {
                    self.keys.await_following();
                }
                self.values.await_following();
            }
            let mut block = self.take_scores(&progress, &fetched, key, in_registers);
            if config.pipelined {
                self.values.release();
            }
            if progress.add(&mut block, &mut probabilities) {
                rescale(&progress.softmax, config);
            }
        }
        self.mix_values(&probabilities, tile, last, config);
        let outputs = warpgroup::get_all(comptime![config.output_registers()]);
        store_tile(tile, &progress.rows, &progress.softmax, &outputs, config);
        for _ in blocks..tile.blocks {
            self.keys.await_full();
            self.keys.release();
            self.values.await_full();
            self.values.release();
        }
    }

    /// The tile's blocks up to the last that this consumer's rows see, and at least one.
    fn own_blocks(&self, tile: &Tile, #[comptime] config: Flash) -> usize {
        let first_row = self.group as usize * WARPGROUP_ROWS;
        let end = tile.end_key(first_row + comptime![WARPGROUP_ROWS - 1]);
        let (_, _, is_live) = tile.locate(first_row);
        let end_block = select(is_live, (end + comptime![config.block - 1]) / config.block, 0usize);
        let blocks = clamp(end_block, tile.first_block + 1, tile.first_block + tile.blocks) - tile.first_block;
        // Taken from one lane, so that the loop's state stays in uniform registers.
        plane_broadcast(blocks as u32, 0u32) as usize
    }

    fn load_queries(&self, queries: &mut Array<U4>, #[comptime] config: Flash) {
        let row = UNIT_POS_X / 32 * 16 + UNIT_POS_X % 16;
        #[unroll]
        for step in 0..comptime![config.qk_steps()] {
            let vector = (comptime![step as u32 % 4 * 2] + UNIT_POS_X / 16 % 2) ^ (row % 8);
            let start = self.queries.address() + comptime![(step / 4 * config.tile_rows() * ROW_BYTES) as u32];
            queries[step] = ptx::load_matrices(start + row * ROW_BYTES as u32 + 16 * vector, false);
        }
    }

    /// Starts `Q × Kᵀ`.
    fn start_scores(&self, queries: &Array<U4>, #[comptime] config: Flash, #[comptime] in_registers: bool) {
        if in_registers {
            let right = warpgroup::swizzled_tile(self.keys.address(), 16usize);
            warpgroup::fence();
            #[unroll]
            for step in 0..comptime![config.qk_steps()] {
                let b = warpgroup::advance(right, comptime![step_bytes(step, config.block)]);
                let (sums, product) = comptime![(config.score_registers(), config.products())];
                warpgroup::multiply(sums, queries[step], b, comptime![step > 0], false, product);
            }
            warpgroup::commit();
        } else {
            self.start_dots(Tensor::Queries, config);
        }
    }

    /// Waits for the products, and frees what the first one read.
    fn take_scores(
        &mut self,
        progress: &Progress,
        fetched: &Array<U4>,
        key: usize,
        #[comptime] in_registers: bool,
    ) -> Block {
        let config = comptime![progress.config];
        let columns = Columns { tile: progress.tile, first_key: key, address: self.terms_address(&self.keys, config) };
        let scales = fetch_scales(&columns, config);
        if comptime![config.variant.integer.is_some()] {
            // This has passed, but its branch keeps ptxas from moving those loads behind the next line.
            self.keys.await_full();
        }
        warpgroup::wait(0usize);
        let mut scores = warpgroup::get_all(comptime![config.score_registers()]);
        let factors = restore(&mut scores, &progress.rows, &progress.terms, &scales, &columns, config);
        self.keys.release();
        if comptime![!in_registers] {
            if key == progress.last_key {
                self.queries.release();
            }
        }
        adjust(&mut scores, &progress.rows, fetched, key, config);
        Block { key, scores, factors }
    }

    /// Starts `O += P × V`.
    fn start_outputs(&self, probabilities: &Array<U4>, #[comptime] config: Flash) {
        warpgroup::fence();
        start_mixing(comptime![config.output_registers()], probabilities, self.values.address(), config);
        warpgroup::commit();
    }

    /// The whole second product, of a block that may reach past its sequence.
    fn mix_values(&mut self, probabilities: &Array<U4>, tile: &Tile, key: usize, #[comptime] config: Flash) {
        self.values.await_full();
        self.clear_tail(tile, key, false, config);
        self.start_outputs(probabilities, config);
        warpgroup::wait(0usize);
        self.values.release();
    }
}

#[cube]
fn rescale(softmax: &Softmax, #[comptime] config: Flash) {
    let outputs = comptime![config.output_registers()];
    #[unroll]
    for index in 0..outputs.len {
        warpgroup::set(outputs, index, warpgroup::get(outputs, index) * softmax.carry(index, config));
    }
}
