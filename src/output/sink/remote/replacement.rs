//! Which of the files at a remote OUT an output replaces or removes, and whether it may.

use std::collections::{BTreeMap, BTreeSet};

use super::marker::Marker;
use super::model_files::{Weights, described_folder, home_of, is_entry_point, is_index, split};
use super::neighbours::{Neighbours, New};
use super::occupant::Occupant;
use crate::error::{Error, Result};
use crate::format::family::Family;
use crate::format::shard_index::ShardName;
use crate::format::weights_name::ADAPTER_STEM;
use crate::source::is_weights;
use crate::storage::map_overlapping;
use crate::storage::remote::{Destination, StoredFiles, prefix_of};
use crate::tensor::content::ContentRef;
use crate::text::printable;

type Files = [(String, ContentRef)];

#[derive(Default)]
pub(crate) struct Replacement {
    /// What was at OUT. Nothing is published unless that is still so.
    pub seen: StoredFiles,
    /// The keys to remove, each index before any shard.
    pub removed: Vec<String>,
    /// The weights that stay beside the new ones.
    pub other_weights: Vec<String>,
    /// `None` for files that have no folder of their own.
    pub(super) folder: Option<Folder>,
}

pub(super) struct Folder {
    pub prefix: String,
    /// The folders that hold the model: its own, and those of its components.
    homes: BTreeSet<String>,
    pub was_vacant: bool,
    /// The marker of an interrupted run.
    pub marker: Option<Marker>,
    /// The text of the old model's configs that are there now, by key.
    pub configs: BTreeMap<String, String>,
}

impl Folder {
    /// Whether a loader of the model might read this file.
    pub fn concerns(&self, key: &str) -> bool {
        home_of(key).is_some_and(|home| self.homes.contains(home))
    }
}

impl Replacement {
    /// For one file, or a set of shards whose first is the one that a reader opens.
    pub fn of_files(destination: &Destination, files: &Files, force: bool) -> Result<Self> {
        let refusal = |key: &str, what: &str, hint: &str| {
            let address = printable(&destination.address_of(key));
            Err(Error::invalid(format!("the output {address} {what}")).with_hint(hint))
        };
        let out = &destination.key;
        let is_set = files.len() > 1;
        if is_set && destination.find(out, false)?.is_some() {
            return refusal(out, "would stay as it is, beside its new shards", "give another name");
        }
        let found = map_overlapping(files, true, |(key, _)| destination.find(key, force))?;
        let seen = files.iter().zip(found).filter_map(|((key, _), it)| Some((key.clone(), it?)));
        let seen: StoredFiles = seen.collect();
        match seen.keys().next() {
            Some(key) if !force => refusal(key, "already exists", "give --force to replace it"),
            Some(key) if is_set && *key == files[0].0 && !destination.is_atomic() => refusal(
                key,
                "begins a set of shards, and a reader could get some old and some new",
                "give another name, or delete that object first",
            ),
            Some(key)
                if !is_set && ShardName::parse_any(split(key).1).is_some_and(|it| it.total > 1) =>
            {
                refusal(key, "is one shard of a model", "give another name, or the model's folder")
            }
            _ => Ok(Self { seen, ..Self::default() }),
        }
    }

