//! NVRTC, loaded from a path. cudarc's bindings can load it only by name, which does not find PyPI's wheels.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    path::Path,
    ptr::{null, null_mut},
};

use libloading::Library;

type Handle = *mut c_void;
type SizeOf = unsafe extern "C" fn(Handle, *mut usize) -> c_int;
type CopyOut = unsafe extern "C" fn(Handle, *mut u8) -> c_int;
type Strings = *const *const c_char;

pub(super) struct Nvrtc {
    version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int,
    architecture_count: unsafe extern "C" fn(*mut c_int) -> c_int,
    architectures: unsafe extern "C" fn(*mut u32) -> c_int,
    create: unsafe extern "C" fn(*mut Handle, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile: unsafe extern "C" fn(Handle, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Handle) -> c_int,
    log: (SizeOf, CopyOut),
    cubin: (SizeOf, CopyOut),
    ptx: (SizeOf, CopyOut),
}

impl Nvrtc {
    /// Loads NVRTC, after the library of built-in functions that it later asks for by name.
    pub fn load(library: &Path, builtins: Option<&Path>) -> Result<Self, libloading::Error> {
        // SAFETY: these are NVIDIA's libraries, whose initializers are sound, and each field has the type that
        // nvrtc.h gives its symbol. The libraries are never unloaded, so the pointers stay valid.
        unsafe {
            if let Some(builtins) = builtins {
                std::mem::forget(Library::new(builtins)?);
            }
            let library = std::mem::ManuallyDrop::new(Library::new(library)?);
            Ok(Self {
                version: *library.get("nvrtcVersion")?,
                architecture_count: *library.get("nvrtcGetNumSupportedArchs")?,
                architectures: *library.get("nvrtcGetSupportedArchs")?,
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                ptx: (*library.get("nvrtcGetPTXSize")?, *library.get("nvrtcGetPTX")?),
            })
        }
    }

    /// The major and minor version.
    pub fn version(&self) -> (u32, u32) {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to integers.
        unsafe { (self.version)(&mut major, &mut minor) };
        (major as u32, minor as u32)
    }

    /// The compute capabilities, times ten, that it compiles for.
    pub fn architectures(&self) -> Vec<u32> {
        let mut count = 0;
        // SAFETY: the first call says how many integers the second writes.
        unsafe {
            (self.architecture_count)(&mut count);
            let mut known = vec![0; count as usize];
            (self.architectures)(known.as_mut_ptr());
            known
        }
    }

    /// Returns a cubin or PTX with the compiler's remarks, or its errors.
    pub fn compile(&self, source: &str, options: &[String], cubin: bool) -> Result<(Vec<u8>, String), String> {
        let text = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let source = text(source)?;
        let options = options.iter().map(|option| text(option)).collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = null_mut();
        // SAFETY: the strings end with zeros and outlive the calls. The program is used only between its creation
        // and its destruction, and each output is copied into as many bytes as NVRTC said that it has.
        unsafe {
            let status = (self.create)(&mut program, source.as_ptr(), null(), 0, null(), null());
            if status != 0 {
                return Err(format!("NVRTC could not start (error {status})"));
            }
            let output = |(size_of, copy_out): (SizeOf, CopyOut)| {
                let mut size = 0;
                size_of(program, &mut size);
                let mut bytes = vec![0; size];
                copy_out(program, bytes.as_mut_ptr());
                bytes
            };
            let status = (self.compile)(program, pointers.len() as c_int, pointers.as_ptr());
            let log = String::from_utf8_lossy(&output(self.log)).trim_end_matches('\0').to_owned();
            let result = match status {
                0 => Ok((output(if cubin { self.cubin } else { self.ptx }), log)),
                _ => Err(format!("NVRTC error {status}: {log}")),
            };
            (self.destroy)(&mut program);
            result
        }
    }
}
