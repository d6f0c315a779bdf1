//! The weights files of a model's folder: which tensors, metadata and name each one has.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::checkpoint::{Checkpoint, Component};
use crate::error::{Error, Result};
use crate::format::metadata::MetadataChange;
use crate::format::shard_index::{self, OwnKeys};
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};
use crate::text::NameList;

/// A tensor as a file has it.
#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    /// The tensor's name without its component's prefix.
    pub name: &'a str,
    pub tensor: &'a Tensor,
    /// Its place in the checkpoint that is being written.
    pub number: usize,
}

pub(crate) fn named<'a>(members: &[Member<'a>]) -> Vec<(&'a str, &'a Tensor)> {
    members.iter().map(|each| (each.name, each.tensor)).collect()
}

/// A file to write, and its tensors.
pub(crate) type Shard<'a> = (ContentRef, Vec<Member<'a>>);

pub(super) fn members(checkpoint: &Checkpoint) -> impl Iterator<Item = Member<'_>> {
    let tensors = checkpoint.tensors().enumerate();
    tensors.map(|(number, (name, tensor))| Member { name, tensor, number })
}

/// The tensors of each component.
pub(super) fn by_component(checkpoint: &Checkpoint) -> Result<Vec<Vec<Member<'_>>>> {
    if !checkpoint.origin.layout.has_prefixes() {
        return Ok(vec![members(checkpoint).collect()]);
    }
    let names = checkpoint.origin.layout.components.iter().map(|component| component.name.as_str());
    let numbers: HashMap<_, _> = names.clone().zip(0..).collect();
    let mut parts = vec![Vec::new(); names.len()];
    let mut strays = NameList::default();
    for member in members(checkpoint) {
        let halves = member.name.split_once('.');
        match halves.and_then(|(prefix, name)| Some((*numbers.get(prefix)?, name))) {
            Some((number, name)) => parts[number].push(Member { name, ..member }),
            None => strays.push(member.name),
        }
    }
    if strays.is_empty() {
        return Ok(parts);
    }
    let prefixes: NameList = names.map(|name| format!("{name}.")).collect();
    Err(Error::invalid(format!("some tensors belong to no component of the model: {strays}"))
        .with_hint(format!("rename each to begin with one of {prefixes}, or remove it")))
}

/// Groups a component's `members` by file. Each goes in the file that held its source tensor, and
/// new ones go in the last. `first` is the source position of the component's first tensor.
pub(super) fn by_file<'a>(
    checkpoint: &Checkpoint,
    component: &Component,
    members: &[Member<'a>],
    first: usize,
) -> Vec<Vec<Member<'a>>> {
    let ends = component.files.iter().scan(first, |end, file| {
        *end += file.tensors;
        Some(*end)
    });
    let ends: Vec<_> = ends.collect();
    let mut groups = vec![Vec::new(); ends.len().max(1)];
    let last = groups.len() - 1;
    for member in members {
        let home = checkpoint.home_of(member.number).filter(|&home| home >= first);
        let number = ends.partition_point(|&end| home.is_none_or(|home| end <= home));
        groups[number.min(last)].push(*member);
    }
    groups
}

/// How the checkpoint's metadata differs from that of its source files.
pub(super) fn metadata_change(checkpoint: &Checkpoint) -> MetadataChange<'_> {
    let old = checkpoint.origin.layout.metadata.as_ref();
    MetadataChange::between(old, checkpoint.metadata.as_ref(), &checkpoint.history.keys_set)
}

impl Component {
    pub(crate) fn as_one_file(
        &self,
        file: ContentRef,
        members: &[Member<'_>],
        digits: usize,
    ) -> Vec<(PathBuf, ContentRef)> {
        if self.required_index().is_some() {
            return self.as_shards(&[(file, members.to_vec())], digits);
        }
        vec![(self.path(self.naming().file()), file)]
    }

    /// Names the shards, and adds their index.
    pub(crate) fn as_shards(
        &self,
        shards: &[Shard<'_>],
        digits: usize,
    ) -> Vec<(PathBuf, ContentRef)> {
        let naming = self.naming();
        let names = (1..).map(|number| naming.shard(number, shards.len(), digits));
        let shards = names.zip(shards);
        let index = self.index_of(shards.clone().map(|(name, (_, members))| (name, &members[..])));
        let index = (self.required_index().unwrap_or_else(|| naming.index()), index);
        let files = shards.map(|(name, (file, _))| (name, file.clone())).chain([index]);
        files.map(|(name, file)| (self.path(name), file)).collect()
    }

    /// Builds the index for `shards`, keeping the source index's other keys. Shard names are
    /// relative to the index's folder.
    pub(crate) fn index_of<'a>(
        &self,
        shards: impl Iterator<Item = (String, &'a [Member<'a>])>,
    ) -> ContentRef {
        let shards: Vec<_> = shards.collect();
        let members = || shards.iter().flat_map(|(_, members)| *members);
        let homes = shards
            .iter()
            .flat_map(|(file, members)| members.iter().map(|each| (each.name, file.as_str())));
        let size = members().map(|each| each.tensor.nbytes()).sum();
        let values = Tensor::count_values(members().map(|each| each.tensor));
        let none = OwnKeys::default();
        let (own, before) = self.index.as_ref().map_or((&none, 0), |old| (&old.own, old.values));
        content::bytes(shard_index::to_file(homes, own, size, [before, values]))
    }
}
