//! Reading the JSON files that say what is where in a model's folder.

use serde::de::DeserializeOwned;

use crate::error::Result;
use crate::format::json::{self, NotString};
use crate::storage::Location;
use crate::tensor::content;

/// Parses a JSON file, or returns `None` if it does not exist.
pub(super) fn read<T: DeserializeOwned>(at: &Location) -> Result<Option<T>> {
    if at.is_missing() {
        return Ok(None);
    }
    let parsed = content::stored(&at.open()?).read_json(|bytes| json::parse(&json::decode(bytes)?));
    let NotString(value) = parsed.map_err(|unusable| unusable.about(at))?;
    Ok(Some(value))
}
