//! What edits have done to a checkpoint since it was opened.

use std::collections::HashSet;
use std::sync::Arc;

use super::Checkpoint;
use super::quantized::QuantizedLayer;
use crate::error::Error;
use crate::storage::BlobRef;
use crate::tensor::overflow::{Overflow, Permit};

#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    /// The link to the checkpoint as it was opened. `None` if it is unedited.
    pub(super) lineage: Option<Arc<Lineage>>,
    pub overflows: Overflows,
    /// The files of the adapters and other checkpoints that edits have mixed into it.
    pub operand_files: Arc<Vec<BlobRef>>,
    /// What `--lora` and `--dequantize` have taken from configs, as text. Staged changes resume only
    /// while this is the same.
    pub settings_used: Arc<Vec<String>>,
    /// Why an edit's result, though its tensors are right, does not load as its config's model.
    pub unloadable: Option<Error>,
    /// Whether an edit has made it into a GGUF, or out of one. `None` if it is as it was opened.
    pub is_gguf: Option<bool>,
    /// The tensors that it had when an edit last made it a whole model in GGUF.
    pub whole_gguf: Option<Arc<Vec<String>>>,
    /// The checkpoint as `--like` left it, which later changes of its config are compared with.
    pub after_like: Option<Arc<Checkpoint>>,
    /// An importance matrix that no edit has used yet.
    pub imatrix: Option<Arc<Checkpoint>>,
    /// The layers that edits have quantized.
    pub quantized: Arc<Vec<QuantizedLayer>>,
    /// The metadata keys that an edit has set or removed. Every file gets them, whatever the first one had.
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

/// The tensors that edits round. Each edit has a list of its own, which later edits share.
#[derive(Clone, Debug, Default)]
pub(crate) struct Overflows(Vec<Arc<Vec<Arc<Overflow>>>>);

impl Overflows {
    /// Adds the tensor of this name.
    pub fn watch(&mut self, name: &str) -> Arc<Overflow> {
        let overflow = Overflow::of(name);
        self.push(overflow.clone());
        overflow
    }

    pub fn push(&mut self, overflow: Arc<Overflow>) {
        let mut own = self.0.pop_if(|list| Arc::strong_count(list) == 1).unwrap_or_default();
        Arc::make_mut(&mut own).push(overflow);
        self.0.push(own);
    }

    pub fn add(&mut self, other: &Self) {
        let known: HashSet<_> = self.0.iter().map(Arc::as_ptr).collect();
        self.0.extend(other.0.iter().filter(|list| !known.contains(&Arc::as_ptr(list))).cloned());
    }

    pub fn permit(&self) -> Permit {
        self.0.iter().flat_map(|list| &**list).cloned().collect()
    }
}
