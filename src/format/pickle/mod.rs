//! Python's pickles, as data.
//!
//! A pickle is a program that builds objects by calling whatever it names. Here a call is only
//! recorded, with its arguments, so nothing is ever imported or run.

mod machine;
pub(crate) mod numpy;
mod object;
pub(crate) mod plain;

pub(crate) use self::machine::parse;
pub(crate) use self::object::{Call, Id, Object, Pickle};
