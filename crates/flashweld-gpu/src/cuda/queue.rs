//! Streams, launches and graphs.

use std::{any::Any, ffi::c_void, ptr::null_mut, sync::Arc};

use cudarc::driver::sys;
use flashweld_core::{
    Result,
    backend::{Call, Mailbox, Queue, Recording},
    operand::{Operands, Span},
};

use super::driver::{Context, Function, call};
use crate::{
    Target,
    kernels::{flash::TENSOR_MAPS, operands::SETTINGS},
    planned::launches,
    schedule::{Launch, TensorMap},
};

/// More buffers than any kernel takes.
const MAX_ARGUMENTS: usize = 18;

pub(super) struct CudaQueue {
    context: Arc<Context>,
    target: Target,
    stream: sys::CUstream,
    owned: bool,
}

// SAFETY: a stream can be used from any thread.
unsafe impl Send for CudaQueue {}

impl CudaQueue {
    pub fn new(context: &Arc<Context>, target: Target) -> Result<Self> {
        let _current = context.enter()?;
        let mut stream = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Self { context: context.clone(), target, stream, owned: true })
    }

    /// # Safety
    /// `handle` is a stream of this context that outlives the result.
    pub unsafe fn adopt(context: &Arc<Context>, target: Target, handle: usize) -> Self {
        Self { context: context.clone(), target, stream: handle as sys::CUstream, owned: false }
    }

    /// # Safety
    /// The context is current, and the operands meet the contract of [`Queue`].
    unsafe fn launch(&self, launch: &Launch, function: &Function, operands: &Operands) -> Result<()> {
        let mut addresses = [0u64; MAX_ARGUMENTS];
        let mut info = [0u32; SETTINGS + MAX_ARGUMENTS];
        info[..SETTINGS].copy_from_slice(&launch.settings);
        for (index, argument) in function.arguments.iter().enumerate() {
            let span = launch.span(argument.role, operands);
            addresses[index] = span.address();
            info[SETTINGS + index] = (span.bytes / argument.element_bytes) as u32;
        }
        // SAFETY: a tensor map is plain data, for which zeros are valid.
        let mut maps: [sys::CUtensorMap; TENSOR_MAPS] = unsafe { std::mem::zeroed() };
        for (map, description) in maps.iter_mut().zip(&launch.tensor_maps) {
            encode(map, description, launch.span(description.role, operands).address())?;
        }
        let mut parameters = [null_mut::<c_void>(); MAX_ARGUMENTS + 2];
        let pointers = ((!launch.tensor_maps.is_empty()).then_some(maps.as_mut_ptr().cast()).into_iter())
            .chain(addresses[..function.arguments.len()].iter_mut().map(|address| std::ptr::from_mut(address).cast()))
            .chain([info.as_mut_ptr().cast()]);
        parameters.iter_mut().zip(pointers).for_each(|(parameter, pointer)| *parameter = pointer);

        // SAFETY: an attribute is plain data, for which zeros are valid.
        let mut overlap: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.cubes(),
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: function.units,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.shared_bytes,
            hStream: self.stream,
            attrs: &mut overlap,
            numAttrs: self.target.has_hopper_pipeline().into(),
        };
        // SAFETY: the parameters follow the signature that `define` gave the kernel. Every kernel waits for the one
        // before it, so it may start early.
        unsafe { call!(cuLaunchKernelEx(&config, function.handle, parameters.as_mut_ptr(), null_mut())) }
    }
}

/// Fills a tensor map, for boxes that are written to shared memory with the 128-byte swizzle.
fn encode(map: &mut sys::CUtensorMap, description: &TensorMap, address: u64) -> Result<()> {
    // SAFETY: each array has the length that a rank of four asks for, and the address is only stored.
    unsafe {
        call!(cuTensorMapEncodeTiled(
            map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4,
            address as *mut c_void,
            description.sizes.as_ptr(),
            description.stride_bytes.as_ptr(),
            description.box_sizes.as_ptr(),
            [1; 4].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))
    }
}

impl Queue for CudaQueue {
    unsafe fn run(&self, calls: &[Call]) -> Result<()> {
        let _current = self.context.enter()?;
        for call in calls {
            for (launch, function) in launches::<Arc<Function>>(call) {
                // SAFETY: the context is current, and the caller vouches for the operands.
                unsafe { self.launch(launch, function, &call.operands) }?;
            }
        }
        Ok(())
    }

