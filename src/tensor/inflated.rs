//! Random access to deflated content.
//!
//! A deflate stream can only be decoded from its start. So the decoder's state is saved at regular
//! marks, and wherever a read has just ended. A read resumes from the nearest saved state before
//! its offset.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZFlush, MZStatus};

use super::checksum::Checksum;
use super::content::{Content, ContentRef, Visitor};
use crate::error::Result;
use crate::storage::per_process::{PerProcess, lock};

/// About how many marks an archive gets. Each takes 43 kB.
const MARKS: u64 = 512;
const LEAST_SPACING: u64 = 1 << 20;
/// How many decoder states from the ends of recent reads an archive keeps.
const RECENT: usize = 32;
const INPUT: u64 = 64 << 10;

/// The decoder cache that all deflate streams of one archive share.
pub(crate) struct Inflater {
    spacing: u64,
    streams: AtomicUsize,
    /// The decoder states at the ends of recent reads, each with the number of its stream.
    recent: PerProcess<Mutex<VecDeque<(usize, Decoder)>>>,
}

#[derive(Clone)]
struct Decoder {
    state: Box<InflateState>,
    consumed: u64,
    produced: u64,
}

impl Inflater {
    /// An inflater for streams whose uncompressed sizes add up to `total`.
    pub fn new(total: u64) -> Arc<Self> {
        let spacing = (total / MARKS).max(LEAST_SPACING);
        Arc::new(Self { spacing, streams: 0.into(), recent: PerProcess::new() })
    }

    /// The `length` uncompressed bytes of `deflated`. Every inflated byte updates `checksum`, even
    /// those skipped on the way to a read's offset.
    pub fn content(
        self: &Arc<Self>,
        deflated: ContentRef,
        length: u64,
        checksum: Arc<Checksum>,
    ) -> ContentRef {
        let shared = self.clone();
        let number = self.streams.fetch_add(1, Relaxed);
        let marks = PerProcess::new();
        Arc::new(Inflated { shared, number, deflated, length, checksum, marks })
    }
}

struct Inflated {
    shared: Arc<Inflater>,
    number: usize,
    deflated: ContentRef,
    length: u64,
    checksum: Arc<Checksum>,
    /// The decoder state at each multiple of the spacing, as far as any read has gone. The lock is
    /// held for a whole read, so that the next read can resume where that one ended.
    marks: PerProcess<Mutex<Vec<Decoder>>>,
}

impl Inflated {
    fn nearest(&self, marks: &[Decoder], offset: u64) -> Decoder {
        let recent = lock(self.shared.recent.get());
        let own = recent.iter().filter(|(number, _)| *number == self.number).map(|(_, it)| it);
        let passed = &marks[..marks.partition_point(|mark| mark.produced <= offset)];
        let before = own.filter(|each| each.produced <= offset).chain(passed.last());
        before.max_by_key(|each| each.produced).cloned().unwrap_or_else(|| Decoder {
            state: InflateState::new_boxed(DataFormat::Raw),
            consumed: 0,
            produced: 0,
        })
    }

    /// Inflates until `out` is full. `input` buffers compressed bytes that are not consumed yet.
    fn decode(&self, decoder: &mut Decoder, input: &mut Vec<u8>, out: &mut [u8]) -> Result<()> {
        let mut used = 0;
        let mut filled = 0;
        while filled < out.len() {
            if used == input.len() {
                let length = INPUT.min(self.deflated.len() - decoder.consumed);
                (*input, used) = (self.deflated.read_vec(decoder.consumed, length)?, 0);
            }
            let step =
                inflate(&mut decoder.state, &input[used..], &mut out[filled..], MZFlush::None);
            (used, filled) = (used + step.bytes_consumed, filled + step.bytes_written);
            decoder.consumed += step.bytes_consumed as u64;
            let can_go_on =
                step.status == Ok(MZStatus::Ok) && step.bytes_consumed + step.bytes_written > 0;
            if step.status.is_err() || (filled < out.len() && !can_go_on) {
                return Err(self.checksum.mismatch());
            }
        }
        input.drain(..used);
        self.checksum.update(decoder.produced, out)?;
        decoder.produced += out.len() as u64;
        Ok(())
    }

