//! Sending files to a bucket as uploads in parts, none of which is completed yet.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::parts::{self, LARGEST_HELD, Part, SendPart};
use super::publishing::{Publisher, is_put_whole};
use super::replacement::Replacement;
use super::senders::{Senders, Sent, Size, Stop};
use super::uploader::{File, Uploader};
use crate::error::{Kind, Result};
use crate::storage::map_overlapping;
use crate::storage::per_process::lock;
use crate::storage::remote::{BucketWriter, Upload};
use crate::tensor::ahead::Pulse;
use crate::tensor::content::{self, ContentRef, Extent, Progress};

/// The tightest of the limits of S3 and Azure.
const MOST_PARTS: u64 = 10_000;
const SMALLEST_PART: u64 = 5 << 20;
const LARGEST_PART: u64 = 4000 << 20;

pub(super) struct BucketUploader {
    bucket: Arc<BucketWriter>,
    publisher: Publisher,
    /// Set once the server has refused to copy, so that it is not asked for every part.
    cannot_copy: Arc<AtomicBool>,
}

/// A remote source gets the smallest parts. They leave memory for its read-ahead, and less to send
/// around each change.
fn parts_of(content: &ContentRef) -> impl Iterator<Item = Part> {
    let usual = if content.is_fetched() { SMALLEST_PART } else { 8 << 20 };
    parts::cut(
        content.len(),
        content.len().div_ceil(MOST_PARTS).next_multiple_of(1 << 20).max(usual),
    )
}

/// Where all of `range` is stored, if that is in one run.
fn stored_run(content: &ContentRef, range: &Range<u64>) -> Option<Extent> {
    let length = range.end - range.start;
    content.joined_extent(range.start, length).filter(|run| run.length == length)
}

impl BucketUploader {
    pub fn new(bucket: Arc<BucketWriter>) -> Self {
        Self { publisher: Publisher::new(bucket.clone()), bucket, cannot_copy: Arc::default() }
    }

    fn run_to_copy(&self, content: &ContentRef, range: &Range<u64>) -> Option<Extent> {
        stored_run(content, range)
            .filter(|it| self.bucket.can_copy(&it.blob, &(it.offset..it.offset + it.length)))
    }

    /// Starts a job for each part of a file. Gives the jobs' numbers in the order of the parts.
    fn start(
        &self,
        file: &File,
        senders: &mut Senders,
        progress: Progress<'_>,
    ) -> Result<Vec<usize>> {
        let upload = Upload { key: file.key.clone(), id: file.ticket.clone() };
        let (bucket, to) = (self.bucket.clone(), upload.clone());
        let send: SendPart =
            Arc::new(move |number, payload| bucket.send_part(&to, number, payload));
        let mut jobs = Vec::new();
        let mut to_read = Vec::new();
        for (number, range) in parts_of(&file.content) {
            let Some(run) = self.run_to_copy(&file.content, &range) else {
                to_read.push((number, range));
                continue;
            };
            let size = Size {
                length: run.length,
                memory: if run.length <= LARGEST_HELD { run.length } else { 0 },
            };
            let copy = PartCopy {
                bucket: self.bucket.clone(),
                upload: upload.clone(),
                number,
                run,
                send: send.clone(),
                cannot_copy: self.cannot_copy.clone(),
            };
            jobs.push((number, senders.start(size, move |stop| copy.run(stop), progress)?));
        }
        jobs.extend(parts::start(&file.content, to_read, &send, senders, progress)?);
        jobs.sort_unstable();
        Ok(jobs.into_iter().map(|(_, job)| job).collect())
    }
}

/// A part for the server to copy.
struct PartCopy {
    bucket: Arc<BucketWriter>,
    upload: Upload,
    number: usize,
    run: Extent,
    send: SendPart,
    cannot_copy: Arc<AtomicBool>,
}

