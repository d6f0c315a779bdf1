//! Content that has a checksum, such as an entry of a zip archive.
//!
//! Bytes are hashed as they are read, and the read that completes the content fails on a mismatch.
//! A job may leave bytes unhashed: a view covers only part of its storage, and kernel copies and
//! mappings bypass `read_at`. So a job ends with [`verify`], which reads the rest.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use indexmap::IndexMap;

use super::Tensor;
use super::checksum::Checksum;
use super::content::{self, Content, ContentRef, EditStep, Extent, Progress, Visitor};
use crate::error::Result;

/// Wraps `bytes` so that every read updates `checksum`.
pub(crate) fn checked(bytes: ContentRef, checksum: Arc<Checksum>) -> ContentRef {
    Arc::new(Checked { bytes, checksum, served: 0.into() })
}

struct Checked {
    bytes: ContentRef,
    checksum: Arc<Checksum>,
    /// The total length of all reads so far.
    served: AtomicU64,
}

impl Checked {
    fn read_gaps(&self) -> Result<()> {
        for gap in self.checksum.gaps() {
            let mut offset = gap.start;
            content::range(&self.bytes, gap.start, gap.end - gap.start).stream(|chunk| {
                self.checksum.update(offset, chunk)?;
                offset += chunk.len() as u64;
                Ok(())
            })?;
        }
        Ok(())
    }
}

impl Content for Checked {
    fn len(&self) -> u64 {
        self.bytes.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.bytes.read_at(offset, buffer)?;
        self.checksum.update(offset, buffer)?;
        // Short, scattered reads, such as those of a transpose, are not hashed. A mount cannot tell
        // when its reader is done, so read the gaps once the bytes served add up to the content's
        // length.
        let length = buffer.len() as u64;
        let before = self.served.fetch_add(length, Relaxed);
        if before < self.len() && before + length >= self.len() {
            self.read_gaps()?;
        }
        Ok(())
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        self.bytes.cost(offset, length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        if !visitor.wants_checksums() {
            self.bytes.visit_inputs(offset, length, visitor);
        } else if length > 0 {
            visitor.visit_checked(&self.bytes, &self.checksum, offset);
        }
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        self.bytes.extent(offset)
    }
}

/// Whether a slice of a tensor has all of the tensor's bytes verified.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Slices {
    /// Verify the whole tensor. Used for an output, which outlasts its source.
    Verified,
    /// Skip verification. Used for a reader, whose slice should cost no more than its size.
    Skipped,
}

/// A visitor that calls `F` with each checksummed input: its bytes, its checksum and an offset.
struct Finder<F>(Slices, F);

impl<F: FnMut(&ContentRef, &Arc<Checksum>, u64)> Visitor for Finder<F> {
    fn visit(&mut self, _: Extent) {}

    fn wants_checksums(&self) -> bool {
        true
    }

    fn visit_checked(&mut self, bytes: &ContentRef, checksum: &Arc<Checksum>, offset: u64) {
        (self.1)(bytes, checksum, offset);
    }

    fn enters(&mut self, step: EditStep) -> bool {
        self.0 == Slices::Verified || !step.is_slice
    }
}

/// Verifies every checksum under `contents`. Call it after reading them: it reads only the bytes
/// that have not been hashed yet.
pub(crate) fn verify<'a>(
    contents: impl IntoIterator<Item = &'a ContentRef>,
    slices: Slices,
    progress: Progress<'_>,
) -> Result<()> {
    let mut found = IndexMap::new();
    let mut finder = Finder(slices, |bytes: &ContentRef, checksum: &Arc<Checksum>, _| {
        found.entry(Arc::as_ptr(checksum)).or_insert_with(|| (bytes.clone(), checksum.clone()));
    });
    for content in contents {
        content.visit_inputs(0, content.len(), &mut finder);
    }
    if found.is_empty() {
        return Ok(());
    }
    let unread = content::concat(found.values().flat_map(|(bytes, checksum)| {
        let whole = checked(bytes.clone(), checksum.clone());
        let gaps = checksum.gaps().into_iter();
        gaps.map(move |gap| content::range(&whole, gap.start, gap.end - gap.start))
    }));
    let mut done = 0;
    unread.stream(|chunk| {
        done += chunk.len() as u64;
        progress(done, unread.len())
    })?;
    found.values().try_for_each(|(_, checksum)| checksum.check())
}

