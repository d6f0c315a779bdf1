//! Finding another model's tensors in a checkpoint, and making the checkpoint into such a model.

mod files;

use std::collections::HashSet;
use std::sync::Arc;

use indexmap::IndexMap;

use self::files::{adopt_files, metadata_of};
use super::assign;
use super::builder::Builder;
use super::findings::Findings;
use super::operand::OpenOperand;
use super::paired::Paired;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::model::{Model, Pairing, first_part, is_generated};
use crate::quantized::Scales;
use crate::tensor::Tensor;
use crate::text::{NameList, quoted};

/// Our tensors under the model's names.
#[derive(Default)]
struct Found {
    /// Each has the name of the first of our tensors that it is made from.
    tensors: Vec<(Option<String>, String, Tensor)>,
    /// Our tensors for names that the model only ties, where those are tensors of their own.
    untied: IndexMap<String, Tensor>,
}

pub(super) fn apply(
    base: &Arc<Checkpoint>,
    operand: &OpenOperand<'_>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    check_components(base, operand)?;
    base.check_no_adapter_beside("the source")?;
    if let Some(name) = base.names().find(|name| name.contains(".lora_A."))
        && !operand.checkpoint.names().any(|it| it.contains(".lora_A."))
    {
        return Err(Error::invalid(format!(
            "the source has an adapter that is not merged, as in {}",
            quoted(name)
        ))
        .with_hint(
            "save the adapter with PEFT's save_pretrained, and merge it into its base with --lora",
        ));
    }
    if operand.checkpoint.origin.folder.is_none()
        && operand.checkpoint.companions.entries.is_empty()
    {
        findings.warnings.push(format!(
            "{} is no folder, so it gives only names, and no config or tokenizer",
            operand.name
        ));
    }
    let ours = Model::of(base)?;
    let theirs = Model::of(operand.checkpoint)?;
    let wanted = Paired::of(&theirs, &ours, operand)?.pairing;
    let found = find(&wanted, operand)?;
    let outside = left_over(&wanted.flipped(), &ours, &theirs, operand)?;
    if !outside.is_empty() {
        findings.warnings.push(format!("what lies outside the model is left out: {outside}"));
    }
    let mut builder = Builder::new(base);
    builder.mix_in(operand.checkpoint, findings);
    builder
        .replace_all(found.tensors.into_iter().map(|(input, name, it)| (input, vec![(name, it)])));
    let mut like = builder.finish(findings);
    // Each tensor that the model needs has been found.
    like.history.unloadable = None;
    like.metadata = metadata_of(base, operand.checkpoint).map(Arc::new);
    adopt_files(&mut like, operand.checkpoint)?;
    let untied = found.untied.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    let like = assign::apply(&like.into(), &untied, findings)?;
    let mut noted = Checkpoint::clone(&like);
    noted.history.after_like = Some(like);
    Ok(noted.into())
}

fn check_components(base: &Checkpoint, operand: &OpenOperand<'_>) -> Result<()> {
    let [ours, theirs] = [base, operand.checkpoint].map(|it| {
        it.origin.layout.components.iter().map(|each| &each.name).collect::<HashSet<_>>()
    });
    if ours == theirs {
        return Ok(());
    }
    Err(Error::invalid(format!("the source and {} do not have the same components", operand.name))
        .with_hint("give the folder of one component of the pipeline"))
}

