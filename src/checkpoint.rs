//! Metadata and named tensors, with where they came from.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use indexmap::IndexMap;

use crate::error::{Error, Examples, Result, quoted, some_of};
use crate::format::family::safetensors_name;
use crate::format::layout;
use crate::format::metadata::Metadata;
use crate::format::shard_index::{OwnKeys, ShardName};
use crate::format::weights_name::{ADAPTER_CONFIG, WeightsName};
use crate::storage::{BlobRef, Location};
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

/// Metadata and named tensors. Opening one reads only its headers.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(crate) metadata: Option<Arc<Metadata>>,
    /// In the order of their data.
    pub(crate) tensors: IndexMap<String, Tensor>,
    pub(crate) unserved: Arc<Unserved>,
    /// The parts of its metadata that came from pickles.
    pub(crate) pickled: Vec<PickledValues>,
    pub(crate) origin: Origin,
    pub(crate) layout: Arc<Layout>,
    /// `None` for one that is as it was opened.
    pub(crate) descent: Option<Arc<Descent>>,
    /// A conforming `.safetensors` file that is exactly this checkpoint, if its container is one.
    pub(crate) as_safetensors: Option<BlobRef>,
    /// Where its companion files are, when the SOURCE was a folder or an index.
    pub(crate) folder: Option<Location>,
    /// None until they are asked for, since most uses need none.
    pub(crate) companions: Arc<Companions>,
    pub(crate) warnings: Vec<String>,
    pub(crate) overflows: Arc<Overflows>,
    /// The files of the adapters and other checkpoints that edits have mixed into it.
    pub(crate) partners: Arc<Vec<BlobRef>>,
    /// What edits have taken from configs to compute its values, as text. Staged changes resume only
    /// while this is the same.
    pub(crate) settings_used: Arc<Vec<String>>,
    /// The metadata keys that an edit has set. Every file gets them, whatever the first one had.
    pub(crate) keys_set: Arc<Vec<String>>,
}

/// The tensors whose values cannot be had, each with what it is, such as "sparse".
pub(crate) type Unserved = IndexMap<String, String>;

/// The plain values of one pickle, such as `hyper_parameters.lr`. Their keys are paths, as the names
/// of its tensors are.
#[derive(Clone, Debug)]
pub(crate) struct PickledValues {
    /// What a pipeline puts before the names of those tensors.
    pub prefix: String,
    pub values: Arc<Metadata>,
}

/// How an edited checkpoint follows from the one that was opened.
#[derive(Debug)]
pub(crate) struct Descent {
    pub opened: Arc<Checkpoint>,
    /// For each tensor, the place in `opened` of the one that it continues. They are in ascending
    /// order, and those that have none come last.
    pub places: Vec<Option<usize>>,
}

/// The names of the tensors that edits round, each with a flag that is set once a finite value that
/// was read has become infinite. Each edit has a list of its own, which later edits share.
#[derive(Clone, Debug, Default)]
pub(crate) struct Overflows(Vec<Arc<Vec<Watched>>>);

type Watched = (String, Arc<AtomicBool>);

impl Overflows {
    /// A new flag for the tensor of this name.
    pub fn watch(&mut self, name: &str) -> Arc<AtomicBool> {
        let mut own = self.0.pop_if(|list| Arc::strong_count(list) == 1).unwrap_or_default();
        let flag = Arc::make_mut(&mut own).push_mut((name.to_owned(), Arc::default())).1.clone();
        self.0.push(own);
        flag
    }
}

pub(crate) const AVOID_OVERFLOW: &str = "choose a dtype with more range, such as bf16, or leave those tensors out of the edit; \
     `safetfs check --values` finds infinity and NaN in what you mix in";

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

/// How a checkpoint was divided among files when it was opened. Edits leave this as it is.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    /// That of all the files, merged.
    pub metadata: Option<Arc<Metadata>>,
    /// In the order of their tensors. Only a pipeline has more than one.
    pub components: Vec<Component>,
    /// Subfolders whose weights a loader needs, and which are therefore companions.
    pub companion_folders: Vec<PathBuf>,
    /// Whether any file is in a form that safetfs does not write, such as PyTorch's.
    pub is_foreign: bool,
}

impl Layout {
    /// Of a checkpoint that is not a pipeline.
    pub fn of(component: Component) -> Arc<Self> {
        let metadata = component.metadata.clone();
        let (components, companion_folders) = (vec![component], Vec::new());
        Arc::new(Self { metadata, components, companion_folders, is_foreign: false })
    }

    pub fn foreign(component: Component) -> Arc<Self> {
        Arc::new(Self { is_foreign: true, ..Arc::unwrap_or_clone(Self::of(component)) })
    }

