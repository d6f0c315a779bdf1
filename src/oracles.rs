//! What must hold for any input, shared by the property tests and the fuzz targets.

use std::collections::HashMap;
use std::path::Component;

use crate::format::dtype::{Dtype, Spec};
use crate::format::shard_index;
use crate::gguf::tokenizer;
use crate::tensor::index::{self, Item};
use crate::tensor::{Tensor, content};

/// Whatever opens as a pickle, a zip archive or GGUF has tensors of the right size. Reading and
/// decoding them may fail, but never panics.
pub fn container(file: &[u8]) {
    for checkpoint in crate::container::read_as_any(&content::bytes(file)) {
        for (_, tensor) in checkpoint.tensors().take(50) {
            assert_eq!(tensor.spec.nbytes(), Some(tensor.nbytes()));
            let values = tensor.decoded().content;
            let length = values.len().min(2000);
            for offset in [0, values.len() - length] {
                let _ = values.read_vec(offset, length);
            }
        }
    }
}

/// Any tokenizer gives keys that can be read back, or an error. `input` is up to three files, with
/// `\xff\xff` between: `tokenizer.json`, `tokenizer_config.json` and `tokenizer.model`.
pub fn tokenizer(input: &[u8]) {
    let mut contents = vec![Vec::new()];
    for run in input.chunk_by(|one, next| (*one == 0xff) == (*next == 0xff)) {
        match run {
            [0xff, 0xff] => contents.push(Vec::new()),
            _ => contents.last_mut().unwrap().extend(run),
        }
    }
    let read = |name: &str| {
        let names = ["tokenizer.json", "tokenizer_config.json", "tokenizer.model"];
        let found = names.iter().zip(&contents).find(|(own, it)| **own == name && !it.is_empty());
        Ok(found.map(|(_, content)| content.clone()))
    };
    let files = tokenizer::Files { read: &read, templates: Vec::new() };
    let Ok(keys) = tokenizer::keys(&files, &serde_json::Value::Null, 16) else { return };
    let texts: HashMap<_, _> =
        keys.iter().map(|(key, it)| (&**key, it.read().unwrap().0)).collect();
    let tokens: Vec<String> = serde_json::from_str(&texts["tokenizer.ggml.tokens"]).unwrap();
    assert_eq!(tokens.len(), 16);
    for (_, id) in texts.iter().filter(|(key, _)| key.ends_with("_token_id")) {
        assert!(id.parse::<u32>().unwrap() < 16);
    }
}

/// A file conforms here exactly when the safetensors crate reads it, with the same result.
pub fn header(file: &[u8]) {
    let ours = crate::container::safetensors::read(&content::bytes(file), "file");
    match (ours, safetensors::SafeTensors::deserialize(file)) {
        (Ok(ours), Ok(theirs)) => {
            // The crate silently takes the last of a repeated key.
            assert!(ours.warnings.iter().all(|w| w.contains("repeats metadata")), "{ours:?}");
            assert_eq!(ours.tensors.len(), theirs.len());
            for (name, tensor) in ours.tensors() {
                let view = theirs.tensor(name).unwrap();
                assert_eq!(tensor.dtype().name(), view.dtype().to_string());
                assert!(tensor.shape().iter().map(|&size| size as usize).eq(view.shape().to_vec()));
                assert_eq!(tensor.content.read_vec(0, tensor.nbytes()).unwrap(), view.data());
            }
            let (_, header) = safetensors::SafeTensors::read_metadata(file).unwrap();
            assert_eq!(
                &ours.metadata.map(|ours| HashMap::from_iter((*ours).clone())),
                header.metadata()
            );
        }
        (Ok(ours), Err(theirs)) => {
            // The crate overflows on an empty tensor whose other axes are huge, and decodes the
            // unknown fields that we skip.
            let allowed =
                ["overflow", "out of range", "recursion", "escape", "surrogate", "unicode"];
            let is_allowed = allowed.iter().any(|word| theirs.to_string().contains(word));
            assert!(!ours.warnings.is_empty() || is_allowed, "only the crate refuses: {theirs}");
        }
        (Err(ours), Ok(_)) => {
            // The crate accepts duplicate names, any rank, and a dtype written as `{"F32": null}`.
            let allowed = ["duplicate", "dimensions", "invalid type: map, expected a string"];
            assert!(allowed.iter().any(|word| ours.to_string().contains(word)), "{ours}");
        }
        (Err(_), Err(_)) => {}
    }
}

