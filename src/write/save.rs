//! Saving tensors that a program holds, as one canonical file.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use indexmap::IndexMap;

use super::output::Output;
use super::serialize;
use super::target::Target;
use crate::error::{Context, Error, Result, quoted};
use crate::format::dtype::Spec;
use crate::format::layout;
use crate::format::metadata::Metadata;
use crate::storage::{folder_of, local};
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef, Progress};

/// Replaces `path` atomically and durably.
pub(crate) fn save(path: &Path, content: ContentRef, progress: Progress<'_>) -> Result<()> {
    Output::File(content).commit(&Target::file(path)?, progress)
}

/// Takes tensors one at a time. The header comes first in the file and is known last, so their
/// data waits in a nameless file beside the output.
pub(crate) struct Writer {
    target: Target,
    waiting: File,
    length: u64,
    tensors: IndexMap<String, (Spec, u64, u64)>,
}

impl Writer {
    pub fn new(path: &Path) -> Result<Self> {
        let target = Target::file(path)?;
        target.check(None)?;
        let folder = folder_of(&target.path);
        let waiting = tempfile::tempfile_in(folder).context("write in", folder)?;
        Ok(Self { target, waiting, length: 0, tensors: IndexMap::new() })
    }

    /// After a failure the writer is as it was before.
    pub fn add(&mut self, name: String, tensor: &Tensor, progress: Progress<'_>) -> Result<()> {
        layout::check_storable(&name, &tensor.spec)?;
        if self.tensors.contains_key(&name) {
            return Err(Error::invalid(format!("the tensor {} was added twice", quoted(&name))));
        }
        self.waiting.seek(SeekFrom::Start(self.length)).context("write", &self.target.path)?;
        tensor.content.stream(|chunk| {
            progress(self.length, self.length)?;
            self.waiting.write_all(chunk).context("write", &self.target.path)
        })?;
        self.tensors.insert(name, (tensor.spec.clone(), self.length, tensor.nbytes()));
        self.length += tensor.nbytes();
        Ok(())
    }

    /// This can be tried again if it fails.
    pub fn finish(&self, metadata: Option<&Metadata>, progress: Progress<'_>) -> Result<()> {
        let path = &self.target.path;
        let all =
            content::stored(&local::adopt(self.waiting.try_clone().context("read", path)?, path)?);
        let tensors = self.tensors.values().map(|(spec, start, length)| Tensor {
            spec: spec.clone(),
            content: content::range(&all, *start, *length),
        });
        let tensors: Vec<_> = tensors.collect();
        let file =
            serialize::canonical(metadata, self.tensors.keys().map(String::as_str).zip(&tensors))?;
        Output::File(file).commit(&self.target, progress)
    }
}
