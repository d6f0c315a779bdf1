//! A daemon's main thread: it waits for the mount's end, and runs every commit.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Weak};
use std::thread::spawn;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use signal_hook::iterator::Signals;

use super::table::{self, Mount};
use super::{point, state};
use crate::checkpoint::content::Progress;
use crate::control::{self, Contact, Ending, Request};
use crate::error::{Context, Error, Failure, Result, catching_panics, shown};
use crate::fs::fuse::{Disconnection, Session};
use crate::staging::{Outcome, RESUME, Report, Staging};

/// How long a closed file may wait before it is made durable.
const SYNC_INTERVAL: Duration = Duration::from_secs(2);

enum Event {
    Disconnected(io::Result<Disconnection>),
    Signal(i32),
    Commit(Sender<Result<Outcome>>),
}

/// A staging, and the socket on which commands reach it.
pub(super) struct Stage {
    staging: Arc<Staging>,
    listener: Arc<UnixListener>,
    pub contact: Contact,
    /// Alive for as long as the connection that gave it.
    intent: Arc<Mutex<Weak<Ending>>>,
}

impl Stage {
    pub fn listen(staging: Arc<Staging>) -> Result<Self> {
        use std::hash::{BuildHasher, RandomState};
        let socket = format!("safetfs-{:016x}", RandomState::new().hash_one(std::process::id()));
        let listener =
            control::address(&socket).and_then(|address| UnixListener::bind_addr(&address));
        state::set_outcome(&staging.target.path, None);
        let listener = listener.context("listen for commands about", &staging.target.path)?.into();
        let (output, owner) =
            (staging.target.path.clone().into(), rustix::process::geteuid().as_raw());
        Ok(Self {
            staging,
            listener,
            contact: Contact { output, owner, socket },
            intent: Arc::default(),
        })
    }

    fn serve(&self, events: Sender<Event>) {
        let (listener, staging, intent) =
            (self.listener.clone(), self.staging.clone(), self.intent.clone());
        spawn(move || {
            for stream in listener.incoming().flatten() {
                let peer = rustix::net::sockopt::socket_peercred(&stream);
                if peer.is_ok_and(|peer| peer.uid == rustix::process::geteuid()) {
                    let (staging, intent, events) =
                        (staging.clone(), intent.clone(), events.clone());
                    spawn(move || converse(&stream, &staging, &intent, &events));
                }
            }
        });
    }
}

fn converse(
    stream: &UnixStream,
    staging: &Staging,
    intent: &Mutex<Weak<Ending>>,
    events: &Sender<Event>,
) -> io::Result<()> {
    let mut intents = Vec::new();
    loop {
        match control::receive(stream)? {
            Request::Status => control::answer(stream, staging.pending())?,
            Request::Commit => {
                let (sender, outcome) = mpsc::channel();
                let _ = events.send(Event::Commit(sender));
                control::answer(stream, outcome.recv().map_err(io::Error::other)?)?;
            }
            Request::Confirm => {
                std::mem::forget(intents.pop());
                control::answer(stream, Ok(()))?;
            }
            Request::Intend(ending) => {
                *intent.lock() = Arc::downgrade(intents.push_mut(Arc::new(ending)));
                control::answer(stream, Ok(()))?;
            }
        }
    }
}

pub(super) struct Supervisor {
    pub point: PathBuf,
    pub device: Option<String>,
    pub stage: Option<Stage>,
}

impl Supervisor {
    pub fn run(self, session: Session, mut signals: Signals) -> Result<()> {
        let (sender, events) = mpsc::channel();
        let is_stopping = Arc::new(AtomicBool::new(false));
        let (on_signal, stop) = (sender.clone(), is_stopping.clone());
        spawn(move || {
            for signal in &mut signals {
                stop.store(true, Relaxed);
                let _ = on_signal.send(Event::Signal(signal));
            }
        });
        self.stage.iter().for_each(|stage| stage.serve(sender.clone()));
        spawn(move || sender.send(Event::Disconnected(session.run())));

        let staging = self.stage.as_ref().map(|stage| &*stage.staging);
        let (ending, left) = loop {
            match (events.recv_timeout(SYNC_INTERVAL), staging) {
                (Ok(Event::Signal(signal)), _) => {
                    log::info!("unmounting on signal {signal}");
                    break (
                        Ending::Keep,
                        self.own_mount().map_or(Ok(()), |own| point::unmount(&own.point, true)),
                    );
                }
                (Ok(Event::Disconnected(how)), _) => break self.disconnected(how),
                (Ok(Event::Commit(reply)), Some(staging)) => {
                    let outcome =
                        reporting(staging, &is_stopping, |progress| staging.commit(progress));
                    staging.spool.report(&Report::Mounted);
                    let _ =
                        reply.send(outcome.inspect_err(|error| log::error!("{}", error.report())));
                }
                (_, Some(staging)) => sync(staging),
                (_, None) => {}
            }
        };
        staging.map_or(Ok(()), |staging| conclude(staging, ending, &is_stopping)).and(left)
    }

