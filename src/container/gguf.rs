//! A GGUF file.

use std::sync::Arc;

use super::collection::Collection;
use super::{Container, Probe};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, Unusable};
use crate::format::cursor::Cursor;
use crate::format::gguf::{self, Header, TensorInfo};
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

pub(super) struct Gguf;

impl Container for Gguf {
    fn open_file(&self, Probe { file, start, label }: &Probe<'_>) -> Option<Result<Checkpoint>> {
        start.starts_with(gguf::MAGIC).then(|| {
            let found = read(&content::stored(file)).map_err(|unusable| unusable.about(label))?;
            let mut checkpoint = found.into_file(file, label);
            let components = &mut Arc::make_mut(&mut checkpoint.origin.layout).components;
            components.iter_mut().flat_map(|it| &mut it.files).for_each(|it| it.is_gguf = true);
            Ok(checkpoint)
        })
    }
}

pub(super) fn read(whole: &ContentRef) -> Result<Collection, Unusable> {
    let fetch = |offset, buffer: &mut [u8]| whole.read_at(offset, buffer);
    let mut cursor = Cursor::new(&fetch, whole.len(), "GGUF header");
    let Header { metadata, value_types, tensors } = gguf::parse(&mut cursor, whole.len())?;
    let mut found = Collection::new(whole.len());
    found.value_types.extend(value_types.into_iter().map(|(key, (kind, at))| {
        (key, (kind, content::range(whole, at.start, at.end - at.start)))
    }));
    for (key, value) in &metadata {
        found.add_value(key, value)?;
    }
    for TensorInfo { name, spec, offset } in tensors {
        let tensor = spec.map(|spec| match spec.nbytes() {
            Some(length @ 1..) => Tensor { content: content::range(whole, offset, length), spec },
            _ => Tensor { content: content::bytes([]), spec },
        });
        found.add(&name, tensor.map_err(|kind| format!("of the unknown ggml type {kind}")))?;
    }
    Ok(found)
}
