//! Finding a distributed checkpoint in a folder, or one folder down.

use std::collections::BTreeMap;

use super::candidates::{Candidates, is_passed_over};
use super::ranks::{self, RankName, SavedOffsets, ZeroName};
use super::shards;
use crate::checkpoint::{CONFIG, Checkpoint};
use crate::container;
use crate::error::{Error, Result};
use crate::format::family::{FOREIGN, Family};
use crate::storage::Location;
use crate::tensor::content;
use crate::text::{NameList, quoted};

/// The file in which DeepSpeed names the folder of its last step.
const LATEST: &str = "latest";
/// The subfolder in which verl keeps the config and the tokenizer.
const COMPANIONS: &str = "huggingface";

fn files_in(folder: &Location) -> Result<Vec<Location>> {
    let mut files = folder.list()?;
    files.retain(|file| !is_passed_over(&file.name()));
    Ok(files)
}

/// Assembles a folder of per-rank safetensors files. `None` if it has any other safetensors file.
pub(super) fn open_safetensors(folder: &Location) -> Result<Option<Checkpoint>> {
    let mut files = files_in(folder)?;
    files.retain(|file| Family::Safetensors.translate(&file.name()).is_some());
    if files.is_empty() || files.iter().any(|file| ranks::rank_in(&file.name()).is_none()) {
        return Ok(None);
    }
    let parts = shards::open_all(&files)?;
    SavedOffsets::of(&parts).map(|corners| corners.assemble(&parts)).transpose()
}

/// Opens what DCP, DeepSpeed or FSDP's ranks saved in `folder`. `None` if it has none of those.
/// The result's folder is set only if there is a config.
pub(super) fn open(folder: &Location) -> Result<Option<Checkpoint>> {
    for open in [container::dcp::open, open_zero, open_fsdp] {
        if let Some(mut found) = open(folder)? {
            let has_config = |it: &Location| it.join(CONFIG).exists().unwrap_or(false);
            let home = [folder.join(COMPANIONS), folder.clone()].into_iter().find(has_config);
            found.origin.folder = home.map(|it| it.resolved()).transpose()?;
            return Ok(Some(found));
        }
    }
    Ok(None)
}

/// The subfolder that has a distributed checkpoint. It fails if others have a checkpoint too.
pub(super) fn only_below(folder: &Location) -> Result<Option<Location>> {
    const MOST_FOLDERS: usize = 64;
    let folders = folder.list()?.into_iter();
    let folders = folders.filter(|it| !it.name().starts_with('.') && it.is_folder());
    let is_one = |folder: &Location| {
        let files = files_in(folder).unwrap_or_default();
        container::dcp::is_one(folder)
            || is_zero(&files)
            || files.iter().any(|file| ranks::rank_in(&file.name()).is_some())
            || fsdp_sets(&files).keys().any(|pattern| is_certainly_fsdp(pattern))
            || !matches!(open_fsdp(folder), Ok(None))
            || latest_in(&files).is_some_and(|it| files_of_latest(it).is_ok_and(|it| is_zero(&it)))
    };
    let has_weights = |folder: &Location| {
        Candidates::of(folder, Family::Safetensors).is_ok_and(|it| it.has_any_below())
            || Candidates::of(folder, Family::Torch).is_ok_and(|it| it.has_usual_name())
    };
    let (mut found, others): (Vec<_>, Vec<_>) = folders.take(MOST_FOLDERS).partition(is_one);
    if !found.is_empty() {
        found.extend(others.into_iter().filter(has_weights));
    }
    if found.len() > 1 {
        let names: NameList = found.iter().map(Location::name).collect();
        return Err(Error::invalid(format!("{folder} has several checkpoints: {names}"))
            .with_hint("give the subfolder that you mean"));
    }
    Ok(found.pop())
}

fn is_zero(files: &[Location]) -> bool {
    files.iter().any(|file| ZeroName::parse(&file.name()).is_some_and(|it| it.rank.is_some()))
}

