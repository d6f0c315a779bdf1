//! A tokenizer's chat templates.

use std::collections::BTreeMap;
use std::path::Path;

use super::files::Files;
use crate::error::Result;
use crate::format::gguf_values::Texts;
use crate::format::tokenizer_files::{SETTINGS, TEMPLATES};
use crate::gguf::description::Keys;

pub(crate) const TEMPLATE: &str = "tokenizer.chat_template";
const DEFAULT: &str = "default";

pub(crate) fn keys(files: &Files<'_>) -> Result<Keys> {
    let mut all = by_name(files)?;
    let mut keys =
        Keys::from_iter(all.remove(DEFAULT).map(|text| (TEMPLATE.into(), text.as_str().into())));
    let mut names = Texts::default();
    for (name, text) in &all {
        let name = name.replace(|it: char| !it.is_ascii_alphanumeric(), "_");
        keys.insert(format!("{TEMPLATE}.{name}"), text.as_str().into());
        names.push(&name);
    }
    keys.extend((!all.is_empty()).then(|| (format!("{TEMPLATE}s"), names.into())));
    Ok(keys)
}

/// The templates by name, from whichever files a tokenizer would take them.
pub(crate) fn by_name(files: &Files<'_>) -> Result<BTreeMap<String, String>> {
    // Python reads text with any line ending as if it had Unix's.
    let read = |path: &str| files.text(path, |text| Ok(text.replace("\r\n", "\n")));
    let mut all = BTreeMap::from_iter(read(TEMPLATES[0])?.map(|text| (DEFAULT.to_owned(), text)));
    for path in &files.templates {
        let name = Path::new(path).file_stem().unwrap_or_default().to_string_lossy();
        all.extend(read(path)?.map(|text| (name.into_owned(), text)));
    }
    for file in [TEMPLATES[1], SETTINGS] {
        if all.is_empty() {
            let settings = files.settings(file)?;
            let given = &settings["chat_template"];
            all.extend(given.as_str().map(|text| (DEFAULT.to_owned(), text.to_owned())));
            all.extend(given.as_array().into_iter().flatten().filter_map(|it| {
                Some((it["name"].as_str()?.to_owned(), it["template"].as_str()?.to_owned()))
            }));
        }
    }
    Ok(all)
}
