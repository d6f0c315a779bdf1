//! A service as a store of files and folders.
//!
//! Each answer from the server is kept, so a source stays as it was when first seen. A folder is
//! listed once, with everything below it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::file::RemoteFile;
use super::object::{Bytes, Object};
use super::ranges;
use super::service::{Listing, ObjectInfo, Service, UPLOAD_MARKER};
use crate::error::{Error, Kind, Result};
use crate::storage::cache::Cache;
use crate::storage::local;
use crate::storage::store::{BlobRef, FileKind, Location, Status, Store};
use crate::storage::version::Version;
use crate::text::shown;

pub(super) struct RemoteStore {
    /// The path of the service's root, such as `s3://bucket`.
    root: PathBuf,
    service: Arc<dyn Service>,
    cache: Option<Arc<Cache>>,
    /// The lookups and listings so far. A forked child needs them too, so they are swapped
    /// atomically and have no lock to inherit.
    known: ArcSwap<Known>,
}

#[derive(Clone, Default)]
struct Known {
    files: BTreeMap<Arc<str>, Arc<ObjectInfo>>,
    /// The prefixes below which `files` has everything.
    listed: Vec<String>,
    failures: BTreeMap<Arc<str>, Arc<Error>>,
}

enum PathKind {
    File(ObjectInfo),
    Folder,
}

impl RemoteStore {
    pub fn new(root: String, service: Arc<dyn Service>, cache: Option<Arc<Cache>>) -> Self {
        Self { root: root.into(), service, cache, known: ArcSwap::default() }
    }

    /// Looks `key` up, so that whatever is wrong with a source is reported here and only once.
    /// With `is_listed`, it is found by listing the whole service.
    pub fn locate(self, key: &str, is_listed: bool) -> Result<Location> {
        let parts = key.split('/').filter(|part| !["", "."].contains(part));
        let path = parts.fold(self.root.clone(), |path, part| path.join(part));
        let look_up = || {
            let prefix = prefix_of(&self.key_of(&path)?);
            if is_listed || prefix.is_empty() {
                self.ensure_listed("")?;
            } else if key.ends_with('/') {
                self.ensure_listed(&prefix)?;
            }
            self.find(&path)
        };
        look_up().map_err(|error| error.during(format_args!("cannot open {}", shown(&path))))?;
        Ok(Location { store: Arc::new(self), path })
    }

    fn key_of(&self, path: &Path) -> Result<String> {
        let parts = path.strip_prefix(&self.root).into_iter().flatten();
        let key = parts.map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("/");
        if path.starts_with(&self.root) && (key.is_empty() || is_safe(&key)) {
            return Ok(key);
        }
        Err(Error::new(Kind::Os(libc::ENOENT), "it is not a path that safetfs follows")
            .with_hint("leave out any `..`, and keep each name within 255 bytes"))
    }

    fn find(&self, path: &Path) -> Result<PathKind> {
        let key = self.key_of(path)?;
        if let Some(found) = self.known.load().find(&key) {
            return found;
        }
        let probed = ranges::probe(&*self.service, &key);
        // Some stores show a folder as an empty file. Some refuse to say what is missing.
        let may_be_folder = match &probed {
            Ok(entry) => entry.size == 0,
            Err(error) => matches!(error.kind, Kind::Os(libc::ENOENT | libc::EACCES)),
        };
        let lists = may_be_folder && self.service.can_list();
        let probed = match lists.then(|| self.ensure_listed(&prefix_of(&key))) {
            Some(Err(error)) if error.kind != Kind::Os(libc::EACCES) => return Err(error),
            Some(Err(_)) => probed.map_err(|error| match error.kind {
                Kind::Os(libc::ENOENT) => error.and_hint("if it is a folder, it may not be listed"),
                _ => error,
            }),
            _ => probed,
        };
        // Any other failure may pass, so it is not remembered.
        if let Err(error) = &probed
            && !matches!(error.kind, Kind::Os(libc::ENOENT | libc::EACCES))
        {
            return Err(error.clone());
        }
        self.learn(|known| match probed.clone() {
            Ok(entry) => drop(known.files.entry(key.as_str().into()).or_insert(entry.into())),
            Err(error) => drop(known.failures.insert(key.as_str().into(), error.into())),
        });
        self.known.load().find(&key).unwrap_or_else(|| Err(missing()))
    }

    /// Lists a folder, unless a listing so far covers it. Fails if it has an upload's marker.
    fn ensure_listed(&self, prefix: &str) -> Result<()> {
        let marker = format!("{prefix}{UPLOAD_MARKER}");
        let known = self.known.load_full();
        if known.is_listed(prefix) {
            return if known.files.contains_key(&*marker) { Err(changing()) } else { Ok(()) };
        }
        let listing = self.service.list(prefix)?;
        if listing.iter().any(|(key, _)| *key == marker) {
            return Err(changing());
        }
        self.learn(|known| known.add(prefix, &listing));
        Ok(())
    }