/// An index that parses names only files inside its folder, and agrees with a plain JSON reader.
pub fn shard_index(file: &[u8]) {
    let Ok(index) = shard_index::parse(file) else { return };
    for shard in &index.shards {
        assert!(shard.components().all(|part| matches!(part, Component::Normal(_))));
    }
    if let Ok(plain) = serde_json::from_slice::<serde_json::Value>(file)
        && let Some(map) = plain["weight_map"].as_object()
    {
        assert_eq!(map.len(), index.tensors.len());
        for (name, shard) in map {
            let shard = std::path::Path::new("/").join(shard.as_str().unwrap());
            let ours = &index.shards[index.shard_of(name).unwrap()];
            assert_eq!(shard, std::path::Path::new("/").join(ours));
        }
    }
}

/// A slice equals what picking elements one at a time gives, whole and from `offset` for `length`.
pub fn slice(dtype: &str, shape: &[u64], text: &str, offset: u64, length: u64) {
    let spec = Spec::new(Dtype::from_name(dtype).unwrap(), shape);
    let (Some(nbytes), Ok(items)) = (spec.nbytes(), index::parse(text)) else { return };
    let data: Vec<u8> = (0..nbytes).map(|at| (at.wrapping_mul(0x9E37_79B9) >> 13) as u8).collect();
    let bits = spec.dtype.bits();
    let ours = Tensor { spec, content: content::bytes(data.clone()) }.slice(text);
    let Some((shape, picked)) = pick(shape, &items) else {
        return assert!(ours.is_err(), "{text} should be refused");
    };
    // Whole source bytes, in their order, are all that a slice may be made of.
    let unit = if bits < 8 { 1 } else { 8 };
    let places =
        picked.iter().flat_map(|element| (element * bits..(element + 1) * bits).step_by(unit));
    let places: Vec<u64> = places.collect();
    let expected = places.chunks(8 / unit).map(|byte| {
        let whole =
            byte[0] % 8 == 0 && byte.iter().copied().eq((byte[0]..byte[0] + 8).step_by(unit));
        whole.then(|| data[byte[0] as usize / 8])
    });
    let Some(expected) = expected.collect::<Option<Vec<u8>>>() else {
        return assert!(ours.is_err(), "{text} cuts a byte");
    };
    let ours = ours.unwrap();
    assert_eq!(ours.shape(), shape);
    assert!(ours.content.read_vec(0, ours.nbytes()).unwrap() == expected, "{text}");
    let offset = offset % (ours.nbytes() + 1);
    let length = length % (ours.nbytes() - offset + 1);
    let part = ours.content.read_vec(offset, length).unwrap();
    assert!(part == expected[offset as usize..][..length as usize], "{text} at {offset}+{length}");
}

/// The reference implementation of slicing: the result's shape, and the flat index of each element.
fn pick(shape: &[u64], items: &[Item]) -> Option<(Vec<u64>, Vec<u64>)> {
    let mut halves = items.split(|&item| item == Item::Ellipsis);
    let before = halves.next()?;
    let after = halves.next().unwrap_or_default();
    let filler =
        shape.len().checked_sub(before.len() + after.len()).filter(|_| halves.count() == 0)?;
    let mut result = Vec::new();
    let mut picked = vec![0];
    for (item, &size) in [before, &vec![Item::WHOLE; filler], after].concat().iter().zip(shape) {
        let from_end = |at: i64| i128::from(at) + if at < 0 { i128::from(size) } else { 0 };
        let mut taken: Vec<u64> = (0..size).collect();
        if let Item::Range { start, stop, step } = *item {
            let step = Some(step.unwrap_or(1)).filter(|&step| step != 0)?;
            let reached = |at: u64, bound| {
                (i128::from(at) - from_end(bound)) * i128::from(step.signum()) >= 0
            };
            taken.retain(|&at| {
                start.is_none_or(|b| reached(at, b)) && stop.is_none_or(|b| !reached(at, b))
            });
            if step < 0 {
                taken.reverse();
            }
            taken = taken.into_iter().step_by(step.unsigned_abs() as usize).collect();
            result.push(taken.len() as u64);
        } else if let Item::At(at) = *item {
            taken = vec![taken.into_iter().find(|&each| i128::from(each) == from_end(at))?];
        }
        picked =
            picked.iter().flat_map(|outer| taken.iter().map(move |at| outer * size + at)).collect();
    }
    Some((result, picked))
}
