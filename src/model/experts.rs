//! The names of a mixture's experts, where each has tensors of its own and where they are fused.

use super::architecture::Architecture;

/// The two forms of one of a layer's expert weights, such as the gate and up projections.
pub(crate) struct ExpertNames {
    /// What a loader makes of them. There are several if it shares the experts among several.
    pub fused: Vec<String>,
    /// The text before and after the expert's number, for each of an expert's tensors in turn.
    split: Vec<(String, String)>,
}

/// Which of those names a tensor has.
#[derive(Clone, Copy)]
pub(crate) enum ExpertRole {
    Fused(usize),
    Split { expert: u64, position: usize },
}

impl ExpertNames {
    /// How many tensors each expert has.
    pub fn per_expert(&self) -> usize {
        self.split.len()
    }

    pub fn split(&self, expert: u64, position: usize) -> String {
        let (before, after) = &self.split[position];
        format!("{before}{expert}{after}")
    }
}

impl Architecture {
    /// For one of mlx-lm's stacks, such as `mlp.switch_mlp.up_proj`, the names of those experts and
    /// the stack's position among an expert's tensors.
    pub fn experts_of_mlx(&self, module: &str) -> Option<(ExpertNames, usize)> {
        let (outer, layer) = module.rsplit_once(".switch_mlp.")?;
        let (fused, position) = match layer {
            "gate_proj" => ("gate_up_proj", 0),
            "up_proj" => ("gate_up_proj", 1),
            "fc1" => ("up_proj", 0),
            "down_proj" | "fc2" => ("down_proj", 0),
            _ => return None,
        };
        let (names, _) = self.expert_names(&format!("{outer}.experts.{fused}"))?;
        Some((names, position))
    }

    /// The names that go with `name`, if it is a weight of experts that a loader fuses.
    pub fn expert_names(&self, name: &str) -> Option<(ExpertNames, ExpertRole)> {
        // Layers that a loader passes over, as for multi-token prediction, are named as the rest.
        let mut joins = self.conversions.iter().flat_map(|(_, conversions)| &conversions.joins);
        joins.find_map(|join| {
            let ends =
                join.by_expert.iter().map(|it| it.split_once('*')).collect::<Option<Vec<_>>>();
            let ends = ends.filter(|ends| !ends.is_empty())?;
            let as_fused = join.loaded.iter().enumerate().find_map(|(position, end)| {
                Some((name.strip_suffix(end)?, ExpertRole::Fused(position)))
            });
            let as_split = || {
                ends.iter().enumerate().find_map(|(position, (before, after))| {
                    let rest = name.strip_suffix(after)?;
                    let start = rest.trim_end_matches(|it: char| it.is_ascii_digit());
                    let expert = rest[start.len()..].parse().ok()?;
                    Some((start.strip_suffix(before)?, ExpertRole::Split { expert, position }))
                })
            };
            let (start, role) = as_fused.or_else(as_split)?;
            let fused = join.loaded.iter().map(|end| format!("{start}{end}")).collect();
            let split = ends
                .iter()
                .map(|(before, after)| (format!("{start}{before}"), (*after).to_owned()));
            Some((ExpertNames { fused, split: split.collect() }, role))
        })
    }
}
