//! Which of the files at a remote OUT an output replaces or removes, and whether it may.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::marker::Marker;
use super::model_files::{Weights, described_folder, is_entry_point, is_index, split};
use super::occupant::Occupant;
use crate::error::{Error, Result};
use crate::format::family::Family;
use crate::format::json;
use crate::format::shard_index::ShardName;
use crate::source::is_weights;
use crate::storage::map_overlapping;
use crate::storage::remote::{Destination, StoredFiles, prefix_of};
use crate::tensor::content::ContentRef;
use crate::text::{printable, some_of};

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
    /// The marker of an interrupted run.
    pub marker: Option<Marker>,
    /// The text of the old model's configs that are there now, by key.
    pub configs: BTreeMap<String, String>,
}

impl Folder {
    /// Whether a loader of the model might read this file.
    pub fn concerns(&self, key: &str) -> bool {
        let home = described_folder(key).or_else(|| Weights::of(key).map(|_| split(key).0));
        home.is_some_and(|home| self.homes.contains(home))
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
        if is_set && destination.find(out)?.is_some() {
            return refusal(out, "would stay as it is, beside its new shards", "give another name");
        }
        let found = map_overlapping(files, true, |(key, _)| destination.find(key))?;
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
        let new: HashMap<_, _> = files.iter().map(|(key, file)| (key.as_str(), file)).collect();
        let homes = new.keys().filter_map(|key| {
            described_folder(key).or_else(|| Weights::of(key).map(|_| split(key).0))
        });
        let homes = homes.chain([&*destination.key]).map(str::to_owned).collect();
        let prefix = prefix_of(&destination.key);
        let mut folder =
            Folder { prefix, homes, marker: occupant.marker.clone(), configs: BTreeMap::new() };
        let mut old = old_weights(&occupant, files);
        old.extend(occupant.marker.iter().flat_map(|it| it.removed.iter().cloned()));
        let is_other = |key: &&String| {
            !old.contains(*key)
                && !occupant.leftovers.contains(*key)
                && !new.contains_key(key.as_str())
        };
        let others = occupant.files.keys().filter(is_other);
        let others =
            others.filter(|key| folder.homes.contains(split(key).0) && is_weights(split(key).1));
        let others: Vec<_> = others.cloned().collect();
        let loadable: Vec<_> =
            others.iter().filter(|key| Weights::of(key).is_some()).cloned().collect();
        // With no weights, the files are the user's own start of a model, such as its tokenizer.
        if !old.is_empty() || !loadable.is_empty() {
            let described = occupant.files.keys().filter(|key| described_folder(key).is_some());
            old.extend(described.filter(|key| folder.concerns(key)).cloned());
        }
        old.extend(occupant.leftovers);
        old.retain(|key| occupant.files.contains_key(key));
        let is_touched = |key: &&String| old.contains(*key) || new.contains_key(key.as_str());
        for key in occupant.files.keys().filter(is_touched).filter(|key| is_entry_point(key)) {
            folder.configs.insert(key.clone(), read_config(destination, key)?);
        }
        check_configs_stay(destination, &folder, &new, &loadable)?;
        let mut removed: Vec<_> =
            old.into_iter().filter(|key| !new.contains_key(key.as_str())).collect();
        removed.sort_by_key(|key| !is_index(key));
        let other_weights =
            others.iter().map(|key| key[folder.prefix.len()..].to_owned()).collect();
        Ok(Self { seen: occupant.files, removed, other_weights, folder: Some(folder) })
    }

    /// Removes this key too, if it is there and is not one of the new `files`.
    pub fn remove(&mut self, key: String, files: &Files) {
        let is_kept = files.iter().any(|(new, _)| *new == key);
        if self.seen.contains_key(&key) && !is_kept && !self.removed.contains(&key) {
            self.removed.push(key);
        }
    }
}

/// The keys of the sets of weights that have the name of a new one. PyTorch's files count only where
/// there are no safetensors, since only then are they the model.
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
        for (key, _) in
            members.iter().filter(|(_, it)| *it == Family::Safetensors || !has_safetensors)
        {
            let shards = occupant.shards.get(*key).into_iter().flatten();
            old.extend(shards.filter(|it| is_weights(split(it).1)).chain([*key]).cloned());
        }
    }
    old
}

fn read_config(destination: &Destination, key: &str) -> Result<String> {
    String::from_utf8(destination.read(key)?).map_err(|_| {
        Error::invalid(format!("{} is not UTF-8", printable(&destination.address_of(key))))
            .with_hint("remove it, or choose a new folder")
    })
}

/// Fails if weights that stay would get another config than their own.
fn check_configs_stay(
    destination: &Destination,
    folder: &Folder,
    new: &HashMap<&str, &ContentRef>,
    staying: &[String],
) -> Result<()> {
    let set_aside = folder.marker.iter().flat_map(|it| &it.configs);
    for (key, text) in folder.configs.iter().chain(set_aside) {
        let beside: Vec<_> = staying.iter().filter(|it| split(it).0 == split(key).0).collect();
        let Some(first) = beside.first() else { continue };
        let bytes = new.get(key.as_str()).map(|it| it.read_vec(0, it.len())).transpose()?;
        let parse = |bytes: &[u8]| {
            serde_json::from_str::<serde_json::Value>(&json::decode(bytes).ok()?).ok()
        };
        if bytes.is_none_or(|bytes| parse(&bytes) != parse(text.as_bytes())) {
            let names: Vec<_> = beside.iter().map(|it| split(it).1.to_owned()).collect();
            return Err(Error::invalid(format!(
                "{} has other weights, which its {} would no longer describe: {}",
                printable(&destination.address_of(split(first).0)),
                split(key).1,
                some_of(&names)
            ))
            .with_hint("remove them first, or choose a new folder"));
        }
    }
    Ok(())
}
