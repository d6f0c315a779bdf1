//! Keeping some tensors and removing the rest.

use std::collections::HashSet;
use std::sync::Arc;

use super::builder::Builder;
use super::filter::NameFilter;
use super::findings::Findings;
use super::metadata;
use crate::checkpoint::{Checkpoint, PickledValues};
use crate::error::Result;
use crate::model::ties::{self, Tie};
use crate::model::{Model, Ties};

/// Keeps the tensors, and a pickle's plain values, that `filter` includes. A tensor whose stored
/// name goes keeps its values under another of its names that stays.
pub(super) fn apply(
    base: &Arc<Checkpoint>,
    filter: &NameFilter,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let tensors = || base.names().chain(base.unsupported.keys().map(String::as_str));
    let ties = Ties::of(&Model::of(base)?);
    let listed: Vec<_> = ties::in_metadata(base).collect();
    let values = pickled_values(base);
    let mut names: Vec<_> = tensors().chain(listed.iter().map(|&(tied, _)| tied)).collect();
    names.extend(values.iter().map(|(_, path)| path.as_str()));
    // A name that a config ties can be selected. Dropping it would change nothing.
    names.extend(ties.aliases().filter(|_| filter.except.is_empty()));
    findings.mistakes.extend(filter.mistakes(&names.into_iter()));
    if !findings.mistakes.is_empty() && !base.names().any(|name| filter.includes(name)) {
        return Ok(base.clone());
    }
    let mut builder = Builder::new(base);
    for name in tensors().filter(|name| !filter.includes(name)) {
        builder.remove(name);
    }
    // A tie stays with its tensor, unless it is dropped by name.
    for (tied, stored) in listed {
        let is_dropped = filter.except.iter().any(|glob| glob.matches(tied));
        if is_dropped || !(filter.includes(tied) || filter.includes(stored)) {
            builder.remove(tied);
        }
    }
    for Tie { stored, aliases } in ties.iter() {
        let first = &stored[0];
        if let Some(heir) = aliases.iter().find(|name| filter.includes(name))
            && !ties
                .any_name(first, |name| base.tensors.contains_key(name) && filter.includes(name))?
        {
            builder.remove(heir);
            builder.rename(first, heir.clone());
        }
    }
    let mut selected = builder.finish(findings);
    let left_out = values.iter().filter(|(_, path)| !filter.includes(path));
    let left_out: HashSet<_> = left_out.map(|&(key, _)| key).collect();
    metadata::remove_keys(&mut selected, |key| left_out.contains(key));
    Ok(selected.into())
}

/// The metadata keys that stand for a pickle's plain values, each with its path among the tensors.
pub(super) fn pickled_values(checkpoint: &Checkpoint) -> Vec<(&str, String)> {
    let is_pickled =
        |key: &str| key != "format" && !checkpoint.history.keys_set.iter().any(|it| it == key);
    let keys = checkpoint.origin.pickled.iter().flat_map(|PickledValues { prefix, values }| {
        values.iter().map(move |(key, _)| (key, format!("{prefix}{key}")))
    });
    keys.filter(|(key, _)| is_pickled(key)).collect()
}
