//! An open checkpoint.

use std::os::fd::{BorrowedFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::call;
use super::call::abandonably;
use super::lazy::Lazy;
use super::permit::LoadPermit;
use super::planned::Planned;
use crate::check::{self, Allow, Form};
use crate::checkpoint::Checkpoint;
use crate::container;
use crate::edit::{Input, NameFilter, Role, cast_targets, float_dtype, renamable_names};
use crate::error::{Context, Error, Result};
use crate::format::json;
use crate::gpu_export::Buffer;
use crate::load::host::Held;
use crate::model::Model;
use crate::plan::{Operation, Plan};
use crate::source::OpenSettings;
use crate::storage::{self, RemoteOptions, local};
use crate::tensor::content::ContentRef;
use crate::text::{counted, in_units, nearest, quoted, shown};

#[pyclass(frozen, module = "safetfs._native")]
pub(super) struct Source(pub Arc<Checkpoint>, Plan);

/// How a source is to be opened.
#[derive(FromPyObject)]
struct Opening {
    variant: Option<String>,
    ranks: Option<u32>,
    anonymous: bool,
}

impl Source {
    fn unplanned(checkpoint: impl Into<Arc<Checkpoint>>) -> Self {
        Self(checkpoint.into(), Plan::default())
    }

    pub fn planned(&self) -> Planned {
        Planned::of_checkpoint(&self.0, &self.1)
    }

    pub fn of(planned: Planned) -> Result<Self> {
        Ok(Self(planned.value.checkpoint()?.clone(), planned.plan))
    }

    fn open(
        py: Python<'_>,
        paths: Vec<PathBuf>,
        role: Role,
        Opening { variant, ranks, anonymous }: Opening,
    ) -> PyResult<Self> {
        let is_remote = paths.iter().any(|path| storage::scheme_of(path).is_some());
        let open = move || {
            let remote = RemoteOptions { anonymous, ..RemoteOptions::default() };
            let settings = OpenSettings { variant: variant.clone(), ranks, remote };
            let opened = Arc::new(role.open(&paths, &settings)?);
            let lasting = |path: PathBuf| match storage::scheme_of(&path) {
                Some(_) => Ok(path.into()),
                None => std::path::absolute(&path).map(Into::into).context("find", &path),
            };
            let sources = paths.into_iter().map(lasting).collect::<Result<_>>()?;
            let operation = Operation::Open { sources, role, variant, ranks, anonymous };
            let plan = Plan::of(&Input::Checkpoint(opened.clone()), operation, []);
            Ok(Self(opened, plan))
        };
        if is_remote { abandonably(py, open) } else { Ok(py.detach(open)?) }
    }
}

#[pymethods]
impl Source {
    #[new]
    fn new(py: Python<'_>, paths: Vec<PathBuf>, opening: Opening) -> PyResult<Self> {
        Self::open(py, paths, Role::Base, opening)
    }

    #[staticmethod]
    fn empty() -> PyResult<Self> {
        Ok(Self::of(Planned::by(Operation::Empty, &[])?.0)?)
    }

    /// Opens what an edit mixes in. `role` is "adapter", "blend", "model" or "imatrix".
    #[staticmethod]
    fn operand(py: Python<'_>, path: PathBuf, role: &str, opening: Opening) -> PyResult<Self> {
        Self::open(py, vec![path], call::from_json(&json::string(role))?, opening)
    }

    /// The same checkpoint with its companions listed, which edits and outputs need.
    fn with_companions(&self, py: Python<'_>) -> PyResult<Self> {
        let (listed, _) =
            py.detach(|| Planned::by(Operation::ListCompanions, &[self.planned()]))?;
        Ok(Self::of(listed)?)
    }

    /// Opens a checkpoint from a file descriptor. It duplicates it, and never moves its position.
    #[staticmethod]
    fn from_descriptor(py: Python<'_>, descriptor: RawFd, name: PathBuf) -> PyResult<Self> {
        if descriptor < 0 {
            return Err(Error::errno(libc::EBADF).into());
        }
        // SAFETY: the caller holds the file open, and it is duplicated with the GIL held.
        let owned = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned();
        let file = local::adopt(owned.context("use", &name)?.into(), &name)?;
        Ok(Self::unplanned(py.detach(move || container::open_file(&file, &shown(&name)))?))
    }

    #[staticmethod]
    fn from_bytes(data: PyBackedBytes) -> PyResult<Self> {
        let address = data.as_ptr() as usize;
        let length = data.len() as u64;
        // SAFETY: those are the bytes of `data`, which never move while it is held.
        let whole = unsafe { Buffer::new(Arc::new(Held { address, _owner: data }), length) };
        let whole: ContentRef = Arc::new(whole);
        Ok(Self::unplanned(container::safetensors::read(&whole, "the data")?))
    }

    /// For loading: tensors in a mount's `model/` come straight from its source where they can.
    fn past_mounts(&self, py: Python<'_>) -> Self {
        Self::unplanned(py.detach(|| container::mounted_file::past_mounts(&self.0)))
    }

    /// The tensors' names, in the order of their data.
    fn names(&self) -> Vec<&str> {
        self.0.tensors().map(|(name, _)| name).collect()
    }

    /// Those names, and the others that a rename can change.
    fn renamable_names(&self) -> Vec<&str> {
        renamable_names(&self.0).collect()
    }

    fn metadata(&self) -> Option<Vec<(&str, &str)>> {
        self.0.metadata.as_ref().map(|_| self.0.metadata().collect())
    }

    fn warnings(&self) -> &[String] {
        self.0.warnings()
    }

    /// The names of the tensors that a cast to `dtype` changes.
    fn cast_targets(&self, py: Python<'_>, dtype: &str) -> PyResult<Vec<&str>> {
        let dtype = float_dtype(dtype)?;
        Ok(py.detach(|| cast_targets(&Model::of(&self.0)?, dtype, &NameFilter::default()))?)
    }

    /// The text of each component's config, by the component's name.
    fn configs(&self, py: Python<'_>) -> PyResult<Vec<(String, String)>> {
        let mut found = Vec::new();
        for component in &self.0.origin.layout.components {
            let config = py.detach(|| self.0.config(&component.config_path()))?;
            found.extend(config.map(|it| (component.name.clone(), it.text().to_owned())));
        }
        Ok(found)
    }

    /// Fails unless loading all of it gives the model, leaving aside the tensors called `skipped`.
    /// What it returns has to be held during the load.
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
    fn check_load(
        &self,
        py: Python<'_>,
        allow: Vec<String>,
        skipped: Vec<String>,
    ) -> PyResult<LoadPermit> {
        let allow = Allow::parse(&allow)?;
        let mut checkpoint = self.0.clone();
        for name in &skipped {
            Arc::make_mut(&mut Arc::make_mut(&mut checkpoint).unsupported).shift_remove(name);
        }
        py.detach(|| Error::all(check::problems(&checkpoint, Form::Loaded, allow)))?;
        Ok(LoadPermit::of(allow.permit(&checkpoint)))
    }

    /// The names of the tensors that cannot be read.
    fn unreadable(&self) -> Vec<&str> {
        self.0.unsupported.keys().map(String::as_str).collect()
    }

    fn __len__(&self) -> usize {
        self.0.tensors.len()
    }

    fn __contains__(&self, name: &str) -> bool {
        self.0.tensors.contains_key(name)
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.nbytes()
    }

    /// A short summary, such as "6 tensors, 808 B".
    fn describe(&self) -> String {
        format!("{}, {}", counted(self.0.tensors.len(), "tensor"), in_units(self.0.nbytes()))
    }

    /// The error message for a missing tensor, with similar names.
    fn explain_missing(&self, name: &str) -> String {
        let error = Error::not_found(format!("there is no tensor {}", quoted(name)));
        error.with_nearest(&nearest(name, self.0.names())).report()
    }

    /// The tensor called `name`. Block types are decoded to F32, since no framework has them.
    fn tensor(&self, name: &str) -> PyResult<Lazy> {
        Lazy::by(Operation::Tensor(name.to_owned()), self.planned())
    }
}
