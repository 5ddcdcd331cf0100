//! Reads the layouts of a call's tensors through DLPack's exchange table, which needs no link to PyTorch.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ptr::NonNull,
    slice,
};

use pyo3::{
    ffi::PyObject,
    intern,
    prelude::*,
    types::{PyBytes, PyCapsule, PyTuple, PyType},
};

/// The version of DLPack whose structs these are.
const MAJOR_VERSION: u32 = 1;
/// No device asks for more.
pub const MOST_ALIGNMENT: u64 = 16;

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    dtype: [u16; 2],
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

/// Fills a [`Tensor`] that borrows from the object, or sets an exception and returns -1.
type Export = unsafe extern "C" fn(*mut PyObject, *mut Tensor) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    previous: *const Self,
    managed: [*const c_void; 3],
    export: Option<Export>,
}

/// A key that only equal layouts share, the addresses of the tensors, and whether any needs a gradient.
type Reading<'py> = (Bound<'py, PyBytes>, Vec<u64>, bool);

#[pyclass(frozen, module = "flashweld._native")]
pub struct LayoutReader {
    /// PyTorch has one from 2.10 on.
    export: Option<Export>,
    types: Vec<Py<PyType>>,
}

#[pymethods]
impl LayoutReader {
    /// Reads tensors of exactly these `types`, which share the table `exchange`.
    #[new]
    fn new(types: Vec<Py<PyType>>, exchange: Option<Bound<'_, PyCapsule>>) -> PyResult<Self> {
        let table = exchange.map(|capsule| capsule.pointer_checked(Some(c"dlpack_exchange_api"))).transpose()?;
        // SAFETY: a capsule of this name holds a static table, and every version of that starts with its number.
        let export = table.and_then(|table| unsafe {
            (table.cast::<u32>().read() == MAJOR_VERSION).then(|| table.cast::<Exchange>().as_ref().export)?
        });
        Ok(Self { export, types })
    }

    /// Each element is a tensor or `None`. There is no reading if one has another type, or DLPack cannot describe it.
    fn read<'py>(&self, tensors: &Bound<'py, PyTuple>) -> PyResult<Option<Reading<'py>>> {
        let py = tensors.py();
        let (mut key, mut addresses, mut needs_gradient) = (Vec::with_capacity(96), Vec::with_capacity(8), false);
        for tensor in tensors.iter_borrowed() {
            if tensor.is_none() {
                key.push(-1);
                continue;
            }
            let Some(address) = self.append(&tensor, &mut key) else { return Ok(None) };
            // DLPack does not say that a tensor is a negated view.
            let is_negated = tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
            key.push((address % MOST_ALIGNMENT * 2 + u64::from(is_negated)) as i64);
            addresses.push(address);
            needs_gradient = needs_gradient || tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
        }
        Ok(Some((PyBytes::new(py, bytemuck::cast_slice(&key)), addresses, needs_gradient)))
    }
}

impl LayoutReader {
    /// Adds a tensor's rank, device, type, shape and strides to `key`, and gives its address.
    fn append(&self, object: &Bound<'_, PyAny>, key: &mut Vec<i64>) -> Option<u64> {
        let is_known = self.types.iter().any(|known| known.as_ptr() == object.get_type_ptr().cast());
        let (export, mut tensor) = (self.export.filter(|_| is_known)?, MaybeUninit::uninit());
        // SAFETY: the object has a type of this table, and the GIL is held.
        if unsafe { export(object.as_ptr(), tensor.as_mut_ptr()) } != 0 {
            // The caller goes on to PyTorch's own accessors, which name the cause.
            drop(PyErr::take(object.py()));
            return None;
        }
        // SAFETY: the call succeeded.
        let Tensor { data, device, rank, dtype, shape, strides, byte_offset } = unsafe { tensor.assume_init() };
        key.extend([rank.into(), bytemuck::cast(device), bytemuck::cast::<_, u32>(dtype).into()] as [i64; 3]);
        for axes in [shape, strides] {
            // SAFETY: an array that is not null has `rank` elements, and no Python code has run since the call.
            key.extend_from_slice(unsafe { slice::from_raw_parts(NonNull::new(axes)?.as_ptr(), rank as usize) });
        }
        Some(data.addr() as u64 + byte_offset)
    }
}
