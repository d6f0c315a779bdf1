//! Committing a staging. At every step a crash leaves OUT wholly old or wholly new, and a journal
//! that fits it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::Staging;
use super::changes::Pending;
use super::directory::Directory;
use super::interpret::{self, InputFile, Interpretation};
use crate::check;
use crate::checkpoint::{Checkpoint, StoredIn};
use crate::error::{Error, Result};
use crate::format::names;
use crate::output::changes::Changes;
use crate::output::files::Output;
use crate::output::format::safetensors::revision::Revision;
use crate::output::in_place::{self, FolderEdit};
use crate::output::outcome::{Effect, Outcome};
use crate::output::spool::head::Head;
use crate::output::spool::record::Record;
use crate::output::spool::recovery::undo;
use crate::output::spool::{registry, unsaved};
use crate::output::transaction::{Destination, Transaction};
use crate::storage;
use crate::tensor::content::Progress;

/// The staged files at one moment, and their interpretation as a checkpoint.
pub(super) struct Snapshot {
    pub source: Arc<Checkpoint>,
    items: Vec<InputFile>,
    pub plan: Interpretation,
    changes: Changes,
    head: Head,
    is_dirty: bool,
    /// Whether the last commit to a folder in place has steps left, which the next one takes first.
    is_unfinished: bool,
    pub generation: u64,
    /// The data files that it reads.
    pub data: HashSet<u64>,
}

/// Whether the staging continues after a commit, or ends with it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CommitKind {
    Midway,
    Last,
    /// The last commit, whose journal is kept as the record of a change in place.
    LastWithRecord,
}

impl Snapshot {
    fn checkpoint(&self) -> Checkpoint {
        self.plan.checkpoint(&self.source)
    }
}

impl Staging {
    pub(super) fn snapshot(&self) -> Result<Snapshot> {
        let journal = self.journal.lock();
        let directory = self.directory.lock();
        let source = directory.source.clone();
        let items = directory.items(&self.spool)?;
        let head = journal.head.clone();
        let is_dirty = directory.is_dirty;
        let is_unfinished = head.replacement.is_some() && journal.path == self.spool.next_journal();
        let generation = directory.generation;
        let companions = directory.companion_edits(&self.spool)?;
        let data = directory.files().filter_map(|(_, entry)| entry.file.data).collect();
        drop((directory, journal));
        let mut plan = Interpretation::of(&items);
        plan.point_to_companions(&items, self.target.is_folder());
        plan.add_companions(&source, companions);
        let had_tensors =
            !source.tensors.is_empty() || (head.committed.is_some() && items.is_empty());
        if had_tensors && plan.tensors.is_empty() && plan.problems.is_empty() {
            let error = Error::invalid("every tensor was removed, and none added")
                .with_hint("add a tensor, or drop the changes with `safetfs unmount --discard`");
            plan.note(".", error);
        }
        let changes = Changes::between(&source, &plan);
        Ok(Snapshot {
            source,
            items,
            plan,
            changes,
            head,
            is_dirty,
            is_unfinished,
            generation,
            data,
        })
    }

    /// Adds the reasons why OUT would not be the right model, unless the files have problems.
    pub(super) fn check_model(&self, snapshot: &mut Snapshot) {
        if snapshot.plan.problems.is_empty() {
            // A config may have been changed in the source's folder since it was mounted.
            check::pin_configs(&snapshot.source);
            for error in self.target.problems(&snapshot.checkpoint()) {
                snapshot.plan.note(&storage::name_of(&self.target.path), error);
            }
        }
    }

    /// Whether OUT holds all that is staged. Later edits to OUT's companions are ignored.
    fn is_current(&self, snapshot: &Snapshot) -> Result<bool> {
        let is_untouched = snapshot.changes == Changes::default();
        Ok(match &snapshot.head.committed {
            Some(fingerprints) => {
                let is_same = !snapshot.is_dirty || (is_untouched && self.is_in_place);
                is_same
                    && snapshot.head.recipe == self.recipe(&snapshot.source)
                    && if self.is_folder_in_place() {
                        in_place::first_replaced(&snapshot.source)?.is_none()
                    } else {
                        fingerprints.has_same_weights(&self.target.path)?
                    }
            }
            None => {
                is_untouched
                    && (self.is_in_place
                        || matches!(snapshot.source.origin.stored_in, StoredIn::Nowhere))
            }
        })
    }

    /// A digest of what a folder output depends on besides the staged files.
    fn recipe(&self, source: &Checkpoint) -> Option<String> {
        (self.target.is_folder() && !self.is_in_place).then(|| {
            let files = source.companions.entries.iter().filter(|each| each.content.is_some());
            let files = files.map(|each| {
                let status = each.location.as_ref().and_then(|at| at.status().ok());
                (each.relative.as_os_str(), status.map(|status| status.version))
            });
            let inputs = serde_json::json!([
                self.target.packaging.max_shard_size,
                files.collect::<Vec<_>>()
            ]);
            names::digest(inputs.to_string().as_bytes())
        })
    }

