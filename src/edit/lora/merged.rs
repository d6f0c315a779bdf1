//! Building the merged checkpoint from a plan, with its updated config and warnings.

use std::sync::Arc;

use super::plan::MergePlan;
use crate::checkpoint::{Checkpoint, Companion};
use crate::edit::builder::Builder;
use crate::edit::config;
use crate::edit::findings::Findings;
use crate::error::{Error, Result};
use crate::format::config::Config;
use crate::format::weights_name::{ADAPTER_CONFIG, ADAPTER_STEM};
use crate::model::conv1d::INNER_CONFIGS;
use crate::model::head;
use crate::storage::Location;
use crate::tensor::Tensor;
use crate::tensor::content::Extent;
use crate::text::NameList;

pub(super) fn of(
    base: &Arc<Checkpoint>,
    adapter: &Checkpoint,
    plan: &MergePlan<'_>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let mut builder = Builder::new(base);
    builder.mix_in(adapter, findings);
    for (name, steps) in &plan.tensors {
        if let Some(tensor) = steps.result(base.tensors.get(name), builder.overflow(name)) {
            builder.set(name, tensor);
        }
    }
    builder.used_settings([plan.settings_text()]);
    let mut merged = builder.finish(findings);
    check_nothing_is_undone(base, plan)?;
    leave_out_own_files(&mut merged, adapter)?;
    update_vocabulary(base, &mut merged)?;
    let whole = plan.tensors.iter().filter(|(_, it)| it.whole.is_some()).map(|(name, _)| name);
    let added: NameList = whole.filter(|name| !base.tensors.contains_key(*name)).collect();
    if !added.is_empty() {
        findings.warnings.push(format!("the adapter adds tensors that the base lacks: {added}"));
    }
    Ok(merged.into())
}

/// Fails if a whole tensor of the adapter would replace what an earlier merge has changed.
fn check_nothing_is_undone(base: &Checkpoint, plan: &MergePlan<'_>) -> Result<()> {
    let is_mixed = |old: &Tensor| {
        let operands = &base.history.operand_files;
        let is_operand = |run: &Extent| operands.iter().any(|file| Arc::ptr_eq(file, &run.blob));
        old.steps() > 0 && old.content.inputs().iter().any(is_operand)
    };
    let whole = plan.tensors.iter().filter(|(_, it)| it.whole.is_some()).map(|(name, _)| name);
    let undone: NameList =
        whole.filter(|name| base.tensors.get(*name).is_some_and(is_mixed)).collect();
    if undone.is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "its whole tensors would undo what earlier edits have merged into {undone}"
    ))
    .with_hint("merge it first, or keep those tensors out of one of the merges with --except"))
}

/// Removes the adapter's own files, and any copy of them, from the companions. A loader that found
/// them beside the merged weights would apply the adapter a second time.
fn leave_out_own_files(merged: &mut Checkpoint, adapter: &Checkpoint) -> Result<()> {
    let real = |folder: Location| folder.resolved().ok().map(|at| at.path);
    let mut homes = Vec::from_iter(adapter.folder_of_weights().and_then(real));
    let top = merged.folder_of_weights();
    if let Some(top) = top
        .as_ref()
        .filter(|_| merged.beside_weights(ADAPTER_CONFIG.as_ref()).is_ok_and(|it| it.is_some()))
        && is_copy_in(top, adapter)?
    {
        homes.extend(real(top.clone()));
        let companions = Arc::make_mut(&mut merged.companions);
        companions.must_change.push(ADAPTER_CONFIG.into());
        companions.superseded.push(ADAPTER_CONFIG.into());
    }
    let is_own = |each: &Companion| {
        let name = each.relative.file_name().unwrap_or_default().to_string_lossy();
        let folder = || real(each.location.as_ref()?.folder());
        (each.is_adapter_config() || name.starts_with(ADAPTER_STEM))
            && folder().is_some_and(|it| homes.contains(&it))
    };
    Arc::make_mut(&mut merged.companions).entries.retain(|each| !is_own(each));
    Ok(())
}

/// Whether the adapter in `folder` has the tensors of `adapter`.
fn is_copy_in(folder: &Location, adapter: &Checkpoint) -> Result<bool> {
    let Some(beside) = Checkpoint::open_adapter_in(folder)? else { return Ok(false) };
    for (name, tensor) in adapter.opened().tensors() {
        if !beside.tensors.get(name).map_or(Ok(false), |other| other.equals(tensor))? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn update_vocabulary(base: &Checkpoint, merged: &mut Checkpoint) -> Result<()> {
    let [component] = &base.origin.layout.components[..] else { return Ok(()) };
    let embeddings = base.tensors().filter(|(name, _)| head::is_embedding(name));
    let sizes = embeddings.filter_map(|(name, old)| {
        Some([*old.shape().first()?, *merged.tensors[name].shape().first()?])
    });
    let resized = sizes.collect::<Vec<_>>().into_iter().find(|[old, new]| old != new);
    let Some([old, new]) = resized else { return Ok(()) };
    let update = |config: &mut Config| {
        if config.get("vocab_size").is_ok_and(|size| size == Some(old)) {
            config.set("vocab_size", &new.to_string());
        }
    };
    config::change(merged, component, |config| {
        update(config);
        for key in INNER_CONFIGS {
            config.change_inner(key, update);
        }
    })
}
