//! Writing a checkpoint. A [format](format::Format) makes it into files, and a [sink](sink::Sink)
//! stores those so that all of them appear at once, or none.
//!
//! docs/design.md has the commit protocol.

mod byproducts;
pub(crate) mod changes;
mod convert;
pub(crate) mod disk;
pub(crate) mod files;
pub(crate) mod format;
pub(crate) mod in_place;
pub(crate) mod outcome;
mod packaging;
mod refusals;
pub(crate) mod sink;
pub(crate) mod spool;
pub(crate) mod target;
pub(crate) mod transaction;
pub(crate) mod workers;
#[cfg(feature = "python")]
pub(crate) mod writer;

pub use self::convert::SaveOptions;
#[cfg(all(feature = "python", feature = "remote"))]
pub(crate) use self::convert::do_task;
#[cfg(test)]
pub(crate) use self::convert::{Conversion, LocalConversion};
pub(crate) use self::convert::{Done, Opened, WrittenFile, conversion_to};
