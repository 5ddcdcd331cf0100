//! Packs and uploads a matrix in pieces, on all cores. Each goes through a small page-locked buffer, which stays in a
//! core's cache and is copied at the bus's speed. Fresh memory for a whole matrix costs more to touch or lock than to copy.

use std::{
    ffi::c_void,
    ptr::null_mut,
    slice,
    sync::{Arc, Mutex, PoisonError},
};

use cudarc::driver::sys;
use flashweld_core::{Matrix, Result, RowOrder, pack_tiles};
use rayon::prelude::*;

use super::driver::{Allocation, Context, call};

/// The size of a piece, unless one tile is larger.
const PIECE_BYTES: usize = 1 << 20;

/// Keeps a buffer for each thread that has been at work at once.
#[derive(Default)]
pub(super) struct Uploader(Mutex<Vec<Pinned>>);

struct Pinned {
    context: Arc<Context>,
    start: *mut c_void,
    bytes: usize,
}

// SAFETY: it owns its memory.
unsafe impl Send for Pinned {}

impl Uploader {
    pub fn upload(&self, context: &Arc<Context>, matrix: Matrix<'_>, order: RowOrder) -> Result<Allocation> {
        let (tiles, tile_bytes) = (matrix.shape().tiles(), matrix.shape().tile_bytes());
        let (allocation, piece_tiles) =
            (Allocation::new(context, tiles * tile_bytes)?, (PIECE_BYTES / tile_bytes).max(1));
        let spares = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        (0..tiles).into_par_iter().step_by(piece_tiles).try_for_each(|first| {
            let (bytes, spare) = (piece_tiles.min(tiles - first) * tile_bytes, spares().pop());
            let mut buffer = match spare.filter(|spare| spare.bytes >= bytes) {
                Some(spare) => spare,
                None => Pinned::new(context, bytes.max(PIECE_BYTES))?,
            };
            let piece = buffer.zeros(bytes);
            pack_tiles(matrix, order, first, piece);
            allocation.fill(first * tile_bytes, piece).map(|()| spares().push(buffer))
        })?;
        Ok(allocation)
    }
}

impl Pinned {
    fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let (_current, mut start) = (context.enter()?, null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuMemAllocHost_v2(&mut start, bytes)) }?;
        Ok(Self { context: context.clone(), start, bytes })
    }

    fn zeros(&mut self, bytes: usize) -> &mut [u8] {
        assert!(bytes <= self.bytes);
        // SAFETY: the bytes are ours, and every copy from them has been waited for.
        unsafe {
            self.start.cast::<u8>().write_bytes(0, bytes);
            slice::from_raw_parts_mut(self.start.cast(), bytes)
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemAllocHost`.
        self.context.release(|| unsafe { sys::cuMemFreeHost(self.start) });
    }
}
