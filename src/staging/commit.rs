//! Committing a staging. At every step a crash leaves OUT wholly old or wholly new, and a journal
//! that fits it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::sync::Arc;

use super::changes::{Changes, Outcome, Pending};
use super::directory::Directory;
use super::disk::{remove, sync_folder};
use super::file::{Base, Staged};
use super::fingerprint::{Fingerprint, Stamp};
use super::interpret::{self, Item, Plan};
use super::journal::{Head, Journal, Record};
use super::output::Output;
use super::{Staging, copy};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::content::Progress;
use crate::checkpoint::storage::{self, Identity, StoredFile, folder_of};
use crate::error::{Context, Error, Result};
use crate::format::{metadata, names};

/// The directory at one moment, and what it means.
struct Moment {
    source: Arc<Checkpoint>,
    items: Vec<Item>,
    plan: Plan,
    changes: Changes,
    head: Head,
    is_dirty: bool,
}

/// The staged files as changes to a new source.
struct Rebased {
    source: Arc<Checkpoint>,
    /// `None` when the staging ends, so that the new source is all that is left of it.
    files: Option<HashMap<Arc<str>, Staged>>,
}

impl Staging {
    fn moment(&self) -> Result<Moment> {
        let state = self.state.lock();
        let (source, items) = (state.directory.source.clone(), state.directory.items(&self.spool)?);
        let (head, is_dirty) = (state.journal.head.clone(), state.directory.is_dirty);
        drop(state);
        let mut plan = Plan::of(&items);
        let had_tensors =
            !source.tensors.is_empty() || (head.committed.is_some() && items.is_empty());
        if had_tensors && plan.tensors.is_empty() && plan.problems.is_empty() {
            let error = Error::invalid("every tensor was removed, and none added")
                .with_hint("add a tensor, or drop the changes with `safetfs unmount --discard`");
            plan.note(".", &error);
        }
        let changes = Changes::between(&source, &plan);
        Ok(Moment { source, items, plan, changes, head, is_dirty })
    }

    /// Whether OUT is what a commit would make it.
    fn is_current(&self, moment: &Moment) -> Result<bool> {
        let is_untouched = moment.changes == Changes::default();
        Ok(match &moment.head.committed {
            Some(stamp) => {
                let is_same = !moment.is_dirty || (is_untouched && self.is_in_place);
                is_same
                    && moment.head.recipe == self.recipe()
                    && stamp.matches(&self.target.path)?
            }
            None => is_untouched && (self.is_in_place || moment.source.origin.files.is_empty()),
        })
    }

    /// A digest of what a folder output depends on besides the staged files.
    fn recipe(&self) -> Option<String> {
        self.target.is_folder().then(|| {
            let files = self.companions.entries.iter().filter(|each| each.status.is_file());
            let files = files.map(|each| {
                (&each.relative, each.path.metadata().ok().as_ref().map(Identity::from))
            });
            let inputs =
                format!("{:?} {:?}", self.target.max_shard_size, files.collect::<Vec<_>>());
            names::digest(inputs.as_bytes())
        })
    }

    pub fn pending(&self) -> Result<Pending> {
        self.await_releases();
        let mut moment = self.moment()?;
        let committed = self.is_current(&moment)? && moment.plan.problems.is_empty();
        if !committed
            && let Err(error) = self.target.check(moment.head.our_output(self.is_in_place).as_ref())
        {
            moment.plan.note(&storage::name_of(&self.target.path), &error);
        }
        if !committed
            && moment.plan.problems.is_empty()
            && let Err(error) =
                Output::of(&moment.plan, &moment.source, &self.companions, &self.target)
        {
            moment.plan.note(&storage::name_of(&self.target.path), &error);
        }
        for file in moment.source.origin.files.iter().filter(|_| !committed) {
            if let Err(error) = file.check_unchanged() {
                let cure =
                    "copy out the staged files that you need, or restore the source and its time";
                moment.plan.note(&storage::name_of(&file.path), &error.with_hint(cure));
            }
        }
        let Moment { plan, changes, .. } = moment;
        let changes = if committed { Changes::default() } else { changes };
        Ok(Pending { changes, committed, ignored: plan.ignored, problems: plan.problems })
    }

    /// Whether the spool holds anything that the source does not.
    pub fn has_changes(&self) -> bool {
        let state = self.state.lock();
        state.directory.is_dirty
            || state.journal.head.committed.is_some()
            || !state.directory.writing.is_empty()
            || state.directory.files().any(|(_, entry)| entry.file.history.doubt.is_some())
    }

    /// Ends the staging with no commit. After a signal the kernel can still send changes; from here
    /// on none is answered, so none is acknowledged and then lost.
    pub fn keep(&self) -> Result<Outcome> {
        self.await_releases();
        std::mem::forget(self.gate.write());
        let kept = self.has_changes();
        if kept {
            self.sync()?;
        }
        Ok(Outcome { kept, ..Outcome::nothing_written(&self.target.path) })
    }

    /// The last commit, after which the spool is only fit to be removed.
    pub fn finish(&self, progress: Progress<'_>) -> Result<Outcome> {
        self.bring_up_to_date(true, progress)
    }

    /// A commit after which the staging goes on as it was.
    pub fn commit(&self, progress: Progress<'_>) -> Result<Outcome> {
        self.await_releases();
        self.bring_up_to_date(false, progress)
    }

    fn bring_up_to_date(&self, is_last: bool, progress: Progress<'_>) -> Result<Outcome> {
        let _gate = self.gate.write();
        self.settle()?;
        let moment = self.moment()?;
        interpret::refuse(&moment.plan.problems)?;
        if self.is_current(&moment)? {
            return Ok(Outcome::nothing_written(&self.target.path));
        }
        let written = self.replace_output(&moment, is_last, progress);
        // After a failure this gives back the space that the attempt took.
        let settled = self.settle();
        written.and_then(|outcome| settled.map(|()| outcome))
    }

