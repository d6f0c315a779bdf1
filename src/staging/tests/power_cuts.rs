//! Seeded random operations, with a power cut before every call to the disk.
//!
//! After each cut the staging must resume as it was at some moment since its last sync, but for
//! files that were open or not synced, which may be named as problems. OUT is wholly old or new.

use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use tempfile::TempDir;

use super::model::{Model, Operation, look_at};
use super::simulated_disk::{CrashImage, Fault, SimulatedDisk};
use super::{SOURCE, Tensors, load, read, save, scratch, start, truncation};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::staging::Staging;
use crate::staging::commit::CommitKind;
use crate::staging::holds::Hold;
use crate::staging::preview::Preview;
use crate::staging::writing::NewAttributes;
use crate::tensor::Tensor;

const NAMES: [&str; 4] = ["a", "b", "c", ".d"];
const LARGEST: usize = 1500;

struct Run {
    random: Rng,
    out: &'static str,
    folder: TempDir,
    disk: Arc<SimulatedDisk>,
    /// The staging under test. `None` only while it is being resumed.
    staging: Option<Staging>,
    /// The file number of each descriptor that is open for writing.
    open: Vec<u64>,
    /// A preview that is open, with the bytes that it has to keep.
    preview: Option<(Arc<Hold>, Checkpoint, Tensors)>,
    /// The directory at the last sync, and after each operation since.
    history: Vec<Model>,
    /// The contents that OUT may have after a power cut.
    outputs: Vec<Option<Tensors>>,
    /// Whether the staging is ending, so that only the new OUT has to survive a cut.
    is_ending: bool,
    has_faults: bool,
    cuts: usize,
    commits: usize,
}

fn noise(random: &mut Rng, length: usize) -> Vec<u8> {
    std::iter::repeat_with(|| random.u8(1..)).take(length).collect()
}

impl Run {
    fn new(seed: u64, out: &'static str, has_faults: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let folder = scratch();
        let tensors = ["a", "b", "c"].map(|name| (name.to_owned(), noise(&mut random, LARGEST)));
        save(&folder.path().join(SOURCE), &tensors.into());
        let disk = Arc::new(SimulatedDisk::new(folder.path(), random.fork()));
        let staging = start(folder.path(), out, disk.clone()).unwrap();
        let history = vec![Model::of(&staging, true)];
        let outputs = vec![load(&staging.target.path)];
        let staging = Some(staging);
        let (open, is_ending, cuts, commits) = Default::default();
        Self {
            random,
            out,
            folder,
            disk,
            staging,
            open,
            preview: None,
            history,
            outputs,
            is_ending,
            has_faults,
            cuts,
            commits,
        }
    }

    fn staging(&self) -> &Staging {
        self.staging.as_ref().unwrap()
    }

    fn model(&self) -> &Model {
        self.history.last().unwrap()
    }

    fn perform(&mut self, operation: &Operation) -> Result<()> {
        let staging = self.staging.as_ref().unwrap();
        let find = |name: &str| staging.find(name).unwrap();
        match operation {
            Operation::Create(name) => staging.create(name, 0o644).map(drop),
            Operation::Open(name) => {
                staging.open(find(name), true).map(|_| self.open.push(find(name)))
            }
            Operation::Write { number, offset, bytes } => {
                staging.write(*number, *offset as u64, bytes, true)
            }
            Operation::Flush(number) => staging.flush(*number),
            Operation::Release(number) => {
                self.open.remove(self.open.iter().position(|each| each == number).unwrap());
                staging.release(*number, true)
            }
            Operation::Truncate(name, size) => staging.edit(find(name), truncation(*size)),
            Operation::Extend(name, size) => staging.extend(find(name), *size as u64),
            Operation::Touch(name, _) => staging
                .edit(find(name), NewAttributes { is_touch: true, ..NewAttributes::default() }),
            Operation::Rename(from, to) => staging.rename(from, to, true),
            Operation::Remove(name) => staging.remove(name),
            Operation::SyncFile(name) => staging.sync_file(find(name)),
            Operation::Sync => staging.sync(),
            Operation::Commit if self.is_ending => staging.finish(&mut |_, _| Ok(())).map(drop),
            // `commit` would wait a second for the files that are open.
            Operation::Commit => {
                staging.bring_up_to_date(CommitKind::Midway, &mut |_, _| Ok(())).map(drop)
            }
        }
    }

