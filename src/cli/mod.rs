//! The command line: one file per command.

mod cache;
mod cat;
mod changes;
mod check;
mod commit;
mod completions;
mod convert;
mod create;
mod diff;
mod edits;
mod export;
mod info;
mod ls;
mod man;
mod mount;
mod opening;
mod outcome;
mod output;
mod pack;
mod recover;
mod secrets;
mod status;
#[cfg(target_os = "linux")]
mod terminal;
mod unmount;
mod wait;
mod writing;

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser, Subcommand};

use self::secrets::Secrets;
use crate::error::{Kind, Result};

/// Convert, merge, quantize, compare and mount model checkpoints.
///
/// A SOURCE is a safetensors, PyTorch, GGUF or NumPy file, a shard index or a model's folder. It may
/// be remote: `hf://ORG/NAME`, `https://…`, `s3://…`, `gs://…` or `az://…`.
#[derive(Parser)]
#[command(name = "safetfs", bin_name = "safetfs", version, max_term_width = 100)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Mount(mount::Arguments),
    #[command(visible_alias = "umount")]
    Unmount(unmount::Arguments),
    Create(create::Arguments),
    Commit(commit::Arguments),
    Wait(wait::Arguments),
    Status(status::Arguments),
    Info(info::Arguments),
    Ls(ls::Arguments),
    Cat(cat::Arguments),
    Convert(convert::Arguments),
    Recover(recover::Arguments),
    Pack(pack::Arguments),
    Check(check::Arguments),
    Diff(diff::Arguments),
    Export(export::Arguments),
    Cache(cache::Arguments),
    Completions(completions::Arguments),
    Man(man::Arguments),
}

/// The exit code of a command that ran to its end.
type Exit = u8;
const SUCCESS: Exit = 0;
const FAILURE: Exit = 1;
const USAGE: Exit = 2;

/// Runs the `safetfs` command and returns its exit code. Not part of the library's interface.
#[must_use]
pub fn run(mut words: Vec<OsString>) -> u8 {
    let secrets = Secrets::of(&words);
    #[cfg(target_os = "linux")]
    secrets.hide_from_process_list();
    if is_fstab_form(&words) {
        words.insert(1, "mount".into());
    }
    let command = match Arguments::try_parse_from(&words).map_err(|it| with_tip(it, &words)) {
        Ok(arguments) => arguments.command,
        Err(error) if !secrets.is_empty() && error.use_stderr() => {
            output::note(secrets.removed_from(error.to_string()).trim_end());
            return USAGE;
        }
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { USAGE } else { SUCCESS };
        }
    };
    std::panic::set_hook(Box::new(|panic| {
        let message = format!("internal error: {panic}\nhint: this is a bug: please report it");
        log::error!("{message}");
        output::tell("error", &message);
    }));
    // By default glibc hands a freed block of 128 KiB straight back to the kernel, and the page
    // faults on getting it again were half the time of a scan.
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set thresholds of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
    // As in diff(1), where 1 means "different", an error exits with 2.
    let trouble = if matches!(command, Command::Diff(_)) { USAGE } else { FAILURE };
    match std::panic::catch_unwind(|| command.run()) {
        Ok(Ok(exit)) => exit,
        // The reader has all that it wants, as with `| head`.
        Ok(Err(error)) if error.kind == Kind::Os(libc::EPIPE) => SUCCESS,
        Ok(Err(error)) => {
            output::tell("error", &secrets.removed_from(error.report()));
            if error.kind == Kind::Usage { USAGE } else { trouble }
        }
        Err(_) => trouble,
    }
}

impl Command {
    fn run(self) -> Result<Exit> {
        match self {
            Self::Mount(arguments) => arguments.run(),
            Self::Unmount(arguments) => arguments.run(),
            Self::Status(arguments) => arguments.run(),
            Self::Info(arguments) => arguments.run(),
            Self::Ls(arguments) => arguments.run(),
            Self::Cat(arguments) => arguments.run(),
            Self::Create(arguments) => arguments.run(),
            Self::Commit(arguments) => arguments.run(),
            Self::Wait(arguments) => arguments.run(),
            Self::Convert(arguments) => arguments.run(),
            Self::Recover(arguments) => arguments.run(),
            Self::Pack(arguments) => arguments.run(),
            Self::Export(arguments) => arguments.run(),
            Self::Diff(arguments) => arguments.run(),
            Self::Cache(arguments) => arguments.run(),
            Self::Completions(arguments) => arguments.run(),
            Self::Man(arguments) => arguments.run(),
            Self::Check(arguments) => arguments.run(),
        }
    }
}

/// Explains a path that stands apart from the others. Accepting it would take the second file of
/// `--lora *.safetensors` for a source, or for the output.
fn with_tip(mut error: clap::Error, words: &[OsString]) -> clap::Error {
    let ends_in_output = words.get(1).is_some_and(|it| it == "convert" || it == "mount");
    let word = error.get(ContextKind::InvalidArg).map(ToString::to_string);
    let is_path = word.is_some_and(|it| !it.starts_with('-'));
    if error.kind() == ErrorKind::UnknownArgument && ends_in_output && is_path {
        let tips = [
            "write the paths side by side, with the options before or after them",
            "repeat an option for each of its values, and put a glob in quotes",
        ];
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(tips.map(Into::into).into()));
    }
    error
}

/// Whether the arguments are `SOURCE MNT -o OPTIONS` with no command, as mount(8) passes them.
fn is_fstab_form(words: &[OsString]) -> bool {
    matches!(words, [_, source, _, flag, _]
        if flag == "-o" && Arguments::command().find_subcommand(source).is_none())
}