    /// For a model's folder. The earlier model's weights go, and what described them to a loader.
    pub fn of_folder(destination: &Destination, occupant: Occupant, files: &Files) -> Result<Self> {
        let new: New<'_> = files.iter().map(|(key, file)| (key.as_str(), file)).collect();
        let homes = new.keys().filter_map(|key| home_of(key)).chain([&*destination.key]);
        let mut folder = Folder {
            prefix: prefix_of(&destination.key),
            homes: homes.map(str::to_owned).collect(),
            was_vacant: occupant.is_vacant(),
            marker: occupant.marker.clone(),
            configs: BTreeMap::new(),
        };
        let mut old = old_weights(&occupant, files);
        old.extend(occupant.marker.iter().flat_map(|it| it.removed.iter().cloned()));
        // With no such weights, those files are of weights that stay, or the user's own start of a model.
        if !old.is_empty() {
            let describing = occupant.files.keys().filter(|key| described_folder(key).is_some());
            old.extend(describing.filter(|key| folder.concerns(key)).cloned());
        }
        old.extend(occupant.leftovers.iter().cloned());
        old.retain(|key| occupant.files.contains_key(key));

        let (touched, staying): (Vec<_>, Vec<_>) = occupant
            .files
            .keys()
            .map(String::as_str)
            .filter(|key| folder.homes.contains(home_of(key).unwrap_or(split(key).0)))
            .partition(|key| old.contains(*key) || new.contains_key(key));
        for key in touched.iter().filter(|key| is_entry_point(key)) {
            folder.configs.insert((*key).to_owned(), read_config(destination, key)?);
        }
        let set_aside = occupant.marker.map(|it| it.configs).unwrap_or_default();
        Neighbours {
            destination,
            new: &new,
            touched: &touched,
            staying: &staying,
            set_aside: &set_aside,
        }
        .check()?;

        let mut removed: Vec<_> =
            old.into_iter().filter(|key| !new.contains_key(key.as_str())).collect();
        removed.sort_by_key(|key| !is_index(key));
        let others = staying.iter().filter(|key| is_weights(split(key).1));
        let other_weights = others.map(|key| key[folder.prefix.len()..].to_owned()).collect();
        Ok(Self { seen: occupant.files, removed, other_weights, folder: Some(folder) })
    }

    /// The files besides weights that go with the earlier model, by their paths in the folder.
    pub fn removed_companions(&self) -> Vec<String> {
        let start = self.folder.as_ref().map_or(0, |it| it.prefix.len());
        let others = self.removed.iter().filter(|key| !is_weights(split(key).1));
        others.map(|key| key[start..].to_owned()).collect()
    }

    /// Removes this key too, if it is there and is not one of the new `files`.
    pub fn remove(&mut self, key: String, files: &Files) {
        let is_kept = files.iter().any(|(new, _)| *new == key);
        if self.seen.contains_key(&key) && !is_kept && !self.removed.contains(&key) {
            self.removed.push(key);
        }
    }
}

/// The keys of the sets of weights that have the name of a new one. PyTorch's files count only under the
/// names that loaders look for and where there are no safetensors, since only then are they the model.
fn old_weights(occupant: &Occupant, files: &Files) -> BTreeSet<String> {
    let set_of =
        |key: &str| Weights::of(key).map(|it| ((split(key).0.to_owned(), it.set), it.family));
    let mut sets: BTreeMap<_, Vec<_>> =
        files.iter().filter_map(|(key, _)| Some((set_of(key)?.0, Vec::new()))).collect();
    for key in occupant.files.keys().filter(|key| !occupant.leftovers.contains(*key)) {
        if let Some((set, family)) = set_of(key)
            && let Some(members) = sets.get_mut(&set)
        {
            members.push((key, family));
        }
    }
    let mut old = BTreeSet::new();
    for members in sets.values() {
        let has_safetensors = members.iter().any(|(_, family)| *family == Family::Safetensors);
        for (key, _) in members.iter().filter(|(key, it)| {
            *it == Family::Safetensors || (!has_safetensors && is_for_loaders(key))
        }) {
            let shards = occupant.shards.get(*key).into_iter().flatten();
            old.extend(shards.filter(|it| is_weights(split(it).1)).chain([*key]).cloned());
        }
    }
    old
}

fn is_for_loaders(key: &str) -> bool {
    let name = split(key).1;
    let stems = ["pytorch_model", "diffusion_pytorch_model", ADAPTER_STEM];
    name.contains(".bin") && stems.iter().any(|stem| name.starts_with(stem))
}

fn read_config(destination: &Destination, key: &str) -> Result<String> {
    String::from_utf8(destination.read(key)?).map_err(|_| {
        Error::invalid(format!("{} is not UTF-8", printable(&destination.address_of(key))))
            .with_hint("remove it, or choose a new folder")
    })
}
