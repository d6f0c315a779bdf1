//! The versioned channel between commands and a daemon.
//!
//! A daemon describes itself in an unlisted file at the root of its mount. Whoever can reach the
//! mount can thus find its daemon, and no registry of mounts can go stale. One that stages also
//! listens on a socket, for lines of JSON from its own user.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Failure, Result, shown};
use crate::format::CARD_NAME;
use crate::staging::RESUME;

/// Raised only for a change that an older command or daemon would misread.
pub(crate) const VERSION: u32 = 1;

/// What a daemon says of itself. Paths in strings are for people.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    pub version: u32,
    pub pid: u32,
    pub sources: Vec<String>,
    pub tensors: usize,
    pub nbytes: u64,
    /// `None` when it logs to its terminal.
    pub log: Option<String>,
    pub staging: Option<Contact>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub output: std::ffi::OsString,
    pub owner: u32,
    /// A name in the abstract namespace, which leaves no file behind.
    pub socket: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Answered with the pending changes.
    Status,
    /// Answered with the outcome.
    Commit,
    /// What an unmount means while this connection lasts. A command that dies takes it along, so
    /// that a later unmount cannot discard anything by accident.
    Intend(Ending),
    /// The unmount has happened, so the intent lasts. A bind mount can keep the daemon serving.
    Confirm,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Ending {
    Commit,
    Keep,
    Discard,
}

impl Card {
    pub fn read(mount_point: &Path) -> Result<Self> {
        let bytes = std::fs::read(mount_point.join(CARD_NAME))
            .context("reach the daemon of", mount_point)?;
        let card = serde_json::from_slice::<Self>(&bytes).ok();
        card.filter(|card| card.version == VERSION).ok_or_else(|| {
            Error::invalid(format!("{} is served by another safetfs release", shown(mount_point)))
                .with_hint("use that release's commands, or unmount it with `fusermount3 -u`")
        })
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

fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

/// Each side waits for the other's line before it sends again, so nothing is read past it.
pub(crate) fn receive<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// A command's end of the socket.
pub(crate) struct Client {
    stream: UnixStream,
    pub output: PathBuf,
}

impl Client {
    pub fn connect(mount_point: &Path) -> Result<Self> {
        let name = shown(mount_point);
        let contact = Card::read(mount_point)?.staging.ok_or_else(|| {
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
        Ok(Self { stream, output: contact.output.into() })
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let answer = send(&self.stream, request).and_then(|()| receive(&self.stream));
        let answer: Result<T, Failure> = answer.map_err(|_| {
            Error::invalid(format!("the daemon that stages {} has stopped", shown(&self.output)))
                .with_hint(format!("the staged changes are kept: {RESUME}"))
        })?;
        answer.map_err(Failure::into_error)
    }
}
