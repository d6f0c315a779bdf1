//! The metadata of several files as one.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::format::json;
use crate::format::members::Members;
use crate::format::metadata::{BY_TENSOR, Metadata};
use crate::format::string_map::StringMap;
use crate::text::NameList;

/// Merges the metadata of `parts`. On a conflict the first value wins, and a warning names the
/// files.
pub(super) fn of(parts: &[Checkpoint]) -> (Option<Arc<Metadata>>, Option<String>) {
    let mut all =
        parts.iter().zip(0_usize..).filter_map(|(part, n)| Some((part.metadata.as_ref()?, n)));
    let Some((first, first_number)) = all.next() else { return (None, None) };
    let mut merged = first.clone();
    let mut conflicts = StringMap::default();
    let mut files = BTreeSet::new();
    // Each part that added keys, with how many the merged metadata had before.
    let mut givers = vec![(0, first_number)];
    let by_tensor = all.clone().next().and_then(|_| joined_by_tensor(parts));
    for (metadata, number) in all {
        givers.push((merged.len(), number));
        for (key, value) in metadata.iter() {
            match merged.get(key) {
                None => drop(Arc::make_mut(&mut merged).insert(key, value)),
                Some(kept) if kept == value || (key == BY_TENSOR && by_tensor.is_some()) => {}
                Some(_) => {
                    conflicts.insert(key, "");
                    files.insert(number);
                }
            }
        }
    }
    if let Some(joined) = by_tensor {
        Arc::make_mut(&mut merged).insert(BY_TENSOR, joined);
    }
    if conflicts.is_empty() {
        return (Some(merged), None);
    }
    let places = merged.iter().zip(0..).filter(|((key, _), _)| conflicts.get(key).is_some());
    files.extend(places.map(|(_, place)| givers[givers.partition_point(|g| g.0 <= place) - 1].1));
    let files: NameList = files.into_iter().map(|number: usize| label(&parts[number])).collect();
    let keys: NameList = conflicts.iter().map(|(key, _)| key).collect();
    let warning = format!("the files disagree on metadata; the first counts: {keys} (in {files})");
    (Some(merged), Some(warning))
}

/// Merges the JSON objects that the parts have under `BY_TENSOR`. `None` if no part has the key, a
/// value is not an object, or two of them conflict.
fn joined_by_tensor(parts: &[Checkpoint]) -> Option<String> {
    let mut values = parts.iter().filter_map(|part| part.metadata.as_ref()?.find(BY_TENSOR));
    let mut joined = Members::parse(values.next()?)?;
    for value in values {
        for (name, member) in &Members::parse(value)? {
            if joined.insert(name, member).is_some_and(|earlier| earlier != member) {
                return None;
            }
        }
    }
    let members = joined.iter().map(|(name, member)| format!("{}:{member}", json::string(name)));
    Some(format!("{{{}}}", members.collect::<Vec<_>>().join(",")))
}

fn label(part: &Checkpoint) -> String {
    let file = part.origin.index().or(part.origin.files().first());
    file.map_or_else(|| "a folder of raw files".to_owned(), |file| file.location().to_string())
}
