//! Telling the weights that a loader may need from other copies of the model and a trainer's state.

use std::collections::HashMap;
use std::path::Path;

use crate::checkpoint::Checkpoint;
use crate::format::shard_index::ShardName;
use crate::format::weights_name::WeightsName;
use crate::storage::{Location, name_of};
use crate::tensor::Tensor;

/// The extensions of weights in any format.
const WEIGHTS: &[&str] = &[
    "bin",
    "ckpt",
    "distcp",
    "ggml",
    "gguf",
    "h5",
    "hdf5",
    "keras",
    "mlmodel",
    "mlpackage",
    "msgpack",
    "nemo",
    "npz",
    "onnx",
    "onnx_data",
    "ot",
    "pb",
    "pdparams",
    "pt",
    "pth",
    "safetensors",
    "sft",
    "tflite",
];

/// Those in which a part of a model is kept. The others are exports of the whole, or checkpoints.
const OF_PARTS: [&str; 5] = ["bin", "npz", "pt", "pth", "safetensors"];
/// How the names of a whole model's files begin.
const OF_WHOLE_MODELS: &[&str] = &[
    "adapter_model",
    "consolidated",
    "diffusion_",
    "flax_model",
    "ggml",
    "model",
    "open_clip_",
    "openvino",
    "pytorch_model",
    "tf_model",
];
/// How the names of a trainer's files and folders begin.
const OF_TRAINERS: &[&str] = &[
    "bf16_zero",
    "checkpoint",
    "epoch",
    "global_step",
    "iter_",
    "mp_rank",
    "optim",
    "random_states",
    "rng_state",
    "scaler",
    "scheduler",
    "step",
    "train",
    "zero_",
];
/// The folders in which publishers keep a model's other formats.
const OF_EXPORTS: [&str; 6] = ["coreml", "gguf", "metal", "onnx", "openvino", "original"];

/// Whether a file name is that of weights, or of an index such as `pytorch_model.bin.index.json`.
pub(crate) fn is_weights(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    if WeightsName::of_index(&name).is_some() {
        return true;
    }
    let name = name.split(".index.").next().unwrap_or_default();
    // TensorFlow writes `x.ckpt.index` and `x.ckpt.data-00000-of-00001`; ONNX, `x.onnx.data`.
    name.rsplit_once('.').is_some_and(|(_, extension)| WEIGHTS.contains(&extension))
        || [".ckpt.", ".onnx.", ".data-0"].iter().any(|part| name.contains(part))
}

/// Whether a weights file is a part that a loader of `model` may need, such as a second head.
pub(super) fn is_needed(model: &Checkpoint, at: &Location, relative: &Path) -> bool {
    let name = name_of(relative).to_ascii_lowercase();
    let folder = relative.parent().unwrap_or(relative);
    let begins_with = |name: &str, starts: &[&str]| starts.iter().any(|it| name.starts_with(it));
    let is_set_aside = relative
        .iter()
        .map(|part| part.to_string_lossy())
        .any(|part| begins_with(&part, OF_TRAINERS) || OF_EXPORTS.contains(&&*part));
    let is_index = name.contains(".index.");
    let is_of_a_part =
        is_index || name.rsplit_once('.').is_some_and(|(_, it)| OF_PARTS.contains(&it));
    let layout = &model.origin.layout;
    let is_beside_weights = layout.components.iter().any(|it| Path::new(&it.name) == folder);
    let is_above_pipeline = layout.has_prefixes() && folder == Path::new("");
    if is_set_aside || !is_of_a_part || is_above_pipeline {
        return false;
    }
    if is_beside_weights
        && (is_index
            || begins_with(&name, OF_WHOLE_MODELS)
            || ShardName::parse_any(&name).is_some())
    {
        return false;
    }
    !Checkpoint::open_at(at).is_ok_and(|other| is_copy_of(&other, model))
}

/// Whether the two have tensors of the same sizes, for the most part. Their names may differ.
fn is_copy_of(other: &Checkpoint, model: &Checkpoint) -> bool {
    let mut sizes = HashMap::<_, u64>::new();
    for tensor in other.tensors.values() {
        *sizes.entry(tensor.elements()).or_default() += 1;
    }
    let is_there = |tensor: &&Tensor| {
        let left = sizes.get_mut(&tensor.elements()).filter(|left| **left > 0);
        left.map(|left| *left -= 1).is_some()
    };
    let shared = Tensor::count_values(model.tensors.values().filter(is_there));
    shared > Tensor::count_values(model.tensors.values()) / 2
}
