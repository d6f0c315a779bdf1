//! The `.json` beside a raw file.

use serde::Deserialize;

use super::dtype::{Dtype, Spec};
use super::json::{self, NotString};
use super::names;
use crate::error::{Defect, Result};

fn members(spec: &Spec) -> String {
    let nbytes = spec.nbytes().unwrap_or_default();
    format!(r#""dtype": "{}", "shape": {:?}, "nbytes": {nbytes}"#, spec.dtype, spec.shape)
}

/// The text of a sidecar. It has the tensor's `name` only if the file name cannot give it.
pub(crate) fn to_file(spec: &Spec, name: Option<&str>) -> String {
    match name.filter(|name| names::is_truncated(&names::escape(name))) {
        Some(name) => format!("{{{}, \"name\": {}}}\n", members(spec), json::string(name)),
        None => format!("{{{}}}\n", members(spec)),
    }
}

/// A parsed sidecar. Its `nbytes` is ignored, since the raw file's size gives that.
pub(crate) struct Sidecar {
    pub dtype: Dtype,
    pub shape: Option<Vec<u64>>,
    pub name: Option<String>,
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Sidecar, Defect> {
    #[derive(Deserialize)]
    #[serde(expecting = "an object with a dtype and a shape")]
    struct Raw {
        dtype: String,
        shape: Option<NotString<json::Shape>>,
        name: Option<String>,
    }
    let NotString::<Raw>(raw) = json::parse(&json::decode(bytes)?)
        .map_err(|error| error.with_hint(r#"write it like {"dtype": "F32", "shape": [2, 3]}"#))?;
    let dtype = Dtype::from_spelling(&raw.dtype)?;
    Ok(Sidecar { dtype, shape: raw.shape.map(|NotString(shape)| shape.0.into()), name: raw.name })
}
