//! What calls on one of candle's streams share: the device, the workspace and the plans.

use std::{
    any::Any,
    cell::RefCell,
    collections::VecDeque,
    num::NonZeroUsize,
    rc::Rc,
    sync::{Arc, LazyLock, Mutex, PoisonError, Weak},
};

use candle_core::{DType, DeviceLocation, Result, bail};
use flashweld::{Attention, AttentionBackward, Buffer, Device, Embed, Matmul, Plan, Stream, Workspace};

use crate::memory::Fresh;

/// More plans of one op than a step of a model uses. Compiled kernels outlive their plans.
const KEPT_PLANS: usize = 32;

static DEVICES: Mutex<Vec<(DeviceLocation, Device)>> = Mutex::new(Vec::new());

thread_local! {
    /// Each thread has its own, since candle's default CUDA stream is another stream on each.
    static RUNTIMES: RefCell<Vec<Runtime>> = const { RefCell::new(Vec::new()) };
}

/// Makes candle's error of ours.
pub(crate) trait OrCandle<T> {
    fn or_candle(self) -> Result<T>;
}

impl<T> OrCandle<T> for flashweld::Result<T> {
    fn or_candle(self) -> Result<T> {
        self.map_err(candle_core::Error::wrap)
    }
}

/// The one device of this process at a location.
pub(crate) fn device_at(location: DeviceLocation) -> Result<Device> {
    let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, device)) = devices.iter().find(|(known, _)| *known == location) {
        return Ok(device.clone());
    }
    let device = match location {
        DeviceLocation::Cpu => Device::cpu(NonZeroUsize::new(candle_core::utils::get_num_threads())),
        DeviceLocation::Cuda { gpu_id } if cfg!(feature = "cuda") => Device::cuda(gpu_id),
        DeviceLocation::Cuda { .. } => bail!("tensors on CUDA need the `cuda` feature of flashweld-candle"),
        DeviceLocation::Metal { .. } => bail!("flashweld-candle runs on the CPU and on CUDA, and not on Metal"),
    };
    let device = device.or_candle()?;
    devices.push((location, device.clone()));
    Ok(device)
}

/// The latest plans of an op.
pub(crate) struct Plans<D>(VecDeque<Rc<Plan<D>>>);

impl<D: PartialEq + Copy> Plans<D> {
    pub fn get(&mut self, descriptor: D, plan: impl FnOnce(D) -> flashweld::Result<Plan<D>>) -> Result<Rc<Plan<D>>> {
        if let Some(known) = self.0.iter().find(|known| *known.descriptor() == descriptor) {
            return Ok(known.clone());
        }
        let plan = Rc::new(plan(descriptor).or_candle()?);
        self.0.truncate(KEPT_PLANS - 1);
        self.0.push_front(plan.clone());
        Ok(plan)
    }
}

pub(crate) struct Runtime {
    pub stream: Stream,
    pub forward: Plans<Attention>,
    pub backward: Plans<AttentionBackward>,
    pub matmul: Plans<Matmul>,
    pub embed: Plans<Embed>,
    counters: Buffer<u8>,
    /// The CPU's scratch memory, which is kept because the system would map a new one page by page.
    scratch: Buffer<u8>,
    /// candle's stream. Once its devices, tensors and graphs are gone, so is the need for the runtime.
    source: Weak<dyn Any>,
}

impl Runtime {
    /// Calls `body` with this thread's runtime for the stream of `owner`.
    pub fn with<R>(owner: &candle_core::Device, body: impl FnOnce(&mut Self, &Device) -> Result<R>) -> Result<R> {
        let (source, handle) = source_of(owner);
        let mut runtime = Self::take(&source).map_or_else(|| Self::new(owner.location(), source, handle), Ok)?;
        let device = runtime.stream.device().clone();
        let result = body(&mut runtime, &device);
        RUNTIMES.with_borrow_mut(|runtimes| runtimes.push(runtime));
        result
    }