    /// Whether each tensor's name begins with its component's and a dot.
    pub fn has_prefixes(&self) -> bool {
        self.components.iter().any(|component| !component.name.is_empty())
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
    /// That of its files, merged.
    pub metadata: Option<Arc<Metadata>>,
}

#[derive(Clone, Debug)]
pub(crate) struct WeightsFile {
    pub blob: BlobRef,
    pub metadata: Option<Arc<Metadata>>,
    /// How many of the checkpoint's tensors it gives.
    pub tensors: usize,
    pub conforms: bool,
    /// Whether it is not a safetensors file at all.
    pub is_foreign: bool,
    pub is_gguf: bool,
    /// Whether it also has tensors that the index takes from another file.
    pub has_unused_copies: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Index {
    pub blob: BlobRef,
    pub own: OwnKeys,
    /// How many values its tensors have in all.
    pub values: u64,
    /// Whether the model's config names it, so that a loader opens nothing else.
    pub is_required: bool,
    /// Whether it lists just the tensors that its shards have, each in the right one.
    pub conforms: bool,
}

impl Component {
    /// How many tensors it had.
    pub fn len(&self) -> usize {
        self.files.iter().map(|file| file.tensors).sum()
    }

    pub fn is_sharded(&self) -> bool {
        self.index.is_some() || self.files.len() > 1
    }

    /// With which the names of its tensors begin.
    pub fn prefix(&self) -> String {
        if self.name.is_empty() { String::new() } else { format!("{}.", self.name) }
    }

    /// The path of one of its files, from the model's folder.
    pub fn path(&self, file_name: String) -> PathBuf {
        [self.name.clone(), file_name].iter().collect()
    }

    /// The file name of an index that it cannot do without.
    pub fn required_index(&self) -> Option<String> {
        let index = self.index.as_ref().filter(|index| index.is_required)?;
        Some(index.blob.location().name().into_owned())
    }

