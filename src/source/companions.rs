//! Finding the companion files in a model's folder.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::other_weights::{Sorter, is_weights};
use crate::checkpoint::{Checkpoint, Companion, Companions, Layout};
use crate::error::{Error, Kind, Result};
use crate::format::weights_name::{ADAPTER_CONFIG, ADAPTER_STEM};
use crate::storage::{FileKind, Location, Status};
use crate::tensor::content;

/// The folders in which trainers log. They can hold command lines and environments, with tokens.
const LOG_FOLDERS: [&str; 4] = ["lightning_logs", "mlruns", "runs", "wandb"];

/// The files that say where a job's ranks are, or join them.
const OF_RANKS: [&str; 4] = ["fsdp_config.json", "latest", "zero_to_fp32.py", "zero_to_torch.py"];

/// How many companions are held open, so that they stay readable after being replaced, as the
/// weights do. The limit is needed because a folder can have more files than a process may open.
const HELD_OPEN: usize = 256;

impl Checkpoint {
    /// Lists the companion files unless that has been done, skipping the absolute paths `excluded`.
    pub(crate) fn with_companions(self, excluded: &[&Path]) -> Result<Self> {
        let folder = self.origin.folder.as_ref().filter(|_| !self.companions.are_listed);
        let Some(folder) = folder else { return Ok(self) };
        let own = self.own_files().map(|file| file.location().path.as_path());
        let excluded = own.chain(excluded.iter().copied()).collect();
        let needed = Needed::by(&self.origin.layout);
        let mut walk = Walk {
            sorter: Sorter::new(&self),
            excluded,
            homes: needed.homes(folder),
            needed,
            above: Vec::new(),
            found: Companions { are_listed: true, ..Companions::default() },
        };
        let walked = folder.status().and_then(|status| walk.enter(folder, &status, Path::new("")));
        match walked {
            // A web server's index, for one, is a source of weights alone.
            Err(error) if folder.is_remote() && is_not_offered(&error) => {
                walk.found.unoffered = Some(format!("only the weights are taken: {error}"));
            }
            walked => walk.found.unlisted.extend(walked.err()),
        }
        let companions = walk.found.into();
        // A commit replaces the weights first, so unchanged weights mean that these companions
        // match.
        self.check_current()?;
        Ok(Self { companions, ..self })
    }
}

/// What a loader opens besides the checkpoint's own weights.
struct Needed<'a> {
    /// The subfolders that the model lists as its parts.
    parts: HashSet<&'a Path>,
    /// The listed subfolders whose weights are not part of the checkpoint.
    folders: HashSet<&'a Path>,
    /// The folders of the components that are adapters.
    adapters: HashSet<&'a Path>,
    /// The components' files by relative path, since a component's folder can be a symlink.
    own: HashSet<PathBuf>,
}

impl<'a> Needed<'a> {
    fn by(layout: &'a Layout) -> Self {
        let adapters = layout.components.iter().filter(|each| each.naming().stem == ADAPTER_STEM);
        let own = layout.components.iter().filter(|each| !each.name.is_empty()).flat_map(|each| {
            let files = each.files.iter().map(|file| &file.blob);
            let files = files.chain(each.index.iter().map(|index| &index.blob));
            files.map(|file| each.path(file.location().name().into_owned()))
        });
        let folders: HashSet<_> = layout.companion_folders.iter().map(PathBuf::as_path).collect();
        let components = layout.components.iter().map(|each| Path::new(&each.name));
        Self {
            parts: components.chain(folders.iter().copied()).flat_map(Path::ancestors).collect(),
            folders,
            adapters: adapters.map(|each| Path::new(&each.name)).collect(),
            own: own.collect(),
        }
    }

    /// The resolved paths of the model's folder and its parts. Any of them can be a symlink.
    fn homes(&self, folder: &Location) -> Vec<PathBuf> {
        let parts = self.parts.iter().map(|part| folder.join(part));
        parts.chain([folder.clone()]).filter_map(|at| Some(at.resolved().ok()?.path)).collect()
    }

    /// Whether a loader needs this weights file. `has_adapter` says whether an adapter's config is
    /// beside it.
    fn has(&self, relative: &Path, name: &str, has_adapter: bool) -> bool {
        if relative.parent().is_some_and(|folder| self.adapters.contains(folder)) {
            // Only a PyTorch base needs keeping: one in safetensors would have been the checkpoint.
            return name.starts_with("pytorch_model");
        }
        (has_adapter && name.starts_with(ADAPTER_STEM))
            || relative.ancestors().any(|folder| self.folders.contains(folder))
    }
}

