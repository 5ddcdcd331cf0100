//! What calls on one of candle's streams share: the device, the workspace and the plans.

use std::{
    cell::RefCell,
    collections::VecDeque,
    num::NonZeroUsize,
    rc::Rc,
    sync::{Mutex, PoisonError},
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
    /// It keeps the raw stream alive.
    owner: candle_core::Device,
}

impl Runtime {
    /// Calls `body` with this thread's runtime for the stream of `owner`.
    pub fn with<R>(owner: &candle_core::Device, body: impl FnOnce(&mut Self, &Device) -> Result<R>) -> Result<R> {
        let identity = |device: &candle_core::Device| (device.location(), raw_stream(device));
        // It is taken out for the call: a thread that waits in rayon can start another call before this one ends.
        let known = RUNTIMES.with_borrow_mut(|runtimes| {
            let index = runtimes.iter().position(|runtime| identity(&runtime.owner) == identity(owner))?;
            Some(runtimes.swap_remove(index))
        });
        let mut runtime = known.map_or_else(|| Self::new(owner), Ok)?;
        let device = runtime.stream.device().clone();
        let result = body(&mut runtime, &device);
        RUNTIMES.with_borrow_mut(|runtimes| runtimes.push(runtime));
        result
    }

    fn new(owner: &candle_core::Device) -> Result<Self> {
        let device = device_at(owner.location())?;
        let stream = match raw_stream(owner) {
            // SAFETY: candle's streams are on the primary context, and the runtime keeps the owner of this one.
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
            owner: owner.clone(),
        })
    }

    /// Runs a plan with a workspace of `bytes`.
    pub fn run(
        &mut self,
        bytes: usize,
        plan: impl FnOnce(&Stream, &mut Workspace) -> flashweld::Result<()>,
    ) -> Result<()> {
        let device = self.stream.device();
        let mut lent = None;
        if bytes > self.scratch.len() {
            if self.owner.is_cpu() {
                self.scratch = Buffer::zeros(device, bytes).or_candle()?;
            } else {
                lent = Some(Fresh::new(&self.owner, device, DType::U8, bytes.into(), false)?);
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

/// The `CUstream` that candle enqueues on.
fn raw_stream(device: &candle_core::Device) -> Option<usize> {
    match device {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(device) => Some(device.cuda_stream().cu_stream() as usize),
        _ => None,
    }
}
