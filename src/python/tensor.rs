//! A tensor that has been read, and the calls that read them.

use std::ffi::{CStr, c_int};
use std::sync::Arc;

use dlpark::DlpackFlags;
use dlpark::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use once_cell::race::OnceBox;
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyTuple};

use super::call::{bytes_of, interruptibly};
use super::dlpack;
use super::exclusive::Exclusive;
use super::lazy::{Lazy, tensors};
use crate::format::dtype::{Dtype, Spec};
use crate::gpu_export::{self, Buffer, Device};
use crate::load::buffer::Address;
use crate::load::host;

/// A tensor in memory, for any DLPack consumer. On the host it is also a buffer.
#[pyclass(frozen, module = "safetfs")]
pub(super) struct Tensor {
    spec: Spec,
    buffer: Buffer,
    writable: bool,
    strides: OnceBox<Vec<isize>>,
}

fn wrap(tensors: Vec<crate::Tensor>, buffers: Vec<Buffer>, writable: bool) -> Vec<Tensor> {
    tensors
        .into_iter()
        .zip(buffers)
        .map(|(tensor, buffer)| Tensor::new(tensor.spec, buffer, writable))
        .collect()
}

#[pyfunction]
#[pyo3(signature = (lazies, mapped = false, writable = true, unaligned = false))]
pub(super) fn read(
    py: Python<'_>,
    lazies: Vec<PyRef<'_, Lazy>>,
    mapped: bool,
    writable: bool,
    unaligned: bool,
) -> PyResult<Vec<Tensor>> {
    let tensors = tensors(lazies);
    let mapped = mapped.then_some(host::Mapped { writable, unaligned });
    let buffers = interruptibly(py, |progress| host::load(&tensors, mapped, progress))?;
    Ok(wrap(tensors, buffers, writable))
}

#[pyclass(frozen, module = "safetfs._native")]
pub(super) struct Exporter(Exclusive<gpu_export::Exporter>);

#[pymethods]
impl Exporter {
    #[new]
    #[pyo3(signature = (device, host_memory = None))]
    fn new(py: Python<'_>, device: &str, host_memory: Option<&str>) -> PyResult<Self> {
        let host_memory = host_memory.map(crate::format::size::parse_size).transpose()?;
        let exporter = py.detach(|| gpu_export::Exporter::new(device.parse()?))?;
        Ok(Self(Exclusive::new(
            host_memory.into_iter().fold(exporter, gpu_export::Exporter::with_host_memory),
        )))
    }

    #[pyo3(signature = (lazies, pinned = false))]
    fn read(
        &self,
        py: Python<'_>,
        lazies: Vec<PyRef<'_, Lazy>>,
        pinned: bool,
    ) -> PyResult<Vec<Tensor>> {
        let tensors = tensors(lazies);
        let buffers = interruptibly(py, |progress| {
            self.0.with(|exporter| exporter.load(&tensors, pinned, progress))
        })?;
        Ok(wrap(tensors, buffers, true))
    }

    fn fill(
        &self,
        py: Python<'_>,
        lazies: Vec<PyRef<'_, Lazy>>,
        addresses: Vec<u64>,
        stream: usize,
    ) -> PyResult<()> {
        let jobs: Vec<_> = tensors(lazies).into_iter().zip(addresses).collect();
        interruptibly(py, |progress| {
            let go_on = |done, total| progress(done, total).is_ok();
            // SAFETY: the one caller passes new allocations of the right sizes, and their stream.
            self.0.with(|exporter| unsafe { exporter.to_addresses(&jobs, stream, go_on) })
        })
    }
}

impl Tensor {
    fn new(spec: Spec, buffer: Buffer, writable: bool) -> Self {
        Self { spec, buffer, writable, strides: OnceBox::new() }
    }

    fn gpu(&self) -> Option<Device> {
        match self.buffer.memory.place() {
            Address::Host(_) => None,
            Address::Cuda { index, .. } => Some(Device::Cuda(index)),
            Address::Metal { .. } => Some(Device::Metal),
        }
    }

    fn as_content(&self) -> crate::Tensor {
        crate::Tensor { spec: self.spec.clone(), content: Arc::new(self.buffer.clone()) }
    }

    fn copy_to(&self, py: Python<'_>, device: Option<Device>) -> PyResult<Buffer> {
        let source = [self.as_content()];
        let mut copies = interruptibly(py, |progress| match device {
            None => host::load(&source, None, progress),
            Some(device) => gpu_export::Exporter::new(device)?.load(&source, false, progress),
        })?;
        Ok(copies.remove(0))
    }
}

