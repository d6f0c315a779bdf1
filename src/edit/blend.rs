//! Weighted sums of checkpoints.

use std::sync::Arc;

use super::builder::Builder;
use super::findings::Findings;
use super::operand::OpenOperand;
use super::paired::Paired;
use super::untie;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::model::{Model, Ties, is_generated};
use crate::quantized::{Scales, module_of_weight};
use crate::tensor::Tensor;
use crate::tensor::sum::WeightedSum;
use crate::text::{NameList, quoted};

/// Fails unless all of a blend's checkpoints have a weight, or none has.
pub(super) fn check_weights(weights: impl Iterator<Item = Option<f64>> + Clone) -> Result<()> {
    if weights.clone().all(|weight| weight.is_some()) || weights.flatten().next().is_none() {
        return Ok(());
    }
    Err(Error::usage("some checkpoints of a blend have a weight, and some have none")
        .with_hint("give each a weight, or none for the plain mean"))
}

pub(super) fn apply(
    base: &Arc<Checkpoint>,
    operands: &[OpenOperand<'_>],
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    check_weights(operands.iter().map(|other| other.weight))?;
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
    }
    for (name, tensor) in untied.tensors().filter(|(name, tensor)| has_weights(name, tensor)) {
        let mut terms = Vec::new();
        for other in &others {
            terms.extend(other.partner(name)?.map(|found| (found.tensor, other.operand.weight)));
        }
        if let Some(sum) = sum_of(tensor, terms) {
            let overflow = builder.overflow(name);
            builder.set(name, sum.rounded(tensor.dtype(), overflow));
        }
    }
    Ok(builder.finish(findings).into())
}

/// Whether a tensor is floats that training may have changed.
fn has_weights(name: &str, tensor: &Tensor) -> bool {
    tensor.dtype().is_castable() && !name.ends_with("position_ids")
}

/// The weighted sum of a tensor and `others`, none of which has a zero weight. `None` if there are
/// no others.
fn sum_of(own: &Tensor, others: Vec<(Tensor, Option<f64>)>) -> Option<WeightedSum> {
    let (_, weight) = others.first()?;
    let divisor = if weight.is_some() { 1.0 } else { 1.0 + others.len() as f64 };
    let own = (own.clone(), 1.0 - others.iter().filter_map(|(_, weight)| *weight).sum::<f64>());
    let others = others.into_iter().map(|(tensor, weight)| (tensor, weight.unwrap_or(1.0)));
    Some(WeightedSum { own, others: others.collect(), divisor })
}

impl<'a> Paired<'a> {
    fn compare(&self, own: &Checkpoint, theirs: &Model<'a>, findings: &mut Findings) -> Result<()> {
        let OpenOperand { name: source, checkpoint: other, filter, .. } = self.operand;
        let scales = Scales::of(other);
        let scaled = scales.scaled_modules(other);
        let [mut missing, mut misshapen, mut unreadable]: [NameList; 3] = Default::default();
        let mut example = None;
        for (name, tensor) in own.tensors().filter(|(name, tensor)| has_weights(name, tensor)) {
            let found = self.partner(name)?;
            let their_name = found.as_ref().and_then(|it| it.name.as_deref()).unwrap_or(name);
            let is_scaled = scaled.contains(module_of_weight(their_name));
            let is_plain = |theirs: &Tensor| match theirs.dtype() {
                dtype if dtype.is_small_float() => {
                    !is_scaled && (scaled.is_empty() || other.tensors.contains_key(their_name))
                }
                dtype => dtype.is_block() || (dtype.is_castable() && !scales.include(their_name)),
            };
            match found.as_ref().map(|found| &found.tensor) {
                None if !self.includes(name)? || is_generated(own, name) => {}
                Some(theirs) if !is_plain(theirs) => unreadable.push(name),
                None if is_scaled => unreadable.push(name),
                None => missing.push(name),
                Some(theirs) if theirs.shape() != tensor.shape() => {
                    misshapen.push(name);
                    example.get_or_insert((name, tensor.shape(), theirs.shape().to_vec()));
                }
                Some(_) => {}
            }
        }
        let mut mistake = |message, hint: &str| {
            findings.mistakes.push(Error::invalid(message).with_hint(hint));
        };
        if !unreadable.is_empty() {
            mistake(
                format!("these are not plain floats in {source}: {unreadable}"),
                "if it is quantized, blend with the model/ of a mount that dequantizes it",
            );
        }
        if !missing.is_empty() {
            mistake(
                format!("{source} lacks tensors to blend: {missing}"),
                "leave them out of the blend with --except, or rename them to match",
            );
        }
        if let Some((name, ours, theirs)) = example {
            let example = format!("{} is {theirs:?} there, and {ours:?} here", quoted(name));
            mistake(
                format!("{source} has other shapes for {misshapen}: {example}"),
                "leave them out of the blend with --except",
            );
        }
        // What an earlier edit has removed from ours is left out on purpose.
        let successors = own.successors();
        let is_removed =
            |name: &str| own.opened().tensors.contains_key(name) && !successors.contains_key(name);
        let is_wanted = |name: &&str| {
            let ours = self.pairing.our_name_for(name);
            filter.includes_any(&[name, &ours]) && !is_removed(&ours)
        };
        let extra = self.only_theirs(theirs)?.into_iter().filter(is_wanted);
        let extra: NameList = extra
            .filter(|name| has_weights(name, &other.tensors[*name]) && !theirs.ignores(name))
            .collect();
        if !extra.is_empty() {
            mistake(
                format!("{source} has tensors that the source lacks: {extra}"),
                "add them first with --take, or leave them out of the blend with --except",
            );
        }
        Ok(())
    }
}
