//! The options that edit a checkpoint, which apply in the order in which they are written.

use std::path::Path;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::opening::OpenArguments;
use super::output;
use crate::check::Allow;
use crate::edit::options::{self, Flag, Given, OPTIONS};
use crate::edit::{Edit, Edits};
use crate::error::Result;
use crate::fs::Tree;

pub(super) struct EditOptions {
    /// Each option that was given, with its values. clap's derive would lose their order.
    given: Vec<Given>,
    allowed: Vec<String>,
}

const ALLOW: &str = "allow";

fn heading_of(flag: Flag) -> &'static str {
    match flag {
        Flag::Select
        | Flag::Drop
        | Flag::Rename
        | Flag::Like
        | Flag::Take
        | Flag::Layers
        | Flag::Experts => "Choosing and naming tensors (all edits apply in the order written)",
        Flag::Cast | Flag::Dequantize | Flag::Quantize | Flag::Imatrix => "Changing the precision",
        Flag::Lora
        | Flag::Blend
        | Flag::Method
        | Flag::Density
        | Flag::Seed
        | Flag::Weight
        | Flag::Alpha => "Merging",
        Flag::Only | Flag::Except => "Limiting the edit before it",
        Flag::SetConfig | Flag::UnsetConfig | Flag::SetMetadata | Flag::UnsetMetadata => {
            "Config and metadata"
        }
    }
}

impl Args for EditOptions {
    fn augment_args(command: Command) -> Command {
        let allow = Arg::new(ALLOW).long(ALLOW).value_name("WHAT").action(ArgAction::Append);
        let help = "Go on despite a `mismatch` that would load wrongly, or values that become `non-finite`";
        command.arg(allow.value_delimiter(',').help(help)).args(OPTIONS.iter().map(
            |&(flag, name, values, help)| {
                let option = Arg::new(name).long(name).help(help).action(ArgAction::Append);
                let option = option.value_names(values).num_args(values.len());
                let option = option.allow_hyphen_values(flag == Flag::Weight);
                option.help_heading(heading_of(flag))
            },
        ))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for EditOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for &(flag, name, values, _) in OPTIONS {
            let places = matches.indices_of(name).into_iter().flatten().step_by(values.len());
            let occurrences = matches.get_occurrences::<String>(name).into_iter().flatten();
            given.extend(places.zip(occurrences.map(|values| (flag, values.cloned().collect()))));
        }
        given.sort_by_key(|(place, _)| *place);
        let allowed = matches.get_many(ALLOW).into_iter().flatten().cloned().collect();
        Ok(Self { given: given.into_iter().map(|(_, option)| option).collect(), allowed })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl EditOptions {
    /// No edits, and these values of `--allow`.
    pub fn allowing(allowed: Vec<String>) -> Self {
        Self { given: Vec::new(), allowed }
    }

    pub fn parse(&self) -> Result<Vec<Edit>> {
        options::parse(&self.given)
    }

    pub fn allow(&self) -> Result<Allow> {
        Allow::parse(&self.allowed)
    }

    /// Removes the options of one kind, and gives their values.
    pub fn take(&mut self, wanted: Flag) -> Vec<String> {
        self.given
            .extract_if(.., |(flag, _)| *flag == wanted)
            .flat_map(|(_, values)| values)
            .collect()
    }

    /// The tree of the edited source, with no mount.
    pub fn tree(&self, source: &Path, opening: &OpenArguments) -> Result<Tree> {
        let edits = self.parse()?;
        let source = opening.open(&[source])?.with_companions(&[])?;
        Ok(Tree::new(
            &Edits::open(&edits, &opening.parse()).apply(source, &output::warn)?,
            None,
            self.allow()?,
        ))
    }
}
