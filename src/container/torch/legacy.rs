//! The format of torch before 1.6: five pickles, and then each storage after its length.

use std::collections::HashMap;

use super::tensors::{Storage, Tensors, damaged};
use super::walk::walk;
use crate::checkpoint::Checkpoint;
use crate::container::collection::{Collection, name_after};
use crate::container::{Container, Probe};
use crate::error::{Defect, Result, Unusable};
use crate::format::cursor::{Cursor, FINISH_THE_COPY};
use crate::format::pickle::{self, Pickle};
use crate::tensor::content::{self, ContentRef};
use crate::tensor::deferred::deferred;
use crate::text::quoted;

/// The magic number in the first pickle, with its opcode and length.
const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// Protocol 1 has no first opcode of its own, and writes that number as text.
const MAGIC_AS_TEXT: &[u8] = b"L119547037146038801333356L\n";
const VERSION: u64 = 1001;
/// The size in bytes of the element count before each storage.
const COUNT: u64 = 8;

pub(in crate::container) struct Legacy;

impl Container for Legacy {
    fn open_file(&self, Probe { file, start, label }: &Probe<'_>) -> Option<Result<Checkpoint>> {
        // From protocol 4 on, the length of a frame comes first.
        let has_magic = |at| start.get(at..).is_some_and(|rest: &[u8]| rest.starts_with(MAGIC));
        let is_binary = start.first() == Some(&0x80) && (has_magic(2) || has_magic(11));
        (is_binary || start.starts_with(MAGIC_AS_TEXT)).then(|| {
            let found = read(&content::stored(file), &name_after(file), label);
            Ok(found.map_err(|unusable| unusable.about(label))?.into_file(file, label))
        })
    }
}

/// Collects the tensors of a legacy file. `name` is used if the file holds one unnamed tensor.
pub(in crate::container) fn read(
    whole: &ContentRef,
    name: &str,
    label: &str,
) -> Result<Collection, Unusable> {
    let fetch = |offset, buffer: &mut [u8]| whole.read_at(offset, buffer);
    let mut cursor = Cursor::new(&fetch, whole.len(), "pickle");
    pickle::parse(&mut cursor)?;
    if pickle::parse(&mut cursor).map(|version| version.count(version.root))? != Some(VERSION) {
        return Err(damaged("its version is not known").into());
    }
    // This pickle describes the saving machine. The data is little-endian regardless.
    pickle::parse(&mut cursor)?;
    let (pickle, keys) = (pickle::parse(&mut cursor)?, pickle::parse(&mut cursor)?);
    let storages = storages(whole, cursor.position(), (&pickle, &keys), label)?;
    let find = |storage: &Storage<'_>| {
        let lacking = || damaged(format_args!("it lacks the storage {}", quoted(storage.key)));
        Ok(storages.get(storage.key).cloned().ok_or_else(lacking)?)
    };
    let mut found = Collection::of_torch(whole.len());
    walk(&Tensors::new(&pickle, &find, false), &mut found, "", name).map(|()| found)
}

/// Locates each storage's bytes. Storages are consecutive from `offset`, in the order of `keys`.
fn storages<'a>(
    whole: &ContentRef,
    mut offset: u64,
    (pickle, keys): (&'a Pickle, &Pickle),
    label: &str,
) -> Result<HashMap<&'a str, ContentRef>, Unusable> {
    let described = pickle.persistent_ids().filter_map(|id| Storage::of(pickle, id));
    let mut described: HashMap<_, _> = described.map(|storage| (storage.key, storage)).collect();
    let mut places = Vec::new();
    for &key in keys.sequence(keys.root).ok_or_else(|| damaged("it lists no storages"))? {
        let storage = keys.text(key).and_then(|key| described.remove(key));
        let storage = storage.ok_or_else(|| damaged("it lists a storage of no known type"))?;
        let length = storage.count.saturating_mul(storage.width);
        places.push((storage, offset, length));
        offset = offset.saturating_add(COUNT).saturating_add(length);
    }
    if offset > whole.len() {
        let message = format!("is truncated: {} bytes missing", offset - whole.len());
        return Err(Defect::new(message).with_hint(FINISH_THE_COPY).into());
    }
    let open = |(Storage { key, count, .. }, offset, length): (Storage<'a>, u64, u64)| {
        let span = content::range(whole, offset, COUNT + length);
        let label = label.to_owned();
        let stored = span.clone();
        let find = move || {
            if stored.read_vec(0, COUNT)? != count.to_le_bytes() {
                return Err(damaged("a storage is not as long as its pickle says").about(&label));
            }
            Ok(content::range(&stored, COUNT, length))
        };
        Ok((key, deferred(span, length, find)?))
    };
    places.into_iter().map(open).collect()
}
