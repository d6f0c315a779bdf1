//! Collecting the tensors and metadata of a container other than safetensors, within size limits.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;

use crate::checkpoint::{
    Checkpoint, Component, Layout, Origin, PickledValues, StoredIn, Unsupported, WeightsFile,
};
use crate::error::{Defect, Result};
use crate::format::gguf::ValueType;
use crate::format::metadata::Metadata;
use crate::format::{MAX_JSON_BYTES, METADATA_KEY};
use crate::storage::BlobRef;
use crate::tensor::Tensor;
use crate::tensor::assembled::Pieces;
use crate::tensor::content::ContentRef;
use crate::text::NameList;

/// How many bytes of text each dimension of a tensor counts for, since it too takes memory.
const DIMENSION: usize = 16;
const MAX_TENSORS: usize = 1_000_000;
/// The limit on the total size of the tensors: a multiple of the file's size, plus a number of
/// bytes. Tensors can be larger than their file, since some are compressed and views can repeat
/// values.
const MAX_GROWTH: (u64, u64) = (2000, 16 << 30);

pub(super) struct Collection {
    tensors: IndexMap<String, Tensor>,
    unsupported: Unsupported,
    pieces: IndexMap<String, Result<Pieces, String>>,
    metadata: Metadata,
    pub value_types: HashMap<String, (ValueType, ContentRef)>,
    is_pickle: bool,
    /// The last `~N` suffix given to each duplicate name.
    repeats: HashMap<String, u64>,
    renamed: NameList,
    /// Warnings without a subject: the name of the source is put before each.
    pub warnings: Vec<String>,
    /// The remaining byte budgets, for names and metadata values and for tensor data.
    text_room: u64,
    data_room: u64,
}

impl Collection {
    /// An empty collection for source files of `size` bytes in total.
    pub fn new(size: u64) -> Self {
        let data_room = size.saturating_mul(MAX_GROWTH.0).saturating_add(MAX_GROWTH.1);
        Self {
            tensors: IndexMap::new(),
            unsupported: Unsupported::new(),
            pieces: IndexMap::new(),
            metadata: Metadata::default(),
            value_types: HashMap::new(),
            is_pickle: false,
            repeats: HashMap::new(),
            renamed: NameList::default(),
            warnings: Vec::new(),
            text_room: MAX_JSON_BYTES,
            data_room: data_room.min(1 << 56),
        }
    }

    /// An empty collection for a PyTorch checkpoint. It sets `format` to `pt`, since loaders refuse
    /// a safetensors file that does not name its framework.
    pub fn of_torch(size: u64) -> Self {
        let mut found = Self { is_pickle: true, ..Self::new(size) };
        found.metadata.insert("format", "pt");
        found
    }

    /// The number of tensors, including unsupported ones.
    pub fn count(&self) -> usize {
        self.tensors.len() + self.unsupported.len()
    }

    /// Adds a tensor, or the reason why it is unsupported, such as "sparse".
    pub fn add(&mut self, name: &str, found: Result<Tensor, String>) -> Result<(), Defect> {
        if self.count() == MAX_TENSORS {
            return Err(beyond_limit("has more than 1,000,000 tensors"));
        }
        let is_taken = |this: &Self, name: &str| {
            name == METADATA_KEY
                || this.tensors.contains_key(name)
                || this.unsupported.contains_key(name)
        };
        let own = self.distinct(name, is_taken)?;
        if own != name {
            self.renamed.push(&own);
        }
        match found {
            Ok(tensor) => {
                self.take_room(DIMENSION * tensor.shape().len())?;
                self.take_data_room(tensor.nbytes())?;
                self.tensors.insert(own, tensor);
            }
            Err(reason) => drop(self.unsupported.insert(own, reason)),
        }
        Ok(())
    }

    /// Adds one rank's pieces of a tensor, which cannot be read until the ranks are joined.
    pub fn add_pieces(&mut self, name: &str, found: Result<Pieces, String>) -> Result<(), Defect> {
        let fragments = found.iter().flat_map(|it| &it.fragments);
        let (count, bytes) = fragments.fold((0, 0_u64), |(count, bytes), it| {
            (count + 1 + it.corner.len(), bytes.saturating_add(it.tensor.nbytes()))
        });
        self.take_room(DIMENSION * count)?;
        self.take_data_room(bytes)?;
        self.add(name, Err("only one rank's pieces".into()))?;
        self.pieces.extend(self.unsupported.last().map(|(own, _)| (own.clone(), found)));
        Ok(())
    }

