//! A tensor that has not been read.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};

use super::foreign::foreign;
use super::permit::LoadPermit;
use super::planned::Planned;
use super::{call, dlpack};
use crate::check::Allow;
use crate::edit::float_dtype;
use crate::format::dtype::Spec;
use crate::load::host::Held;
use crate::plan::{Operation, Plan};
use crate::tensor::Tensor;
use crate::tensor::index::Item;
use crate::tensor::overflow::Overflow;
use crate::tensor::strided::Axis;

#[pyclass(frozen, module = "safetfs._native")]
pub(super) struct Lazy(pub Tensor, Plan);

impl From<Tensor> for Lazy {
    fn from(tensor: Tensor) -> Self {
        Self(tensor, Plan::default())
    }
}

impl Lazy {
    pub fn planned(&self) -> Planned {
        Planned::of_tensor(&self.0, &self.1)
    }

    pub fn of(planned: Planned) -> PyResult<Self> {
        Ok(Self(planned.value.tensor()?.clone(), planned.plan))
    }

    pub fn by(operation: Operation, input: Planned) -> PyResult<Self> {
        Self::of(Planned::by(operation, &[input])?.0)
    }
}

pub(super) fn tensors(lazies: Vec<PyRef<'_, Lazy>>) -> Vec<Tensor> {
    lazies.into_iter().map(|lazy| lazy.0.clone()).collect()
}

fn item(value: &Bound<'_, PyAny>) -> PyResult<Item> {
    // Saturating, as Python's own slices are.
    let integer = |value: &Bound<'_, PyAny>| {
        let value = value.py().import("operator")?.call_method1("index", (value,))?;
        value.extract().or_else(|_| PyResult::Ok(if value.gt(0)? { i64::MAX } else { i64::MIN }))
    };
    if let Ok(slice) = value.cast::<PySlice>() {
        let bound = |name| {
            Some(slice.getattr(name)?)
                .filter(|bound| !bound.is_none())
                .map(|b| integer(&b))
                .transpose()
        };
        return Ok(Item::Range {
            start: bound("start")?,
            stop: bound("stop")?,
            step: bound("step")?,
        });
    }
    Ok(match value {
        _ if value.is_none() => Item::NewAxis,
        _ if value.is(value.py().Ellipsis()) => Item::Ellipsis,
        _ => Item::At(integer(value)?),
    })
}

#[pymethods]
impl Lazy {
    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        Ok(py.detach(|| Tensor::open(path))?.decoded().into())
    }

    /// Wraps the array at `address` without copying. The caller guarantees that `owner` keeps it
    /// alive.
    #[staticmethod]
    #[pyo3(signature = (owner, address, dtype, shape, strides = None, big_endian = false))]
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
    fn borrow(
        owner: Py<PyAny>,
        address: usize,
        dtype: &str,
        shape: Vec<u64>,
        strides: Option<Vec<i64>>,
        big_endian: bool,
    ) -> PyResult<Self> {
        let memory =
            |below: u64| Arc::new(Held { address: address - below as usize, _owner: owner }) as _;
        let spec = Spec::new(call::dtype(dtype)?, shape);
        // SAFETY: this module is private, and the package passes only what an array says of itself.
        Ok(unsafe { foreign(spec, strides.as_deref(), big_endian, memory) }?.into())
    }

    #[staticmethod]
    fn from_dlpack(producer: &Bound<'_, PyAny>) -> PyResult<Self> {
        dlpack::import(producer).map(Self::from)
    }

    /// A scalar with these bytes, as a literal in a plan.
    #[staticmethod]
    fn of_bytes(data: &[u8], dtype: &str) -> PyResult<Self> {
        let spec = Spec::new(call::dtype(dtype)?, []);
        spec.check_length(data.len() as u64).map_err(|defect| defect.about("a number"))?;
        Ok(Self::from(Tensor::literal(spec.dtype, &[], data)).as_literal())
    }

    /// This tensor as a literal in a plan, so that it can be pickled. It must be in memory and
    /// never change.
    fn as_literal(&self) -> Self {
        Self(self.0.clone(), Plan::of_literal(&self.0))
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn shape(&self) -> &[u64] {
        self.0.shape()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.nbytes()
    }

    /// An estimate of what reading it costs, in bytes.
    #[getter]
    fn cost(&self) -> u64 {
        self.0.content.cost(0, self.0.nbytes())
    }

    fn select(&self, index: &Bound<'_, PyTuple>) -> PyResult<Self> {
        let items = index.iter().map(|value| item(&value)).collect::<PyResult<Vec<_>>>()?;
        Self::by(Operation::Slice(items), self.planned())
    }

    /// Advanced indexing. Each axis is a count and a stride, from an index that the caller has
    /// checked.
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
    fn gather(
        &self,
        py: Python<'_>,
        shape: Vec<u64>,
        before: Vec<(u64, i64)>,
        picks: PyBuffer<i64>,
        after: Vec<(u64, i64)>,
    ) -> PyResult<Self> {
        let [before, after] = [before, after]
            .map(|axes| axes.into_iter().map(|(count, stride)| Axis { count, stride }).collect());
        let gather = Operation::Gather { shape, before, picks: picks.to_vec(py)?.into(), after };
        py.detach(|| Self::by(gather, self.planned()))
    }

    /// Runs the operation that `json` describes on `inputs`.
    #[staticmethod]
    fn made_by(py: Python<'_>, json: &str, inputs: Vec<PyRef<'_, Self>>) -> PyResult<Self> {
        let operation = call::from_json(json)?;
        let inputs: Vec<_> = inputs.into_iter().map(|input| input.planned()).collect();
        Self::of(py.detach(|| Planned::by(operation, &inputs))?.0)
    }

    /// What has to be held while it is read.
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
    fn permit(&self, allow: Vec<String>) -> PyResult<LoadPermit> {
        let is_allowed = Allow::parse(&allow)?.non_finite;
        Ok(LoadPermit::of(is_allowed.then(|| self.0.overflows().into_iter().collect())))
    }

    fn unpacked(&self) -> PyResult<Self> {
        Self::by(Operation::Unpack, self.planned())
    }

    fn packed(&self) -> PyResult<Self> {
        Self::by(Operation::Pack, self.planned())
    }

    /// With a `name`, a value that overflows is an error about that tensor.
    fn cast(&self, dtype: &str, name: Option<&str>) -> PyResult<Self> {
        let dtype = float_dtype(dtype)?;
        Ok(self.0.cast(dtype, name.map(Overflow::of)).into())
    }
}
