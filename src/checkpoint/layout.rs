//! How a checkpoint was divided among files when it was opened.

use std::path::PathBuf;
use std::sync::Arc;

use super::companions::CONFIG;
use crate::format::family::safetensors_name;
use crate::format::metadata::Metadata;
use crate::format::shard_index::OwnKeys;
use crate::format::shard_name::ShardName;
use crate::format::weights_name::{ADAPTER_STEM, WeightsName};
use crate::storage::BlobRef;

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    /// The metadata of all the files, merged.
    pub metadata: Option<Arc<Metadata>>,
    /// In the order of their tensors. Only a pipeline has more than one.
    pub components: Vec<Component>,
    /// Subfolders whose weights a loader needs, and which are therefore companions.
    pub companion_folders: Vec<PathBuf>,
    /// Whether any file is in a form that safetfs does not write, such as PyTorch's.
    pub is_foreign: bool,
}

impl Layout {
    /// The layout of a checkpoint that is not a pipeline.
    pub fn of(component: Component) -> Arc<Self> {
        let metadata = component.metadata.clone();
        let components = vec![component];
        let companion_folders = Vec::new();
        Arc::new(Self { metadata, components, companion_folders, is_foreign: false })
    }

    pub fn foreign(component: Component) -> Arc<Self> {
        Arc::new(Self { is_foreign: true, ..Arc::unwrap_or_clone(Self::of(component)) })
    }

    /// Whether each tensor's name begins with its component's and a dot.
    pub fn has_prefixes(&self) -> bool {
        self.components.iter().any(|component| !component.name.is_empty())
    }

    /// Whether its weights are those of a PEFT adapter.
    pub fn is_adapter(&self) -> bool {
        self.components.iter().any(|component| component.naming().stem == ADAPTER_STEM)
    }

    pub fn files(&self) -> impl Iterator<Item = &WeightsFile> {
        self.components.iter().flat_map(|component| &component.files)
    }

    pub fn indexes(&self) -> impl Iterator<Item = &Index> {
        self.components.iter().filter_map(|component| component.index.as_ref())
    }
}

/// Weights that a loader opens as one: a whole model, or a part of a pipeline.
#[derive(Clone, Debug, Default)]
pub(crate) struct Component {
    /// Its subfolder, which has no dot. Empty for a whole model.
    pub name: String,
    /// In the order of their tensors.
    pub files: Vec<WeightsFile>,
    pub index: Option<Index>,
    /// What its files are called in a new folder, if not as in the source.
    pub new_name: Option<WeightsName>,
    /// The metadata of its files, merged.
    pub metadata: Option<Arc<Metadata>>,
}

#[derive(Clone, Debug)]
pub(crate) struct WeightsFile {
    pub blob: BlobRef,
    pub metadata: Option<Arc<Metadata>>,
    /// How many of the checkpoint's tensors come from this file.
    pub tensors: usize,
    pub conforms: bool,
    /// Whether it is not a safetensors file at all.
    pub is_foreign: bool,
    pub is_gguf: bool,
    /// Whether it also has tensors that the index takes from another file.
    pub has_unused_copies: bool,
}

impl WeightsFile {
    /// A file of that many tensors, with none of the flags.
    pub fn of(blob: &BlobRef, metadata: Option<Arc<Metadata>>, tensors: usize) -> Self {
        Self {
            blob: blob.clone(),
            metadata,
            tensors,
            conforms: false,
            is_foreign: false,
            is_gguf: false,
            has_unused_copies: false,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Index {
    pub blob: BlobRef,
    pub own: OwnKeys,
    /// The total number of elements in the tensors.
    pub values: u64,
    /// Whether the model's config names it, so that a loader opens nothing else.
    pub is_required: bool,
    /// Whether it lists just the tensors that its shards have, each in the right one.
    pub conforms: bool,
}

impl Component {
    /// The number of tensors that the component had when opened.
    pub fn len(&self) -> usize {
        self.files.iter().map(|file| file.tensors).sum()
    }

    pub fn is_sharded(&self) -> bool {
        self.index.is_some() || self.files.len() > 1
    }

    /// What the names of its tensors begin with.
    pub fn prefix(&self) -> String {
        if self.name.is_empty() { String::new() } else { format!("{}.", self.name) }
    }

    /// The path of one of its files, from the model's folder.
    pub fn path(&self, file_name: String) -> PathBuf {
        [self.name.clone(), file_name].iter().collect()
    }

    pub fn config_path(&self) -> PathBuf {
        self.path(CONFIG.into())
    }

    /// The file name of the index, if the model's config requires it.
    pub fn required_index(&self) -> Option<String> {
        let index =
            self.index.as_ref().filter(|index| index.is_required && self.new_name.is_none())?;
        Some(index.blob.location().name().into_owned())
    }

    /// The stem and variant that the component's files are named with.
    pub fn naming(&self) -> WeightsName {
        if let Some(name) = &self.new_name {
            return name.clone();
        }
        let of_files = || {
            let mut names = self.files.iter().map(|file| {
                let name = file.blob.location().name();
                let name = if file.is_foreign { safetensors_name(&name).into() } else { name };
                let shard = ShardName::parse(&name).filter(|_| self.is_sharded());
                shard.map_or_else(|| WeightsName::of_file(&name), |s| WeightsName::of_shard(&s))
            });
            names.next().filter(|first| names.all(|name| name == *first))
        };
        let index =
            self.index.as_ref().map(|index| safetensors_name(&index.blob.location().name()));
        let name = index.and_then(|name| WeightsName::of_index(&name)).or_else(of_files);
        let name = name.filter(|name| (1..=200).contains(&name.base().len()));
        name.unwrap_or_else(|| WeightsName::plain("model"))
    }
}
