//! Telling the weights that a loader may need from other copies of the model and a trainer's state.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::checkpoint::Checkpoint;
use crate::format::shard_name::ShardName;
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

/// Those that safetfs reads, so that their tensors tell what they are.
const READABLE: [&str; 7] = ["bin", "ckpt", "npz", "pt", "pth", "safetensors", "sft"];
/// The stems of a whole model's files, before any variant.
const OF_WHOLE_MODELS: &[&str] = &[
    "adapter_model",
    "consolidated",
    "diffusion_pytorch_model",
    "model",
    "open_clip_model",
    "open_clip_pytorch_model",
    "pytorch_model",
];
/// How the names of a trainer's files begin, and those of its folders.
const OF_TRAINERS: &[&str] = &[
    "bf16_zero",
    "checkpoint-",
    "custom_checkpoint",
    "dl_state",
    "extra_state",
    "mp_rank",
    "optim",
    "random_states",
    "rng_state",
    "sampler.",
    "scaler",
    "scheduler",
    "train_state",
    "trainer_state",
    "training_args",
    "zero_pp_rank",
];
const TRAINERS_FOLDERS: &[&str] = &["checkpoint", "epoch", "global_step", "iter_", "optim", "step"];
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

/// Decides which of the other weights in a model's folder a loader may need, such as a second head.
pub(super) struct Sorter<'a> {
    model: &'a Checkpoint,
    /// Whether the shards of each folder that has been asked about are a copy of the model.
    sets: HashMap<PathBuf, bool>,
}

impl<'a> Sorter<'a> {
    pub fn new(model: &'a Checkpoint) -> Self {
        Self { model, sets: HashMap::new() }
    }

    pub fn is_needed(&mut self, at: &Location, relative: &Path) -> bool {
        let name = name_of(relative).to_ascii_lowercase();
        let folder = relative.parent().unwrap_or(relative);
        let begins_with =
            |name: &str, starts: &[&str]| starts.iter().any(|it| name.starts_with(it));
        let is_set_aside = folder
            .iter()
            .map(|part| part.to_string_lossy())
            .any(|part| begins_with(&part, TRAINERS_FOLDERS) || OF_EXPORTS.contains(&&*part));
        let layout = &self.model.origin.layout;
        if is_set_aside
            || begins_with(&name, OF_TRAINERS)
            || (layout.has_prefixes() && folder == Path::new(""))
        {
            return false;
        }
        let extension = name.rsplit('.').next().unwrap_or_default();
        let is_of_a_set = name.contains(".index.") || ShardName::parse_any(&name).is_some();
        let is_beside_weights = layout.components.iter().any(|it| Path::new(&it.name) == folder);
        let stem = name.split('.').next().unwrap_or_default();
        if is_beside_weights
            && (is_of_a_set || extension == "ckpt" || OF_WHOLE_MODELS.contains(&stem))
        {
            return false;
        }
        let is_copy =
            |at: &Location| Checkpoint::open_at(at).is_ok_and(|it| is_copy_of(&it, self.model));
        match extension {
            // An export of the whole is named after it, or after its encoder or decoder. Its
            // weights can be in `NAME.onnx.data` or `NAME.onnx_data`, which have to go with it.
            _ if name.contains(".onnx") => !(name.contains("model") || name.contains("coder")),
            "gguf" => false,
            _ if is_of_a_set => {
                !*self.sets.entry(folder.to_owned()).or_insert_with(|| is_copy(&at.folder()))
            }
            _ => READABLE.contains(&extension) && !is_copy(at),
        }
    }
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
