//! The check that guards every result: that a stock loader opens it as the model that was asked
//! for. It reads configs, and no weights but tied copies that may have come apart.
//!
//! What the source already got wrong does not block an edit. `safetfs check` reports that.
//! Ranks are the exception, since their config was never saved for their tensors.

mod allow;
mod files;
mod form;
mod layers;
mod mismatch;
mod newly_quantized;
mod quantization;
mod ranks;
mod rope;
mod settings;
mod sizes;
mod ties;

use std::collections::HashSet;

pub use self::allow::Allow;
pub(crate) use self::form::Form;
use self::mismatch::Mismatch;
use self::newly_quantized::NewlyQuantized;
pub(crate) use self::ranks::incompleteness;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::config::SETTINGS_FILES;
use crate::model::{Model, Part, is_described_by_config, may_have_config};
use crate::quantized::Scales;

/// All the reasons why `checkpoint` would not be the right model in this form.
pub(crate) fn problems(checkpoint: &Checkpoint, form: Form, allow: Allow) -> Vec<Error> {
    if allow.mismatch {
        return Vec::new();
    }
    let found = find(checkpoint, form).unwrap_or_else(|error| vec![error]);
    let cure = "--allow mismatch (`allow=` in Python) goes on all the same";
    let last = found.len().saturating_sub(1);
    let with_cure = |(position, error): (usize, Error)| {
        if position == last { error.and_hint(cure) } else { error }
    };
    found.into_iter().enumerate().map(with_cure).collect()
}

fn find(checkpoint: &Checkpoint, form: Form) -> Result<Vec<Error>> {
    let mut found = files::problems(checkpoint, form)?;
    // What becomes a GGUF is compared with its config then.
    if form == Form::Gguf || checkpoint.history.is_gguf == Some(true) {
        if checkpoint.history.whole_gguf.is_some() {
            let before = checkpoint.history.after_like.as_deref().unwrap_or(checkpoint.opened());
            for (part, before) in Model::of(checkpoint)?.parts.iter().zip(&Model::of(before)?.parts)
            {
                found.extend(rope::mismatch(part, before).map(|it| it.error));
            }
        }
        return Ok(found);
    }
    let is_joined = checkpoint.origin.is_joined;
    if checkpoint.is_edited() {
        found.extend(quantization::parted(checkpoint));
        let new = NewlyQuantized::of(checkpoint);
        found.extend(new.undescribed(form)?.or_else(|| new.unloadable(form)));
        found.extend(ties::to_nothing(checkpoint, form));
    } else if !is_joined {
        return Ok(found);
    }
    if matches!(form, Form::File | Form::Loaded) {
        return Ok(found);
    }
    let has_config = |part: &Part<'_>| match form {
        Form::FileInPlace => {
            is_described_by_config(checkpoint, part.component) && !checkpoint.origin.lacks_shards()
        }
        _ => checkpoint.companions.get(&part.component.config_path()).is_some(),
    };
    let model = Model::of(checkpoint)?;
    let source = Model::of(checkpoint.opened())?;
    for (part, before) in model.parts.iter().zip(&source.parts) {
        if !has_config(part) || !(part.has_loader() || before.has_loader()) {
            continue;
        }
        let mut now = mismatches(part, before)?;
        if is_joined {
            found.extend(ranks::misnamed(part, before));
        } else if !now.is_empty() {
            let old: HashSet<_> =
                mismatches(before, before)?.into_iter().map(|it| it.identity).collect();
            now.retain(|each| !old.contains(&each.identity));
        }
        found.extend(now.into_iter().map(|each| each.error));
    }
    Ok(found)
}

/// The ways in which a source's configs disagree with its tensors.
pub(crate) fn disagreements(source: &Checkpoint) -> Result<Vec<Error>> {
    let mut found = Vec::new();
    for part in Model::of(source)?.parts.iter().filter(|_| !source.origin.lacks_shards()) {
        if is_described_by_config(source, part.component) {
            found.extend(mismatches(part, part)?.into_iter().map(|each| each.error));
        }
    }
    Ok(found)
}

/// The ways in which a config from elsewhere disagrees with the tensors of a plain model.
#[cfg(feature = "remote")]
pub(crate) fn disagreements_with(
    weights: &Checkpoint,
    config: crate::tensor::content::ContentRef,
) -> Result<Vec<Error>> {
    use crate::checkpoint::{CONFIG, Companion};

    let layout = &weights.origin.layout;
    if layout.has_prefixes() || layout.is_adapter() {
        return Ok(Vec::new());
    }
    let mut model = weights.clone();
    std::sync::Arc::make_mut(&mut model.companions)
        .entries
        .push(Companion::made(CONFIG.into(), config));
    let mut found = Vec::new();
    for part in Model::of(&model)?.parts.iter().filter(|part| part.has_loader()) {
        found.extend(mismatches(part, part)?);
        found.extend(settings::of_another_class(part).or_else(|| settings::other_widths(part)));
    }
    Ok(found.into_iter().map(|each| each.error).collect())
}

/// `before` is the part as it was opened.
fn mismatches(part: &Part<'_>, before: &Part<'_>) -> Result<Vec<Mismatch>> {
    if let Some(error) = &part.config_error {
        let error = error.clone().with_hint("correct it: no loader can read it");
        return Ok(vec![Mismatch { identity: part.prefix.clone(), error }]);
    }
    // What the source shows of an unknown architecture goes on to hold for the result.
    let is_known =
        part.architecture.class.is_some() || part.checkpoint.companions.replaced.is_some();
    let architecture = if is_known { &part.architecture } else { &before.architecture };
    let mut found = layers::mismatches(part, before, architecture);
    found.extend(sizes::mismatches(part, architecture));
    found.extend(ties::mismatches(part, before)?);
    found.extend(quantization::mismatch(part, before));
    let liked = part.checkpoint.history.after_like.as_deref().map(Model::of).transpose()?;
    let liked = liked.iter().flat_map(|it| &it.parts).find(|it| it.prefix == part.prefix);
    found.extend(settings::mismatches(part, liked.unwrap_or(before)));
    Ok(found)
}

/// Reads the configs that checks and casts need, so that those then wait for no disk or network.
pub(crate) fn pin_configs(checkpoint: &Checkpoint) {
    let opened = checkpoint.opened();
    let is_quantized = Scales::of(opened).has_weights();
    for component in &opened.origin.layout.components {
        let settings = SETTINGS_FILES.iter().filter(|_| is_quantized);
        for path in settings.map(|(file, _)| component.path((*file).into())) {
            checkpoint.pin_config(&path);
        }
        if is_quantized || may_have_config(opened, component) {
            checkpoint.pin_config(&component.config_path());
        }
    }
}
