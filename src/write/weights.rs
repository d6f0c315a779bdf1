//! The weights files of a model's folder: which tensors, metadata and name each one has.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::serialize;
use crate::checkpoint::{Checkpoint, Component};
use crate::error::{Error, Examples, Result};
use crate::format::metadata::Change;
use crate::format::shard_index::{self, OwnKeys};
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

/// A tensor as a file has it.
#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    /// Without its component's prefix.
    pub name: &'a str,
    pub tensor: &'a Tensor,
    /// Its place in the checkpoint that is being written.
    pub number: usize,
}

pub(super) fn named<'a>(members: &[Member<'a>]) -> Vec<(&'a str, &'a Tensor)> {
    members.iter().map(|each| (each.name, each.tensor)).collect()
}

/// A file to write, and its tensors.
pub(super) type Shard<'a> = (ContentRef, Vec<Member<'a>>);

impl Checkpoint {
    pub(super) fn members(&self) -> impl Iterator<Item = Member<'_>> {
        self.tensors().enumerate().map(|(number, (name, tensor))| Member { name, tensor, number })
    }

    /// The tensors of each component.
    pub(super) fn split(&self) -> Result<Vec<Vec<Member<'_>>>> {
        if !self.layout.has_prefixes() {
            return Ok(vec![self.members().collect()]);
        }
        let names = self.layout.components.iter().map(|component| component.name.as_str());
        let numbers: HashMap<_, _> = names.clone().zip(0..).collect();
        let (mut parts, mut strays) = (vec![Vec::new(); names.len()], Examples::default());
        for member in self.members() {
            let halves = member.name.split_once('.');
            match halves.and_then(|(prefix, name)| Some((*numbers.get(prefix)?, name))) {
                Some((number, name)) => parts[number].push(Member { name, ..member }),
                None => strays.push(member.name),
            }
        }
        if strays.is_empty() {
            return Ok(parts);
        }
        let prefixes: Examples = names.map(|name| format!("{name}.")).collect();
        Err(Error::invalid(format!("some tensors belong to no component of the model: {strays}"))
            .with_hint(format!("rename each to begin with one of {prefixes}, or remove it")))
    }

    /// The folders of its components that are not among its companions, each after its parent.
    pub(crate) fn unlisted_folders(&self) -> impl Iterator<Item = &Path> {
        let all = self.layout.components.iter().flat_map(|each| Path::new(&each.name).ancestors());
        let mut folders: BTreeSet<_> = all.filter(|path| path.parent().is_some()).collect();
        for companion in &self.companions.entries {
            folders.remove(&*companion.relative);
        }
        folders.into_iter()
    }

    /// How its metadata differs from what its files had.
    pub(super) fn metadata_change(&self) -> Change<'_> {
        Change::between(self.layout.metadata.as_ref(), self.metadata.as_ref(), &self.keys_set)
    }

    /// The weights of `model/`: one file for each component, or shards where one header cannot
    /// hold it. A file that cannot be made has the reason in place of its content. Block types
    /// are decoded.
    pub(crate) fn merged_weights(&self) -> Vec<(PathBuf, Result<ContentRef>)> {
        if !self.block_tensors().is_empty() {
            let decoded = self.placed().map(|(place, (name, it))| (place, (name, it.decoded())));
            return Arc::new(self.clone()).with_tensors(decoded).merged_weights();
        }
        let (parts, change, mut files) = (self.split(), self.metadata_change(), Vec::new());
        for (number, component) in self.layout.components.iter().enumerate() {
            let members = parts.as_ref().map_err(Error::clone);
            match members.and_then(|parts| self.merged(component, &parts[number], &change)) {
                Ok(made) => files.extend(made.into_iter().map(|(path, file)| (path, Ok(file)))),
                Err(error) => files.push((component.path(component.naming().file()), Err(error))),
            }
        }
        files
    }

    fn merged(
        &self,
        component: &Component,
        members: &[Member<'_>],
        change: &Change<'_>,
    ) -> Result<Vec<(PathBuf, ContentRef)>> {
        let whole = match &component.files[..] {
            _ if component.name.is_empty() => self.as_file(),
            [only] if only.conforms && self.descent.is_none() => Ok(content::stored(&only.blob)),
            _ => {
                let metadata = change.apply(component.metadata.as_ref());
                serialize::canonical(metadata.as_deref(), named(members))
            }
        };
        match whole {
            Ok(file) => Ok(component.as_one_file(file, members)),
            Err(error) if members.is_empty() => Err(error),
            Err(_) => Ok(component.as_shards(&within_header_limit(component, members, change)?)),
        }
    }
}

/// The source's own shards, whose headers are known to fit, and halves of any that has grown.
fn within_header_limit<'a>(
    component: &Component,
    members: &[Member<'a>],
    change: &Change<'_>,
) -> Result<Vec<Shard<'a>>> {
    let blobs = component.files.iter().map(|file| Arc::as_ptr(&file.blob).addr());
    let numbers: HashMap<_, _> = blobs.zip(0..).collect();
    let (mut groups, mut number) = (vec![Vec::new(); component.files.len().max(1)], 0);
    for member in members {
        let inputs = member.tensor.content.inputs();
        let home = inputs.iter().find_map(|input| numbers.get(&Arc::as_ptr(&input.blob).addr()));
        number = home.copied().unwrap_or(number);
        groups[number].push(*member);
    }
    let mut shards = Vec::new();
    for (number, group) in groups.iter().enumerate().filter(|(_, group)| !group.is_empty()) {
        let own = component.files.get(number).map_or(&component.metadata, |file| &file.metadata);
        let (metadata, mut waiting) = (change.apply(own.as_ref()), vec![&group[..]]);
        while let Some(run) = waiting.pop() {
            match serialize::canonical(metadata.as_deref(), named(run)) {
                Ok(file) => shards.push((file, run.to_vec())),
                // Each piece repeats the metadata, which must be what does not fit.
                Err(error) if run.len() <= group.len().div_ceil(4) => return Err(error),
                Err(_) => waiting.extend([&run[run.len() / 2..], &run[..run.len() / 2]]),
            }
        }
    }
    Ok(shards)
}

impl Component {
    pub(super) fn as_one_file(
        &self,
        file: ContentRef,
        members: &[Member<'_>],
    ) -> Vec<(PathBuf, ContentRef)> {
        if self.required_index().is_some() {
            return self.as_shards(&[(file, members.to_vec())]);
        }
        vec![(self.path(self.naming().file()), file)]
    }

    /// Names the shards, and adds their index.
    pub(super) fn as_shards(&self, shards: &[Shard<'_>]) -> Vec<(PathBuf, ContentRef)> {
        let naming = self.naming();
        let names = (1..).map(|number| naming.shard(number, shards.len()));
        let shards = names.zip(shards);
        let index = self.index_of(shards.clone().map(|(name, (_, members))| (name, &members[..])));
        let index = (self.required_index().unwrap_or_else(|| naming.index()), index);
        let files = shards.map(|(name, (file, _))| (name, file.clone())).chain([index]);
        files.map(|(name, file)| (self.path(name), file)).collect()
    }

    /// An index with the keys of the source's own. Each shard is named from the index's folder.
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
