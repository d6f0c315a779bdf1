//! The `.json` beside a raw file.

use super::dtype::Spec;
use super::{json, names};

/// The members that a sidecar and an entry of `index.json` share.
pub(crate) fn members(spec: &Spec) -> String {
    let nbytes = spec.nbytes().unwrap_or_default();
    format!(r#""dtype": "{}", "shape": {:?}, "nbytes": {nbytes}"#, spec.dtype, spec.shape)
}

/// The text of a sidecar. It has the tensor's `name` only if the file name cannot give it.
pub(crate) fn to_file(spec: &Spec, name: Option<&str>) -> String {
    match name.filter(|name| names::is_cut(&names::escape(name))) {
        Some(name) => format!("{{{}, \"name\": {}}}\n", members(spec), json::string(name)),
        None => format!("{{{}}}\n", members(spec)),
    }
}