    /// It is taken out for the call: a thread that waits in rayon can start another call before this one ends.
    fn take(source: &Weak<dyn Any>) -> Option<Self> {
        RUNTIMES.with_borrow_mut(|runtimes| {
            let index = runtimes.iter().position(|runtime| runtime.source.ptr_eq(source));
            if index.is_none() {
                // Freeing would break the capture of a graph, which a stream's first call cannot be a part of anyway.
                runtimes.retain(|runtime| runtime.source.strong_count() > 0);
            }
            Some(runtimes.swap_remove(index?))
        })
    }

    fn new(location: DeviceLocation, source: Weak<dyn Any>, handle: Option<usize>) -> Result<Self> {
        let device = device_at(location)?;
        let stream = match handle {
            // SAFETY: candle's streams are on the primary context, and this one is used only while a call borrows it.
            Some(handle) => unsafe { Stream::from_raw(&device, handle) },
            None => device.stream(),
        };
        Ok(Self {
            stream: stream.or_candle()?,
            forward: Plans(VecDeque::new()),
            backward: Plans(VecDeque::new()),
            matmul: Plans(VecDeque::new()),
            embed: Plans(VecDeque::new()),
            counters: Buffer::zeros(&device, Workspace::COUNTER_BYTES).or_candle()?,
            scratch: Buffer::zeros(&device, 0).or_candle()?,
            source,
        })
    }

    /// Runs a plan with a workspace of `bytes`, which on CUDA comes from the allocator of `owner`.
    pub fn run(
        &mut self,
        owner: &candle_core::Device,
        bytes: usize,
        plan: impl FnOnce(&Stream, &mut Workspace) -> flashweld::Result<()>,
    ) -> Result<()> {
        let device = self.stream.device();
        let mut lent = None;
        if bytes > self.scratch.len() {
            if owner.is_cpu() {
                self.scratch = Buffer::zeros(device, bytes).or_candle()?;
            } else {
                lent = Some(Fresh::new(owner, device, DType::U8, bytes.into(), false)?);
            }
        }
        let scratch = lent.as_ref().map_or(self.scratch.address(), Fresh::address);
        // SAFETY: both are this long, and only this stream uses them. candle frees in the order of the stream.
        let workspace = unsafe {
            let counters = Buffer::from_raw(device, self.counters.address(), self.counters.len()).or_candle()?;
            Workspace::from_parts(Buffer::from_raw(device, scratch, bytes).or_candle()?, counters)
        };
        plan(&self.stream, &mut workspace.or_candle()?).or_candle()
    }
}

/// What candle enqueues on, and the `CUstream` if it is one.
fn source_of(device: &candle_core::Device) -> (Weak<dyn Any>, Option<usize>) {
    static HOST: LazyLock<Arc<()>> = LazyLock::new(Arc::default);
    match device {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(device) => {
            let stream = device.cuda_stream();
            let (source, handle) = (Arc::downgrade(&stream), stream.cu_stream() as usize);
            (source, Some(handle))
        }
        _ => (Arc::<()>::downgrade(&HOST), None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_runtime_frees_those_of_ended_streams() -> Result<()> {
        let (stream, count): (Arc<dyn Any>, _) = (Arc::new(()), || RUNTIMES.with_borrow(Vec::len));
        let runtime = Runtime::new(DeviceLocation::Cpu, Arc::downgrade(&stream), None)?;
        RUNTIMES.with_borrow_mut(|runtimes| runtimes.push(runtime));
        let call = || Runtime::with(&candle_core::Device::Cpu, |_, _| Ok(()));
        call()?;
        call()?;
        assert_eq!(count(), 2);
        drop(stream);
        call()?;
        assert_eq!(count(), 2, "a call on a known stream frees nothing");
        let another: Arc<dyn Any> = Arc::new(());
        assert!(Runtime::take(&Arc::downgrade(&another)).is_none());
        assert_eq!(count(), 1);
        Ok(())
    }
}
