//! Taking tensors from another checkpoint.

use std::collections::HashSet;
use std::sync::Arc;

use super::builder::Builder;
use super::findings::Findings;
use super::operand::OpenOperand;
use super::paired::Paired;
use super::{config, dequantize, gguf, untie};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::model::{Model, Part, Ties, is_generated, with_any_number};
use crate::quantized::{Scales, module_of_weight};
use crate::text::{NameList, quoted};

/// `other`, with the names of `base` if only it is a GGUF, and its blocks in the dtype of `base`.
/// Messages call it `name`.
pub(super) fn paired_with(
    base: &Checkpoint,
    name: &str,
    other: &Arc<Checkpoint>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    if base.is_gguf() || !gguf::needs_names_of(other, base) {
        return Ok(other.clone());
    }
    let dtype = Model::of(base)?.parts.first().and_then(config::main_dtype).unwrap_or(Dtype::F32);
    dequantize::of_operand(other, dtype, findings)
        .and_then(|plain| gguf::with_names_of(&plain, base))
        .map_err(|error| error.during(format!("cannot take from {name}")))
}

/// Adds the tensors that only `operand` has. If its filter has patterns to include, those that match
/// also replace ours.
pub(super) fn apply(
    base: &Arc<Checkpoint>,
    operand: &OpenOperand<'_>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let OpenOperand { name: source, checkpoint: other, filter, .. } = operand;
    let model = Model::of(base)?;
    let theirs = Model::of(other)?;
    let ties = Ties::of(&model);
    let paired = Paired::of(&model, &theirs, operand)?;
    other.check_no_adapter_beside(source)?;
    let mut added = additions(&paired, &model, &theirs)?;
    let names = base.names().chain(ties.aliases());
    let mistakes = filter.mistakes(&names.chain(added.iter().flat_map(|(old, new)| [old, &**new])));
    if !mistakes.is_empty() {
        findings.mistakes.extend(mistakes);
        return Ok(base.clone());
    }
    let replaces = !filter.only.is_empty();
    added.retain(|(old, new)| {
        filter.includes_any(&[old, new]) && (replaces || !is_generated(other, old))
    });
    paired.check_labels(&model, &theirs, |name| replaces || !base.tensors.contains_key(name))?;
    check_not_to_be_quantized(&model, other, &added)?;
    let are_alike =
        |first: &str, second: &str| Ok(!replaces || paired.treats_alike(first, second)?);
    let untied = untie::where_parted(base, &model, &ties, are_alike, findings)?;
    let mut builder = Builder::new(&untied);
    builder.mix_in(other, findings);
    let mut taken: HashSet<_> = added.iter().map(|(old, _)| (*old).to_owned()).collect();
    let mut is_changed = !added.is_empty();
    let mut lacking = NameList::default();
    for (name, old) in untied.tensors().filter(|_| replaces) {
        match paired.partner(name)? {
            // The first axis can count tokens or labels, which the check of the result compares.
            Some(found) if found.tensor.shape().get(1..) != old.shape().get(1..) => {
                let [ours, theirs] = [old.shape(), found.tensor.shape()];
                return Err(Error::invalid(format!(
                    "{} is {theirs:?} in {source}, and {ours:?} here",
                    quoted(name)
                ))
                .with_hint("to take it all the same, --drop ours first"));
            }
            Some(found) => {
                taken.extend(found.name);
                builder.set(name, found.tensor);
                is_changed = true;
            }
            None if paired.includes(name)? => lacking.push(name),
            None => {}
        }
    }
    if !lacking.is_empty() {
        return Err(Error::not_found(format!("{source} lacks tensors to take: {lacking}"))
            .with_hint("leave them out with --except"));
    }
    for (old, new) in &added {
        if untied.tensors.contains_key(new) {
            return Err(Error::invalid(format!(
                "{} of {source} would take the name of another tensor",
                quoted(old)
            ))
            .with_hint("leave it out with --except, or --rename ours first"));
        }
        builder.set(new, other.tensors[*old].clone());
    }
    check_whole_weights(operand, &taken)?;
    if !is_changed {
        findings.warnings.push(format!("nothing is taken from {source}: it has no tensor that the source lacks; --only replaces ours"));
    }
    Ok(builder.finish(findings).into())
}

/// The names of the tensors that we lack, each with the name that it would get.
fn additions<'a>(
    paired: &Paired<'a>,
    ours: &Model<'_>,
    theirs: &Model<'a>,
) -> Result<Vec<(&'a str, String)>> {
    let only_theirs = paired.only_theirs(theirs)?.into_iter();
    let mut added: Vec<_> =
        only_theirs.map(|name| (name, paired.pairing.our_name_for(name))).collect();
    // Some schemes give the codes of a weight another name.
    let quantized = Scales::of(ours.checkpoint).groups(ours.checkpoint);
    added.retain(|(_, name)| {
        !(name.ends_with(".weight") && quantized.contains_key(module_of_weight(name)))
    });
    // A head that they tie, and that we should store.
    for link in ours.parts.iter().flat_map(Part::links).filter(|link| !link.is_on) {
        let is_lacking = !ours.checkpoint.tensors.contains_key(&link.tied)
            && added.iter().all(|(_, name)| *name != link.tied);
        if is_lacking && let Some(name) = paired.pairing.partner(&link.tied)?.and_then(|it| it.name)
        {
            added.extend(
                paired.pairing.their_ties().resolve(&name).map(|(stored, _)| (stored, link.tied)),
            );
        }
    }
    Ok(added)
}

/// Fails if a plain weight would be added where a loader expects a quantized one.
fn check_not_to_be_quantized(
    ours: &Model<'_>,
    other: &Checkpoint,
    added: &[(&str, String)],
) -> Result<()> {
    let groups = Scales::of(ours.checkpoint).groups(ours.checkpoint);
    let kinds: HashSet<_> = groups.keys().map(|module| with_any_number(module)).collect();
    let scales = Scales::of(other);
    let plain = added.iter().filter(|(old, new)| {
        new.ends_with(".weight")
            && !scales.include(old)
            && !ours.ignores(new)
            && kinds.contains(&with_any_number(module_of_weight(new)))
    });
    let plain: NameList = plain.map(|(_, new)| new).collect();
    if plain.is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the source has such weights quantized, and these are not: {plain}"
    ))
    .with_hint("give --dequantize before --take, or leave them out with --except"))
}

/// Fails if only some of the tensors of a quantized weight are `taken`.
fn check_whole_weights(operand: &OpenOperand<'_>, taken: &HashSet<String>) -> Result<()> {
    let groups = Scales::of(operand.checkpoint).groups(operand.checkpoint);
    let reached = groups.values().filter(|names| names.iter().any(|name| taken.contains(*name)));
    let left: NameList = reached.flatten().filter(|name| !taken.contains(**name)).collect();
    if left.is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{} is quantized, and these belong with what is taken: {left}",
        operand.name
    ))
    .with_hint("take them too, or take from the model/ of a mount that dequantizes it"))
}