#[pymethods]
impl Tensor {
    /// The dtype as a header spells it, such as "BF16".
    #[getter]
    fn dtype(&self) -> &'static str {
        self.spec.dtype.name()
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.spec.shape)
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.buffer.nbytes()
    }

    /// The device: "cpu", "cuda:N" or "mps".
    #[getter]
    fn device(&self) -> String {
        self.gpu().map_or("cpu".to_owned(), |device| device.to_string())
    }

    /// The same memory as a vector of bytes.
    fn _bytes(&self) -> Self {
        Self::new(Spec::new(Dtype::U8, [self.nbytes()]), self.buffer.clone(), self.writable)
    }

    /// The same memory as a `Lazy`, which can be saved.
    fn _as_lazy(&self) -> Lazy {
        self.as_content().into()
    }

    /// A NumPy array of its dtype and shape, over the same memory unless that is a CUDA device's.
    fn numpy<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        let tensor = this.get();
        let (buffer, writable) = match tensor.gpu() {
            Some(Device::Cuda(_)) => (tensor.copy_to(py, None)?, true),
            _ => (tensor.buffer.clone(), tensor.writable),
        };
        let adapter = py.import("safetfs._frameworks")?.call_method1("get", ("np",))?;
        adapter.call_method1("wrap", (Self::new(tensor.spec.clone(), buffer, writable),))
    }

    fn __repr__(&self) -> String {
        format!("<safetfs.Tensor {} on {}>", self.spec, self.device())
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        dlpack::device(self.buffer.memory.place())
    }

    /// Exports a DLPack capsule. The data is complete before a Tensor exists, so `stream` needs no
    /// sync.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let own = self.__dlpack_device__();
        let device = match dl_device.unwrap_or(own) {
            wanted if wanted == own => self.gpu(),
            (1, 0) => None,
            (2, index @ 0..) => Some(Device::Cuda(index as u32)),
            (8, 0) => Some(Device::Metal),
            other => {
                return Err(PyBufferError::new_err(format!(
                    "cannot export to the device {other:?}"
                )));
            }
        };
        if device.is_none() && self.gpu().is_none() && stream.is_some_and(|stream| stream != -1) {
            return Err(PyValueError::new_err(
                "a tensor on the CPU has no streams: pass stream=None",
            ));
        }
        let is_versioned = max_version.is_some_and(|(major, _)| major >= 1);
        // A legacy capsule cannot say that its memory is read-only.
        let needs_copy = device != self.gpu() || !(self.writable || is_versioned);
        let (buffer, flags) = match copy {
            Some(false) if needs_copy => {
                return Err(PyBufferError::new_err("this export needs a copy"));
            }
            _ if needs_copy || copy == Some(true) => {
                (self.copy_to(py, device)?, DlpackFlags::IS_COPIED)
            }
            _ if self.writable => (self.buffer.clone(), DlpackFlags::empty()),
            _ => (self.buffer.clone(), DlpackFlags::READ_ONLY),
        };
        Ok(if is_versioned {
            dlpack::export::<DLManagedTensorVersioned>(&self.spec, buffer, flags)?
                .into_pyobject(py)?
        } else {
            dlpack::export::<DLManagedTensor>(&self.spec, buffer, flags)?.into_pyobject(py)?
        })
    }

    #[expect(clippy::needless_pass_by_value, reason = "PyO3's signature for this slot")]
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut pyo3::ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let tensor = this.get();
        let (Address::Host(address) | Address::Metal { contents: address, .. }) =
            tensor.buffer.memory.place()
        else {
            return Err(PyBufferError::new_err(format!("the tensor is on {}", tensor.device())));
        };
        // Whoever asks for a format gets the values, as NumPy does. Anyone else gets the bytes.
        let typed = pyo3::ffi::PyBUF_FORMAT | pyo3::ffi::PyBUF_ND;
        let format = (flags & typed == typed).then(|| {
            buffer_format(tensor.spec.dtype).ok_or_else(|| {
                let dtype = tensor.dtype();
                PyBufferError::new_err(format!(
                    "a buffer cannot hold {dtype}: use bytes(), or numpy.frombuffer"
                ))
            })
        });
        let format = format.transpose()?;
        let length = tensor.nbytes() as isize;
        let read_only = c_int::from(!tensor.writable);
        // SAFETY: Python gives a view to fill, which then holds `this` and so the memory.
        let status = unsafe {
            pyo3::ffi::PyBuffer_FillInfo(
                view,
                this.as_ptr(),
                address as *mut _,
                length,
                read_only,
                flags,
            )
        };
        if status != 0 {
            return Err(PyErr::fetch(this.py()));
        }
        if let Some(format) = format {
            // SAFETY: the view has been filled, and holds the tensor that these point into.
            let view = unsafe { &mut *view };
            view.format = format.as_ptr().cast_mut();
            view.itemsize = tensor.spec.dtype.width() as isize;
            view.ndim = tensor.spec.shape.len() as c_int;
            view.shape = tensor.spec.shape.as_ptr().cast::<isize>().cast_mut();
            view.strides =
                tensor.strides.get_or_init(|| strides_of(&tensor.spec).into()).as_ptr().cast_mut();
        }
        Ok(())
    }

    /// For a dtype or a device that a buffer cannot describe.
    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let options = [("copy", copy)].into_py_dict(this.py())?;
        this.py().import("numpy")?.call_method(
            "asarray",
            (Self::numpy(this)?, dtype),
            Some(&options),
        )
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        bytes_of(py, &self.as_content().content)
    }
}

/// The dtype as the `struct` module spells it.
fn buffer_format(dtype: Dtype) -> Option<&'static CStr> {
    Some(match dtype {
        Dtype::Bool => c"?",
        Dtype::U8 => c"B",
        Dtype::I8 => c"b",
        Dtype::U16 => c"H",
        Dtype::I16 => c"h",
        Dtype::U32 => c"I",
        Dtype::I32 => c"i",
        Dtype::U64 => c"L",
        Dtype::I64 => c"l",
        Dtype::F16 => c"e",
        Dtype::F32 => c"f",
        Dtype::F64 => c"d",
        Dtype::C64 => c"Zf",
        _ => return None,
    })
}

fn strides_of(spec: &Spec) -> Vec<isize> {
    let stride = |axis: usize| {
        spec.shape[axis + 1..].iter().fold(spec.dtype.width(), |it, &size| it.saturating_mul(size))
    };
    (0..spec.shape.len()).map(|axis| stride(axis) as isize).collect()
}
