//! Giving a GGUF's tensors the names and layouts that they have in a loaded model of transformers.

use super::architectures::name_of;
use super::description::{Description, EMBEDDING, OUTPUT};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::tensor::Tensor;
use crate::text::quoted;

pub(crate) struct Restored {
    /// The GGUF's tensors that it is made from.
    pub inputs: Vec<String>,
    pub name: String,
    pub tensor: Tensor,
}

/// Those of the described tensors that `gguf` has. Blocks are decoded to F32.
pub(crate) fn tensors(gguf: &Checkpoint, description: &Description) -> Result<Vec<Restored>> {
    if name_of(gguf) != description.family.name {
        let [own, other] = [name_of(gguf), description.family.name].map(quoted);
        return Err(Error::invalid(format!(
            "the GGUF's architecture is {own}, and the model's is {other}"
        ))
        .with_hint("give the model that it was made from"));
    }
    let mut found = Vec::new();
    for entry in &description.entries {
        let mut inputs = entry.names.clone();
        if inputs[0] == OUTPUT && !gguf.tensors.contains_key(OUTPUT) && !description.is_tied() {
            inputs[0] = EMBEDDING.into();
        }
        if !inputs.iter().all(|name| gguf.tensors.contains_key(name)) {
            continue;
        }
        let shape = entry.gguf_shape();
        let part = |name: &String| {
            let tensor = gguf.tensors[name].decoded();
            let sizes =
                |shape: &[u64]| shape.iter().copied().filter(|&it| it != 1).collect::<Vec<_>>();
            if sizes(tensor.shape()) != sizes(&shape) || !tensor.dtype().is_castable() {
                let error = tensor.misshapen(name, &format!("floats of {shape:?}"));
                return Err(error.with_hint("give a model that has the same config and vocabulary"));
            }
            if entry.changes_values() && tensor.dtype().bits() < Dtype::F32.bits() {
                let error = tensor.misshapen(name, "F32, or its values would be lost");
                return Err(error.with_hint("put --cast last"));
            }
            tensor.reshape(&shape)
        };
        let tensor = entry.backward(&inputs.iter().map(part).collect::<Result<Vec<_>>>()?)?;
        found.push(Restored { inputs, name: entry.name.clone(), tensor });
    }
    Ok(found)
}
