//! candle's storage as flashweld's views, with no copy.

use bytemuck::{Pod, zeroed_vec};
use candle_core::{CpuStorage, DType, Result, Shape, Storage, StorageRef, Tensor, bail, op::BackpropOp};
use flashweld::{Buffer, Device, View, ViewMut};

#[cfg(feature = "cuda")]
use crate::cuda::{self, Stage};
use crate::runtime::{OrCandle, device_at};

/// `tensor`, or a copy of it if a kernel cannot start where it does, or if it is not `laid_out` as the kernel needs.
pub(crate) fn readable(tensor: &Tensor, laid_out: bool) -> Result<Tensor> {
    let alignment = device_at(tensor.device().location())?.info().alignment;
    let aligned = (tensor.layout().start_offset() * tensor.dtype().size_in_bytes()).is_multiple_of(alignment);
    if aligned && laid_out { Ok(tensor.clone()) } else { tensor.force_contiguous() }
}

/// A tensor that a call reads. Drop it once the call is enqueued.
pub(crate) struct Borrowed<'a> {
    buffer: Buffer<u8>,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "it keeps writers from the storage"))]
    storage: StorageRef<'a>,
}

impl<'a> Borrowed<'a> {
    /// `tensor` is not empty, and is on `device`.
    pub fn new(device: &Device, tensor: &'a Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        let base = match &*storage {
            Storage::Cpu(CpuStorage::U8(values)) => address(values.as_ptr()),
            Storage::Cpu(CpuStorage::U32(values)) => address(values.as_ptr()),
            Storage::Cpu(CpuStorage::I32(values)) => address(values.as_ptr()),
            Storage::Cpu(CpuStorage::F16(values)) => address(values.as_ptr()),
            Storage::Cpu(CpuStorage::BF16(values)) => address(values.as_ptr()),
            Storage::Cpu(CpuStorage::F32(values)) => address(values.as_ptr()),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => cuda::read(storage, Stage::Before)?,
            _ => bail!("flashweld cannot read a tensor of {:?}", tensor.dtype()),
        };
        let last: usize = layout.dims().iter().zip(layout.stride()).map(|(size, stride)| (size - 1) * stride).sum();
        let element = tensor.dtype().size_in_bytes();
        let start = base + (layout.start_offset() * element) as u64;
        // SAFETY: a layout lies inside its storage, which the guard keeps alive and unwritten while the call is
        // enqueued. candle frees CUDA memory in the order of the stream.
        let buffer = unsafe { Buffer::from_raw(device, start, (last + 1) * element) }.or_candle()?;
        Ok(Self { buffer, storage })
    }

    pub fn view<T: Pod>(&self) -> View<'_, T> {
        self.buffer.view().cast()
    }
}

#[cfg(feature = "cuda")]
impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        if let Storage::Cuda(storage) = &*self.storage {
            // It succeeded before the call.
            let _ = cuda::read(storage, Stage::After);
        }
    }
}

/// New contiguous memory from candle's allocator, which a call writes.
pub(crate) struct Fresh {
    buffer: Buffer<u8>,
    storage: Storage,
    shape: Shape,
}

impl Fresh {
    /// `owner` and `device` are the same hardware. Unless it is `zeroed`, the call must write all of it.
    pub fn new(owner: &candle_core::Device, device: &Device, dtype: DType, shape: Shape, zeroed: bool) -> Result<Self> {
        let len = shape.elem_count();
        let (base, storage) = match (owner, dtype, zeroed) {
            #[cfg(feature = "cuda")]
            (candle_core::Device::Cuda(owner), ..) => cuda::allocate(owner, dtype, &shape, zeroed)?,
            (_, DType::F32, _) => host(len, CpuStorage::F32),
            (_, DType::F16, _) => host(len, CpuStorage::F16),
            (_, DType::BF16, _) => host(len, CpuStorage::BF16),
            _ => bail!("flashweld cannot write a tensor of {dtype:?}"),
        };
        // SAFETY: the storage has this length, and nothing else sees it until the buffer is gone.
        let buffer = unsafe { Buffer::from_raw(device, base, len * dtype.size_in_bytes()) }.or_candle()?;
        Ok(Self { buffer, storage, shape })
    }

    pub fn address(&self) -> u64 {
        self.buffer.address()
    }

    pub fn view_mut<T: Pod>(&mut self) -> ViewMut<'_, T> {
        self.buffer.view_mut().cast()
    }

    /// Hands it to candle, once the call is enqueued.
    pub fn into_parts(self) -> Result<(Storage, Shape)> {
        let storage = match self.storage {
            #[cfg(feature = "cuda")]
            Storage::Cuda(mut storage) => {
                cuda::write(&mut storage, Stage::After)?;
                Storage::Cuda(storage)
            }
            storage => storage,
        };
        Ok((storage, self.shape))
    }

    pub fn into_tensor(self) -> Result<Tensor> {
        let (storage, shape) = self.into_parts()?;
        Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), false))
    }
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

fn host<T: Pod>(len: usize, wrap: fn(Vec<T>) -> CpuStorage) -> (u64, Storage) {
    let mut values = zeroed_vec::<T>(len);
    (address(values.as_mut_ptr()), Storage::Cpu(wrap(values)))
}
