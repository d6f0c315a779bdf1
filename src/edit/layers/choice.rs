//! Choosing the stack of layers that the user means.

use std::collections::HashSet;

use indexmap::IndexMap;

use crate::checkpoint::Checkpoint;
use crate::edit::filter::NameFilter;
use crate::error::{Error, Result};
use crate::model::{Layers, Model, Part, first_number};
use crate::tensor::Tensor;
use crate::text::{NameList, quoted};

/// Numbered modules with no attention that are this many times smaller than a stack are not
/// mistaken for it. A projector and the first convolutions are such.
const MINOR: u64 = 10;

/// The one stack that `filter` picks.
pub(super) fn choose<'s, 'a>(
    model: &Model<'_>,
    stacks: &'s [(&'a Part<'a>, Layers<'a>)],
    filter: &NameFilter,
) -> Result<(&'a Part<'a>, &'s Layers<'a>)> {
    let is_picked = |(part, layers): &&(&Part<'_>, Layers<'_>)| {
        names(part, layers).any(|name| filter.includes(&name))
    };
    let picked: Vec<_> = stacks.iter().filter(is_picked).collect();
    let globs: NameList = stacks.iter().map(|(part, layers)| layers.glob(part)).collect();
    let class = model.parts.iter().find_map(|part| part.architecture.class.as_deref());
    let (message, hint) = match (&picked[..], class) {
        ([(part, layers)], _) => {
            let size = nbytes(model.checkpoint, names(part, layers));
            let Some(other) = unknown_rival(model, stacks, filter, size) else {
                return Ok((part, layers));
            };
            let known = quoted(&layers.glob(part));
            (
                format!("the model also has the layers {other}, which safetfs cannot change"),
                format!("if you mean {known}, give that to --only; otherwise use --drop, --rename and --set-config"),
            )
        }
        ([], Some(class)) if stacks.is_empty() => (
            format!("safetfs finds no stack of layers that it can change in this {class}"),
            "if the names have a prefix, give --like first; otherwise use --drop, --rename and --set-config".into(),
        ),
        ([], None) if stacks.is_empty() => {
            ("no tensor's name has a layer's number".into(), "layers have names such as layers.0.weight".into())
        }
        ([], _) => ("--only picks no stack of layers".into(), format!("give one of {globs}")),
        _ => (
            format!("the model has {} stacks of layers", stacks.len()),
            format!("pick one with --only, from {globs}"),
        ),
    };
    Err(Error::invalid(message).with_hint(hint))
}

/// The glob of some layers that are in none of `stacks`, and that `filter` could mean as well as a
/// stack of `size` bytes. Without this, an unknown language model would get its vision tower pruned.
fn unknown_rival(
    model: &Model<'_>,
    stacks: &[(&Part<'_>, Layers<'_>)],
    filter: &NameFilter,
    size: u64,
) -> Option<String> {
    let known: HashSet<_> = stacks.iter().flat_map(|(part, layers)| names(part, layers)).collect();
    let mut modules = IndexMap::<_, Vec<_>>::new();
    for name in model.checkpoint.names().filter(|name| !model.ignores(name)) {
        if let Some((module, number)) = first_number(name) {
            modules.entry(module).or_default().push((name, number));
        }
    }
    let rival = modules.into_iter().find(|(_, members)| {
        let names = || members.iter().map(|(name, _)| *name);
        let attends = names().any(|name| name.contains("attn") || name.contains("attention"));
        let are_several = members.iter().any(|(_, number)| *number != members[0].1);
        (attends || (are_several && nbytes(model.checkpoint, names()) >= size / MINOR))
            && names().any(|name| filter.includes(name))
            && names().all(|name| !known.contains(name))
    });
    rival.map(|(module, _)| quoted(&format!("{module}*")))
}

/// The full names of a stack's tensors.
fn names(part: &Part<'_>, layers: &Layers<'_>) -> impl Iterator<Item = String> {
    layers.members.values().flatten().map(|it| format!("{}{}", part.prefix, it.name))
}

fn nbytes(checkpoint: &Checkpoint, names: impl Iterator<Item = impl AsRef<str>>) -> u64 {
    let tensors = names.filter_map(|name| checkpoint.tensors.get(name.as_ref()));
    tensors.map(Tensor::nbytes).fold(0, u64::saturating_add)
}
