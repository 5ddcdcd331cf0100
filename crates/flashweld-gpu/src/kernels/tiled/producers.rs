//! The two warps that fill the pipes: one with weights, and one with staged activations.

use cubecl::prelude::*;
use flashweld_core::{layout::TILE_ROWS, operand::Role};

use super::{
    config::Tiled,
    work::{Place, Segment, token_tiles},
};
use crate::kernels::{
    U4,
    collective::unit,
    operands::operand,
    pipe::Pipe,
    ptx,
    weights::{chunk_start, run_bytes},
};

#[cube]
pub fn copy_weights(pipe: &mut Pipe, #[comptime] config: Tiled) {
    let bulk = comptime![config.target.has_hopper_pipeline()];
    let mut segment = Segment::first_of_cube(config);
    let mut copied = 0usize;
    while segment.exists(config) {
        let place = segment.place(config);
        for slice in segment.first..segment.end {
            if bulk {
                if copied < config.weight_stages {
                    pipe.await_shallow_queue();
                }
            }
            // The waits for room are bounded, so they must not include the previous kernel, however long that takes.
            if copied == config.weight_stages {
                ptx::await_previous(config.target);
            }
            copied += 1;
            pipe.await_empty();
            let first_strip = if bulk { unit() % 32 } else { 0usize.runtime() };
            for strip in
                range_stepped(first_strip, comptime![config.strips()], comptime![if bulk { 32usize } else { 1 }])
            {
                let (from, bytes) = strip_source(&place, strip, slice, config);
                pipe.copy((strip * comptime![config.strip_bytes()]) as u32, from, bytes, token_tiles(config) == 1);
            }
            sync_plane();
            pipe.finish_copies();
        }
        segment.advance(config);
    }
}

/// The address and the bytes of a strip's slice. Gate and up strips alternate. Those past the matrix repeat its last.
#[cube]
fn strip_source(place: &Place, strip: usize, slice: usize, #[comptime] config: Tiled) -> (u64, u32) {
    let gated = comptime![config.is_gated()];
    let matrix = if gated { strip % 2 } else { place.matrix };
    let tile = place.row_tile * comptime![config.output_rows() / TILE_ROWS] + if gated { strip / 2 } else { strip };
    let mut address = 0u64;
    let mut bytes = 0usize;
    #[unroll]
    for index in 0..comptime![config.shapes().count()] {
        let shape = comptime![config.shape(index)];
        if matrix == index || comptime![index == 0] {
            let packed = operand::<U4>(comptime![Role::Matrix(index as u8)]);
            let chunks = comptime![config.slice_chunks(shape.layout())];
            let start = chunk_start(min(tile, comptime![shape.tiles() - 1]), slice * chunks, shape);
            address = ptx::global_address::<U4>(&packed, start);
            bytes = run_bytes(slice * chunks, chunks, shape);
        }
    }
    (address, bytes as u32)
}

#[cube]
pub fn copy_inputs(pipe: &mut Pipe, #[comptime] config: Tiled) {
    let (bytes, each) =
        comptime![(config.input_pipe().stage_bytes, config.operand.slice_columns() / config.input_columns)];
    let staged = operand::<U4>(Role::Staged);
    let mut segment = Segment::first_of_cube(config);
    ptx::await_previous(config.target);
    while segment.exists(config) {
        let row = segment.place(config).token_tile * comptime![config.operand.slices() * each];
        for stage in row + segment.first * each..row + segment.end * each {
            pipe.await_empty();
            if unit() % 32 == 0 || comptime![!config.target.has_hopper_pipeline()] {
                let from = ptx::global_address::<U4>(&staged, stage * comptime![bytes / 16]);
                pipe.copy(0u32, from, comptime![bytes as u32], false);
            }
            sync_plane();
            pipe.finish_copies();
        }
        segment.advance(config);
    }
    pipe.close();
}
