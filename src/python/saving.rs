//! Writing checkpoints.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::call::{bytes_of, interruptibly};
use super::exclusive::Exclusive;
use super::lazy::Lazy;
use crate::error::Result;
use crate::format::metadata::Metadata;
use crate::format::size::parse_size;
use crate::output::files::Output;
use crate::output::format::safetensors::serialize::canonical;
use crate::output::sink::LocalSink;
use crate::output::target::Target;
use crate::output::writer;
use crate::tensor::content::ContentRef;

type Pairs = Option<Vec<(String, String)>>;
type Named<'py> = Vec<(String, PyRef<'py, Lazy>)>;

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
    bytes_of(py, &file_of(&tensors, metadata)?)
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
    interruptibly(py, |progress| {
        Output::of_file(file).write_to(&mut LocalSink::beside(Target::file(&path)?), progress)
    })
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
