//! Commits to the source's own folder, with a power cut, an error or a kill at every call.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use safetensors::SafeTensors;
use tempfile::TempDir;

use super::simulated_disk::{Fault, SimulatedDisk};
use super::{Tensors, read, save, scratch};
use crate::checkpoint::{Checkpoint, Companion, Companions};
use crate::error::Result;
use crate::output::disk::{Disk, RealDisk};
use crate::output::format::safetensors::revision::Revision;
use crate::output::in_place::FolderEdit;
use crate::output::in_place::replacement::Site;
use crate::output::spool::recovery::finish_interrupted;
use crate::output::target::Target;
use crate::staging::commit::CommitKind;
use crate::staging::{LeftChanges, Staging};
use crate::storage::{self, local};
use crate::tensor::content;

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 4] = ["ab", "cd", "e", "f"];

fn shard_name(number: usize) -> String {
    format!("model-0000{}-of-00004.safetensors", number + 1)
}

/// Test tensors, each filled with the given byte.
fn tensors(pairs: &[(&str, u8)]) -> Tensors {
    pairs.iter().map(|&(name, letter)| (name.to_owned(), vec![letter; 200])).collect()
}

pub(super) fn old() -> Tensors {
    SHARDS.concat().chars().map(|name| (name.into(), vec![name as u8; 200])).collect()
}

fn new() -> Tensors {
    tensors(&[("c", b'a'), ("b", b'B'), ("a", b'c'), ("d", b'd'), ("f", b'f')])
}

pub(super) fn model(has_index: bool) -> TempDir {
    let folder = scratch();
    let mut homes = BTreeMap::new();
    for (number, names) in SHARDS.iter().enumerate() {
        let own = old().into_iter().filter(|(name, _)| names.contains(name));
        save(&folder.path().join(shard_name(number)), &own.collect());
        homes.extend(names.chars().map(|name| (name, shard_name(number))));
    }
    if has_index {
        let index = serde_json::json!({"metadata": {}, "weight_map": homes});
        std::fs::write(folder.path().join(INDEX), index.to_string()).unwrap();
    }
    folder
}

/// Every tensor of every shard that the index names, as transformers loads them.
pub(super) fn load(folder: &Path) -> Tensors {
    let index = std::fs::read(folder.join(INDEX)).map(|text| {
        let mut index: serde_json::Value = serde_json::from_slice(&text).unwrap();
        serde_json::from_value::<BTreeMap<String, String>>(index["weight_map"].take()).unwrap()
    });
    let files: Vec<_> = match &index {
        Ok(homes) => homes.values().cloned().collect(),
        Err(_) if folder.join("model.safetensors").exists() => vec!["model.safetensors".into()],
        Err(_) => (0..SHARDS.len()).map(shard_name).collect(),
    };
    let mut tensors = Tensors::new();
    for file in files {
        let bytes = std::fs::read(folder.join(&file)).unwrap();
        for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
            assert!(index.as_ref().map_or(true, |homes| homes.get(&name) == Some(&file)));
            tensors.insert(name, view.data().to_vec());
        }
    }
    tensors
}

fn start(folder: &Path, disk: Arc<dyn Disk>) -> Result<Staging> {
    let mut target = Target::new(folder, None, false)?;
    target.disk = disk;
    finish_interrupted(&target, &|_| {})?;
    Staging::start(
        &Arc::new(Checkpoint::open(folder)?),
        &[],
        target,
        LeftChanges::default(),
        &|_| {},
    )
}

/// Swaps two tensors between shards, writes one, and empties a shard. The last shard is untouched.
fn stage(staging: &Staging) {
    for (from, to) in [("a", "t"), ("c", "a"), ("t", "c"), ("e", ".kept")] {
        staging.rename(from, to, true).unwrap();
    }
    let number = staging.find("b").unwrap();
    staging.open(number, true).unwrap();
    staging.write(number, 0, &[b'B'; 200], true).unwrap();
    staging.release(number, true).unwrap();
    staging.sync().unwrap();
}

fn commit(staging: &Staging, is_last: bool) -> Result<()> {
    staging.bring_up_to_date(
        if is_last { CommitKind::Last } else { CommitKind::Midway },
        &mut |_, _| Ok(()),
    )?;
    if is_last { staging.remove_spool() } else { Ok(()) }
}

struct Case {
    has_index: bool,
    has_links: bool,
    is_last: bool,
}

