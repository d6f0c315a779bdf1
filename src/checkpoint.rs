//! Metadata and named tensors, with where they came from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;

use crate::error::{Error, Result, Unusable, quoted, shown};
use crate::format::metadata::Metadata;
use crate::format::{header, sniff};
use crate::source::{discover, shards};
use crate::storage::StoredFile;
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

/// Metadata and named tensors. Opening one reads only its headers.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(crate) metadata: Option<Metadata>,
    /// In the order of their data.
    pub(crate) tensors: IndexMap<String, Tensor>,
    pub(crate) origin: Origin,
    pub(crate) warnings: Vec<String>,
}

/// Where a checkpoint came from.
#[derive(Clone, Debug, Default)]
pub(crate) struct Origin {
    pub files: Vec<Arc<StoredFile>>,
    pub index: Option<Arc<StoredFile>>,
    /// Where its companion files are, when the SOURCE was a folder or an index.
    pub folder: Option<PathBuf>,
    /// Whether it is exactly one file, and that file conforms.
    pub is_verbatim: bool,
    /// Whether any of it is a mount or a folder of raw files, which `files` does not cover.
    pub is_unpacked: bool,
}

impl Origin {
    pub fn is_sharded(&self) -> bool {
        self.files.len() > 1 || self.index.is_some()
    }
}

impl Checkpoint {
    pub(crate) fn empty() -> Self {
        let (metadata, tensors, origin, warnings) = Default::default();
        Self { metadata, tensors, origin, warnings }
    }

    /// Opens a `.safetensors` file, a shard index, a model's folder, a mount, or a copy of
    /// a mount's `tensors/` folder.
    ///
    /// # Errors
    /// If it cannot be read, or its bytes cannot be trusted. The error says why.
    pub fn open(source: impl AsRef<Path>) -> Result<Self> {
        Self::open_all(&[source])
    }

    /// Opens several sources as one namespace.
    ///
    /// # Errors
    /// As [`Checkpoint::open`], if there are none, and if two have a tensor of the same name.
    pub fn open_all(sources: &[impl AsRef<Path>]) -> Result<Self> {
        match sources {
            [] => Err(Error::usage("no checkpoint was given: the list of paths is empty")),
            [source] => discover::open(source.as_ref()),
            _ => {
                let parts = sources.iter().map(|source| discover::open(source.as_ref()));
                shards::merge(parts.collect::<Result<_>>()?)
            }
        }
    }

    /// The tensors, in the order of their data.
    #[must_use]
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The tensor of this name.
    ///
    /// # Errors
    /// If there is none.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.tensors
            .get(name)
            .ok_or_else(|| Error::not_found(format!("there is no tensor {}", quoted(name))))
    }

    /// The metadata, in its order.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, &str)> {
        self.metadata.iter().flat_map(Metadata::iter)
    }

    /// The ways in which the source departs from the format, though it can be read.
    #[must_use]
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub(crate) fn nbytes(&self) -> u64 {
        self.tensors.values().map(Tensor::nbytes).sum()
    }

    pub(crate) fn from_file(file: Arc<StoredFile>, name: &Path) -> Result<Self> {
        let checkpoint = Self::from_content(&file.content(), &shown(name))?;
        let is_verbatim = checkpoint.warnings.is_empty();
        Ok(Self {
            origin: Origin { files: vec![file], is_verbatim, ..Origin::default() },
            ..checkpoint
        })
    }

    /// Reads the header of a whole `.safetensors` file, which messages call `label`.
    pub(crate) fn from_content(whole: &ContentRef, label: &str) -> Result<Self> {
        let read = || {
            let start = whole.read_vec(0, sniff::LENGTH.min(whole.len()))?;
            let length = header::length(&start, whole.len())?;
            let data = header::PREFIX + length;
            Ok((header::parse(&whole.read_vec(header::PREFIX, length)?, whole.len() - data)?, data))
        };
        let (header, data) = read().map_err(|error: Unusable| error.about(label))?;
        let tensors = header.entries.into_iter().map(|entry| {
            let content = content::range(whole, data + entry.start, entry.end - entry.start);
            (entry.name, Tensor { spec: entry.spec, content })
        });
        Ok(Self {
            metadata: header.metadata,
            tensors: tensors.collect(),
            origin: Origin::default(),
            warnings: header.warnings.iter().map(|warning| format!("{label} {warning}")).collect(),
        })
    }
}
