//! One staged file: a base that is never written, and the edits that lie over it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use rangemap::RangeSet;

use crate::checkpoint::Checkpoint;
use crate::error::{Context, Error, Result};
use crate::format::{metadata, sidecar};
use crate::output::spool::record::{Base, FileHistory, StagedFile};
use crate::tensor::content::{self, Content, ContentRef, Extent, Visitor};

impl Base {
    pub fn content(&self, source: &Checkpoint) -> Result<ContentRef> {
        Ok(match self {
            Self::Tensor(name) => source.tensor(name)?.content.clone(),
            Self::Sidecar(name) => {
                content::bytes(sidecar::to_file(&source.tensor(name)?.spec, Some(name)))
            }
            Self::Metadata => content::bytes(metadata::to_file(source.metadata.as_deref())),
            Self::Text(text) => content::bytes(text.as_bytes()),
            Self::Companion => return Err(Error::errno(libc::ESTALE)),
            Self::Folder => return Err(Error::errno(libc::EISDIR)),
        })
    }
}

impl FileHistory {
    /// Whether this sidecar was written for `raw`, and did not just end up beside it.
    pub fn vouches_for(&self, raw: &Self) -> bool {
        match &self.partner {
            Some(partner) => raw.was.as_ref().is_some_and(|(name, _)| name == partner),
            None => self.written > raw.moved,
        }
    }

    pub fn write(&mut self, now: u64) {
        (self.written, self.partner) = (now, None);
    }
}

impl StagedFile {
    pub fn is_folder(&self) -> bool {
        self.base == Some(Base::Folder)
    }

    pub fn is_untouched_companion(&self) -> bool {
        matches!(self.base, Some(Base::Companion | Base::Folder)) && self.history.written == 0
    }

    /// Whether it has edits that would be trusted after a power cut.
    pub fn has_safe_edits(&self) -> bool {
        !self.edits.is_empty() && !self.unsynced && self.history.doubt.is_none()
    }

    /// Replaces this state with `later`, keeping the edits of both. Returns the previous history.
    pub fn advance(&mut self, later: Self) -> FileHistory {
        let earlier = std::mem::replace(self, later);
        let added = std::mem::replace(&mut self.edits, earlier.edits);
        if !added.is_empty() {
            Arc::make_mut(&mut self.edits).extend(added.iter().cloned());
        }
        self.resize(self.size);
        earlier.history
    }

    pub fn resize(&mut self, size: u64) {
        self.size = size;
        self.base_length = self.base_length.min(size);
        if self.edits.last().is_some_and(|edit| edit.end > size) {
            Arc::make_mut(&mut self.edits).remove(size..u64::MAX);
        }
    }
}

/// A staged file's bytes.
pub(super) struct Overlay {
    pub size: u64,
    pub base: ContentRef,
    pub edits: Arc<RangeSet<u64>>,
    pub path: PathBuf,
    /// The open data file. It is kept only while the staged file is open, since there can be more
    /// staged files than descriptors.
    pub handle: Option<Arc<File>>,
}

impl Content for Overlay {
    fn len(&self) -> u64 {
        self.size
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        for gap in
            self.edits.gaps(&(offset..offset + length)).filter(|gap| gap.start < self.base.len())
        {
            self.base.visit_inputs(gap.start, gap.end.min(self.base.len()) - gap.start, visitor);
        }
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let wanted = offset..offset + buffer.len() as u64;
        let within = |start: u64, end: u64| (start - offset) as usize..(end - offset) as usize;
        for gap in self.edits.gaps(&wanted) {
            let split = self.base.len().clamp(gap.start, gap.end);
            if split > gap.start {
                self.base.read_at(gap.start, &mut buffer[within(gap.start, split)])?;
            }
            buffer[within(split, gap.end)].fill(0);
        }
        if wanted.is_empty() || !self.edits.overlaps(&wanted) {
            return Ok(());
        }
        let open = || File::open(&self.path).map(Arc::new).context("open", &self.path);
        let handle = self.handle.clone().map_or_else(open, Ok)?;
        for edit in self.edits.overlapping(&wanted) {
            let start = edit.start.max(wanted.start);
            let end = edit.end.min(wanted.end);
            handle
                .read_exact_at(&mut buffer[within(start, end)], start)
                .context("read", &self.path)?;
        }
        Ok(())
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        let rest = Some(offset..self.base.len()).filter(|rest| !rest.is_empty())?;
        let gap = self.edits.gaps(&rest).next().filter(|gap| gap.start == offset)?;
        let extent = self.base.extent(offset)?;
        Some(Extent { length: extent.length.min(gap.end - offset), ..extent })
    }
}
