//! A local OUT, and whether it may be replaced.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::Access;
use rustix::io::Errno;

use super::disk::fingerprints::Fingerprints;
use super::disk::{Disk, RealDisk};
use super::format::{self, Format};
use super::packaging::Packaging;
use super::refusals;
use crate::check::Allow;
use crate::checkpoint::Checkpoint;
use crate::error::{Context, Error, Result};
use crate::storage::{self, BlobRef, Location, folder_of};
use crate::text::shown;

#[derive(Clone)]
pub(crate) struct Target {
    /// OUT's absolute path. If it is a symlink, the link itself is replaced.
    pub path: PathBuf,
    pub packaging: Packaging,
    /// Whether a file that was there before may be replaced.
    force: bool,
    pub allow: Allow,
    /// Holds OUT, and the spool beside it.
    pub(crate) disk: Arc<dyn Disk>,
}

/// What is at OUT.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occupant {
    Nothing,
    /// A file, or an empty folder: a rename replaces those.
    Replaceable,
    /// A folder that this staging wrote.
    OurFolder,
}

impl Target {
    /// The target at `out`: one file if its name has a format's extension, and otherwise a folder.
    pub fn new(out: &Path, max_shard_size: Option<u64>, force: bool) -> Result<Self> {
        let of_file = format::of_file(&storage::name_of(out));
        Self::in_format(
            out,
            of_file.filter(|it| !(it.holds_a_model() && out.is_dir())),
            max_shard_size,
            force,
        )
    }

    /// As [`Target::new`], for tensors that come with no model.
    pub fn of_tensors(out: &Path, max_shard_size: Option<u64>, force: bool) -> Result<Self> {
        let of_file = format::of_file(&storage::name_of(out));
        Self::in_format(out, of_file.filter(|it| !it.holds_a_model()), max_shard_size, force)
    }

    fn in_format(
        out: &Path,
        of_file: Option<&'static dyn Format>,
        max_shard_size: Option<u64>,
        force: bool,
    ) -> Result<Self> {
        if storage::scheme_of(out).is_some() {
            let name = shown(&storage::without_secrets(out));
            return Err(Error::usage(format!("the output {name} is not a local path"))
                .with_hint("write to a local disk, and upload the result with `safetfs convert`"));
        }
        Ok(Self {
            path: storage::absolute(out)?,
            packaging: Packaging::new(out, of_file, max_shard_size)?,
            force,
            allow: Allow::default(),
            disk: Arc::new(RealDisk),
        })
    }

    pub fn allowing(self, allow: Allow) -> Self {
        Self { allow, ..self }
    }

    /// One file under any name, which replaces what is there.
    #[cfg(feature = "python")]
    pub(crate) fn file(out: &Path) -> Result<Self> {
        Self::in_format(out, Some(format::DEFAULT), None, true)
    }

    pub fn is_folder(&self) -> bool {
        self.packaging.is_folder
    }

    /// Fails if it would make a folder that is named like a file of another format.
    pub(crate) fn check_name(&self) -> Result<()> {
        if self.path.is_dir() {
            Ok(())
        } else {
            self.packaging.check_name(&storage::name_of(&self.path))
        }
    }

    /// All the reasons why OUT would not be the model that `edited` stands for.
    pub(crate) fn problems(&self, edited: &Checkpoint) -> Vec<Error> {
        let is_in_place = self.is_in_place(edited.opened()).unwrap_or(false);
        let mut found =
            self.packaging.problems(edited, is_in_place.then_some(&self.path), self.allow);
        if !is_in_place && !self.allow.mismatch {
            found.extend(self.broken_set(edited));
        }
        found
    }

    /// The error if OUT is a shard of a model, which `other` would break.
    pub(crate) fn broken_set(&self, other: &Checkpoint) -> Option<Error> {
        let is_replaced = !self.is_folder() && self.path.exists();
        is_replaced.then(|| self.packaging.format.broken_set(&self.path, other))?
    }

    /// Whether OUT is the model's folder that `source` came from, and can be changed in place.
    pub(crate) fn is_folder_of(&self, source: &Checkpoint) -> bool {
        !source.origin.layout.is_foreign
            && self.packaging.is_folder
            && source.origin.folder.as_ref().and_then(Location::local_path) == Some(&self.path)
    }

