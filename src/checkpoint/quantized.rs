//! The layers that edits have quantized, and what that costs, which is measured as they are encoded.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use indexmap::IndexMap;
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::storage::per_process::{PerProcess, lock};
use crate::tensor::Tensor;

/// A layer that an edit has quantized.
#[derive(Clone)]
pub(crate) struct QuantizedLayer {
    /// Each has its name inside the layer. The codes come first, and then their scales.
    pub tensors: Vec<(&'static str, Tensor)>,
    pub loss: Arc<Loss>,
    /// Whether a loader knows it to be quantized only from the config.
    pub needs_config: bool,
    /// Why transformers would not load a model that has this layer.
    pub unloadable: Option<Arc<Error>>,
}

impl std::fmt::Debug for QuantizedLayer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "QuantizedLayer({})", self.loss.name)
    }
}

/// The codes and scales of such layers, by their present names. Each has its name inside its layer.
pub(crate) type Present<'a> = IndexMap<&'a str, (&'static str, &'a QuantizedLayer)>;

/// What later edits have kept of `layers`, among `tensors`.
pub(super) fn present<'a>(
    layers: &'a [QuantizedLayer],
    tensors: impl Iterator<Item = (&'a str, &'a Tensor)>,
) -> Present<'a> {
    let mut made = HashMap::new();
    for layer in layers {
        made.extend(layer.tensors[..2].iter().map(|(leaf, it)| (it.address(), (*leaf, layer))));
    }
    tensors.filter_map(|(name, it)| Some((name, *made.get(&it.address())?))).collect()
}

/// The error of one weight, over the parts that have been encoded so far.
pub(crate) struct Loss {
    pub name: String,
    sums: PerProcess<Mutex<Sums>>,
}

#[derive(Default)]
struct Sums {
    strips: RangeSet<u64>,
    squared_errors: f64,
    squared_values: f64,
}

/// Each error is a norm of the differences, over that of the original values.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LossReport {
    pub weights: usize,
    pub error: f64,
    pub worst_tensor: String,
    pub worst_error: f64,
}

impl Loss {
    pub fn of(name: &str) -> Arc<Self> {
        Arc::new(Self { name: name.to_owned(), sums: PerProcess::new() })
    }

    /// A strip counts once, however often it is encoded.
    pub fn add(&self, strip: u64, squared_errors: f64, squared_values: f64) {
        let mut sums = lock(self.sums.get());
        if !sums.strips.contains(&strip) {
            sums.strips.insert(strip..strip + 1);
            sums.squared_errors += squared_errors;
            sums.squared_values += squared_values;
        }
    }
}

impl LossReport {
    /// `None` if nothing has been encoded.
    pub fn of(present: &Present<'_>) -> Option<Self> {
        let codes = present.iter().filter(|(_, (leaf, layer))| *leaf == layer.tensors[0].0);
        let measured = codes.filter_map(|(name, (_, layer))| {
            let sums = lock(layer.loss.sums.get());
            let pair = [sums.squared_errors, sums.squared_values];
            (!sums.strips.is_empty()).then_some((*name, pair))
        });
        let measured: Vec<_> = measured.collect();
        let relative = |[errors, values]: [f64; 2]| (errors / values.max(f64::MIN_POSITIVE)).sqrt();
        let (name, worst) =
            measured.iter().max_by(|a, b| relative(a.1).total_cmp(&relative(b.1)))?;
        Some(Self {
            weights: measured.len(),
            error: relative([0, 1].map(|which| measured.iter().map(|it| it.1[which]).sum())),
            worst_tensor: (*name).to_owned(),
            worst_error: relative(*worst),
        })
    }
}
