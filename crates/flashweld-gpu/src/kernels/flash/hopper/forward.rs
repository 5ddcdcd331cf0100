//! A consumer of the forward pass. With pipelining it starts the next block's first product together with this block's
//! second, and does the next softmax while that runs. The consumers take turns to start theirs, so that the tensor cores
//! always have one's products while another is in its softmax.

use cubecl::prelude::*;

use super::{
    super::{
        Flash,
        dropout::drop_some,
        integer::{fetch_scales, restore, row_terms},
        output::store_tile,
        scores::{Row, adjust, fetch_mask, lane_rows},
        sizes::Tensor,
        softmax::{Softmax, as_operands},
        terms::Columns,
        tile::Tile,
    },
    Consumer, ConsumerExpand, clear_sums, start_mixing, step_bytes,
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
    pub fn run_forward(&mut self, tile: &Tile, #[comptime] config: Flash, #[comptime] in_registers: bool) {
        let mut queries = filled::<U4>(U4::new(0u32), comptime![if in_registers { config.qk_steps() } else { 1 }]);
        if in_registers {
            self.load_queries(&mut queries, config);
            self.queries.release();
        }
        let mut probabilities = Array::<U4>::new(comptime![config.block / 16]);
        let mut softmax = Softmax::new(config);
        let (first, last) = (tile.first_block * config.block, (tile.first_block + tile.blocks - 1) * config.block);
        if config.pipelined {
            self.keys.await_full();
            self.start_scores(&queries, config, in_registers);
        }
        let rows = lane_rows(tile, config);
        let terms = row_terms(tile, &rows, config);
        clear_sums(comptime![config.output_registers()]);

        if config.pipelined {
            let fetched = fetch_mask(&rows, first, config);
            as_operands(
                &self.take_scores(
                    0usize,
                    tile,
                    &rows,
                    &terms,
                    &fetched,
                    &mut softmax,
                    first,
                    last,
                    config,
                    in_registers,
                ),
                &mut probabilities,
                config,
            );
            self.values.await_full();
            for key in range_stepped(first + config.block, last + 1, config.block) {
                let fetched = fetch_mask(&rows, key, config);
                self.keys.await_full();
                self.await_turn(config);
                self.start_scores(&queries, config, in_registers);
                self.start_outputs(&probabilities, config);
                self.pass_turn(config);
                let next = self.take_scores(
                    1usize,
                    tile,
                    &rows,
                    &terms,
                    &fetched,
                    &mut softmax,
                    key,
                    last,
                    config,
                    in_registers,
                );
                // This wait's branch also keeps ptxas from moving the softmax behind the next line.
                self.values.await_following();
                warpgroup::wait(0usize);
                self.values.release();
                as_operands(&next, &mut probabilities, config);
                rescale(&softmax, config);
            }
            self.mix_values(&probabilities, tile, last, config);
        } else {
            for key in range_stepped(first, last + 1, config.block) {
                let fetched = fetch_mask(&rows, key, config);
                self.keys.await_full();
                self.start_scores(&queries, config, in_registers);
                as_operands(
                    &self.take_scores(
                        0usize,
                        tile,
                        &rows,
                        &terms,
                        &fetched,
                        &mut softmax,
                        key,
                        last,
                        config,
                        in_registers,
                    ),
                    &mut probabilities,
                    config,
                );
                rescale(&softmax, config);
                self.mix_values(&probabilities, tile, key, config);
            }
        }
        store_tile(tile, &rows, &softmax, &warpgroup::get_all(comptime![config.output_registers()]), config);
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

    /// Waits for the first product, after which `pending` groups have started. Frees what it read, and returns its probabilities.
    #[allow(clippy::too_many_arguments)]
    fn take_scores(
        &mut self,
        #[comptime] pending: usize,
        tile: &Tile,
        rows: &Sequence<Row>,
        terms: &Array<f32>,
        fetched: &Array<U4>,
        softmax: &mut Softmax,
        key: usize,
        last_key: usize,
        #[comptime] config: Flash,
        #[comptime] in_registers: bool,
    ) -> Array<f32> {
        let columns = Columns { tile: *tile, first_key: key, address: self.terms_address(&self.keys, config) };
        let scales = fetch_scales(&columns, config);
        if comptime![config.variant.integer.is_some()] {
            // This has passed, but its branch keeps ptxas from moving those loads behind the next line.
            self.keys.await_full();
        }
        warpgroup::wait(pending);
        let mut scores = warpgroup::get_all(comptime![config.score_registers()]);
        let factors = restore(&mut scores, rows, terms, &scales, &columns, config);
        self.keys.release();
        if comptime![!in_registers] {
            if key == last_key {
                self.queries.release();
            }
        }
        adjust(&mut scores, rows, fetched, key, config);
        softmax.step(&mut scores, &factors, config);
        drop_some(&mut scores, rows, key, config);
        scores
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
    if plane_any(softmax.has_risen(config)) {
        #[unroll]
        for index in 0..outputs.len {
            warpgroup::set(outputs, index, warpgroup::get(outputs, index) * softmax.carry(index, config));
        }
    }
}
