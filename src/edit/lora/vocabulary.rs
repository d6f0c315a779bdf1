//! Making all that follows the vocabulary agree with an embedding that an adapter has resized.

use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::edit::builder::Builder;
use crate::edit::config;
use crate::edit::findings::Findings;
use crate::error::{Error, Result};
use crate::format::dtype::Spec;
use crate::model::table::Counted;
use crate::model::{Model, Ties};
use crate::tensor::Tensor;
use crate::tensor::index::Item;
use crate::text::quoted;

/// `base` is the checkpoint that the adapter was merged into.
pub(super) fn follow(
    base: &Checkpoint,
    mut merged: Arc<Checkpoint>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let model = Model::of(base)?;
    let [part] = &model.parts[..] else { return Ok(merged) };
    let ties = Ties::of(&model);
    let sizes = part.architecture.sizes.iter().filter(|it| it.what == Counted::Vocabulary);
    for size in sizes.clone() {
        // A class and the classes inside it each list their own tensors for one key.
        let alike = sizes.clone().filter(|it| it.keys.iter().any(|key| size.keys.contains(key)));
        let lengths = base.tensors().filter_map(|(name, old)| {
            let axis = alike.clone().find_map(|size| part.architecture.axis_of(size, name))?;
            Some((
                name,
                axis,
                *old.shape().get(axis)?,
                *merged.tensors.get(name)?.shape().get(axis)?,
            ))
        });
        let lengths: Vec<_> = lengths.collect();
        let Some(&(first, _, old, new)) = lengths.iter().find(|(.., old, new)| old != new) else {
            continue;
        };
        let mut builder = Builder::new(&merged);
        for &(name, axis, ..) in lengths.iter().filter(|(.., length)| *length == old) {
            let tensor = resized(&merged.tensors[name], axis, new).ok_or_else(|| {
                let [first, name] = [first, name].map(quoted);
                Error::invalid(format!(
                    "it gives {first} {new} tokens, and has no new rows for {name}"
                ))
                .with_hint("save the adapter with that module too, as in modules_to_save")
            })?;
            builder.compute(name, &ties, |_| tensor);
        }
        let mut followed = builder.finish(findings);
        let stated = part.numbers(&size.keys);
        config::change(&mut followed, part.component, |config| {
            for (key, _) in stated.iter().filter(|(_, length)| *length == old) {
                config::set_at(config, key, Some(&new.to_string()));
            }
        })?;
        merged = followed.into();
    }
    Ok(merged)
}

/// As transformers resizes it: cut short, or for a bias padded with zeros. `None` if the new part
/// would have been random.
fn resized(tensor: &Tensor, axis: usize, length: u64) -> Option<Tensor> {
    let own = tensor.shape()[axis];
    if length <= own {
        let kept = Item::Range { start: None, stop: Some(length as i64), step: None };
        return tensor.select(&[vec![Item::WHOLE; axis], vec![kept]].concat()).ok();
    }
    (tensor.elements() == own).then_some(())?;
    let mut shape = tensor.shape().to_vec();
    shape[axis] = length - own;
    Tensor::concat(&[tensor, &Tensor::zeros(Spec::new(tensor.dtype(), shape)).ok()?], axis).ok()
}