struct Walk<'a> {
    sorter: Sorter<'a>,
    excluded: HashSet<&'a Path>,
    needed: Needed<'a>,
    homes: Vec<PathBuf>,
    /// The device and inode of each folder being walked, to detect symlink loops.
    above: Vec<Option<(u64, u64)>>,
    found: Companions,
}

impl Walk<'_> {
    fn enter(&mut self, folder: &Location, status: &Status, relative: &Path) -> Result<()> {
        let children = folder.list()?;
        let has_adapter = children.iter().any(|child| child.name() == ADAPTER_CONFIG);
        self.above.push(status.place);
        for child in children {
            let name = child.name();
            if name.starts_with('.')
                || name == "lost+found"
                || self.excluded.contains(child.path.as_path())
            {
                continue;
            }
            let relative = relative.join(child.path.file_name().unwrap_or_default());
            if self.needed.own.contains(&relative) {
                continue;
            }
            if self.is_unrelated(&child, &relative) {
                self.found.unrelated.push(relative.to_string_lossy().into_owned());
            } else if is_checksums(&name) && !child.is_folder() {
                self.found.checksums.push(relative.to_string_lossy().into_owned());
            } else if is_weights(&name)
                && !self.needed.has(&relative, &name, has_adapter)
                && !self.sorter.is_needed(&child, &relative)
            {
                self.found.other_weights.push(relative.to_string_lossy().into_owned());
            } else if let Err(error) = self.add(&child, status, &relative) {
                self.found.unlisted.push(error);
            }
        }
        self.above.pop();
        Ok(())
    }

    /// Whether `at` is a trainer's folder or log, or a link that leads to one or out of the model.
    fn is_unrelated(&self, at: &Location, relative: &Path) -> bool {
        if self.needed.parts.contains(relative) {
            return false;
        }
        let name = at.name();
        let is_its_file = name.starts_with("events.out.tfevents.") || OF_RANKS.contains(&&*name);
        if is_its_file || (is_of_trainer(&name) && at.is_folder()) {
            return true;
        }
        let link = at.local_path().filter(|path| path.is_symlink() && path.is_dir());
        let Some(real) = link.and_then(|link| link.canonicalize().ok()) else { return false };
        let mut inside = self.homes.iter().filter_map(|home| real.strip_prefix(home).ok());
        !inside.any(|path| !path.iter().any(|part| is_of_trainer(&part.to_string_lossy())))
    }

    fn add(&mut self, at: &Location, parent: &Status, relative: &Path) -> Result<()> {
        let status = at.status()?;
        let [device, parent_device] = [&status, parent].map(|each| Some(each.place?.0));
        let is_mount = device != parent_device && !at.local_path().is_some_and(Path::is_symlink);
        let is_loop = status.place.is_some() && self.above.contains(&status.place);
        let blob = match status.kind {
            FileKind::File if self.found.entries.len() < HELD_OPEN => Some(at.open()),
            FileKind::File => Some(at.open_without_holding()),
            FileKind::Folder if !is_mount && !is_loop => None,
            FileKind::Folder | FileKind::Other => return Ok(()),
        };
        self.found.entries.push(Companion {
            relative: relative.to_owned(),
            location: Some(at.clone()),
            content: blob.map(|blob| Ok(content::stored(&blob?))),
            modified: status.version.modified(),
            mode: None,
        });
        if status.kind == FileKind::Folder { self.enter(at, &status, relative) } else { Ok(()) }
    }
}

/// Whether a store has said that it will not list a folder, as opposed to having failed to.
fn is_not_offered(error: &Error) -> bool {
    matches!(error.kind, Kind::Invalid | Kind::Os(libc::EACCES | libc::ENOTSUP))
}

/// Whether a folder of this name holds a trainer's logs, or one of its checkpoints.
fn is_of_trainer(name: &str) -> bool {
    LOG_FOLDERS.contains(&name)
        || ["checkpoint-", "global_step"].iter().any(|it| name.starts_with(it))
}

/// Whether a file lists the checksums or the signature of the model's files.
fn is_checksums(name: &str) -> bool {
    const WORDS: &[&str] = &[
        "b3sums",
        "chk",
        "checksum",
        "checksums",
        "md5",
        "md5sum",
        "md5sums",
        "sha1",
        "sha1sums",
        "sha256",
        "sha256sum",
        "sha256sums",
        "sha512",
        "sha512sums",
        "sig",
    ];
    let name = name.to_ascii_lowercase();
    let is_code =
        name.rsplit_once('.').is_some_and(|(_, extension)| ["md", "py", "sh"].contains(&extension));
    !is_code && name.split('.').any(|part| WORDS.contains(&part))
}
