//! The options that edit a checkpoint, which apply in the order in which they are written.

use std::path::Path;
use std::sync::Arc;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::opening::OpeningOptions;
use super::output;
use crate::edit::{Cast, Dequantize, Edit, Edits, Glob, Limits, Rename, Select, SetMetadata};
use crate::error::{Error, Result, quoted};
use crate::fs::Tree;

/// Each with the names of its values, and its help.
const OPTIONS: &[(&str, &[&str], &str)] = &[
    ("select", &["GLOB"], "Keep only the tensors that match; several in a row add up"),
    ("drop", &["GLOB"], "Remove the tensors that match"),
    ("rename", &["REGEX", "NEW"], r"Replace every match in each name; $1 or \1 is a group"),
    ("cast", &["DTYPE"], "Cast the floats to bf16, f16, f32 or f64"),
    ("only", &["GLOB"], "Limit the --cast before it to the tensors that match"),
    ("except", &["GLOB"], "Keep the tensors that match out of the --cast before it"),
    ("dequantize", &["DTYPE"], "Decode the block types of GGUF to bf16, f16, f32 or f64"),
    ("set-metadata", &["KEY=VALUE"], "Add or change a metadata value"),
    ("unset-metadata", &["KEY"], "Remove a metadata key"),
];

/// Each option that was given, with its values. clap's derive would lose their order.
pub(super) struct EditOptions(Vec<(&'static str, Vec<String>)>);

impl Args for EditOptions {
    fn augment_args(command: Command) -> Command {
        command.args(OPTIONS.iter().map(|&(name, values, help)| {
            let option = Arg::new(name).long(name).help(help).action(ArgAction::Append);
            let option = option.value_names(values).num_args(values.len());
            option.help_heading("Edits, applied in the order written")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for EditOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for &(name, values, _) in OPTIONS {
            let places = matches.indices_of(name).into_iter().flatten().step_by(values.len());
            let occurrences = matches.get_occurrences::<String>(name).into_iter().flatten();
            given.extend(places.zip(occurrences.map(|values| (name, values.cloned().collect()))));
        }
        given.sort_by_key(|(place, _)| *place);
        Ok(Self(given.into_iter().map(|(_, option)| option).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl EditOptions {
    pub fn parse(&self) -> Result<Edits> {
        let mut edits = Edits::default();
        let same_edit = |(first, _): &(&str, _), (next, _): &(&str, _)| {
            matches!(*next, "only" | "except") || [*first, *next] == ["select"; 2]
        };
        for options in self.0.chunk_by(same_edit) {
            edits.all.push(edit_of(options)?);
        }
        for (name, values) in &self.0 {
            edits.words.extend([format!("--{name}")].into_iter().chain(values.iter().cloned()));
        }
        Ok(edits)
    }

    /// The tree of the edited source, with no mount.
    pub fn tree(&self, source: &Path, opening: &OpeningOptions) -> Result<Tree> {
        let edits = self.parse()?;
        let source = Arc::new(opening.open(&[source])?.with_companions(&[]));
        Ok(Tree::new(&source.edited(&edits, &output::warn)?, None))
    }
}

/// The first option, with those that continue it.
fn edit_of(options: &[(&str, Vec<String>)]) -> Result<Box<dyn Edit>> {
    let globs = |wanted: &str| -> Result<Vec<Glob>> {
        let given = options.iter().filter(|(name, _)| *name == wanted);
        given.map(|(_, values)| Glob::new(&values[0])).collect()
    };
    let limits = Limits { only: globs("only")?, except: globs("except")? };
    let (name, values) = &options[0];
    Ok(match *name {
        "cast" => Box::new(Cast::new(&values[0], limits)?),
        _ if !limits.only.is_empty() || !limits.except.is_empty() => {
            return Err(Error::usage("--only and --except must come straight after a --cast")
                .with_hint("to keep or remove tensors, use --select or --drop"));
        }
        "select" | "drop" => {
            Box::new(Select(Limits { only: globs("select")?, except: globs("drop")? }))
        }
        "dequantize" => Box::new(Dequantize::new(&values[0])?),
        "rename" => Box::new(Rename::new(&values[0], &values[1])?),
        "set-metadata" => {
            let (key, value) = values[0].split_once('=').ok_or_else(|| {
                Error::usage(format!("{} has no equals sign", quoted(&values[0])))
                    .with_hint("write --set-metadata KEY=VALUE")
            })?;
            Box::new(SetMetadata(vec![(key.to_owned(), Some(value.to_owned()))]))
        }
        _ => Box::new(SetMetadata(vec![(values[0].clone(), None)])),
    })
}
