//! Tied weights: one tensor with several names.
//!
//! A tie is known from the architecture and its config, from a pickle's shared storage, or from the
//! metadata, where `save_model` names the stored tensor under each of the other names.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Model, Part, TEXT_CONFIG, TIE_SETTING, TiedWeight, head};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::tensor::Tensor;
use crate::text::quoted;

pub(crate) struct Ties<'a> {
    checkpoint: &'a Checkpoint,
    all: Vec<Tie>,
    /// The position in `all` of each name's tie.
    positions: HashMap<String, usize>,
}

#[derive(Default)]
pub(crate) struct Tie {
    /// The names that are stored. A config can tie copies that differ, and those are not tied.
    pub stored: Vec<String>,
    /// The other names, which take their values from the first of those.
    pub aliases: Vec<String>,
}

/// A tie of the architecture, under the names that a checkpoint has or would have for it.
pub(crate) struct Link<'a> {
    pub weight: &'a TiedWeight,
    pub origin: String,
    pub tied: String,
    /// Whether the config has it in force.
    pub is_on: bool,
}

pub(crate) fn is_in_metadata(checkpoint: &Checkpoint, (key, value): (&str, &str)) -> bool {
    key != "format"
        && checkpoint.tensors.contains_key(value)
        && !checkpoint.tensors.contains_key(key)
}

/// The ties of the metadata, as pairs of a tied name and the name of the stored tensor.
pub(crate) fn in_metadata(checkpoint: &Checkpoint) -> impl Iterator<Item = (&str, &str)> {
    checkpoint.metadata().filter(|&pair| is_in_metadata(checkpoint, pair))
}

/// The same for the components of a pipeline, whose metadata lacks their prefixes.
pub(crate) fn in_components(checkpoint: &Checkpoint) -> Vec<(String, String)> {
    let components = checkpoint.origin.layout.components.iter().filter(|it| !it.name.is_empty());
    let pairs = components.flat_map(|component| {
        let pairs = component.metadata.iter().flat_map(|metadata| metadata.iter());
        let is_kept =
            |key: &str| checkpoint.metadata.as_ref().is_some_and(|it| it.get(key).is_some());
        let whole = |name| format!("{}{name}", component.prefix());
        let pairs = pairs.filter(move |&(key, _)| key != "format" && is_kept(key));
        pairs.map(move |(key, value)| (whole(key), whole(value)))
    });
    pairs.filter(|(key, value)| is_in_metadata(checkpoint.opened(), (key, value))).collect()
}

/// The error for an edit that would have to change one of those.
pub(crate) fn cannot_update(tied: &str) -> Error {
    let tied = quoted(tied);
    Error::invalid(format!(
        "the metadata of a component ties {tied} to another tensor, and would go stale"
    ))
    .with_hint("edit that component's folder alone")
}

impl Part<'_> {
    /// Whether the config whose keys begin with `prefix` says that weights are tied. Older configs
    /// of multimodal models say that only in their language model's.
    pub fn says_tied(&self, prefix: &str) -> bool {
        let said = |prefix: &str| self.setting(&format!("{prefix}{TIE_SETTING}"))?.as_bool();
        let default = |prefix: &str| self.architecture.type_at(prefix).is_some_and(|it| it.is_tied);
        let inner = format!("{prefix}{TEXT_CONFIG}");
        // T5's config is saved as tied in any case, with another key to say that it was not.
        let mut kept = self.architecture.type_at(prefix).into_iter().flat_map(|it| &it.when_untied);
        if kept
            .any(|(key, tied)| self.setting(&format!("{prefix}{key}")).is_some_and(|it| it != tied))
        {
            return false;
        }
        match (said(prefix), said(&inner)) {
            (Some(outer), inner) => outer || inner == Some(true),
            (None, Some(inner)) => inner || default(prefix),
            (None, None) => default(prefix) || default(&inner),
        }
    }

    /// Whether a loader ties this weight if it is not stored, whatever the config says. For a head
    /// that was trained apart, that only hides its loss.
    pub fn is_always_tied(&self, weight: &TiedWeight) -> bool {
        self.architecture.type_at(&weight.config).is_some_and(|it| it.is_always_tied)
    }

    /// The architecture's ties.
    pub fn links(&self) -> Vec<Link<'_>> {
        let architecture = &self.architecture;
        let spellings = architecture.ties.iter().flat_map(|it| [&it.origin, &it.tied]);
        let mut found = HashMap::new();
        for each in spellings {
            let names = [&each.stored, &each.loaded];
            let names = names.into_iter().flat_map(|it| [it, architecture.without_prefix(it)]);
            let is_stored = |name: &String| self.checkpoint.tensors.contains_key(name);
            let name = names.map(|name| format!("{}{name}", self.prefix)).find(is_stored);
            found.insert(&each.loaded, name);
        }
        let links = architecture.ties.iter().map(|weight| {
            let is_loaded_form = [&weight.origin, &weight.tied].iter().any(|each| {
                let name = found[&each.loaded].as_ref();
                each.loaded != each.stored
                    && name.is_some_and(|it| it[self.prefix.len()..] == each.loaded)
            });
            let [origin, tied] = [&weight.origin, &weight.tied].map(|each| {
                let own = if is_loaded_form { &each.loaded } else { &each.stored };
                found[&each.loaded].clone().unwrap_or_else(|| format!("{}{own}", self.prefix))
            });
            let is_forced = self.is_always_tied(weight) && !head::is_head(&weight.tied.loaded);
            Link { weight, origin, tied, is_on: is_forced || self.says_tied(&weight.config) }
        });
        links.collect()
    }
}

