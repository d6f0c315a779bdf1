//! Fetching a range of one version of a file, and trusting nothing about the reply.

use std::io::Read;
use std::ops::Range;

use super::reply::{Reply, broken, failure};
use super::retry::{Attempt, AttemptError};
use super::service::{ObjectInfo, Service, Validator, seconds_of};
use crate::error::{Error, Kind, Result};
use crate::storage::cache::BLOCK;
use crate::storage::traffic;

/// A server may send all of a file in place of a range, if the file is no larger than this.
const LARGEST_WITHOUT_RANGES: u64 = 8 << 20;

/// The part of a file that a reply carries.
struct ContentRange {
    bytes: Range<u64>,
    /// The size of the whole file.
    size: u64,
}

fn carried(reply: &Reply) -> Attempt<ContentRange> {
    let origin = reply.origin();
    if reply.header("content-encoding").is_some_and(|name| !["", "identity"].contains(&name)) {
        return Err(failure(format!("{origin} sent it compressed, so its ranges cannot be read"))
            .with_hint("store it without a Content-Encoding, or download it first")
            .into());
    }
    let length = reply.header("content-length").and_then(|text| text.parse::<u64>().ok());
    let range = reply.header("content-range").and_then(|text| text.strip_prefix("bytes"));
    let numbers = range.map(|text| text.trim().split(['-', '/']).map(|part| part.parse().ok()));
    let numbers: Vec<Option<u64>> = numbers.into_iter().flatten().collect();
    match (reply.status().as_u16(), &numbers[..], length) {
        (206, &[Some(first), Some(last), Some(size)], _)
            if (first..size).contains(&last)
                && i64::try_from(size).is_ok()
                && length.is_none_or(|length| length == last - first + 1) =>
        {
            Ok(ContentRange { bytes: first..last + 1, size })
        }
        (416, &[None, Some(size)], _) => Ok(ContentRange { bytes: 0..0, size }),
        (416, [], _) => Ok(ContentRange { bytes: 0..0, size: 0 }),
        (200, _, _) if reply.is_page() && reply.header("etag").is_none() => {
            Err(reply.unexpected_page().into())
        }
        (200, [], Some(size)) if size <= LARGEST_WITHOUT_RANGES => {
            Ok(ContentRange { bytes: 0..size, size })
        }
        // Transient, since a caching proxy may ignore ranges only until it has the whole file.
        (200, _, _) => Err(AttemptError::Transient(
            failure(format!("{origin} does not serve ranges of it"))
                .with_hint("download it first, or serve it with a server that does, such as nginx"),
        )),
        _ => Err(wrong_range(reply)),
    }
}

fn wrong_range(reply: &Reply) -> AttemptError {
    AttemptError::Transient(
        failure(format!("{} sent another range than the one asked for", reply.origin()))
            .with_hint("the server or a proxy is at fault: download the file instead"),
    )
}

/// Finds a file's present version by asking for its first byte. An address that is signed for
/// `GET` would refuse a `HEAD`.
pub(super) fn probe(service: &dyn Service, key: &str) -> Result<ObjectInfo> {
    service.client().retry_policy.retry(|| {
        let reply = service.get(key, &(0..1))?;
        // Do not retry for range support on a server that has never shown any.
        let ContentRange { size, .. } = carried(&reply).map_err(|attempt| match attempt {
            AttemptError::Transient(error) if reply.status() == 200 => {
                AttemptError::Permanent(error)
            }
            other => other,
        })?;
        let date = reply.header("last-modified");
        let (tag, validator) = match (reply.tag("etag"), date) {
            (Some(tag), _) => (tag, Validator::ETag),
            (None, Some(date)) => (date, Validator::LastModified),
            (None, None) if size == 0 => ("", Validator::Address),
            (None, None) => return Err(unversioned(&reply).into()),
        };
        let modified = seconds_of(date.and_then(|date| httpdate::parse_http_date(date).ok()));
        // A web server's tag is often just the size and the time, which two files can share.
        let is_digest =
            tag.split('-').any(|it| it.len() >= 32 && it.bytes().all(|b| b.is_ascii_hexdigit()));
        let final_path =
            (!service.can_list() && !is_digest).then(|| reply.address.path().to_owned());
        let entry = ObjectInfo { final_path, ..ObjectInfo::listed(size, modified, tag, validator) };
        if reply.status() != 200 {
            reply.into_bytes()?;
        }
        Ok(entry)
    })
}

fn unversioned(reply: &Reply) -> Error {
    let origin = reply.origin();
    failure(format!("{origin} gives no ETag or Last-Modified, so a change would go unnoticed"))
        .with_hint("download it first, or have the server send one of those")
}

/// The error that ends all reading of a file. [`is_change`] recognises it.
pub(super) fn changed() -> Error {
    Error::new(Kind::Os(libc::ESTALE), "it was replaced after it was opened")
        .with_hint("once its writer has finished, mount or open it again")
}

