//! Editing a checkpoint and saving the result, as `safetfs convert` does.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;

use super::call::interruptibly;
use super::saving::Named;
use super::source::Source;
use crate::checkpoint::Checkpoint;
use crate::edit::{
    self, Assign, Blend, Cast, Dequantize, Glob, Limits, Lora, Other, Partner, Rename, Select,
    SetMetadata,
};
use crate::error::{Error, Result};
use crate::mount::options::parse_size;
use crate::staging::{self, Conversion};
use crate::write::target::Target;

#[pyclass(frozen, module = "safetfs._native")]
pub(super) struct Edit(Box<dyn edit::Edit>);

fn limits(only: Vec<String>, except: Vec<String>) -> Result<Limits> {
    let globs =
        |texts: Vec<String>| texts.iter().map(|text| Glob::new(text)).collect::<Result<_>>();
    Ok(Limits { only: globs(only)?, except: globs(except)? })
}

/// A checkpoint to mix in, with its weight.
type Mixed<'py> = (PyRef<'py, Source>, Option<f64>);

fn other((source, weight): Mixed<'_>, limits: Limits) -> Other {
    let checkpoint = source.0.clone();
    let at =
        checkpoint.folder.as_ref().or(checkpoint.origin.files().first().map(|it| it.location()));
    let name = at.map_or_else(|| "the other checkpoint".to_owned(), ToString::to_string);
    Other { partner: Partner::new(name, || Ok(checkpoint)), weight, limits }
}

#[pymethods]
impl Edit {
    #[staticmethod]
    fn select(only: Vec<String>, exclude: Vec<String>) -> PyResult<Self> {
        Ok(Self(Box::new(Select(limits(only, exclude)?))))
    }

    #[staticmethod]
    fn rename(pattern: &str, new: &str) -> PyResult<Self> {
        Ok(Self(Box::new(Rename::new(pattern, new)?)))
    }

    #[staticmethod]
    fn cast(dtype: &str, only: Vec<String>, exclude: Vec<String>) -> PyResult<Self> {
        Ok(Self(Box::new(Cast::new(dtype, limits(only, exclude)?)?)))
    }

    #[staticmethod]
    fn dequantize(dtype: &str) -> PyResult<Self> {
        Ok(Self(Box::new(Dequantize::new(dtype)?)))
    }

    #[staticmethod]
    fn lora(adapter: Mixed<'_>, only: Vec<String>, exclude: Vec<String>) -> PyResult<Self> {
        let Other { partner, weight, limits } = other(adapter, limits(only, exclude)?);
        Ok(Self(Box::new(Lora { adapter: partner, weight, limits })))
    }

    #[staticmethod]
    fn blend(others: Vec<Mixed<'_>>, only: Vec<String>, exclude: Vec<String>) -> PyResult<Self> {
        let limits = limits(only, exclude)?;
        let others = others.into_iter().map(|mixed| other(mixed, limits.clone()));
        Ok(Self(Box::new(Blend::new(others.collect())?)))
    }

    #[staticmethod]
    fn assign(tensors: Named<'_>) -> Self {
        let tensors = tensors.into_iter().map(|(name, lazy)| (name, lazy.0.clone()));
        Self(Box::new(Assign(tensors.collect())))
    }

    #[staticmethod]
    fn set_metadata(pairs: Vec<(String, Option<String>)>) -> Self {
        Self(Box::new(SetMetadata(pairs)))
    }

    /// The result, and the warnings.
    fn apply(&self, py: Python<'_>, source: &Source) -> PyResult<(Source, Vec<String>)> {
        Ok(py.detach(|| {
            let warnings = RefCell::new(Vec::new());
            let edited = source.0.edited(&*self.0, &|text| warnings.borrow_mut().push(text.into()));
            edited.map(|edited| (Source(edited), warnings.take()))
        })?)
    }
}

/// The same checkpoint with its companions, which edits and outputs need. With none, an empty one.
#[pyfunction]
pub(super) fn whole_model(py: Python<'_>, source: Option<&Source>) -> PyResult<Source> {
    let whole = |source: &Source| py.detach(|| Checkpoint::clone(&source.0).with_companions(&[]));
    Ok(Source(Arc::new(source.map(whole).transpose()?.unwrap_or_else(Checkpoint::empty))))
}

/// Returns the warnings.
#[pyfunction]
pub(super) fn convert(
    py: Python<'_>,
    source: &Source,
    out: PathBuf,
    max_shard_size: Option<&str>,
    force: bool,
) -> PyResult<Vec<String>> {
    let size = max_shard_size.map(parse_size).transpose()?;
    let done = interruptibly(py, move |progress| {
        let (conversion, mut mistakes) = (Conversion::new(&out, size, force, None)?, Vec::new());
        conversion.finish_interrupted(&|_| {})?;
        conversion.check(&source.0, &mut mistakes);
        Error::all(mistakes)?;
        conversion.run(&source.0, progress)
    })?;
    let check_signals = || {
        py.check_signals().inspect_err(|error| {
            let _ = error.add_note(py, "The checkpoint was saved before this.");
        })
    };
    // Ctrl-C during the last steps shows only now. The record then stays, to stop a second save.
    if done.is_in_place {
        check_signals()?;
    }
    let mut warnings = done.outcome.warnings.clone();
    warnings.extend(py.detach(|| done.conclude()));
    check_signals().map(|()| warnings)
}

/// Removes the record that a mount's commit in place has left.
#[pyfunction]
pub(super) fn accept_commit(py: Python<'_>, out: PathBuf) -> PyResult<()> {
    Ok(py.detach(move || staging::recover(&Target::new(&out, None, false)?, false, &|_| {}))?)
}
