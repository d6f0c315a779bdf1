//! A checkpoint: its metadata and tensors, where they came from, and what edits have done to them.

mod companions;
mod history;
mod known_configs;
mod layout;
mod origin;
mod quantized;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;

pub(crate) use self::companions::{CONFIG, Companion, Companions};
use self::history::Lineage;
pub(crate) use self::history::{History, Overflows};
pub(crate) use self::layout::{Component, Index, Layout, WeightsFile};
pub(crate) use self::origin::{Origin, PickledValues, StoredIn, UncountedRanks};
pub(crate) use self::quantized::{Loss, LossReport, Present, QuantizedLayer};
use crate::error::{Error, Result};
use crate::format::gguf::ValueType;
use crate::format::metadata::Metadata;
use crate::storage::BlobRef;
use crate::tensor::Tensor;
use crate::text::{NameList, quoted};

/// Metadata and named tensors. Opening one reads only its headers.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(crate) metadata: Option<Arc<Metadata>>,
    /// The tensors by name, in the order of their data.
    pub(crate) tensors: IndexMap<String, Tensor>,
    pub(crate) unsupported: Arc<Unsupported>,
    pub(crate) companions: Arc<Companions>,
    pub(crate) warnings: Vec<String>,
    pub(crate) origin: Origin,
    pub(crate) history: History,
}

/// The tensors that cannot be read, each with the reason, such as "sparse". An index that lists a
/// tensor that no shard has puts it here too.
pub(crate) type Unsupported = IndexMap<String, String>;

/// A tensor of a checkpoint that is made from another.
pub(crate) struct Derived {
    pub name: String,
    pub tensor: Tensor,
    /// The position, in the source checkpoint, of the first tensor that it is made from.
    pub input: Option<usize>,
}

impl Checkpoint {
    pub(crate) fn empty() -> Self {
        Self {
            metadata: None,
            tensors: IndexMap::new(),
            unsupported: Arc::default(),
            companions: Arc::default(),
            warnings: Vec::new(),
            origin: Origin::nowhere(),
            history: History::default(),
        }
    }

    /// A copy of this checkpoint with its tensors replaced by `derived`. Those must be in the order
    /// of their inputs and have distinct names, which an edit's builder ensures.
    pub(crate) fn derive(self: &Arc<Self>, derived: impl IntoIterator<Item = Derived>) -> Self {
        let (inputs, tensors) =
            derived.into_iter().map(|each| (each.input, (each.name, each.tensor))).unzip();
        self.with_tensors(tensors, inputs)
    }

    /// As [`Checkpoint::derive`], with the input of each tensor in `inputs`.
    pub(crate) fn with_tensors(
        self: &Arc<Self>,
        tensors: IndexMap<String, Tensor>,
        inputs: Vec<Option<usize>>,
    ) -> Self {
        assert_eq!(inputs.len(), tensors.len(), "two tensors have one name");
        let homes = inputs.into_iter().map(|input| self.home_of(input?)).collect();
        let opened = self.history.lineage.as_ref().map_or(self, |lineage| &lineage.opened).clone();
        let lineage = Some(Lineage { opened, homes }.into());
        Self {
            metadata: self.metadata.clone(),
            tensors,
            unsupported: self.unsupported.clone(),
            companions: self.companions.clone(),
            warnings: self.warnings.clone(),
            origin: self.origin.clone(),
            history: History { lineage, ..self.history.clone() },
        }
    }

    /// A copy of this checkpoint with `change` applied to every tensor.
    #[cfg(test)]
    pub(crate) fn map_tensors(self: &Arc<Self>, change: impl Fn(&Tensor) -> Tensor) -> Self {
        self.derive(self.tensors().enumerate().map(|(position, (name, tensor))| Derived {
            name: name.to_owned(),
            tensor: change(tensor),
            input: Some(position),
        }))
    }

    /// Records why its files are not a whole model. It still opens, with a warning.
    pub(crate) fn note_incomplete(&mut self, reason: Error) {
        let cure = reason.hint().and_then(|hint| hint.lines().next()).unwrap_or_default();
        self.warnings.push(format!("{reason}: {cure}"));
        self.origin.incomplete = Some(reason);
    }

    pub(crate) fn is_edited(&self) -> bool {
        self.history.lineage.is_some()
    }

    /// The checkpoint before any edit.
    pub(crate) fn opened(&self) -> &Self {
        self.history.lineage.as_ref().map_or(self, |lineage| &lineage.opened)
    }

    /// The position in [`Checkpoint::opened`] of the first tensor that this one is made from.
    pub(crate) fn home_of(&self, position: usize) -> Option<usize> {
        self.history.lineage.as_ref().map_or(Some(position), |lineage| lineage.homes[position])
    }

    /// The position in [`Checkpoint::opened`] of the tensor that this one stands in for. Of several
    /// that have one home, only the first does.
    pub(crate) fn predecessor_of(&self, position: usize) -> Option<usize> {
        self.home_of(position)
            .filter(|&home| position == 0 || self.home_of(position - 1) != Some(home))
    }