pub(super) fn is_change(error: &Error) -> bool {
    error.kind == Kind::Os(libc::ESTALE)
}

/// Checks a reply's version and range. Returns the range that it carries, which includes the start
/// of `wanted`.
fn check(reply: &Reply, entry: &ObjectInfo, wanted: &Range<u64>) -> Attempt<Range<u64>> {
    let ContentRange { bytes, size } = carried(reply)?;
    let tag = match entry.validator {
        Validator::ETag => reply.tag("etag"),
        Validator::LastModified => reply.header("last-modified"),
        Validator::Address => Some(&*entry.tag),
    };
    let is_elsewhere = entry.final_path.as_ref().is_some_and(|path| path != reply.address.path());
    let has_other_tag = tag.is_some_and(|tag| tag != entry.tag);
    if size != entry.size || has_other_tag || is_elsewhere {
        // A detected change is permanent, so a possible login or error page must not count as one.
        let is_small = entry.size <= LARGEST_WITHOUT_RANGES;
        let is_a_file = reply.status() != 200 || (is_small && tag.is_some());
        if reply.is_page() && reply.status() != 416 {
            return Err(reply.unexpected_page().into());
        }
        let other = failure(format!("{} sent something other than the file", reply.origin()))
            .with_hint("check whether it or your network needs a login");
        return Err(if is_a_file { changed().into() } else { AttemptError::Transient(other) });
    }
    let is_right =
        reply.status() == 200 || (bytes.start == wanted.start && bytes.end <= wanted.end);
    if bytes.is_empty() || !is_right {
        return Err(wrong_range(reply));
    }
    tag.map(|_| bytes).ok_or_else(|| AttemptError::Transient(unversioned(reply)))
}

/// Takes the blocks of a range, in order.
pub(super) trait Receiver {
    fn is_waiting(&self) -> bool;
    fn take(&mut self, offset: u64, block: &[u8]);
}

/// Fetches `range`, which starts at a block boundary, for as long as `receiver` is waiting. After a
/// failure it resumes from the last byte received.
pub(super) fn fetch(
    service: &dyn Service,
    (key, entry): (&str, &ObjectInfo),
    range: Range<u64>,
    receiver: &mut dyn Receiver,
) -> Result<()> {
    let block = vec![0; BLOCK.min(range.end - range.start) as usize];
    let mut transfer = Transfer { left: range, block, receiver };
    while !transfer.left.is_empty() && transfer.receiver.is_waiting() {
        service.client().retry_policy.retry(|| {
            if !transfer.receiver.is_waiting() {
                return Ok(());
            }
            let reply = service.get(key, &transfer.left).map_err(|attempt| match attempt {
                AttemptError::Permanent(error) if error.kind == Kind::Os(libc::ENOENT) => {
                    failure(format!("it is no longer there: {error}"))
                        .with_hint("put it back, or mount or open the source again")
                        .into()
                }
                other => other,
            })?;
            let carried = check(&reply, entry, &transfer.left)?;
            let start = transfer.left.start;
            let trickle = failure(format!("{} sends only a little at a time", reply.origin()))
                .with_hint("the server or a proxy is at fault: download the file instead");
            let received = transfer.receive(reply, carried);
            // Completing a block counts as progress, and resets the retry time limit.
            if transfer.left.is_empty() || transfer.left.start / BLOCK > start / BLOCK {
                return Ok(());
            }
            received.and(Err(AttemptError::Transient(trickle)))
        })?;
    }
    Ok(())
}

struct Transfer<'a> {
    left: Range<u64>,
    /// The block that `left` starts in, filled up to there.
    block: Vec<u8>,
    receiver: &'a mut dyn Receiver,
}

impl Transfer<'_> {
    fn receive(&mut self, reply: Reply, carried: Range<u64>) -> Attempt<()> {
        let origin = reply.origin();
        let end = carried.end.min(self.left.end);
        let broken = |cause: std::io::Error| broken(&origin, cause.into());
        let mut body = reply.response.into_body().into_reader();
        let mut unwanted = body.by_ref().take(self.left.start - carried.start);
        traffic::count_fetched(std::io::copy(&mut unwanted, &mut std::io::sink()).map_err(broken)?);
        while self.left.start < end && self.receiver.is_waiting() {
            let filled = (self.left.start % BLOCK) as usize;
            let room = (BLOCK - filled as u64).min(end - self.left.start) as usize;
            let count = body.read(&mut self.block[filled..][..room]).map_err(broken)?;
            if count == 0 {
                return Err(broken(std::io::ErrorKind::UnexpectedEof.into()));
            }
            traffic::count_fetched(count as u64);
            self.left.start += count as u64;
            if self.left.start.is_multiple_of(BLOCK) || self.left.is_empty() {
                let block = &self.block[..filled + count];
                self.receiver.take(self.left.start - block.len() as u64, block);
            }
        }
        if self.left.start == carried.end {
            // Finding the end of the body lets the connection be used again.
            let _ = body.read(&mut [0]);
        }
        Ok(())
    }
}
