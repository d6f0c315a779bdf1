//! GGUF files, and the sets that a large one is split into.

use std::path::Path;
use std::sync::Arc;

use super::Format;
use crate::checkpoint::Checkpoint;
use crate::edit::{Findings, gguf::ready_to_write};
use crate::error::{Error, Result};
use crate::format::gguf::{MAGIC, SPLIT_COUNT, SPLIT_NUMBER, SPLIT_TENSORS, TRUE_SHAPE, ValueType};
use crate::format::gguf_values::{Value, push_text};
use crate::format::shard_name::ShardName;
use crate::gguf::in_file_order;
use crate::storage::name_of;
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};
use crate::text::{quoted, shown};

const VERSION: u32 = 3;
/// The limits of ggml.
const LONGEST_NAME: usize = 63;
const MOST_AXES: usize = 4;
const LARGEST_ALIGNMENT: u64 = 1 << 24;

pub(crate) struct Gguf;

type Pair<'a> = (&'a str, ContentRef);

impl Format for Gguf {
    fn is_file_name(&self, name: &str) -> bool {
        Path::new(name).extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf"))
    }

    fn holds_a_model(&self) -> bool {
        true
    }

    fn prepare(
        &self,
        checkpoint: &Arc<Checkpoint>,
        findings: &mut Findings,
    ) -> Result<Arc<Checkpoint>> {
        ready_to_write(checkpoint, findings)
    }

    fn check(&self, _: &Checkpoint) -> Result<()> {
        Ok(())
    }

    fn unloadable(&self, _: &Checkpoint, _: Option<u64>, _: Option<&Path>) -> Option<Error> {
        None
    }

    fn broken_set(&self, file: &Path, _: &Checkpoint) -> Option<Error> {
        ShardName::parse_any(&name_of(file)).is_some_and(|it| it.total > 1).then(|| {
            Error::invalid(format!("{} is one shard of a model", shown(file)))
                .with_hint("give another name")
        })
    }

    fn file(&self, checkpoint: &Checkpoint) -> Result<ContentRef> {
        file(checkpoint, keys(checkpoint)?, &tensors(checkpoint))
    }

    fn shards(&self, checkpoint: &Checkpoint, limit: u64) -> Result<Vec<ContentRef>> {
        let all = tensors(checkpoint);
        // The first shard has the keys, which can take many megabytes.
        let mut size = file(checkpoint, keys(checkpoint)?, &[])?.len();
        let mut shards = vec![Vec::new()];
        for &(name, tensor) in &all {
            let own = tensor.nbytes() + 128 + alignment(checkpoint)?;
            if size + own > limit && shards.last().is_some_and(|it| !it.is_empty()) {
                shards.push(Vec::new());
                size = 128;
            }
            size += own;
            shards.last_mut().into_iter().for_each(|last| last.push((name, tensor)));
        }
        let count = u16::try_from(shards.len()).map_err(|_| {
            Error::usage("a GGUF can have at most 65,535 shards")
                .with_hint("give a larger --max-shard-size")
        })?;
        let shard = |(tensors, number): (&Vec<_>, u16)| {
            let mut keys = keys(checkpoint)?;
            keys.retain(|(key, _)| number == 0 || *key == ALIGNMENT);
            let own = [
                (SPLIT_NUMBER, Value::from(number)),
                (SPLIT_COUNT, count.into()),
                (SPLIT_TENSORS, (all.len() as i32).into()),
            ];
            keys.extend(own.map(|(key, value)| (key, content::bytes(value.into_bytes()))));
            file(checkpoint, keys, tensors)
        };
        shards.iter().zip(0..).map(shard).collect()
    }
}

const ALIGNMENT: &str = "general.alignment";

fn alignment(checkpoint: &Checkpoint) -> Result<u64> {
    let given = checkpoint.metadata.as_ref().and_then(|all| all.get(ALIGNMENT));
    let alignment = given.map_or(Some(32), |text| text.parse::<u64>().ok());
    alignment.filter(|it| it.is_power_of_two() && *it <= LARGEST_ALIGNMENT).ok_or_else(|| {
        Error::invalid(format!("{ALIGNMENT} is not a power of two, up to {LARGEST_ALIGNMENT}"))
            .with_hint("remove it with --unset-metadata")
    })
}