    /// By device, since a folder above it may have been renamed.
    fn own_mount(&self) -> Option<Mount> {
        table::all()
            .into_iter()
            .find(|mount| mount.is_ours() && Some(&mount.device) == self.device.as_ref())
    }

    fn is_unused(&self) -> bool {
        let entry = table::settings_of(self.device.as_deref().unwrap_or("none"));
        (0..20).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            !entry.exists()
        })
    }

    fn disconnected(&self, how: io::Result<Disconnection>) -> (Ending, Result<()>) {
        // A broken connection leaves its mount behind. After an unmount, though, a new and live
        // mount may already have our device number.
        let dead = self.own_mount().filter(Mount::is_dead);
        let ending = if matches!(how, Ok(Disconnection::Unmounted)) && dead.is_none() {
            log::info!("unmounted");
            let intent = self.stage.as_ref().and_then(|stage| stage.intent.lock().upgrade());
            self.stage.iter().for_each(|stage| stage.staging.close_flushed(|| self.is_unused()));
            intent.map_or(Ending::Commit, |ending| *ending)
        } else {
            log::warn!("the connection to the kernel was aborted");
            Ending::Keep
        };
        let cleared = dead.map_or(Ok(()), |dead| point::unmount(&dead.point, true));
        (ending, how.context("serve", &self.point).and(cleared))
    }
}

/// Runs a commit, telling waiters how far it is, until a signal stops it.
fn reporting(
    staging: &Staging,
    is_stopping: &AtomicBool,
    commit: impl FnOnce(Progress<'_>) -> Result<Outcome>,
) -> Result<Outcome> {
    let mut last = Instant::now();
    staging.spool.report(&Report::Committing { done: 0, total: 1 });
    let mut progress = |done, total| {
        if last.elapsed() > Duration::from_millis(100) {
            staging.spool.report(&Report::Committing { done, total });
            last = Instant::now();
        }
        if is_stopping.load(Relaxed) { Err(Error::interrupted()) } else { Ok(()) }
    };
    let outcome = catching_panics(|| commit(&mut progress))?;
    outcome.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    if outcome.written {
        log::info!("committed {}", shown(&staging.target.path));
    }
    Ok(outcome)
}

fn conclude(staging: &Staging, ending: Ending, is_stopping: &AtomicBool) -> Result<()> {
    let outcome = match ending {
        Ending::Commit => reporting(staging, is_stopping, |progress| staging.finish(progress)),
        Ending::Discard => {
            Ok(Outcome { discarded: true, ..Outcome::nothing_written(&staging.target.path) })
        }
        Ending::Keep => staging.keep(),
    };
    let outcome = outcome.map(|mut outcome| {
        if !outcome.kept {
            state::set_outcome(&staging.target.path, Some(&outcome));
            if let Err(error) = staging.remove_spool() {
                outcome.warnings.push(format!("the spool is left behind: {error}"));
            }
        }
        outcome
    });
    let outcome = outcome.map_err(|error| {
        sync(staging);
        let spool = shown(&staging.spool.path);
        error.and_hint(&format!("the staged changes are kept in {spool}: {RESUME}"))
    });
    staging.spool.report(&Report::Ended(outcome.clone().map_err(Failure::from)));
    outcome?.unless_kept().map(drop)
}

fn sync(staging: &Staging) {
    catching_panics(|| staging.sync()).unwrap_or_else(|error| log::error!("{error}"));
}
