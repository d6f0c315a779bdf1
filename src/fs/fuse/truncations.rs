//! Making a truncation wait for the reads of the source that its file has under way.
//!
//! The kernel waits for them anyway once it has our reply. By then its caller can no longer be
//! killed, and a listing of the folder can hang behind it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use fuser::INodeNo;
use parking_lot::Mutex;

/// A guard shared by one file's reads in flight. Dropping the last runs the waiting truncation.
#[derive(Default)]
pub(super) struct ReadsInFlight(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Drop for ReadsInFlight {
    fn drop(&mut self) {
        if let Some(truncate) = self.0.get_mut().take() {
            truncate();
        }
    }
}

#[derive(Default)]
pub(super) struct Truncations(Mutex<HashMap<INodeNo, Weak<ReadsInFlight>>>);

impl Truncations {
    /// Registers a read. Drop the returned guard once the read has been answered.
    pub fn begin_read(&self, file: INodeNo) -> Arc<ReadsInFlight> {
        let mut files = self.0.lock();
        files.get(&file).and_then(Weak::upgrade).unwrap_or_else(|| {
            files.retain(|_, reads| reads.strong_count() > 0);
            let reads = Arc::default();
            files.insert(file, Arc::downgrade(&reads));
            reads
        })
    }

    /// Runs `truncate` now, or after the reads that have begun. Later ones do not delay it.
    pub fn after_reads(&self, file: INodeNo, truncate: impl FnOnce() + Send + 'static) {
        let later = Arc::<ReadsInFlight>::default();
        let mut files = self.0.lock();
        files.retain(|_, reads| reads.strong_count() > 0);
        let earlier = files.insert(file, Arc::downgrade(&later));
        drop(files);
        let earlier = earlier.and_then(|reads| reads.upgrade()).unwrap_or_default();
        // If this truncation is interrupted, the next one still has to wait for the earlier reads.
        *earlier.0.lock() = Some(Box::new(move || {
            truncate();
            drop(later);
        }));
    }
}