    pub fn pending(&self) -> Result<Pending> {
        self.await_releases();
        loop {
            let snapshot = self.snapshot()?;
            let head = snapshot.head.clone();
            let pending = self.pending_at(snapshot);
            // A commit that ended meanwhile would look like someone else's change to OUT.
            if head == self.journal.lock().head {
                return pending;
            }
        }
    }

    fn pending_at(&self, mut snapshot: Snapshot) -> Result<Pending> {
        let committed = self.is_current(&snapshot)? && snapshot.plan.problems.is_empty();
        if !committed
            && !self.is_folder_in_place()
            && let Err(error) =
                self.target.check(snapshot.head.our_output(self.is_in_place).as_ref())
        {
            snapshot.plan.note(&storage::name_of(&self.target.path), error);
        }
        if !committed {
            self.check_model(&mut snapshot);
        }
        if !committed
            && !snapshot.is_unfinished
            && snapshot.plan.problems.is_empty()
            && let Err(error) = self.check_layout(&Revision::of(&snapshot.checkpoint()))
        {
            snapshot.plan.note(&storage::name_of(&self.target.path), error);
        }
        for file in snapshot.source.origin.files().iter().filter(|_| !committed) {
            if let Err(error) = file.check_unchanged() {
                let cure =
                    "copy out the staged files that you need, or restore the source and its time";
                snapshot.plan.note(&file.location().name(), error.with_hint(cure));
            }
        }
        let Snapshot { plan, changes, .. } = snapshot;
        let changes = if committed { Changes::default() } else { changes };
        Ok(Pending { changes, committed, ignored: plan.ignored, problems: plan.problems })
    }

    /// Registers this staging under its source files, so that other runs do not replace them.
    pub fn register(&self) -> Result<()> {
        let source = self.directory.lock().source.clone();
        let files = source.files_used().filter_map(|file| file.location().local_path());
        if files.flat_map(storage::hops).all(|path| path.starts_with(&self.target.path)) {
            return Ok(());
        }
        registry::add(&self.spool.path, &self.target.path, &source)
    }

    fn check_no_dependents(&self, source: &Checkpoint) -> Result<()> {
        unsaved::check_no_dependents(&self.target.path, source, Some(&self.spool.path))
    }

    fn check_layout(&self, revision: &Revision<'_>) -> Result<()> {
        self.check_no_dependents(revision.source)?;
        if self.is_folder_in_place() {
            FolderEdit::of(revision, &self.target).map(drop)
        } else {
            Output::of(revision.checkpoint, &self.target.packaging).map(drop)
        }
    }

    /// Whether the spool holds anything that the source does not.
    pub fn has_changes(&self) -> bool {
        let journal = self.journal.lock();
        let directory = self.directory.lock();
        directory.is_dirty
            || journal.head.committed.is_some()
            || directory.files().any(|(_, entry)| entry.file.history.doubt.is_some())
    }

    /// Whether it has committed in place.
    pub fn has_changed_source(&self) -> bool {
        self.is_in_place && self.journal.lock().head.committed.is_some()
    }

    /// Ends the staging without a commit, and keeps its changes. A commit in progress can then
    /// never take effect, so this waits neither for it nor for the source.
    pub fn keep(&self) -> Result<Outcome> {
        self.await_releases();
        self.recorder().end_staging();
        let effect = if self.has_changes() { Effect::Kept } else { Effect::Nothing };
        if effect == Effect::Kept {
            self.sync()?;
        }
        Ok(Outcome { effect, ..Outcome::nothing_written(&self.target.path) })
    }

    /// Ends the staging, and drops all that its spool holds.
    pub fn remove_spool(&self) -> Result<()> {
        let mut recorder = self.recorder();
        recorder.end_staging();
        if self.is_folder_in_place() {
            // A commit that has begun needs the spool to its end.
            recorder.promote_journal()?;
            undo(&self.spool, &self.target)?;
        }
        // NFS keeps a removed file in its folder for as long as it is open.
        recorder.journal.close();
        drop(recorder);
        let mut directory = self.directory.lock();
        let open = directory.entries.values_mut().filter_map(|entry| entry.open.as_mut());
        let handles: Vec<_> = open.filter_map(|open| open.data.take()).collect();
        drop((directory, handles));
        self.spool.remove()?;
        registry::remove(&self.spool.path);
        Ok(())
    }

    /// Makes the last commit, after which the spool can only be removed.
    pub fn finish(&self, progress: Progress<'_>) -> Result<Outcome> {
        self.bring_up_to_date(CommitKind::Last, progress)
    }

