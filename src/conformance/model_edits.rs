//! The edits that need a model and its config. Their values are judged by their libraries, in
//! tests/. Here they have to be the same from every source, in any range and through every sink.

use std::sync::Arc;

use super::containers::Matrices;
use super::edits::apply;
use crate::checkpoint::{CONFIG, Checkpoint, Companion};
use crate::edit::{Edit, Input, options};
use crate::quantized::ENCODERS;
use crate::tensor::content;

const SETTINGS: &str = r#"{"model_type": "llama", "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 256}"#;

/// Some of the weights of a Llama.
pub(super) fn model(seed: u64) -> Matrices {
    let mut random = fastrand::Rng::with_seed(seed);
    let shapes = [
        ("model.layers.0.mlp.down_proj.weight", 128, 256),
        ("model.layers.1.mlp.down_proj.weight", 128, 256),
        ("model.layers.2.mlp.down_proj.weight", 128, 256),
    ];
    let mut values = |count| (0..count).map(|_| random.f32() - 0.5).collect();
    shapes.map(|(name, rows, columns)| (name, (rows, columns, values(rows * columns)))).into()
}

/// Each list of edits, as a command line has it.
pub(super) fn command_lines() -> Vec<String> {
    let schemes = ENCODERS.iter().map(|it| format!("--quantize {}", it.name));
    let others = [
        "--layers 1",
        "--set-config rope_theta=5",
        "--blend it --method slerp",
        "--blend it --blend it --method ties --density 0.5",
        "--blend it --blend it --method dare-ties --density 0.5",
        "--blend it --blend it --method dare-linear --density 0.5",
        "--blend it --blend it --method model-stock",
    ];
    schemes.chain(others.map(str::to_owned)).collect()
}

/// Applies a command line, in which each operand is one of `others`.
pub(super) fn edited(source: &Checkpoint, line: &str, others: &[Input]) -> Arc<Checkpoint> {
    let mut source = source.clone();
    let config = Companion::made(CONFIG.into(), content::bytes(SETTINGS));
    Arc::make_mut(&mut source.companions).entries.push(config);
    let words: Vec<_> = line.split(' ').map(str::to_owned).collect();
    let edits: Vec<Edit> = options::parse_words(&words).unwrap();
    edits.iter().fold(source.into(), |source, edit| apply(&source, edit, others))
}
