//! Building the merged checkpoint from a plan, with its updated config and warnings.

use std::sync::Arc;

use super::plan::MergePlan;
use crate::checkpoint::{Checkpoint, Companion};
use crate::edit::builder::Builder;
use crate::edit::config;
use crate::edit::findings::Findings;
use crate::error::Result;
use crate::format::config::Config;
use crate::format::weights_name::{ADAPTER_CONFIG, ADAPTER_STEM};
use crate::model::head;
use crate::model::layers::INNER_CONFIGS;
use crate::storage::Location;
use crate::tensor::Tensor;
use crate::text::NameList;

pub(super) fn of(
    mut builder: Builder<'_>,
    base: &Checkpoint,
    adapter: &Checkpoint,
    plan: &MergePlan<'_>,
    findings: &mut Findings,
) -> Arc<Checkpoint> {
    for (name, steps) in &plan.tensors {
        if let Some(tensor) = steps.result(base.tensors.get(name), builder.overflow_flag(name)) {
            builder.set(name, tensor);
        }
    }
    builder.used_settings([plan.settings_text()]);
    let mut merged = builder.finish(findings);
    leave_out_own_files(&mut merged, adapter);
    findings.mistakes.extend(update_config(base, plan, &mut merged).err());
    findings.warnings.extend(warnings(base, plan, &merged));
    merged.into()
}

fn warnings(base: &Checkpoint, plan: &MergePlan<'_>, merged: &Checkpoint) -> Vec<String> {
    let is_mixed = |old: &Tensor| {
        let inputs = old.content.inputs();
        inputs
            .iter()
            .any(|run| base.history.operand_files.iter().any(|file| Arc::ptr_eq(file, &run.blob)))
    };
    let [mut added, mut reshaped, mut undone]: [NameList; 3] = Default::default();
    for (name, new) in plan.tensors.iter().filter_map(|(name, it)| Some((name, it.whole.as_ref()?)))
    {
        match base.tensors.get(name) {
            None => added.push(name),
            Some(old) if is_mixed(old) => undone.push(name),
            Some(old) if old.shape() != new.shape() => reshaped.push(name),
            Some(_) => {}
        }
    }
    let tied = plan.tie.iter().map(|tie| tie.embedding).filter(|it| plan.tensors.contains_key(*it));
    let configs = merged.companions.entries.iter().filter(|each| each.is_adapter_config());
    let all = [
        ("the adapter adds tensors that the base lacks", added),
        ("the adapter changes the shapes of tensors", reshaped),
        ("the adapter has whole tensors, which undo what earlier edits merged into them", undone),
        ("the head is tied to the embedding, so an update of either changes both", tied.collect()),
        (
            "the base has an adapter beside it, which loaders add to the merged weights",
            configs.map(|each| each.relative.to_string_lossy()).collect(),
        ),
    ];
    let found = all.into_iter().filter(|(_, names)| !names.is_empty());
    found.map(|(text, names)| format!("{text}: {names}")).collect()
}

/// Removes the adapter's own files from the companions. A loader that found them beside the merged
/// weights would apply the adapter a second time.
fn leave_out_own_files(merged: &mut Checkpoint, adapter: &Checkpoint) {
    let real = |folder: Location| folder.resolved().ok().map(|at| at.path);
    let Some(home) = adapter.folder_of_weights().and_then(real) else { return };
    let is_home = |folder: Option<Location>| folder.and_then(real).as_ref() == Some(&home);
    let is_own = |each: &Companion| {
        let name = each.relative.file_name().unwrap_or_default().to_string_lossy();
        (each.is_adapter_config() || name.starts_with(ADAPTER_STEM))
            && is_home(each.location.as_ref().map(Location::folder))
    };
    let is_beside = is_home(merged.folder_of_weights());
    let has_config = adapter.companions.entries.iter().any(Companion::is_adapter_config);
    let companions = Arc::make_mut(&mut merged.companions);
    companions.entries.retain(|each| !is_own(each));
    companions.must_change.extend((is_beside && has_config).then(|| ADAPTER_CONFIG.into()));
}

fn update_config(base: &Checkpoint, plan: &MergePlan<'_>, merged: &mut Checkpoint) -> Result<()> {
    let [component] = &base.origin.layout.components[..] else { return Ok(()) };
    let embeddings = base.tensors().filter(|(name, _)| head::is_embedding(name));
    let sizes = embeddings.filter_map(|(name, old)| {
        Some([*old.shape().first()?, *merged.tensors[name].shape().first()?])
    });
    let resized = sizes.collect::<Vec<_>>().into_iter().find(|[old, new]| old != new);
    if resized.is_none() && !plan.is_untied {
        return Ok(());
    }
    let update = |config: &mut Config, is_inner: bool| {
        if let Some([old, new]) = resized
            && config.get("vocab_size").is_ok_and(|size| size == Some(old))
        {
            config.set("vocab_size", &new.to_string());
        }
        let says = config.get::<bool>(head::CONFIG_KEY).is_ok_and(|said| said.is_some());
        if plan.is_untied && (says || !is_inner) {
            config.set(head::CONFIG_KEY, "false");
        }
    };
    config::require(merged, component, |config| {
        update(config, false);
        for key in INNER_CONFIGS {
            config.change_inner(key, |inner| update(inner, true));
        }
    })
}
