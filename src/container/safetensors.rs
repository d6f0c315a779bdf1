//! A `.safetensors` file.

use std::sync::Arc;

use super::{Container, Probe};
use crate::checkpoint::{Checkpoint, Component, Layout, Origin, StoredIn, WeightsFile};
use crate::error::{Result, Unusable};
use crate::format::{header, sniff};
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

pub(super) struct Safetensors;

impl Container for Safetensors {
    fn open_file(&self, &Probe { file, label, .. }: &Probe<'_>) -> Option<Result<Checkpoint>> {
        Some(read(&content::stored(file), label).map(|checkpoint| {
            let metadata = checkpoint.metadata.clone();
            let conforms = checkpoint.warnings.is_empty();
            let files = vec![WeightsFile {
                conforms,
                ..WeightsFile::of(file, checkpoint.metadata.clone(), checkpoint.tensors.len())
            }];
            let layout = Layout::of(Component { files, metadata, ..Component::default() });
            let origin = Origin {
                as_safetensors: conforms.then(|| file.clone()),
                ..Origin::new(StoredIn::File(file.clone()), layout)
            };
            Checkpoint { origin, ..checkpoint }
        }))
    }
}

/// Reads the header of a whole `.safetensors` file, which messages call `label`.
pub(crate) fn read(whole: &ContentRef, label: &str) -> Result<Checkpoint> {
    let read = || {
        let start = whole.read_start(sniff::LENGTH)?;
        let length = header::length(&start, whole.len())?;
        let data = header::PREFIX + length;
        Ok((header::parse(&whole.read_vec(header::PREFIX, length)?, whole.len() - data)?, data))
    };
    let (header, data) = read().map_err(|error: Unusable| error.about(label))?;
    let tensors = header.entries.into_iter().map(|entry| {
        let content = content::range(whole, data + entry.start, entry.end - entry.start);
        (entry.name, Tensor { spec: entry.spec, content })
    });
    Ok(Checkpoint {
        metadata: header.metadata.map(Arc::new),
        tensors: tensors.collect(),
        warnings: header.warnings.iter().map(|warning| format!("{label} {warning}")).collect(),
        ..Checkpoint::empty()
    })
}
