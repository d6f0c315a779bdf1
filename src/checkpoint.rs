//! Metadata and named tensors, with where they came from.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use indexmap::IndexMap;

use crate::error::{Error, Result, quoted};
use crate::format::metadata::Metadata;
use crate::storage::{BlobRef, Location};
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

/// Metadata and named tensors. Opening one reads only its headers.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(crate) metadata: Option<Arc<Metadata>>,
    /// In the order of their data.
    pub(crate) tensors: IndexMap<String, Tensor>,
    pub(crate) origin: Origin,
    /// A conforming `.safetensors` file that is exactly this checkpoint, if its container is one.
    pub(crate) as_safetensors: Option<BlobRef>,
    /// Where its companion files are, when the SOURCE was a folder or an index.
    pub(crate) folder: Option<Location>,
    /// None until they are asked for, since most uses need none.
    pub(crate) companions: Arc<Companions>,
    pub(crate) warnings: Vec<String>,
}

/// Where a checkpoint came from.
#[derive(Clone, Debug, Default)]
pub(crate) enum Origin {
    /// It is new, or was only ever in memory.
    #[default]
    Nowhere,
    File(BlobRef),
    Shards {
        files: Vec<BlobRef>,
        index: Option<BlobRef>,
    },
    /// A mount or a folder of raw files, merged with any `other_files`.
    RawFiles {
        other_files: Vec<BlobRef>,
    },
}

impl Origin {
    /// The files that hold its tensors, apart from raw ones.
    pub fn files(&self) -> &[BlobRef] {
        match self {
            Self::Nowhere => &[],
            Self::File(file) => std::slice::from_ref(file),
            Self::Shards { files, .. } | Self::RawFiles { other_files: files } => files,
        }
    }

    pub fn index(&self) -> Option<&BlobRef> {
        match self {
            Self::Shards { index, .. } => index.as_ref(),
            Self::Nowhere | Self::File(_) | Self::RawFiles { .. } => None,
        }
    }

    pub fn is_sharded(&self) -> bool {
        matches!(self, Self::Shards { .. })
    }
}

/// The files that come with a model: its config, its tokenizer, and so on.
#[derive(Clone, Debug, Default)]
pub(crate) struct Companions {
    /// Each folder comes before what is in it.
    pub entries: Vec<Companion>,
    /// Weights other than the checkpoint's own, which are not companions.
    pub other_weights: Vec<String>,
    /// What could not be listed.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Companion {
    /// From the model's folder.
    pub relative: PathBuf,
    /// `None` for one that an edit has made.
    pub location: Option<Location>,
    /// As it was when listed; `None` for a folder. A file that cannot be opened fails when used.
    pub content: Option<Result<ContentRef>>,
    pub modified: SystemTime,
}

impl Companion {
    /// Its bytes as they are now; `None` for a folder.
    pub fn reopen(&self) -> Result<Option<ContentRef>> {
        match (&self.content, &self.location) {
            (Some(_), Some(location)) => {
                Ok(Some(content::stored(&location.open_without_holding()?)))
            }
            (content, _) => content.clone().transpose(),
        }
    }
}

impl Checkpoint {
    pub(crate) fn empty() -> Self {
        let (metadata, tensors, origin, as_safetensors, folder, companions, warnings) =
            Default::default();
        Self { metadata, tensors, origin, as_safetensors, folder, companions, warnings }
    }

    /// Other tensors, with everything else as it is here.
    pub(crate) fn with_tensors(&self, tensors: IndexMap<String, Tensor>) -> Self {
        Self {
            metadata: self.metadata.clone(),
            tensors,
            origin: self.origin.clone(),
            as_safetensors: None,
            folder: self.folder.clone(),
            companions: self.companions.clone(),
            warnings: self.warnings.clone(),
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
        self.metadata.iter().flat_map(|metadata| metadata.iter())
    }

    /// The ways in which the source departs from the format, though it can be read.
    #[must_use]
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub(crate) fn nbytes(&self) -> u64 {
        self.tensors.values().map(Tensor::nbytes).sum()
    }
}
