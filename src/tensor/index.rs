//! The INDEX of a slice path: NumPy's basic indexing, without the brackets.

use std::num::IntErrorKind;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::text::quoted;

/// One comma-separated item of an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Item {
    At(i64),
    Range {
        start: Option<i64>,
        stop: Option<i64>,
        step: Option<i64>,
    },
    Ellipsis,
    /// Python's `None`, which has no spelling in a path.
    NewAxis,
}

impl Item {
    pub const WHOLE: Self = Self::Range { start: None, stop: None, step: None };
}

pub(crate) fn parse(text: &str) -> Result<Vec<Item>> {
    if text == "all" {
        return Ok(Vec::new());
    }
    // `0,` is a tuple of one in Python.
    let items = text.strip_suffix(',').unwrap_or(text).split(',');
    items.map(item).collect::<Option<_>>().ok_or_else(|| {
        Error::bad_slice(format!("{} is not an index", quoted(text)))
            .with_hint("write it as in NumPy, without brackets: 0:4, -1, :,8:16, ::2, ...,0 or all")
    })
}

fn item(text: &str) -> Option<Item> {
    let bound = |text: &str| if text.is_empty() { Some(None) } else { integer(text).map(Some) };
    Some(match text.split(':').map(|part| part.trim_matches(' ')).collect::<Vec<_>>()[..] {
        ["..."] => Item::Ellipsis,
        [at] => Item::At(integer(at)?),
        [start, stop] => Item::Range { start: bound(start)?, stop: bound(stop)?, step: None },
        [start, stop, step] => {
            Item::Range { start: bound(start)?, stop: bound(stop)?, step: bound(step)? }
        }
        _ => return None,
    })
}

/// Parses an integer, saturating on overflow as Python does for the bounds of a slice.
fn integer(text: &str) -> Option<i64> {
    let is_digits = text.trim_start_matches(['+', '-']).bytes().all(|byte| byte.is_ascii_digit());
    match text.parse::<i64>().map_err(|error| *error.kind()) {
        Ok(value) => Some(value),
        Err(IntErrorKind::PosOverflow) if is_digits => Some(i64::MAX),
        Err(IntErrorKind::NegOverflow) if is_digits => Some(i64::MIN),
        Err(_) => None,
    }
}
