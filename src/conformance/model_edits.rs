//! The edits that need a model and its config. Their values are judged by their libraries, in
//! tests/. Here they have to be the same from every source, in any range and through every sink.

use std::sync::Arc;

use super::edits::apply;
use super::matrices::Matrices;
use crate::checkpoint::{CONFIG, Checkpoint, Companion};
use crate::edit::{Edit, Input, options};
use crate::merge::MergeMethod;
use crate::quantized::ENCODERS;
use crate::tensor::content;

/// A config, and the names of some of its weights, all of one shape.
pub(super) struct TestModel {
    config: &'static str,
    names: &'static [&'static str],
    shape: (usize, usize),
}

const LLAMA: TestModel = TestModel {
    config: r#"{"model_type": "llama", "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 256}"#,
    names: &[
        "model.layers.0.mlp.down_proj.weight",
        "model.layers.1.mlp.down_proj.weight",
        "model.layers.2.mlp.down_proj.weight",
    ],
    shape: (128, 256),
};

const MIXTRAL: TestModel = TestModel {
    config: r#"{"model_type": "mixtral", "num_hidden_layers": 1, "num_local_experts": 2}"#,
    names: &[
        "model.layers.0.block_sparse_moe.experts.0.w1.weight",
        "model.layers.0.block_sparse_moe.experts.0.w2.weight",
        "model.layers.0.block_sparse_moe.experts.0.w3.weight",
        "model.layers.0.block_sparse_moe.experts.1.w1.weight",
        "model.layers.0.block_sparse_moe.experts.1.w2.weight",
        "model.layers.0.block_sparse_moe.experts.1.w3.weight",
    ],
    shape: (32, 32),
};

/// Each list of edits as a command line has it, with the model that it is for.
pub(super) fn command_lines() -> Vec<(TestModel, String)> {
    let schemes = ENCODERS.iter().map(|it| format!("--quantize {}", it.name));
    let merges = MergeMethod::ALL.map(|method| {
        let more = if method == MergeMethod::Slerp { "" } else { "--blend it" };
        let density = if method.has_density() { "--density 0.5" } else { "" };
        format!("--blend it {more} --method {} {density}", method.name())
    });
    let others = ["--layers 1", "--set-config rope_theta=5"].map(str::to_owned);
    let of_experts = ["--experts fused", "--experts fused --experts split"];
    let lines = schemes.chain(merges).chain(others).map(|line| (LLAMA, line));
    lines.chain(of_experts.map(|line| (MIXTRAL, line.to_owned()))).collect()
}

impl TestModel {
    pub fn matrices(&self, seed: u64) -> Matrices {
        let mut random = fastrand::Rng::with_seed(seed);
        let (rows, columns) = self.shape;
        let mut values = || (0..rows * columns).map(|_| random.f32() - 0.5).collect();
        self.names.iter().map(|&name| (name, (rows, columns, values()))).collect()
    }

    /// Applies a command line, in which each operand is one of `others`.
    pub fn edited(&self, source: &Checkpoint, line: &str, others: &[Input]) -> Arc<Checkpoint> {
        let mut source = source.clone();
        let config = Companion::made(CONFIG.into(), content::bytes(self.config));
        Arc::make_mut(&mut source.companions).entries.push(config);
        let words: Vec<_> = line.split_whitespace().map(str::to_owned).collect();
        let edits: Vec<Edit> = options::parse_words(&words).unwrap();
        edits.iter().fold(source.into(), |source, edit| apply(&source, edit, others))
    }
}