    fn replace_output(
        &self,
        moment: &Moment,
        is_last: bool,
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        let (ours, new) = (moment.head.our_output(self.is_in_place), self.spool.output());
        self.target.check(ours.as_ref())?;
        let recipe = self.recipe();
        let (output, outcome) =
            Output::of(&moment.plan, &moment.source, &self.companions, &self.target)?;
        output.write(&new, &self.target, progress)?;

        let mut head = Head { committed: Some(Stamp::of(&new)?), recipe, ..moment.head.clone() };
        let mut rebased = None;
        if self.is_in_place {
            let file =
                StoredFile::adopt(File::open(&new).context("open", &new)?, &self.target.path)?;
            head.sources = vec![Fingerprint::of(&file)?];
            let source = Arc::new(Checkpoint::from_file(file, &self.target.path)?);
            rebased = Some(if is_last {
                Rebased { source, files: None }
            } else {
                self.rebase(moment, source)?
            });
        }
        let state = self.state.lock();
        let mut records = match &rebased {
            Some(Rebased { source, files: Some(files) }) => state
                .directory
                .snapshot(source, files.iter().map(|(name, file)| (&**name, file)).collect()),
            Some(_) => Vec::new(),
            None => {
                let files = state.directory.files().map(|(name, entry)| (&**name, &entry.file));
                state.directory.snapshot(&moment.source, files.collect::<BTreeMap<_, _>>())
            }
        };
        drop(state);
        records.push(Record::Committed);
        let journal = Journal::create(&self.spool.next_journal(), head, &records)?;
        sync_folder(&self.spool.path)?;

        self.target.replace(&new, self.target.check(ours.as_ref())?)?;

        let mut state = self.state.lock();
        (state.journal, state.directory.is_dirty) = (journal, false);
        match rebased {
            Some(Rebased { source, files: Some(files) }) => state.directory.rebase(source, files),
            // Nothing that refers to the old source may reach the new journal.
            Some(Rebased { source, .. }) => {
                state.directory = Directory::new(&source, moment.head.created);
            }
            None => {}
        }
        Ok(outcome)
    }

    /// Describes every file without the old source, which is about to be replaced. What the new
    /// source has is referred to; the rest is copied into the spool.
    fn rebase(&self, moment: &Moment, source: Arc<Checkpoint>) -> Result<Rebased> {
        let raw = moment.plan.tensors.iter().filter(|(_, planned)| !planned.is_import);
        let tensors: HashMap<_, _> = raw.map(|(name, planned)| (&planned.file, name)).collect();
        let mut files = HashMap::new();
        for Item { name, content, .. } in &moment.items {
            let mut file = {
                let directory = &mut self.state.lock().directory;
                directory.entry(directory.find(name)?)?.file.clone()
            };
            let generated = match name.strip_suffix(".json").and_then(names::unescape) {
                _ if **name == *metadata::FILE_NAME => Some(Base::Metadata),
                stem => stem.map(|stem| Base::Sidecar(stem.into())),
            };
            let reads_the_same = |base: &Base| {
                base.content(&source).is_ok_and(|new| {
                    new.len() == content.len()
                        && new.read_vec(0, new.len()).ok() == content.read_vec(0, new.len()).ok()
                })
            };
            let base = match tensors.get(name) {
                Some(&tensor) => {
                    file.history.was =
                        Some((tensor.as_str().into(), source.tensor(tensor)?.spec.clone()));
                    Some(Base::Tensor(tensor.as_str().into()))
                }
                None => generated.filter(reads_the_same),
            };
            // It is a name in the old source, which may now be another tensor's.
            file.history.partner = None;
            if base.is_some() {
                (file.base_length, file.data, file.edits, file.unsynced) =
                    (file.size, None, Arc::default(), false);
            } else if file.base_length > 0 {
                let data = self.state.lock().directory.tick();
                let path = self.spool.data(data);
                let copied = File::create(&path).context("create", &path)?;
                copy::copy(content, &copied, &path, &mut |_, _| Ok(()))?;
                copied.sync_data().context("write", &path)?;
                file.edits = Arc::new(std::iter::once(0..file.size).collect());
                (file.base_length, file.data, file.unsynced) = (0, Some(data), false);
            }
            files.insert(name.clone(), Staged { base, ..file });
        }
        sync_folder(&self.spool.data_folder())?;
        Ok(Rebased { source, files: Some(files) })
    }

    /// Completes a commit that has replaced OUT, or undoes one that has not, then sweeps up. It can
    /// be repeated until it succeeds.
    pub(super) fn settle(&self) -> Result<()> {
        let (current, next) = (self.spool.journal(), self.spool.next_journal());
        if self.state.lock().journal.path == next {
            sync_folder(folder_of(&self.target.path))?;
            std::fs::rename(&next, &current).context("rename", &next)?;
            self.state.lock().journal.path = current;
        }
        // The next journal is judged by whether the output is still here, so it goes first.
        remove(&next)?;
        sync_folder(&self.spool.path)?;
        remove(&self.spool.output())?;
        remove(&self.spool.path.join("files"))?;

        let on_disk = storage::list(&self.spool.data_folder())?;
        let mut state = self.state.lock();
        let used = state.directory.entries.values().filter_map(|entry| entry.file.data);
        let used: HashSet<_> = used.map(|data| self.spool.data(data)).collect();
        let unused: Vec<_> = on_disk.into_iter().filter(|path| !used.contains(path)).collect();
        if !unused.is_empty() {
            state.journal.sync()()?;
        }
        drop(state);
        unused.iter().try_for_each(|path| remove(path))
    }
}
