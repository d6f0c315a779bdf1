//! The trees that `preview/` has shown. Each is made when it is first looked at and never changes,
//! so the kernel may cache all of it. Only the names in `preview/` itself are asked for each time.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::tree::{MAX_TREES, Tree};
use crate::error::{Error, Result};
use crate::staging::{Claim, Hold, Staging};

#[derive(Default)]
pub(super) struct Previews {
    /// Held while a preview is built, which reads the spool.
    making: Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    latest: Option<(Arc<Tree>, Claim)>,
    /// The previews by number. An old one lives for as long as one of its files is open.
    all: HashMap<u32, Weak<Tree>>,
}

/// Keeps the files of a preview as they are.
#[derive(Clone)]
pub(super) struct PreviewGuard {
    _tree: Arc<Tree>,
    _hold: Arc<Hold>,
}

impl Previews {
    /// The preview of all that has been staged over `mounted` up to this call.
    pub fn current(&self, mounted: &Tree, staging: &Staging) -> Result<Arc<Tree>> {
        let generation = staging.generation();
        let _making = self.making.lock();
        let number = match &self.state.lock().latest {
            Some((tree, claim)) if claim.generation >= generation => return Ok(tree.clone()),
            latest => latest.as_ref().map_or(1, |(tree, _)| tree.number + 1),
        };
        if number >= MAX_TREES {
            return Err(Error::errno(libc::EOVERFLOW).with_hint("mount again for more previews"));
        }
        let preview = staging.preview()?;
        let tree = Arc::new(mounted.previewing(number, preview.result));
        let mut state = self.state.lock();
        state.all.retain(|_, tree| tree.strong_count() > 0);
        state.all.insert(number, Arc::downgrade(&tree));
        let earlier = state.latest.replace((tree.clone(), preview.claim));
        drop((state, earlier));
        Ok(tree)
    }

    /// The preview tree `number`. If it is gone, `ESTALE` makes the kernel look the path up again.
    pub fn get(&self, number: u32) -> Result<Arc<Tree>> {
        let tree = self.state.lock().all.get(&number).and_then(Weak::upgrade);
        tree.ok_or_else(|| Error::errno(libc::ESTALE))
    }

    pub fn keep(&self, number: u32, staging: &Staging) -> Result<PreviewGuard> {
        let latest = self.state.lock().latest.clone().filter(|(tree, _)| tree.number == number);
        let (tree, claim) = latest.ok_or_else(|| Error::errno(libc::ESTALE))?;
        Ok(PreviewGuard { _tree: tree, _hold: staging.hold(&claim)? })
    }
}
