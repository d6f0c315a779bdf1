//! A Python function that `map` passes tensors through.

use std::any::Any;
use std::sync::Arc;

use pyo3::prelude::*;

use super::call::raised;
use super::lazy::Lazy;
use crate::error::Result;
use crate::tensor::Tensor;
use crate::tensor::mapped::{Function, FunctionRef};
use crate::text::quoted;

/// It takes a name and a `Lazy`, and gives a `Lazy`.
struct Callable(Py<PyAny>);

impl Function for Callable {
    fn call(&self, name: &str, tensor: &Tensor) -> Result<Tensor> {
        Python::attach(|py| {
            let result = self.0.bind(py).call1((name, Lazy::from(tensor.clone())));
            let result = result.and_then(|result| Ok(result.cast::<Lazy>()?.get().0.clone()));
            result.map_err(|error| raised(py, error, &format!("while mapping {}", quoted(name))))
        })
    }
}

pub(super) fn from_python(callable: Py<PyAny>) -> FunctionRef {
    Arc::new(Callable(callable))
}

pub(super) fn to_python(py: Python<'_>, function: &FunctionRef) -> Option<Py<PyAny>> {
    let Callable(callable) = (&**function as &dyn Any).downcast_ref()?;
    Some(callable.clone_ref(py))
}