    /// Performs an operation, and checks every cut during it. False if it failed or was killed.
    fn step(&mut self, operation: &Operation) -> bool {
        let is_commit = matches!(operation, Operation::Commit);
        let before = self.model().clone();
        self.history.push(before.clone().after_success(operation));
        self.outputs.extend(is_commit.then(|| Some(before.tensors())));
        let result = self.perform(operation);
        let (fault, has_failed_sync) = {
            let state = self.disk.state();
            (state.fault, state.has_failed_sync)
        };
        if fault == Some((Fault::Kill, 0)) {
            self.resume_after_kill(2);
            return false;
        }
        if result.is_err() {
            self.history.push(before.after_failure(operation, has_failed_sync));
        }
        self.check_cuts();
        if result.is_err() {
            self.history.remove(self.history.len() - 2);
        } else if let Operation::Create(name) = operation {
            let number = self.staging().find(name).unwrap();
            self.history.last_mut().unwrap().0.get_mut(name).unwrap().number = number;
        } else if is_commit || matches!(operation, Operation::Sync | Operation::SyncFile(_)) {
            self.history.drain(..self.history.len() - 1);
        }
        if is_commit && result.is_ok() {
            self.outputs.drain(..self.outputs.len() - 1);
            assert!(load(&self.staging().target.path) == self.outputs[0], "a wrong commit");
            self.commits += 1;
        }
        assert!(
            self.is_ending || self.model().allows(&look_at(self.staging()), false),
            "a wrong read"
        );
        if let Some((_, preview, tensors)) = self.preview.as_ref().filter(|_| !self.is_ending) {
            let read = |tensor: &Tensor| tensor.content.read_vec(0, tensor.nbytes()).unwrap();
            let now = preview.tensors().map(|(name, tensor)| (name.to_owned(), read(tensor)));
            assert!(now.collect::<Tensors>() == *tensors, "an open preview changed");
        }
        result.is_ok()
    }

    /// Closes the current preview, and opens a new one unless there are problems.
    fn open_preview(&mut self) {
        let Preview { claim, result } = self.staging().preview().unwrap();
        let hold = self.staging().hold(&claim).unwrap();
        self.preview = result.ok().map(|checkpoint| (hold, checkpoint, self.model().tensors()));
    }

    /// Checks each cut so far, and one more after them.
    fn check_cuts(&mut self) {
        let mut state = self.disk.state();
        let mut cuts = std::mem::take(&mut state.cuts);
        let last = state.cut();
        drop(state);
        cuts.push(last);
        for remains in &cuts {
            self.check_cut(remains);
        }
        self.cuts += cuts.len();
    }

    fn restore(&mut self, remains: &CrashImage) -> (TempDir, Arc<SimulatedDisk>) {
        let folder = scratch();
        remains.restore(folder.path());
        let disk = Arc::new(SimulatedDisk::new(folder.path(), self.random.fork()));
        (folder, disk)
    }

    fn check_cut(&mut self, remains: &CrashImage) {
        let (folder, disk) = self.restore(remains);
        disk.state().makes_cuts = false;
        let out = folder.path().join(self.out);
        let output = load(&out);
        assert!(self.outputs.contains(&output), "OUT is neither old nor new");
        if self.is_ending && Some(&output) == self.outputs.last() {
            return;
        }
        let staging = start(folder.path(), self.out, disk).unwrap();
        let found = look_at(&staging);
        assert!(self.history.iter().any(|model| model.allows(&found, true)), "a wrong resume");
        check_commit(&staging, &out);
    }

    /// Resumes after a kill, which loses the daemon but not the page cache. The staging must match
    /// one of the `last` latest models.
    fn resume_after_kill(&mut self, last: usize) {
        (self.staging, self.disk.state().fault) = (None, None);
        (self.open, self.preview) = (Vec::new(), None);
        let staging = start(self.folder.path(), self.out, self.disk.clone()).unwrap();
        let found = look_at(&staging);
        let mut recent = self.history.iter().rev().take(last);
        assert!(recent.any(|model| model.allows(&found, false)), "a kill lost something");
        self.check_cuts();
        self.history = vec![Model::of(&staging, false)];
        self.staging = Some(staging);
    }

    fn resume_after_power_cut(&mut self) {
        let remains = self.disk.state().cut();
        self.staging = None;
        (self.open, self.preview) = (Vec::new(), None);
        (self.folder, self.disk) = self.restore(&remains);
        let staging = start(self.folder.path(), self.out, self.disk.clone()).unwrap();
        self.check_cuts();
        self.history = vec![Model::of(&staging, true)];
        self.staging = Some(staging);
    }

    /// Creates or overwrites a file, as `cp` does.
    fn replace(&mut self, name: &str, bytes: Vec<u8>) -> bool {
        let name = name.to_owned();
        if self.staging().find(&name).is_none() && !self.step(&Operation::Create(name.clone())) {
            return false;
        }
        let number = self.staging().find(&name).unwrap();
        let write = Operation::Write { number, offset: 0, bytes };
        let open = Operation::Open(name.clone());
        let empty = Operation::Truncate(name, 0);
        [open, empty, write, Operation::Release(number)].iter().all(|each| self.step(each))
    }

