//! The queries' gradient in [one pass](super::super::Pass::All).
//!
//! The two consumers leave a block's `dSᵀ` in shared memory. A block later, when both surely have, each multiplies it by the
//! tile's keys to get one of the block's two [pieces](super::super::pieces). A *writer* lane adds that to global memory,
//! once the earlier tiles have added theirs.

use cubecl::prelude::*;

use super::super::{
    Flash,
    pieces::{ARRIVALS, PIECE_BYTES, PIECE_VECTORS, SUMS},
    sizes::{Size, size},
};
use crate::kernels::{
    F4, U2, U4,
    collective::{unit, vector2, vector4},
    operands::operand,
    pipe::{BARRIER_PAIR_BYTES, Pipe, PipeShape},
    ptx::{
        self,
        warpgroup::{self, BOX_COLUMNS, Product, ROW_BYTES, Registers, WARPGROUP},
    },
};

/// The number of no piece.
pub const NO_PIECE: u32 = u32::MAX;
/// The barriers of the gradients' two stages and of each piece's one, then the number and the turn of each piece.
pub const CONTROL_BYTES: usize = 6 * BARRIER_PAIR_BYTES;
pub const PIECE_SUMS: Registers = Registers::new("pieces", 4 * PIECE_VECTORS);

impl Flash {
    fn box_bytes(&self) -> usize {
        self.tile_rows() * ROW_BYTES
    }

    fn gradient_pipe(&self) -> PipeShape {
        PipeShape {
            stages: 2,
            stage_bytes: self.block / BOX_COLUMNS * self.box_bytes(),
            copies: 32 * self.warps,
            reading_warps: self.warps,
            lanes_read: false,
            paired: false,
            target: self.target,
        }
    }

    pub(super) fn exchange_bytes(&self) -> usize {
        if self.is_one_pass() { self.gradient_pipe().bytes() + self.consumers() * PIECE_BYTES } else { 0 }
    }
}

/// What one consumer, or its writer, has of the exchange.
#[derive(CubeType)]
pub struct Exchange {
    group: u32,
    offered: Pipe,
    taken: Pipe,
    piece: Pipe,
    label: u32,
    #[cube(comptime)]
    config: Flash,
}

#[cube]
impl Exchange {
    pub fn new(start: u32, control: u32, group: u32, #[comptime] config: Flash) -> Exchange {
        let shape = comptime![config.gradient_pipe()];
        let piece_shape =
            comptime![PipeShape { stages: 1, stage_bytes: PIECE_BYTES, copies: WARPGROUP, reading_warps: 1, ..shape }];
        let own = control + comptime![shape.barrier_bytes() as u32] + group * comptime![2 * BARRIER_PAIR_BYTES as u32];
        Exchange {
            group,
            offered: Pipe::new(start, control, shape),
            taken: Pipe::new(start, control, shape),
            piece: Pipe::new(start + comptime![shape.bytes() as u32] + group * PIECE_BYTES as u32, own, piece_shape),
            label: own + BARRIER_PAIR_BYTES as u32,
            config,
        }
    }

    pub fn open(&self) {
        if self.group == 0 {
            self.offered.open();
        }
        self.piece.open();
    }

    /// Leaves this consumer's rows of `dSᵀ`.
    pub fn offer(&mut self, gradients: &Array<U4>) {
        let row = (unit() / 32 * 16 + unit() % 16) as u32;
        self.offered.await_empty();
        #[unroll]
        for step in 0..comptime![self.config.block / 16] {
            let vector = (comptime![(2 * step % 8) as u32] + unit() as u32 % 32 / 16) ^ (row % 8);
            let start = self.offered.address() + comptime![(step / 4 * self.config.box_bytes()) as u32];
            ptx::store_matrices(start + row * ROW_BYTES as u32 + 16 * vector, gradients[step]);
        }
        ptx::publish_shared();
        ptx::barrier_arrive(self.offered.full());
        self.offered.next();
    }

    /// Starts the product for `piece`, as a group of its own. With [`NO_PIECE`] it multiplies what happens to be there,
    /// since a branch around it would serialize the products after it.
    pub fn start_product(&self, piece: u32, keys: u32) {
        let (config, box_bytes) = comptime![(self.config, self.config.box_bytes())];
        if piece != NO_PIECE {
            self.taken.await_full();
        }
        let (own, by_queries) = (self.group * box_bytes as u32, comptime![config.block > BOX_COLUMNS]);
        let left = warpgroup::swizzled_tile(self.taken.address() + select(by_queries, own, 0u32), box_bytes);
        let right = warpgroup::swizzled_tile(keys + select(by_queries, 0u32, own), box_bytes);
        warpgroup::fence();
        #[unroll]
        for step in 0..comptime![config.tile_rows() / 16] {
            let bytes = comptime![16 * step * ROW_BYTES];
            let (a, b) = (warpgroup::advance(left, bytes), warpgroup::advance(right, bytes));
            let product = comptime![Product::Floats(config.variant.dtype)];
            warpgroup::multiply_tiles(PIECE_SUMS, a, b, comptime![step > 0], true, product);
        }
        warpgroup::commit();
    }

    /// Hands the finished product to the writer. `turn` tiles add to the piece before this one.
    pub fn finish_product(&mut self, piece: u32, turn: u32) {
        if piece != NO_PIECE {
            self.taken.release();
            self.piece.await_empty();
            let sums = warpgroup::get_all(PIECE_SUMS);
            #[unroll]
            for vector in 0..PIECE_VECTORS {
                let at = comptime![4 * vector];
                let four = vector4::<f32>(sums[at], sums[at + 1], sums[at + 2], sums[at + 3]);
                let offset = 16 * (comptime![vector * WARPGROUP] + unit() % WARPGROUP) as u32;
                ptx::store_shared::<F4>(self.piece.address() + offset, four, "v4.f32");
            }
            self.send(piece, turn);
        }
    }

    pub fn end_writer(&mut self) {
        self.piece.await_empty();
        self.send(NO_PIECE, 0u32);
    }

    fn send(&mut self, piece: u32, turn: u32) {
        if unit() % WARPGROUP == 0 {
            ptx::store_shared::<U2>(self.label, vector2::<u32>(piece, turn), "v2.u32");
        }
        ptx::publish_shared();
        ptx::barrier_arrive(self.piece.full());
        self.piece.next();
    }

    /// All that a writer does. The first tile of a piece overwrites it, so nothing has to clear the sums. If the wait for a
    /// turn never ended, that of the consumer would fault.
    pub fn write(&mut self) {
        let ordered = size(Size::OrderedTurns) as u32;
        loop {
            self.piece.await_full();
            let label = ptx::load_shared_2(self.label);
            let (piece, turn) = (label.extract(0usize), label.extract(1usize));
            if piece == NO_PIECE {
                break;
            }
            let arrivals = ptx::global_address::<u32>(&operand::<u32>(ARRIVALS), piece as usize);
            let sums = ptx::global_address::<F4>(&operand::<F4>(SUMS), 0usize);
            while ptx::load_acquiring(arrivals) < min(turn, ordered) {}
            ptx::bulk_store(
                sums + u64::cast_from(piece) * PIECE_BYTES as u64,
                self.piece.address(),
                PIECE_BYTES,
                turn > 0,
            );
            self.piece.release_alone();
            if turn < ordered {
                ptx::count_stores(arrivals);
            }
        }
    }
}
