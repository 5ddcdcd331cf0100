//! A consumer of the backward pass. It does not overlap its own blocks, which would take more registers than it has: while
//! one consumer is between its products, the tensor cores have the other's.

use cubecl::prelude::*;

use super::{
    super::{
        Flash,
        dropout::drop_some,
        gradient::{Rows, store_gradient},
        pieces::{first_piece, turn_of},
        scores::{fetch_mask, lane_rows},
        sizes::{Size, Tensor, size},
        softmax::as_operands,
        terms::Columns,
        tile::{Tile, folded_heads},
    },
    Consumer, ConsumerExpand, clear_sums,
    exchange::{Exchange, NO_PIECE},
};
use crate::kernels::{
    U4,
    ptx::warpgroup::{self, BOX_COLUMNS, ROW_BYTES},
};

#[cube]
impl Consumer {
    pub fn run_backward(&mut self, tile: &Tile, exchange: &mut Exchange, #[comptime] config: Flash) {
        clear_sums(comptime![config.output_registers()]);
        if comptime![config.pass.has_second_output()] {
            clear_sums(comptime![config.second_registers()]);
        }
        if comptime![config.is_one_pass()] {
            self.run_blocks_in_one_pass(tile, exchange, config);
        } else {
            self.run_blocks(tile, config);
        }
        let rows = lane_rows(tile, config);
        store_gradient(tile, &rows, &warpgroup::get_all(comptime![config.output_registers()]), Tensor::Output, config);
        if comptime![config.pass.has_second_output()] {
            store_gradient(
                tile,
                &rows,
                &warpgroup::get_all(comptime![config.second_registers()]),
                Tensor::SecondOutput,
                config,
            );
        }
    }

    fn run_blocks(&mut self, tile: &Tile, #[comptime] config: Flash) {
        let (first, end) = (tile.first_block * config.block, (tile.first_block + tile.blocks) * config.block);
        let heads = folded_heads(config);
        for head in 0..heads {
            let seen = tile.for_head(head, config);
            let rows = Rows::new(&seen, lane_rows(&seen, config), config);
            for key in range_stepped(first, end, config.block) {
                let last = head == heads - 1 && key + config.block == end;
                let (gradients, probabilities) = self.differentiate(&seen, &rows, key, last, config);
                warpgroup::fence();
                self.start_sums(tile, &gradients, &probabilities, config);
                self.finish_sums(config);
            }
        }
    }

    /// Heads come within a block, so that a short tile does not wait for a long one head after head. Nothing of a row
    /// depends on the head in the variants that take one pass.
    fn run_blocks_in_one_pass(&mut self, tile: &Tile, exchange: &mut Exchange, #[comptime] config: Flash) {
        let (rows, heads) = (Rows::new(tile, lane_rows(tile, config), config), folded_heads(config));
        let first_lane = tile.batch * size(Size::TermHeads) + tile.first_head * heads;
        let mut piece = NO_PIECE.runtime();
        let mut turn = 0u32;
        // One flat loop: in two, the compiler would compute a block's whole mask outside the inner one, and spill it.
        let mut index = 0usize;
        let mut head = 0usize;
        while index < tile.blocks {
            let key = tile.block_from_end(index, config);
            let (gradients, probabilities) = self.differentiate(tile, &rows, key, false, config);
            if tile.keys > 0 {
                exchange.offer(&gradients);
            }
            exchange.start_product(piece, self.queries.address());
            self.start_sums(tile, &gradients, &probabilities, config);
            warpgroup::wait(1usize);
            exchange.finish_product(piece, turn);
            self.finish_sums(config);
            let own = first_piece(first_lane + head, size(Size::Keys), key, config) + self.group;
            piece = select(tile.keys > 0, own, NO_PIECE);
            turn = turn_of(tile, key, config);
            head = select(head + 1 == heads, 0usize, head + 1);
            index += usize::cast_from(head == 0);
        }
        exchange.start_product(piece, self.queries.address());
        warpgroup::wait(0usize);
        self.queries.release();
        exchange.finish_product(piece, turn);
    }

    /// A block's `dS` and probabilities, as the operands of the products that sum them.
    fn differentiate(
        &mut self,
        tile: &Tile,
        rows: &Rows,
        key: usize,
        last: bool,
        #[comptime] config: Flash,
    ) -> (Array<U4>, Array<U4>) {
        let (partnered, mixes) = comptime![(config.pass.has_partner(), config.pass.mixes_values())];
        let fetched = fetch_mask(&rows.rows, key, config);
        self.keys.await_full();
        self.values.await_full();
        self.clear_tail(tile, key, true, config);
        self.await_turn(config);
        self.start_dots(Tensor::Queries, config);
        if partnered {
            self.start_dots(Tensor::Partner, config);
        }
        self.pass_turn(config);
        warpgroup::wait(comptime![(partnered && config.pipelined) as usize]);
        let columns = Columns { tile: *tile, first_key: key, address: self.terms_address(&self.values, config) };
        let mut probabilities =
            rows.probabilities(warpgroup::get_all(comptime![config.score_registers()]), &fetched, &columns);
        let mut gradients = Array::<U4>::new(comptime![config.block / 16]);
        if partnered {
            // This has long passed, but its branch keeps ptxas from moving the exponentials behind the next line.
            self.values.await_full();
            warpgroup::wait(0usize);
        } else {
            self.keys.release();
        }
        if last {
            self.queries.release();
        }
        if partnered {
            let mut products = warpgroup::get_all(comptime![config.partner_registers()]);
            rows.differentiate(&mut products, &probabilities, &columns);
            as_operands(&products, &mut gradients, config);
        }
        let mut operands = Array::<U4>::new(comptime![config.block / 16]);
        if mixes {
            drop_some(&mut probabilities.values, &rows.rows, key, config);
            as_operands(&probabilities.values, &mut operands, config);
        } else {
            self.values.release();
        }
        (gradients, operands)
    }

    fn start_sums(&self, tile: &Tile, gradients: &Array<U4>, probabilities: &Array<U4>, #[comptime] config: Flash) {
        let (partnered, mixes) = comptime![(config.pass.has_partner(), config.pass.mixes_values())];
        if partnered {
            let slice = (tile.first_dim / BOX_COLUMNS * comptime![config.block * ROW_BYTES]) as u32;
            super::start_mixing(comptime![config.output_registers()], gradients, self.keys.address() + slice, config);
        }
        if mixes {
            let sums = comptime![if partnered { config.second_registers() } else { config.output_registers() }];
            super::start_mixing(sums, probabilities, self.values.address(), config);
        }
        warpgroup::commit();
    }

    fn finish_sums(&mut self, #[comptime] config: Flash) {
        warpgroup::wait(0usize);
        if comptime![config.pass.has_partner()] {
            self.keys.release();
        }
        if comptime![config.pass.mixes_values()] {
            self.values.release();
        }
    }
}
