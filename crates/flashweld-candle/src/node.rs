//! Joins a result that is already computed to candle's autograd, which takes storage only from a custom op.

use std::sync::{Mutex, PoisonError};

use candle_core::{CpuStorage, CudaStorage, CustomOp1, CustomOp3, Layout, Result, Shape, Storage, Tensor, bail};

use crate::memory::Fresh;

/// An op whose forward pass hands over its result.
struct Node<B> {
    result: Mutex<Option<(Storage, Shape)>>,
    backward: B,
}

const NAME: &str = "flashweld";

/// `result`, as a function of one tensor. `backward` takes the gradient of the result.
pub(crate) fn of_one(
    input: &Tensor,
    result: Fresh,
    backward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    input.apply_op1(Node::new(result, backward)?)
}

/// `result`, as a function of three tensors. `backward` takes the result and its gradient.
pub(crate) fn of_three(
    [first, second, third]: &[Tensor; 3],
    result: Fresh,
    backward: impl Fn(&Tensor, &Tensor) -> Result<[Tensor; 3]> + Send + Sync + 'static,
) -> Result<Tensor> {
    first.apply_op3(second, third, Node::new(result, backward)?)
}

impl<B> Node<B> {
    fn new(result: Fresh, backward: B) -> Result<Self> {
        Ok(Self { result: Mutex::new(Some(result.into_parts()?)), backward })
    }

    fn take(&self) -> Option<(Storage, Shape)> {
        self.result.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    fn cpu(&self) -> Result<(CpuStorage, Shape)> {
        let Some((Storage::Cpu(storage), shape)) = self.take() else { bail!("{NAME} has no result on the CPU") };
        Ok((storage, shape))
    }

    fn cuda(&self) -> Result<(CudaStorage, Shape)> {
        let Some((Storage::Cuda(storage), shape)) = self.take() else { bail!("{NAME} has no result on CUDA") };
        Ok((storage, shape))
    }
}

impl<B: Fn(&Tensor) -> Result<Tensor>> CustomOp1 for Node<B> {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.cpu()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.cuda()
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        (self.backward)(gradient).map(Some)
    }
}

impl<B: Fn(&Tensor, &Tensor) -> Result<[Tensor; 3]>> CustomOp3 for Node<B> {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.cpu()
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        self.cuda()
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        result: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        Ok((self.backward)(result, gradient)?.map(Some).into())
    }
}
