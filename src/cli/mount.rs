use std::path::PathBuf;

use super::Exit;
use super::edits::EditOptions;
use super::opening::OpenArguments;
use super::writing::Writing;
use crate::error::Result;
use crate::source::OpenSettings;

/// Mount a checkpoint, and return once the mount answers
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A checkpoint file, a shard index, a model's folder, or several files; local or remote
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// An empty folder; created if missing
    #[arg(value_name = "MNT")]
    mount_point: PathBuf,
    /// Add staging/, which becomes OUT on unmount: a .safetensors or .sft file, or a folder
    #[arg(long, value_name = "OUT")]
    output: Option<PathBuf>,
    #[command(flatten)]
    serving: Serving,
    #[command(flatten)]
    opening: OpenArguments,
    #[command(flatten)]
    edits: EditOptions,
}

/// How a mount is served.
#[derive(clap::Args)]
pub(super) struct Serving {
    /// Stay in the foreground, and log to the terminal
    #[arg(short, long)]
    foreground: bool,
    /// Mount options, separated by commas, such as `allow_other`
    #[arg(short, value_name = "OPTIONS", value_delimiter = ',')]
    options: Vec<String>,
    /// Bypass the mount's page cache: faster for large reads, slower for small ones
    #[arg(long)]
    direct_io: bool,
    /// Log to this file [default: the one that `safetfs status` names]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    #[command(flatten)]
    writing: Writing,
    /// Drop the changes that an earlier mount left staged, instead of resuming them
    #[arg(long)]
    discard: bool,
    /// Fail rather than start from an earlier mount's changes, for a script that makes them anew
    #[arg(long)]
    no_resume: bool,
    /// SOURCE is a plan that Python has saved
    #[arg(long, hide = true, conflicts_with = "options")]
    plan: bool,
    /// Print the mount point, the daemon's pid and the warnings as JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let opening = self.opening.parse();
        self.serving.mount(self.sources, opening, &self.edits, self.mount_point, self.output)
    }
}

impl Serving {
    #[cfg(target_os = "linux")]
    pub fn mount(
        self,
        sources: Vec<PathBuf>,
        opening: OpenSettings,
        edits: &EditOptions,
        mount_point: PathBuf,
        output: Option<PathBuf>,
    ) -> Result<Exit> {
        use crate::error::Context;
        use crate::mount::{self, options::Options};
        use crate::plan::SavedPlan;
        use crate::staging::LeftChanges;
        use crate::{Error, storage};

        if storage::scheme_of(&mount_point).is_some() {
            return Err(Error::usage("the mount point has to be a local folder, and not a URL")
                .with_hint("the last path is the mount point: add one"));
        }
        let Self {
            foreground,
            direct_io,
            log,
            options: words,
            writing,
            discard,
            no_resume,
            plan,
            json,
        } = self;
        let Writing { max_shard_size, force } = writing;
        let read_plan =
            |path: &PathBuf| SavedPlan::parse(std::fs::read(path).context("read", path)?);
        let plan = sources.first().filter(|_| plan).map(read_plan).transpose()?;
        let mut options = Options {
            sources: plan.as_ref().map_or(sources, SavedPlan::sources),
            plan,
            opening,
            mount_point,
            foreground,
            direct_io,
            log,
            output,
            max_shard_size,
            force,
            allow: edits.allow()?,
            left_changes: LeftChanges { discard, no_resume },
            ..Options::default()
        };
        words.iter().try_for_each(|word| options.set(word))?;
        options.edits = edits.parse()?;
        let terminal = super::terminal::Terminal::new(json);
        if foreground {
            mount::run_in_foreground(&options, &terminal)?;
        } else {
            // SAFETY: the command has a process to itself, and has so far only parsed its options.
            unsafe { mount::start_in_background(&options, &terminal) }?;
        }
        Ok(super::SUCCESS)
    }

    #[cfg(not(target_os = "linux"))]
    #[expect(clippy::unused_self)]
    pub fn mount(
        self,
        _: Vec<PathBuf>,
        _: OpenSettings,
        _: &EditOptions,
        _: PathBuf,
        _: Option<PathBuf>,
    ) -> Result<Exit> {
        Err(crate::Error::invalid("mounting needs Linux")
            .with_hint("`safetfs ls` and `safetfs cat` give the same tree with no mount"))
    }
}
