//! The `torch.save` of each rank of an FSDP job, as verl and SkyRL write them.

use std::collections::HashMap;

use indexmap::{IndexMap, IndexSet};

use super::joined::{self, check_all_there, file_of, label};
use super::names::RankName;
use super::steps::{ONE_STEP, check_same_step};
use crate::checkpoint::{Checkpoint, Unsupported};
use crate::error::{Error, Result};
use crate::format::wrappers::without_wrappers;
use crate::tensor::Tensor;
use crate::tensor::assembled::{Fragment, assemble};
use crate::text::{NameList, quoted};

const GATHER: &str = "have the job save whole tensors, with `get_model_state_dict` and \
    `full_state_dict=True`, or save with torch.distributed.checkpoint";

/// Joins the ranks' pieces. A tensor that is not sharded has to be the same in each rank.
pub(in crate::source) fn join(parts: &[Checkpoint]) -> Result<Checkpoint> {
    check_ranks(parts)?;
    check_same_step(parts)?;
    let sharded: IndexSet<_> = parts.iter().flat_map(|part| part.origin.pieces.keys()).collect();
    let mut tensors = IndexMap::new();
    for &name in &sharded {
        tensors.insert(name.clone(), whole(parts, name)?);
    }
    let mut differing = IndexSet::new();
    for part in parts {
        for (name, tensor) in part.tensors() {
            let first = tensors.entry(name.to_owned()).or_insert_with(|| tensor.clone());
            if first.spec != tensor.spec {
                let [name, file] = [quoted(name), label(part)];
                let (own, other) = (&tensor.spec, &first.spec);
                let message = format!(
                    "{name} is {own} in {file} and {other} in another rank, and nothing says how \
                     they join"
                );
                return Err(Error::invalid(message).with_hint(GATHER));
            }
            if !differing.contains(name) && !first.is_copy_of(tensor)? {
                differing.insert(name);
            }
        }
    }
    if let Some(name) = tensors.keys().find(|name| name.ends_with("_flat_param")) {
        let message = format!("{} is many weights end to end, with no names", quoted(name));
        return Err(Error::invalid(message).with_hint(GATHER));
    }
    let unsupported = parts.iter().flat_map(|part| part.unsupported.iter());
    let unsupported = unsupported.filter(|(name, _)| !sharded.contains(name));
    let unsupported: Unsupported =
        unsupported.map(|(name, why)| (name.clone(), why.clone())).collect();
    // torch.compile leaves its wrapper in the names of a state dict.
    let plain = |name: &String| without_wrappers(name).into_owned();
    if tensors.keys().map(plain).collect::<IndexSet<_>>().len() == tensors.len() {
        tensors = tensors.into_iter().map(|(name, tensor)| (plain(&name), tensor)).collect();
    }
    let mut checkpoint = joined::checkpoint(parts, tensors, parts[0].metadata.clone());
    checkpoint.origin.pickled.clone_from(&parts[0].origin.pickled);
    joined::leave_out(&mut checkpoint, unsupported);
    if !differing.is_empty() {
        let names: NameList = differing.into_iter().collect();
        let message = format!("the ranks disagree on tensors that each has whole: {names}");
        checkpoint.note_incomplete(Error::invalid(message).with_hint(ONE_STEP).and_hint(
            "if each rank keeps its own, as with BatchNorm's statistics, the first rank's are taken",
        ));
    }
    Ok(checkpoint)
}

/// Fails if the files' names show that a rank is missing.
fn check_ranks(parts: &[Checkpoint]) -> Result<()> {
    let files: Vec<_> = parts.iter().filter_map(file_of).collect();
    let names: Vec<_> = files.iter().map(|file| file.name()).collect();
    let names: Option<Vec<_>> = names.iter().map(|name| RankName::parse(name)).collect();
    let Some(names) = names.filter(|names| !names.is_empty()) else { return Ok(()) };
    let ranks: Vec<_> = names.iter().map(|name| name.rank).collect();
    let highest = ranks.iter().copied().max().map_or(0, u64::from);
    let total = names[0].world_size().map_or(highest + 1, u64::from);
    check_all_there(&ranks, total, &files[0].beside(names[0].pattern()).to_string())
}

fn whole(parts: &[Checkpoint], name: &str) -> Result<Tensor> {
    let refusal =
        |what: String, cure| Error::invalid(format!("{} {what}", quoted(name))).with_hint(cure);
    let mut spec = None;
    let mut holders = HashMap::<_, (&Checkpoint, &Tensor)>::new();
    let mut fragments = Vec::<Fragment>::new();
    for part in parts {
        let pieces = match part.origin.pieces.get(name) {
            Some(Ok(pieces)) => pieces,
            Some(Err(what)) => {
                let what = format!("in {} cannot be joined, since it is {what}", label(part));
                return Err(refusal(what, GATHER));
            }
            None => continue,
        };
        let known = *spec.get_or_insert(&pieces.whole);
        if *known != pieces.whole {
            let what =
                format!("is {} in {}, and {known} in another rank", pieces.whole, label(part));
            return Err(refusal(what, ONE_STEP));
        }
        for piece in pieces.fragments.iter().filter(|piece| piece.tensor.nbytes() > 0) {
            match holders.get(&piece.corner) {
                Some((_, first)) if first.is_copy_of(&piece.tensor)? => {}
                Some((holder, _)) => {
                    let [first, second] = [holder, part].map(label);
                    let what = format!("differs in {first} and {second}, which should be replicas");
                    let experts = "if the job had expert parallelism, have it save whole tensors";
                    return Err(refusal(what, ONE_STEP).and_hint(experts));
                }
                None => {
                    holders.insert(&piece.corner, (part, &piece.tensor));
                    fragments.push(piece.clone());
                }
            }
        }
    }
    let spec = spec.ok_or_else(|| refusal("has no pieces".into(), GATHER))?;
    assemble(spec.clone(), &fragments).map_err(|defect| {
        let cure = "a rank is missing: copy all the files of one save into one folder";
        defect.with_hint(cure).about(format_args!("the tensor {}", quoted(name)))
    })
}

/// Opens a lone file that has sharded tensors only if it has all of each, as a job of one rank saves.
pub(super) fn check_alone(checkpoint: Checkpoint) -> Result<Checkpoint> {
    if checkpoint.origin.pieces.is_empty() {
        return Ok(checkpoint);
    }
    let is_part = checkpoint.origin.pieces.iter().find(|(_, pieces)| {
        pieces.as_ref().is_ok_and(|it| assemble(it.whole.clone(), &it.fragments).is_err())
    });
    if let Some((name, _)) = is_part {
        let [file, name] = [label(&checkpoint), quoted(name)];
        return Err(Error::invalid(format!("{file} has only one rank's piece of {name}"))
            .with_hint(
                "give the folder with the files of all the ranks, or give all those files",
            ));
    }
    let mut joined = join(std::slice::from_ref(&checkpoint))?;
    joined.origin.folder = checkpoint.origin.folder;
    Ok(joined)
}
