//! Where bytes are kept. Nothing above this module knows which kind of storage it reads.

pub(crate) mod local;
#[cfg(test)]
pub(crate) mod memory;
pub(crate) mod mount_table;
mod paths;
mod store;
mod version;

use std::path::Path;

pub(crate) use self::paths::{absolute, folder_of, hops, list, name_of};
#[cfg(feature = "python")]
pub(crate) use self::store::Blob;
pub(crate) use self::store::{BlobRef, FileKind, Location, Status, Store};
pub(crate) use self::version::Version;
use crate::error::{Error, Result, shown};

type Locate = fn(&Path) -> Result<Location>;

/// The stores whose sources begin with `SCHEME://`. Any other source is a local path.
const SCHEMES: &[(&str, Locate)] = &[];

/// What comes before `://`, if the path is a URL.
pub(crate) fn scheme_of(path: &Path) -> Option<&str> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let text = bytes.utf8_chunks().next()?.valid();
    text.split_once("://").map(|(scheme, _)| scheme).filter(|scheme| {
        scheme.starts_with(|first: char| first.is_ascii_alphabetic())
            && scheme.chars().all(|each| each.is_ascii_alphanumeric() || "+-.".contains(each))
    })
}

/// The store and the path in it that a SOURCE names.
pub(crate) fn locate(source: &Path) -> Result<Location> {
    let Some(scheme) = scheme_of(source) else { return Ok(local::at(source)) };
    let (_, locate) = SCHEMES.iter().find(|(known, _)| *known == scheme).ok_or_else(|| {
        Error::invalid(format!("{} is a remote source", shown(source)))
            .with_hint("only local files are supported: download it first")
    })?;
    locate(source)
}