impl PartCopy {
    /// If the server will not copy it, it is read and sent. That also reports a changed source.
    fn run(self, stop: &Stop) -> Result<Sent> {
        let Extent { blob, offset, length } = &self.run;
        if !self.cannot_copy.load(Relaxed) {
            let source = (blob, *offset..offset + length);
            match self.bucket.copy_part(&self.upload, self.number, source, || stop.check()) {
                Ok(tag) => return Ok(Sent { tag, ..Sent::default() }),
                Err(error) if error.kind == Kind::Interrupted => return Err(error),
                Err(_) => self.cannot_copy.store(true, Relaxed),
            }
        }
        let mut bytes = content::range(&content::stored(blob), *offset, *length);
        if *length <= LARGEST_HELD {
            bytes = content::bytes(bytes.read_vec(0, *length)?);
        }
        parts::send_one(&self.send, self.number, &bytes, stop)
    }
}

impl Uploader for BucketUploader {
    fn largest_file(&self) -> u64 {
        MOST_PARTS * LARGEST_PART
    }

    fn bytes_to_send(&self, content: &ContentRef) -> u64 {
        let sent = parts_of(content).filter(|(_, it)| self.run_to_copy(content, it).is_none());
        sent.map(|(_, range)| range.end - range.start).sum()
    }

    fn begin(
        &mut self,
        files: &mut [File],
        replacement: &Replacement,
        pulse: Pulse<'_>,
    ) -> Result<()> {
        let begun = Mutex::new(Vec::new());
        let begin = |file: &File| {
            if is_put_whole(file) {
                return Ok(String::new());
            }
            let upload = self.bucket.begin(&file.key)?;
            lock(&begun).push(upload.clone());
            Ok(upload.id)
        };
        let begin_all = || {
            self.publisher.look_ahead(files, replacement)?;
            map_overlapping(files, true, begin)
        };
        let tickets = self.bucket.retries().interruptibly(begin_all, pulse);
        self.publisher.uploads = std::mem::take(&mut lock(&begun));
        for (file, ticket) in files.iter_mut().zip(tickets?) {
            file.ticket = ticket;
        }
        Ok(())
    }

    fn send(&self, files: &mut [&mut File], progress: Progress<'_>) -> Result<()> {
        let (whole, mut files): (Vec<_>, Vec<_>) =
            files.iter_mut().partition(|it| is_put_whole(it));
        for file in whole {
            file.receipt =
                serde_json::json!(file.content.read_vec(0, file.content.len())?).to_string();
        }
        let contents = || files.iter().map(|file| &file.content);
        let mut senders =
            Senders::new(contents().map(|it| it.len()).sum(), parts::budget(contents()));
        let jobs = files.iter().map(|file| self.start(file, &mut senders, progress));
        let jobs = jobs.collect::<Result<Vec<_>>>()?;
        let sent = senders.finish(progress)?;
        for (file, jobs) in files.iter_mut().zip(jobs) {
            let tags: Vec<_> = jobs.into_iter().map(|job| &sent[job].tag).collect();
            file.receipt = serde_json::json!(tags).to_string();
        }
        Ok(())
    }

    fn publish(&mut self, files: &[File], replacement: &Replacement) -> Result<()> {
        self.publisher.publish(files, replacement)
    }

    fn abort(&mut self, replacement: &Replacement) -> Result<()> {
        self.publisher.undo(replacement)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_fit_the_limits_at_any_size() {
        let at_the_edges = [8 << 20, MOST_PARTS * (8 << 20), MOST_PARTS * LARGEST_PART - 1];
        for length in
            at_the_edges.into_iter().flat_map(|it| [it - 1, it, it + 1]).chain([1, 1 << 40])
        {
            let file = content::range(&content::bytes([]), 0, length);
            let parts: Vec<_> = parts_of(&file).map(|(_, range)| range).collect();
            let (last, others) = parts.split_last().unwrap();
            assert!(parts.len() <= 10_000 && parts[0].start == 0 && last.end == length);
            assert!(parts.windows(2).all(|pair| pair[0].end == pair[1].start));
            assert!(others.iter().all(|it| it.end - it.start >= 5 << 20));
            assert!(parts.iter().all(|it| it.end - it.start <= 4000 << 20));
        }
    }
}
