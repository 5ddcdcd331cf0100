//! The addresses of candle's CUDA storage. With several streams, cudarc orders the uses of an allocation by events.

use candle_core::{
    CudaDevice, CudaStorage, DType, Result, Shape, Storage,
    backend::{BackendDevice, BackendStorage},
    bail,
    cuda::{
        CudaStorageSlice as Slice,
        cudarc::driver::{DevicePtr, DevicePtrMut, SyncOnDrop},
    },
};

/// When an address is asked for. The stream waits for other uses before a call, and marks its own use after it.
pub(crate) enum Stage {
    Before,
    After,
}

impl Stage {
    fn settle(self, (address, mark_use): (u64, SyncOnDrop<'_>)) -> u64 {
        if let Self::Before = self {
            std::mem::forget(mark_use);
        }
        address
    }
}

/// Calls one of cudarc's `device_ptr` methods, whatever the type of the elements.
macro_rules! device_address {
    ($storage:ident, $slice:expr, $method:ident, $stage:ident) => {{
        let (stream, dtype) = ($storage.device.cuda_stream(), $storage.dtype());
        let found = match $slice {
            Slice::U8(slice) => slice.$method(&stream),
            Slice::U32(slice) => slice.$method(&stream),
            Slice::I32(slice) => slice.$method(&stream),
            Slice::F16(slice) => slice.$method(&stream),
            Slice::BF16(slice) => slice.$method(&stream),
            Slice::F32(slice) => slice.$method(&stream),
            _ => bail!("flashweld has no use for a tensor of {dtype:?}"),
        };
        Ok($stage.settle(found))
    }};
}

pub(crate) fn read(storage: &CudaStorage, stage: Stage) -> Result<u64> {
    device_address!(storage, &storage.slice, device_ptr, stage)
}

pub(crate) fn write(storage: &mut CudaStorage, stage: Stage) -> Result<u64> {
    device_address!(storage, &mut storage.slice, device_ptr_mut, stage)
}

pub(crate) fn allocate(device: &CudaDevice, dtype: DType, shape: &Shape, zeroed: bool) -> Result<(u64, Storage)> {
    // SAFETY: memory that is not zeroed is written before it is read.
    let mut storage =
        if zeroed { device.zeros_impl(shape, dtype) } else { unsafe { device.alloc_uninit(shape, dtype) } }?;
    Ok((write(&mut storage, Stage::Before)?, Storage::Cuda(storage)))
}
