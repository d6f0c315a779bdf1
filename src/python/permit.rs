//! Holding what a caller allows for the length of a load.

use pyo3::prelude::*;

use crate::tensor::overflow::Permit;

/// Lets a load go on despite what the caller allows, until it is closed.
#[pyclass(module = "safetfs._native")]
pub(super) struct LoadPermit {
    permit: Option<Permit>,
    #[pyo3(get)]
    non_finite: bool,
}

#[pymethods]
impl LoadPermit {
    fn close(&mut self) {
        self.permit = None;
    }
}

impl LoadPermit {
    pub fn of(permit: Option<Permit>) -> Self {
        Self { non_finite: permit.is_some(), permit }
    }
}
