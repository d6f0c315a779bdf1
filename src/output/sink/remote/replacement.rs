//! Which of the files at a remote OUT an output replaces or removes, and whether it may.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::marker::Marker;
use super::neighbours::Neighbours;
use super::occupant::Occupant;
use crate::error::{Error, Result};
use crate::format::family::Family;
use crate::format::shard_index;
use crate::format::shard_name::ShardName;
use crate::format::weights_name::{ADAPTER_STEM, MODEL_STEMS, WeightsName};
use crate::model::files::{Weights, home_of, is_entry_point, is_index, split};
use crate::output::refusals;
use crate::source::is_weights;
use crate::storage::map_overlapping;
use crate::storage::remote::{Destination, StoredFiles, prefix_of};
use crate::tensor::content::ContentRef;
use crate::text::{printable, shown};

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
        let address = |key: &str| PathBuf::from(destination.address_of(key));
        let refusal = |key: &str, what: &str, hint: &str| {
            Err(Error::invalid(format!("the output {} {what}", shown(&address(key))))
                .with_hint(hint))
        };
        let out = &destination.key;
        let is_set = files.len() > 1;
        if is_set && destination.find(out, false)?.is_some() {
            return Err(refusals::stays_beside_shards(&address(out)));
        }
        let found = map_overlapping(files, true, |(key, _)| destination.find(key, force))?;
        let seen = files.iter().zip(found).filter_map(|((key, _), it)| Some((key.clone(), it?)));
        let seen: StoredFiles = seen.collect();
        match seen.keys().next() {
            Some(key) if !force => Err(refusals::already_exists(&address(key))),
            Some(key) if is_set && *key == files[0].0 && !destination.is_atomic() => refusal(
                key,
                "begins a set of shards, and a reader could get some old and some new",
                "give another name, or delete that object first",
            ),
            Some(key) if !is_set && is_a_shard(destination, key)? => {
                refusal(key, "is one shard of a model", "give another name, or the model's folder")
            }
            _ => Ok(Self { seen, ..Self::default() }),
        }
    }

    /// For a model's folder. The earlier model's weights go, and what described them to a loader.
    pub fn of_folder(destination: &Destination, occupant: Occupant, files: &Files) -> Result<Self> {
        let new: HashMap<_, _> = files.iter().map(|(key, file)| (key.as_str(), file)).collect();
        let homes = new.keys().filter_map(|key| home_of(key)).chain([&*destination.key]);
        let mut folder = Folder {
            prefix: prefix_of(&destination.key),
            homes: homes.map(str::to_owned).collect(),
            was_vacant: occupant.is_vacant(),
            marker: occupant.marker.clone(),
            configs: BTreeMap::new(),
        };
        let Marker { removed, configs: set_aside, .. } =
            occupant.marker.clone().unwrap_or_default();
        let mut old = old_weights(&occupant, files);
        old.extend(removed.into_iter().chain(occupant.leftovers));
        let present: BTreeSet<_> =
            occupant.files.keys().chain(set_aside.keys()).map(String::as_str).collect();
        let mut outdated = Vec::new();
        for home in &folder.homes {
            let is_here = |key: &&str| home_of(key) == Some(home);
            let new = new
                .iter()
                .map(|(key, file)| (*key, *file))
                .filter(|(key, _)| is_here(key))
                .collect();
            let present = present.iter().copied().filter(is_here).collect();
            let neighbours = Neighbours {
                destination,
                folder: home,
                new,
                present,
                set_aside: &set_aside,
                old: &old,
            };
            outdated.extend(neighbours.outdated()?.into_iter().map(str::to_owned));
        }
        old.extend(outdated);
        old.retain(|key| present.contains(key.as_str()) && !new.contains_key(key.as_str()));

        for key in occupant.files.keys().filter(|key| is_entry_point(key)) {
            if folder.concerns(key) && (new.contains_key(key.as_str()) || !old.is_empty()) {
                folder.configs.insert(key.clone(), read_config(destination, key)?);
            }
        }
        let is_staying = |key: &&String| !old.contains(*key) && !new.contains_key(key.as_str());
        let others = occupant.files.keys().filter(is_staying);
        let others =
            others.filter(|key| folder.homes.contains(split(key).0) && is_weights(split(key).1));
        let other_weights = others.map(|key| key[folder.prefix.len()..].to_owned()).collect();
        let mut removed = Vec::from_iter(old);
        removed.sort_by_key(|key| !is_index(key));
        Ok(Self { seen: occupant.files, removed, other_weights, folder: Some(folder) })
    }

    /// Leaves alone the weights that are not among `own`, for an output that replaces its source.
    pub fn spare_weights_besides(&mut self, own: &[&str]) {
        self.removed.retain(|key| !is_weights(split(key).1) || own.contains(&key.as_str()));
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

/// Whether its name, or an index of a usual name beside it, shows a file to be one of several.
fn is_a_shard(destination: &Destination, key: &str) -> Result<bool> {
    let (folder, name) = split(key);
    for stem in MODEL_STEMS {
        let index = prefix_of(folder) + &WeightsName::plain(stem).index();
        if destination.find(&index, false)?.is_some() {
            let index = shard_index::parse(&destination.read(&index)?).unwrap_or_default();
            if index.shards.contains(Path::new(name)) {
                return Ok(true);
            }
        }
    }
    Ok(ShardName::parse_any(name).is_some_and(|it| it.total > 1))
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
