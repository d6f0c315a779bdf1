//! Content that is read in order, and costs as much for a little as for a lot.
//!
//! Any run of a transposed file takes a read for each column, so it is fetched in wide bands.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::checkpoint::content::{Content, Shared};
use crate::error::Result;

const BAND: u64 = 16 << 20;

pub(super) fn content(whole: Shared) -> Shared {
    Arc::new(Banded { whole, held: Mutex::default() })
}

struct Banded {
    whole: Shared,
    /// A band and its start. It is let go with its last byte, since a commit may have many of these.
    held: Mutex<Option<(u64, Vec<u8>)>>,
}

impl Content for Banded {
    fn len(&self) -> u64 {
        self.whole.len()
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let mut held = self.held.lock();
        while !buffer.is_empty() {
            let start = offset - offset % BAND;
            let band = match held.take().filter(|(at, _)| *at == start) {
                Some((_, band)) => band,
                None => self.whole.read_vec(start, BAND.min(self.len() - start))?,
            };
            let rest = &band[(offset - start) as usize..];
            let (now, later) = buffer.split_at_mut(rest.len().min(buffer.len()));
            now.copy_from_slice(&rest[..now.len()]);
            (offset, buffer) = (offset + now.len() as u64, later);
            *held = (now.len() < rest.len()).then_some((start, band));
        }
        Ok(())
    }
}