/// Fails unless we have a tensor that fits each of the model's.
fn find(wanted: &Pairing<'_>, operand: &OpenOperand<'_>) -> Result<Found> {
    let OpenOperand { name: source, checkpoint: model, .. } = operand;
    let scales = Scales::of(model);
    let stored = |name: &str| Some(wanted.their_ties().resolve(name)?.0.to_owned());
    let mut found = Found::default();
    let [mut lacking, mut misfits]: [NameList; 2] = Default::default();
    let mut example = None;
    let mut is_quantized = false;
    for (name, theirs) in model.tensors() {
        let partner = wanted.partner(name)?;
        let fits = |ours: &Tensor| {
            ours.shape() == theirs.shape()
                && (ours.dtype() == theirs.dtype()
                    || (ours.dtype().is_castable() && theirs.dtype().is_castable()))
        };
        match partner {
            Some(ours) if fits(&ours.tensor) => {
                found.tensors.push((
                    ours.name.as_deref().and_then(stored),
                    name.to_owned(),
                    ours.tensor,
                ));
                continue;
            }
            _ if is_generated(model, name) => continue,
            None => lacking.push(name),
            Some(ours) => {
                misfits.push(name);
                example.get_or_insert(format!(
                    "{} is {} there, and {} here",
                    quoted(name),
                    theirs.spec,
                    ours.tensor.spec
                ));
            }
        }
        is_quantized |= scales.is_quantized(name, theirs.dtype());
    }
    if is_quantized {
        return Err(Error::invalid(format!(
            "{source} is quantized, and the source is not, or not alike"
        ))
        .with_hint("give the model that it was quantized from"));
    }
    let lacking = (!lacking.is_empty()).then(|| {
        Error::not_found(format!("the source lacks tensors of {source}: {lacking}"))
            .with_hint("if the source has them under other names, --rename those first; to use the model's own, give --take before --like")
    });
    let misfits = example.map(|example| {
        Error::invalid(format!("{source} has other shapes or dtypes for {misfits}: {example}"))
            .with_hint("give a model that has the same config and vocabulary, and --dequantize a quantized source first")
    });
    Error::all(lacking.into_iter().chain(misfits).collect())?;
    // The result starts out tied as the model is, and assigning these then unties it.
    let ties = wanted.our_ties();
    for tie in ties.iter() {
        let Some(shared) = wanted.partner(&tie.stored[0])? else { continue };
        for name in tie.names().skip(1) {
            if let Some(own) = wanted.partner(name)?
                && !own.tensor.equals(&shared.tensor)?
                && ties.are_tied(&tie.stored[0], name)?
            {
                for copy in found.tensors.iter_mut().filter(|copy| copy.1 == name) {
                    copy.2 = shared.tensor.clone();
                }
                found.untied.insert(name.to_owned(), own.tensor);
            }
        }
    }
    Ok(found)
}

/// Our tensors that lie outside the model. Fails if some lie inside, and have no place in it.
fn left_over(
    pairing: &Pairing<'_>,
    ours: &Model<'_>,
    theirs: &Model<'_>,
    operand: &OpenOperand<'_>,
) -> Result<NameList> {
    let base = ours.checkpoint;
    let mut paired_parts = HashSet::new();
    let mut unpaired = Vec::new();
    for name in base.names() {
        if pairing.partner(name)?.is_some() {
            paired_parts.insert(first_part(name));
        } else {
            unpaired.push(name);
        }
    }
    unpaired.extend(base.unsupported.keys().map(String::as_str));
    let [mut outside, mut inside]: [NameList; 2] = Default::default();
    for name in unpaired {
        let is_inside = pairing.is_in_model(name)
            && (paired_parts.contains(&first_part(name)) || !is_of_trainer(name));
        let is_ignored = is_generated(base, name) || theirs.ignores(pairing.name_in_model(name));
        match (is_inside || is_second_copy(base, name, theirs), is_ignored) {
            (true, false) => inside.push(name),
            _ if is_generated(base, name) => {}
            _ => outside.push(name),
        }
    }
    if inside.is_empty() {
        return Ok(outside);
    }
    Err(Error::invalid(format!(
        "{} has no place for some tensors of the source: {inside}",
        operand.name
    ))
    .with_hint("give a model of the class that was trained; --drop them first if they are not wanted, or the others if they are"))
}

/// Whether a tensor has, after some prefix, the name and the shape of one of the model's.
fn is_second_copy(base: &Checkpoint, name: &str, model: &Model<'_>) -> bool {
    let endings = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
    let mut found = endings.filter_map(|ending| model.checkpoint.tensors.get(ending));
    !name.contains("optim")
        && !name.starts_with("frozen_param_")
        && base.tensors.get(name).is_some_and(|own| found.any(|other| other.shape() == own.shape()))
}

/// Whether a name that stands beside the model's own is of a trainer's state. Any other may be a
/// head that was trained.
fn is_of_trainer(name: &str) -> bool {
    const STARTS: &[&str] = &[
        "ema",
        "epoch",
        "frozen_param_",
        "global_step",
        "lr_",
        "optim",
        "random",
        "rng",
        "scaler",
        "sched",
        "step",
        "train",
    ];
    STARTS.iter().any(|start| name.starts_with(start))
}