/// Opens one of DeepSpeed's step folders, or the one that the file `latest` names.
pub(super) fn open_zero(folder: &Location) -> Result<Option<Checkpoint>> {
    let mut files = files_in(folder)?;
    if let Some(latest) = latest_in(&files) {
        files = files_of_latest(latest)?;
    }
    if !is_zero(&files) {
        return Ok(None);
    }
    if let Some(file) = files.iter().find(|it| it.name().starts_with("layer_")) {
        let message = format!(
            "{file} is of a job with pipeline or expert parallelism, which cannot be joined"
        );
        return Err(
            Error::invalid(message).with_hint("convert it with DeepSpeed's ds_to_universal.py")
        );
    }
    files.retain(|file| ZeroName::parse(&file.name()).is_some());
    ranks::join_zero(&shards::open_all(&files)?).map(Some)
}

fn latest_in(files: &[Location]) -> Option<&Location> {
    files.iter().find(|it| it.name() == LATEST && !it.is_folder())
}

fn files_of_latest(latest: &Location) -> Result<Vec<Location>> {
    const LONGEST: u64 = 255;
    let whole = content::stored(&latest.open()?);
    let bytes = whole.read_start(LONGEST)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let name = text.trim();
    let beside = latest.folder().list()?;
    if let Some(step) = beside.iter().find(|it| it.name() == name && it.is_folder()) {
        return files_in(step);
    }
    // Other programs have such a file too.
    if !beside.iter().any(|it| it.name().starts_with("global_step")) {
        return Ok(beside);
    }
    Err(Error::invalid(format!("{latest} names {}, which is no folder beside it", quoted(name)))
        .with_hint("give the folder of the step that you mean"))
}

/// The PyTorch files whose names differ only in a rank, by their pattern.
fn sets(files: &[Location], are_of_trainer: bool) -> BTreeMap<String, BTreeMap<u32, &Location>> {
    let mut sets = BTreeMap::<_, BTreeMap<_, _>>::new();
    for file in files {
        let name = file.name();
        let is_torch = name.rsplit_once('.').is_some_and(|(_, it)| FOREIGN.contains(&it));
        let is_of_deepspeed = ZeroName::parse(&name).is_some();
        if let Some(name) = RankName::parse(&name)
            .filter(|it| is_torch && !is_of_deepspeed && it.is_of_trainer() == are_of_trainer)
        {
            sets.entry(name.pattern()).or_default().insert(name.rank, file);
        }
    }
    sets
}

fn fsdp_sets(files: &[Location]) -> BTreeMap<String, BTreeMap<u32, &Location>> {
    sets(files, false)
}

/// A name with no world size could be anything's, such as an adapter's of some rank.
fn is_certainly_fsdp(pattern: &str) -> bool {
    pattern.contains("world_size_")
}

fn open_set(set: &BTreeMap<u32, &Location>) -> Result<Vec<Checkpoint>> {
    shards::open_all(&set.values().copied().cloned().collect::<Vec<_>>())
}

fn open_fsdp(folder: &Location) -> Result<Option<Checkpoint>> {
    let files = files_in(folder)?;
    let mut found = Vec::new();
    for (pattern, set) in fsdp_sets(&files) {
        let is_certain = is_certainly_fsdp(&pattern);
        match open_set(&set) {
            Ok(parts) if is_certain || parts.iter().any(|it| !it.origin.pieces.is_empty()) => {
                found.push((pattern, parts));
            }
            Err(error) if is_certain || set.len() > 1 => return Err(error),
            _ => {}
        }
    }
    let (pattern, parts) = match &found[..] {
        [] => return Ok(None),
        [only] => only,
        _ => {
            let names: NameList = found.iter().map(|(pattern, _)| pattern).collect();
            return Err(Error::invalid(format!(
                "{folder} has the ranks of several saves: {names}"
            ))
            .with_hint("give the files of the one that you mean"));
        }
    };
    let mut checkpoint = ranks::join_fsdp(parts)?;
    // The weights' files record no step, but the scheduler's do.
    let beside = pattern.replacen("model", "extra_state", 1);
    if let Some(set) = sets(&files, true).get(&beside) {
        match open_set(set) {
            Ok(states) => ranks::check_same_step(&states)?,
            Err(error) => checkpoint.note_incomplete(
                error.during("the ranks may be of different steps").with_hint(ranks::ONE_STEP),
            ),
        }
    }
    Ok(Some(checkpoint))
}
