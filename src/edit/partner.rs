//! The other checkpoint that an edit mixes in.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use super::Findings;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};

type Open = Box<dyn FnOnce() -> Result<Arc<Checkpoint>> + Send>;

/// It is opened when it is first needed, since a daemon may open nothing before it has forked.
pub(crate) struct Partner {
    /// For messages.
    pub name: String,
    opened: LazyLock<Result<Arc<Checkpoint>>, Open>,
}

impl Partner {
    pub fn new(
        name: String,
        open: impl FnOnce() -> Result<Arc<Checkpoint>> + Send + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { name, opened: LazyLock::new(Box::new(open)) })
    }

    pub fn open(&self) -> Result<&Arc<Checkpoint>> {
        self.opened.as_ref().map_err(Error::clone)
    }

    /// Opens it, and passes on what there is to say of it.
    pub(super) fn open_noting(&self, findings: &mut Findings) -> Option<&Arc<Checkpoint>> {
        let opened = self.open().map_err(|error| findings.mistakes.push(error)).ok()?;
        findings.warnings.extend(opened.warnings.iter().cloned());
        Some(opened)
    }
}

/// Notes that `mixed` depends on the files of `partner`.
pub(super) fn record(mixed: &mut Checkpoint, partner: &Checkpoint) {
    let config = partner.companions.entries.iter().filter(|each| each.is_adapter_config());
    let config = config.filter_map(|each| each.content.clone()?.ok());
    let contents = partner.tensors.values().map(|tensor| tensor.content.clone()).chain(config);
    let mut seen: HashSet<_> = mixed.partners.iter().map(|it| Arc::as_ptr(it).addr()).collect();
    let blobs = contents.flat_map(|content| content.inputs()).map(|run| run.blob);
    Arc::make_mut(&mut mixed.partners)
        .extend(blobs.filter(|it| seen.insert(Arc::as_ptr(it).addr())));
}
