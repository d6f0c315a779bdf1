//! Whether a config has the vocabulary, the labels and the experts that the tensors do.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::mismatch::Mismatch;
use crate::model::table::Counted;
use crate::model::{Architecture, Part, Size, with_any_number};
use crate::quantized::Scales;
use crate::text::quoted;

/// The labels that a config has if it names none.
const DEFAULT_LABELS: u64 = 2;

pub(super) fn mismatches(part: &Part<'_>, architecture: &Architecture) -> Vec<Mismatch> {
    let sizes = architecture
        .sizes
        .iter()
        .filter(|it| it.what != Counted::Labels || architecture.is_declared);
    let sizes: Vec<_> =
        sizes.map(|size| (size, stated(part, size))).filter(|(_, it)| !it.is_empty()).collect();
    let scales = Scales::of(part.checkpoint);
    let mut found = IndexMap::new();
    let mut compare = |name: &str, key: &str, measure: &dyn Fn(usize) -> Option<u64>| {
        let pattern = with_any_number(key);
        for (size, stated) in &sizes {
            let Some(length) = size.axes.get(&pattern).and_then(|&axis| measure(axis)) else {
                continue;
            };
            if stated.iter().all(|&(_, it)| it != length) && !architecture.ignores(name) {
                let (key, count) = stated[0];
                let identity = format!("{key} {count} {length}");
                let name = quoted(&format!("{}{name}", part.prefix));
                let message = format!("gives {key} as {count}, but {name} is for {length}");
                found.entry(identity.clone()).or_insert_with(|| {
                    Mismatch::new(part, &identity, &message, cure(size, key, length))
                });
            }
        }
    };
    let mut experts = IndexMap::<_, (&str, usize, BTreeSet<u64>)>::new();
    for (name, tensor) in part.tensors().into_iter().filter(|_| !sizes.is_empty()) {
        let loaded = architecture.loaded_name(name);
        let piece = architecture.piece(&loaded);
        if let Some((piece, expert)) = piece.as_ref().and_then(|it| Some((it, it.expert?))) {
            let numbers = experts.entry((piece.whole.clone(), piece.position)).or_insert((
                name,
                piece.loaded,
                BTreeSet::new(),
            ));
            numbers.2.insert(expert);
        } else if architecture.converted_name(&loaded).is_none() {
            // Codes are packed along the rows, unless they are all in one column.
            let is_coded = scales.include(&format!("{}{name}", part.prefix));
            let keeps = |axis| !is_coded || (axis == 0 && tensor.shape().last() != Some(&1));
            compare(name, architecture.without_prefix(&loaded), &|axis| {
                tensor.shape().get(axis).copied().filter(|_| keeps(axis))
            });
        }
    }
    for ((whole, _), (name, stacks, numbers)) in &experts {
        // A loader needs them all, so count only up to the first that is missing.
        let count =
            numbers.iter().zip(0..).take_while(|(found, next)| *found == next).count() as u64;
        compare(name, whole, &|axis| (axis == 0).then_some(count / *stacks as u64));
    }
    found.into_values().collect()
}

/// Whether the config says how long this axis of a tensor is.
pub(super) fn is_stated(part: &Part<'_>, name: &str, axis: usize) -> bool {
    let mut sizes = part.architecture.sizes.iter();
    sizes.any(|size| {
        part.architecture.axis_of(size, name) == Some(axis) && !stated(part, size).is_empty()
    })
}

fn stated<'a>(part: &Part<'_>, size: &'a Size) -> Vec<(&'a str, u64)> {
    let mut numbers = part.numbers(&size.keys);
    if size.what == Counted::Labels {
        let named = part.setting("id2label").and_then(|it| it.as_object());
        numbers.extend(named.map(|labels| ("the length of id2label", labels.len() as u64)));
        numbers.extend(numbers.is_empty().then_some((&*size.keys[0], DEFAULT_LABELS)));
    }
    numbers
}

fn cure(size: &Size, key: &str, length: u64) -> String {
    match size.what {
        Counted::Labels => {
            "name the labels, as in --set-config 'id2label={\"0\": \"no\", \"1\": \"yes\"}'"
                .to_owned()
        }
        _ => format!(
            "give every such tensor one size, and that to the config, as in --set-config {key}={length}"
        ),
    }
}
