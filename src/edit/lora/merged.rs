//! Building the merged checkpoint from a plan.

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;

use super::changes::patched;
use super::plan::MergePlan;
use super::tokenizer;
use crate::checkpoint::{Checkpoint, Companion};
use crate::edit::builder::Builder;
use crate::edit::findings::Findings;
use crate::edit::operand::OpenOperand;
use crate::error::{Error, Result};
use crate::format::weights_name::ADAPTER_CONFIG;
use crate::storage::Location;
use crate::tensor::Tensor;
use crate::text::{NameList, quoted};

pub(super) fn of(
    base: &Arc<Checkpoint>,
    adapter: &OpenOperand<'_>,
    plan: &MergePlan<'_>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let mut builder = Builder::new(base);
    builder.mix_in(adapter.checkpoint, findings);
    let mut patches = IndexMap::<_, BTreeMap<u64, Tensor>>::new();
    for (name, steps) in &plan.tensors {
        let placed = plan.placed.get(name);
        let overflow = builder.overflow(placed.map_or(name, |it| it.place.runs[0].0));
        let Some(tensor) = steps.result(plan.old(name), &overflow)? else { continue };
        let Some(placed) = placed else {
            builder.set(name, tensor);
            continue;
        };
        let mut end = 0;
        for (stored, run) in &placed.place.runs {
            let start = end;
            end += run.end - run.start;
            if !adapter.filter.includes_any(&[stored, placed.key]) {
                continue;
            }
            let own = patches.entry(*stored).or_default();
            let before = own.range(..run.end).next_back();
            if plan.tensors.contains_key(*stored)
                || before.is_some_and(|(at, it)| at + it.elements() > run.start)
            {
                return Err(Error::invalid(format!(
                    "it changes a part of {} twice",
                    quoted(stored)
                ))
                .with_hint("leave one of the two changes out with --except"));
            }
            own.insert(run.start, tensor.flat_part(start..end)?);
        }
    }
    for (name, patches) in patches {
        builder.set(name, patched(&base.tensors[name], patches)?);
    }
    builder.used_settings([plan.settings_text()]);
    let mut merged = builder.finish(findings);
    leave_out_own_files(&mut merged, adapter.checkpoint)?;
    tokenizer::adopt(&mut merged, adapter.checkpoint)?;
    let added: NameList = plan.wholes().filter(|name| plan.is_added(name)).collect();
    if !added.is_empty() {
        findings.warnings.push(format!("the adapter adds tensors that the base lacks: {added}"));
    }
    Ok(merged.into())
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
        let folder = || real(each.location.as_ref()?.folder());
        each.is_of_adapter() && folder().is_some_and(|it| homes.contains(&it))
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
