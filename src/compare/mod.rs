//! Comparing two checkpoints: which tensors pair up, and how their values differ.

pub(crate) mod companions;
mod matching;
pub(crate) mod renames;
pub(crate) mod report;
pub(crate) mod run;
pub(crate) mod summary;
pub(crate) mod values;
