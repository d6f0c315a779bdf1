//! A model's folder as it will be after a commit in place, so that it can be opened beforehand.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::storage::{BlobRef, FileKind, Location, Status, Store, Version};

/// A store of the folder's future files, by absolute path. It has nothing else, so opening it never
/// looks into a mount point.
pub(super) struct FutureFolder(pub BTreeMap<PathBuf, BlobRef>);

impl FutureFolder {
    pub fn at(self, path: &Path) -> Location {
        Location { store: Arc::new(self), path: path.to_owned() }
    }

    fn inside<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = &'a Path> {
        let from_there = self.0.range(folder.to_owned()..);
        from_there.map_while(move |(path, _)| path.strip_prefix(folder).ok())
    }
}

fn missing(path: &Path) -> Error {
    Error::io("find", path, &std::io::Error::from_raw_os_error(libc::ENOENT))
}

impl Store for FutureFolder {
    fn open(&self, at: &Location) -> Result<BlobRef> {
        self.0.get(&at.path).cloned().ok_or_else(|| missing(&at.path))
    }

    fn list(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let names: BTreeSet<_> =
            self.inside(folder).filter_map(|path| path.iter().next()).collect();
        Ok(names.into_iter().map(|name| folder.join(name)).collect())
    }

    fn status(&self, path: &Path) -> Result<Status> {
        let (kind, version) = match self.0.get(path) {
            Some(file) => (FileKind::File, file.version().clone()),
            None if self.inside(path).next().is_none() => return Err(missing(path)),
            None => (FileKind::Folder, Version { size: 0, mtime: (0, 0), sample: None }),
        };
        Ok(Status { kind, version, place: None })
    }
}