impl Case {
    fn disk(&self, folder: &Path, random: &mut Rng, makes_cuts: bool) -> Arc<SimulatedDisk> {
        let disk = Arc::new(SimulatedDisk::new(folder, random.fork()));
        let mut state = disk.state();
        (state.makes_cuts, state.has_links) = (makes_cuts, self.has_links);
        drop(state);
        disk
    }

    /// Checks that a loader sees the old or the new model, that nothing staged is lost, and that
    /// rerunning the command finishes the commit.
    fn check_recovers(&self, folder: &Path, disk: Arc<SimulatedDisk>) {
        assert!(!self.has_index || [old(), new()].contains(&load(folder)), "neither old nor new");
        let staging = start(folder, disk).unwrap();
        let staged = |name: &str| read(&staging, staging.find(name).unwrap());
        assert!(new().iter().all(|(name, bytes)| staged(name) == *bytes), "a wrong resume");
        assert!(self.is_last || staged(".kept") == [b'e'; 200]);
        commit(&staging, true).unwrap();
        assert!(load(folder) == new(), "a wrong commit");
        // The emptied shard goes if there is an index, and so does all that was hidden.
        assert_eq!(storage::list(folder).unwrap().len(), 4);
    }

    /// Checks recovery from each power cut. If `depth` is not 0, some recoveries are cut too.
    fn check_cuts(&self, disk: &SimulatedDisk, random: &mut Rng, depth: u32) {
        let mut state = disk.state();
        let mut cuts = std::mem::take(&mut state.cuts);
        let last = state.cut();
        drop(state);
        cuts.push(last);
        for remains in cuts {
            let folder = scratch();
            remains.restore(folder.path());
            let goes_deeper = depth > 0 && random.usize(..30) == 0;
            let disk = self.disk(folder.path(), random, goes_deeper);
            self.check_recovers(folder.path(), disk.clone());
            if goes_deeper {
                Self { is_last: true, ..*self }.check_cuts(&disk, random, depth - 1);
            }
        }
    }

    fn staged(&self, random: &mut Rng) -> (TempDir, Arc<SimulatedDisk>, Staging) {
        let folder = model(self.has_index);
        let disk = self.disk(folder.path(), random, false);
        let staging = start(folder.path(), disk.clone()).unwrap();
        stage(&staging);
        (folder, disk, staging)
    }

    fn all() -> impl Iterator<Item = Self> {
        let kinds = [(true, true), (true, false), (false, true)].into_iter();
        kinds.flat_map(|(has_index, has_links)| {
            [false, true].map(|is_last| Self { has_index, has_links, is_last })
        })
    }
}

#[test]
fn power_cuts() {
    let seeds = std::env::var("SEEDS").map_or(1, |seeds| seeds.parse().unwrap());
    for mut random in (0..seeds).map(Rng::with_seed) {
        for case in Case::all() {
            let (_folder, disk, staging) = case.staged(&mut random);
            disk.state().makes_cuts = true;
            commit(&staging, case.is_last).unwrap();
            assert!(disk.state().cuts.len() > 25);
            case.check_cuts(&disk, &mut random, 1);
        }
    }
}

#[test]
fn an_error_or_a_kill_at_every_call() {
    let random = &mut Rng::with_seed(0);
    for (case, fault) in Case::all().zip([Fault::Error, Fault::Kill, Fault::Kill].iter().cycle()) {
        for calls in 1.. {
            let (folder, disk, staging) = case.staged(random);
            disk.state().fault = Some((*fault, calls));
            let result = commit(&staging, case.is_last);
            if disk.state().fault.take().is_some_and(|(_, left)| left > 0) {
                break;
            }
            assert!(result.is_err() || load(folder.path()) == new());
            if *fault == Fault::Error && !case.is_last && calls % 2 == 0 {
                commit(&staging, false).unwrap();
            }
            drop(staging);
            case.check_cuts(&disk, random, 0);
            case.check_recovers(folder.path(), disk);
        }
    }
}

#[test]
fn discarding_after_an_error_leaves_a_whole_model_and_nothing_hidden() {
    let case = Case { has_index: true, has_links: true, is_last: false };
    let random = &mut Rng::with_seed(0);
    for calls in 1.. {
        let (folder, disk, staging) = case.staged(random);
        disk.state().fault = Some((Fault::Kill, calls));
        let result = commit(&staging, false);
        disk.state().fault = None;
        let before = load(folder.path());
        staging.remove_spool().unwrap();
        assert!(load(folder.path()) == before);
        assert_eq!(
            storage::list(folder.path()).unwrap().len(),
            if before == old() { 5 } else { 4 }
        );
        if result.is_ok() {
            break;
        }
    }
}

