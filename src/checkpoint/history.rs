//! What edits have done to a checkpoint since it was opened.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Checkpoint;
use crate::storage::BlobRef;
use crate::text::NameList;

pub(crate) const AVOID_OVERFLOW: &str = "choose a dtype with more range, such as bf16, or leave those tensors out of the edit; \
     `safetfs check --values` finds infinity and NaN in what you mix in";

#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    /// The link to the checkpoint as it was opened. `None` if it is unedited.
    pub(super) lineage: Option<Arc<Lineage>>,
    pub overflows: Overflows,
    /// The files of the adapters and other checkpoints that edits have mixed into it.
    pub operand_files: Arc<Vec<BlobRef>>,
    /// What edits have taken from configs to compute its values, as text. Staged changes resume only
    /// while this is the same.
    pub settings_used: Arc<Vec<String>>,
    /// The metadata keys that an edit has set. Every file gets them, whatever the first one had.
    pub keys_set: Arc<Vec<String>>,
}

impl History {
    pub fn with_lineage_of(self, other: Self) -> Self {
        Self { lineage: other.lineage, ..self }
    }
}

/// How the tensors of an edited checkpoint follow from those that were opened.
#[derive(Debug)]
pub(super) struct Lineage {
    pub opened: Arc<Checkpoint>,
    /// For each tensor, its home: the position in `opened` of the first one that it is made from.
    /// That decides its shard. They are in ascending order, and tensors that have none come last.
    pub homes: Vec<Option<usize>>,
}

/// The names of the tensors that edits round, each with a flag that is set once a finite value that
/// was read has become infinite. Each edit has a list of its own, which later edits share.
#[derive(Clone, Debug, Default)]
pub(crate) struct Overflows(Vec<Arc<Vec<Watched>>>);

type Watched = (String, Arc<AtomicBool>);

impl Overflows {
    /// A new flag for the tensor of this name.
    pub fn watch(&mut self, name: &str) -> Arc<AtomicBool> {
        let mut own = self.0.pop_if(|list| Arc::strong_count(list) == 1).unwrap_or_default();
        let flag = Arc::make_mut(&mut own).push_mut((name.to_owned(), Arc::default())).1.clone();
        self.0.push(own);
        flag
    }

    /// The tensors in which an edit has so far turned a finite value into an infinity.
    pub fn so_far(&self) -> Option<NameList> {
        let all = self.0.iter().flat_map(|list| &**list);
        let names: NameList =
            all.filter(|(_, flag)| flag.load(Relaxed)).map(|(name, _)| name).collect();
        (!names.is_empty()).then_some(names)
    }

    pub fn warning(&self) -> Option<String> {
        let names = self.so_far()?;
        Some(format!("finite values became infinite in {names}: {AVOID_OVERFLOW}"))
    }
}
