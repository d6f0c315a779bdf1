//! Finding where another checkpoint does not fit the one that it is blended with.

use super::has_weights;
use super::vocabulary::moved_token;
use crate::checkpoint::Checkpoint;
use crate::edit::findings::Findings;
use crate::edit::operand::OpenOperand;
use crate::edit::paired::Paired;
use crate::error::{Error, Result};
use crate::model::{Model, head, is_generated};
use crate::quantized::{Scales, module_of_weight};
use crate::tensor::Tensor;
use crate::text::{NameList, quoted};

const OTHER_VOCABULARY: &str = "the vocabularies differ: to keep the source's, leave the embedding \
                                and the head out of the blend with --except";

impl<'a> Paired<'a> {
    pub(super) fn compare(
        &self,
        own: &Checkpoint,
        theirs: &Model<'a>,
        findings: &mut Findings,
    ) -> Result<()> {
        let OpenOperand { name: source, checkpoint: other, filter, .. } = self.operand;
        let scales = Scales::of(other);
        let scaled = scales.scaled_modules(other);
        let [mut missing, mut misshapen, mut unreadable]: [NameList; 3] = Default::default();
        let mut example = None;
        let mut has_other_tokens = false;
        let mut has_embedding = false;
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
                    has_other_tokens |= head::is_embedding(name);
                    example.get_or_insert((name, tensor.shape(), theirs.shape().to_vec()));
                }
                Some(_) => has_embedding |= head::is_embedding(name),
            }
        }
        let mut mistake = |message, hint: &str| {
            findings.mistakes.push(Error::invalid(message).with_hint(hint));
        };
        if !unreadable.is_empty() {
            mistake(
                format!("these are not plain floats in {source}: {unreadable}"),
                "leave them out of the blend with --except",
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
                if has_other_tokens {
                    OTHER_VOCABULARY
                } else {
                    "leave them out of the blend with --except"
                },
            );
        } else if has_embedding && let Some(token) = moved_token(own, other) {
            mistake(
                format!("the tokenizer of {source} gives {} another id", quoted(&token)),
                OTHER_VOCABULARY,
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
