//! Whether each tie has a tensor, and the config ties what the tensors do.

use super::form::Form;
use super::mismatch::Mismatch;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::model::ties::{self, Link};
use crate::model::{Part, TIE_SETTING};
use crate::text::{NameList, quoted};

/// The ties of the metadata whose tensors have gone or have other names.
pub(super) fn to_nothing(checkpoint: &Checkpoint, form: Form) -> Option<Error> {
    let has = |name: &str| checkpoint.tensors.contains_key(name);
    let is_kept = |pair: &(&str, &str)| {
        checkpoint.metadata.as_ref().is_some_and(|it| it.get(pair.0) == Some(pair.1))
    };
    let listed = ties::in_metadata(checkpoint.opened()).filter(is_kept);
    let lost: NameList =
        listed.filter(|(tied, stored)| !has(tied) && !has(stored)).map(|(tied, _)| tied).collect();
    if !lost.is_empty() {
        return Some(
            Error::invalid(format!("the metadata ties {lost} to tensors that are gone"))
                .with_hint("give each the name of its tensor there, or remove those keys"),
        );
    }
    matches!(form, Form::Folder | Form::FolderInPlace).then_some(())?;
    let has_component = |name: &str| {
        let prefix = name.split_inclusive('.').next().unwrap_or_default();
        checkpoint.names().any(|other| other.starts_with(prefix))
    };
    let mut listed = ties::in_components(checkpoint).into_iter();
    let (tied, _) = listed.find(|(tied, stored)| !has(stored) && has_component(tied))?;
    Some(ties::cannot_update(&tied))
}

pub(super) fn mismatches(part: &Part<'_>, before: &Part<'_>) -> Result<Vec<Mismatch>> {
    let old_links = before.links();
    let mut found = Vec::new();
    for link in part.links().iter().filter(|_| part.architecture.class.is_some()) {
        let Link { weight, origin, tied, is_on } = link;
        let old = old_links.iter().find(|it| it.weight.tied.loaded == weight.tied.loaded);
        let was_stored = |name: &String| before.checkpoint.tensors.contains_key(name);
        let key = format!("{}{TIE_SETTING}", weight.config);
        let [first, second] = [origin, tied].map(|name| quoted(name));
        let identity = &weight.tied.loaded;
        match [origin, tied].map(|name| part.checkpoint.tensors.get(name)) {
            // Dropping a stored head is what the user asked for.
            [Some(_), None]
                if !is_on
                    && part.architecture.is_declared
                    && !part.is_always_tied(weight)
                    && old.is_none_or(|it| !was_stored(&it.tied)) =>
            {
                let message = format!("does not tie {second} to {first}, and it is not stored");
                found.push(Mismatch::new(
                    part,
                    identity,
                    &message,
                    format!("store it, or set {key} to true"),
                ));
            }
            [Some(one), Some(other)]
                if part.says_tied(&weight.config)
                    && *is_on
                    && is_parted(part, before, link, old)?
                    && !one.equals(other)? =>
            {
                let message = format!("ties {second} to {first}, but they differ");
                found.push(Mismatch::new(
                    part,
                    identity,
                    &message,
                    format!("remove one of them, or set {key} to false"),
                ));
            }
            _ => {}
        }
    }
    Ok(found)
}

/// Whether an edit may have made two tied copies differ, by reaching one alone or by tying them.
/// Only then are they read. Copies that differed in the source are not tied, whatever it says.
fn is_parted(
    part: &Part<'_>,
    before: &Part<'_>,
    link: &Link<'_>,
    old: Option<&Link<'_>>,
) -> Result<bool> {
    let Some(old) = old.filter(|_| part.checkpoint.companions.replaced.is_none()) else {
        return Ok(false);
    };
    if !before.says_tied(&old.weight.config) {
        return Ok(true);
    }
    let [one, other] = [&link.origin, &link.tied].map(|name| &part.checkpoint.tensors[name]);
    match [&old.origin, &old.tied].map(|name| before.checkpoint.tensors.get(name)) {
        [Some(origin), Some(tied)] => {
            Ok(one.is_same_as(origin) != other.is_same_as(tied) && origin.equals(tied)?)
        }
        _ => Ok(true),
    }
}
