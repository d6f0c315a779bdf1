//! A blend's method and numbers, and whether they go together.

use crate::edit::operand::Operand;
use crate::error::{Error, Result};
use crate::merge::MergeMethod;

#[derive(Clone, Copy)]
pub(in crate::edit) struct Recipe<'a> {
    pub others: &'a [Operand],
    pub method: MergeMethod,
    pub seed: Option<u64>,
}

impl Recipe<'_> {
    pub fn check(self) -> Result<()> {
        let Self { others, method, seed } = self;
        let name = method.name();
        let refuse = |message: String, hint: &str| Err(Error::usage(message).with_hint(hint));
        let weights = others.iter().filter_map(|it| it.weight).count();
        let densities: Vec<_> = others.iter().filter_map(|it| it.density).collect();
        if weights != 0 && weights != others.len() {
            let message = "some checkpoints of a blend have a weight, and some have none";
            return refuse(message.into(), "give each a weight, or none for the plain mean");
        }
        if !densities.is_empty() && !method.has_density() {
            return refuse(
                format!("the method {name} has no density"),
                "choose ties, dare-ties or dare-linear",
            );
        }
        if !densities.is_empty() && densities.len() != others.len() {
            let message = "some checkpoints of a blend have a density, and some have none";
            return refuse(message.into(), "put --density after --method to give it to all");
        }
        if let Some(density) = densities.iter().find(|&&it| !(it > 0.0 && it <= 1.0)) {
            let message = format!("a density has to be above 0 and at most 1, not {density}");
            return refuse(message, "it is the share of the differences to keep, such as 0.5");
        }
        if seed.is_some() && !method.is_random() {
            return refuse(
                format!("the method {name} has no seed"),
                "choose dare-ties or dare-linear",
            );
        }
        match method {
            MergeMethod::Slerp if others.len() != 1 => refuse(
                "slerp goes from the source to one other checkpoint".into(),
                "give one --blend",
            ),
            MergeMethod::ModelStock if others.len() < 2 => refuse(
                "model-stock needs two fine-tunes or more".into(),
                "give their base as the source, and each with --blend",
            ),
            MergeMethod::ModelStock if weights > 0 => {
                refuse("model-stock finds its own weights".into(), "leave out --weight")
            }
            _ => Ok(()),
        }
    }
}
