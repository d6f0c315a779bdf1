//! The versioned channel between commands and a daemon.
//!
//! A daemon describes itself in an unlisted file at the root of its mount. Whoever can reach the
//! mount can thus find its daemon, and no registry of mounts can go stale. One that stages also
//! listens on a socket, for lines of JSON from its own user.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Failure, Kind, Result};
use crate::format::DAEMON_FILE_NAME;
use crate::output::outcome::RESUME;
use crate::storage::mount_table::{self, Mount};
use crate::storage::traffic;
use crate::tensor::content::{self, ContentRef};
use crate::text::shown;

/// The protocol version, raised whenever a message changes. A command talks only to a daemon of its
/// own version.
pub(crate) const VERSION: u32 = 3;
/// Sent ahead of an answer that is still being worked on. It is white space in the JSON.
pub(crate) const HEARTBEAT: u8 = b' ';
/// How far each heartbeat extends a command's deadline.
const HEARTBEAT_LASTS: Duration = Duration::from_millis(1250);
/// How long the commands that must not hang wait for a daemon that shows no sign of life.
pub(crate) const TIMEOUT: Duration = Duration::from_millis(2400);

/// The contents of a daemon's info file. Paths held as strings are only for display.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DaemonInfo {
    pub version: u32,
    pub pid: u32,
    pub sources: Vec<String>,
    pub tensors: usize,
    pub nbytes: u64,
    /// The log's path. `None` when the daemon logs to its terminal.
    pub log: Option<String>,
    pub staging: Option<Contact>,
    /// The bytes that it has received so far, if a source is remote.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fetched: Option<u64>,
    pub cached: Option<CachedFiles>,
}

/// Where to look for what is cached of a remote source.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CachedFiles {
    pub folder: std::ffi::OsString,
    pub keys: BTreeSet<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub output: std::ffi::OsString,
    pub owner: u32,
    /// The socket's name in the abstract namespace, which leaves no file behind.
    pub socket: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Asks for the pending changes.
    Status,
    /// Asks for a commit, and is answered with its outcome.
    Commit,
    /// Sets what an unmount does while this connection lasts. It lapses if the command dies, so
    /// that a later unmount cannot discard anything by accident.
    Intend(Ending),
    /// Makes the intent permanent once the unmount has happened, since a bind mount can keep the
    /// daemon serving.
    Confirm,
    /// Subscribes to the staging's final outcome: answered at once, and again when the staging
    /// ends. Unlike the spool's lock file, this needs no disk.
    Follow,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Ending {
    Commit,
    /// Commits. A commit in place leaves its spool as a record, which the caller removes once it
    /// has the result.
    CommitAndRecord,
    Keep,
    Discard,
}

impl DaemonInfo {
    /// Renders the info file. The live count of fetched bytes is padded, so that the size never
    /// changes.
    pub fn into_content(self) -> ContentRef {
        let text = serde_json::json!(self).to_string();
        if self.cached.is_none() {
            return content::bytes(text);
        }
        let count = content::rendered(|| format!("{{\"fetched\":{:<20},", traffic::fetched()));
        content::concat([count, content::bytes(&text[1..])])
    }

    pub fn read(mount_point: &Path) -> Result<Self> {
        let bytes = std::fs::read(mount_point.join(DAEMON_FILE_NAME))
            .context("reach the daemon of", mount_point)?;
        Self::parse(&bytes, mount_point)
    }

    fn parse(bytes: &[u8], mount_point: &Path) -> Result<Self> {
        /// The fields that every protocol version has.
        #[derive(Deserialize)]
        struct Identity {
            version: u32,
            pid: u32,
        }

        let name = shown(mount_point);
        let unreadable = |_| Error::invalid(format!("cannot understand the daemon of {name}"));
        let Identity { version, pid } = serde_json::from_slice(bytes).map_err(unreadable)?;
        if version != VERSION {
            return Err(Error::invalid(format!("{name} is served by another safetfs release"))
                .with_hint(format!(
                    "`kill {pid}` unmounts it and keeps any staged changes; then mount it again"
                )));
        }
        serde_json::from_slice(bytes).map_err(unreadable)
    }
}

pub(crate) fn address(socket: &str) -> io::Result<SocketAddr> {
    #[cfg(target_os = "linux")]
    return <SocketAddr as std::os::linux::net::SocketAddrExt>::from_abstract_name(socket);
    #[cfg(not(target_os = "linux"))]
    SocketAddr::from_pathname(socket)
}

