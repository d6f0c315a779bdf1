//! Files of settings, as Python's `configparser` reads them for the `aws` and `az` commands.
//!
//! Crates for INI files differ from it over capitals, quotes, comments and indented lines, and a
//! difference here means another identity or another server.

use std::collections::HashMap;
use std::path::Path;

use indexmap::IndexMap;

use crate::error::{Context, Error, Result};
use crate::text::shown;

/// Values by their keys, which are in lower case. A value may have several lines.
pub(super) type Section = HashMap<String, String>;
pub(super) type Sections = IndexMap<String, Section>;

/// Reads an INI file. A missing file has no sections.
pub(super) fn read(file: Option<&Path>) -> Result<Sections> {
    let Some(file) = file.filter(|file| file.is_file()) else { return Ok(Sections::new()) };
    let bytes = std::fs::read(file).context("read", file)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    // The line is not quoted, since it may hold a secret.
    parse(&text.replace("\r\n", "\n").replace('\r', "\n")).map_err(|(number, fault)| {
        Error::invalid(format!("line {number} of {} {fault}", shown(file)))
            .with_hint("repair that file")
    })
}

/// Parses INI text. An error is a line number and what is wrong with that line.
fn parse(text: &str) -> Result<Sections, (usize, &'static str)> {
    let mut sections = Sections::new();
    // The latest key and its indent. A line that is indented further continues its value.
    let mut open: Option<(String, usize)> = None;
    for (whole, number) in text.lines().zip(1..) {
        let line = whole.trim();
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        let indent = whole.len() - whole.trim_start().len();
        let section = sections.last_mut().map(|(_, section)| section);
        let continued = open.as_ref().filter(|(_, own)| indent > *own);
        if let Some((key, _)) = continued {
            if let Some(value) = section.and_then(|section| section.get_mut(key)) {
                value.extend(["\n", line]);
            }
        } else if let Some((name, _)) = line.strip_prefix('[').and_then(|it| it.rsplit_once(']')) {
            if sections.insert(name.to_owned(), Section::new()).is_some() {
                return Err((number, "repeats a section"));
            }
            open = None;
        } else {
            let section = section.ok_or((number, "comes before any [section]"))?;
            let (key, value) = line.split_once(['=', ':']).ok_or((number, "is not KEY = VALUE"))?;
            let key = key.trim().to_lowercase();
            if section.insert(key.clone(), value.trim().to_owned()).is_some() {
                return Err((number, "repeats a key"));
            }
            open = Some((key, indent));
        }
    }
    let defaults = sections.shift_remove("DEFAULT").unwrap_or_default();
    for section in sections.values_mut() {
        *section = defaults.clone().into_iter().chain(section.drain()).collect();
    }
    Ok(sections)
}
