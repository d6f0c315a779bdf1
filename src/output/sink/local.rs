//! An output on a local file system. It is built under another name, and then renamed.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::{OutputEntry, Sink};
use crate::error::{Context, Error, Result};
use crate::output::disk::fingerprints::Fingerprints;
use crate::output::disk::modes::{ModeLimit, pass_on_permissions};
use crate::output::disk::{copy, room};
use crate::output::target::{Occupant, Target};
use crate::storage::folder_of;
use crate::tensor::content::{ContentRef, Progress};
use crate::text::shown;

pub(crate) struct LocalSink {
    pub target: Target,
    /// Where the output is built, on the same file system.
    new: PathBuf,
    /// The stamp of an existing OUT that is ours to replace.
    ours: Option<Fingerprints>,
    /// The new folders that are not synced yet, each after its parent.
    folders: Vec<PathBuf>,
    is_renamed: bool,
}

impl LocalSink {
    pub fn new(target: Target, new: PathBuf, ours: Option<Fingerprints>) -> Self {
        Self { target, new, ours, folders: Vec::new(), is_renamed: false }
    }

    /// A sink that builds the output under a hidden name beside OUT. It makes no working folder,
    /// since OUT may be in a mount's `staging/`, which cannot hold folders.
    pub fn beside(target: Target) -> Self {
        let tag = crate::storage::per_process::random();
        let new = folder_of(&target.path).join(format!(".safetfs-{tag:016x}"));
        Self::new(target, new, None)
    }

    pub fn new_path(&self) -> &Path {
        &self.new
    }

    #[cfg(feature = "python")]
    pub fn is_renamed(&self) -> bool {
        self.is_renamed
    }

    fn write(&mut self, entry: &OutputEntry, progress: Progress<'_>) -> Result<()> {
        let Target { path: out, disk, .. } = &self.target;
        let path: PathBuf = self.new.iter().chain(&entry.relative).collect();
        let replaced: PathBuf = out.iter().chain(&entry.relative).collect();
        let limit = entry.limit.and(ModeLimit::of_path(&replaced));
        let Some(content) = &entry.content else {
            disk.create_folder(&path, limit.folder_mode()).context("create", &path)?;
            self.folders.push(path);
            return Ok(());
        };
        let mode = limit.and(ModeLimit::of_content(content)).file_mode();
        let file = disk.open(&path, File::options().write(true).create_new(true).mode(mode));
        let file = file.context("write", out)?;
        copy::copy(&**disk, content, &file, out, progress)?;
        if path == self.new {
            pass_on_permissions(out, &path)?;
        }
        disk.sync_all(&file).context("write", out)
    }

    /// Syncs the new folders. Their files were synced as they were written.
    pub fn sync_folders(&mut self) -> Result<()> {
        if !self.folders.is_empty() {
            pass_on_permissions(&self.target.path, &self.new)?;
        }
        self.folders.drain(..).rev().try_for_each(|folder| self.target.disk.sync_folder(&folder))
    }

    /// Renames the output to OUT. If OUT is a folder from an earlier commit, the two are exchanged.
    pub fn rename(&mut self) -> Result<()> {
        let Target { path, disk, .. } = &self.target;
        let occupant = self.target.check(self.ours.as_ref())?;
        let flags = match occupant {
            Occupant::Nothing => RenameFlags::NOREPLACE,
            Occupant::Replaceable => RenameFlags::empty(),
            Occupant::OurFolder => RenameFlags::EXCHANGE,
        };
        let renamed = disk.rename_with(&self.new, path, flags);
        let cause = renamed.as_ref().err().and_then(Errno::from_io_error);
        let lacks_flags = matches!(cause, Some(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP));
        if lacks_flags && occupant == Occupant::OurFolder {
            let message = format!("the file system of {} cannot swap two folders", shown(path));
            return Err(
                Error::invalid(message).with_hint("move the earlier commit away, and commit again")
            );
        }
        if lacks_flags { disk.rename(&self.new, path) } else { renamed }
            .context("replace", path)?;
        self.is_renamed = true;
        Ok(())
    }
}

impl Sink for LocalSink {
    fn check(&self, contents: &[&ContentRef]) -> Result<()> {
        self.target.check(self.ours.as_ref())?;
        self.target.check_writable()?;
        room::check(contents, &self.target.path)
    }

    fn put(&mut self, entries: &[OutputEntry], progress: Progress<'_>) -> Result<()> {
        let length = |entry: &OutputEntry| entry.content.as_ref().map_or(0, |it| it.len());
        let total = entries.iter().map(length).sum();
        let mut before = 0;
        for entry in entries {
            self.write(entry, &mut |done, _| progress(before + done, total))?;
            before += length(entry);
        }
        Ok(())
    }

    // It can be tried again after a failure.
    fn commit(&mut self) -> Result<()> {
        if !self.is_renamed {
            self.sync_folders()?;
            self.rename()?;
        }
        self.target.disk.sync_folder(folder_of(&self.target.path))
    }

    fn abort(&mut self) -> Result<()> {
        let _ = self.target.disk.remove(&self.new);
        Ok(())
    }
}
