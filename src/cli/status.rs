use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::{Exit, FAILURE, SUCCESS, changes, output};
use crate::control::{self, CachedFiles, Client, DaemonInfo, Request};
use crate::error::Result;
use crate::staging::Pending;
use crate::storage::cache::Folder;
use crate::storage::mount_table::{self, Mount};
use crate::text::{counted, in_units, printable};

/// List the mounts and their logs, with pending changes and problems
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
    /// The daemon is another user's, of another release, or stuck.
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
    /// The bytes fetched so far. Like `cached`, it is only set for remote sources.
    fetched: Option<u64>,
    cached: Option<u64>,
    log: Option<String>,
    output: Option<String>,
    pending: Option<Pending>,
    /// The error, if a staging's pending changes could not be found.
    pending_error: Option<String>,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let deadline = Instant::now() + control::TIMEOUT;
        let mounts = match &self.mount_point {
            Some(path) => vec![control::find_mount(path, deadline)?],
            None => mount_table::all().into_iter().filter(Mount::is_ours).collect(),
        };
        let ask = |mount| std::thread::spawn(move || Report::of(&mount, deadline));
        let asking: Vec<_> = mounts.into_iter().map(ask).collect();
        let reports = asking
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        let reports: Vec<_> = reports.collect();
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

/// Finds a mount's state and its daemon's info. It touches the mount only once, since that makes it
/// busy.
fn probe(mount: &Mount, deadline: Instant) -> (State, Option<DaemonInfo>) {
    let point = mount.point.clone();
    match control::by(deadline, move || DaemonInfo::read(&point)) {
        Some(Ok(info)) => (State::Serving, Some(info)),
        Some(Err(error)) if mount_table::means_dead(error.raw_os_error()) => (State::Dead, None),
        _ => (State::Unreachable, None),
    }
}

/// Finds the log of a mount that does not answer. It has a timeout, since the state folder can be
/// on the disk that has stalled.
fn left_log(mount: &Mount) -> Option<PathBuf> {
    let point = mount.point.clone();
    let soon = Instant::now() + Duration::from_millis(250);
    control::by(soon, move || crate::mount::left_log(&point))?
}

/// The bytes cached for a mount. `None` for another user's mount, whose cache we cannot read.
fn cached_bytes(files: CachedFiles, mount: &Mount, deadline: Instant) -> Option<u64> {
    mount.owner.filter(|&owner| owner == rustix::process::geteuid().as_raw())?;
    let count = move || Folder::under(files.folder.as_ref()).usage(|key| files.keys.contains(key));
    control::by(deadline, count)?.ok()
}

impl Report {
    fn of(mount: &Mount, deadline: Instant) -> Self {
        let (state, info) = probe(mount, deadline);
        let pending = info
            .as_ref()
            .filter(|info| info.staging.is_some())
            .map(|info| Client::connect(&mount.point, info, Some(deadline))?.ask(&Request::Status));
        let text = |path: &std::ffi::OsStr| path.to_string_lossy().into_owned();
        let contact = info.as_ref().and_then(|info| info.staging.as_ref());
        let log = info.as_ref().map_or_else(
            || left_log(mount).map(|path| text(path.as_os_str())),
            |info| info.log.clone(),
        );
        Self {
            mount: text(mount.point.as_os_str()),
            state,
            owner: mount.owner,
            sources: info
                .as_ref()
                .map_or_else(|| vec![text(mount.source.as_os_str())], |info| info.sources.clone()),
            pid: info.as_ref().map(|info| info.pid),
            tensors: info.as_ref().map(|info| info.tensors),
            nbytes: info.as_ref().map(|info| info.nbytes),
            fetched: info.as_ref().and_then(|info| info.fetched),
            cached: info
                .as_ref()
                .and_then(|info| cached_bytes(info.cached.clone()?, mount, deadline)),
            log,
            output: contact.map(|contact| text(&contact.output)),
            pending_error: pending.as_ref().and_then(|found| Some(found.as_ref().err()?.report())),
            pending: pending.and_then(Result::ok),
        }
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{}", printable(&self.mount))?;
        let mut line = |label: &str, text: &str| writeln!(out, "  {label:8} {}", printable(text));
        self.sources.iter().try_for_each(|source| line("source", source))?;
        if let (Some(pid), Some(tensors), Some(nbytes)) = (self.pid, self.tensors, self.nbytes) {
            let tensors = counted(tensors, "tensor");
            let size = in_units(nbytes);
            line("serving", &format!("{tensors}, {size}, from pid {pid}"))?;
        } else if self.state == State::Dead {
            line("dead", "its daemon has stopped: mount again, or run `safetfs unmount`")?;
        } else {
            line(
                "no reply",
                &format!(
                    "it is stuck, of another release, or private to user {}",
                    self.owner.unwrap_or_default()
                ),
            )?;
        }
        self.fetched.iter().try_for_each(|&bytes| line("fetched", &in_units(bytes)))?;
        self.cached.iter().try_for_each(|&bytes| line("cached", &in_units(bytes)))?;
        self.log.iter().try_for_each(|log| line("log", log))?;
        self.output.iter().try_for_each(|output| line("output", output))?;
        for (label, text) in ["unknown", ""]
            .into_iter()
            .zip(self.pending_error.iter().flat_map(|error| error.lines()))
        {
            line(label, text)?;
        }
        let Some(Pending { changes, committed, ignored, problems }) = &self.pending else {
            return Ok(());
        };
        changes::describe(changes, &mut line)?;
        if *committed {
            line("pending", "nothing")?;
        }
        if !ignored.is_empty() {
            line("ignored", &counted(ignored.len(), "file"))?;
        }
        problems.iter().try_for_each(|problem| {
            line("problem", &format!("{}: {}", problem.file, problem.cause))?;
            line("", &format!("hint: {}", problem.cure))
        })
    }
}