    /// Estimates the offset and length of the compressed bytes behind a range.
    fn share(&self, offset: u64, length: u64) -> (u64, u64) {
        super::records::share_of(&*self.deflated, self.length, offset, length)
    }
}

impl Content for Inflated {
    fn len(&self) -> u64 {
        self.length
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let mut marks = lock(self.marks.get());
        let mut decoder = self.nearest(&marks, offset);
        let end = offset + buffer.len() as u64;
        let mut input = Vec::new();
        let mut skipped = Vec::new();
        while decoder.produced < end {
            let at = decoder.produced;
            let next_mark = (marks.len() as u64 + 1) * self.shared.spacing;
            let out = if at < offset {
                skipped.resize((offset.min(next_mark) - at).min(4 * INPUT) as usize, 0);
                &mut skipped[..]
            } else {
                &mut buffer[(at - offset) as usize..(end.min(next_mark) - offset) as usize]
            };
            self.decode(&mut decoder, &mut input, out)?;
            marks.extend((decoder.produced == next_mark).then(|| decoder.clone()));
        }
        let mut recent = lock(self.shared.recent.get());
        recent.truncate(RECENT - 1);
        recent.push_front((self.number, decoder));
        // A read may be served without touching the file, so check that the file is unchanged.
        drop(recent);
        self.deflated.check_unchanged()
    }

    // Inflating takes several times as long as copying, and so does getting to the first byte.
    fn cost(&self, offset: u64, length: u64) -> u64 {
        let (start, deflated) = self.share(offset, length);
        self.deflated.cost(start, deflated).max(LEAST_SPACING) + length
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        let (start, length) = self.share(offset, length);
        self.deflated.visit_inputs(start, length, visitor);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;
    use crate::tensor::{content, records};

    #[test]
    fn any_range_in_any_order() {
        let mut random = fastrand::Rng::with_seed(1);
        let plain: Vec<u8> = (0..3_500_000).map(|n| random.u8(..=(n >> 18) as u8)).collect();
        let deflated = content::bytes(miniz_oxide::deflate::compress_to_vec(&plain, 1));
        let length = plain.len() as u64;
        let checksum = crc32fast::hash(&plain);
        let open = |deflated, checksum| {
            let checksum = Checksum::new(length, checksum, || Error::invalid("damaged"));
            Inflater::new(length).content(deflated, length, checksum.into())
        };
        let inflated = open(deflated.clone(), checksum);
        for _ in 0..100 {
            let start = random.usize(..plain.len());
            let count = random.usize(..=(1 << random.clone().u32(..22)).min(plain.len() - start));
            assert!(
                inflated.read_vec(start as u64, count as u64).unwrap() == plain[start..][..count]
            );
        }
        assert!(inflated.read_vec(0, length).unwrap() == plain);
        assert!(open(deflated.clone(), !checksum).read_vec(length - 1, 1).is_err());
        assert!(open(content::range(&deflated, 0, 1000), checksum).read_vec(0, length).is_err());
    }

    #[test]
    fn a_child_reads_though_it_was_forked_in_the_middle_of_a_read() {
        let plain = b"forked".repeat(1000);
        let length = plain.len() as u64;
        let deflated = content::bytes(miniz_oxide::deflate::compress_to_vec(&plain, 1));
        let parent = std::process::id();
        let barrier = Arc::new(std::sync::Barrier::new(2));
        let in_read = barrier.clone();
        let stalling = records::records(deflated.clone(), deflated.len(), 1, move |offset, out| {
            if std::process::id() == parent {
                in_read.wait();
                in_read.wait();
            }
            deflated.read_at(offset, out)
        });
        let checksum = Checksum::new(length, crc32fast::hash(&plain), || Error::invalid("damaged"));
        let inflated = Inflater::new(length).content(stalling, length, checksum.into());
        let is_right = || inflated.read_vec(0, length).is_ok_and(|read| read == plain);
        std::thread::scope(|scope| {
            scope.spawn(|| assert!(is_right()));
            barrier.wait();
            let child_is_right = crate::storage::per_process::holds_in_a_child(is_right);
            barrier.wait();
            assert!(child_is_right);
        });
    }
}
