//! Devices, the streams and workspaces of calls, and what a fork does to them.

use std::{
    collections::{HashMap, hash_map::Entry},
    num::NonZeroUsize,
    path::PathBuf,
    process,
    sync::{Mutex, MutexGuard, PoisonError},
};

use flashweld::{Buffer, DeviceKind, Stream, Workspace};
use pyo3::{exceptions::PyRuntimeError, prelude::*};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Result, invalid};

/// Scratch that stays with a stream, which spares most attention calls an allocation.
pub const RESIDENT_SCRATCH: usize = 256;
/// A workspace's counters, and then that scratch.
pub const RESIDENT_BYTES: usize = Workspace::COUNTER_BYTES + RESIDENT_SCRATCH;

/// An address, and the bytes there.
pub type Memory = (u64, usize);

/// Where a call runs: a `CUstream`, the address of [`RESIDENT_BYTES`] of zeros, and that of the scratch. Without the
/// zeros, which a call needs only while a graph is captured, the stream's own are used.
pub type Queue = (usize, Option<u64>, Option<u64>);

/// An open device. It is never closed, since a forked child would wait for threads that it does not have.
#[pyclass(frozen, from_py_object, module = "flashweld._native")]
#[derive(Clone, Copy)]
pub struct Device(&'static Open);

struct Open {
    device: flashweld::Device,
    process: u32,
    /// By stream.
    resident: Mutex<HashMap<usize, Buffer<u8>>>,
}

#[pymethods]
impl Device {
    #[staticmethod]
    fn cpu(threads: Option<NonZeroUsize>) -> Result<Self> {
        Ok(Self::keep(flashweld::Device::cpu(threads)?))
    }

    #[staticmethod]
    fn cuda(py: Python<'_>, ordinal: usize) -> Result<Option<Self>> {
        match py.detach(|| flashweld::Device::cuda(ordinal)) {
            Err(flashweld::Error::NoDevice { .. }) => Ok(None),
            opened => Ok(Some(Self::keep(opened?))),
        }
    }

    #[getter]
    fn alignment(&self) -> usize {
        self.get().info().alignment
    }

    fn __str__(&self) -> String {
        self.get().to_string()
    }
}

impl Device {
    fn keep(device: flashweld::Device) -> Self {
        Self(Box::leak(Box::new(Open { device, process: process::id(), resident: Mutex::default() })))
    }

    pub fn get(&self) -> &'static flashweld::Device {
        &self.0.device
    }

    /// Refuses an object that a fork has copied, whose locks and threads did not come with it.
    pub fn require_own_process(&self, object: &str) -> Result<()> {
        if self.0.process != process::id() {
            let message = format!("this {object} was made before the process forked: make it in the child instead");
            return Err(PyRuntimeError::new_err(message).into());
        }
        Ok(())
    }

    pub fn adopt<T: bytemuck::Pod>(&self, (address, bytes): Memory) -> Result<Buffer<T>> {
        if address == 0 && bytes > 0 {
            return Err(invalid("a tensor has no memory behind it"));
        }
        // SAFETY: the package keeps the contract of this crate.
        Ok(unsafe { Buffer::from_raw(self.get(), address, bytes / size_of::<T>()) }?)
    }

    pub fn stream(&self, handle: usize) -> Result<Stream> {
        Ok(match self.get().info().kind {
            // SAFETY: the package passes PyTorch's current stream of this GPU, which is never destroyed in a call.
            DeviceKind::Cuda => unsafe { Stream::from_raw(self.get(), handle) },
            _ => self.get().stream(),
        }?)
    }

    /// The stream and the workspace of a call. `bytes` is the size of the queue's scratch, if it has any.
    pub fn enter(&self, (handle, zeros, scratch): Queue, bytes: usize) -> Result<(Stream, Workspace)> {
        let resident = zeros.map_or_else(|| self.resident(handle), Ok)?;
        let own_scratch = (resident + Workspace::COUNTER_BYTES as u64, RESIDENT_SCRATCH);
        let scratch = self.adopt(scratch.map_or(own_scratch, |address| (address, bytes)))?;
        // SAFETY: the counters were zeroed, and only this stream, or this one call of a graph, uses them.
        let workspace = unsafe { Workspace::from_parts(scratch, self.adopt((resident, Workspace::COUNTER_BYTES))?) }?;
        Ok((self.stream(handle)?, workspace))
    }

    /// It is our own allocation: one of PyTorch's could land in the private pool of a graph that is warming up.
    fn resident(&self, stream: usize) -> Result<u64> {
        Ok(match lock(&self.0.resident).entry(stream) {
            Entry::Occupied(entry) => entry.get().address(),
            Entry::Vacant(entry) => entry.insert(Buffer::zeros(self.get(), RESIDENT_BYTES)?).address(),
        })
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Threads of this process. Rayon's global pool would hang in a forked child.
pub fn pool(_: Python<'_>) -> Result<&'static ThreadPool> {
    // Python forks only while it holds the GIL, and so never while this is locked.
    static POOL: Mutex<Option<(u32, &ThreadPool)>> = Mutex::new(None);
    Ok(match &mut *lock(&POOL) {
        Some((owner, pool)) if *owner == process::id() => *pool,
        stale => {
            let pool = ThreadPoolBuilder::new().build().map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
            stale.insert((process::id(), Box::leak(Box::new(pool)))).1
        }
    })
}

/// Runs `work` on that pool, without the GIL.
pub fn in_parallel<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let pool = pool(py)?;
    py.detach(|| pool.install(work))
}

/// Names the folders in which this interpreter may have NVIDIA's wheels.
#[pyfunction]
#[cfg_attr(not(feature = "cuda"), allow(unused_variables, reason = "a build for the CPU compiles no kernels"))]
pub fn search_for_nvrtc(folders: Vec<PathBuf>) {
    #[cfg(feature = "cuda")]
    flashweld::CudaWheels::search_first(folders);
}