    unsafe fn record(&self, calls: &[Call]) -> Result<Option<Box<dyn Recording>>> {
        let _current = self.context.enter()?;
        // A stream of its own, since a foreign one may be the default stream, which cannot capture.
        let capturing = Self::new(&self.context, self.target)?;
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the caller vouches for the calls. The capture always ends, and its graph is always destroyed.
        unsafe {
            call!(cuStreamBeginCapture_v2(
                capturing.stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            ))?;
            let launched = capturing.run(calls);
            let ended = call!(cuStreamEndCapture(capturing.stream, &mut graph));
            let result =
                launched.and(ended).and_then(|()| call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            result?;
        }
        Ok(Some(Box::new(Graph { context: self.context.clone(), executable })))
    }

    unsafe fn replay(&self, recording: &dyn Recording) -> Result<()> {
        let graph: &Graph = (recording as &dyn Any).downcast_ref().expect("the recording is of this device");
        let _current = self.context.enter()?;
        // SAFETY: the caller keeps the graph's kernels and memory alive.
        unsafe { call!(cuGraphLaunch(graph.executable, self.stream)) }
    }

    unsafe fn write(&self, target: &Span, source: &[u8]) -> Result<()> {
        let _current = self.context.enter()?;
        // The driver has staged pageable memory by the time that it returns, but it reads pinned memory later.
        const PAGEABLE: u32 = 0;
        let mut kind = PAGEABLE;
        // SAFETY: the attribute is an integer, the lengths are equal, and `source` is not in use after the return.
        unsafe {
            let mut attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
            call!(cuPointerGetAttributes(1, &mut attribute, &mut (&raw mut kind).cast(), source.as_ptr() as u64))?;
            call!(cuMemcpyHtoDAsync_v2(target.address(), source.as_ptr().cast(), source.len(), self.stream))?;
            if kind != PAGEABLE { self.synchronize() } else { Ok(()) }
        }
    }

    unsafe fn read(&self, source: &Span, target: &mut [u8]) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the lengths are equal, and `target` stays borrowed until the copy is done.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(target.as_mut_ptr().cast(), source.address(), source.bytes, self.stream))
        }?;
        self.synchronize()
    }

    unsafe fn copy(&self, source: &Span, target: &Span) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the spans are equally long, and apart.
        unsafe { call!(cuMemcpyDtoDAsync_v2(target.address(), source.address(), source.bytes, self.stream)) }
    }

    unsafe fn post(&self, source: &Span, target: &mut dyn Mailbox) -> Result<()> {
        let mailbox: &mut PinnedMailbox =
            (target as &mut dyn Any).downcast_mut().expect("the mailbox is of this device");
        let _current = self.context.enter()?;
        // SAFETY: the lengths are equal. An earlier copy, perhaps on another stream, ends before this one starts, and
        // the mailbox waits for the event before it is read or freed.
        unsafe {
            call!(cuEventSynchronize(mailbox.filled))?;
            call!(cuMemcpyDtoHAsync_v2(mailbox.host, source.address(), source.bytes, self.stream))?;
            call!(cuEventRecord(mailbox.filled, self.stream))
        }
    }

    fn synchronize(&self) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the stream is valid.
        unsafe { call!(cuStreamSynchronize(self.stream)) }
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the stream is ours, and the driver frees it once its work is done.
            self.context.release(|| unsafe { sys::cuStreamDestroy_v2(self.stream) });
        }
    }
}

struct Graph {
    context: Arc<Context>,
    executable: sys::CUgraphExec,
}

// SAFETY: a graph can be launched from any one thread at a time.
unsafe impl Send for Graph {}

impl Recording for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and the driver frees it once its launches are done.
        self.context.release(|| unsafe { sys::cuGraphExecDestroy(self.executable) });
    }
}

/// Page-locked host memory, and an event that marks the last copy into it.
pub(super) struct PinnedMailbox {
    context: Arc<Context>,
    host: *mut c_void,
    bytes: usize,
    filled: sys::CUevent,
}

// SAFETY: it owns its memory and its event.
unsafe impl Send for PinnedMailbox {}

impl PinnedMailbox {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let _current = context.enter()?;
        let mut mailbox = Self { context: context.clone(), host: null_mut(), bytes, filled: null_mut() };
        // SAFETY: the pointers are to fields, and the zeros go into the memory that was just allocated.
        unsafe {
            call!(cuEventCreate(&mut mailbox.filled, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            call!(cuMemAllocHost_v2(&mut mailbox.host, bytes.max(1)))?;
            mailbox.host.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(mailbox)
    }
}

impl Mailbox for PinnedMailbox {
    fn collect(&mut self) -> Result<&[u8]> {
        let _current = self.context.enter()?;
        // SAFETY: after the event no copy is in flight, and another needs the mutable borrow that the slice holds.
        unsafe {
            call!(cuEventSynchronize(self.filled))?;
            Ok(std::slice::from_raw_parts(self.host.cast(), self.bytes))
        }
    }
}

impl Drop for PinnedMailbox {
    fn drop(&mut self) {
        // SAFETY: both are ours or null, which the driver refuses, and the last copy ends before the memory is freed.
        self.context.release(|| unsafe {
            sys::cuEventSynchronize(self.filled);
            sys::cuEventDestroy_v2(self.filled);
            sys::cuMemFreeHost(self.host)
        });
    }
}
