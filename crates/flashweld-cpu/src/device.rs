//! The CPU as a [`Backend`]. Its queues do their work before they return.

use std::{
    any::Any,
    ptr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use flashweld_core::{
    Error, Result,
    backend::{Backend, Call, DeviceInfo, DeviceKind, Kernel, Memory, Queue},
    op::{MatmulKernel, Op, Projection, Rounding},
    operand::Span,
};

use crate::{
    InstructionSet,
    kernels::{Planner, Routine},
    memory::{self, Arena, Foreign},
    pool::Pool,
    simd::Retention,
};

/// More weights than this, for each thread, stay in no cache from one replay of a graph to the next.
const UNCACHED_BYTES: usize = 128 << 20;

pub(crate) struct Cpu {
    info: DeviceInfo,
    planner: Box<dyn Planner>,
    queue: CpuQueue,
    arena: Arena,
}

/// All the queues of a device share one lock, under which every access to its memory happens.
#[derive(Clone)]
struct CpuQueue {
    pool: Arc<Mutex<Pool>>,
    threads: usize,
    single_use: Retention,
}

struct CpuKernel {
    routine: Box<dyn Routine>,
    device_name: String,
}

impl Cpu {
    pub fn new(instructions: InstructionSet, planner: Box<dyn Planner>, threads: usize) -> Result<Self> {
        let name = format!("{instructions}, {threads} thread{}", if threads == 1 { "" } else { "s" });
        let info = DeviceInfo { kind: DeviceKind::Cpu, name, alignment: size_of::<f32>(), max_buffer_bytes: None };
        let pool = Pool::new(threads).map_err(|error| Error::Unusable {
            device: info.to_string(),
            reason: format!("a thread did not start: {error}"),
        })?;
        let queue = CpuQueue { pool: Arc::new(Mutex::new(pool)), threads, single_use: Retention::of_single_use() };
        Ok(Self { info, planner, queue, arena: Arena::default() })
    }

    fn out_of_memory(&self, requested: usize) -> Error {
        Error::OutOfMemory { device: self.info.to_string(), requested, free: None }
    }
}

impl Backend for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_bytes(&self) -> Option<usize> {
        memory::free_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        memory::zeros(bytes).ok_or_else(|| self.out_of_memory(bytes))
    }

    fn upload(&self, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<Arc<dyn Memory>> {
        let memory = self.arena.zeros(bytes).ok_or_else(|| self.out_of_memory(bytes))?;
        // SAFETY: the allocation is `bytes` zeros, and nothing else refers to it yet.
        fill(unsafe { std::slice::from_raw_parts_mut(memory::pointer(memory.address()), bytes) });
        Ok(memory)
    }

    unsafe fn adopt_memory(&self, address: u64) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(Foreign(address)))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(self.queue.clone()))
    }

    unsafe fn adopt_queue(&self, _handle: usize) -> Result<Box<dyn Queue>> {
        Err(Error::Descriptor { op: "stream", reason: "the CPU has no raw streams: use `Device::stream`".into() })
    }

    fn plan(&self, op: &Op) -> Result<Arc<dyn Kernel>> {
        if let Op::Project(Projection { kernel: MatmulKernel::Tiled(_), .. }) = op {
            let reason = "the tiled kernel needs a GPU's matrix instructions: on the CPU use `Auto`".into();
            return Err(Error::Descriptor { op: op.name(), reason });
        }
        Ok(Arc::new(CpuKernel {
            routine: self.planner.plan(op, self.queue.threads),
            device_name: self.info.name.clone(),
        }))
    }
}

impl Kernel for CpuKernel {
    fn description(&self) -> String {
        format!("{} ({})", self.routine.description(), self.device_name)
    }

    fn launches(&self) -> usize {
        1
    }

    fn scratch_bytes(&self) -> usize {
        self.routine.scratch_bytes()
    }

    fn rounding(&self) -> Rounding {
        self.routine.rounding()
    }
}

impl CpuQueue {
    fn lock(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// `source` and `target` are `bytes` long, and only holders of the lock use them.
    unsafe fn transfer(&self, source: *const u8, target: *mut u8, bytes: usize) -> Result<()> {
        let _exclusive = self.lock();
        // SAFETY: the caller vouches for both ranges, and the lock is held.
        unsafe { ptr::copy(source, target, bytes) };
        Ok(())
    }
}

fn routine(call: &Call) -> &dyn Routine {
    let kernel: &dyn Any = &*call.kernel;
    &*kernel.downcast_ref::<CpuKernel>().expect("a queue gets the kernels of its own device").routine
}

impl Queue for CpuQueue {
    unsafe fn run(&self, calls: &[Call]) -> Result<()> {
        let mut pool = self.lock();
        let weight_bytes: usize = calls.iter().map(|call| routine(call).weight_bytes()).sum();
        pool.retention = if weight_bytes / self.threads > UNCACHED_BYTES { self.single_use } else { Retention::Keep };
        for (index, call) in calls.iter().enumerate() {
            let upcoming = &calls[index + 1..];
            // Attention lies between two projections, and has no weights of its own.
            pool.forecast =
                upcoming.iter().take(2).find_map(|next| routine(next).forecast(&next.operands)).unwrap_or_default();
            // SAFETY: the operands meet the contract of `Queue`, and the lock keeps other queues from them.
            unsafe { routine(call).run(&call.operands, &mut pool) };
        }
        Ok(())
    }

    unsafe fn write(&self, target: &Span, source: &[u8]) -> Result<()> {
        // SAFETY: the span is as long as the slice.
        unsafe { self.transfer(source.as_ptr(), memory::pointer(target.address()), source.len()) }
    }

    unsafe fn read(&self, source: &Span, target: &mut [u8]) -> Result<()> {
        // SAFETY: the span is as long as the slice.
        unsafe { self.transfer(memory::pointer(source.address()), target.as_mut_ptr(), target.len()) }
    }

    unsafe fn copy(&self, source: &Span, target: &Span) -> Result<()> {
        // SAFETY: the spans are equally long.
        unsafe { self.transfer(memory::pointer(source.address()), memory::pointer(target.address()), source.bytes) }
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}