    fn take_data_room(&mut self, bytes: u64) -> Result<(), Defect> {
        self.data_room = self.data_room.checked_sub(bytes).ok_or_else(|| {
            beyond_limit("has tensors that are over 2,000 times its own size, plus 16 GiB")
        })?;
        Ok(())
    }

    pub fn add_value(&mut self, key: &str, value: &str) -> Result<(), Defect> {
        if self.metadata.get(key) != Some(value) {
            self.take_room(value.len())?;
            let key = self.distinct(key, |this, key| this.metadata.get(key).is_some())?;
            self.metadata.insert(key, value);
        }
        Ok(())
    }

    /// `name`, or if that is taken the first of `name~2`, `name~3` and so on that is not.
    fn distinct(
        &mut self,
        name: &str,
        is_taken: fn(&Self, &str) -> bool,
    ) -> Result<String, Defect> {
        let mut own = name.to_owned();
        self.take_room(name.len())?;
        while is_taken(self, &own) {
            self.take_room(name.len())?;
            let number = self.repeats.entry(name.to_owned()).or_insert(1);
            *number += 1;
            own = format!("{name}~{number}");
        }
        Ok(own)
    }

    /// Charges `bytes` to the text budget, plus the overhead of a string in a header.
    fn take_room(&mut self, bytes: usize) -> Result<(), Defect> {
        self.text_room = self.text_room.checked_sub(bytes as u64 + 8).ok_or_else(|| {
            beyond_limit("has more than 100,000,000 bytes of names, shapes and plain values")
        })?;
        Ok(())
    }

    /// Converts to a checkpoint with no source files recorded yet. `label` names it in messages.
    pub fn into_checkpoint(self, label: &str) -> Checkpoint {
        let mut warnings: Vec<_> = self.warnings.iter().map(|it| format!("{label} {it}")).collect();
        if !self.renamed.is_empty() {
            let names = self.renamed;
            warnings
                .push(format!("{label} has tensors whose names were taken, so they are {names}"));
        }
        let mut by_reason = IndexMap::<_, NameList>::new();
        for (name, reason) in &self.unsupported {
            by_reason.entry(reason).or_default().push(name);
        }
        warnings.extend(by_reason.into_iter().take(20).map(|(reason, names)| {
            format!("{label} has tensors that are left out because they are {reason}: {names}")
        }));
        let metadata = (!self.metadata.is_empty()).then(|| Arc::new(self.metadata.compacted()));
        let component = Component { metadata: metadata.clone(), ..Component::default() };
        let values = metadata.clone().filter(|_| self.is_pickle);
        let pickled = values.map(|values| PickledValues { prefix: String::new(), values });
        let origin = Origin {
            pickled: Vec::from_iter(pickled),
            value_types: self.value_types.into(),
            pieces: self.pieces.into(),
            ..Origin::new(StoredIn::Nowhere, Layout::foreign(component))
        };
        Checkpoint {
            metadata,
            tensors: self.tensors,
            unsupported: self.unsupported.into(),
            warnings,
            origin,
            ..Checkpoint::empty()
        }
    }

    /// Converts to a checkpoint that is stored in the single `file`.
    pub fn into_file(self, file: &BlobRef, label: &str) -> Checkpoint {
        let mut checkpoint = self.into_checkpoint(label);
        let metadata = checkpoint.metadata.clone();
        let files = vec![WeightsFile {
            is_foreign: true,
            ..WeightsFile::of(file, checkpoint.metadata.clone(), checkpoint.tensors.len())
        }];
        checkpoint.origin.layout =
            Layout::foreign(Component { files, metadata, ..Component::default() });
        checkpoint.origin.stored_in = StoredIn::File(file.clone());
        checkpoint
    }
}

pub(super) fn beyond_limit(what: &str) -> Defect {
    Defect::new(what).with_hint("that is the limit; if you trust the file, save a plain state dict")
}

/// The file's stem, used to name a lone array or tensor that has no name of its own.
pub(super) fn name_after(file: &BlobRef) -> String {
    file.location().path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}
