use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;

use super::{Exit, FAILURE, SUCCESS, output};
use crate::control::Card;
use crate::error::{Result, counted, printable};
use crate::mount::table::{self, Mount};

/// List the mounts and their logs
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Only this mount; exit 1 if it is dead
    #[arg(value_name = "MNT")]
    mount_point: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum State {
    Serving,
    Dead,
    /// Another user's, or another release's.
    Unreachable,
}

#[derive(Serialize)]
struct Report {
    mount: String,
    state: State,
    owner: Option<u32>,
    sources: Vec<String>,
    pid: Option<u32>,
    tensors: Option<usize>,
    nbytes: Option<u64>,
    log: Option<String>,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let mounts = match &self.mount_point {
            Some(path) => vec![table::ours_at(path)?],
            None => table::all().into_iter().filter(Mount::is_ours).collect(),
        };
        let reports: Vec<_> = mounts.iter().map(Report::of).collect();
        if self.json {
            output::print_json(&serde_json::json!({ "mounts": reports }))?;
        } else if reports.is_empty() {
            output::note("nothing is mounted");
        } else {
            output::print(|out| reports.iter().try_for_each(|report| report.write(out)))?;
        }
        let failed = self.mount_point.is_some() && reports[0].state == State::Dead;
        Ok(if failed { FAILURE } else { SUCCESS })
    }
}

impl Report {
    fn of(mount: &Mount) -> Self {
        let card = Card::read(&mount.point).ok();
        Self {
            mount: mount.point.to_string_lossy().into_owned(),
            state: match card {
                Some(_) => State::Serving,
                None if mount.is_dead() => State::Dead,
                None => State::Unreachable,
            },
            owner: mount.owner,
            sources: card.as_ref().map_or_else(
                || vec![mount.source.to_string_lossy().into_owned()],
                |card| card.sources.clone(),
            ),
            pid: card.as_ref().map(|card| card.pid),
            tensors: card.as_ref().map(|card| card.tensors),
            nbytes: card.as_ref().map(|card| card.nbytes),
            log: card.and_then(|card| card.log),
        }
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{}", printable(&self.mount))?;
        let mut line = |label: &str, text: &str| writeln!(out, "  {label:8} {}", printable(text));
        self.sources.iter().try_for_each(|source| line("source", source))?;
        if let (Some(pid), Some(tensors), Some(nbytes)) = (self.pid, self.tensors, self.nbytes) {
            let (tensors, size) = (counted(tensors, "tensor"), output::size(nbytes));
            line("serving", &format!("{tensors}, {size}, from pid {pid}"))?;
            line("log", self.log.as_deref().unwrap_or("its terminal"))
        } else if self.state == State::Dead {
            line("dead", "its daemon has stopped: mount again, or run `safetfs unmount`")
        } else {
            line("private", &format!("mounted by user {}", self.owner.unwrap_or_default()))
        }
    }
}
