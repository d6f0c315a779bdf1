//! Merging checkpoints: pairing their tensors, for a [method](crate::merge) to combine.

mod mismatches;
mod settings;
mod vocabulary;

use std::sync::Arc;

pub(super) use self::settings::Recipe;
use super::builder::Builder;
use super::findings::Findings;
use super::operand::{Input, OpenOperand};
use super::paired::Paired;
use super::{dequantize, gguf, untie};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::merge::{Inputs, MergeMethod, Other};
use crate::model::{Model, Ties};
use crate::quantized::Scales;
use crate::tensor::Tensor;
use crate::text::{NameList, quoted};

/// `inputs` are the recipe's others, opened.
pub(super) fn apply(
    base: &Arc<Checkpoint>,
    recipe: Recipe<'_>,
    inputs: &[Input],
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    recipe.check()?;
    if inputs.len() < recipe.others.len() {
        return Err(Error::invalid("an edit lacks one of its inputs"));
    }
    if recipe.method.has_density() && recipe.others.iter().all(|it| it.density.is_none()) {
        findings.warnings.push("with no --density, every difference is kept".into());
    }
    // What cannot be dequantized may be left out of the blend, and is then no mistake.
    let mut failures = Vec::new();
    let mut plain = Vec::new();
    for (other, input) in recipe.others.iter().zip(inputs) {
        let name = other.opened_as(input)?.name;
        let stored = input.checkpoint()?;
        let mut checkpoint =
            dequantize::of_operand(stored, Dtype::F32, findings).unwrap_or_else(|error| {
                failures.push(error.during(format!("cannot dequantize {name}")));
                stored.clone()
            });
        if checkpoint.is_gguf() && !base.is_gguf() {
            checkpoint = gguf::with_names_of(&checkpoint, base)
                .map_err(|error| error.during(format!("cannot blend with {name}")))?;
        }
        plain.push(Input::Checkpoint(checkpoint));
    }
    let operands = recipe.others.iter().zip(&plain).map(|(other, input)| other.opened_as(input));
    let earlier = findings.mistakes.len();
    let blended = blend(base, recipe, &operands.collect::<Result<Vec<_>>>()?, findings);
    if findings.mistakes.len() > earlier {
        findings.mistakes.extend(failures);
    }
    blended
}

fn blend(
    base: &Arc<Checkpoint>,
    Recipe { method, seed, others: given }: Recipe<'_>,
    operands: &[OpenOperand<'_>],
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let scales = Scales::of(base);
    let is_blended = |name: &str| operands.iter().any(|other| other.filter.includes(name));
    let quantized = base.tensors().filter(|(name, _)| is_blended(name));
    let quantized = quantized.filter(|(name, tensor)| scales.is_quantized(name, tensor.dtype()));
    let quantized: NameList = quantized.map(|(name, _)| name).collect();
    if !quantized.is_empty() {
        let message = format!("quantized tensors cannot be blended: {quantized}");
        return Err(Error::invalid(message).with_hint("dequantize before you blend"));
    }
    let model = Model::of(base)?;
    let ties = Ties::of(&model);
    let models = operands.iter().map(|it| Model::of(it.checkpoint)).collect::<Result<Vec<_>>>()?;
    let earlier = findings.mistakes.len();
    let mut others = Vec::new();
    for (operand, theirs) in operands.iter().zip(&models) {
        let names = base.names().chain(ties.aliases()).chain(operand.checkpoint.names());
        findings.mistakes.extend(operand.filter.mistakes(&names));
        if operand.weight != Some(0.0) {
            operand.checkpoint.check_no_adapter_beside(&operand.name)?;
            let other = others.push_mut(Paired::of(&model, theirs, operand)?);
            other.check_labels(&model, theirs, |_| true)?;
            other.compare(base, theirs, findings)?;
        }
    }
    if findings.mistakes.len() > earlier {
        return Ok(base.clone());
    }
    let are_alike = |first: &str, second: &str| {
        others.iter().try_fold(true, |all, other| Ok(all && other.treats_alike(first, second)?))
    };
    let untied = untie::where_parted(base, &model, &ties, are_alike, findings)?;
    let mut builder = Builder::new(&untied);
    for operand in operands {
        builder.mix_in(operand.checkpoint, findings);
        builder.used_settings(operand.checkpoint.history.settings_used.iter().cloned());
    }
    let counted = given.iter().enumerate().filter(|(_, it)| it.weight != Some(0.0));
    for (name, tensor) in untied.tensors().filter(|(name, tensor)| has_weights(name, tensor)) {
        // Tied copies have to drop the same values.
        let first_name = ties.get(name).and_then(|tie| tie.stored.first()).map_or(name, |it| it);
        let mut terms = Vec::new();
        for (other, (number, given)) in others.iter().zip(counted.clone()) {
            terms.extend(other.partner(name)?.map(|found| Other {
                tensor: found.tensor,
                weight: given.weight,
                density: given.density.unwrap_or(1.0),
                identity: format!("{} {number} {first_name}", seed.unwrap_or(0)),
            }));
        }
        if method == MergeMethod::ModelStock && terms.len() == 1 {
            return Err(Error::invalid(format!(
                "model-stock has only one fine-tune for {}",
                quoted(name)
            ))
            .with_hint("put --only and --except after --method, where they hold for all"));
        }
        if !terms.is_empty() && tensor.nbytes() > 0 {
            let overflow = builder.overflow(name);
            builder
                .set(name, method.merge(Inputs { base: tensor.clone(), others: terms }, overflow));
        }
    }
    Ok(builder.finish(findings).into())
}

/// Whether a tensor is floats that training may have changed.
fn has_weights(name: &str, tensor: &Tensor) -> bool {
    tensor.dtype().is_castable() && !name.ends_with("position_ids")
}
