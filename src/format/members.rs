//! A JSON object whose members are kept as they are written.

use serde_json::value::RawValue;

use super::json::{self, Collected, Collector, NotString};
use super::string_map::StringMap;
use crate::error::Defect;

/// The members of an object, as JSON text.
#[derive(Default)]
pub(crate) struct Members(pub StringMap);

impl<'de> Collector<'de> for Members {
    type Value = &'de RawValue;

    fn add(&mut self, key: &str, value: &RawValue) -> Result<(), Defect> {
        self.0.insert(key, json::compact(value.get()));
        Ok(())
    }
}

impl Members {
    /// Parses the members of `text`. `None` unless it is a JSON object.
    pub fn parse(text: &str) -> Option<StringMap> {
        let NotString(Collected::<Self>(members)) = json::parse(text).ok()?;
        Some(members.ok()?.0.compacted())
    }
}
