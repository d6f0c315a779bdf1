//! What kind of files an output is, wherever it goes.

use std::path::Path;

use super::format::{self, Format};
use crate::check::{self, Allow, Form};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::family::FOREIGN;
use crate::format::shard_name::ShardName;
use crate::format::weights_name::SHARD_DIGITS;
use crate::tensor::content::ContentRef;
use crate::text::shown;

#[derive(Clone, Copy)]
pub(crate) struct Packaging {
    pub format: &'static dyn Format,
    pub is_folder: bool,
    pub max_shard_size: Option<u64>,
    /// How many digits number the shards of a folder.
    pub shard_digits: usize,
}

impl Packaging {
    /// One file in the format `of_file`, or else a folder.
    pub fn new(
        out: &Path,
        of_file: Option<&'static dyn Format>,
        max_shard_size: Option<u64>,
    ) -> Result<Self> {
        if max_shard_size.is_some() && of_file.is_some_and(|it| !it.holds_a_model()) {
            return Err(Error::usage(format!(
                "{} is one file, so it cannot have shards",
                shown(out)
            ))
            .with_hint("with --max-shard-size, give a folder as the output"));
        }
        Ok(Self {
            format: of_file.unwrap_or(format::DEFAULT),
            is_folder: of_file.is_none(),
            max_shard_size,
            shard_digits: SHARD_DIGITS,
        })
    }

    /// Fails if a new folder of this name would look like a file of another format.
    pub fn check_name(&self, name: &str) -> Result<()> {
        let name = name.to_ascii_lowercase();
        let ending = name.rsplit_once('.').map(|(_, ending)| ending);
        match ending.filter(|it| self.is_folder && FOREIGN.contains(it)) {
            Some("gguf") => Err(Error::usage("only a conversion writes .gguf files").with_hint(
                "write a model's folder, and give that to `safetfs convert`; a mount also has gguf/",
            )),
            Some(ending) => Err(Error::usage(format!("safetfs does not write .{ending} files"))
                .with_hint("give an output that ends in .safetensors, or a folder")),
            None => Ok(()),
        }
    }

    /// Whether the output needs the source's config, tokenizer and so on.
    pub fn takes_companions(&self) -> bool {
        self.is_folder || self.format.holds_a_model()
    }

    /// The shards that stand for the file `name`, with their names. Empty if the output is a folder,
    /// or all fits in one file.
    pub fn split(&self, checkpoint: &Checkpoint, name: &str) -> Result<Vec<(String, ContentRef)>> {
        let Some(limit) = self.max_shard_size.filter(|_| !self.is_folder) else {
            return Ok(Vec::new());
        };
        let shards = self.format.shards(checkpoint, limit)?;
        let count = shards.len();
        let (stem, ending) = name.split_at(name.rfind('.').unwrap_or(name.len()));
        let set = ShardName { stem, number: 1, total: count as u32, digits: SHARD_DIGITS, ending };
        let names = (1..).map(|number| set.sibling(number));
        Ok(names.zip(shards).filter(|_| count > 1).collect())
    }

    /// All the reasons why the output would not be the model that `edited` stands for. `in_place` is
    /// the output, if it replaces the source.
    pub fn problems(
        &self,
        edited: &Checkpoint,
        in_place: Option<&Path>,
        allow: Allow,
    ) -> Vec<Error> {
        let form = match (self.is_folder, in_place.is_some()) {
            _ if self.format.holds_a_model() => Form::Gguf,
            (true, true) => Form::FolderInPlace,
            (true, false) => Form::Folder,
            (false, true) => Form::FileInPlace,
            (false, false) => Form::File,
        };
        let mut found = Vec::new();
        if form == Form::FolderInPlace && edited.companions.replaced.is_some() {
            let message = "--like would replace the config and tokenizer of the source's folder";
            found.push(Error::invalid(message).with_hint("give a new folder as the output"));
        }
        if !allow.mismatch {
            found.extend(self.format.unloadable(edited, self.max_shard_size, in_place));
        }
        found.extend(check::problems(edited, form, allow));
        found
    }
}