pub(crate) fn answer(stream: &UnixStream, result: Result<impl Serialize>) -> io::Result<()> {
    send(stream, &result.map_err(Failure::from))
}

pub(crate) fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

pub(crate) fn receive<T: DeserializeOwned>(lines: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    lines.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// Runs `work` on its own thread, and returns `None` if it misses the `deadline`. A system call on
/// a mount has no timeout of its own.
pub(crate) fn by<T: Send + 'static>(
    deadline: Instant,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, result) = mpsc::channel();
    std::thread::spawn(move || sender.send(work()));
    result.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
}

/// The safetfs mount at `path`, unless finding it takes a disk that does not answer in time.
pub(crate) fn find_mount(path: &Path, deadline: Instant) -> Result<Mount> {
    let given = path.to_owned();
    by(deadline, move || mount_table::ours_at(&given)).unwrap_or_else(|| {
        let message = format!("cannot find {}: a disk on the way does not answer", shown(path));
        Err(Error::new(Kind::Os(libc::ETIMEDOUT), message)
            .with_hint("`safetfs status` with no path lists the mounts"))
    })
}

pub(crate) fn is_timeout(error: &Error) -> bool {
    error.kind == Kind::Os(libc::ETIMEDOUT)
}

/// A command's end of the socket.
pub(crate) struct Client {
    stream: BufReader<UnixStream>,
    pub output: PathBuf,
    /// When to stop waiting for an answer. Heartbeats extend it.
    pub deadline: Option<Instant>,
}

impl Client {
    pub fn connect(
        mount_point: &Path,
        info: &DaemonInfo,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let name = shown(mount_point);
        let contact = info.staging.clone().ok_or_else(|| {
            Error::invalid(format!("{name} has no staging")).with_hint("mount it with --output OUT")
        })?;
        if contact.owner != rustix::process::geteuid().as_raw() {
            return Err(Error::invalid(format!(
                "the staging of {name} belongs to user {}",
                contact.owner
            ))
            .with_hint("only its owner can commit or discard it"));
        }
        let stream =
            address(&contact.socket).and_then(|address| UnixStream::connect_addr(&address));
        let stream = stream.context("reach the daemon of", mount_point).map_err(|error| {
            error.with_hint("run this in the container or network namespace that mounted it")
        })?;
        Ok(Self { stream: BufReader::new(stream), output: contact.output.into(), deadline })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        send(self.stream.get_ref(), request).map_err(|cause| self.explain(&cause))?;
        self.next_answer()
    }

    pub fn next_answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let answer = self.skip_heartbeats().and_then(|()| receive(&mut self.stream));
        let answer: Result<T, Failure> = answer.map_err(|cause| self.explain(&cause))?;
        answer.map_err(Failure::into_error)
    }

    fn skip_heartbeats(&mut self) -> io::Result<()> {
        while let Some(deadline) = self.deadline {
            let left = deadline.saturating_duration_since(Instant::now());
            self.stream.get_ref().set_read_timeout(Some(left.max(Duration::from_millis(20))))?;
            match self.stream.fill_buf() {
                Ok([HEARTBEAT, ..]) => self.stream.consume(1),
                // With a timeout, a read is not restarted after Ctrl-Z.
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                other => return other.map(drop),
            }
            self.deadline = Some(deadline.max(Instant::now() + HEARTBEAT_LASTS));
        }
        Ok(())
    }

    fn explain(&self, cause: &io::Error) -> Error {
        let daemon = format!("the daemon that stages {}", shown(&self.output));
        if cause.kind() == io::ErrorKind::WouldBlock {
            return Error::new(
                Kind::Os(libc::ETIMEDOUT),
                format!("{daemon} is making no progress"),
            )
            .with_hint("its source or the output's disk may have stalled");
        }
        Error::invalid(format!("{daemon} has stopped"))
            .with_hint(format!("the staged changes are kept: {RESUME}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_daemon_of_another_version_is_refused_with_its_pid() {
        let error = DaemonInfo::parse(br#"{"version": 2, "pid": 77}"#, "mnt".as_ref()).unwrap_err();
        assert_eq!(error.to_string(), "mnt is served by another safetfs release");
        assert!(error.hint().unwrap().starts_with("`kill 77` "));
    }
}
