//! Passing tensors through a user's function.

use std::sync::Arc;

use super::builder::Builder;
use super::filter::NameFilter;
use super::findings::Findings;
use super::untie;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::model::{Model, Ties};
use crate::quantized::Scales;
use crate::tensor::mapped::FunctionRef;
use crate::text::NameList;

pub(super) fn apply(
    base: &Arc<Checkpoint>,
    function: &FunctionRef,
    filter: &NameFilter,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let model = Model::of(base)?;
    let ties = Ties::of(&model);
    findings.mistakes.extend(filter.mistakes(&base.names().chain(ties.aliases())));
    let are_alike =
        |first: &str, second: &str| Ok(filter.includes(first) == filter.includes(second));
    let untied = untie::where_parted(base, &model, &ties, are_alike, findings)?;
    let picked = || untied.tensors().filter(|(name, _)| filter.includes(name));
    let blocks: NameList =
        picked().filter(|(_, it)| it.dtype().is_block()).map(|(name, _)| name).collect();
    if !blocks.is_empty() {
        return Err(Error::invalid(format!("no array can hold the blocks of {blocks}"))
            .with_hint("dequantize the checkpoint first"));
    }
    // A function that is meant for weights would make nonsense of codes and scales.
    let groups = Scales::of(&untied).groups(&untied);
    let is_unmeant = |names: &&Vec<&str>| {
        filter.only.is_empty() || names.iter().all(|name| filter.includes(name))
    };
    let coded: NameList =
        groups.values().filter(is_unmeant).flatten().filter(|name| filter.includes(name)).collect();
    if !coded.is_empty() {
        return Err(Error::invalid(format!(
            "the function would be given codes and scales: {coded}"
        ))
        .with_hint(
            "dequantize the checkpoint first, or pick either codes or scales with `only=`",
        ));
    }
    let mut builder = Builder::new(&untied);
    for (name, tensor) in picked() {
        let overflow = builder.overflow(name);
        builder.set(name, tensor.through(function.clone(), name, overflow));
    }
    Ok(builder.finish(findings).into())
}
