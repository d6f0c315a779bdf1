//! Whether a source has the pieces of all its ranks, and those make the model of their config.

use super::sizes;
use crate::checkpoint::{Checkpoint, UncountedRanks};
use crate::error::{Error, Result};
use crate::format::wrappers::without_wrappers;
use crate::model::{Model, Part, first_number};
use crate::text::{counted, quoted};

/// Why a checkpoint's files are, or may be, only a part of a model.
pub(crate) fn incompleteness(checkpoint: &Checkpoint) -> Result<Option<Error>> {
    let origin = &checkpoint.origin;
    let Some(ranks) = origin.uncounted.as_ref().filter(|_| origin.incomplete.is_none()) else {
        return Ok(origin.incomplete.clone());
    };
    if config_shows_all(checkpoint.opened(), ranks)? {
        return Ok(None);
    }
    let found = ranks.found;
    let message = format!(
        "the files of {} are here, and they do not record whether the job had more",
        counted(found, "rank")
    );
    let cure = format!("if it had {found}, give --ranks {found} (`ranks=` in Python)");
    Ok(Some(Error::invalid(message).with_hint(cure)))
}

/// Whether the config gives the length of an axis that all the ranks share, and all lengths fit.
fn config_shows_all(source: &Checkpoint, ranks: &UncountedRanks) -> Result<bool> {
    let model = Model::of(source)?;
    let is_stated = |(name, axis): &(String, usize)| {
        model.part_of(name).is_some_and(|(part, name)| sizes::is_stated(part, name, *axis))
    };
    let fits = model.parts.iter().all(|it| sizes::mismatches(it, &it.architecture).is_empty());
    Ok(fits && ranks.split_axes.iter().any(is_stated))
}

/// Whether a trainer's wrappers have left names that the config's class does not have. `before` is
/// the part as it was opened.
pub(super) fn misnamed(part: &Part<'_>, before: &Part<'_>) -> Option<Error> {
    let class = part.architecture.class.as_ref()?;
    let names = || part.tensors().into_iter().map(|(name, _)| name);
    if let Some(name) =
        names().find(|name| name.contains(".base_layer.") || name.contains(".lora_A."))
    {
        let message = format!(
            "{class} would not load {}, which is of an adapter that is not merged",
            quoted(name)
        );
        let cure = "merge the adapter that the trainer saved, as with `safetfs convert BASE OUT --lora \
            actor/lora_adapter`; if there is none, save one with PEFT's save_pretrained";
        return Some(Error::invalid(message).with_hint(cure));
    }
    if part.checkpoint.origin.lacks_frozen && part.checkpoint.history.operand_files.is_empty() {
        return Some(
            Error::invalid("the job was told not to save its frozen parameters")
                .with_hint("take them from the model that was trained, with --take MODEL"),
        );
    }
    let has_no_layers = |part: &Part<'_>| {
        let stacks = part.layers(&part.architecture.stacks);
        !stacks.is_empty() && stacks.iter().all(|layers| layers.members.is_empty())
    };
    let name = names().find(|name| first_number(name).is_some());
    let name = name.filter(|_| has_no_layers(part) && has_no_layers(before));
    let name = name.or_else(|| names().find(|name| without_wrappers(name) != *name))?;
    let message = format!("{class} would not find its layers under names such as {}", quoted(name));
    Some(
        Error::invalid(message)
            .with_hint("give --like with the model that was trained, or --rename"),
    )
}
