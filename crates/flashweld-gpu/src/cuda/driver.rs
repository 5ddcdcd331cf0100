//! The driver's context, memory and modules, each freed when it is dropped.

use std::{
    ffi::{CStr, CString},
    ptr::null_mut,
    sync::Arc,
};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute, CUresult};
use flashweld_core::{Error, Result, backend::Memory};

use super::{MIN_CAPABILITY, compiler::Compiled};
use crate::kernels::{Program, operands::Argument};

const MIN_DRIVER_MAJOR: u32 = 12;
const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// Calls the driver, and makes an error of anything but success. The caller's `unsafe` block covers the call.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(super) use call;

pub(super) fn check(call: &'static str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        status => Err(Error::Driver { call, reason: format!("{status:?}") }),
    }
}

/// A GPU's primary context.
pub(super) struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
    pub name: String,
    /// The compute capability times ten.
    pub capability: u32,
    pub driver_major: u32,
    pub processors: usize,
    pub shared_bytes: usize,
}

// SAFETY: the driver's handles can be used from any thread, and its calls are thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Keeps a context current, and then gives the thread back the one that it had.
pub(super) struct Current(());

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: `Context::enter` pushed a context on this thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

impl Context {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let no_device = |reason| Error::NoDevice { kind: "cuda", reason };
        let unusable = |reason| Error::Unusable { device: format!("CUDA GPU {ordinal}"), reason };
        // SAFETY: the driver is used only once it is known to be there, and each pointer is to a local of the type
        // and size that the call fills.
        unsafe {
            if libloading::Library::new(LIBRARY).is_err() {
                return Err(no_device("NVIDIA's driver (libcuda) is not installed".into()));
            }
            match sys::cuInit(0) {
                CUresult::CUDA_SUCCESS => {}
                CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => {
                    return Err(no_device("NVIDIA's driver sees no GPU".into()));
                }
                status => return Err(unusable(format!("the driver does not start ({status:?})"))),
            }
            let (mut version, mut count, mut device) = (0, 0, 0);
            call!(cuDriverGetVersion(&mut version))?;
            let driver_major = version as u32 / 1000;
            if driver_major < MIN_DRIVER_MAJOR {
                return Err(unusable(format!(
                    "its driver is for CUDA {driver_major}, and {MIN_DRIVER_MAJOR} is needed"
                )));
            }
            call!(cuDeviceGetCount(&mut count))?;
            if ordinal >= count as usize {
                return Err(no_device(format!("GPU {ordinal} was asked for, and there are {count}")));
            }
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            let attribute = |attribute| {
                let mut value = 0;
                call!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as usize)
            };
            let capability = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            if capability < MIN_CAPABILITY as usize {
                return Err(unusable(format!("it is sm_{capability}, and the kernels need sm_{MIN_CAPABILITY}")));
            }
            let processors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
            let shared_bytes = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
            let mut name = [0; 256];
            call!(cuDeviceGetName(name.as_mut_ptr(), name.len() as i32 - 1, device))?;
            let name = CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned();
            let mut handle = null_mut();
            call!(cuDevicePrimaryCtxRetain(&mut handle, device)).map_err(|error| unusable(error.to_string()))?;
            Ok(Arc::new(Self {
                device,
                handle,
                name,
                capability: capability as u32,
                driver_major,
                processors,
                shared_bytes,
            }))
        }
    }

    pub fn enter(&self) -> Result<Current> {
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxPushCurrent_v2(self.handle)) }.map(|()| Current(()))
    }

    /// The free bytes, and all of them.
    pub fn memory(&self) -> Result<[usize; 2]> {
        let (_current, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: each pointer is to a local.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| [free, total])
    }

    /// Frees something in this context. A failure means that the context is lost, and everything in it too.
    pub fn release(&self, free: impl FnOnce() -> CUresult) {
        if let Ok(_current) = self.enter() {
            free();
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: `open` retained it once, and whatever lives in it holds the `Arc`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// Device memory of our own.
pub(super) struct Allocation {
    context: Arc<Context>,
    address: u64,
}

/// The calling thread's own stream, which does not wait for work on others.
const PER_THREAD_STREAM: sys::CUstream = 2 as sys::CUstream;

impl Allocation {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let _current = context.enter()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        let status = unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) };
        if status != CUresult::CUDA_SUCCESS {
            let [free, total] = context.memory()?;
            if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY || bytes > total {
                return Err(Error::OutOfMemory { device: context.name.clone(), requested: bytes, free: Some(free) });
            }
        }
        check("cuMemAlloc", status)?;
        Ok(Self { context: context.clone(), address })
    }

    /// Zeroes its `bytes`, and waits.
    pub fn clear(&self, bytes: usize) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the allocation has this size, and nothing else uses it yet.
        unsafe {
            call!(cuMemsetD8Async(self.address, 0, bytes, PER_THREAD_STREAM))?;
            call!(cuStreamSynchronize(PER_THREAD_STREAM))
        }
    }

    /// Copies in its contents from `offset` on, and waits.
    pub fn fill(&self, offset: usize, contents: &[u8]) -> Result<()> {
        let _current = self.context.enter()?;
        let target = self.address + offset as u64;
        // SAFETY: the allocation holds these bytes, and nothing else uses them yet.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(target, contents.as_ptr().cast(), contents.len(), PER_THREAD_STREAM))?;
            call!(cuStreamSynchronize(PER_THREAD_STREAM))
        }
    }
}

impl Memory for Allocation {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemAlloc`, and `cuMemFree` waits for work that still uses it.
        self.context.release(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Another framework's memory.
pub(super) struct Foreign(pub u64);

impl Memory for Foreign {
    fn address(&self) -> u64 {
        self.0
    }
}

/// A loaded kernel.
pub(super) struct Function {
    context: Arc<Context>,
    module: sys::CUmodule,
    pub handle: sys::CUfunction,
    pub arguments: Vec<Argument>,
    pub units: u32,
    pub shared_bytes: u32,
}

// SAFETY: a loaded module is immutable, and can be launched from any thread.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    pub fn load(
        context: &Arc<Context>,
        program: &dyn Program,
        Compiled { arguments, shared_bytes, image }: Compiled,
    ) -> Result<Self> {
        let _current = context.enter()?;
        let name = CString::new(program.name()).expect("kernel names are identifiers");
        let mut module = null_mut();
        // SAFETY: the image is NVRTC's whole output, and the other pointers are to locals.
        unsafe {
            call!(cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
            let mut function = Self {
                context: context.clone(),
                module,
                handle: null_mut(),
                arguments,
                units: program.units() as u32,
                shared_bytes: shared_bytes as u32,
            };
            call!(cuModuleGetFunction(&mut function.handle, module, name.as_ptr()))?;
            let set = |attribute, value| call!(cuFuncSetAttribute(function.handle, attribute, value));
            set(CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as i32)?;
            if context.capability >= 90 {
                // Two kernels share a multiprocessor only if they divide its memory between L1 and shared alike.
                set(CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            }
            Ok(function)
        }
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: no plan or graph holds it any more, and unloading waits for launches that still run.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.module) });
    }
}
