//! Weighted sums of checkpoints.

use std::sync::Arc;

use super::glob::Limits;
use super::partner::{self, Partner};
use super::{Edit, Findings};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Examples, Result, quoted};
use crate::quantized::Scales;
use crate::tensor::Tensor;
use crate::tensor::sum::WeightedSum;

pub(crate) struct Other {
    pub partner: Arc<Partner>,
    /// With none, the blend is the plain mean.
    pub weight: Option<f64>,
    pub limits: Limits,
}

/// (1 − Σw) · this + Σ w · other, by name.
pub(crate) struct Blend(Vec<Other>);

impl Blend {
    pub fn new(others: Vec<Other>) -> Result<Self> {
        if others.windows(2).any(|pair| pair[0].weight.is_some() != pair[1].weight.is_some()) {
            return Err(Error::usage(
                "some checkpoints of a blend have a weight, and some have none",
            )
            .with_hint("give each a weight, or none for the plain mean"));
        }
        Ok(Self(others))
    }
}

impl Edit for Blend {
    fn apply(&self, checkpoint: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint> {
        let opened = self.0.iter().filter_map(|it| Some((it, it.partner.open_noting(findings)?)));
        let opened: Vec<_> = opened.collect();
        let is_blended = |name: &str| self.0.iter().any(|other| other.limits.include(name));
        let scales = Scales::of(checkpoint);
        let quantized = checkpoint.tensors().filter(|(name, _)| is_blended(name));
        let quantized =
            quantized.filter(|(name, tensor)| scales.is_quantized(name, tensor.dtype()));
        let quantized: Examples = quantized.map(|(name, _)| name).collect();
        if !quantized.is_empty() {
            let message = format!("quantized tensors cannot be blended: {quantized}");
            findings
                .mistakes
                .push(Error::invalid(message).with_hint("dequantize before you blend"));
            return checkpoint.clone();
        }
        let earlier = findings.mistakes.len();
        for (other, opened) in &opened {
            findings.mistakes.extend(other.limits.mistakes(&checkpoint.names()));
            other.compare(checkpoint, opened, findings);
        }
        if findings.mistakes.len() > earlier {
            return checkpoint.clone();
        }
        let mut overflows = (*checkpoint.overflows).clone();
        let placed = checkpoint.placed().map(|(place, (name, tensor))| {
            let others = opened.iter().filter(|(other, _)| other.changes(&name, &tensor));
            let others =
                others.map(|(other, opened)| (opened.tensors[&name].clone(), other.weight));
            let blended = match sum_of(&tensor, others.collect()) {
                Some(sum) => sum.rounded(tensor.dtype(), overflows.watch(&name)),
                None => tensor,
            };
            (place, (name, blended))
        });
        let mut blended = checkpoint.with_tensors(placed);
        blended.overflows = overflows.into();
        for (_, opened) in opened {
            partner::record(&mut blended, opened);
        }
        blended.into()
    }
}

/// `None` if nothing changes. No weight is zero.
fn sum_of(own: &Tensor, others: Vec<(Tensor, Option<f64>)>) -> Option<WeightedSum> {
    let (_, weight) = others.first()?;
    let divisor = if weight.is_some() { 1.0 } else { 1.0 + others.len() as f64 };
    let own = (own.clone(), 1.0 - others.iter().filter_map(|(_, weight)| *weight).sum::<f64>());
    let others = others.into_iter().map(|(tensor, weight)| (tensor, weight.unwrap_or(1.0)));
    Some(WeightedSum { own, others: others.collect(), divisor })
}

impl Other {
    fn changes(&self, name: &str, tensor: &Tensor) -> bool {
        tensor.dtype().is_castable() && self.weight != Some(0.0) && self.limits.include(name)
    }

    fn compare(&self, own: &Checkpoint, other: &Checkpoint, findings: &mut Findings) {
        let (partner, scales) = (&self.partner.name, Scales::of(other));
        let scaled = scales.scaled_modules(other);
        let [mut missing, mut misshapen, mut unreadable]: [Examples; 3] = Default::default();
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
                format!("these are not plain floats in {partner}: {unreadable}"),
                "if it is quantized, blend with the model/ of a mount that dequantizes it",
            );
        }
        if !missing.is_empty() {
            mistake(
                format!("{partner} lacks tensors to blend: {missing}"),
                "rename them to match, or leave them out of the blend with --except",
            );
        }
        if let Some((name, ours, theirs)) = example {
            let example = format!("{} is {theirs:?} there, and {ours:?} here", quoted(name));
            mistake(
                format!("{partner} has other shapes for {misshapen}: {example}"),
                "leave them out of the blend with --except",
            );
        }
        let is_extra = |name: &&str| {
            [own, own.opened()].iter().all(|it| !it.tensors.contains_key(*name))
                && self.limits.include(name)
        };
        let extra: Examples = other.names().filter(is_extra).collect();
        if !extra.is_empty() {
            findings
                .warnings
                .push(format!("tensors that only {partner} has are left out: {extra}"));
        }
    }
}
