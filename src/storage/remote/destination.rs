//! A remote OUT: which store it is in, and what is there.

use std::path::Path;
use std::sync::Arc;

use super::bucket_writer::BucketWriter;
use super::service::{Stored, StoredFiles};
use super::services::azure::Azure;
use super::services::bucket::Bucket;
use super::services::hub::Repository;
use super::services::s3::S3;
use super::store::is_safe;
use crate::error::{Error, Kind, Result};
use crate::storage::url::Url;

#[derive(Clone)]
pub(crate) struct Destination {
    pub store: Writable,
    /// The address of the bucket or the branch.
    root: String,
    /// OUT's path from there, with no slash at either end.
    pub key: String,
}

#[derive(Clone)]
pub(crate) enum Writable {
    Bucket(Arc<BucketWriter>),
    Repository(Arc<Repository>),
}

impl Destination {
    /// Finds the credentials, and sends nothing to the store yet.
    pub fn open(out: &Path) -> Result<Self> {
        let url = out.to_str().and_then(Url::split);
        let url =
            url.ok_or_else(|| Error::usage("it is not UTF-8").with_hint("a URL has to be text"))?;
        let in_bucket = |writer: BucketWriter| {
            let root = format!("{}://{}", url.scheme, url.host);
            (Writable::Bucket(writer.into()), root, url.path.to_owned())
        };
        let (store, root, path) = match &*url.scheme {
            "s3" => in_bucket(BucketWriter::new(Bucket::<S3>::open(&url, false)?)),
            "az" => in_bucket(BucketWriter::new(Bucket::<Azure>::open(&url, false)?)),
            "hf" => {
                let repository = Repository::open(&url)?;
                let (root, path) = repository.root_and_path();
                (Writable::Repository(repository.into()), root, path)
            }
            "gs" => {
                return Err(Error::usage("safetfs reads gs://, but does not write there")
                    .with_hint("write to a local disk, and upload that with `gcloud storage cp`"));
            }
            other => {
                return Err(Error::usage(format!("safetfs does not write to {other}://"))
                    .with_hint(
                        "give a local path, or one that begins with s3://, az:// or hf://",
                    ));
            }
        };
        let parts: Vec<_> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
        let key = parts.join("/");
        if !key.is_empty() {
            Self::check_key(&key)?;
        }
        Ok(Self { store, root, key })
    }

    /// Fails unless an object of this key could be read back.
    pub fn check_key(key: &str) -> Result<()> {
        if is_safe(key) {
            return Ok(());
        }
        Err(Error::usage("it is not a path that safetfs follows").with_hint(
            "leave out any `..`, and keep each name within 255 bytes and the whole within 1024",
        ))
    }

    /// The address of a key, with no secret.
    pub fn address_of(&self, key: &str) -> String {
        if key.is_empty() { self.root.clone() } else { format!("{}/{key}", self.root) }
    }

    /// The key of an address, if that is in this bucket or branch.
    pub fn key_of<'a>(&self, address: &'a Path) -> Option<&'a str> {
        address.to_str()?.strip_prefix(&self.root)?.strip_prefix('/')
    }

    /// Whether any number of files can be changed in one step.
    pub fn is_atomic(&self) -> bool {
        matches!(self.store, Writable::Repository(_))
    }

    /// The files below `prefix`, which is empty or ends in a slash.
    pub fn list(&self, prefix: &str) -> Result<StoredFiles> {
        match &self.store {
            Writable::Bucket(bucket) => bucket.list(prefix),
            Writable::Repository(repository) => {
                Ok(repository.files()?.filter(|(key, _)| key.starts_with(prefix)).collect())
            }
        }
    }

    /// The file of this key. One that may not be looked at counts as missing, and a condition keeps
    /// it from being replaced, unless it `is_to_replace`.
    pub fn find(&self, key: &str, is_to_replace: bool) -> Result<Option<Stored>> {
        match &self.store {
            Writable::Bucket(bucket) => match bucket.head(key) {
                Err(error) if error.kind == Kind::Os(libc::EACCES) && !is_to_replace => Ok(None),
                Err(error) if error.kind == Kind::Os(libc::EACCES) => Err(error.and_hint(
                    "--force needs the permissions to read and list; a new object does not",
                )),
                head => Ok(head?.map(|head| head.stored)),
            },
            Writable::Repository(repository) => {
                Ok(repository.files()?.find(|(other, _)| other == key).map(|(_, file)| file))
            }
        }
    }

    /// The bytes of a small file.
    pub fn read(&self, key: &str) -> Result<Vec<u8>> {
        match &self.store {
            Writable::Bucket(bucket) => bucket.read(key),
            Writable::Repository(repository) => repository.read(key),
        }
    }
}
