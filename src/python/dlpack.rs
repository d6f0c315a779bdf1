//! DLPack, in both directions. dlpark owns the capsules and their deleters.

use std::sync::Arc;

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType};
use dlpark::metadata::Dynamic;
use dlpark::python::from_dlpack;
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::foreign::foreign;
use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec, any_block};
use crate::gpu_export::{Buffer, cuda};
use crate::load::buffer::{Address, Memory};
use crate::load::host::Held;
use crate::tensor::Tensor;

fn data_type(dtype: Dtype) -> Option<DLDataType> {
    let code = match dtype {
        Dtype::Bool => Code::BOOL,
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => Code::UINT,
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Code::INT,
        Dtype::F16 | Dtype::F32 | Dtype::F64 => Code::FLOAT,
        Dtype::BF16 => Code::BFLOAT,
        Dtype::C64 => Code::COMPLEX,
        Dtype::F8E5M2 => Code::FLOAT8_E5M2,
        Dtype::F8E4M3 => Code::FLOAT8_E4M3FN,
        Dtype::F8E8M0 => Code::FLOAT8_E8M0FNU,
        Dtype::F8E4M3Fnuz => Code::FLOAT8_E4M3FNUZ,
        Dtype::F8E5M2Fnuz => Code::FLOAT8_E5M2FNUZ,
        Dtype::F4 => Code::FLOAT4_E2M1FN,
        Dtype::F6E2M3 | Dtype::F6E3M2 | any_block!() => return None,
    };
    // torch takes F4 only as pairs.
    Some(DLDataType {
        code,
        bits: dtype.bits() as u8,
        lanes: if dtype == Dtype::F4 { 2 } else { 1 },
    })
}

/// The DLPack device type and id. Pinned memory counts as CPU, since torch refuses `kDLCUDAHost`.
pub(super) fn device(place: Address) -> (u32, i32) {
    match place {
        Address::Host(_) => (DLDeviceType::CPU.0, 0),
        Address::Cuda { index, .. } => (DLDeviceType::CUDA.0, index as i32),
        Address::Metal { .. } => (DLDeviceType::METAL.0, 0),
    }
}

fn refusal(cause: impl std::fmt::Display) -> PyErr {
    PyBufferError::new_err(cause.to_string())
}

/// Wraps `buffer` as a DLPack tensor, which keeps it alive until its deleter is called.
pub(super) fn export<M: ManagedTensorBase>(
    spec: &Spec,
    buffer: Buffer,
    flags: DlpackFlags,
) -> PyResult<Managed<M>> {
    let dtype = data_type(spec.dtype)
        .ok_or_else(|| refusal(format!("{} has no agreed packing", spec.dtype)))?;
    let mut shape = spec.shape.to_vec();
    if let Some(last) = shape.last_mut() {
        if !last.is_multiple_of(dtype.lanes.into()) {
            return Err(refusal(format!("{spec} has an odd last axis, so its pairs span rows")));
        }
        *last /= u64::from(dtype.lanes);
    }
    let (kind, device_id) = device(buffer.memory.place());
    let data = buffer.handle();
    let mut tensor =
        Dynamic::compact(shape).prepare_as::<M>().map_err(refusal)?.initialize(Box::new(buffer));
    tensor
        .set_data(data as *mut _)
        .set_dtype(dtype)
        .set_device(DLDevice { device_type: DLDeviceType(kind), device_id });
    // SAFETY: the fields describe the buffer that the tensor owns, and the caller's flags are true.
    unsafe {
        tensor.set_flags_unchecked(flags);
        Ok(tensor.finish())
    }
}

/// A producer's CUDA memory, valid until its deleter is dropped.
struct OnGpu {
    context: Arc<cuda::Context>,
    index: u32,
    held: Held<dlpark::AllocationDeleter>,
}

impl Memory for OnGpu {
    fn place(&self) -> Address {
        Address::Cuda { index: self.index, address: self.held.address as u64 }
    }

    unsafe fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: the caller keeps the range within the producer's tensor.
        unsafe { self.context.download(self.held.address as u64 + offset, out) }
    }
}

pub(super) fn import(producer: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    // Call `__dlpack__` itself, where a producer refuses what a capsule cannot express, such as a
    // lazily conjugated view.
    let options = PyDict::new(producer.py());
    options.set_item("max_version", (1, 1))?;
    let capsule = producer.call_method("__dlpack__", (), Some(&options)).or_else(|error| {
        let is_legacy = error.is_instance_of::<pyo3::exceptions::PyTypeError>(producer.py());
        if is_legacy { producer.call_method0("__dlpack__") } else { Err(error) }
    })?;
    let imported = from_dlpack(capsule.as_borrowed(), None, None)?;
    let view = imported.validate().map_err(refusal)?;
    let theirs = view.dtype();
    let device = view.device();
    let parts = |each: DLDataType| (each.code.0, each.bits, each.lanes);
    let dtype =
        Dtype::ALL.iter().find(|&&dtype| data_type(dtype).map(parts) == Some(parts(theirs)));
    let &dtype = dtype.ok_or_else(|| {
        Error::invalid(format!("a checkpoint cannot hold the DLPack type {theirs:?}"))
    })?;
    let mut shape: Vec<_> = view.shape().iter().map(|&size| size as u64).collect();
    shape.last_mut().into_iter().for_each(|last| *last *= u64::from(theirs.lanes));
    let strides = view.strides().filter(|_| !view.is_compact().unwrap_or(false));
    let strides: Option<Vec<_>> =
        strides.map(|all| all.iter().map(|each| each * dtype.bits() as i64 / 8).collect());
    let first = view.data_ptr() as usize + view.byte_offset() as usize;

    let index = device.device_id as u32;
    let context = match device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => None,
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Some(producer.py().detach(|| {
            let context = cuda::Context::open(index)?;
            context.wait_for_all().map(|()| context)
        })?),
        other => {
            let message = format!("cannot read a tensor on DLPack device type {}", other.0);
            return Err(Error::invalid(message).with_hint("move it to the CPU first").into());
        }
    };
    let memory = |below: u64| -> Arc<dyn Memory> {
        let held = Held { address: first - below as usize, _owner: imported.into_deleter() };
        match context {
            Some(context) => Arc::new(OnGpu { context, index, held }),
            None => Arc::new(held),
        }
    };
    // SAFETY: a producer keeps the tensor that it describes valid until its deleter is dropped.
    Ok(unsafe { foreign(Spec::new(dtype, shape), strides.as_deref(), false, memory) }?)
}