    /// Whether replacing OUT replaces `source`. Fails if OUT is only part of it, such as one shard.
    pub(crate) fn is_in_place(&self, source: &Checkpoint) -> Result<bool> {
        if self.is_folder_of(source) {
            return Ok(true);
        }
        let leads_here = |path: &Path| storage::hops(path).any(|hop| hop == self.path);
        let mut files = source.origin.files().iter().filter_map(|it| it.location().local_path());
        let is_a_file = !self.packaging.is_folder && files.any(leads_here);
        let is_the_folder =
            source.origin.folder.as_ref().and_then(Location::local_path) == Some(&self.path);
        let is_own_format = self.packaging.format.holds_a_model() && source.is_gguf();
        if source.origin.layout.is_foreign && !is_own_format && (is_a_file || is_the_folder) {
            let out = shown(&self.path);
            return Err(Error::invalid(format!(
                "{out} is the source, in a form that safetfs does not write"
            ))
            .with_hint("give a new file or folder as the output"));
        }
        if !is_a_file {
            self.check_keeps_meaning(source)?;
            return Ok(false);
        }
        if source.origin.is_sharded() {
            return Err(refusals::is_source_shard(&self.path).and_hint("or mount that shard alone"));
        }
        Ok(true)
    }

    /// Fails if OUT is or holds an edit's operand, such as an adapter. An edit that had replaced
    /// its own operand could be neither undone nor repeated.
    pub(crate) fn check_spares_operands(&self, edited: &Checkpoint) -> Result<()> {
        let real = |file: &BlobRef| file.location().local_path()?.canonicalize().ok();
        let own: HashSet<_> = edited.origin.files().iter().map(real).collect();
        let others = edited.history.operand_files.iter().filter(|file| !own.contains(&real(file)));
        let paths = others.filter_map(|file| storage::absolute(file.location().local_path()?).ok());
        // A loader would also find an adapter in a component's folder, and apply it again.
        let components =
            edited.origin.layout.components.iter().map(|each| self.path.join(&each.name));
        let folders: Vec<_> = components.chain([self.path.clone()]).collect();
        let is_touched =
            |hop: PathBuf| hop == self.path || folders.iter().any(|it| hop.parent() == Some(it));
        match paths.into_iter().find(|path| storage::hops(path).any(is_touched)) {
            Some(path) => Err(refusals::holds_operand(&self.path, &path)),
            None => Ok(()),
        }
    }

    /// Fails if OUT would make the source's folder ambiguous. With no index and no
    /// `model.safetensors`, a second file there changes what the folder opens as, and the same
    /// command could not resume.
    fn check_keeps_meaning(&self, source: &Checkpoint) -> Result<()> {
        let origin = &source.origin;
        let is_settled = origin.index().is_some()
            || (!source.origin.layout.has_prefixes()
                && origin.files().iter().any(|file| file.location().name() == "model.safetensors"));
        if self.packaging.is_folder
            || is_settled
            || source.origin.folder.as_ref().and_then(Location::local_path) != self.path.parent()
        {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{} would be a second checkpoint in the source's folder",
            shown(&self.path)
        ))
        .with_hint("put it elsewhere, or give the source as files instead of their folder"))
    }

    /// Fails unless OUT may be replaced. `ours` is the stamp of an existing OUT that is ours to
    /// replace.
    pub(crate) fn check(&self, ours: Option<&Fingerprints>) -> Result<Occupant> {
        let path = &self.path;
        let status = match path.symlink_metadata() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Occupant::Nothing),
            result => result.context("inspect", path)?,
        };
        let is_ours = || ours.map_or(Ok(false), |fingerprints| fingerprints.matches(path));
        let is_mount_point =
            || Ok(folder_of(path).metadata().context("inspect", path)?.dev() != status.dev());
        let (what, hint) = match self.packaging.is_folder {
            false if status.is_dir() => ("is a folder", "choose another output"),
            false if path.metadata().is_ok_and(|target| !target.is_file()) => {
                ("is not a regular file", "choose another output")
            }
            true if status.is_symlink() => ("is a symlink", "give the folder's real path"),
            true if !status.is_dir() => (
                "is a file, but an output that does not end in .safetensors or .sft is a folder",
                "choose a new folder, or a name that ends in .safetensors",
            ),
            true if is_mount_point()? => ("is a mount point", "choose a new folder inside it"),
            true if storage::list(path)?.is_empty() => return Ok(Occupant::Replaceable),
            true if is_ours()? => return Ok(Occupant::OurFolder),
            false if (self.force && ours.is_none()) || is_ours()? => {
                return Ok(Occupant::Replaceable);
            }
            true if ours.is_some() => ("was changed after this staging wrote it", "move it away"),
            true => ("is not empty", "choose a new or empty folder"),
            false if ours.is_some() => {
                ("was changed by something else during this staging", "move it away")
            }
            false => return Err(refusals::already_exists(path)),
        };
        Err(Error::invalid(format!("the output {} {what}", shown(path))).with_hint(hint))
    }

    /// Fails if OUT is a read-only folder, since replacing a folder needs write access to both.
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.packaging.is_folder
            && rustix::fs::access(&self.path, Access::WRITE_OK) == Err(Errno::ACCESS)
        {
            let out = shown(&self.path);
            return Err(Error::invalid(format!(
                "the output {out} is a folder that you may not write"
            ))
            .with_hint(format!("run `chmod u+w {out}` before committing")));
        }
        Ok(())
    }
}
