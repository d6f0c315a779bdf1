//! What each kind of remote storage has to provide.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;

use super::client::Client;
use super::reply::Reply;
use super::retry::Attempt;
use crate::error::{Error, Result};

/// The most files that a listing may have.
pub(super) const MAX_LISTED: usize = 100_000;

/// One version of a file.
#[derive(Clone, Debug)]
pub(super) struct ObjectInfo {
    pub size: u64,
    /// The modification time, in seconds since 1970.
    pub modified: i64,
    /// The version tag, such as an entity tag. It differs between any two versions.
    pub tag: String,
    pub validator: Validator,
    /// The URL path at which redirects must end, if the tag is meaningful only for that path.
    pub final_path: Option<String>,
}

impl ObjectInfo {
    pub fn listed(size: u64, modified: i64, tag: &str, validator: Validator) -> Self {
        Self { size, modified, tag: tag.to_owned(), validator, final_path: None }
    }
}

/// Which header of each reply has to repeat an entry's tag.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Validator {
    ETag,
    LastModified,
    /// No header is needed, because the URL pins the version.
    Address,
}

/// Files by their keys. A key is a path from the service's root, such as a bucket's.
pub(super) type Listing = Vec<(String, ObjectInfo)>;

/// A file that a writer finds.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stored {
    pub size: u64,
    pub tag: String,
}

pub(crate) type StoredFiles = BTreeMap<String, Stored>;

/// The object that is in a bucket's folder while a writer is changing that.
pub(crate) const UPLOAD_MARKER: &str = ".safetfs.upload";

pub(super) trait Service: Send + Sync {
    fn client(&self) -> &Client;

    /// Whether it sends no credentials.
    fn is_public(&self) -> bool;

    /// The URL at which other programs can fetch a file. It holds no secret.
    fn url(&self, key: &str) -> String;

    /// The string that, with a file's size and tag, makes up its cache key.
    fn identity(&self, key: &str) -> String {
        self.url(key)
    }

    /// The address under which a file would be replaced, if it is not the one that is read.
    fn home(&self, _key: &str) -> Option<PathBuf> {
        None
    }

    /// Makes one attempt to fetch a range of a file. An `Ok` reply has the status 2xx or 416, and
    /// is otherwise unchecked.
    fn get(&self, key: &str, range: &Range<u64>) -> Attempt<Reply>;

    /// Whether it has folders that can be listed.
    fn can_list(&self) -> bool {
        true
    }

    /// All the files whose keys begin with `prefix`, which is empty or ends in a slash.
    fn list(&self, prefix: &str) -> Result<Listing>;

    /// Where the service's own client would have put a whole copy of a file.
    fn downloaded(&self, _key: &str) -> Option<PathBuf> {
        None
    }
}

/// Fails once a listing is too long. `pages` bounds a server whose pages never end.
pub(super) fn check_listed(files: usize, pages: usize) -> Result<()> {
    if files > MAX_LISTED || pages > MAX_LISTED / 10 {
        return Err(Error::invalid(format!("it has more than {MAX_LISTED} files"))
            .with_hint("give the model's own folder, or its file or index"));
    }
    Ok(())
}

pub(super) fn seconds_of(time: Option<SystemTime>) -> i64 {
    let since = time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    since.map_or(0, |since| since.as_secs() as i64)
}