    /// Like [`Self::finish`], but in place it leaves a conversion record until the spool is
    /// removed.
    pub fn finish_with_record(&self, progress: Progress<'_>) -> Result<Outcome> {
        self.bring_up_to_date(CommitKind::LastWithRecord, progress)
    }

    /// Commits, and leaves the staging open for more changes.
    pub fn commit(&self, progress: Progress<'_>) -> Result<Outcome> {
        self.await_releases();
        self.bring_up_to_date(CommitKind::Midway, progress)
    }

    pub(super) fn bring_up_to_date(
        &self,
        kind: CommitKind,
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        let _commit_lock = self.commit_lock.write();
        self.settle()?;
        // Only a sync tells whether the kernel has failed to store some edits, and dropped them.
        let synced = self.sync();
        let mut snapshot = self.snapshot()?;
        interpret::refuse(&snapshot.plan.problems)?;
        synced?;
        if self.is_current(&snapshot)? {
            return Ok(Outcome::nothing_written(&self.target.path));
        }
        self.check_model(&mut snapshot);
        interpret::refuse(&snapshot.plan.problems)?;
        let written = self.replace_output(&snapshot, kind, progress);
        // After a failure this gives back the space that the attempt took.
        let settled = self.settle();
        written.and_then(|outcome| settled.map(|()| outcome))
    }

    fn replace_output(
        &self,
        snapshot: &Snapshot,
        kind: CommitKind,
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        self.check_no_dependents(&snapshot.source)?;
        let checkpoint = snapshot.checkpoint();
        let recipe = self.recipe(&snapshot.source);
        let destination = Destination {
            target: &self.target,
            spool: &self.spool,
            is_in_place: self.is_in_place,
            ours: snapshot.head.our_output(self.is_in_place),
        };
        let mut transaction =
            Transaction::prepare(&Revision::of(&checkpoint), destination, progress)?;
        // The error of quantizing is known only once the weights are written.
        let outcome = snapshot.plan.outcome(&snapshot.source, &self.target);
        let is_conversion = self.is_in_place && kind == CommitKind::LastWithRecord;
        let head =
            transaction.next_head(Head { recipe, is_conversion, ..snapshot.head.clone() })?;
        let source = transaction.result.take().map_or_else(|| snapshot.source.clone(), Arc::new);
        let goes_on_in_place = self.is_in_place && kind == CommitKind::Midway;
        let rebased =
            goes_on_in_place.then(|| self.rebase(&snapshot.items, &snapshot.plan, &source));
        let rebased = rebased.transpose()?;

        // Held to the end, so that no record goes to a journal that is about to be dropped.
        let mut recorder = self.begin_change()?;
        let directory = self.directory.lock();
        let mut records = match &rebased {
            Some(files) => directory
                .as_records(&source, files.iter().map(|(name, file)| (&**name, file)).collect()),
            // The new source is all that is left of a staging that ends in place.
            None if self.is_in_place => Vec::new(),
            None => {
                let files = directory.files().map(|(name, entry)| (&**name, &entry.file));
                directory.as_records(&source, files.collect::<BTreeMap<_, _>>())
            }
        };
        drop(directory);
        records.push(Record::Committed);
        let journal = transaction.record(head, &records)?;
        // If the commit has begun, `settle` retries the rest and reports any failure.
        if let Err(error) = transaction.commit()
            && !transaction.has_begun()
        {
            return Err(error);
        }

        *recorder.journal = journal;
        let mut directory = self.directory.lock();
        match rebased {
            Some(files) => directory.rebase(source, files),
            // Nothing that refers to the old source may reach the new journal.
            None if self.is_in_place => *directory = Directory::new(&source, snapshot.head.created),
            None => {}
        }
        directory.is_dirty = false;
        Ok(outcome)
    }

    /// Completes a commit that has replaced OUT, or undoes one that has not, then sweeps up. It can
    /// be repeated until it succeeds.
    pub(super) fn settle(&self) -> Result<()> {
        self.begin_change()?.promote_journal()?;
        let disk = self.disk();
        if self.is_folder_in_place() {
            undo(&self.spool, &self.target)?;
        }
        // Remove the next journal first: recovery judges it by whether the output is still here.
        disk.remove_if_there(&self.spool.next_journal())?;
        disk.sync_folder(&self.spool.path)?;
        disk.remove_if_there(&self.spool.output())?;
        disk.remove_if_there(&self.spool.links())?;

        let on_disk = self.spool.list_data()?;
        let recorder = self.begin_change()?;
        let mut directory = self.directory.lock();
        let used: HashSet<_> =
            directory.entries.values().filter_map(|each| each.file.data).collect();
        directory.orphans = on_disk.into_iter().filter(|data| !used.contains(data)).collect();
        drop(directory);
        self.remove_orphans(recorder);
        Ok(())
    }
}
