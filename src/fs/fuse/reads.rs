//! Answering reads, and the scans that some of them wait for.

use std::collections::HashMap;

use fuser::{Errno, FileHandle, ReplyData};
use parking_lot::Mutex;

use super::callers::Slot;
use crate::error::Error;
use crate::fs::errno::answer;
use crate::fs::reader::Reader;

pub(super) struct Read {
    pub offset: u64,
    pub size: usize,
    pub reply: Slot<ReplyData>,
}

impl Read {
    pub fn serve(self, reader: &Reader) {
        if !self.reply.is_awaited() {
            return;
        }
        match (answer(|| reader.read(self.offset, self.size)), self.reply.take()) {
            (Ok(data), Some(reply)) => reply.data(data.bytes()),
            (Err(code), Some(reply)) => reply.error(Errno::from_i32(code)),
            (_, None) => return,
        }
        let _ = answer(|| {
            reader.read_ahead();
            Ok(())
        });
    }
}

/// The open files whose scan has been asked for, with the reads that wait for it. A scan belongs
/// to the file and not to a read, so a read that is interrupted and tried again loses no work.
#[derive(Default)]
pub(super) struct Scans(Mutex<HashMap<FileHandle, Vec<Read>>>);

impl Scans {
    /// Queues a read behind its file's scan. Returns true if the caller must start [`Scans::run`].
    pub fn join(&self, file: FileHandle, read: Read) -> bool {
        let mut scans = self.0.lock();
        let is_first = !scans.contains_key(&file);
        let reads = scans.entry(file).or_default();
        reads.retain(|read| read.reply.is_awaited());
        reads.push(read);
        is_first
    }

    pub fn run(&self, file: FileHandle, reader: &Reader) {
        let check = || {
            let is_open = self.0.lock().contains_key(&file);
            if is_open { Ok(()) } else { Err(Error::errno(libc::EINTR)) }
        };
        let content = &reader.content;
        let scanned = answer(|| {
            check().and_then(|()| content.prepare(0, content.len(), &mut |_, _| check()))
        });
        let reads = self.0.lock().remove(&file);
        for read in reads.unwrap_or_default() {
            match scanned {
                Ok(()) => read.serve(reader),
                Err(code) => {
                    if let Some(reply) = read.reply.take() {
                        reply.error(Errno::from_i32(code));
                    }
                }
            }
        }
    }

    pub fn stop(&self, file: FileHandle) {
        self.0.lock().remove(&file);
    }
}