/// The pairs of tensors that a pickle keeps in one place.
fn sharing_storage(checkpoint: &Checkpoint) -> Vec<(&str, &str)> {
    let mut firsts = HashMap::new();
    let tensors = checkpoint.tensors().filter(|(_, tensor)| tensor.nbytes() > 0);
    let pairs =
        tensors.filter(|_| checkpoint.origin.layout.is_foreign).filter_map(|(name, tensor)| {
            let place = tensor.content.plain().map_or_else(
                || (tensor.address(), 0),
                |run| (Arc::as_ptr(&run.blob).addr(), run.offset),
            );
            let first = *firsts.entry(place).or_insert(name);
            (first != name && tensor.is_same_as(&checkpoint.tensors[first]))
                .then_some((first, name))
        });
    pairs.collect()
}

impl<'a> Ties<'a> {
    pub fn of(model: &Model<'a>) -> Self {
        let checkpoint = model.checkpoint;
        let mut ties = Self { checkpoint, all: Vec::new(), positions: HashMap::new() };
        // A name that some shards lack may be in the others.
        for part in model.parts.iter().filter(|_| !checkpoint.origin.lacks_shards()) {
            for Link { origin, tied, .. } in part.links().iter().filter(|link| link.is_on) {
                ties.link(origin, tied);
            }
        }
        for (tied, stored) in in_metadata(checkpoint) {
            ties.link(stored, tied);
        }
        for (tied, stored) in in_components(checkpoint) {
            ties.link(&stored, &tied);
        }
        for (first, other) in sharing_storage(checkpoint) {
            ties.link(first, other);
        }
        ties
    }

    fn link(&mut self, first: &str, second: &str) {
        let [into, from] = [first, second].map(|name| self.position_for(name));
        if into != from {
            let Tie { stored, aliases } = std::mem::take(&mut self.all[from]);
            self.positions.extend(stored.iter().chain(&aliases).map(|name| (name.clone(), into)));
            self.all[into].stored.extend(stored);
            self.all[into].aliases.extend(aliases);
        }
    }

    fn position_for(&mut self, name: &str) -> usize {
        *self.positions.entry(name.to_owned()).or_insert_with(|| {
            let tie = self.all.push_mut(Tie::default());
            let is_stored = self.checkpoint.tensors.contains_key(name);
            if is_stored { &mut tie.stored } else { &mut tie.aliases }.push(name.to_owned());
            self.all.len() - 1
        })
    }

    /// The ties that have any values.
    pub fn iter(&self) -> impl Iterator<Item = &Tie> {
        self.all.iter().filter(|tie| !tie.stored.is_empty())
    }

    pub fn get(&self, name: &str) -> Option<&Tie> {
        Some(&self.all[*self.positions.get(name)?]).filter(|tie| !tie.stored.is_empty())
    }

    /// The names that may be of the same tensor as `name`, which is among them if there are any.
    pub fn names_with(&self, name: &str) -> impl Iterator<Item = &str> {
        self.get(name).into_iter().flat_map(Tie::names)
    }

    /// The names that are not stored, and stand for a tensor that is.
    pub fn aliases(&self) -> impl Iterator<Item = &str> + Clone {
        let ties = self.all.iter().filter(|tie| !tie.stored.is_empty());
        ties.flat_map(|tie| &tie.aliases).map(String::as_str)
    }

    /// The tensor that has this name or alias, and the name that it is stored under.
    pub fn resolve(&self, name: &str) -> Option<(&'a str, &'a Tensor)> {
        let tensors = &self.checkpoint.tensors;
        let found = tensors.get_key_value(name);
        let found = found.or_else(|| tensors.get_key_value(&self.get(name)?.stored[0]));
        found.map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Whether two names are one tensor. Copies that a config ties are read to tell.
    pub fn are_tied(&self, first: &str, second: &str) -> Result<bool> {
        let is_listed =
            self.positions.get(first).is_some_and(|it| self.positions.get(second) == Some(it));
        match (self.resolve(first), self.resolve(second)) {
            (Some((_, first)), Some((_, second))) if is_listed => first.equals(second),
            _ => Ok(false),
        }
    }

    /// Whether `holds` for `name`, or for another name of its tensor.
    pub fn any_name(&self, name: &str, holds: impl Fn(&str) -> bool) -> Result<bool> {
        if holds(name) {
            return Ok(true);
        }
        for other in self.names_with(name) {
            if holds(other) && self.are_tied(name, other)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Tie {
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.stored.iter().chain(&self.aliases).map(String::as_str)
    }
}
