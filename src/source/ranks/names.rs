//! What the names of ranks' files say.

/// A name with a rank in it, such as `model_world_size_8_rank_3.pt` or `model-rank3.pth`.
pub(in crate::source) struct RankName<'a> {
    before: &'a str,
    pub rank: u32,
    after: &'a str,
}

impl<'a> RankName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (_, rest) = name.rsplit_once("rank")?;
        let rest = rest.strip_prefix(['_', '-']).unwrap_or(rest);
        let after = rest.trim_start_matches(|it: char| it.is_ascii_digit());
        let rank = rest[..rest.len() - after.len()].parse().ok()?;
        Some(Self { before: &name[..name.len() - rest.len()], rank, after })
    }

    /// The name with `*` for the rank, which the files of one set share.
    pub fn pattern(&self) -> String {
        format!("{}*{}", self.before, self.after)
    }

    pub fn world_size(&self) -> Option<u32> {
        self.before.split_once("world_size_")?.1.split('_').next()?.parse().ok()
    }

    /// Whether it is of an optimizer, a scheduler or the like, and has no weights.
    pub fn is_of_trainer(&self) -> bool {
        let words = ["optim", "extra_state", "rng", "random", "sched", "loader", "train_state"];
        words.iter().any(|word| self.pattern().contains(word))
    }
}

/// The name of a file in one of DeepSpeed's step folders.
#[derive(Clone, Copy)]
pub(in crate::source) struct ZeroName {
    /// `None` for the one model file of stages 1 and 2.
    pub rank: Option<u32>,
    /// Its rank among those that hold different parts of the model's layers.
    pub model_rank: u32,
    pub is_optimizer: bool,
}

impl ZeroName {
    pub fn parse(name: &str) -> Option<Self> {
        let (before, rest) = name.split_once("mp_rank_")?;
        let (model_rank, kind) = rest.split_once('_')?;
        let rank = match before.strip_prefix("bf16_").unwrap_or(before) {
            "" => None,
            it => Some(it.strip_prefix("zero_pp_rank_")?.trim_end_matches('_').parse().ok()?),
        };
        let is_optimizer = kind == "optim_states.pt";
        let model_rank = model_rank.parse().ok()?;
        (is_optimizer || kind == "model_states.pt").then_some(Self {
            rank,
            model_rank,
            is_optimizer,
        })
    }
}
