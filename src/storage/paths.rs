//! Paths of the machine's own file systems.

use std::io;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};

/// `path` with its folder resolved. The last part need not exist, and is not followed.
pub(crate) fn absolute(path: &Path) -> Result<PathBuf> {
    let Some(name) = path.file_name() else {
        return path.canonicalize().context("find", path);
    };
    let folder = folder_of(path);
    Ok(folder.canonicalize().context("find the folder", folder)?.join(name))
}

/// An absolute path, then each path that its symlinks lead to.
pub(crate) fn hops(path: &Path) -> impl Iterator<Item = PathBuf> {
    let follow = |path: &PathBuf| absolute(&folder_of(path).join(path.read_link().ok()?)).ok();
    std::iter::successors(Some(path.to_owned()), follow).take(40)
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The paths in a folder, sorted.
pub(crate) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().context("list", folder)?;
    let paths: io::Result<Vec<_>> = entries.map(|entry| Ok(entry?.path())).collect();
    let mut paths = paths.context("list", folder)?;
    paths.sort();
    Ok(paths)
}

/// The last part of a path, as text.
pub(crate) fn name_of(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}
