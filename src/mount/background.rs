//! Forking a daemon, and relaying its start-up to the terminal.
//!
//! The fork comes before anything is opened, since a network client has threads and connections
//! that do not survive one. The daemon waits until the command has acknowledged each message, so
//! it knows whether its mount was announced, and a panic's text cannot overtake a warning.

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;

use rustix::process::{self, Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize};

use super::caller::Caller;
use super::options::Options;
use super::{daemon, descriptors, point, signals};
use crate::control;
use crate::error::{Context, Error, Failure, Result};
use crate::text::shown;

/// A message from a starting daemon to its command. Any message but a warning is the last.
#[derive(Serialize, Deserialize)]
enum Message {
    Warning(String),
    Mounted(OsString),
    Failed(Failure),
    /// The daemon panicked. The panic hook has already printed the message.
    Panicked,
}

/// Returns once a new daemon serves the mount.
///
/// # Safety
/// The process has no other thread.
pub(crate) unsafe fn start(options: &Options, caller: &dyn Caller) -> Result<()> {
    let given = &options.mount_point;
    let (ours, theirs) = UnixStream::pair().context("start the daemon of", given)?;
    let command = process::getpid();
    let is_new = point::is_missing(given);
    // SAFETY: the process has a single thread, so the child may carry on as it likes.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(io::Error::last_os_error()).context("start the daemon of", given);
    }
    let Some(daemon) = Pid::from_raw(forked) else {
        drop(ours);
        be_daemon(options, theirs, command)
    };
    drop(theirs);

    let clear_up = || point::clear_up(given, is_new);
    match relay_warnings(&ours, caller) {
        Ok(Message::Mounted(point)) => {
            let point = Path::new(&point);
            // This waits until the daemon serves, and fails if it has died.
            let reached = rustix::fs::statvfs(point).context("reach the daemon of", point);
            reached.inspect_err(|_| clear_up())?;
            caller.announce(point, forked as u32).inspect_err(|_| {
                // A command that fails must leave nothing mounted. The signal keeps any changes.
                let _ = process::kill_process(daemon, Signal::TERM);
                let _ = process::waitpid(Some(daemon), WaitOptions::empty());
                clear_up();
            })
        }
        last => {
            drop(ours);
            let ended = process::waitpid(Some(daemon), WaitOptions::empty()).ok().flatten();
            if let Ok(Message::Failed(failure)) = last {
                return Err(failure.into_error());
            }
            clear_up();
            if let Ok(Message::Panicked) = last {
                resume_unwind(Box::new(()));
            }
            Err(died(given, ended.and_then(|(_, status)| status.terminating_signal())))
        }
    }
}

/// Returns the first message that is not a warning.
fn relay_warnings(mut stream: &UnixStream, caller: &dyn Caller) -> io::Result<Message> {
    let mut lines = BufReader::new(stream);
    loop {
        let message = control::receive(&mut lines)?;
        let Message::Warning(warning) = message else {
            if matches!(message, Message::Mounted(_)) {
                // The mount stays once this is acknowledged, so Ctrl-C must not appear to cancel
                // it.
                signals::block();
            }
            // If the daemon has just died, what it said still holds.
            let _ = stream.write_all(b"\n");
            return Ok(message);
        };
        caller.warn(&warning);
        stream.write_all(b"\n")?;
    }
}

fn died(point: &Path, signal: Option<i32>) -> Error {
    let how = signal.map_or("stopped".to_owned(), |signal| format!("was ended by signal {signal}"));
    Error::invalid(format!("the daemon of {} {how} while it was starting", shown(point)))
        .with_hint("it may have run out of memory; any staged changes are kept, so mount again")
}

/// Runs the daemon in the forked child. It never returns, since the frames above it belong to the
/// command, and may be Python's.
fn be_daemon(options: &Options, stream: UnixStream, pid: Pid) -> ! {
    // SAFETY: a child has only the thread that forked it, and gets here once.
    let inherited = unsafe { descriptors::inherited() }.into();
    let command = Command { stream, pid, inherited };
    let run = || {
        // Ctrl-C must reach only the command, so that the daemon lives to undo what it has done.
        process::setsid().context("start the daemon of", &options.mount_point)?;
        daemon::run(options, &command)
    };
    let last = match catch_unwind(AssertUnwindSafe(run)) {
        Ok(Ok(())) => std::process::exit(0),
        Ok(Err(error)) => Message::Failed(error.into()),
        Err(_) => Message::Panicked,
    };
    // After the mount is announced this fails harmlessly, and the log has the error.
    let _ = command.tell(&last);
    std::process::exit(1)
}

/// The command, as its daemon sees it.
struct Command {
    stream: UnixStream,
    pid: Pid,
    /// The inherited descriptors. They stay open until the mount is announced, since a path such as
    /// `/dev/fd/3` may name one.
    inherited: Cell<Vec<OwnedFd>>,
}

impl Command {
    fn tell(&self, message: &Message) -> io::Result<()> {
        control::send(&self.stream, message)?;
        (&self.stream).read_exact(&mut [0])
    }

    /// Releases the working directory, standard streams and inherited descriptors. A pipe or a lock
    /// that the daemon kept would stay open for as long as the mount.
    fn detach(&self) -> io::Result<()> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        std::env::set_current_dir("/")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)?;
        drop(self.inherited.take());
        Ok(())
    }
}

impl Caller for Command {
    fn warn(&self, message: &str) {
        // A command that has gone is noticed when the mount is announced.
        let _ = self.tell(&Message::Warning(message.to_owned()));
    }

    fn announce(&self, point: &Path, _: u32) -> Result<()> {
        self.detach().context("start the daemon of", point)?;
        self.tell(&Message::Mounted(point.into())).map_err(|_| Error::interrupted())?;
        // Nothing more is said, and a later failure must not wait for a command that is stopped.
        let _ = self.stream.shutdown(std::net::Shutdown::Both);
        Ok(())
    }

    fn die_with_caller(&self, is_shared: bool) -> Result<()> {
        // If this fails, an orphaned daemon only ends later, when it cannot announce its mount.
        let _ = process::set_parent_process_death_signal(is_shared.then_some(Signal::KILL));
        // `getppid` gives nothing in a PID namespace that the command is not in.
        let is_orphan = process::getppid().is_some_and(|parent| parent != self.pid);
        if is_orphan { Err(Error::interrupted()) } else { Ok(()) }
    }
}