/// The tensors of a source stay in their order.
fn tensors(checkpoint: &Checkpoint) -> Vec<(&str, &Tensor)> {
    if checkpoint.history.is_gguf.is_none() {
        return checkpoint.tensors().collect();
    }
    in_file_order(checkpoint).into_iter().map(|name| (name, &checkpoint.tensors[name])).collect()
}

/// Each key with its stored value. One that no edit has set keeps its very bytes.
fn keys(checkpoint: &Checkpoint) -> Result<Vec<Pair<'_>>> {
    let own = checkpoint
        .metadata()
        .filter(|(key, _)| ![SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS].contains(key));
    let stored = |(key, text)| {
        let known = checkpoint.origin.value_types.get(key);
        if let Some((_, stored)) =
            known.filter(|_| !checkpoint.history.keys_set.iter().any(|it| it == key))
        {
            return Ok((key, stored.clone()));
        }
        let kind = known.map_or_else(|| ValueType::guess(key, text), |(kind, _)| *kind);
        let value = Value::parse(text, kind).ok_or_else(|| {
            Error::invalid(format!(
                "the key {} has the type {kind}, and {} is none",
                quoted(key),
                quoted(text)
            ))
            .with_hint("write the value as JSON, as `safetfs info` shows it")
        })?;
        Ok((key, content::bytes(value.into_bytes())))
    };
    own.map(stored).collect()
}

fn file(
    checkpoint: &Checkpoint,
    keys: Vec<Pair<'_>>,
    tensors: &[(&str, &Tensor)],
) -> Result<ContentRef> {
    let alignment = alignment(checkpoint)?;
    let padding = |length: u64| {
        content::bytes(vec![0; (length.next_multiple_of(alignment) - length) as usize])
    };
    let counts = [tensors.len(), keys.len()].map(|count| (count as u64).to_le_bytes());
    let mut header =
        vec![content::bytes([MAGIC, &VERSION.to_le_bytes(), counts.as_flattened()].concat())];
    for (key, value) in keys {
        let mut name = Vec::new();
        push_text(&mut name, key);
        header.extend([content::bytes(name), value]);
    }
    let (mut listed, mut data, mut offset) = (Vec::new(), Vec::new(), 0_u64);
    for &(name, tensor) in tensors {
        list(checkpoint, (name, tensor), &mut listed)?;
        listed.extend(offset.to_le_bytes());
        offset += tensor.nbytes().next_multiple_of(alignment);
        data.extend([tensor.content.clone(), padding(tensor.nbytes())]);
    }
    header.push(content::bytes(listed));
    header.push(padding(header.iter().map(|part| part.len()).sum()));
    Ok(content::concat(header.into_iter().chain(data)))
}

/// Appends a tensor's name, shape and type.
fn list(checkpoint: &Checkpoint, (name, tensor): (&str, &Tensor), out: &mut Vec<u8>) -> Result<()> {
    let is_flat = checkpoint.value_type(&format!("{TRUE_SHAPE}{name}")).is_some()
        && tensor.elements().is_multiple_of(256);
    let flat = [tensor.elements() / 256, 256];
    let shape = if is_flat { &flat } else { tensor.shape() };
    // Programs other than llama.cpp have raised the limits, so what a source had can be kept.
    let is_as_opened =
        checkpoint.opened().is_gguf() && checkpoint.opened().tensors.contains_key(name);
    let fits = is_as_opened || (name.len() <= LONGEST_NAME && shape.len() <= MOST_AXES);
    let has_whole_rows = tensor.dtype().bytes_of(shape.last().copied().unwrap_or(1)).is_some();
    let kind = tensor.dtype().in_ggml().filter(|_| fits && has_whole_rows).ok_or_else(|| {
        Error::invalid(format!("GGUF cannot hold {}, which is {}", quoted(name), tensor.spec)).with_hint(format!(
            "it takes names of up to {LONGEST_NAME} bytes, {MOST_AXES} axes, and floats, signed integers or blocks"
        ))
    })?;
    push_text(out, name);
    out.extend((shape.len() as u32).to_le_bytes());
    out.extend(shape.iter().rev().flat_map(|size| size.to_le_bytes()));
    out.extend((kind as u32).to_le_bytes());
    Ok(())
}