/// A folder with companions, and the revision's list of them. `None` stands for a folder.
fn with_companions() -> (TempDir, Checkpoint, Companions) {
    let folder = model(true);
    let path = |name: &str| folder.path().canonicalize().unwrap().join(name);
    for name in ["same", "edited", "x", "y", "gone/deep/file", "busy/.hidden", "kind"] {
        std::fs::create_dir_all(storage::folder_of(&path(name))).unwrap();
        std::fs::write(path(name), name).unwrap();
    }
    let source = Checkpoint::open(folder.path()).unwrap().with_companions(&[]).unwrap();
    let listed = &source.companions.entries;
    let from = |old: &str, relative: &str| Companion {
        relative: relative.into(),
        ..listed.iter().find(|each| each.relative == Path::new(old)).unwrap().clone()
    };
    let made = |relative: &str, text: Option<&str>| Companion {
        location: None,
        content: text.map(|text| Ok(content::bytes(text.as_bytes()))),
        ..from("same", relative)
    };
    let entries = vec![
        from("same", "same"),
        made("edited", Some("new")),
        from("x", "y"),
        from("y", "x"),
        made("kind", None),
        made("kind/added", Some("added")),
    ];
    let removed = ["gone", "gone/deep", "gone/deep/file", "busy"].map(Into::into).into();
    (folder, source.clone(), Companions { entries, removed, ..Companions::default() })
}

fn revised(source: &Checkpoint, companions: Companions) -> Checkpoint {
    let source = Arc::new(source.clone());
    Checkpoint { companions: companions.into(), ..source.map_tensors(Clone::clone) }
}

fn site<'a>(disk: &'a dyn Disk, folder: &'a Path) -> Site<'a> {
    Site { disk, folder, store: folder.join(".store") }
}

#[test]
fn companions_are_written_renamed_and_removed() {
    let (folder, source, companions) = with_companions();
    let folder = &folder.path().canonicalize().unwrap();
    let disk = SimulatedDisk::new(folder, Rng::with_seed(0));
    let edited = revised(&source, companions);
    let target = Target::new(folder, None, false).unwrap();
    let revision = Revision::of(&edited);
    let edit = FolderEdit::of(&revision, &target).unwrap();
    let (replacement, next) = edit.write(&site(&disk, folder), &mut |_, _| Ok(())).unwrap();
    let mut touched = replacement.steps.iter().map(|step| step.path.to_string_lossy());
    assert!(!touched.any(|path| path == "same" || path.contains("model")));
    assert!(!replacement.has_begun(&site(&disk, folder)).unwrap());

    let check_finishes = |disk: &dyn Disk, folder: &Path| {
        replacement.finish(&site(disk, folder)).unwrap();
        let text = |name| std::fs::read_to_string(folder.join(name)).unwrap();
        let found = ["same", "edited", "x", "y", "kind/added", "busy/.hidden"].map(text);
        assert_eq!(found, ["same", "new", "y", "x", "added", "busy/.hidden"]);
        assert!(!folder.join("gone").exists());
    };
    disk.state().cuts.clear();
    check_finishes(&disk, folder);
    for remains in &disk.state().cuts {
        let folder = scratch();
        remains.restore(folder.path());
        check_finishes(&RealDisk, folder.path());
    }

    // The next commit starts from what this one wrote.
    let mut companions = (*next.companions).clone();
    companions.entries[1].location = None;
    companions.entries[2].location = Some(local::at(folder.join("x")));
    FolderEdit::of(&Revision::of(&revised(&next, companions)), &target).unwrap();
}

#[test]
fn someone_else_s_companion_is_not_replaced() {
    for name in ["edited", "gone/deep/file"] {
        let (folder, source, companions) = with_companions();
        let folder = folder.path().canonicalize().unwrap();
        std::fs::write(folder.join(name), "theirs").unwrap();
        let edited = revised(&source, companions);
        let target = Target::new(&folder, None, false);
        let error = FolderEdit::of(&Revision::of(&edited), &target.unwrap()).err().unwrap();
        assert!(error.to_string().contains("was changed by something else"));
    }
}
