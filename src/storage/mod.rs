//! Where bytes are kept. Nothing above this module knows which kind of storage it reads.

// Some items are used only by remote sources.
#![cfg_attr(not(feature = "remote"), allow(dead_code))]

pub(crate) mod cache;
pub(crate) mod local;
#[cfg(test)]
pub(crate) mod memory;
pub(crate) mod mount_table;
mod options;
mod overlap;
mod path_state;
mod paths;
pub(crate) mod per_process;
#[cfg(feature = "remote")]
pub(crate) mod remote;
pub(crate) mod space;
mod state_folder;
mod store;
pub(crate) mod traffic;
mod url;
mod version;

use std::path::Path;

pub(crate) use self::options::RemoteOptions;
pub(crate) use self::overlap::map_overlapping;
pub(crate) use self::path_state::{PathState, is_absence};
pub(crate) use self::paths::{absolute, folder_of, hops, list, name_of};
pub(crate) use self::state_folder::{existing_state_folders, state_folder};
#[cfg(feature = "python")]
pub(crate) use self::store::Blob;
pub(crate) use self::store::{BlobRef, FileKind, Location, Prefetch, Status, Store};
pub(crate) use self::url::{scheme_of, without_secrets};
pub(crate) use self::version::Version;
use crate::error::{Error, Result};
use crate::text::shown;

type Locate = fn(&url::Url<'_>, &RemoteOptions) -> Result<Location>;

/// The stores whose sources begin with `SCHEME://`. Any other source is a local path.
const SCHEMES: &[(&str, Locate)] = cfg_select! {
    feature = "remote" => &[
        ("hf", remote::locate_on_hub),
        ("https", remote::locate_on_web),
        ("http", remote::locate_on_web),
        ("s3", remote::locate_in_s3),
        ("gs", remote::locate_in_gcs),
        ("az", remote::locate_in_azure),
    ],
    _ => &[],
};

/// The store and the path in it that a SOURCE names.
pub(crate) fn locate(source: &Path, options: &RemoteOptions) -> Result<Location> {
    if scheme_of(source).is_none() {
        return check_not_mangled(source).map(|()| local::at(source));
    }
    let name = shown(&without_secrets(source));
    let url = source.to_str().and_then(url::Url::split).ok_or_else(|| {
        Error::invalid(format!("{name} is not UTF-8")).with_hint("a URL has to be text")
    })?;
    let (_, locate) = SCHEMES.iter().find(|(known, _)| *known == url.scheme).ok_or_else(|| {
        let known: Vec<_> = SCHEMES.iter().map(|(scheme, _)| format!("{scheme}://")).collect();
        let hint = match known[..] {
            [] => "this safetfs was built without its feature `remote`".to_owned(),
            _ => format!("download it first, or use one of {}", known.join(", ")),
        };
        Error::invalid(format!("{name} is a remote source of an unknown kind")).with_hint(hint)
    })?;
    locate(&url, options)
}

/// A SOURCE as the mount table, the log, the spool and `status` show it.
pub(crate) fn public_name(source: &Path) -> Result<String> {
    Ok(match scheme_of(source) {
        Some(_) => without_secrets(source).to_string_lossy().into_owned(),
        None => absolute(source)?.to_string_lossy().into_owned(),
    })
}

/// Rejects a URL that lost a slash: Python's `pathlib` turns `hf://org/name` into `hf:/org/name`.
fn check_not_mangled(source: &Path) -> Result<()> {
    let text = source.to_string_lossy();
    match text.split_once(":/") {
        Some((scheme, _)) if SCHEMES.iter().any(|each| each.0 == scheme) && !source.exists() => {
            let message = format!("a source that begins with {scheme}:/ lacks its second slash");
            Err(Error::new(crate::error::Kind::Os(libc::ENOENT), message)
                .with_hint("in Python, give a URL as a string: pathlib.Path drops that slash"))
        }
        _ => Ok(()),
    }
}
