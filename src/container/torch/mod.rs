//! What `torch.save` writes: a pickle that describes views, and the storages that they look into.

mod legacy;
mod pieces;
mod tensors;
mod walk;

use std::cell::RefCell;
use std::collections::HashMap;

pub(super) use self::legacy::Legacy;
#[cfg(any(test, fuzzing))]
pub(super) use self::legacy::read as read_legacy;
pub(super) use self::tensors::dtype_named;
use self::tensors::{Storage, Tensors, damaged};
use super::collection::Collection;
use super::zip::Archive;
use crate::error::Unusable;
use crate::format::cursor::Cursor;
use crate::format::pickle::{self, Pickle};
use crate::tensor::checked::{Slices, verify};
use crate::tensor::content::ContentRef;
use crate::text::quoted;

const PICKLE: &str = "data.pkl";

/// The archive's top-level folder, with its slash. torch names it after the file as it was saved.
fn root_of(archive: &Archive) -> Option<&str> {
    let mut roots = archive.names().filter_map(|name| name.strip_suffix(PICKLE));
    roots.find(|root| root.find('/').map_or(root.is_empty(), |slash| slash + 1 == root.len()))
}

pub(super) fn is_in(archive: &Archive) -> bool {
    root_of(archive).is_some()
}

/// Adds an archive's tensors and values to `found` under the prefix `path`, which may be empty.
/// `name` is used for a lone unnamed tensor.
pub(super) fn read_archive(
    archive: &Archive,
    (found, path): (&mut Collection, &str),
    name: &str,
) -> Result<(), Unusable> {
    let root = root_of(archive).ok_or_else(|| damaged("it has no data.pkl"))?;
    let order = archive.entry(&format!("{root}byteorder"))?;
    let order = order.map(|order| order.read_start(16)).transpose()?;
    let is_big_endian = match order.as_deref() {
        None | Some(b"little") => false,
        Some(b"big") => true,
        Some(_) => return Err(damaged("its byte order is neither little nor big").into()),
    };
    // TorchScript keeps the weights of a frozen model among its constants.
    for (part, path) in [("data", path), ("constants", "constants")] {
        let Some(pickle) = pickle_in(archive, &format!("{root}{part}.pkl"))? else { continue };
        if part == "constants" && pickle.sequence(pickle.root).is_some_and(<[_]>::is_empty) {
            continue;
        }
        let opened = RefCell::new(HashMap::<String, ContentRef>::new());
        let find = |storage: &Storage<'_>| {
            if let Some(known) = opened.borrow().get(storage.key) {
                return Ok(known.clone());
            }
            let entry = archive.entry(&format!("{root}{part}/{}", storage.key))?;
            let entry = entry
                .ok_or_else(|| damaged(format!("it lacks the storage {}", quoted(storage.key))))?;
            opened.borrow_mut().insert(storage.key.to_owned(), entry.clone());
            Ok(entry)
        };
        walk::walk(&Tensors::new(&pickle, &find, is_big_endian), found, path, name)?;
    }
    Ok(archive.check_other_entries()?)
}

fn pickle_in(archive: &Archive, name: &str) -> Result<Option<Pickle>, Unusable> {
    let Some(entry) = archive.entry(name)? else { return Ok(None) };
    let fetch = |offset, buffer: &mut [u8]| entry.read_at(offset, buffer);
    let mut cursor = Cursor::new(&fetch, entry.len(), "pickle");
    cursor.check_room(entry.len())?;
    let pickle = pickle::parse(&mut cursor)?;
    verify([&entry], Slices::Verified, &mut |_, _| Ok(()))?;
    Ok(Some(pickle))
}
