//! Edits that make a model into a GGUF, or that go through a GGUF's names.

mod comparable;
mod keys;
mod quantize;
mod restore;
mod through;
mod translate;

pub(crate) use self::comparable::comparable;
pub(crate) use self::quantize::{quantize, ready_to_write, with_imatrix};
pub(super) use self::restore::{for_operand, needs_names_of, with_names_of};
pub(super) use self::through::through_transformers;
pub(crate) use self::translate::translate;
