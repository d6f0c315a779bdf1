//! The layers that a loader joins into one, and that so have to be quantized alike.

use std::collections::HashSet;

/// The layers of one module that vLLM joins. A set applies where its first two are there, and takes
/// those that an earlier one has not.
const SETS: &[&[&str]] = &[
    &["f_a_proj", "b_proj", "q_proj", "k_proj", "v_proj", "g_proj"],
    &["forget_gate.f_a_proj", "b_proj", "q_proj", "k_proj", "v_proj", "g_proj"],
    &["q_proj", "k_proj", "v_proj"],
    &["k_proj", "v_proj"],
    &["query", "key", "value"],
    &["wq", "wk", "wv"],
    &["q", "k", "v"],
    &["gate_proj", "up_proj"],
    &["w1", "w3"],
    &["fc1", "fc3"],
    &["q_a_proj", "kv_a_proj_with_mqa", "g_proj"],
    &["wq_a", "wkv_a_with_mqa"],
    &["q_a_proj", "kv_proj"],
    &["wq_a", "wkv"],
    &["kv_proj", "gate_proj"],
    &["wkv", "wgate"],
    &["wk", "weights_proj"],
    &["in_proj_qkv", "in_proj_z"],
    &["in_proj_b", "in_proj_a"],
];

/// Sorts `modules` into the sets that are joined. One that stands alone is a set too.
pub(super) fn sets<'a>(modules: &[&'a str]) -> Vec<Vec<&'a str>> {
    let mut free: HashSet<_> = modules.iter().copied().collect();
    let mut found = Vec::new();
    for layers in SETS {
        for parent in modules.iter().filter_map(|it| it.strip_suffix(layers[0])) {
            let path = |layer: &&str| format!("{parent}{layer}");
            if parent.ends_with('.') && layers[..2].iter().all(|it| free.contains(&*path(it))) {
                found.push(layers.iter().filter_map(|it| free.take(&*path(it))).collect());
            }
        }
    }
    found.extend(modules.iter().filter(|it| free.contains(**it)).map(|&it| vec![it]));
    found
}

/// The module that holds all of a layer's experts, if this name is inside one.
pub(super) fn experts_of(name: &str) -> Option<&str> {
    const MODULE: &str = ".experts.";
    name.find(MODULE).map(|start| &name[..start + MODULE.len() - 1])
}
