//! Running a program that prints credentials, for a limited time.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use reqsign_core::CommandOutput;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::error::Result;
use crate::storage::remote::reply::unusable;
use crate::text::quoted;

const LONGEST_OUTPUT: u64 = 1 << 20;
const POLL: Duration = Duration::from_millis(5);

/// Runs `program` in `folder` with a time limit, and captures its output. Errors leave out the
/// arguments, which may hold a secret.
pub(super) fn run(
    program: &str,
    arguments: &[&str],
    folder: &Path,
    limit: Duration,
) -> Result<CommandOutput> {
    // Also hide what follows `NAME=`, in case the setting was written as a shell command line.
    let name = quoted(program.split_inclusive('=').next().unwrap_or(program));
    let failed = |cause: io::Error| unusable(format!("cannot run {name}: {cause}"));
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    if folder.is_dir() {
        command.current_dir(folder);
    }
    // A new process group can be killed as a whole, but cannot prompt on the terminal.
    let has_own_group = std::fs::File::open("/dev/tty").is_err();
    if has_own_group {
        command.process_group(0);
    }
    let mut child = command.spawn().map_err(failed)?;
    let output = output_within(&mut child, limit);
    if let Ok(None) = child.try_wait() {
        if has_own_group {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        }
        let _ = child.kill().and_then(|()| child.wait());
    }
    output.map_err(failed)?.ok_or_else(|| {
        unusable(format!("{name} had not ended after {} s", limit.as_secs_f32())).with_hint(
            "run it yourself to see what it waits for; raise SAFETFS_PATIENCE to wait longer",
        )
    })
}

/// Collects the child's output, or returns `None` after `limit`. It waits for the process to exit
/// and not for its pipes to close, since a background agent may inherit them.
fn output_within(child: &mut Child, limit: Duration) -> io::Result<Option<CommandOutput>> {
    let started = Instant::now();
    let mut output = CommandOutput { status: -1, stdout: Vec::new(), stderr: Vec::new() };
    while started.elapsed() < limit {
        let status = child.try_wait()?;
        drain(child.stdout.as_mut(), &mut output.stdout)?;
        drain(child.stderr.as_mut(), &mut output.stderr)?;
        if let Some(status) = status {
            output.status = status.code().unwrap_or(-1);
            return Ok(Some(output));
        }
        std::thread::sleep(POLL);
    }
    Ok(None)
}

/// Takes what `pipe` has, without waiting for more.
fn drain(pipe: Option<impl Read + AsFd>, bytes: &mut Vec<u8>) -> io::Result<()> {
    let Some(pipe) = pipe else { return Ok(()) };
    rustix::io::ioctl_fionbio(&pipe, true)?;
    match pipe.take(LONGEST_OUTPUT - bytes.len() as u64).read_to_end(bytes) {
        Err(cause) if cause.kind() != ErrorKind::WouldBlock => Err(cause),
        _ if bytes.len() as u64 == LONGEST_OUTPUT => Err(io::Error::other("it prints over 1 MiB")),
        _ => Ok(()),
    }
}