    /// Closes every file and cures every problem, as a user would before a commit.
    fn tidy(&mut self) {
        while let Some(&number) = self.open.last() {
            self.step(&Operation::Release(number));
        }
        while self.open.is_empty()
            && let Some(problem) = self.staging().pending().unwrap().problems.pop()
        {
            let name = if problem.file == "." { "a".to_owned() } else { problem.file };
            let now = self.staging().find(&name).map(|number| read(self.staging(), number));
            let is_in_doubt = problem.cure.contains("touch");
            let may_accept = !self.disk.state().has_failed_sync && self.random.bool();
            match now {
                Some(_) if name.contains('.') => self.step(&Operation::Remove(name)),
                Some(bytes) if !is_in_doubt => {
                    let sidecar = format!(r#"{{"dtype": "U8", "shape": [{}]}}"#, bytes.len());
                    self.replace(&format!("{name}.json"), sidecar.into())
                }
                Some(bytes) if may_accept => self.step(&Operation::Touch(name, bytes)),
                _ => {
                    let bytes = noise(&mut self.random, LARGEST);
                    self.replace(&name, bytes)
                }
            };
        }
    }

    fn act(&mut self) {
        let random = &mut self.random;
        let [name, other] = [(); 2].map(|()| NAMES[random.usize(..NAMES.len())].to_owned());
        let offset = random.usize(..LARGEST);
        let length = random.usize(1..LARGEST / 2);
        let bytes = noise(random, length);
        let held = random.choice(&self.open).copied();
        let operation = match (random.usize(..24), held) {
            _ if self.staging().find(&name).is_none() => Operation::Create(name),
            (0..5, Some(number)) => Operation::Write { number, offset, bytes },
            (5, Some(number)) => Operation::Flush(number),
            (6..10, Some(number)) => Operation::Release(number),
            (..11, _) => Operation::Open(name),
            (11, _) => Operation::Truncate(name, 0),
            (12, _) => Operation::Truncate(name, offset),
            (13, _) => Operation::Extend(name, offset),
            (14, _) => Operation::Rename(name, other),
            (15, _) => Operation::Remove(name),
            (16, _) => Operation::SyncFile(name),
            (17, _) => Operation::Sync,
            (18, _) => Operation::Commit,
            (19, _) if offset.is_multiple_of(2) => return self.resume_after_kill(1),
            (19, _) => return self.resume_after_power_cut(),
            (20..22, _) if self.replace(&name, bytes) => Operation::Sync,
            _ => {
                self.tidy();
                self.open_preview();
                self.plan_fault(30);
                Operation::Commit
            }
        };
        self.step(&operation);
    }

    fn plan_fault(&mut self, within_calls: usize) {
        if self.has_faults && self.random.bool() {
            let fault = if self.random.bool() { Fault::Error } else { Fault::Kill };
            self.disk.state().fault.get_or_insert((fault, self.random.usize(1..within_calls)));
        }
    }

    fn finish(&mut self) {
        self.disk.state().fault = None;
        self.tidy();
        self.is_ending = true;
        assert!(self.step(&Operation::Commit));
        self.staging().remove_spool().unwrap();
        self.check_cuts();
    }
}

/// Checks that each file in doubt is reported as a problem, and that with no problems a commit
/// writes the files' contents.
fn check_commit(staging: &Staging, out: &Path) {
    let found = look_at(staging);
    let problems = staging.pending().unwrap().problems;
    for (name, _) in found.iter().filter(|(name, bytes)| bytes.is_none() && !name.starts_with('.'))
    {
        assert!(problems.iter().any(|problem| problem.file == *name), "{name} is not named");
    }
    if problems.is_empty() {
        let expected = Model::of(staging, true).tensors();
        staging.finish(&mut |_, _| Ok(())).unwrap();
        assert!(load(out) == Some(expected), "a wrong commit after a resume");
    }
}

fn run_seeds(out: &'static str, has_faults: bool) {
    // `SEEDS=1000 cargo test power_cuts` looks further.
    let seeds = std::env::var("SEEDS").map_or(6, |seeds| seeds.parse().unwrap());
    let mut cuts = 0;
    let mut commits = 0;
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut run = Run::new(seed, out, has_faults);
        for _ in 0..60 {
            run.plan_fault(10);
            run.act();
        }
        run.finish();
        (cuts, commits) = (cuts + run.cuts, commits + run.commits);
    }
    println!("{cuts} cuts, {commits} commits");
    assert!(cuts > 1000 && commits > 10);
}

#[test]
fn a_new_file() {
    run_seeds("o.safetensors", false);
}

#[test]
fn a_new_file_with_errors_and_kills() {
    run_seeds("o.safetensors", true);
}

#[test]
fn in_place() {
    run_seeds(SOURCE, false);
}

#[test]
fn in_place_with_errors_and_kills() {
    run_seeds(SOURCE, true);
}

#[test]
fn a_folder_of_shards() {
    run_seeds("o", false);
}

#[test]
fn a_folder_of_shards_with_errors_and_kills() {
    run_seeds("o", true);
}
