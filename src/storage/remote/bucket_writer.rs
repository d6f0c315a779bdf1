//! Writing objects so that a step that is retried is not taken for another writer's.
//!
//! A reply can be lost after the store has made the change, and the retry is then refused. So each
//! object carries the name of the run that wrote it.

use std::ops::Range;

use http::Method;

use super::payload::Payload;
use super::reply::{bare_tag, failure, overtaken};
use super::retry::RetryPolicy;
use super::service::{Stored, StoredFiles};
use super::services::multipart::{Call, Headers, Multipart, Upload};
use crate::error::{Error, Kind, Result};
use crate::storage::BlobRef;
use crate::storage::per_process::unique_name;

/// One run's access to a bucket.
pub(crate) struct BucketWriter {
    store: Box<dyn Multipart>,
    /// The name of this run.
    pub name: String,
}

/// What the store says of one object.
pub(crate) struct Head {
    pub stored: Stored,
    /// The name of the run that wrote it, if safetfs did.
    pub writer: Option<String>,
}

impl BucketWriter {
    pub(super) fn new(store: impl Multipart + 'static) -> Self {
        Self { store: Box::new(store), name: unique_name() }
    }

    pub fn retries(&self) -> &RetryPolicy {
        &self.store.client().retry_policy
    }

    /// The objects below `prefix`, without those that stand for folders.
    pub fn list(&self, prefix: &str) -> Result<StoredFiles> {
        let files = self.store.list(prefix)?.into_iter().filter(|(key, _)| !key.ends_with('/'));
        Ok(files.map(|(key, it)| (key, Stored { size: it.size, tag: it.tag })).collect())
    }

    pub fn head(&self, key: &str) -> Result<Option<Head>> {
        let answer = match self.store.call(Call::new(Method::HEAD, key, "")) {
            Err(error) if error.kind == Kind::Os(libc::ENOENT) => return Ok(None),
            answer => answer?,
        };
        let size = answer.header("content-length").and_then(|text| text.parse().ok());
        let (size, tag) = size.zip(answer.header("etag")).ok_or_else(|| {
            failure("the server gives no size or ETag for it").with_hint("check the endpoint")
        })?;
        let writer = answer.header(self.store.writer_header()).map(str::to_owned);
        Ok(Some(Head { stored: Stored { size, tag: bare_tag(tag).to_owned() }, writer }))
    }

    /// Whether this run wrote the object that is there now.
    pub fn has_written(&self, key: &str) -> Result<bool> {
        Ok(self.head(key)?.is_some_and(|head| head.writer.as_ref() == Some(&self.name)))
    }

    pub fn read(&self, key: &str) -> Result<Vec<u8>> {
        Ok(self.store.call(Call::new(Method::GET, key, ""))?.body)
    }

    pub fn begin(&self, key: &str) -> Result<Upload> {
        Ok(Upload { key: key.to_owned(), id: self.store.begin(key, &self.name)? })
    }

    pub fn send_part(
        &self,
        upload: &Upload,
        number: usize,
        payload: &Payload<'_>,
    ) -> Result<String> {
        self.store.send_part(upload, number, payload)
    }

    pub fn can_copy(&self, source: &BlobRef, range: &Range<u64>) -> bool {
        self.store.can_copy(source, range)
    }

    /// `go_on` is asked before each attempt.
    pub fn copy_part(
        &self,
        upload: &Upload,
        number: usize,
        source: (&BlobRef, Range<u64>),
        go_on: impl Fn() -> Result<()>,
    ) -> Result<String> {
        self.store.copy_part(upload, number, source, &Payload::new(0, |_, _| go_on())?)
    }

    /// Makes an object of `size` bytes from its parts, if `old` is still what is there.
    pub fn complete(
        &self,
        upload: &Upload,
        (parts, size): (&[String], u64),
        old: Option<&Stored>,
    ) -> Result<()> {
        self.write(&upload.key, size, old, |headers| self.store.complete(upload, parts, headers))
    }

    /// Makes a small object, if `old` is still what is there.
    pub fn put(&self, key: &str, bytes: &[u8], old: Option<&Stored>) -> Result<()> {
        let payload = Payload::of(bytes)?;
        self.write(key, payload.length, old, |headers| self.store.put(key, &payload, headers))
    }

    fn write(
        &self,
        key: &str,
        size: u64,
        old: Option<&Stored>,
        request: impl Fn(Headers) -> Result<()>,
    ) -> Result<()> {
        let writer = (self.store.writer_header(), self.name.clone());
        let condition = match old {
            Some(old) => ("if-match", format!("\"{}\"", old.tag)),
            None => ("if-none-match", "*".to_owned()),
        };
        let written = match request(vec![writer.clone(), condition]) {
            // Some stores have no conditions. The caller has just looked at what is there.
            Err(error) if error.kind == Kind::Os(libc::ENOTSUP) => request(vec![writer]),
            written => written,
        };
        let Ok(now) = self.head(key) else { return written.map_err(unsettled) };
        let is_ours = now.as_ref().is_some_and(|now| now.writer.as_ref() == Some(&self.name));
        match now.map(|now| now.stored) {
            Some(now) if is_ours && now.size == size => Ok(()),
            Some(now) if is_ours => {
                Err(failure(format!("the store holds {} of its {size} bytes", now.size))
                    .with_hint("the store or a proxy is at fault: do not use that object"))
            }
            now if now.as_ref() != old => Err(overtaken()),
            _ => written
                .map_err(unsettled)
                .and(Err(failure("the store did not keep it").with_hint("try again"))),
        }
    }

    pub fn delete(&self, key: &str) -> Result<()> {
        unless_gone(self.store.call(Call::new(Method::DELETE, key, "")).map(drop))
    }

    pub fn abort(&self, upload: &Upload) -> Result<()> {
        unless_gone(self.store.abort(upload))
    }

    pub fn unfinished(&self, prefix: &str) -> Result<Vec<Upload>> {
        self.store.unfinished(prefix)
    }
}

/// Adds what may have happened, when the object itself cannot tell.
fn unsettled(error: Error) -> Error {
    match error.kind {
        Kind::Os(libc::EIO) => error
            .and_hint("the store may have taken it all the same: look before you edit it again"),
        Kind::Os(libc::ESTALE) => {
            error.and_hint("it may have been there all along, where you may not look")
        }
        _ => error,
    }
}

fn unless_gone(removed: Result<()>) -> Result<()> {
    match removed {
        Err(error) if matches!(error.kind, Kind::Os(libc::ENOENT | libc::ESTALE)) => Ok(()),
        removed => removed,
    }
}
