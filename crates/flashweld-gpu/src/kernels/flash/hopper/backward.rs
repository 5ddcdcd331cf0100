//! A consumer of the backward pass. It does not overlap its own blocks, which would take more registers than it has: while
//! one consumer is between its products, the tensor cores have the other's.

use cubecl::prelude::*;

use super::{
    super::{
        Flash, Pass,
        dropout::drop_some,
        gradient::{Rows, store_gradient},
        scores::{fetch_mask, lane_rows},
        sizes::Tensor,
        softmax::as_operands,
        terms::Columns,
        tile::{Tile, folded_heads},
    },
    Consumer, ConsumerExpand, clear_sums,
};
use crate::kernels::{
    U4,
    ptx::warpgroup::{self, BOX_COLUMNS, ROW_BYTES},
};

#[cube]
impl Consumer {
    pub fn run_backward(&mut self, tile: &Tile, #[comptime] config: Flash) {
        clear_sums(comptime![config.output_registers()]);
        if comptime![config.pass == Pass::KeysAndValues] {
            clear_sums(comptime![config.second_registers()]);
        }
        let (first, end) = (tile.first_block * config.block, (tile.first_block + tile.blocks) * config.block);
        let heads = folded_heads(config);
        for head in 0..heads {
            let seen = tile.for_head(head, config);
            let rows = Rows::new(&seen, lane_rows(&seen, config), config);
            for key in range_stepped(first, end, config.block) {
                self.run_block(&seen, &rows, key, head == heads - 1 && key + config.block == end, config);
            }
        }
        let rows = lane_rows(tile, config);
        store_gradient(tile, &rows, &warpgroup::get_all(comptime![config.output_registers()]), Tensor::Output, config);
        if comptime![config.pass == Pass::KeysAndValues] {
            store_gradient(
                tile,
                &rows,
                &warpgroup::get_all(comptime![config.second_registers()]),
                Tensor::SecondOutput,
                config,
            );
        }
    }

    fn run_block(&mut self, tile: &Tile, rows: &Rows, key: usize, last: bool, #[comptime] config: Flash) {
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

        warpgroup::fence();
        if partnered {
            let slice = (tile.first_dim / BOX_COLUMNS * comptime![config.block * ROW_BYTES]) as u32;
            super::start_mixing(comptime![config.output_registers()], &gradients, self.keys.address() + slice, config);
        }
        if mixes {
            let sums = comptime![if partnered { config.second_registers() } else { config.output_registers() }];
            super::start_mixing(sums, &operands, self.values.address(), config);
        }
        warpgroup::commit();
        warpgroup::wait(0usize);
        if partnered {
            self.keys.release();
        }
        if mixes {
            self.values.release();
        }
    }
}