    /// What its files are called.
    pub fn naming(&self) -> WeightsName {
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

/// The files that come with a model: its config, its tokenizer, and so on.
#[derive(Clone, Debug, Default)]
pub(crate) struct Companions {
    /// Each folder comes before what is in it.
    pub entries: Vec<Companion>,
    /// Weights other than the checkpoint's own, which are not companions.
    pub other_weights: Vec<String>,
    /// What else in the folder is no part of the model: a trainer's logs and checkpoints, and links
    /// to folders outside.
    pub unrelated: Vec<String>,
    /// Those that the user has removed. A change in place removes no others.
    pub removed: HashSet<PathBuf>,
    /// Those that an edit has left out because they would mislead a loader about the new weights.
    pub superseded: Vec<PathBuf>,
    /// Files beside the weights that edits have made untrue, and could not change.
    pub outdated: Vec<PathBuf>,
    /// Files beside the weights that have to change or go, or a loader would get a wrong model.
    pub must_change: Vec<PathBuf>,
    /// What could not be listed.
    pub warnings: Vec<String>,
}

impl Companions {
    /// The warnings that name what a model's folder made from them will lack.
    pub fn omissions(&self) -> impl Iterator<Item = String> {
        let names = Some(&self.other_weights).filter(|names| !names.is_empty()).map(|n| some_of(n));
        let weights = names
            .map(|names| format!("other weights in the source's folder are left out: {names}"));
        let unrelated = (!self.unrelated.is_empty()).then(|| {
            let names = some_of(&self.unrelated);
            format!("training logs, checkpoints and links to folders outside are left out: {names}")
        });
        self.warnings.iter().cloned().chain(weights).chain(unrelated)
    }

    /// For an output that stands beside the source's companions, or has copies of them.
    /// One file has no place for those that edits have changed.
    pub fn outdated_warning(&self, is_one_file: bool) -> Option<String> {
        let changed = self.entries.iter().filter(|it| it.location.is_none()).map(|it| &it.relative);
        let paths = self.outdated.iter().chain(changed.filter(|_| is_one_file));
        let names: Examples = paths.map(|path| path.to_string_lossy()).collect();
        (!names.is_empty()).then(|| {
            format!("{names} beside the weights was left as it is, and no longer describes them")
        })
    }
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
    /// For one that an edit has made, the mode to create it with.
    pub mode: Option<u16>,
}

impl Companion {
    pub fn is_adapter_config(&self) -> bool {
        self.relative.ends_with(ADAPTER_CONFIG)
    }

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
        Self {
            metadata: None,
            tensors: IndexMap::new(),
            unserved: Arc::default(),
            pickled: Vec::new(),
            origin: Origin::Nowhere,
            layout: Layout::of(Component::default()),
            descent: None,
            as_safetensors: None,
            folder: None,
            companions: Arc::default(),
            warnings: Vec::new(),
            overflows: Arc::default(),
            partners: Arc::default(),
            settings_used: Arc::default(),
            keys_set: Arc::default(),
        }
    }

    /// Other tensors, with everything else as it is here. Each comes with the place in this
    /// checkpoint of the one that it continues, in the order that [`Descent::places`] has.
    pub(crate) fn with_tensors(
        self: &Arc<Self>,
        placed: impl IntoIterator<Item = (Option<usize>, (String, Tensor))>,
    ) -> Self {
        let placed = placed
            .into_iter()
            .map(|(place, named)| (place.and_then(|place| self.place_when_opened(place)), named));
        let (places, tensors): (Vec<_>, IndexMap<_, _>) = placed.unzip();
        debug_assert_eq!(places.len(), tensors.len(), "two tensors have one name");
        let opened = self.descent.as_ref().map_or(self, |descent| &descent.opened).clone();
        Self {
            metadata: self.metadata.clone(),
            tensors,
            unserved: self.unserved.clone(),
            pickled: self.pickled.clone(),
            origin: self.origin.clone(),
            layout: self.layout.clone(),
            descent: Some(Descent { opened, places }.into()),
            as_safetensors: None,
            folder: self.folder.clone(),
            companions: self.companions.clone(),
            warnings: self.warnings.clone(),
            overflows: self.overflows.clone(),
            partners: self.partners.clone(),
            settings_used: self.settings_used.clone(),
            keys_set: self.keys_set.clone(),
        }
    }

    /// Every tensor, as [`Checkpoint::with_tensors`] takes them.
    pub(crate) fn placed(&self) -> impl Iterator<Item = (Option<usize>, (String, Tensor))> {
        let all = self.tensors.iter().enumerate();
        all.map(|(place, (name, tensor))| (Some(place), (name.clone(), tensor.clone())))
    }

    /// The files that its tensors come from: its own, then those of its partners.
    pub(crate) fn files_used(&self) -> impl Iterator<Item = &BlobRef> {
        self.origin.files().iter().chain(self.partners.iter())
    }

    /// The checkpoint before any edit.
    pub(crate) fn opened(&self) -> &Self {
        self.descent.as_ref().map_or(self, |descent| &descent.opened)
    }

    /// The place in [`Checkpoint::opened`] of the tensor that the one at `place` continues.
    pub(crate) fn place_when_opened(&self, place: usize) -> Option<usize> {
        self.descent.as_ref().map_or(Some(place), |descent| descent.places[place])
    }

    /// What a tensor was called before any edit.
    pub(crate) fn name_when_opened<'a>(&'a self, name: &'a str) -> &'a str {
        let place = self.tensors.get_index_of(name).and_then(|place| self.place_when_opened(place));
        place.and_then(|place| self.opened().tensors.get_index(place)).map_or(name, |(old, _)| old)
    }

    /// Names the tensors in which an edit has so far turned a finite value into an infinity.
    pub(crate) fn overflowed(&self) -> Option<Examples> {
        let overflowed =
            self.overflows.0.iter().flat_map(|list| &**list).filter(|(_, flag)| flag.load(Relaxed));
        Some(overflowed.map(|(name, _)| name).collect::<Examples>()).filter(|all| !all.is_empty())
    }

    /// The names of those that have a block type.
    pub(crate) fn block_tensors(&self) -> Examples {
        self.tensors().filter(|(_, each)| each.dtype().is_block()).map(|(name, _)| name).collect()
    }

    /// Fails if a safetensors file cannot hold all of it.
    pub(crate) fn check_can_be_written(&self) -> Result<()> {
        let (names, blocks) = (self.unserved.keys().collect::<Examples>(), self.block_tensors());
        let left_out = (!names.is_empty()).then(|| {
            Error::invalid(format!("an output would lack tensors that cannot be read: {names}"))
                .with_hint("leave them out with --drop, or make them plain tensors and save again")
        });
        let blocks = (!blocks.is_empty()).then(|| layout::holds_no_blocks(blocks));
        Error::all(left_out.into_iter().chain(blocks).collect())
    }

    pub(crate) fn overflow_warning(&self) -> Option<String> {
        let names = self.overflowed()?;
        Some(format!("finite values became infinite in {names}: {AVOID_OVERFLOW}"))
    }

    /// The tensors, in the order of their data.
    #[must_use]
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.tensors.keys().map(String::as_str)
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
