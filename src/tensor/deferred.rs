//! Content whose exact offset is looked up lazily, such as an entry of a remote zip archive.

use std::sync::Arc;

use once_cell::race::OnceBox;

use super::content::{Content, ContentRef, Visitor};
use crate::error::Result;

/// The `length` bytes that `find` locates within `span`. For local content `find` runs at once. For
/// remote content it costs a request, so it waits for the first read.
pub(crate) fn deferred(
    span: ContentRef,
    length: u64,
    find: impl Fn() -> Result<ContentRef> + Send + Sync + 'static,
) -> Result<ContentRef> {
    if !span.is_fetched() {
        return find();
    }
    Ok(Arc::new(Deferred { span, length, find, found: OnceBox::new() }))
}

struct Deferred<F> {
    span: ContentRef,
    length: u64,
    find: F,
    found: OnceBox<ContentRef>,
}

impl<F> Deferred<F> {
    /// The part of `span` that must contain a range, assuming that the bytes are stored in order.
    fn around(&self, offset: u64, length: u64) -> (u64, u64) {
        let whole = self.span.len();
        let slack = self.span.len().saturating_sub(self.length);
        let start = offset.min(whole);
        (start, (length + slack).min(whole - start))
    }
}

// `extent` is always `None`: an index that is being read must not change, or wait for the network.
impl<F: Fn() -> Result<ContentRef> + Send + Sync> Content for Deferred<F> {
    fn len(&self) -> u64 {
        self.length
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.found.get_or_try_init(|| (self.find)().map(Box::new))?.read_at(offset, buffer)
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        let (start, _) = self.around(offset, length);
        self.span.cost(start, length.min(self.span.len() - start))
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        if let Some(content) = self.found.get().filter(|_| visitor.wants_checksums()) {
            return content.visit_inputs(offset, length, visitor);
        }
        let (start, length) = self.around(offset, length);
        self.span.visit_inputs(start, length, visitor);
    }
}