    /// What a tensor was called before any edit.
    pub(crate) fn name_when_opened<'a>(&'a self, name: &'a str) -> &'a str {
        let position = self.tensors.get_index_of(name).and_then(|now| self.predecessor_of(now));
        position.and_then(|old| self.opened().tensors.get_index(old)).map_or(name, |(old, _)| old)
    }

    /// The tensors that stand in for those that were opened, by their old names.
    pub(crate) fn successors(&self) -> HashMap<&str, (&str, &Tensor)> {
        let old_name = |position| self.opened().tensors.get_index(self.predecessor_of(position)?);
        let all = self.tensors().enumerate();
        all.filter_map(|(position, new)| Some((old_name(position)?.0.as_str(), new))).collect()
    }

    /// The files that its tensors come from: its own, then those that edits have mixed in.
    pub(crate) fn files_used(&self) -> impl Iterator<Item = &BlobRef> {
        self.origin.files().iter().chain(self.history.operand_files.iter())
    }

    /// The type that the source gives a metadata key, in a format that has more than strings.
    pub(crate) fn value_type(&self, key: &str) -> Option<ValueType> {
        self.origin.value_types.get(key).map(|(kind, _)| *kind)
    }

    /// What it has of the layers that edits have quantized.
    pub(crate) fn newly_quantized(&self) -> Present<'_> {
        quantized::present(&self.history.quantized, self.tensors())
    }

    /// Whether it has the names, layouts and keys of a GGUF file.
    pub(crate) fn is_gguf(&self) -> bool {
        self.history.is_gguf.unwrap_or_else(|| self.origin.layout.files().any(|file| file.is_gguf))
    }

    /// The metadata that edits have set.
    pub(crate) fn metadata_set(&self) -> impl Iterator<Item = (&str, &str)> {
        self.metadata().filter(|(key, _)| self.history.keys_set.iter().any(|it| it == key))
    }

    /// The folders of its components that are not among its companions, each after its parent.
    pub(crate) fn unlisted_folders(&self) -> impl Iterator<Item = &Path> {
        let all =
            self.origin.layout.components.iter().flat_map(|each| Path::new(&each.name).ancestors());
        let mut folders: BTreeSet<_> = all.filter(|path| path.parent().is_some()).collect();
        for companion in &self.companions.entries {
            folders.remove(&*companion.relative);
        }
        folders.into_iter()
    }

    /// The names of the tensors that have a block type.
    pub(crate) fn block_tensors(&self) -> NameList {
        self.tensors().filter(|(_, each)| each.dtype().is_block()).map(|(name, _)| name).collect()
    }

    /// The tensors that are of no more use once the blocks that `is_decoded` picks have been: the
    /// scales that those values include, and the scales of their inputs.
    pub(crate) fn scales_of_blocks(&self, is_decoded: impl Fn(&str) -> bool) -> HashSet<&str> {
        let applied =
            self.tensors().filter_map(|(name, it)| it.scale().filter(|_| is_decoded(name)));
        let applied: HashSet<_> = applied.map(Tensor::address).collect();
        let scales = self.tensors().filter(|(_, it)| applied.contains(&it.address()));
        let with_input = scales.flat_map(|(name, _)| {
            let input = name
                .strip_suffix("scale")
                .and_then(|it| self.tensors.get_key_value(&format!("{it}input_scale")));
            input.map(|(name, _)| &**name).into_iter().chain([name])
        });
        with_input.collect()
    }

    /// This checkpoint with its block types decoded to F32.
    pub(crate) fn decoded(self: &Arc<Self>) -> Self {
        let spent = self.scales_of_blocks(|_| true);
        let kept = self.tensors().enumerate().filter(|(_, (name, _))| !spent.contains(name));
        self.derive(kept.map(|(position, (name, tensor))| Derived {
            name: name.to_owned(),
            tensor: tensor.decoded(),
            input: Some(position),
        }))
    }

    /// The tensors, in the order of their data.
    #[must_use]
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The tensors, with `layers.2` before `layers.10`.
    pub(crate) fn in_natural_order(&self) -> Vec<(&str, &Tensor)> {
        let mut tensors: Vec<_> = self.tensors().collect();
        tensors.sort_by_cached_key(|&(name, _)| {
            // Each run of digits gets its length before it, so that plain order is numeric.
            let mut key = Vec::with_capacity(name.len() + 8);
            for run in name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
                if run[0].is_ascii_digit() {
                    key.extend([b'0', run.len().min(255) as u8]);
                }
                key.extend(run);
            }
            key
        });
        tensors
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

    /// Warnings about how the source departs from its format, and from edits.
    #[must_use]
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub(crate) fn nbytes(&self) -> u64 {
        self.tensors.values().map(Tensor::nbytes).sum()
    }
}
