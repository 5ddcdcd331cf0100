//! The ops read their inputs where they lie, so they allocate no block as large as one.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use candle_core::{
    DType, Device, Module, Result, Tensor,
    quantized::{GgmlDType, QTensor},
};
use flashweld_candle::{QMatMul, sdpa};

thread_local! {
    static LARGEST: Cell<usize> = const { Cell::new(0) };
}

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: the caller's contract is the system's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn assert_not_copied(input: &Tensor, op: impl FnOnce() -> Result<Tensor>) -> Result<()> {
    LARGEST.set(0);
    op()?;
    let (largest, bytes) = (LARGEST.get(), input.elem_count() * input.dtype().size_in_bytes());
    assert!(largest < bytes, "a block of {largest} bytes was allocated, and the input has {bytes}");
    Ok(())
}

#[test]
fn attention_reads_a_part_of_a_cache() -> Result<()> {
    let cache = Tensor::ones((2, 2, 4096, 64), DType::F32, &Device::Cpu)?.narrow(2, 3, 4000)?;
    let query = Tensor::ones((2, 8, 1, 64), DType::F32, &Device::Cpu)?;
    assert_not_copied(&cache, || sdpa(&query, &cache, &cache, None, true, 0.125, 1.0))
}

#[test]
fn matmul_reads_a_part_of_a_batch() -> Result<()> {
    let input = Tensor::ones((256, 4096), DType::F32, &Device::Cpu)?.narrow(0, 5, 200)?;
    let matrix = QMatMul::new(&QTensor::quantize(&input.narrow(0, 0, 16)?.force_contiguous()?, GgmlDType::Q4_0)?)?;
    assert_not_copied(&input, || matrix.forward(&input))
}
