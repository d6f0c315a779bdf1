//! A checkpoint or a tensor as the steps that made it, so that another process can make it again.
//!
//! That is how Python pickles one, and mounts one. docs/stored-formats.md has the format.

// Only Python makes plans. The command only follows them.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

mod node;
mod operation;
mod pin;
mod saved;

pub(crate) use self::saved::SavedPlan;
#[cfg(feature = "python")]
pub(crate) use self::{node::Plan, operation::Operation, saved::Secrets};
