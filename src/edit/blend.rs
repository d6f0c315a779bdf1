//! Weighted sums of checkpoints.

use std::sync::Arc;

use super::builder::Builder;
use super::findings::Findings;
use super::operand::OpenOperand;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::quantized::Scales;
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
    others: &[OpenOperand<'_>],
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    check_weights(others.iter().map(|other| other.weight))?;
    let mut builder = Builder::new(base);
    for other in others {
        builder.mix_in(other.checkpoint, findings);
    }
    let scales = Scales::of(base);
    let is_blended = |name: &str| others.iter().any(|other| other.filter.includes(name));
    let quantized = base.tensors().filter(|(name, _)| is_blended(name));
    let quantized = quantized.filter(|(name, tensor)| scales.is_quantized(name, tensor.dtype()));
    let quantized: NameList = quantized.map(|(name, _)| name).collect();
    if !quantized.is_empty() {
        let message = format!("quantized tensors cannot be blended: {quantized}");
        return Err(Error::invalid(message).with_hint("dequantize before you blend"));
    }
    let earlier = findings.mistakes.len();
    for other in others {
        findings.mistakes.extend(other.filter.mistakes(&base.names()));
        other.compare(base, findings);
    }
    if findings.mistakes.len() > earlier {
        return Ok(base.clone());
    }
    for (name, tensor) in base.tensors() {
        let terms = others.iter().filter(|other| other.changes(name, tensor));
        let terms = terms.map(|other| (other.checkpoint.tensors[name].clone(), other.weight));
        if let Some(sum) = sum_of(tensor, terms.collect()) {
            let overflow = builder.overflow_flag(name);
            builder.set(name, sum.rounded(tensor.dtype(), overflow));
        }
    }
    Ok(builder.finish(findings).into())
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

impl OpenOperand<'_> {
    fn changes(&self, name: &str, tensor: &Tensor) -> bool {
        tensor.dtype().is_castable() && self.weight != Some(0.0) && self.filter.includes(name)
    }

    fn compare(&self, own: &Checkpoint, findings: &mut Findings) {
        let Self { name: source, checkpoint: other, .. } = self;
        let scales = Scales::of(other);
        let scaled = scales.scaled_modules(other);
        let [mut missing, mut misshapen, mut unreadable]: [NameList; 3] = Default::default();
        let mut example = None;
        for (name, tensor) in own.tensors().filter(|(name, tensor)| self.changes(name, tensor)) {
            let module = name.rsplit_once('.').map_or("", |(module, _)| module);
            let is_plain = |theirs: &Tensor| match theirs.dtype() {
                dtype if dtype.is_small_float() => !scaled.contains(module),
                dtype => dtype.is_block() || (dtype.is_castable() && !scales.include(name)),
            };
            match other.tensors.get(name) {
                Some(theirs) if !is_plain(theirs) => unreadable.push(name),
                None if scaled.contains(module) => unreadable.push(name),
                None => missing.push(name),
                Some(theirs) if theirs.shape() != tensor.shape() => {
                    misshapen.push(name);
                    example.get_or_insert((name, tensor.shape(), theirs.shape()));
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
                "rename them to match, or leave them out of the blend with --except",
            );
        }
        if let Some((name, ours, theirs)) = example {
            let example = format!("{} is {theirs:?} there, and {ours:?} here", quoted(name));
            mistake(
                format!("{source} has other shapes for {misshapen}: {example}"),
                "leave them out of the blend with --except",
            );
        }
        let is_extra = |name: &&str| {
            [own, own.opened()].iter().all(|it| !it.tensors.contains_key(*name))
                && self.filter.includes(name)
        };
        let extra: NameList = other.names().filter(is_extra).collect();
        if !extra.is_empty() {
            findings.warnings.push(format!("tensors that only {source} has are left out: {extra}"));
        }
    }
}
