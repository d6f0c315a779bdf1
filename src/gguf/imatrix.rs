//! An importance matrix: for each weight, the mean square of each of its inputs on some text.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::description::{EMBEDDING, OUTPUT};
use super::names::layer_of;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::format::imatrix::{COUNTS, SUMS};
use crate::tensor::Tensor;
use crate::text::quoted;

pub(crate) struct Imatrix(IndexMap<String, Importance>);

#[derive(Clone)]
pub(crate) struct Importance {
    name: String,
    /// For each matrix of the weight, a sum for each column.
    pub(super) sums: Tensor,
    /// How many inputs are in the sums of each matrix, or of all.
    counts: Tensor,
}

impl Imatrix {
    /// Fails unless `file` is an importance matrix of this model.
    pub fn of(file: &Checkpoint, gguf: &Checkpoint) -> Result<Self> {
        let another = |what: String| {
            Error::invalid(format!("the imatrix is of another model: {what}"))
                .with_hint("make one for this model with llama-imatrix")
        };
        let mut all = IndexMap::new();
        for (name, sums) in
            file.tensors().filter_map(|(name, it)| Some((name.strip_suffix(SUMS)?, it)))
        {
            let counts = file.tensor(&format!("{name}{COUNTS}"))?;
            let weight = match gguf.tensors.get(name) {
                Some(weight) => weight,
                // Those of a tied head have either name.
                None if [OUTPUT, EMBEDDING].contains(&name) => continue,
                None => return Err(another(format!("this one has no {}", quoted(name)))),
            };
            let columns = weight.shape().last().copied().unwrap_or(1);
            let matrices = weight.shape().iter().rev().skip(2).product();
            let fits = sums.elements() == columns.saturating_mul(matrices)
                && [1, matrices].contains(&counts.elements());
            if !fits || [sums, counts].iter().any(|it| it.dtype() != Dtype::F32) {
                return Err(another(format!(
                    "it has {} for {}, which is {}",
                    sums.spec,
                    quoted(name),
                    weight.spec
                )));
            }
            all.insert(
                name.to_owned(),
                Importance { name: name.into(), sums: sums.clone(), counts: counts.clone() },
            );
        }
        if all.is_empty() {
            return Err(Error::invalid("what --imatrix names is no importance matrix")
                .with_hint("give a file that llama-imatrix wrote"));
        }
        let layers: HashSet<_> = all.keys().filter_map(|name| layer_of(name)).collect();
        if let Some(layer) = gguf.names().filter_map(layer_of).find(|it| !layers.contains(it)) {
            return Err(another(format!("it has nothing for layer {layer}")));
        }
        Ok(Self(all))
    }

    pub fn get(&self, name: &str) -> Option<Importance> {
        self.0.get(name).cloned()
    }
}

impl Importance {
    /// The importance of each column in one matrix of a stack. It is 1 for an expert that was never used.
    pub(super) fn of_matrix(&self, number: u64, columns: u64) -> Result<Vec<f32>> {
        let count = self.counts.read_f32(number % self.counts.elements(), 1)?[0];
        let sums = self.sums.read_f32(number * columns, columns as usize)?.into_iter();
        let means: Vec<_> = sums.map(|sum| if count > 0.0 { sum / count } else { 1.0 }).collect();
        if means.iter().all(|mean| (0.0..f32::INFINITY).contains(mean)) {
            return Ok(means);
        }
        Err(Error::invalid(format!(
            "the imatrix has negative, infinite or NaN values for {}",
            quoted(&self.name)
        ))
        .with_hint("make it again with llama-imatrix"))
    }
}
