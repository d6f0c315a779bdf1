//! Adding and replacing tensors by name.

use std::sync::Arc;

use indexmap::IndexMap;

use super::builder::Builder;
use super::findings::Findings;
use super::untie;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::model::{Model, Ties};
use crate::tensor::Tensor;

/// A name that is not stored follows the tensor that it is tied to, unless it is given its own.
pub(super) fn apply(
    base: &Arc<Checkpoint>,
    tensors: &IndexMap<&str, &Tensor>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let model = Model::of(base)?;
    let ties = Ties::of(&model);
    let new = |name: &str| tensors.get(name).or_else(|| tensors.get(ties.resolve(name)?.0));
    let are_alike = |first: &str, second: &str| match (new(first), new(second)) {
        (Some(first), Some(second)) => first.equals(second),
        (first, second) => Ok(first.is_none() && second.is_none()),
    };
    let untied = untie::where_parted(base, &model, &ties, are_alike, findings)?;
    let mut builder = Builder::new(&untied);
    for alias in ties.aliases().filter(|alias| untied.tensors.contains_key(*alias)) {
        if let Some(&tensor) = new(alias) {
            builder.set(alias, tensor.clone());
        }
    }
    for (name, &tensor) in tensors {
        builder.adopt(name, tensor);
        builder.set(name, tensor.clone());
    }
    Ok(builder.finish(findings).into())
}
