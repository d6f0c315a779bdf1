//! Writing checkpoints.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::call::interruptibly;
use super::exclusive::Exclusive;
use super::lazy::Lazy;
use crate::error::Result;
use crate::format::metadata::Metadata;
use crate::load::fill;
use crate::mount::options::parse_size;
use crate::tensor::checked::{Slices, verify};
use crate::tensor::content::ContentRef;
use crate::write::serialize::canonical;
use crate::write::{save, writer};

type Pairs = Option<Vec<(String, String)>>;
pub(super) type Named<'py> = Vec<(String, PyRef<'py, Lazy>)>;

fn file_of(tensors: &Named<'_>, metadata: Pairs) -> Result<ContentRef> {
    let tensors = tensors.iter().map(|(name, lazy)| (name.as_str(), &lazy.0));
    canonical(metadata.map(Metadata::from_iter).as_ref(), tensors)
}

#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
pub(super) fn serialize<'py>(
    py: Python<'py>,
    tensors: Named<'_>,
    metadata: Pairs,
) -> PyResult<Bound<'py, PyBytes>> {
    let file = file_of(&tensors, metadata)?;
    PyBytes::new_with(py, file.len() as usize, |bytes| {
        let job = [(&file, bytes.as_mut_ptr() as usize)];
        // SAFETY: the object has the file's length, and Python has not been given it yet.
        interruptibly(py, |progress| unsafe { fill::read(&job, progress) })?;
        interruptibly(py, |progress| verify([&file], Slices::Verified, progress))
    })
}

#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
pub(super) fn serialize_file(
    py: Python<'_>,
    tensors: Named<'_>,
    path: PathBuf,
    metadata: Pairs,
) -> PyResult<()> {
    let file = file_of(&tensors, metadata)?;
    interruptibly(py, |progress| save::save(&path, file, progress))
}

#[pyclass(frozen, module = "safetfs._native")]
pub(super) struct Writer(Exclusive<writer::Writer>);

#[pymethods]
impl Writer {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, max_shard_size: Option<&str>) -> PyResult<Self> {
        let size = max_shard_size.map(parse_size).transpose()?;
        Ok(Self(Exclusive::new(py.detach(move || writer::Writer::new(&path, size))?)))
    }

    fn add(&self, py: Python<'_>, name: String, tensor: &Lazy) -> PyResult<()> {
        interruptibly(py, |progress| self.0.with(|writer| writer.add(name, &tensor.0, progress)))
    }

    fn finish(&self, py: Python<'_>, metadata: Pairs) -> PyResult<()> {
        let metadata = metadata.map(Metadata::from_iter);
        interruptibly(py, |progress| self.0.with(|writer| writer.finish(metadata, progress)))
    }
}
