//! Where a checkpoint came from. Edits change only the types of its metadata and the names for
//! new files.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;

use super::known_configs::KnownConfigs;
use super::layout::{Component, Layout};
use crate::error::Error;
use crate::format::gguf::ValueType;
use crate::format::metadata::Metadata;
use crate::format::shard_name::ShardName;
use crate::storage::{BlobRef, Location};
use crate::tensor::assembled::Pieces;
use crate::tensor::content::ContentRef;

#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub stored_in: StoredIn,
    pub layout: Arc<Layout>,
    /// Where its companion files are, when the SOURCE was a folder or an index.
    pub folder: Option<Location>,
    /// A conforming `.safetensors` file that is exactly what was opened, if there is one.
    pub as_safetensors: Option<BlobRef>,
    /// The parts of its metadata that came from pickles.
    pub pickled: Vec<PickledValues>,
    /// The types and the stored forms of its metadata values, in a format that has more than strings.
    pub value_types: Arc<HashMap<String, (ValueType, ContentRef)>>,
    /// Why its files are only a part of a model, though they open.
    pub incomplete: Option<Error>,
    /// Whether it is what the ranks of a training job saved, which no loader has ever opened.
    pub is_joined: bool,
    /// Whether the job was told not to save its frozen parameters, if it had any.
    pub lacks_frozen: bool,
    /// Set if it was joined from ranks of which the last may be missing.
    pub uncounted: Option<Arc<UncountedRanks>>,
    /// What one rank's file has of each sharded tensor. `Err` says why that cannot be placed.
    pub pieces: Arc<IndexMap<String, Result<Pieces, String>>>,
    pub known_configs: Arc<KnownConfigs>,
}

#[derive(Debug)]
pub(crate) struct UncountedRanks {
    pub found: u32,
    /// The tensors and axes along which each of those ranks has a piece.
    pub split_axes: Vec<(String, usize)>,
}

/// What holds a checkpoint's tensors.
#[derive(Clone, Debug)]
pub(crate) enum StoredIn {
    /// It is new, or was only ever in memory.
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

/// The plain values of one pickle, such as `hyper_parameters.lr`. Their keys are paths, as the names
/// of its tensors are.
#[derive(Clone, Debug)]
pub(crate) struct PickledValues {
    /// What a pipeline puts before the names of those tensors.
    pub prefix: String,
    pub values: Arc<Metadata>,
}

impl Origin {
    pub fn new(stored_in: StoredIn, layout: Arc<Layout>) -> Self {
        Self {
            stored_in,
            layout,
            folder: None,
            as_safetensors: None,
            pickled: Vec::new(),
            value_types: Arc::default(),
            incomplete: None,
            is_joined: false,
            lacks_frozen: false,
            uncounted: None,
            pieces: Arc::default(),
            known_configs: Arc::default(),
        }
    }

    pub fn nowhere() -> Self {
        Self::new(StoredIn::Nowhere, Layout::of(Component::default()))
    }

    /// The files that hold its tensors, apart from raw ones.
    pub fn files(&self) -> &[BlobRef] {
        match &self.stored_in {
            StoredIn::Nowhere => &[],
            StoredIn::File(file) => std::slice::from_ref(file),
            StoredIn::Shards { files, .. } | StoredIn::RawFiles { other_files: files } => files,
        }
    }

    pub fn index(&self) -> Option<&BlobRef> {
        match &self.stored_in {
            StoredIn::Shards { index, .. } => index.as_ref(),
            StoredIn::Nowhere | StoredIn::File(_) | StoredIn::RawFiles { .. } => None,
        }
    }

    /// Whether only some shards of a set were given.
    pub fn lacks_shards(&self) -> bool {
        let files = self.files();
        let total =
            |file: &BlobRef| Some(ShardName::parse(&file.location().name())?.total as usize);
        self.folder.is_none() && files.iter().filter_map(total).any(|total| total > files.len())
    }

    pub fn is_sharded(&self) -> bool {
        matches!(self.stored_in, StoredIn::Shards { .. })
    }
}
