//! Pinning the data files that open previews read, so that they are not changed or removed.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

/// The data files that a preview reads.
#[derive(Clone)]
pub(crate) struct Claim {
    /// The generation of the directory that it was made of.
    pub generation: u64,
    pub(super) data: Arc<HashSet<u64>>,
}

/// While this exists, the data files of its claim stay as they are.
pub(crate) struct Hold(Claim);

#[derive(Default)]
pub(super) struct Holds(Vec<Weak<Hold>>);

impl Holds {
    fn live(&self) -> impl Iterator<Item = Arc<Hold>> {
        self.0.iter().filter_map(Weak::upgrade)
    }

    pub fn cover(&self, data: u64) -> bool {
        self.live().any(|hold| hold.0.data.contains(&data))
    }

    pub fn take(&mut self, claim: &Claim) -> Arc<Hold> {
        self.0.retain(|hold| hold.strong_count() > 0);
        let existing = self.live().find(|hold| Arc::ptr_eq(&hold.0.data, &claim.data));
        existing.unwrap_or_else(|| {
            let hold = Arc::new(Hold(claim.clone()));
            self.0.push(Arc::downgrade(&hold));
            hold
        })
    }
}