    /// Applies `change` to what is known. It is run again if another thread updates that first.
    fn learn(&self, change: impl Fn(&mut Known)) {
        self.known.rcu(|known| {
            let mut next = Known::clone(known);
            change(&mut next);
            next
        });
    }
}

impl Known {
    fn is_listed(&self, key: &str) -> bool {
        self.listed.iter().any(|prefix| key.starts_with(prefix))
    }

    fn add(&mut self, prefix: &str, listing: &Listing) {
        for (key, entry) in listing {
            if key.starts_with(prefix) && is_safe(key) {
                self.files.entry(key.as_str().into()).or_insert_with(|| entry.clone().into());
            }
        }
        self.listed.push(prefix.to_owned());
    }

    fn below(&self, prefix: &str) -> impl Iterator<Item = &str> {
        let later = self.files.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        later.map_while(move |(key, _)| key.strip_prefix(prefix))
    }

    /// Looks `key` up without a request, or returns `None` if the server has to be asked. A folder
    /// hides a file of the same name.
    fn find(&self, key: &str) -> Option<Result<PathKind>> {
        if key.is_empty() || self.below(&prefix_of(key)).next().is_some() {
            return Some(Ok(PathKind::Folder));
        }
        let file = self.files.get(key).map(|entry| Ok(PathKind::File(ObjectInfo::clone(entry))));
        file.or_else(|| self.failures.get(key).map(|error| Err(Error::clone(error))))
            .or_else(|| self.is_listed(key).then(|| Err(missing())))
    }
}

impl Store for RemoteStore {
    fn open(&self, at: &Location) -> Result<BlobRef> {
        let named = |error: Error| error.during(format_args!("cannot open {at}"));
        let PathKind::File(entry) = self.find(&at.path).map_err(named)? else {
            return Err(named(Error::errno(libc::EISDIR)));
        };
        let key = self.key_of(&at.path)?;
        let version = version_of(&entry);
        let url = self.service.url(&key);
        let home = self.service.home(&key).unwrap_or_else(|| at.path.clone());
        let copy = self.service.downloaded(&key).and_then(|path| local::at(path).open().ok());
        let fetched = || {
            let service = self.service.clone();
            let cache = self.cache.clone();
            let file = RemoteFile::new(at.to_string(), service, cache, (key, entry));
            Bytes::Fetched(file.into())
        };
        let copy = copy.filter(|copy| copy.version().size == version.size);
        let bytes = copy.map_or_else(fetched, Bytes::Downloaded);
        Ok(Arc::new(Object { location: at.clone(), version, url, home, bytes }))
    }

    fn list(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let named = |error: Error| error.during(format_args!("cannot list {}", shown(folder)));
        let prefix = prefix_of(&self.key_of(folder).map_err(named)?);
        self.ensure_listed(&prefix).map_err(named)?;
        let known = self.known.load();
        let names = known.below(&prefix).filter_map(|rest| rest.split('/').next());
        Ok(names.collect::<BTreeSet<_>>().into_iter().map(|name| folder.join(name)).collect())
    }

    fn status(&self, path: &Path) -> Result<Status> {
        let named = |error: Error| error.during(format_args!("cannot open {}", shown(path)));
        let (kind, version) = match self.find(path).map_err(named)? {
            PathKind::File(entry) => (FileKind::File, version_of(&entry)),
            PathKind::Folder => {
                (FileKind::Folder, Version { size: 0, mtime: (0, 0), sample: None })
            }
        };
        Ok(Status { kind, version, place: None })
    }

    fn is_public(&self) -> bool {
        self.service.is_public()
    }
}

fn version_of(entry: &ObjectInfo) -> Version {
    Version { size: entry.size, mtime: (entry.modified, 0), sample: Some(entry.tag.clone()) }
}

pub(crate) fn prefix_of(key: &str) -> String {
    if key.is_empty() { String::new() } else { format!("{key}/") }
}

/// Whether a key can be a relative path that stays inside its folder.
pub(super) fn is_safe(key: &str) -> bool {
    let is_name = |part: &str| !["", ".", ".."].contains(&part) && part.len() <= 255;
    key.len() <= 1024 && !key.contains('\0') && key.split('/').all(is_name)
}

fn missing() -> Error {
    Error::new(Kind::Os(libc::ENOENT), "there is no such file or folder")
        .with_hint("check the path")
}

fn changing() -> Error {
    Error::new(Kind::Os(libc::EBUSY), "an upload is changing it, or was interrupted")
        .with_hint("wait for that upload to end, or run its command again")
}