impl Tensor {
    /// Whether two stored tensors are equal. It reads neither if their checksums agree.
    pub(crate) fn is_copy_of(&self, other: &Self) -> Result<bool> {
        let [own, others] = [self, other].map(|tensor| {
            let mut found = Vec::new();
            let note = |_: &ContentRef, it: &Arc<Checksum>, at| found.push((it.expected(), at));
            tensor.content.visit_inputs(0, tensor.nbytes(), &mut Finder(Slices::Verified, note));
            found
        });
        Ok((self.spec == other.spec && !own.is_empty() && own == others) || self.equals(other)?)
    }
}

/// Updates the checksum of `plain` with bytes that were read directly from its extent, bypassing
/// its `read_at`.
pub(crate) fn note_read(plain: &ContentRef, offset: u64, read: &[u8]) -> Result<()> {
    let mut result = Ok(());
    let update = |_: &ContentRef, checksum: &Arc<Checksum>, at| result = checksum.update(at, read);
    plain.visit_inputs(offset, read.len() as u64, &mut Finder(Slices::Verified, update));
    result
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;
    use crate::format::dtype::{Dtype, Spec};
    use crate::load::fill;
    use crate::tensor::{array, records};

    const SIDE: u64 = 3000;

    /// A storage of zeros but for its last byte, and the count of the bytes that are read of it.
    fn storage(last: u8) -> (ContentRef, Arc<AtomicU64>) {
        let mut bytes = vec![0; (4 * SIDE * SIDE) as usize];
        let length = bytes.len() as u64;
        let checksum = Checksum::new(length, crc32fast::hash(&bytes), || Error::invalid("wrong"));
        bytes[length as usize - 1] = last;
        let bytes = content::bytes(bytes);
        let count = Arc::new(AtomicU64::new(0));
        let counter = count.clone();
        let counted = records::records(bytes.clone(), length, 1, move |offset, out| {
            counter.fetch_add(out.len() as u64, Relaxed);
            bytes.read_at(offset, out)
        });
        (checked(counted, checksum.into()), count)
    }

    fn load(tensor: &Tensor) -> Result<()> {
        let mut memory = vec![0_u8; tensor.nbytes() as usize];
        let job = (&tensor.content, memory.as_mut_ptr() as usize);
        // SAFETY: the memory has the tensor's length, and nothing else uses it.
        unsafe { fill::read(&[job], &mut |_, _| Ok(())) }
    }

    fn view(storage: &ContentRef, rows: u64, strides: [u64; 2]) -> Tensor {
        array::view(storage, Spec::new(Dtype::F32, [rows, SIDE]), 0, &strides, false).unwrap()
    }

    #[test]
    fn a_load_verifies_the_whole_storage_and_reads_it_once() {
        let tensors: [fn(&ContentRef) -> Tensor; 4] = [
            |storage| view(storage, SIDE, [SIDE, 1]).slice("...").unwrap(),
            |storage| view(storage, 1, [SIDE, 1]),
            |storage| view(storage, SIDE - 1, [SIDE, 1]).cast(Dtype::BF16, None),
            |storage| view(storage, SIDE, [1, SIDE]).cast(Dtype::F16, None),
        ];
        for tensor in tensors {
            let (whole, count) = storage(0);
            load(&tensor(&whole)).unwrap();
            // The edges of a transpose's tiles are too short to be hashed, and are read again.
            assert!((whole.len()..whole.len() * 101 / 100).contains(&count.load(Relaxed)));
            assert_eq!(load(&tensor(&storage(1).0)).unwrap_err().to_string(), "wrong");
        }
    }

    #[test]
    fn reading_all_of_a_transpose_in_order_verifies_it() {
        let tensor = view(&storage(1).0, SIDE, [1, SIDE]);
        let mut buffer = vec![0; 100 * 4 * SIDE as usize];
        let mut offsets = (0..tensor.nbytes()).step_by(buffer.len());
        let read = offsets.try_for_each(|offset| tensor.content.read_at(offset, &mut buffer));
        assert_eq!(read.unwrap_err().to_string(), "wrong");
    }

    #[test]
    fn a_slice_is_verified_only_for_an_output() {
        let (whole, count) = storage(1);
        let row = view(&whole, SIDE, [SIDE, 1]).slice("7").unwrap();
        load(&row.cast(Dtype::F16, None)).unwrap();
        assert_eq!(count.load(Relaxed), row.nbytes());
        verify([&row.content], Slices::Verified, &mut |_, _| Ok(())).unwrap_err();
    }
}
